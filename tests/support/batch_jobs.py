"""Runs the jobs of a paused fake PBS on demand, and makes a batch job unresponsive."""

import os
import signal
import subprocess

from tests.support.array_scripts import BLOCKING_SCRIPT
from tests.support.cli_environment import wait_until
from tests.support.process_stats import read_stat_fields

STOPPABLE_SCRIPT = f"\necho $PPID > worker{BLOCKING_SCRIPT}"


def count_submissions(cli_env) -> int:
    return len(list(cli_env.scheduler.directory.glob("*.script")))


def start_batch_job(cli_env, job_number) -> subprocess.Popen:
    """Wait for the submission of `job_number`, such as 1 or "1[0]", and start that job."""
    script = cli_env.scheduler.directory / f"{job_number}.server.run"
    wait_until(lambda: script.exists() and script.read_text(), f"batch job {job_number}")
    # With the state directory in its environment, the job is killed at the end of the test.
    return subprocess.Popen([*cli_env.command_prefix, "sh", script], env=cli_env.env)


def run_batch_job(cli_env, job_number):
    assert start_batch_job(cli_env, job_number).wait() == 0


def stop_supervisor(cli_env) -> int:
    """Send SIGSTOP to the supervisor of a subjob that runs `STOPPABLE_SCRIPT`. Return its pid."""
    (worker_pid,) = wait_until(lambda: cli_env.read_lines("worker"))
    supervisor_pid = int(read_stat_fields(worker_pid)[1])
    os.kill(supervisor_pid, signal.SIGSTOP)
    return supervisor_pid
