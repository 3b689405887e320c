"""The engine restarts by itself after a crash, and isolates a job that makes it crash."""

import os
import signal
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest

from gridtui.errors import EngineUnavailableError
from gridtui.ownership import get_record_path
from gridtui.protocol.requests import ListEventsRequest
from tests.support import blocking_job
from tests.support.cli_environment import is_process_alive
from tests.support.engine_patch import patch_engine
from tests.support.polling import wait_until

NOTIFY_OPTION = '--notify=echo "$GRIDTUI_ID $GRIDTUI_EVENT" >>notifications'


def call_when_listening(request):
    """Return the result of `request()` once it is true. No client starts the engine."""

    def try_request():
        with suppress(EngineUnavailableError):
            return request()

    return wait_until(try_request)


def wait_for_status(cli_env, condition=lambda _: True):
    def read_matching_status():
        status = cli_env.client.get_engine_status()
        return condition(status) and status

    return call_when_listening(read_matching_status)


def list_engine_events(cli_env):
    events = call_when_listening(lambda: cli_env.client.list_events(ListEventsRequest()))
    return [event.text for event in events if event.kind == "engine"]


def test_killed_engine_and_killed_watchdog_are_replaced_without_a_client(cli_env):
    cli_env.write_config(nodes={"local": {"slots": 1}})
    job = blocking_job.submit_job(cli_env, "A,local", "B,local", options=[NOTIFY_OPTION])
    blocking_job.wait_until_running(cli_env, job, "A")
    first = wait_for_status(cli_env)
    names = [Path(f"/proc/{pid}/comm").read_text() for pid in (first.pid, first.watchdog_pid)]
    assert names == ["gridtui-engine\n", "gridtui-watch\n"]
    os.kill(first.pid, signal.SIGKILL)
    second = wait_for_status(cli_env, lambda status: status.pid != first.pid)
    assert list_engine_events(cli_env) == ["the engine was killed by signal 9, and was restarted"]

    os.kill(second.watchdog_pid, signal.SIGKILL)
    wait_for_status(cli_env, lambda status: status.watchdog_pid != second.watchdog_pid)
    os.kill(second.pid, signal.SIGKILL)
    blocking_job.release_subjobs(cli_env)
    wait_until(lambda: f"{job} end" in cli_env.read_lines("notifications"))
    assert blocking_job.list_started_subjobs(cli_env) == ["A", "B"]
    assert len(list_engine_events(cli_env)) == 2

    last = wait_for_status(cli_env)
    cli_env.run_cli("engine", "stop")
    wait_until(lambda: not is_process_alive(last.watchdog_pid))
    cli_env.run_cli("engine", "start")
    assert len(list_engine_events(cli_env)) == 2


def test_engine_stop_cancels_a_pending_restart(cli_env):
    cli_env.run_cli("engine", "start")
    status = wait_for_status(cli_env)
    os.kill(status.watchdog_pid, signal.SIGSTOP)
    os.kill(status.pid, signal.SIGKILL)
    wait_until(lambda: not is_process_alive(status.pid))
    cli_env.run_cli("engine", "stop")
    os.kill(status.watchdog_pid, signal.SIGCONT)
    wait_until(lambda: not cli_env.list_process_ids())
    assert cli_env.run_cli_json("engine", "status") == {"running": False}


def test_job_whose_subjobs_kill_the_engine_is_held_and_every_job_is_notified(cli_env):
    cli_env.write_config(nodes={"local": {"slots": 2}})
    healthy = blocking_job.submit_job(cli_env, "A,local", options=[NOTIFY_OPTION])
    blocking_job.wait_until_running(cli_env, healthy, "A")
    record_path = get_record_path(cli_env.state_directory)
    script = f"""kill -9 $(sed 's/.*"pid": \\([0-9]*\\).*/\\1/' '{record_path}')"""
    placement = cli_env.write_placement(*(f"K{index},local" for index in range(30)))
    # The engine may be killed before it has responded.
    cli_env.run_cli(
        *("grid", "--detach", "--name=killer", "--max-running=1", placement),
        *("--", cli_env.write_script("killer", script)),
        expected_exit_code=None,
    )
    wait_until(lambda: f"{healthy} crash-loop" in cli_env.read_lines("notifications"))
    wait_until(lambda: "because of job 2 (killer)" in str(list_engine_events(cli_env)), timeout=120)
    assert "Held by gridtui" in cli_env.run_cli("why", "2").stdout
    blocking_job.release_subjobs(cli_env)
    cli_env.run_cli("wait", healthy)


def test_job_that_raises_in_the_engine_is_held(cli_env):
    patch_engine(
        cli_env,
        """
from gridtui.engine.executors.nodes.executor import NodeExecutor
launch_attempts = NodeExecutor.launch_attempts
def launch_or_raise(self, attempts):
    for attempt in attempts:
        assert attempt.subjob.step.job.plan.name != "poison"
    launch_attempts(self, attempts)
NodeExecutor.launch_attempts = launch_or_raise
""",
    )
    cli_env.run_cli("run", "--detach", "--name=poison", "--", "true", expected_exit_code=None)
    wait_until(lambda: "because of job 1 (poison)" in str(list_engine_events(cli_env)))
    assert list_engine_events(cli_env)[:5] == 5 * [
        "the engine failed with AssertionError() in job 1, and was restarted"
    ]
    cli_env.run_cli("run", "--", "true")
    assert cli_env.get_subjob_states(1) == {"poison": "held"}
    assert "Traceback" in cli_env.state_directory.log_path.read_text()
    cli_env.state_directory.log_path.write_text("")


def test_job_that_kills_the_loading_engine_is_quarantined_and_its_work_is_spared(cli_env):
    patch_engine(
        cli_env,
        """
import os
from gridtui.engine.storage.store import Store
if os.path.exists(os.environ["HOME"] + "/work/fatal"):
    Store.load_job = lambda *_: os.kill(os.getpid(), 9)
""",
    )
    cli_env.write_config(nodes={"local": {"slots": 3}})
    job = blocking_job.submit_job(cli_env, "A,local", "B,local", options=[NOTIFY_OPTION])
    _, pid = blocking_job.wait_until_running(cli_env, job, "A", "B")
    cli_env.run_cli("engine", "stop")
    fatal_path = cli_env.write_file("fatal", "")
    assert "killed by signal 9 while it loaded this job" in cli_env.run_cli("why", job).stdout
    wait_until(lambda: f"{job} blocked" in cli_env.read_lines("notifications"))
    cli_env.run_cli("run", "--", "true")
    blocking_job.release_subjobs(cli_env, "A")
    cli_env.run_cli("run", "--", "true")
    assert "can only be cancelled" in cli_env.run_cli("release", job, expected_exit_code=2).stderr
    assert is_process_alive(pid)

    cli_env.run_cli("engine", "stop")
    fatal_path.unlink()
    blocking_job.release_subjobs(cli_env)
    cli_env.run_cli("wait", job)
    assert cli_env.get_subjob_states(job) == {"A": "succeeded", "B": "succeeded"}
    assert blocking_job.list_started_subjobs(cli_env) == ["A", "B"]


@pytest.mark.parametrize("table", ["steps", "plans"])
def test_job_with_an_invalid_record_is_quarantined_and_can_be_cancelled(cli_env, table):
    job = blocking_job.submit_job(cli_env, "A,local")
    (pid,) = blocking_job.wait_until_running(cli_env, job, "A")
    cli_env.run_cli("engine", "stop")
    with closing(sqlite3.connect(cli_env.state_directory.path / "store.sqlite")) as store, store:
        store.execute(f"UPDATE {table} SET plan = substr(plan, 2)")
    assert "record in the store is invalid" in cli_env.run_cli("why", job).stdout
    if table == "steps":
        # The cancel then finds the node connected.
        cli_env.run_cli("nodes", "check", "local")
    cli_env.run_cli("cancel", job)
    wait_until(lambda: not is_process_alive(pid))
    cli_env.run_cli("engine", "stop")
    assert cli_env.run_cli_json("status", job)["state"] == "cancelled"
    cli_env.run_cli("forget", job)
