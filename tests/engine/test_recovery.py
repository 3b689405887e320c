"""After an engine, connection, runner or node fails, no result is lost and nothing runs twice."""

import subprocess
import sys
import time

import pytest

from gridtui.protocol.requests import ListEventsRequest, ReadOutputRequest, WatchRequest
from tests.support import blocking_job
from tests.support.cli_environment import CliEnvironment, is_process_alive
from tests.support.polling import wait_until
from tests.support.process_stats import read_counter
from tests.support.runner_processes import kill_processes, list_worker_pids
from tests.support.ssh_server import FAST_KEX_OPTION, SshServer


def get_node_view(cli_env, name):
    return next(view for view in cli_env.client.list_nodes() if view.name == name)


@pytest.mark.parametrize("shutdown", ["killed", "stopped"])
def test_subjobs_continue_without_the_engine_and_their_results_are_collected(ssh_env, shutdown):
    cli_env = ssh_env
    cli_env.write_config(nodes={"n1": {"slots": 2}})
    job = blocking_job.submit_job(cli_env, "A,n1;3", "B,n1", "C,n1", "D,local")
    _, *other_pids = blocking_job.wait_until_running(cli_env, job, "A", "B", "D")
    if shutdown == "killed":
        cli_env.kill_engine()
    else:
        cli_env.run_cli("engine", "stop")
    blocking_job.release_subjobs(cli_env, "A")
    assert all(map(is_process_alive, other_pids))
    assert not cli_env.run_cli_json("engine", "status")["running"]
    cli_env.run_cli("engine", "start")
    blocking_job.wait_until_running(cli_env, job, "B", "C", "D")
    blocking_job.release_subjobs(cli_env)
    cli_env.run_cli("wait", job, expected_exit_code=1)
    assert [row.exit_status for row in cli_env.get_subjob_rows(job).values()] == [3, 0, 0, 0]
    assert blocking_job.list_started_subjobs(cli_env) == ["A", "B", "C", "D"]
    cli_env.run_cli("engine", "stop")
    wait_until(lambda: not cli_env.list_process_ids(), "the runners to exit")


def test_prefetched_subjobs_run_once_each_although_the_engine_is_killed(cli_env):
    cli_env.write_config(nodes={"local": {"slots": 2}})
    script = "echo $GRIDTUI_INDEX >> started"
    job = cli_env.submit_detached("array", "--local", "--count", 400, "sh", "-c", script)
    wait_until(lambda: len(cli_env.read_lines("started")) >= 20)
    cli_env.kill_engine()
    cli_env.run_cli("wait", job)
    assert sorted(map(int, cli_env.read_lines("started"))) == list(range(400))


def test_waiting_command_survives_an_engine_crash(cli_env):
    script = "echo one; until [ -e go ]; do sleep 0.03; done; echo two; exit 5"
    submitter = cli_env.start_cli("run", "--", "sh", "-c", script)
    assert submitter.stdout.readline() == "one\n"
    cli_env.kill_engine()
    cli_env.write_file("go", "")
    assert (submitter.stdout.read(), submitter.wait()) == ("two\n", 5)


def test_cancel_is_delivered_when_a_node_that_was_down_at_restart_reconnects(ssh_env):
    cli_env = ssh_env
    cli_env.write_config(nodes={"n1": {"slots": 2}})
    job = blocking_job.submit_job(cli_env, "A,n1", "B,n1", "C,local")
    cancelled_pid, *_ = blocking_job.wait_until_running(cli_env, job, "A", "B", "C")
    cli_env.kill_engine()
    cli_env.sshd.stop()
    cli_env.run_cli("engine", "start")
    wait_until(
        lambda: cli_env.get_subjob_states(job) == {"A": "unknown", "B": "unknown", "C": "running"}
    )
    cli_env.run_cli("cancel", f"{job}.A")
    cli_env.kill_engine()
    blocking_job.release_subjobs(cli_env, "B", "C")
    cli_env.run_cli("engine", "start")
    assert cli_env.get_subjob_states(job)["A"] == "cancelling" and is_process_alive(cancelled_pid)
    cli_env.sshd.start()
    cli_env.run_cli("wait", job, expected_exit_code=1)
    assert cli_env.get_subjob_states(job) == {"A": "cancelled", "B": "succeeded", "C": "succeeded"}
    assert not is_process_alive(cancelled_pid)
    assert blocking_job.list_started_subjobs(cli_env) == ["A", "B", "C"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("reboot", "node restarted"),
        ("no journal", "journal cannot be read: No such file"),
        ("empty journal", "journal is corrupt at byte"),
    ],
)
def test_subjob_is_lost_if_its_node_returns_without_a_result(tmp_path, damage, cause):
    (boot_id_path := tmp_path / "boot_id").write_text("first\n")
    bind_mounts = {"/proc/sys/kernel/random/boot_id": boot_id_path}
    with (
        SshServer(tmp_path / "sshd", bind_mounts=bind_mounts) as sshd,
        CliEnvironment(tmp_path, sshd) as cli_env,
    ):
        job = blocking_job.submit_job(cli_env, "A,n1")
        pids = [*blocking_job.wait_until_running(cli_env, job, "A"), cli_env.get_runner_pid("n1")]
        sshd.stop()
        (journal,) = sshd.home_directory.rglob("worker-*.journal")
        kill_processes([*list_worker_pids(journal.parent), *reversed(pids)])
        if damage == "reboot":
            boot_id_path.write_text("second\n")
        elif damage == "no journal":
            journal.unlink()
        else:
            journal.write_bytes(journal.read_bytes().partition(b"\n")[0] + b"\n" + bytes(512))
        sshd.start()
        assert cause in cli_env.run_cli("wait", job, expected_exit_code=1).stderr
        assert (cause in cli_env.run_cli("events").stdout) == (damage != "reboot")
        assert cli_env.get_subjob_states(job) == {"A": "lost"}
        assert blocking_job.list_started_subjobs(cli_env) == ["A"]


def finish_subjob_without_engine(cli_env, line):
    """Return the job ID, and the journal that holds the only copy of subjob A's result on n1."""
    job = blocking_job.submit_job(cli_env, line)
    blocking_job.wait_until_running(cli_env, job, "A")
    cli_env.kill_engine()
    blocking_job.release_subjobs(cli_env, "A")
    wait_until(lambda: not cli_env.get_runner_pid("n1"))
    (journal,) = cli_env.sshd.home_directory.rglob("journal")
    return job, journal


@pytest.mark.parametrize("tail", [b'["ended",1,[1,"exi', bytes(4096)], ids=["torn", "zeroed"])
def test_result_before_a_corrupt_journal_record_is_collected(ssh_env, tail):
    cli_env = ssh_env
    job, journal = finish_subjob_without_engine(cli_env, "A,n1;3")
    journal.write_bytes(journal.read_bytes() + tail)
    cli_env.run_cli("wait", job, expected_exit_code=1)
    assert cli_env.get_subjob_rows(job)["A"].exit_status == 3
    assert blocking_job.list_started_subjobs(cli_env) == ["A"]


def test_subjob_with_a_zeroed_start_record_does_not_run_again(ssh_env):
    cli_env = ssh_env
    job, journal = finish_subjob_without_engine(cli_env, "A,n1")
    header, records = journal.read_bytes().split(b"\n", 1)
    journal.write_bytes(header + b"\n" + bytes(len(records)))
    cli_env.run_cli("wait", job, expected_exit_code=None)
    assert cli_env.get_subjob_states(job) == {"A": "lost"}
    assert blocking_job.list_started_subjobs(cli_env) == ["A"]


def test_given_up_subjob_is_killed_when_its_node_reconnects_after_a_restart(ssh_env):
    cli_env = ssh_env
    job = blocking_job.submit_job(cli_env, "A,n1")
    (orphan_pid,) = blocking_job.wait_until_running(cli_env, job, "A")
    cli_env.sshd.stop()
    cli_env.wait_for_state(job, "unknown")
    cli_env.run_cli("give-up", "--node", "n1")
    cli_env.kill_engine()
    cli_env.sshd.start()
    cli_env.run_cli("engine", "start")
    wait_until(lambda: not is_process_alive(orphan_pid))
    cli_env.run_cli("run", "--nodes=n1", "--", "true")
    assert (
        cli_env.get_subjob_states(job) == {"A": "lost"}
        and "understood" not in cli_env.run_cli("events").stdout
    )


@pytest.mark.parametrize("shutdown", ["killed", "stopped"])
def test_subjob_given_up_after_a_restart_keeps_its_output(ssh_env, shutdown):
    cli_env = ssh_env
    job = cli_env.submit_detached(
        "run", "--nodes=n1", "--", "sh", "-c", "echo so far; exec sleep 600"
    )
    wait_until(lambda: cli_env.run_cli("logs", job).stdout)
    (output_path,) = (entry.output_path for entry in cli_env.client.list_subjobs(job))
    if shutdown == "killed":
        wait_until(
            lambda: (
                output_path.encode()
                in (cli_env.state_directory.path / "store.sqlite-wal").read_bytes()
            )
        )
        cli_env.kill_engine()
    else:
        cli_env.run_cli("engine", "stop")
    cli_env.sshd.stop()
    cli_env.run_cli("give-up", job)
    assert [entry.output_path for entry in cli_env.client.list_subjobs(job)] == [output_path]
    cli_env.sshd.start()
    wait_until(lambda: cli_env.run_cli("logs", job, expected_exit_code=None).stdout == "so far\n")


def test_node_is_retried_for_the_next_job_after_reconnection_stopped(ssh_env):
    cli_env = ssh_env
    cli_env.write_config(nodes={"n1": {"slots": 1}})
    cli_env.sshd.stop()
    job = blocking_job.submit_job(cli_env, "A,n1")
    wait_until(lambda: get_node_view(cli_env, "n1").connection_state == "down")
    with cli_env.client.watch_changes(WatchRequest(int(job), interval_seconds=0)) as stream:
        changes = iter(stream)
        next(changes)
        cli_env.run_cli("cancel", job)
        # The engine sends one more node update when it stops reconnecting.
        next(change for change in changes if change.nodes)
    cli_env.sshd.start()
    cli_env.run_cli("grid", cli_env.write_placement("A,n1"), "--node-wait-time=30", "--", "true")


def test_notify_command_with_endless_output_is_killed_with_bounded_memory(cli_env):
    cli_env.run_cli("engine", "start")
    cli_env.run_cli("run", "--notify", "yes >&2", "--hook-time-limit=2", "--", "true")
    wait_until(lambda: "notify was killed" in str(cli_env.client.list_events(ListEventsRequest())))
    assert read_counter(cli_env.get_engine_pid(), "status", "VmHWM") < 100_000


def test_unresponsive_node_is_detected_within_30_seconds_on_both_transports(tmp_path):
    with (
        SshServer(tmp_path / "sshd", options=[FAST_KEX_OPTION]) as sshd,
        CliEnvironment(tmp_path, sshd) as cli_env,
    ):
        cli_env.write_config(
            nodes={"n1": {"transport": "paramiko"}, "n2": {"transport": "openssh"}}
        )
        job = blocking_job.submit_job(cli_env, "A,n1", "B,n2")
        blocking_job.wait_until_running(cli_env, job, "A", "B")
        sshd.suspend_sessions()
        suspended_at = time.time()
        blocking_job.release_subjobs(cli_env)
        cli_env.run_cli("wait", job)
        timeout_events = [
            event for event in cli_env.run_cli_json("events") if "no response" in event["text"]
        ]
        assert sorted(event["subject"] for event in timeout_events) == ["n1", "n2"]
        assert all(event["time"] - suspended_at < 30 for event in timeout_events)
        assert blocking_job.list_started_subjobs(cli_env) == ["A", "B"]


def test_cancel_is_delivered_while_output_saturates_the_connection(ssh_env):
    cli_env = ssh_env
    script = "truncate -s 1T /dev/stdout; exec sleep 600"
    job = cli_env.submit_detached("run", "--nodes=n1", "--", "sh", "-c", script)
    wait_until(
        lambda: cli_env.client.read_output(ReadOutputRequest(job, 0, 1)).file_size_bytes == 2**40
    )
    followers = [cli_env.start_cli("logs", "-f", job, stdout=subprocess.DEVNULL) for _ in range(3)]
    for follower in followers:
        wait_until(lambda pid=follower.pid: read_counter(pid, "io", "wchar") > 2**21)
    cli_env.run_cli("cancel", job)
    cli_env.wait_for_state(job, "cancelled")
    assert all(follower.poll() is None for follower in followers)
    assert "unreachable" not in cli_env.run_cli("events").stdout
    (cli_env.work_directory / "gridtui-1/sh.out").unlink()


_SKEWED_CLOCK_SCRIPT = """\
import sys, time
real_time = time.time
time.time = lambda: real_time() + float(open({offset!r}).read())
sys.path.insert(0, "")
exec(sys.argv[2])
"""


def test_time_limit_and_durations_are_correct_despite_node_clock_skew_and_jumps(ssh_env):
    cli_env = ssh_env
    offset_path = cli_env.write_file("offset", "-86400")
    wrapper_path = cli_env.write_file(
        "skewed.py", _SKEWED_CLOCK_SCRIPT.format(offset=str(offset_path))
    )
    python = cli_env.work_directory / cli_env.write_script(
        "python", f'exec {sys.executable} -IS {wrapper_path} "$@"'
    )
    cli_env.write_config(nodes={"n1": {"python": str(python)}})
    assert (
        "behind this machine's"
        in cli_env.run_cli("nodes", "check", "n1", expected_exit_code=1).stdout
    )
    submitted_at = time.time()
    change_clock = "echo 864000 >new; mv new offset; exec sleep 600"
    cli_env.run_cli(
        "run", "--nodes=n1", "--time-limit=1", "--", "sh", "-c", change_clock, expected_exit_code=1
    )
    (row,) = cli_env.get_subjob_rows(1).values()
    assert row.state == "timed_out"
    assert submitted_at <= row.started_at <= row.ended_at - 1 and row.ended_at <= time.time()
