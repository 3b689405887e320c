"""A state directory has one engine, works at any path, and keeps a bounded history."""

import os
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing, suppress
from pathlib import Path

from gridtui.client.engine_environment import ENGINE_COMMAND
from gridtui.protocol.requests import ListEventsRequest
from tests.stress import soak
from tests.support import blocking_job
from tests.support.cli_environment import CliEnvironment, is_process_alive
from tests.support.polling import wait_until
from tests.support.prerequisites import require_prerequisite
from tests.support.process_stats import read_counter, signal_processes
from tests.support.system_shim import SystemShim


def list_engine_pids(cli_env):
    commands = {}
    for pid in cli_env.list_process_ids():
        # A subjob's child may exit during the scan.
        with suppress(FileNotFoundError, ProcessLookupError):
            commands[pid] = Path(f"/proc/{pid}/cmdline").read_text()
    return [pid for pid, command in commands.items() if "gridtui.engine.daemon" in command]


def test_twenty_concurrent_clients_start_one_engine(cli_env):
    clients = [cli_env.start_cli("run", "--detach", "--", "true") for _ in range(20)]
    assert sorted(int(client.communicate()[0]) for client in clients) == list(range(1, 21))
    cli_env.run_cli("wait", *range(1, 21))
    assert list_engine_pids(cli_env) == [cli_env.get_engine_pid()]


def test_second_login_node_reports_the_engine_host_and_takes_over_after_it_exits(ssh_env):
    cli_env = ssh_env
    require_prerequisite(subprocess.run(["unshare", "-um", "true"]).returncode == 0, "namespaces")
    first_host = ["unshare", "-u", "sh", "-c", 'hostname login1 && exec "$@"', "sh"]
    # A Unix socket in a shared directory does not accept connections from another host.
    mask_socket = f'mount --bind /dev/null {cli_env.state_directory.socket_path} && exec "$@"'
    second_host = ["unshare", "-m", "sh", "-c", mask_socket, "sh"]
    cli_env.run_cli("engine", "start", command_prefix=first_host)
    job = blocking_job.submit_job(cli_env, "A,n1")
    blocking_job.wait_until_running(cli_env, job, "A")
    local_locks = SystemShim(cli_env.root_directory / "shim").env | {"SHIM_FLOCK": "local"}
    for command in ["status"], ["engine", "status"], ["engine", "stop"], ["engine", "start"]:
        result = cli_env.run_cli(
            *command, command_prefix=second_host, env=local_locks, expected_exit_code=4
        )
        assert "runs on login1" in result.stderr
    # This is how a service starts the engine, with no client's check.
    result = subprocess.run(
        [*second_host, *ENGINE_COMMAND], env=cli_env.env | local_locks, capture_output=True
    )
    assert b"runs on login1" in result.stderr
    assert len(list_engine_pids(cli_env)) == 1
    cli_env.kill_engine()
    assert "If login1 is down" in cli_env.run_cli("status", expected_exit_code=4).stderr
    os.utime(cli_env.state_directory.path / "engine.owner.login1", (0, 0))
    blocking_job.release_subjobs(cli_env)
    cli_env.run_cli("wait", job)
    assert cli_env.run_cli_json("engine", "status")["host"] == os.uname().nodename
    assert blocking_job.list_started_subjobs(cli_env) == ["A"]


def test_file_system_without_flock_is_named_with_the_remedy(cli_env):
    env = SystemShim(cli_env.root_directory / "shim").env | {"SHIM_FLOCK": "unsupported"}
    message = cli_env.run_cli("status", env=env, expected_exit_code=4).stderr
    assert f"{cli_env.state_directory.path} cannot be the state directory" in message
    assert "flock" in message and "GRIDTUI_HOME" in message


def test_state_directory_path_may_exceed_the_socket_path_limit(tmp_path):
    with CliEnvironment(tmp_path / ("long ?#%" * 25)) as cli_env:
        assert cli_env.run_cli("run", "--", "echo", "deep").stdout == "deep\n"
        cli_env.run_cli("engine", "stop")
        assert cli_env.run_cli_json("status")[0]["state"] == "succeeded"


def test_engine_of_a_deleted_state_directory_does_not_affect_its_successor(cli_env):
    cli_env.run_cli("engine", "start")
    old_pid = cli_env.get_engine_pid()
    shutil.rmtree(cli_env.state_directory.path)
    cli_env.run_cli("engine", "start")
    new_pid = cli_env.get_engine_pid()
    signal_processes([old_pid], signal.SIGTERM)
    wait_until(lambda: not is_process_alive(old_pid))
    assert cli_env.get_engine_pid() == new_pid


def test_128_nodes_fit_in_1024_descriptors(tmp_path):
    with soak.open_128_node_environment(tmp_path) as cli_env:
        cli_env.run_cli("wait", soak.submit_to_all_nodes(cli_env, 1))
        assert sum(node.connection_state == "up" for node in cli_env.client.list_nodes()) == 128
        assert "unreachable" not in cli_env.run_cli("events").stdout


def test_history_expiry_keeps_output_files_and_failed_jobs_that_hold_a_name(cli_env):
    cli_env.run_cli("run", "--env", "TOKEN=hunter2", "--", "echo", "kept")
    cli_env.run_cli(
        "grid",
        "--name=close",
        cli_env.write_placement("A,local"),
        "--",
        "false",
        expected_exit_code=1,
    )
    blocking_job.wait_until_running(cli_env, blocking_job.submit_job(cli_env, "B,local"), "B")
    cli_env.run_cli("engine", "stop")
    cli_env.run_cli("engine", "start")
    assert len(cli_env.run_cli_json("status")) == 3
    cli_env.run_cli("engine", "stop")
    cli_env.write_config(history_days=1e-9)
    wait_until(lambda: [job["id"] for job in cli_env.run_cli_json("status")] == [2, 3])
    assert cli_env.read_lines("gridtui-1/echo.out") == ["kept"]
    assert 1 not in {event.job_id for event in cli_env.client.list_events(ListEventsRequest())}
    assert not any(
        b"hunter2" in file.read_bytes() for file in cli_env.state_directory.path.glob("store*")
    )
    assert cli_env.submit_detached("run", "--", "true") == "4"


def test_submit_and_status_do_not_read_the_whole_history(cli_env):
    cli_env.run_cli("run", "--", "true")
    cli_env.run_cli("engine", "stop")
    store_path = cli_env.state_directory.path / "store.sqlite"
    with closing(sqlite3.connect(store_path)) as database, database:
        numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 100000)"
        database.execute(f"{numbers} INSERT INTO subjobs SELECT 1, 0, i, record FROM n, subjobs")
        database.execute(
            f"{numbers} INSERT INTO attempts SELECT 1, 0, i, 1, record FROM n, attempts"
        )
    assert store_path.stat().st_size > 30_000_000
    cli_env.run_cli("engine", "start")
    cli_env.run_cli("run", "--", "true")
    assert len(cli_env.run_cli_json("status")) == 2
    # Most of these bytes are the engine's own modules.
    assert read_counter(cli_env.get_engine_pid(), "io", "rchar") < 15_000_000
