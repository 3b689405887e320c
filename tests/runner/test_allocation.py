"""The slot index, the variables and the memory limit of an attempt, through a real runner."""

import sys

import pytest

from gridtui.runner.shared import protocol
from gridtui.runner.shared.protocol import EMPTY_GRANT, EndReason
from tests.support.polling import wait_until
from tests.support.runner_processes import kill_processes

MEBIBYTE = 2**20
WAIT_FOR_GO = "until [ -e go ]; do sleep 0.03; done"


def start_holder(runner, name, **overrides):
    """Start an attempt that runs until the file "go" exists. Return its id and its slot index."""
    attempt_id = runner.start_attempt(f"echo $GRIDTUI_SLOT >{name}; {WAIT_FOR_GO}", **overrides)
    return attempt_id, runner.wait_for_pid_file(name)


@pytest.mark.parametrize("victim", ["worker", "supervisor"])
def test_slot_index_is_the_lowest_free_one_across_jobs_and_kills(runner, victim):
    holders = [start_holder(runner, f"slot{job_id}", job_id=job_id) for job_id in (1, 2, 3)]
    assert [slot_index for _, slot_index in holders] == [0, 1, 2]
    runner.connection.send_messages(protocol.CancelRequest(holders[1][0], "", True))
    runner.wait_for_attempt_end(holders[1][0])
    runner.connection.expect_message(protocol.AttemptProgress, attempt_id=holders[2][0])

    if victim == "worker":
        kill_processes(runner.list_worker_pids())
    else:
        runner.kill_runner()
        runner.connect_runner()
    assert [start_holder(runner, name, job_id=4)[1] for name in "ab"] == [1, 3]

    (runner.work_directory / "go").touch()
    runner.wait_for_attempt_end(holders[0][0])
    assert runner.run_and_read_output("echo $GRIDTUI_SLOT") == "0\n"


def test_prefetched_attempts_reuse_the_slot_indexes(runner):
    runner.connection.send_messages(protocol.PrefetchLimit(2, None))
    script = "mkdir lock$GRIDTUI_SLOT && echo $GRIDTUI_SLOT >>slots && rmdir lock$GRIDTUI_SLOT"
    attempt_ids = [runner.start_attempt(script, is_prefetched=True) for _ in range(20)]
    assert {runner.wait_for_attempt_end(item).exit_status for item in attempt_ids} == {0}
    assert set((runner.work_directory / "slots").read_text().split()) <= {"0", "1"}


def test_thread_counts_follow_cpus_unless_the_user_sets_them(runner):
    script = "echo $GRIDTUI_CPUS,$OMP_NUM_THREADS,$MKL_NUM_THREADS,$OPENBLAS_NUM_THREADS"
    assert runner.run_and_read_output(script) == "1,,,\n"
    request = {"cpu_count": 4, "sets_thread_counts": True}
    assert runner.run_and_read_output(script, **request) == "4,4,4,4\n"
    inherited = runner.env | {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "8", "GRIDTUI_CPUS": "8"}
    options = {"base_env": inherited, "env": {"OPENBLAS_NUM_THREADS": "1"}}
    assert runner.run_and_read_output(script, **request, **options) == "4,2,4,1\n"


def test_host_lists_count_ranks(runner):
    output = runner.run_and_read_output(
        ["true"],
        cpu_count=4,
        has_ranks=True,
        slot_allocations=[("a", 8), ("b", 4)],
        exec_line="echo $np $mpi_nodes; cat $file",
        hooks={"use_file": "$temp/hosts", "file_line": "$node"},
    )
    assert output == "3 a:2,b:1\na\na\nb\n"


def test_devices_replace_the_inherited_ones_only_if_they_are_requested(runner):
    options = {
        "base_env": runner.env | {"CUDA_VISIBLE_DEVICES": "7", "GRIDTUI_GPUS": "7"},
        "exec_line": "echo $CUDA_VISIBLE_DEVICES/$GRIDTUI_GPUS/$gpus/$GRIDTUI_NODE",
    }
    assert runner.run_and_read_output(["true"], **options) == "7///Node1\n"
    grant = EMPTY_GRANT._replace(gpu_count=2, gpu_ids=["1", "3"])
    assert runner.run_and_read_output(["true"], grant=grant, **options) == "1,3/1,3/1,3/Node1\n"


def test_packed_attempt_fails_rather_than_sharing_unlisted_devices(runner):
    grant = EMPTY_GRANT._replace(gpu_count=1)
    start_holder(runner, "first", grant=grant)
    result = runner.run_attempt("true", grant=grant)
    assert result.end_reason == EndReason.LAUNCH_FAILED
    assert "CUDA_VISIBLE_DEVICES lists too few devices" in result.end_message


def test_grown_time_limit_replaces_the_steps(runner):
    grant = EMPTY_GRANT._replace(time_limit_seconds=600)
    result = runner.run_attempt("sleep 0.1", time_limit_seconds=0.001, grant=grant)
    assert result.end_reason == EndReason.EXITED


def test_memory_limit_is_enforced_after_every_runner_process_was_killed(runner):
    allocate = f"{sys.executable} -Sc 'import time; data = b\"x\" * (90 << 20); time.sleep(600)'"
    grant = EMPTY_GRANT._replace(memory_limit_bytes=50 * MEBIBYTE)
    attempt_id = runner.start_attempt(f"{WAIT_FOR_GO}; {allocate}", grant=grant)
    runner.connection.expect_message(protocol.AttemptProgress, phase="running")
    kill_processes([runner.runner_pid, *runner.list_worker_pids()])
    runner.connect_runner()
    (runner.work_directory / "go").touch()
    result = runner.wait_for_attempt_end(attempt_id)
    assert result.end_reason == EndReason.MEMORY_LIMIT_EXCEEDED
    assert result.end_message.endswith("M of 50M")


def test_hung_discovery_delays_no_attempt(runner):
    path = runner.work_directory / "nvidia-smi"
    listing = "echo 'GPU 0: Tesla T4 (UUID: GPU-1)'"
    path.write_text(f"#!/bin/sh\ncd {runner.work_directory}; touch asked; {WAIT_FOR_GO}; {listing}")
    path.chmod(0o755)
    runner.kill_runner()
    runner.env["PATH"] = f"{runner.work_directory}:{runner.env['PATH']}"
    runner.connect_runner().send_messages(protocol.GpuListRequest(600))
    wait_until((runner.work_directory / "asked").exists)
    assert runner.run_attempt("touch go").exit_status == 0
    assert runner.connection.expect_message(protocol.GpuListResponse) == (["GPU-1"], "")
