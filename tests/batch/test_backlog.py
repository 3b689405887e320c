"""Subjobs that become ready one at a time respect their step's limit on batch jobs."""

import re

import pytest

from gridtui.core.lifecycle.dispatcher import MAX_STARTS_PER_DISPATCH
from gridtui.engine.executors.batch.shared_queue import SharedQueue
from tests.support.batch_jobs import count_submissions, run_batch_job
from tests.support.cli_environment import wait_until

FAIL_ONCE_SCRIPT = 'echo $GRIDTUI_INDEX >> ran; ! mkdir "tried$GRIDTUI_INDEX"'
RETRY_OPTIONS = "--retries", 1, "--retry-delay", 0


@pytest.fixture
def backlog_env(paused_env):
    """Tasks 0, 1 and 2 are held and released, while their job's only batch job is pending."""
    cli_env = paused_env
    cli_env.submit_detached(
        "array", "--count", 4, "--max-jobs", 1, "sh", "-c", "echo $GRIDTUI_INDEX >> ran"
    )
    wait_until(lambda: cli_env.get_subjob_reasons(1).count("is Q") == 4)
    target_ids = "1.0", "1.1", "1.2"
    cli_env.run_cli("hold", *target_ids)
    for target_id in target_ids:
        cli_env.wait_for_state(target_id, "held")
    cli_env.run_cli("release", *target_ids)
    wait_until(lambda: cli_env.get_subjob_reasons(1).count("is Q") == 4)
    return cli_env


def test_retries_are_packed_together(pbs_env):
    command = "sh", "-c", FAIL_ONCE_SCRIPT
    pbs_env.run_cli("array", "--count", 20, "--max-jobs", 1, *RETRY_OPTIONS, *command)
    assert sorted(map(int, pbs_env.read_lines("ran"))) == sorted([*range(20)] * 2)
    assert count_submissions(pbs_env) <= 3


def test_backlogged_subjobs_can_be_cancelled_or_held(backlog_env):
    cli_env = backlog_env
    cli_env.run_cli("cancel", "1.0")
    cli_env.run_cli("hold", "1.1")
    cli_env.wait_for_state("1.0", "cancelled")
    cli_env.wait_for_state("1.1", "held")
    run_batch_job(cli_env, 1)
    cli_env.wait_for_state("1.2", "succeeded")
    assert cli_env.read_lines("ran") == ["3", "2"]


@pytest.mark.parametrize("is_restarted_first", [False, True])
def test_backlogged_subjobs_run_once_after_engine_is_killed(backlog_env, is_restarted_first):
    cli_env = backlog_env
    (directory,) = cli_env.list_spool_entries()
    wait_until(lambda: len(SharedQueue(directory).load_published_ids()) == 4)
    cli_env.kill_engine()
    if is_restarted_first:
        cli_env.run_cli("engine", "start")
    run_batch_job(cli_env, 1)
    cli_env.run_cli("wait", 1)
    assert (cli_env.read_lines("ran"), count_submissions(cli_env)) == (["3", "0", "1", "2"], 1)


@pytest.mark.parametrize(
    ("options", "max_running"),
    [
        ((), 100_000),
        (("--count", 100_000), None),
        (("--count", 100_001), 16_000),
        (("--max-running", 200_000), 200_000),
        (("--group-size", 100, "--max-jobs", 600), 120_000),
    ],
)
def test_huge_array_gets_max_running_limit(cli_env, options, max_running):
    stdout = cli_env.run_cli("array", "--scheduler", "slurm", "--dry-run", *options, "true").stdout
    assert re.findall(r"max_running = (\d+)", stdout) == ([str(max_running)] if max_running else [])


def test_array_submitted_in_parts_runs_each_task_once(pbs_env):
    options = "--count", 60, "--max-jobs", 2, "--max-running", 20
    pbs_env.run_cli("array", *options, "sh", "-c", "echo $GRIDTUI_INDEX >> ran")
    assert sorted(map(int, pbs_env.read_lines("ran"))) == [*range(60)]


def test_array_that_takes_several_dispatches_is_one_submission(paused_env):
    paused_env.configure_queue(max_array_size=1000)
    batch_job_count = 3 * MAX_STARTS_PER_DISPATCH // 10
    task_count = 10 * batch_job_count
    options = "--count", task_count, "--th:g=10", "--max-jobs", 1000
    paused_env.submit_detached("array", *options, "true")
    directory = paused_env.scheduler.directory
    script = wait_until(lambda: "".join(path.read_text() for path in directory.glob("*.script")))
    assert re.findall("-J (.*)", script) == [f"0-{batch_job_count - 1}"]
