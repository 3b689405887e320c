"""On a full host or node disk, nothing starts, no result is lost, and the cause is reported."""

import os
import signal
import time

import pytest

from gridtui.client.api import EngineClient
from tests.support import blocking_job
from tests.support.cli_environment import CliEnvironment, is_process_alive
from tests.support.polling import wait_until
from tests.support.process_stats import signal_processes
from tests.support.ssh_server import SshServer
from tests.support.tmpfs_mounts import TmpfsMounts


@pytest.fixture
def mounts(tmp_path):
    with TmpfsMounts(tmp_path / "state", tmp_path / "runners") as mounts:
        yield mounts


@pytest.fixture
def cli_env(tmp_path, mounts):
    with (
        SshServer(tmp_path / "sshd", command_prefix=mounts.command_prefix) as sshd,
        CliEnvironment(tmp_path, sshd, mounts.command_prefix) as cli_env,
    ):
        cli_env.client = EngineClient(
            cli_env.state_directory._replace(
                path=mounts.resolve_path(cli_env.state_directory.path)
            ),
            autostart=False,
        )
        cli_env.write_config(
            nodes={"n[1-2]": {"slots": 1, "runner_dir": str(tmp_path / "runners")}}
        )
        yield cli_env


def test_full_store_pauses_dispatch_and_loses_no_result(cli_env, mounts):
    long_job = blocking_job.submit_job(cli_env, "A,n1", "B,n1")
    short_job = blocking_job.submit_job(cli_env, "C,n2;3")
    blocking_job.wait_until_running(cli_env, long_job, "A")
    blocking_job.wait_until_running(cli_env, short_job, "C")
    mounts.fill_disk(cli_env.state_directory.path)
    blocking_job.release_subjobs(cli_env, "A", "C")
    cli_env.wait_for_state(f"{long_job}.A", "succeeded")
    cli_env.wait_for_state(short_job, "failed")
    assert "cannot be written" in cli_env.run_cli("engine", "status").stdout
    assert "full" in cli_env.run_cli("run", "--", "touch", "ran", expected_exit_code=4).stderr
    cli_env.run_cli("run", "--send=blocking", "--", "true", expected_exit_code=4)
    assert [job["state"] for job in cli_env.run_cli_json("status")] == ["running", "failed"]
    cli_env.run_cli("wait", short_job, expected_exit_code=1)
    cli_env.kill_engine()
    assert blocking_job.list_started_subjobs(cli_env) == ["A", "C"]

    cli_env.run_cli("engine", "start")
    mounts.free_disk(cli_env.state_directory.path)
    blocking_job.release_subjobs(cli_env)
    cli_env.run_cli("wait", long_job)
    assert [job["state"] for job in cli_env.run_cli_json("status")] == ["succeeded", "failed"]
    assert blocking_job.list_started_subjobs(cli_env) == ["A", "B", "C"]
    assert not (cli_env.work_directory / "ran").exists()


def test_engine_started_on_a_full_disk_can_cancel_a_job(cli_env, mounts):
    job = blocking_job.submit_job(cli_env, "A,n1")
    (pid,) = blocking_job.wait_until_running(cli_env, job, "A")
    cli_env.kill_engine()
    mounts.fill_disk(cli_env.state_directory.path)
    assert "cannot be written" in cli_env.run_cli("cancel", job, expected_exit_code=4).stderr
    wait_until(lambda: not is_process_alive(pid), timeout=20)
    mounts.free_disk(cli_env.state_directory.path)
    cli_env.run_cli("wait", job, expected_exit_code=3)


def test_store_closed_on_a_full_disk_reopens(cli_env, mounts):
    cli_env.run_cli("run", "--", "true", env={f"BULK{n}": "x" * 100_000 for n in range(5)})
    mounts.fill_disk(cli_env.state_directory.path)
    cli_env.run_cli("engine", "stop")
    mounts.free_disk(cli_env.state_directory.path)
    assert cli_env.run_cli_json("status", "1")["state"] == "succeeded"


def test_output_is_readable_while_the_result_is_uncommitted(cli_env, mounts):
    script = "until [ -e go ]; do sleep 0.03; done; echo last"
    job = cli_env.submit_detached("run", "--nodes=n1", "--", "sh", "-c", script)
    cli_env.wait_for_state(job, "running")
    mounts.fill_disk(cli_env.state_directory.path)
    blocking_job.release_subjobs(cli_env)
    cli_env.wait_for_state(job, "succeeded")
    assert cli_env.run_cli("logs", job).stdout == "last\n"


def test_node_reports_a_full_disk_and_continues_when_space_is_freed(cli_env, mounts):
    cli_env.run_cli("nodes", "check", "n1")
    mounts.fill_disk(cli_env.root_directory / "runners")
    names = [f"D{number:02}" for number in range(40)]
    blocking_job.release_subjobs(cli_env)
    job = blocking_job.submit_job(cli_env, *(f"{name},n1" for name in names))
    wait_until(lambda: "No space left" in cli_env.run_cli("why", job).stdout)
    assert "No space left" in cli_env.run_cli("nodes", "check", "n1", expected_exit_code=1).stdout
    assert cli_env.run_cli_json("status", job)["blocked"]
    mounts.free_disk(cli_env.root_directory / "runners")
    cli_env.run_cli("wait", job)
    assert blocking_job.list_started_subjobs(cli_env) == names


def test_full_store_blocks_a_queued_job_and_notifies_without_a_commit(cli_env, mounts):
    cli_env.run_cli("nodes", "check", "n1")
    options = ["--node-wait-time=1", "--notify=echo $GRIDTUI_EVENT >>pager"]
    job = blocking_job.submit_job(cli_env, "A,n1", "B,n1", "C,n1", options=options)
    blocking_job.wait_until_running(cli_env, job, "A")
    mounts.fill_disk(cli_env.state_directory.path)
    blocking_job.release_subjobs(cli_env)
    wait_until(lambda: cli_env.read_lines("pager") == ["blocked"])
    assert cli_env.run_cli_json("status", job)["blocked"]
    for name in "BC":
        assert "cannot be written" in cli_env.client.explain_state(f"{job}.{name}")
    mounts.free_disk(cli_env.state_directory.path)
    cli_env.run_cli("wait", job)
    wait_until(lambda: cli_env.read_lines("pager") == ["blocked", "end"])


def test_node_with_a_full_disk_is_drained_and_resumes_with_no_work(cli_env, mounts):
    def get_drain_reason():
        return next(node.drain_reason for node in cli_env.client.list_nodes() if node.name == "n1")

    cli_env.run_cli("nodes", "check", "n1")
    mounts.fill_disk(cli_env.root_directory / "runners")
    blocking_job.release_subjobs(cli_env)
    # The journal's last page still has space for a few attempts.
    job = blocking_job.submit_job(cli_env, *(f"D{number},n1" for number in range(40)))
    wait_until(lambda: "Drained automatically" in get_drain_reason())
    cli_env.run_cli("cancel", job)
    mounts.free_disk(cli_env.root_directory / "runners")
    wait_until(lambda: not get_drain_reason())


def test_full_output_disk_blocks_only_its_job_and_is_a_file_event(tmp_path):
    directory = tmp_path / "outputs"
    with (
        TmpfsMounts(directory, size="1m,nr_inodes=8") as mounts,
        SshServer(tmp_path / "sshd", command_prefix=mounts.command_prefix) as sshd,
        CliEnvironment(tmp_path, sshd) as cli_env,
    ):
        cli_env.write_config(nodes={"n1": {"slots": 1}})
        options = ["--nodes=n1", f"--out={directory}/$id.out", f"--rep={directory}/$id.rep"]
        # The command uses up the disk's blocks and inodes, so that its report cannot be written.
        script = f"cd {directory}; cat /dev/zero >filler; for n in $(seq 8); do touch f$n; done; :"
        cli_env.run_cli("wait", cli_env.submit_detached("run", *options, "--", "sh", "-c", script))
        events = cli_env.run_cli_json("events", "1")
        assert [event["kind"] for event in events if "No space" in event["text"]] == ["file"]

        job = cli_env.submit_detached("run", *options, "--", "true")
        wait_until(lambda: cli_env.client.get_job(job).job.is_blocked)
        cli_env.run_cli("run", "--nodes=n1", "--", "true")
        assert not any(node.drain_reason for node in cli_env.client.list_nodes())
        for path in mounts.resolve_path(directory).iterdir():
            path.unlink()
        cli_env.run_cli("wait", job)


def test_inputs_wait_for_space_on_a_node_that_is_nearly_full(cli_env, mounts, tmp_path):
    cli_env.run_cli("nodes", "check", "n1")
    mounts.fill_disk(tmp_path / "runners")
    filler_path = mounts.resolve_path(tmp_path / "runners/filler")
    # This leaves enough space for the journal, but not for the input.
    os.truncate(filler_path, filler_path.stat().st_size - 300_000)
    cli_env.write_file("input", bytes(1_000_000))
    options = [cli_env.write_placement("A,n1", "B,n1"), "--send=input", "--", "test", "-s", "input"]
    cancelled_job, job = (cli_env.submit_detached("grid", *options) for _ in range(2))
    wait_until(lambda: "input: No space left" in cli_env.run_cli("why", cancelled_job).stdout)
    cli_env.run_cli("cancel", cancelled_job)
    cli_env.run_cli("wait", cancelled_job, expected_exit_code=3)
    wait_until(lambda: "input: No space left" in cli_env.run_cli("why", job).stdout)
    mounts.free_disk(tmp_path / "runners")
    cli_env.run_cli("wait", job)


def test_cancel_of_a_fetch_that_waits_for_space_ends_as_cancelled(cli_env, mounts):
    path = cli_env.work_directory
    script = f"touch {path}/started; until [ -e {path}/release ]; do sleep 0.05; done; echo 1 >data"
    job = cli_env.submit_detached("run", "--nodes=n1", "--fetch=data", "--", "sh", "-c", script)
    wait_until((path / "started").exists)
    mounts.fill_disk(cli_env.state_directory.path)
    (path / "release").touch()
    wait_until(lambda: "A result cannot be written" in cli_env.run_cli("why", job).stdout)
    # The runner receives the cancel together with the engine's next request for the results.
    session_pids = cli_env.sshd.list_session_pids()
    signal_processes(session_pids, signal.SIGSTOP)
    try:
        cli_env.run_cli("cancel", job, expected_exit_code=4)
        time.sleep(1.2)
    finally:
        signal_processes(session_pids, signal.SIGCONT)
    [row] = wait_until(
        lambda: [row for row in cli_env.get_subjob_rows(job).values() if row.ended_at]
    )
    assert (row.state, row.exit_status) == ("cancelled", 0)
    assert "Its files are kept in" in row.reason
