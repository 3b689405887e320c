"""No subjob waits for ever, or fails needlessly, when a spool, a runner or the engine fails."""

import os
import shutil
import signal

from tests.support.batch_jobs import (
    STOPPABLE_SCRIPT,
    count_submissions,
    run_batch_job,
    start_batch_job,
    stop_supervisor,
)
from tests.support.batch_schedulers import BatchCliEnvironment, FakePbsScheduler
from tests.support.cli_environment import wait_until
from tests.support.tmpfs_mounts import TmpfsMounts


def submit_pending_array(cli_env, task_count, *arguments):
    """Submit job 1, wait until its only batch job is pending, and return the pool's directory."""
    cli_env.submit_detached("array", "--count", task_count, "--max-jobs", 1, *arguments)
    wait_until(lambda: cli_env.get_subjob_reasons(1).count("is Q") == task_count)
    (pool_directory,) = cli_env.list_spool_entries()
    return pool_directory


def replace_with_fifo(path):
    """Make every open of `path` for reading block."""
    os.mkfifo(fifo_path := path.with_suffix(".fifo"))
    fifo_path.replace(path)


def test_subjobs_claimed_by_given_up_batch_job_are_tracked(paused_env):
    cli_env = paused_env
    cli_env.configure_queue(result_wait=1)
    cli_env.wrap_command("qdel", "true")
    submit_pending_array(cli_env, 3, cli_env.write_script("task", STOPPABLE_SCRIPT))
    batch_job = start_batch_job(cli_env, 1)
    supervisor_pid = stop_supervisor(cli_env)
    cli_env.wait_for_state("1.0", "unknown")
    wait_until(lambda: cli_env.client.list_jobs()[0].is_blocked)
    cli_env.run_cli("give-up", "1.0")
    wait_until(lambda: count_submissions(cli_env) == 2)
    cli_env.write_file("go", "")
    os.kill(supervisor_pid, signal.SIGCONT)
    batch_job.wait()
    cli_env.run_cli("wait", 1, expected_exit_code=1)
    assert cli_env.get_subjob_states(1) == {"0": "lost", "1": "succeeded", "2": "succeeded"}


def test_rerun_is_submitted_while_its_earlier_pool_is_closing(paused_env):
    cli_env = paused_env
    cli_env.configure_queue(result_wait=1)
    pool_directory = submit_pending_array(
        cli_env, 1, cli_env.write_script("task", STOPPABLE_SCRIPT)
    )
    batch_job = start_batch_job(cli_env, 1)
    stop_supervisor(cli_env)
    cli_env.wait_for_state(1, "unknown")
    (output_path,) = pool_directory.glob("*/0.out")
    replace_with_fifo(output_path)
    try:
        cli_env.run_cli("give-up", 1)
        wait_until((cli_env.scheduler.directory / "1.server.deleted").exists)
        cli_env.run_cli("rerun", "--detach", 1)
        wait_until(lambda: count_submissions(cli_env) == 2)
    finally:
        # An open for writing releases the engine's thread.
        with output_path.open("r+b", buffering=0):
            output_path.unlink()
    batch_job.wait()


def test_runner_that_hangs_before_first_claim_blocks_job_and_is_cancelled_with_it(paused_env):
    cli_env = paused_env
    cli_env.configure_queue(result_wait=1)
    replace_with_fifo(submit_pending_array(cli_env, 1, "true") / "template")
    batch_job = start_batch_job(cli_env, 1)
    wait_until(lambda: cli_env.client.list_jobs()[0].is_blocked)
    assert "1.server has been silent" in cli_env.run_cli("why", 1).stdout
    cli_env.run_cli("cancel", 1)
    wait_until((cli_env.scheduler.directory / "1.server.deleted").exists)
    batch_job.wait()


def test_batch_job_that_ended_before_restart_does_not_fail_rest_of_step(paused_env):
    cli_env = paused_env
    cli_env.configure_queue(result_wait=0.5)
    script = "[ $GRIDTUI_INDEX != 0 ] || kill -KILL -$(cut -d' ' -f5 /proc/$PPID/stat)"
    # These limits leave each batch job time for one task.
    options = "--walltime", "10m", "--time-limit", "10m"
    submit_pending_array(cli_env, 3, *options, cli_env.write_script("task", script))
    run_batch_job(cli_env, 1)
    wait_until(lambda: "2.server is Q" in cli_env.get_subjob_reasons(1))
    cli_env.run_cli("engine", "stop")
    run_batch_job(cli_env, 2)
    cli_env.run_cli("engine", "start")
    run_batch_job(cli_env, 3)
    cli_env.wait_for_state("1.2", "succeeded")


def test_engine_killed_while_it_discards_rejected_submission_loses_nothing(paused_env):
    cli_env = paused_env
    cli_env.configure_queue(max_array_size=1)
    cli_env.wrap_command(
        "qsub",
        """mkdir first && exec "$real" "$@"
        mkdir second || exec "$real" "$@"
        rm -r "$(dirname "$1")"; echo yes > removed; until [ -e go ]; do sleep 0.05; done""",
    )
    cli_env.submit_detached("array", "--count", 2, "true")
    wait_until(lambda: cli_env.read_lines("removed"))
    cli_env.kill_engine()
    cli_env.write_file("go", "")
    run_batch_job(cli_env, 1)
    cli_env.run_cli("wait", 1)


def test_subjob_given_up_while_spool_is_unreadable_never_runs(paused_env):
    cli_env = paused_env
    pool_directory = submit_pending_array(cli_env, 2, "sh", "-c", "echo $GRIDTUI_INDEX >> ran")
    cli_env.run_cli("engine", "stop")
    version = (pool_directory / "version").read_text()
    (pool_directory / "version").write_text("99")
    cli_env.run_cli("engine", "start")
    cli_env.wait_for_state(1, "unknown")
    cli_env.run_cli("give-up", "1.0")
    (pool_directory / "version").write_text(version)
    wait_until((pool_directory / "claims/1").is_symlink, "the revocation")
    run_batch_job(cli_env, 1)
    cli_env.wait_for_state("1.1", "succeeded")
    assert cli_env.read_lines("ran") == ["1"]


def test_subjob_that_cannot_be_revoked_in_damaged_spool_is_lost(paused_env):
    pool_directory = submit_pending_array(paused_env, 2, "true")
    shutil.rmtree(pool_directory / "claims")
    paused_env.run_cli("hold", "1.0")
    paused_env.wait_for_state(1, "lost")
    assert "spool was deleted" in paused_env.get_subjob_reasons(1)


def test_step_continues_after_its_spool_was_full(tmp_path):
    spool, task_count = tmp_path / "spool", 60
    scheduler = FakePbsScheduler("pbspro", tmp_path / "pbs")
    with TmpfsMounts(spool) as mounts:
        scheduler.command_prefix = mounts.command_prefix
        with BatchCliEnvironment(tmp_path, scheduler) as cli_env:
            cli_env.configure_queue(spool=str(spool))
            script = "echo $GRIDTUI_INDEX >> ran; until [ -e go ]; do sleep 0.05; done"
            options = "--count", task_count, "--max-jobs", 1
            cli_env.submit_detached("array", *options, "sh", "-c", script)
            cli_env.wait_for_state("1.0", "running")
            mounts.fill_disk(spool)
            cli_env.write_file("go", "")
            wait_until(lambda: cli_env.client.list_jobs()[0].is_blocked)
            mounts.free_disk(spool)
            cli_env.run_cli("wait", 1)
            assert sorted(map(int, cli_env.read_lines("ran"))) == list(range(task_count))
