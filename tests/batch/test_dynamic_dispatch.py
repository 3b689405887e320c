"""Batch jobs take subjobs as they have room, and are replaced when the scheduler ends them."""

import os
import random
import signal
from collections import Counter

import pytest

from tests.support.array_scripts import BLOCKING_SCRIPT
from tests.support.batch_jobs import run_batch_job
from tests.support.cli_environment import is_process_alive, wait_until

RECORD_INDEX = "echo $GRIDTUI_INDEX >> ran"


def read_indexes(cli_env, name="ran"):
    return sorted(map(int, cli_env.read_lines(name)))


def test_slow_task_delays_no_other_while_engine_is_stopped(cluster_env):
    cli_env = cluster_env
    body = f"""
        until [ -e start ]; do sleep 0.05; done
        {RECORD_INDEX}
        [ $GRIDTUI_INDEX = 0 ] || exit 0
        {BLOCKING_SCRIPT}"""
    task = cli_env.write_script("task", body)
    job_id = cli_env.submit_detached("array", "--count", 30, "--max-jobs", 2, task)
    cli_env.wait_for_state(f"{job_id}.1", "running")
    cli_env.run_cli("engine", "stop")
    cli_env.write_file("start", "")
    wait_until(lambda: read_indexes(cli_env) == list(range(30)))
    wait_until(lambda: len(cli_env.scheduler.list_active_jobs()) in (1, 3))  # qstat has 2 headings
    cli_env.write_file("go", "")
    cli_env.run_cli("wait", job_id)
    assert read_indexes(cli_env) == list(range(30))


@pytest.mark.xdist_group("slurm")
def test_subjobs_start_by_priority_and_unneeded_pending_jobs_are_cancelled(slurm_env):
    cli_env = slurm_env
    # Only the first element of the array can start.
    cli_env.wrap_command(
        "sbatch", 'id=$("$real" --hold "$@") && scontrol release ${id}_0 && echo $id'
    )
    placement = cli_env.write_placement("A,1,,n1", "B,9,,n1", "C,5,,n1", format_id="0102")
    cli_env.run_cli("grid", placement, "--", "sh", "-c", "echo $UGPSM_DATAID >> ran")
    assert cli_env.read_lines("ran") == ["B", "C", "A"]
    wait_until(lambda: not cli_env.scheduler.list_active_jobs())


@pytest.mark.xdist_group("sge")
def test_subjobs_that_could_pass_walltime_go_to_new_batch_jobs(sge_env):
    options = "--count", 3, "--max-jobs", 1, "--walltime", "10m", "--time-limit", "10m"
    sge_env.run_cli("array", *options, "sh", "-c", RECORD_INDEX)
    rows = sge_env.get_subjob_rows(1).values()
    assert read_indexes(sge_env) == [0, 1, 2]
    assert len({row.batch_job_id for row in rows}) == 3
    assert {row.attempt_count for row in rows} == {1}


@pytest.mark.xdist_group("slurm")
def test_requeue_fails_running_subjob_and_rest_is_submitted_again(slurm_env):
    cli_env = slurm_env
    task = cli_env.write_script("task", BLOCKING_SCRIPT)
    job_id = cli_env.submit_detached("array", "--count", 3, "--max-jobs", 1, task)
    cli_env.wait_for_state(f"{job_id}.0", "running")
    batch_job_id = cli_env.get_subjob_rows(job_id)["0"].batch_job_id
    cli_env.scheduler.run_command("scontrol", "update", f"JobId={batch_job_id}", "Requeue=1")
    cli_env.scheduler.run_command("scontrol", "requeue", batch_job_id)
    cli_env.wait_for_state(f"{job_id}.1", "running")
    cli_env.write_file("go", "")
    cli_env.run_cli("wait", job_id, expected_exit_code=1)
    rows = cli_env.get_subjob_rows(job_id).values()
    assert [(row.state, row.attempt_count) for row in rows] == [
        ("failed", 1),
        ("succeeded", 1),
        ("succeeded", 1),
    ]
    assert read_indexes(cli_env, "began") == [0, 1, 2]


@pytest.mark.xdist_group("sge")
def test_array_over_site_limit_is_split_and_delays_no_other_job(sge_env):
    cli_env = sge_env
    cli_env.configure_queue(result_wait=600)
    cli_env.wrap_command(
        "qsub",
        """for script do :; done
        if [ "0$(sed -n 's/^#$ -t 1-//p' "$script")" -gt 2 ]; then
            echo "job rejected: Only 2 jobs are allowed per user (current job count: 0)" >&2
            exit 25
        fi
        "$real" "$@" """,
    )
    job_id = cli_env.submit_detached("array", "--count", 6, "sh", "-c", RECORD_INDEX)
    cli_env.run_cli("run", "--", "true")
    cli_env.run_cli("wait", job_id)
    assert read_indexes(cli_env) == list(range(6))


@pytest.mark.parametrize(
    ("pbs_env", "error"),
    [("pbspro", "would exceed the per-user limit"), ("torque", "cannot connect to server")],
    indirect=["pbs_env"],
)
def test_job_is_blocked_while_scheduler_keeps_rejecting_it(pbs_env, error):
    pbs_env.configure_queue(result_wait=0.5)
    pbs_env.wrap_command("qsub", f'[ -e fixed ] || {{ echo {error} >&2; exit 1; }}; "$real" "$@"')
    job_id = pbs_env.submit_detached("run", "--", "true")
    wait_until(lambda: pbs_env.client.list_jobs()[0].is_blocked)
    wait_until(lambda: error in pbs_env.run_cli("why", job_id).stdout)
    pbs_env.write_file("fixed", "")
    pbs_env.run_cli("wait", job_id)


def test_ended_batch_job_is_replaced_within_max_running_jobs(paused_env):
    cli_env, directory = paused_env, paused_env.scheduler.directory
    cli_env.configure_queue(max_array_size=2)
    options = "--max-running-jobs", 2, "--walltime", "10m", "--time-limit", "10m"
    cli_env.submit_detached("array", "--count", 9, *options, "true")
    run_batch_job(cli_env, "1[0]")
    wait_until((directory / "2.server.job").exists, "a submission of one batch job")


def test_pending_jobs_share_one_copy_of_runner(paused_env):
    for _ in range(3):
        paused_env.submit_detached("run", "--", "true")
    wait_until(lambda: "3.server" in "".join(map(paused_env.get_subjob_reasons, "123")))
    archives = [directory / "runner.zip" for directory in paused_env.list_spool_entries()]
    assert (len(archives), len({path.stat().st_ino for path in archives})) == (3, 1)


@pytest.mark.xdist_group("slurm")
def test_no_subjob_runs_twice_when_engines_and_runners_are_killed(slurm_env):
    cli_env = slurm_env
    task_count, kill_count = 240, 6
    # Each round of tasks waits for the test, so that every kill happens in mid-step.
    body = f"""
        {RECORD_INDEX}; echo $SLURM_TASK_PID $$ > runner.$GRIDTUI_INDEX
        until [ -e round.$((GRIDTUI_INDEX * {kill_count} / {task_count})) ]; do sleep 0.05; done"""
    options = "--count", task_count, "--max-jobs", 3, "--group-size", 2
    job_id = cli_env.submit_detached("array", *options, cli_env.write_script("task", body))
    generator = random.Random(1)
    for round_index in range(kill_count):
        first_index = round_index * task_count // kill_count
        (line,) = wait_until(lambda index=first_index: cli_env.read_lines(f"runner.{index}"))
        runner_pid, task_pid = map(int, line.split())
        is_runner_killed = round_index % 2 or generator.random() < 0.3
        if is_runner_killed:
            os.kill(runner_pid, signal.SIGKILL)
            wait_until(lambda pid=task_pid: not is_process_alive(pid))
        cli_env.write_file(f"round.{round_index}", "")
        if not is_runner_killed or generator.random() < 0.5:
            cli_env.kill_engine()
            cli_env.run_cli("engine", "start")
    cli_env.run_cli("wait", job_id, expected_exit_code=1)
    run_counts = Counter(read_indexes(cli_env))
    states = cli_env.get_subjob_states(job_id)
    assert set(run_counts.values()) == {1}
    assert all(int(name) in run_counts for name, state in states.items() if state == "succeeded")
    assert Counter(states.values())["succeeded"] >= task_count - 2 * kill_count
