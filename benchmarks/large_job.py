"""The job of 100,000 subjobs that `console` and `timeline` watch. SUBJOB_COUNT changes its size."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.measurement import open_ssh_environment
from gridtui.config.settings import Settings
from gridtui.core.plan import JobKind, JobPlan, StepPlan
from tests.support.cli_environment import CliEnvironment

SUBJOB_COUNT = int(os.environ.get("SUBJOB_COUNT", 100_000))
NODE_NAMES = ("n1", "n2", "n3", "n4")


@contextmanager
def open_grid_environment() -> Iterator[CliEnvironment]:
    """Yield an environment whose queue "ssh" has NODE_NAMES, with two slots each."""
    with open_ssh_environment() as cli_env:
        cli_env.write_config(queues={"ssh": {"nodes": ["n[1-4]"]}}, nodes={"n[1-4]": {"slots": 2}})
        cli_env.run_cli("engine", "start")
        yield cli_env


def submit_large_job(cli_env: CliEnvironment) -> int:
    """Submit SUBJOB_COUNT subjobs of /bin/true with no output files, and return the job's ID."""
    settings, directory = Settings(queue="ssh", out=None, rep=None), str(cli_env.work_directory)
    step = StepPlan("main", settings, ("/bin/true",), directory, subjob_count=SUBJOB_COUNT)
    plan = JobPlan(JobKind.ARRAY, "busy", settings, (step,), directory)
    return cli_env.client.submit_job(plan).job_ids[0]
