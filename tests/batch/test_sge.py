"""Behaviour specific to Grid Engine."""

import pytest

from tests.support.batch_jobs import STOPPABLE_SCRIPT, stop_supervisor
from tests.support.cli_environment import wait_until

pytestmark = pytest.mark.xdist_group("sge")


def test_job_in_error_state_shows_reason_and_can_be_cancelled(sge_env):
    sge_env.configure_queue(directives=["-i /no/such/input"])
    job_id = sge_env.submit_detached("run", "--", "true")
    wait_until(lambda: sge_env.client.list_jobs()[0].is_blocked)
    assert "Eqw" in sge_env.get_subjob_reasons(job_id)
    wait_until(lambda: "/no/such/input" in sge_env.run_cli("why", job_id).stdout)
    sge_env.run_cli("cancel", job_id)
    sge_env.run_cli("run", "--deadline", 0.5, "--", "true", expected_exit_code=3)


def test_hard_time_limit_is_detected_from_accounting(sge_env):
    command = "sh", "-c", "echo yes > began; sleep 600"
    sge_env.run_cli("run", "--walltime", 2, "--", *command, expected_exit_code=None)
    (row,) = sge_env.get_subjob_rows(1).values()
    assert "reached its wall time" in row.reason
    # On a stalled machine, the batch job ends before it takes the subjob.
    assert row.state == "timed_out" or not sge_env.read_lines("began")


def test_task_that_fits_no_host_is_rejected(sge_env):
    result = sge_env.run_cli("run", "--np", 99, "--", "true", expected_exit_code=1)
    assert "no suitable queues" in result.stderr


def test_unresponsive_batch_job_is_cancelled_through_scheduler_and_replaced(sge_env):
    task = sge_env.write_script("task", f"[ $GRIDTUI_INDEX = 0 ] || exit 0{STOPPABLE_SCRIPT}")
    sge_env.submit_detached("array", "--count", 2, "--max-jobs", 1, task)
    stop_supervisor(sge_env)
    sge_env.wait_for_state("1.0", "unknown")
    sge_env.run_cli("cancel", "--now", "1.0")
    sge_env.run_cli("wait", 1, expected_exit_code=None)
    assert sge_env.get_subjob_states(1) == {"0": "cancelled", "1": "succeeded"}
