"""What needs Slurm's accounting database: several clusters, and limits on submitted jobs."""

import pytest

from gridtui.batch.dialect import BatchJobState
from gridtui.batch.slurm import SlurmDialect
from tests.support.polling import wait_until


@pytest.mark.parametrize("selected_by", ["--clusters=b", "-M a,b -p only_b", "wrapper"])
def test_every_command_goes_to_cluster_of_job(accounting_env, clusters, selected_by):
    cli_env, local, remote = accounting_env, clusters["a"], clusters["b"]
    if selected_by == "wrapper":
        cli_env.wrap_command("sbatch", '"$real" --clusters=b "$@"')
    cli_env.configure_queue(directives=["--hold", *{selected_by} - {"wrapper"}])
    if "only_b" in selected_by:
        remote.run_command("scontrol", "create", "PartitionName=only_b", "Nodes=n1")
    job_id = cli_env.submit_detached("run", "--", "true")
    wait_until(lambda: "JobHeldUser" in cli_env.get_subjob_reasons(job_id))
    (row,) = cli_env.get_subjob_rows(job_id).values()
    number = row.batch_job_id.removesuffix(";b")
    while int(unrelated_id := local.submit_held_job()) < int(number):
        local.run_command("scancel", unrelated_id)
    assert unrelated_id == number

    cli_env.kill_engine()
    cli_env.run_cli("cancel", job_id)
    wait_until(lambda: not remote.list_active_jobs())
    assert len(local.list_active_jobs()) == 1
    local.run_command("scancel", unrelated_id)

    def get_states():
        dialect = SlurmDialect("b" if selected_by == "--clusters=b" else "")
        records = dialect.query_accounting(
            lambda words: local.run_command(*words), row.batch_job_id
        )
        return [(record.name.partition(".")[0], record.state) for record in records]

    wait_until(lambda: get_states() == [("true", BatchJobState.CANCELLED)])


def test_array_runs_on_other_cluster(accounting_env):
    accounting_env.configure_queue(directives=["--clusters=b"])
    accounting_env.run_cli("array", "--count", 2, "sh", "-c", "echo $SLURM_CLUSTER_NAME >> ran")
    assert accounting_env.read_lines("ran") == ["b", "b"]


@pytest.mark.parametrize(
    ("entity", "expected_reason"),
    [("user root", "AssocGrpSubmitJobsLimit"), ("qos normal", "QOSGrpSubmitJobsLimit")],
)
def test_subjobs_wait_for_submit_limit(accounting_env, entity, expected_reason):
    cli_env, scheduler = accounting_env, accounting_env.scheduler

    def set_limit(value):
        scheduler.run_command(*f"sacctmgr -i modify {entity} set GrpSubmitJobs={value}".split())
        show = "scontrol", "show", "assoc_mgr"
        wait_until(lambda: ("GrpSubmitJobs=1(" in scheduler.run_command(*show)) == (value == 1))

    set_limit(1)
    try:
        held_job_id = scheduler.submit_held_job()
        job_id = cli_env.submit_detached("array", "--count", 3, "true")
        wait_until(lambda: expected_reason in cli_env.get_subjob_reasons(job_id))
        assert set(cli_env.get_subjob_states(job_id).values()) == {"queued"}
        scheduler.release_job(held_job_id)
        cli_env.run_cli("wait", job_id)
    finally:
        set_limit(-1)
