"""The batch jobs of a job that the engine cannot load, on a real Slurm."""

import sqlite3
from contextlib import closing

import pytest

from tests.support.array_scripts import BLOCKING_SCRIPT
from tests.support.polling import wait_until

pytestmark = pytest.mark.xdist_group("slurm")


def submit_running_job(cli_env):
    script = cli_env.write_script("task", BLOCKING_SCRIPT)
    job_id = cli_env.submit_detached("array", "--count", 1, script)
    wait_until(lambda: cli_env.read_lines("began"))
    return job_id


def update_stored_status(cli_env, expression):
    """Stop the engine, and set each job's stored status to the SQL `expression`."""
    cli_env.run_cli("engine", "stop")
    with closing(sqlite3.connect(cli_env.state_directory.path / "store.sqlite")) as store, store:
        store.execute(f"UPDATE jobs SET standing = {expression}")


def test_result_of_a_batch_job_is_kept_while_its_job_is_quarantined(slurm_env):
    job_id = submit_running_job(slurm_env)
    update_stored_status(slurm_env, "'x' || standing")
    slurm_env.write_file("go", "")
    wait_until(lambda: not slurm_env.scheduler.list_active_jobs())
    assert "Quarantined" in slurm_env.run_cli("why", job_id).stdout
    update_stored_status(slurm_env, "substr(standing, 2)")
    slurm_env.run_cli("wait", job_id)
    assert slurm_env.read_lines("began") == ["0"]


def test_cancel_of_a_quarantined_job_cancels_its_batch_jobs_and_no_others(slurm_env):
    other_id = slurm_env.scheduler.submit_held_job()
    job_id = submit_running_job(slurm_env)
    update_stored_status(slurm_env, "'x' || standing")
    assert "were not cancelled" not in slurm_env.run_cli("cancel", job_id).stderr
    wait_until(lambda: len(slurm_env.scheduler.list_active_jobs()) == 1)
    assert slurm_env.read_lines("terminated") == ["0"]
    slurm_env.scheduler.release_job(other_id)
    slurm_env.run_cli("engine", "stop")
    slurm_env.run_cli("engine", "start")
    wait_until(lambda: not slurm_env.list_spool_entries())
