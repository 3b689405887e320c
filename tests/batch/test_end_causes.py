"""Why a real scheduler ended a batch job, and what that means for the subjobs that it had left."""

import sys

import pytest

from tests.support.array_scripts import BLOCKING_SCRIPT
from tests.support.cli_environment import wait_until

slurm_group = pytest.mark.xdist_group("two_host_slurm")
sge_group = pytest.mark.xdist_group("two_host_sge")


def submit_two_tasks(cli_env):
    """Submit job 1, whose only batch job blocks in its first task. Return the batch job's ID."""
    task = cli_env.write_script("task", f"[ $GRIDTUI_INDEX = 0 ] || exit 0{BLOCKING_SCRIPT}")
    cli_env.submit_detached("array", "--count", 2, "--max-jobs", 1, task)
    wait_until(lambda: cli_env.read_lines("began"))
    cli_env.wait_for_state("1.0", "running")
    return cli_env.get_subjob_rows(1)["0"].batch_job_id


def assert_second_task_ran_in_new_batch_job(cli_env, expected_cause):
    cli_env.run_cli("wait", 1, expected_exit_code=1)
    first, second = cli_env.get_subjob_rows(1).values()
    assert expected_cause in first.reason.lower()
    assert (second.state, second.attempt_count) == ("succeeded", 1)
    assert second.batch_job_id != first.batch_job_id


@slurm_group
def test_slurm_preemption_is_not_a_cancel(two_host_slurm_env):
    submit_two_tasks(two_host_slurm_env)
    urgent_job = "srun --partition=urgent --nodes=2 --exclusive true"
    two_host_slurm_env.scheduler.run_command(*urgent_job.split())
    assert_second_task_ran_in_new_batch_job(two_host_slurm_env, "preempted")


@slurm_group
def test_slurm_requeue_is_not_a_cancel(two_host_slurm_env):
    two_host_slurm_env.configure_queue(directives=["--requeue"])
    batch_job_id = submit_two_tasks(two_host_slurm_env)
    two_host_slurm_env.scheduler.run_command("scontrol", "requeue", batch_job_id)
    assert_second_task_ran_in_new_batch_job(two_host_slurm_env, "requeued")


@slurm_group
def test_slurm_node_failure_is_not_a_cancel(two_host_slurm_env):
    cli_env = two_host_slurm_env
    submit_two_tasks(cli_env)
    update_node = f"scontrol update NodeName={cli_env.get_subjob_rows(1)['0'].node_name}"
    # The node may already have returned to service by itself.
    script = f"{update_node} State=DOWN Reason=test && {{ {update_node} State=RESUME || true; }}"
    cli_env.scheduler.run_command("sh", "-c", script)
    assert_second_task_ran_in_new_batch_job(cli_env, "node_fail")


@sge_group
def test_sge_reschedule_is_not_a_cancel(two_host_sge_env):
    two_host_sge_env.configure_queue(directives=["-r y"])
    batch_job_id = submit_two_tasks(two_host_sge_env)
    two_host_sge_env.scheduler.run_command("qmod", "-rj", batch_job_id)
    assert_second_task_ran_in_new_batch_job(two_host_sge_env, "reschedul")


@sge_group
def test_sge_memory_limit_is_not_reported_as_wall_time(two_host_sge_env):
    cli_env = two_host_sge_env
    cli_env.configure_queue(directives=["-l h_vmem=250M,h_rt=600"])
    # The limit also applies to each process, so only several together can exceed it.
    program = "import os, time; os.fork(); os.fork(); kept = bytes([1]) * 2**27; time.sleep(600)"
    cli_env.run_cli("run", "--", sys.executable, "-c", program, expected_exit_code=None)
    (row,) = cli_env.get_subjob_rows(1).values()
    assert row.state != "timed_out"
    assert "it exceeded its memory limit, h_vmem=250M" in row.reason
