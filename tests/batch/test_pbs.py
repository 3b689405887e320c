"""Torque and PBS Pro, and scheduler failures that a real scheduler cannot produce on demand."""

import json
import subprocess

import pytest

from gridtui.batch.dialect import BatchJobState, SchedulerError
from gridtui.batch.pbs import PbsProDialect, TorqueDialect
from tests.support.array_scripts import (
    BLOCKING_SCRIPT,
    TWO_ROUNDS_EXPECTED_LINES,
    TWO_ROUNDS_SCRIPT,
)
from tests.support.cli_environment import wait_until
from tests.support.python36 import find_python36


def submit_pending_task(cli_env, *options):
    """Submit a task to a paused scheduler, and return its ID and the scheduler's job file."""
    job_id = cli_env.submit_detached("run", *options, "--", "sh", "-c", "echo once >> ran")
    wait_until(lambda: "1.server is Q (queued)" in cli_env.get_subjob_reasons(job_id))
    return job_id, cli_env.scheduler.directory / "1.server.job"


def update_job_attributes(record, **attributes):
    temp_path = record.with_suffix(".draft")
    temp_path.write_text(json.dumps(json.loads(record.read_text()) | attributes))
    temp_path.replace(record)


def run_batch_job(record):
    subprocess.run(["sh", record.with_suffix(".run")], check=True, capture_output=True)


def test_scheduler_is_detected_and_runs_array_larger_than_its_limit(pbs_env):
    cli_env = pbs_env
    cli_env.write_config()
    result = cli_env.run_cli(
        "array",
        "--th:m=4",
        "--th:w=1",
        "--th:mem=1",
        cli_env.write_script("client", TWO_ROUNDS_SCRIPT),
    )
    assert f"goes to {cli_env.scheduler.name}" in result.stderr
    assert sorted(cli_env.read_lines("ran")) == TWO_ROUNDS_EXPECTED_LINES
    ids = {cli_env.get_subjob_rows(1)[f"r1:{index}"].batch_job_id for index in range(5)}
    assert ids <= {"1[0].server", "1[1].server", "1[2].server", "2.server"}


def test_array_elements_have_own_state_and_are_cancelled_when_unneeded(pbs_env):
    cli_env = pbs_env
    directory = cli_env.scheduler.directory
    (directory / "paused").touch()
    job_id = cli_env.submit_detached("array", "--count", 3, "true")
    wait_until(lambda: cli_env.get_subjob_reasons(job_id).count("queued") == 3)
    comment = "Not Running: " + "insufficient amount of resource ncpus " * 3
    update_job_attributes(directory / "1[1].server.job", job_state="Z", comment=comment)
    state_code, exit_status = {"torque": ("C", -11), "pbspro": ("X", -29)}[cli_env.scheduler.name]
    update_job_attributes(
        directory / "1[0].server.job", job_state=state_code, exit_status=exit_status
    )
    wait_until(lambda: cli_env.get_subjob_reasons(job_id).count(f"is Z ({comment})") == 3)
    run_batch_job(directory / "1[1].server.job")
    cli_env.run_cli("wait", job_id)
    wait_until((directory / "1[2].server.deleted").exists)


@pytest.mark.parametrize(
    ("script", "expected_reason"),
    [("echo no server >&2; exit 1", "no server"), ("exit 0", "not listed")],
)
def test_transient_failed_or_empty_listing_fails_no_subjob(paused_env, script, expected_reason):
    cli_env = paused_env
    cli_env.configure_queue(result_wait=30)
    job_id, record = submit_pending_task(cli_env)
    cli_env.wrap_command("qselect", f'[ -e fixed ] || {{ echo >> calls; {script}; }}; "$real"')
    wait_until(
        lambda: (
            expected_reason in cli_env.get_subjob_reasons(job_id)
            and len(cli_env.read_lines("calls")) >= 5
        )
    )
    cli_env.write_file("fixed", "")
    wait_until(lambda: "queued" in cli_env.get_subjob_reasons(job_id))
    run_batch_job(record)
    cli_env.run_cli("wait", job_id)


def test_listing_is_retried_when_job_ends_during_it():
    selections = iter(["1.server 2.server", "2.server"])

    def run_command(command):
        if command[0] == "qselect":
            return next(selections)
        if "1.server" in command:
            raise SchedulerError("qstat: 1.server Job has finished, use -x or -H")
        return "Job Id: 2.server\n    job_state = Q\n"

    statuses = PbsProDialect().list_jobs(run_command, "ann")
    assert [status.submission_id for status in statuses] == ["2.server"]


@pytest.mark.parametrize("dialect", [TorqueDialect(), PbsProDialect()])
@pytest.mark.parametrize(
    ("status", "used", "expected_state"),
    [
        (271, "100:00:00", BatchJobState.TIMED_OUT),
        (265, "100:00:41", BatchJobState.TIMED_OUT),
        (271, "99:59:59", BatchJobState.ENDED),
        (271, "unknown", BatchJobState.ENDED),
    ],
)
def test_killed_job_is_timed_out_if_it_reached_walltime(dialect, status, used, expected_state):
    record = (
        f"Job Id: 1.server\n    job_state = {dialect.terminal_state_codes[0]}\n"
        f"    Exit_status = {status}\n"
        f"    resources_used.walltime = {used}\n    Resource_List.walltime = 100:00:00\n"
    )
    outputs = {"qselect": "1.server", "qstat": record}
    (job_status,) = dialect.list_jobs(lambda command: outputs[command[0]], "ann")
    assert job_status.state is expected_state


def test_submitter_variables_do_not_override_script_variables(pbs_env):
    env = {"gridtui_job": str(pbs_env.work_directory / "mine")}
    result = pbs_env.run_cli("run", "--", "printenv", "gridtui_job", env=env)
    assert result.stdout == f"{env['gridtui_job']}\n"


def test_results_that_arrive_after_batch_job_ends_are_accepted(paused_env):
    paused_env.configure_queue(result_wait=30)
    job_id, record = submit_pending_task(paused_env)
    update_job_attributes(record, job_state="F", Exit_status=0)
    wait_until(lambda: "results are awaited" in paused_env.get_subjob_reasons(job_id))
    run_batch_job(record)
    paused_env.run_cli("wait", job_id)


def test_spool_directory_of_other_version_is_not_modified(paused_env):
    cli_env = paused_env
    cli_env.configure_queue(result_wait=0.2)
    job_id, record = submit_pending_task(cli_env)
    cli_env.run_cli("engine", "stop")
    run_batch_job(record)
    (directory,) = cli_env.list_spool_entries()
    current_version = (directory / "version").read_text()
    (directory / "version").write_text("99\n")
    input_data = (directory / "revoked").read_bytes()
    cli_env.run_cli("engine", "start")
    cli_env.wait_for_state(job_id, "unknown")
    assert "format version '99'" in cli_env.get_subjob_reasons(job_id)
    cli_env.run_cli("cancel", job_id)
    cli_env.run_cli("engine", "stop")
    assert (directory / "revoked").read_bytes() == input_data
    (directory / "version").write_text(current_version)
    cli_env.run_cli("engine", "start")
    cli_env.wait_for_state(job_id, "succeeded")
    assert cli_env.read_lines("ran") == ["once"]


def test_job_unknown_to_scheduler_fails_with_reason_and_never_runs(paused_env):
    job_id, record = submit_pending_task(paused_env)
    record.unlink()
    assert "no longer known" in paused_env.run_cli("wait", job_id, expected_exit_code=1).stderr
    wait_until(lambda: not paused_env.list_spool_entries())
    run_batch_job(record)
    assert not paused_env.read_lines("ran")


def test_subjob_cancelled_while_scheduler_is_down_never_runs(paused_env):
    cli_env = paused_env
    cli_env.wrap_command("qdel", "until [ -e go ]; do sleep 0.05; done")
    job_id, record = submit_pending_task(cli_env)
    cli_env.run_cli("cancel", job_id)
    cli_env.run_cli("wait", job_id, expected_exit_code=3)
    run_batch_job(record)
    cli_env.write_file("go", "")
    assert not cli_env.read_lines("ran")


@pytest.mark.parametrize(
    "error_message", ["cannot connect to server", "No free connections", "Communication failure"]
)
def test_submission_is_repeated_after_transient_error(pbs_env, error_message):
    pbs_env.configure_queue(result_wait=0.5)
    fail_script = f"touch tried; echo qsub: {error_message} >&2; exit 1"
    pbs_env.wrap_command("qsub", f'[ -e tried ] || {{ {fail_script}; }}; "$real" "$@"')
    assert pbs_env.run_cli("run", "--", "echo", "done").stdout == "done\n"


def test_subjobs_that_share_resource_are_submitted_sequentially(pbs_env):
    cli_env = pbs_env
    placement = cli_env.write_placement("A,1,db,n1", "B,9,db,n1", format_id="0102")
    cli_env.run_cli(
        "grid", placement, "--", "sh", "-c", "mkdir lock && echo $PBS_JOBID && rmdir lock"
    )
    assert [cli_env.run_cli("logs", f"1.{data_id}").stdout for data_id in "BA"] == [
        "1.server\n",
        "2.server\n",
    ]


def test_batch_job_runs_on_python_3_6(paused_env):
    paused_env.configure_queue(python=find_python36())
    job_id, record = submit_pending_task(paused_env, "--pre-exec", "true")
    run_batch_job(record)
    paused_env.run_cli("wait", job_id)


def test_spool_directory_error_is_reported_as_reason(paused_env):
    paused_env.configure_queue(spool=str(paused_env.write_file("a-file", "") / "spool"))
    assert "a-file/spool" in paused_env.run_cli("run", "--", "true", expected_exit_code=1).stderr


def test_scheduler_with_missing_commands_is_rejected(cli_env):
    result = cli_env.run_cli(
        "run", "--scheduler", "slurm", "--", "true", env={"PATH": "/none"}, expected_exit_code=2
    )
    assert "sbatch, squeue, scancel are not on PATH" in result.stderr
    assert cli_env.run_cli_json("status") == []


def test_ranks_are_described_by_node_file(pbs_env):
    options = "--np", 3, "--cpus", 2, "--pre-exec", "echo $mpi_nodes > described"
    result = pbs_env.run_cli("run", *options, "--", "sh", "-c", "cat $PBS_NODEFILE")
    assert (result.stdout, pbs_env.read_lines("described")) == ("n1\nn1\nn2\n", ["n1:2,n2:1"])
    (detail,) = pbs_env.client.inspect_subjobs("1")
    assert detail.variables["mpi_nodes"] == "n1:2,n2:1"
    assert "n1:4,n2:2" in pbs_env.run_cli("report", 1).stdout


def test_packed_subjobs_see_own_share_and_users_thread_count(pbs_env):
    pbs_env.configure_queue(directives=["-l mem=1gb"])
    script = "echo $NCPUS$PBS_NP $(wc -l < $PBS_NODEFILE) $OMP_NUM_THREADS >> seen"
    options = "--count", 2, "--group-size", 2
    pbs_env.run_cli("array", *options, "sh", "-c", script, env={"OMP_NUM_THREADS": "7"})
    assert pbs_env.read_lines("seen") == ["1 1 7"] * 2


def test_job_starts_after_purged_job(pbs_env):
    pbs_env.run_cli("array", "--count", 1, "--after", "99.server", "true")


def test_job_starts_if_its_dependency_is_purged_during_submit(pbs_env):
    record = pbs_env.scheduler.directory / "99.server.job"
    record.write_text(json.dumps({"job_state": "R"}))
    pbs_env.wrap_command("qsub", f'rm -f {record}; "$real" "$@"')
    pbs_env.run_cli("array", "--count", 1, "--after", "99.server", "true")


def test_job_waits_for_running_dependency(pbs_env):
    record = pbs_env.scheduler.directory / "99.server.job"
    record.write_text(json.dumps({"job_state": "R"}))
    job_id = pbs_env.submit_detached("array", "--count", 1, "--after", "99.server", "true")
    wait_until(lambda: "is H (held)" in pbs_env.get_subjob_reasons(job_id))
    record.unlink()
    pbs_env.run_cli("wait", job_id)


def test_walltime_is_detected_with_or_without_job_history(pbs_env):
    marker = pbs_env.scheduler.directory / "unchecked"
    marker.touch()
    task = pbs_env.write_script("task", f"sleep 1; rm {marker}; sleep 600")
    pbs_env.run_cli("array", "--count", 1, "--walltime", 1, task, expected_exit_code=1)
    assert pbs_env.get_subjob_states(1) == {"0": "timed_out"}


def test_requeue_that_no_listing_showed_is_not_a_cancel(paused_env):
    cli_env, directory = paused_env, paused_env.scheduler.directory
    task = cli_env.write_script("task", f"[ $GRIDTUI_INDEX = 0 ] || exit 0{BLOCKING_SCRIPT}")
    cli_env.submit_detached("array", "--count", 2, "--max-jobs", 1, task)
    wait_until((directory / "1.server.run").exists)
    cli_env.run_cli("engine", "stop")
    with subprocess.Popen(["sh", directory / "1.server.run"]):
        wait_until(lambda: cli_env.read_lines("began"))
        (directory / "1.server.deleted").touch()
    (directory / "1.server.deleted").unlink()
    run_batch_job(directory / "1.server.job")
    (directory / "paused").unlink()
    cli_env.run_cli("wait", 1, expected_exit_code=1)
    assert cli_env.get_subjob_states(1)["1"] == "succeeded"
    assert "1.server was requeued" in cli_env.get_subjob_reasons("1.0")
