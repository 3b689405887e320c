"""Runs a temporary grid of local nodes with sample jobs, for `gridtui demo`."""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec import structs

from gridtui.client.api import EngineClient
from gridtui.client.job_files import load_job_file
from gridtui.client.planner import build_plan
from gridtui.client.scheduled_job import load_scheduled_job
from gridtui.client.shared_engine import ENGINE_VARIABLE
from gridtui.config.settings import SETTING_DEFINITIONS
from gridtui.core.operations.request import OperationRequest
from gridtui.core.plan import JobKind
from gridtui.core.states import ConnectionState
from gridtui.errors import GridtuiError
from gridtui.specs.base import JobSpec
from gridtui.state_directory import StateDirectory

DEMO_TIP = "Demo: f finds the failures, r reruns them, T is the timeline. ? has the tour."
DEMO_TOUR = """\
The tour. Four nodes run on this machine, in a directory that is deleted when you quit.

1. A few stores of the job "sales" fail. Press f to list them, and enter to see why.
2. Press r, then enter, to rerun one. This time it succeeds. ctrl+a before enter selects them all.
3. Go back with escape, and press T on the newer "forecast.sh" for its timeline. One node is slow.
   i compares the job with its earlier run. In "sales", STORE004 grows in memory for a minute.
4. Move to "stubborn" and press x. It ignores SIGTERM, so watch the countdown.
5. Press e and open broken.placement. Fix it, and submit it with the command ./total.sh
6. On "weblog", a flow, press t for its tree. 3 to 6 show nodes, events, settings, schedules."""

_SAMPLE_DIRECTORY = Path(__file__).parent.parent / "sample_configs"
_JOB_FILES = ("checksum.toml", "weblog/weblog.flow", "stubborn.toml", "sales.toml")
_COMPARED_JOB_FILE = "forecast.toml"
_SCHEDULE_FILE = "nightly.toml"
_SHUTDOWN_TIMEOUT_SECONDS = 10


@contextlib.contextmanager
def run_demo_grid() -> Iterator[None]:
    """Start an engine with the sample jobs in a temporary directory, and remove both on exit.

    This changes the process's working directory, environment and signal handlers.
    """
    for signal_number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="gridtui-demo-", ignore_cleanup_errors=True) as root:
        state_directory = _set_up_environment(Path(root))
        try:
            _submit_sample_jobs(state_directory)
            EngineClient(state_directory).add_schedule(load_scheduled_job(_SCHEDULE_FILE)[0])
            yield
        finally:
            for signal_number in (signal.SIGHUP, signal.SIGTERM, signal.SIGINT):
                signal.signal(signal_number, signal.SIG_IGN)
            with contextlib.suppress(GridtuiError):
                _kill_jobs_and_stop_engine(EngineClient(state_directory))
            os.chdir("/")


def _submit_sample_jobs(state_directory: StateDirectory) -> None:
    client = EngineClient(state_directory)

    def submit_spec(spec: JobSpec) -> int:
        return client.submit_job(build_plan(spec, state_directory, lambda _: None)).job_ids[0]

    forecast = load_job_file(_COMPARED_JOB_FILE)
    earlier_id = submit_spec(forecast)
    # The engine starts the second run, so that the console need not wait for the first.
    submit_spec(
        structs.replace(forecast, depends_on=(str(earlier_id),), env={"SLOW_NODE": "node2"})
    )
    for job_file in _JOB_FILES:
        submit_spec(_slow_down_flow(load_job_file(job_file)))


def _set_up_environment(root: Path) -> StateDirectory:
    """Copy the samples into `root`, and point the working directory and environment at them."""
    work_directory = shutil.copytree(_SAMPLE_DIRECTORY / "demo", root / "work")
    shutil.copytree(_SAMPLE_DIRECTORY / "weblog", work_directory / "weblog")
    # A wheel does not always preserve file modes.
    for script in work_directory.rglob("*.sh"):
        script.chmod(0o755)
    os.chdir(work_directory)
    config_path = work_directory / "config.toml"
    state_directory = StateDirectory(root / "state", config_path, root / "no-site.toml")
    for definition in SETTING_DEFINITIONS.values():
        os.environ.pop(definition.environment_variable, None)
    os.environ.pop(ENGINE_VARIABLE, None)
    # The runners keep their journals under XDG_STATE_HOME.
    os.environ.update(state_directory.to_environ(), XDG_STATE_HOME=str(root / "nodes"))
    return state_directory


def _slow_down_flow(spec: JobSpec) -> JobSpec:
    """Add a delay to each order of a flow, which would otherwise end before the user sees it."""
    if spec.kind is JobKind.FLOW:
        return structs.replace(spec, settings={"pre_exec": "sleep 8"})
    return spec


def _kill_jobs_and_stop_engine(client: EngineClient) -> None:
    """Kill the active jobs, wait up to a timeout for them to end, and stop the engine."""
    deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        active_ids = tuple(str(job.id) for job in client.list_jobs(0) if job.ended_at is None)
        # A runner that is still starting would create its directory again.
        if not active_ids and all(
            node.connection_state is not ConnectionState.CONNECTING for node in client.list_nodes()
        ):
            break
        # The request is rejected if a job has ended meanwhile, or if `active_ids` is empty.
        with contextlib.suppress(GridtuiError):
            client.run_operation(OperationRequest("cancel", active_ids, is_immediate=True))
        time.sleep(0.05)
    client.stop_engine()
