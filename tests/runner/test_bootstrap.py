"""Starting a runner on a node, and connecting to one that is already running."""

import fcntl
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gridtui.runner.bootstrap import payload
from gridtui.runner.shared.protocol import RUNNER_PROTOCOL_VERSION, AttemptProgress, Hello
from tests.support.cli_environment import is_process_alive, wait_until

NOBODY_UID = 65534


def test_bootstrap_command_has_no_characters_that_login_shells_interpret():
    assert not set("".join(payload.build_bootstrap_command(None))) & set("\n\\!'")


def test_unusable_python_is_skipped(node):
    (node.work_directory / "python3").write_text("#!/bin/sh\nexit 127\n")
    (node.work_directory / "python3").chmod(0o755)
    (node.work_directory / "python").symlink_to(os.path.realpath(node.python_executable))
    node.python_executable = None
    node.env["PATH"] = str(node.work_directory)
    node.connect_runner()
    assert node.run_attempt(["/bin/true"]).exit_status == 0


def test_missing_python_error_names_the_setting(node):
    node.python_executable = "~/no/python"
    assert "python setting" in node.open_connection().read_stderr()


def test_login_output_before_the_protocol_marker_is_ignored(node):
    node.connect_runner(["sh", "-c", 'echo Welcome; exec "$@"', "sh"])
    assert node.hello.protocol_version == RUNNER_PROTOCOL_VERSION


def test_special_node_name_and_long_path_get_a_private_directory(node):
    node.base_directory = node.base_directory / ("é" * 100)
    node.node_name = "../'\" $(x)\\" + "n" * 300
    node.connect_runner()
    assert node.runner_directory.parent == node.base_directory
    assert {path.stat().st_mode & 0o077 for path in node.base_directory.rglob("*")} == {0}


def test_each_node_name_has_its_own_runner(node):
    generations = set()
    for node.node_name in ("a/b", "a_b"):
        node.connect_runner()
        generations.add(node.hello.journal_generation)
    assert len(generations) == 2


def test_new_connection_replaces_the_previous_one(runner):
    attempt_id = runner.start_attempt("sleep 100")
    runner.connection.expect_message(AttemptProgress)
    old_connection = runner.connection
    pid = runner.runner_pid
    runner.connect_runner()
    assert old_connection.read_stderr() == ""
    assert (runner.runner_pid, runner.hello.known_attempt_ids) == (pid, [attempt_id])
    assert runner.connection.expect_message(AttemptProgress).phase == "running"


def test_concurrent_connections_share_one_runner(node):
    with ThreadPoolExecutor(6) as pool:
        connections = list(pool.map(lambda _: node.open_connection(), range(6)))
    wait_until(lambda: sum(connection.process.poll() is None for connection in connections) == 1)
    closed = [connection for connection in connections if connection.process.poll() is not None]
    assert {connection.read_stderr() for connection in closed} == {""}


def test_idle_runner_uses_little_memory_and_no_cpu_and_exits_on_disconnect(runner):
    runner.run_attempt("true")
    runner.connection.close()
    runner.connect_runner()  # this runner loads its code from the cache
    pid = runner.runner_pid

    def read_status_field(field):
        return Path(f"/proc/{pid}/status").read_text().split(f"\n{field}:")[1].split()[0]

    wait_until(lambda: read_status_field("State") == "S")
    assert int(read_status_field("VmRSS")) < 20 * 1024
    switch_count = read_status_field("voluntary_ctxt_switches")
    with pytest.raises(subprocess.TimeoutExpired):
        runner.connection.process.wait(0.5)
    assert int(read_status_field("voluntary_ctxt_switches")) <= int(switch_count) + 1
    runner.connection.close()
    wait_until(lambda: not is_process_alive(pid))


def test_other_protocol_version_receives_hello_and_leaves_the_connection_open(runner):
    attempt_id = runner.start_attempt("until [ -e go ]; do sleep 0.01; done")
    runner.connection.wait_until_processed()
    other_connection = runner.open_connection(
        transform_payload=lambda data: data.replace(
            b"'Node1', %d," % RUNNER_PROTOCOL_VERSION, b"'Node1', 0,"
        )
    )
    assert other_connection.expect_message(Hello).protocol_version == RUNNER_PROTOCOL_VERSION
    (runner.work_directory / "go").touch()
    assert runner.wait_for_attempt_end(attempt_id).exit_status == 0


def test_no_second_runner_starts_while_another_host_holds_the_lock(runner):
    pid = runner.runner_pid
    runner.connection.close()
    wait_until(lambda: not is_process_alive(pid))
    with open(runner.runner_directory / "lock", "w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        print("process 99999999 on login2", file=lock_file, end="", flush=True)
        connection = runner.open_connection(
            transform_payload=lambda data: data.replace(
                b"LOCK_TIMEOUT_SECONDS = 8", b"LOCK_TIMEOUT_SECONDS = 0"
            )
        )
        assert "on login2" in connection.read_stderr()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")
@pytest.mark.parametrize("relative_path", ["..", "../code", ".", "socket"])
def test_path_owned_by_another_user_is_rejected(runner, relative_path):
    os.chown(runner.runner_directory / relative_path, NOBODY_UID, NOBODY_UID)
    code, message = payload.split_error_code(runner.open_connection().read_stderr())
    assert code is payload.BootstrapErrorCode.DIRECTORY
    assert "is not owned by this user" in message
    os.chown(runner.runner_directory / relative_path, 0, 0)


def test_unusable_directory_error_has_a_code(node):
    (node.work_directory / "file").touch()
    node.base_directory = node.work_directory / "file/runners"
    connection = node.open_connection(["sh", "-c", 'echo Welcome >&2; exec "$@"', "sh"])
    code, message = payload.split_error_code(connection.read_stderr())
    assert code is payload.BootstrapErrorCode.DIRECTORY
    assert message.startswith("Welcome\nThe runner cannot use its directory")
    assert payload.split_error_code(message) == (None, message)


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[:4], lambda data: data.replace(b"RunnerService", bytes(13))]
)
def test_corrupt_code_cache_is_rebuilt(runner, corrupt):
    (cache_path,) = (runner.base_directory / "code").iterdir()
    corrupt_data = corrupt(cache_path.read_bytes())
    cache_path.write_bytes(corrupt_data)
    runner.node_name = "Node2"
    runner.connect_runner()
    assert cache_path.read_bytes() != corrupt_data


def test_invalid_frame_closes_the_connection_and_keeps_attempts(runner):
    attempt_id = runner.start_attempt("sleep 100")
    runner.connection.wait_until_processed()
    runner.connection.write(b"\0\0\0\1\0\0\0\0?")
    assert "invalid message" in runner.connection.read_stderr()
    runner.connect_runner()
    assert runner.hello.known_attempt_ids == [attempt_id]
