"""Scheduler output that the test clusters cannot produce, and lines of the batch script."""

import os
import subprocess
import sys

import pytest

from gridtui.batch import script
from gridtui.batch.dialect import BatchJobState, SchedulerError, SubmissionSpec
from gridtui.batch.scheduler_client import DIALECTS, QueueLimitError, SchedulerClient
from gridtui.batch.slurm import SlurmDialect
from gridtui.config.schema import QueueConfig
from gridtui.config.settings import DEFAULT_SETTINGS
from gridtui.core.plan import StepPlan
from gridtui.runner.shared.rank_hosts import divide_slots


def write_program(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("usage", "category", "queue_limit", "expected_cause"),
    [
        ("0.7s 273.492MB", "-l h_rt=3600,h_vmem=100M", "h_rt INFINITY", "h_vmem=100M"),
        ("0.7s 173.492MB", "-l h_rt=3600,h_vmem=100M", "h_rt INFINITY", "h_rt=3600"),
        ("130.0s 17.535MB", "NONE", "h_cpu 00:01:00", "h_cpu=00:01:00"),
        ("0.1s 3.273MB", "NONE", "h_rt 1:00:00,[n1=2:00:00]", "h_rt=1:00:00"),
        ("0.1s 3.273MB", "NONE", "h_rt INFINITY", "h_rt, h_cpu, or h_vmem limit"),
    ],
)
def test_sge_hard_limit_is_identified(usage, category, queue_limit, expected_cause):
    cpu, memory = usage.split()
    record = (
        "=====\nqname all.q\nslots 2\nfailed 37  : qmaster enforced h_rt, h_cpu, or h_vmem limit\n"
        f"cpu {cpu}\nmaxvmem {memory}\ncategory {category}\n"
    )
    outputs = {"qacct": record, "qconf": queue_limit}
    (status,) = DIALECTS["sge"].query_accounting(lambda command: outputs[command[0]], "1")
    assert status.native_state.endswith(expected_cause)
    assert status.state.name == ("TIMED_OUT" if "h_rt=" in expected_cause else "LIMIT_EXCEEDED")


@pytest.mark.parametrize(
    ("attributes", "expected_state"),
    [
        ("job_state = F|comment = Job run and finished|Exit_status = 0|run_count = 1", "ENDED"),
        ("job_state = F|comment = Job run and terminated by ann@n1|Exit_status = 0", "CANCELLED"),
        ("job_state = X|comment = Subjob terminated", "CANCELLED"),
        ("job_state = F|comment = Job run and terminated by Scheduler@n1", "PREEMPTED"),
        ("job_state = F|Exit_status = -20", "NODE_FAILED"),
        ("job_state = F|Exit_status = -27", "LIMIT_EXCEEDED"),
        ("job_state = F|Exit_status = 0|run_count = 2", "REQUEUED"),
        ("job_state = Q|run_count = 1", "REQUEUED"),
        ("job_state = R|run_count = 2", "RUNNING"),
        ("job_state = H|run_count = 21", "PENDING"),
        ("job_state = S|run_count = 1", "SUSPENDED"),
    ],
)
def test_pbs_pro_state_is_parsed(attributes, expected_state):
    record = "\n    ".join(["Job Id: 1.server", *attributes.split("|")])
    (status,) = DIALECTS["pbspro"].query_accounting(lambda _: record, "1.server")
    assert status.state.name == expected_state


def test_slurm_job_that_exits_in_its_grace_time_is_preempted():
    values = "a", "7", "N/A", "COMPLETED", "0", "2027-01-08T05:00:00", "1-00:00:00", "None", "x y"

    def run_squeue(command):
        widths = [int(column.partition(":")[2]) for column in command[-1].split(",")]
        return "CLUSTER: a\n" + "".join(map(str.ljust, values, widths, strict=True))

    (status,) = SlurmDialect().list_jobs(run_squeue, "ann")
    assert status.name == "x y"
    assert (status.state, status.walltime_seconds) == (BatchJobState.PREEMPTED, 86400)


@pytest.mark.parametrize(
    ("clusters", "output", "expected_commands"),
    [
        ("", "7", [["scancel", "7_1"]]),
        ("", "7;b", [["scancel", "--clusters=b", "7_1"]]),
        ("b", "7;b", [["scancel", "--clusters=b", "7_1"]]),
        ("a,b", "7;b", [["scancel", "--clusters=b", "7_1"]]),
        ("a,b", "7", []),
    ],
)
def test_slurm_job_is_cancelled_only_on_its_own_cluster(clusters, output, expected_commands):
    dialect = SlurmDialect(clusters)
    element_id = dialect.format_array_element_id(dialect.parse_submission_id(output), 1)
    assert dialect.build_cancel_commands([element_id]) == expected_commands


@pytest.mark.parametrize(
    ("scheduler", "message", "is_limit"),
    [
        ("slurm", "AssocGrpSubmitJobsLimit", True),
        ("slurm", "QOSGrpSubmitJobsLimit", True),
        ("slurm", "QOSMaxSubmitJobPerUserLimit", True),
        ("slurm", "QOSMaxWallDurationPerJobLimit (job submit limit, size and/or time)", False),
        ("sge", "job rejected: only 1 jobs are allowed per user", True),
        ("pbspro", "would exceed per-user limit", True),
        ("torque", "Maximum number of jobs already in queue for user", True),
    ],
)
def test_limit_on_queued_jobs_is_told_from_rejection(tmp_path, scheduler, message, is_limit):
    program = tmp_path / DIALECTS[scheduler].submit_command[0]
    write_program(program, f"echo '{message}' >&2; exit 1")
    client = SchedulerClient.from_queue(QueueConfig(scheduler=scheduler), {"PATH": str(tmp_path)})
    with pytest.raises(SchedulerError) as raised:
        client.submit_script(str(program), "/")
    assert raised.type is (QueueLimitError if is_limit else SchedulerError)


def test_slurm_rank_counts_are_expanded_for_each_host(tmp_path):
    write_program(tmp_path / "scontrol", "printf '%s\\n' a b c d e")
    env = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_TASKS_PER_NODE": "3,12(x2),1(x2)"}
    output = subprocess.check_output(
        SlurmDialect.rank_hosts_command, shell=True, env=env, text=True
    )
    assert divide_slots(output, 58) == [("a", 6), ("b", 24), ("c", 24), ("d", 2), ("e", 2)]


def test_next_python_is_tried_if_one_cannot_run(tmp_path, monkeypatch):
    foreign_binary = tmp_path / "foreign"
    foreign_binary.write_bytes(b"\x7fELF" + bytes(60))
    foreign_binary.chmod(0o755)
    write_program(tmp_path / "broken", "exit 127")
    (tmp_path / "working").symlink_to(sys.executable)
    candidates = "missing", str(foreign_binary), "~/broken", "~/working"
    monkeypatch.setattr(script, "_PYTHON_CANDIDATES", candidates)
    (tmp_path / script.ENVIRONMENT_FILE_NAME).touch()
    (tmp_path / script.RUNNER_ARCHIVE_FILE_NAME).write_text("print('started')")
    (tmp_path / "tag").mkdir()
    step = StepPlan("main", DEFAULT_SETTINGS, queue_config=QueueConfig(scheduler="sge"))
    text = script.render_batch_script(step, SubmissionSpec("name", 1), str(tmp_path / "tag"))
    subprocess.run(["sh", "-c", text], env={"HOME": str(tmp_path), "PATH": os.defpath}, check=True)
    assert (tmp_path / "tag/0.log").read_text().endswith("started\n")


@pytest.mark.parametrize(("thread_count", "is_kept"), [("8", False), ("2", True)])
def test_pbs_allocation_of_submitter_is_dropped(thread_count, is_kept):
    environ = {"PBS_JOBID": "1", "NCPUS": "8", "TMPDIR": "/job", "PBS_SERVER": "s"}
    text = script.render_environment_file(environ | {"OMP_NUM_THREADS": thread_count})
    assert [name for name in environ if name in text] == ["PBS_SERVER"]
    assert ("OMP_NUM_THREADS" in text) == is_kept


def test_element_of_held_pbs_array_is_held():
    output = "Job Id: 1[].s\n    job_state = H\nJob Id: 1[0].s\n    job_state = Q\n"
    (status,) = DIALECTS["pbspro"].query_accounting(lambda _: output, "1[].s")
    assert status.native_state == "H (held)"
