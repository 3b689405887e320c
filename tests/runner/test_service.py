"""The runner's replies to file reads, pings and health checks."""

import os

import pytest

from gridtui.runner import health_checks
from gridtui.runner.shared.protocol import (
    MAX_READ_BYTES,
    CancelRequest,
    FileReadRequest,
    FileReadResponse,
    HealthCheckRequest,
    HealthCheckResponse,
    Ping,
    Pong,
)
from tests.support.cli_environment import is_process_alive, wait_until

SESSION_CGROUP = b"0::/user.slice/user-1000.slice/session-4.scope\n"
USER_MANAGER_CGROUP = b"0::/user.slice/user-1000.slice/user@1000.service/app.slice/run-1.scope\n"


def request_file_range(runner, path, offset, length):
    runner.connection.send_messages(
        FileReadRequest(1, str(path), offset=offset, length_bytes=length)
    )
    return runner.connection.expect_message(FileReadResponse)


def request_health_check(runner, request_id, directory):
    runner.connection.send_messages(HealthCheckRequest(request_id, [str(directory)]))
    response = runner.connection.expect_message(HealthCheckResponse, request_id=request_id)
    return {topic: outcome for topic, *outcome in response.checks}


def test_file_range_is_read_from_start_or_end(runner):
    path = runner.work_directory / "é"
    path.write_bytes(b"01234\xff")
    assert request_file_range(runner, path, 1, 2) == FileReadResponse(
        1, 1, 6, path.stat().st_ino, "", b"12"
    )
    responses = [request_file_range(runner, path, offset, 9) for offset in (-2, -99, 99)]
    assert [(response.offset, response.data) for response in responses] == [
        (4, b"4\xff"),
        (0, b"01234\xff"),
        (99, b""),
    ]


def test_only_regular_files_are_read(runner):
    os.mkfifo(runner.work_directory / "fifo")
    assert (
        "Not a regular file"
        in request_file_range(runner, runner.work_directory / "fifo", 0, 9).error_message
    )
    assert (
        "Not a regular file"
        in request_file_range(runner, runner.work_directory, 0, 9).error_message
    )
    assert (
        "No such file"
        in request_file_range(runner, runner.work_directory / "absent", 0, 9).error_message
    )


def test_request_that_raises_in_its_reader_gets_an_error_response(runner):
    path = runner.work_directory / "data"
    path.write_bytes(b"012")
    assert "TypeError" in request_file_range(runner, path, "invalid offset", 9).error_message
    assert request_file_range(runner, path, 0, 9).data == b"012"
    (log_path,) = runner.base_directory.glob("*/log")
    assert log_path.read_text().count("Traceback") == 1
    log_path.write_text("")


def test_cancel_and_ping_are_not_delayed_by_reads_on_a_stalled_connection(runner):
    (runner.work_directory / "big").write_bytes(b"x" * MAX_READ_BYTES)
    attempt_id = runner.start_attempt("echo $$ > pid; exec sleep 100")
    pid = runner.wait_for_pid_file("pid")
    request = FileReadRequest(
        0, f"{runner.work_directory}/big", offset=0, length_bytes=MAX_READ_BYTES
    )
    runner.connection.send_messages(*(request._replace(request_id=index) for index in range(1000)))
    runner.connection.send_messages(Ping(5.0), CancelRequest(attempt_id, "", False))
    wait_until(lambda: not is_process_alive(pid))
    assert runner.connection.expect_message(Pong).ping_sent_at == 5.0
    runner.wait_for_attempt_end(attempt_id)
    assert len(runner.connection.received_messages) < 10


def test_health_check_reports_a_missing_working_directory(runner):
    passed = request_health_check(runner, 1, runner.work_directory)
    failed = request_health_check(runner, 2, runner.work_directory / "absent")
    assert list(passed) == ["python", "directories", "logout"]
    assert (passed["python"][0], passed["directories"][0], failed["directories"][0]) == (
        True,
        True,
        False,
    )
    assert "absent cannot be written" in failed["directories"][1]


@pytest.mark.parametrize(
    ("cgroup", "settings", "is_lingering", "expected"),
    [
        (SESSION_CGROUP, "", False, True),
        (SESSION_CGROUP, "KillUserProcesses=yes", False, False),
        (SESSION_CGROUP, "KillUserProcesses=yes", True, False),
        (SESSION_CGROUP, "KillUserProcesses=yes\nKillExcludeUsers=root alice", False, True),
        (SESSION_CGROUP, "KillOnlyUsers=alice", False, False),
        (b"0::/system.slice/ssh.service\n", "KillUserProcesses=yes", False, True),
        (USER_MANAGER_CGROUP, "", False, False),
        (USER_MANAGER_CGROUP, "KillUserProcesses=yes", True, True),
    ],
)
def test_logout_check_follows_logind_rules(tmp_path, cgroup, settings, is_lingering, expected):
    files = {
        "etc/systemd/logind.conf": "[Login]\nKillUserProcesses=no\n",
        "etc/systemd/logind.conf.d/site.conf": f"[Login]\n{settings}\n",
        "var/lib/systemd/linger/" + ("alice" if is_lingering else "bob"): "",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert health_checks.check_logout_policy("alice", cgroup, str(tmp_path))[1] == expected
