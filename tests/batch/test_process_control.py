"""A batch job's processes under a real Slurm and Grid Engine, which signal its process group."""

import os
import signal
import time

import pytest

from tests.support.cli_environment import is_process_alive, wait_until
from tests.support.process_stats import read_stat_fields

# Nothing but its descent connects the daemon to the subjob.
STUBBORN_SCRIPT = """
trap '' TERM USR1 USR2
(env -i setsid sh -c 'echo $$ > daemon; until [ -e go ]; do sleep 0.05; done' &)
echo $PPID > worker; echo $$ > subjob
until [ -e go ]; do sleep 0.05; done
"""


def start_stubborn_subjob(cli_env, *options):
    """Return the job's ID, its batch job's ID, and the pids of the worker, subjob and daemon."""
    script = cli_env.write_script("task", STUBBORN_SCRIPT)
    job_id = cli_env.submit_detached("run", *options, "--", script)
    names = ("worker", "subjob", "daemon")
    pids = [int(wait_until(lambda name=name: cli_env.read_lines(name))[0]) for name in names]
    cli_env.wait_for_state(job_id, "running")
    (row,) = wait_until(
        lambda: [r for r in cli_env.get_subjob_rows(job_id).values() if r.batch_job_id]
    )
    return job_id, row.batch_job_id, pids


def is_process_stopped(pid):
    return read_stat_fields(pid)[0] == "T"


def test_no_process_outlives_a_batch_job_that_is_killed(cluster_env):
    cli_env = cluster_env
    job_id, _, pids = start_stubborn_subjob(cli_env, "--cancel-wait-time=600")
    worker_pid, subjob_pid, _ = pids
    # PBS accounts for the processes of the job's session.
    assert os.getsid(subjob_pid) == os.getsid(worker_pid)
    os.killpg(os.getpgid(worker_pid), signal.SIGKILL)
    cli_env.run_cli("wait", job_id, expected_exit_code=1)
    assert not any(map(is_process_alive, pids))


def test_suspension_stops_every_process_and_a_cancel_kills_it(cluster_env):
    cli_env, scheduler = cluster_env, cluster_env.scheduler
    job_id, batch_job_id, pids = start_stubborn_subjob(cli_env, "--cancel-wait-time=600")
    suspend, resume, cancel = {
        "slurm": (["scontrol", "suspend"], ["scontrol", "resume"], ["scancel"]),
        "sge": (["qmod", "-sj"], ["qmod", "-usj"], ["qdel"]),
    }[scheduler.name]
    scheduler.run_command(*suspend, batch_job_id)
    # A shell that waits for the `exec` of a stopped child has the state D instead.
    wait_until(lambda: all(read_stat_fields(pid)[0] in "TD" for pid in pids), "all to stop")
    scheduler.run_command(*resume, batch_job_id)
    wait_until(lambda: not any(map(is_process_stopped, pids)), "all to continue")
    scheduler.run_command(*cancel, batch_job_id)
    cli_env.run_cli("wait", job_id, expected_exit_code=1)
    assert not any(map(is_process_alive, pids))


@pytest.mark.xdist_group("slurm")
def test_suspended_time_does_not_count_towards_the_time_limit(slurm_env):
    cli_env = slurm_env
    limit_seconds = 4
    # The subjob suspends its own batch job, so that a slow test uses none of its time.
    script = "group=$(cut -d' ' -f5 /proc/$PPID/stat); echo $group > group; kill -STOP -$group"
    script = cli_env.write_script("task", f"{script}; cat gate; sleep 0.1")
    os.mkfifo(gate_path := cli_env.work_directory / "gate")
    job_id = cli_env.submit_detached("run", f"--time-limit={limit_seconds}", "--", script)
    group_id = int(wait_until(lambda: cli_env.read_lines("group"))[0])
    wait_until(lambda: is_process_stopped(group_id))
    time.sleep(limit_seconds)
    os.killpg(group_id, signal.SIGCONT)
    gate_path.write_text("")
    cli_env.run_cli("wait", job_id)
