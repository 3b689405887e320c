"""Limits and failures on a real Slurm whose maximum array size is 20."""

import os
import signal

import pytest

from gridtui.batch.scheduler_client import SchedulerClient, UnknownOutcomeError
from gridtui.batch.slurm import SlurmDialect
from tests.support.array_scripts import BLOCKING_SCRIPT
from tests.support.batch_jobs import STOPPABLE_SCRIPT, stop_supervisor
from tests.support.cli_environment import wait_until

pytestmark = pytest.mark.xdist_group("slurm")

RECORD_INDEX_COMMAND = ["sh", "-c", "echo $GRIDTUI_INDEX >> ran"]
COUNTING_WRAPPER = 'echo >> submitted; "$real" "$@"'


def test_batch_jobs_over_max_array_size_are_split_into_arrays(slurm_env):
    slurm_env.wrap_command("sbatch", 'grep -h -e --array= "$2" >> arrays; "$real" "$@"')
    held_job_id = slurm_env.scheduler.submit_held_job()
    options = "--count", 44, "--th:m=22", "--after", held_job_id
    job_id = slurm_env.submit_detached("array", *options, *RECORD_INDEX_COMMAND)
    wait_until(lambda: len(slurm_env.read_lines("arrays")) == 2)
    assert [line.partition("=")[2] for line in slurm_env.read_lines("arrays")] == [
        "0-19",
        "0-1",
    ]
    slurm_env.scheduler.release_job(held_job_id)
    slurm_env.run_cli("wait", job_id)
    assert sorted(map(int, slurm_env.read_lines("ran"))) == list(range(44))


def test_max_running_jobs_applies_across_arrays(slurm_env):
    cli_env = slurm_env
    cli_env.configure_queue(max_array_size=2)
    job_id = cli_env.submit_detached(
        "array", "--count", 4, "--th:s=2", cli_env.write_script("task", BLOCKING_SCRIPT)
    )
    wait_until(lambda: len(cli_env.read_lines("began")) == 2)
    wait_until(lambda: "waiting for a slot" in cli_env.get_subjob_reasons(f"{job_id}.3"))
    assert len(cli_env.scheduler.list_active_jobs()) == 2
    cli_env.write_file("go", "")
    cli_env.run_cli("wait", job_id)


def test_command_that_times_out_has_unknown_outcome():
    client = SchedulerClient(SlurmDialect(), environ=(), timeout_seconds=0.1)
    with pytest.raises(UnknownOutcomeError, match=r"timed out after 0\.1 s"):
        client.run_command(["sh", "-c", "sleep 600; true"])


def test_submission_with_unknown_outcome_is_found_by_tag(slurm_env):
    cli_env = slurm_env
    cli_env.configure_queue(result_wait=30)
    cli_env.wrap_command("sbatch", f"{COUNTING_WRAPPER}; kill -KILL $$")
    cli_env.run_cli("array", "--count", 3, *RECORD_INDEX_COMMAND)
    wait_until(lambda: not cli_env.list_spool_entries())
    assert (len(cli_env.read_lines("submitted")), sorted(cli_env.read_lines("ran"))) == (
        1,
        list("012"),
    )


def test_engine_killed_during_submit_does_not_resubmit(slurm_env):
    cli_env = slurm_env
    cli_env.wrap_command("sbatch", f"{COUNTING_WRAPPER} > id; until [ -e go ]; do sleep 0.05; done")
    job_id = cli_env.submit_detached(
        "array", "--count", 2, cli_env.write_script("task", BLOCKING_SCRIPT)
    )
    wait_until(lambda: cli_env.read_lines("id"))
    cli_env.kill_engine()
    cli_env.run_cli("engine", "start")
    expected_ids = {f"{cli_env.read_lines('id')[0]}_{index}" for index in range(2)}
    wait_until(
        lambda: (
            {row.batch_job_id for row in cli_env.get_subjob_rows(job_id).values()} == expected_ids
        )
    )
    cli_env.write_file("go", "")
    cli_env.run_cli("wait", job_id)
    assert (len(cli_env.read_lines("submitted")), sorted(cli_env.read_lines("began"))) == (
        1,
        ["0", "1"],
    )


def test_job_submitted_twice_runs_once(slurm_env):
    slurm_env.configure_queue(result_wait=30)
    slurm_env.wrap_command("sbatch", '"$real" "$@" > /dev/null; "$real" "$@"')
    slurm_env.run_cli("array", "--count", 3, *RECORD_INDEX_COMMAND)
    wait_until(lambda: not slurm_env.scheduler.list_active_jobs())
    assert sorted(slurm_env.read_lines("ran")) == list("012")


def test_retry_is_new_submission_and_max_failures_skips_rest(slurm_env):
    cli_env = slurm_env
    fail_once_script = "[ -e tried ] || { touch tried; exit 1; }"
    cli_env.run_cli("run", "--retries", 1, "--retry-delay", 0, "--", "sh", "-c", fail_once_script)
    attempts = [cli_env.client.inspect_subjobs("1", attempt=n)[0] for n in (1, 2)]
    assert len({attempt.subjob.batch_job_id for attempt in attempts}) == 2
    task = cli_env.write_script("task", f"[ $GRIDTUI_INDEX != 0 ] || exit 1{BLOCKING_SCRIPT}")
    job_id = cli_env.submit_detached("array", "--count", 4, "--th:m=1", "--max-failures", 1, task)
    cli_env.wait_for_state(f"{job_id}.3", "skipped")
    cli_env.write_file("go", "")
    cli_env.run_cli("wait", job_id, expected_exit_code=1)


def test_setup_failure_is_reported_as_reason(slurm_env):
    slurm_env.configure_queue(setup=["no-such-module load"], result_wait=0.5)
    result = slurm_env.run_cli("run", "--", "true", expected_exit_code=1)
    assert "no-such-module: command not found" in result.stderr


def test_subjob_of_unresponsive_runner_is_unknown_and_can_be_given_up(slurm_env):
    cli_env = slurm_env
    cli_env.configure_queue(result_wait=1)
    job_id = cli_env.submit_detached(
        "array", "--count", 1, cli_env.write_script("task", STOPPABLE_SCRIPT)
    )
    cli_env.wait_for_state(job_id, "running")
    supervisor_pid = stop_supervisor(cli_env)
    cli_env.wait_for_state(job_id, "unknown")
    os.kill(supervisor_pid, signal.SIGCONT)
    cli_env.wait_for_state(job_id, "running")
    stop_supervisor(cli_env)
    cli_env.wait_for_state(job_id, "unknown")
    assert "give-up" in cli_env.run_cli("why", f"{job_id}.0").stdout
    cli_env.run_cli("give-up", job_id)
    assert cli_env.get_subjob_states(job_id) == {"0": "lost"}
    wait_until(lambda: cli_env.read_lines("terminated") or not cli_env.scheduler.list_active_jobs())


def test_walltime_ends_only_running_subjob_and_rest_is_submitted_again(slurm_env):
    cli_env = slurm_env
    task = cli_env.write_script("task", f"[ $GRIDTUI_INDEX != 0 ] || exit 0{BLOCKING_SCRIPT}")
    job_id = cli_env.submit_detached("array", "--count", 3, "--th:m=1", "--walltime", "2m", task)
    cli_env.wait_for_state(f"{job_id}.1", "running")
    batch_job_id = cli_env.get_subjob_rows(job_id)["1"].batch_job_id
    time_limit = cli_env.scheduler.run_command(
        "squeue", "--noheader", "--format=%l", "--jobs", batch_job_id
    )
    assert time_limit == "2:00\n"
    # Slurm's shortest limit is a minute, but a running job's end time can be moved earlier.
    cli_env.scheduler.run_command("scontrol", "update", f"JobId={batch_job_id}", "EndTime=now+2")
    cli_env.wait_for_state(f"{job_id}.2", "running")
    cli_env.write_file("go", "")
    result = cli_env.run_cli("wait", job_id, expected_exit_code=1)
    assert cli_env.get_subjob_rows(job_id)["2"].attempt_count == 1
    assert cli_env.get_subjob_states(job_id) == {
        "0": "succeeded",
        "1": "timed_out",
        "2": "succeeded",
    }
    assert f"Slurm job {batch_job_id} reached its wall time" in result.stderr
