"""Data and peers of another version are rejected, and are not modified."""

import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import gridtui
from tests.support import blocking_job, faulty_runner
from tests.support.cli_environment import is_process_alive
from tests.support.engine_patch import patch_engine
from tests.support.polling import wait_until


def install_next_version(cli_env, module):
    """Copy gridtui with the next protocol version in `module`; return the variables to use it."""
    package_copy = cli_env.root_directory / "upgrade/gridtui"
    shutil.copytree(Path(gridtui.__file__).parent, package_copy, symlinks=True)
    increment_protocol_version(package_copy / module)
    return {"PYTHONPATH": str(package_copy.parent)}


def increment_protocol_version(module):
    module.write_text(module.read_text().replace("PROTOCOL_VERSION = ", "PROTOCOL_VERSION = 1 + "))


def read_store_files(cli_env):
    return {file.name: file.read_bytes() for file in cli_env.state_directory.path.glob("store*")}


def test_store_of_another_version_is_rejected_and_unmodified(cli_env):
    cli_env.run_cli("run", "--", "true")
    cli_env.run_cli("engine", "stop")
    with closing(sqlite3.connect(cli_env.state_directory.path / "store.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    before = read_store_files(cli_env)
    assert "format version 99" in cli_env.run_cli("status", expected_exit_code=4).stderr
    assert read_store_files(cli_env) == before


def test_invalid_store_file_is_rejected_and_unmodified(cli_env):
    cli_env.state_directory.create_private_directory()
    (cli_env.state_directory.path / "store.sqlite").write_bytes(b"not a store" * 999)
    before = read_store_files(cli_env)
    assert "store.sqlite cannot be opened" in cli_env.run_cli("status", expected_exit_code=4).stderr
    assert read_store_files(cli_env) == before


def test_journal_of_another_version_is_rejected_and_unmodified(ssh_env):
    cli_env = ssh_env
    cli_env.run_cli("nodes", "check", "n1")
    cli_env.run_cli("engine", "stop")
    wait_until(lambda: not cli_env.get_runner_pid("n1"))
    (journal,) = cli_env.sshd.home_directory.rglob("journal")
    journal.write_text("gridtui-journal 99 abc\nnew things\n")
    assert "left untouched" in cli_env.run_cli("nodes", "check", "n1", expected_exit_code=1).stdout
    assert journal.read_text() == "gridtui-journal 99 abc\nnew things\n"


def test_newer_client_replaces_the_engine_and_an_older_one_is_rejected(cli_env):
    job = blocking_job.submit_job(cli_env, "A,local")
    (pid,) = blocking_job.wait_until_running(cli_env, job, "A")
    old_engine_pid = cli_env.get_engine_pid()
    upgraded_env = install_next_version(cli_env, "protocol/requests.py")
    assert cli_env.run_cli_json("engine", "status", env=upgraded_env)["pid"] == old_engine_pid
    cli_env.run_cli("status", env=upgraded_env)
    assert is_process_alive(pid) and not is_process_alive(old_engine_pid)
    assert "or a newer one" in cli_env.run_cli("cancel", job, expected_exit_code=4).stderr
    blocking_job.release_subjobs(cli_env)
    cli_env.run_cli("wait", job, env=upgraded_env)
    assert blocking_job.list_started_subjobs(cli_env) == ["A"]


def test_runner_of_another_version_finishes_its_subjobs_and_results_are_collected(ssh_env):
    cli_env = ssh_env
    job = blocking_job.submit_job(cli_env, "A,n1;3")
    (pid,) = blocking_job.wait_until_running(cli_env, job, "A")
    cli_env.run_cli("engine", "stop")
    cli_env.run_cli(
        "engine", "start", env=install_next_version(cli_env, "runner/shared/protocol.py")
    )
    assert (
        "uses protocol version 2"
        in cli_env.run_cli("nodes", "check", "n1", expected_exit_code=1).stdout
    )
    assert cli_env.get_subjob_states(job) == {"A": "unknown"} and is_process_alive(pid)
    blocking_job.release_subjobs(cli_env)
    cli_env.run_cli("wait", job, expected_exit_code=1)
    assert cli_env.get_subjob_rows(job)["A"].exit_status == 3
    assert blocking_job.list_started_subjobs(cli_env) == ["A"]


def test_previous_runner_that_exits_before_the_second_connection_is_replaced_at_once(cli_env):
    python = cli_env.write_script(
        "python",
        f'mkdir "$0.called" 2> /dev/null &&\n'
        f"    exec {sys.executable} -P {faulty_runner.__file__} send_older_version\n"
        f'exec {sys.executable} "$@"',
    )
    node = {"transport": "local", "python": str(cli_env.work_directory / python)}
    cli_env.write_config(nodes={"n1": node})
    cli_env.run_cli("run", "--nodes", "n1", "--", "true")
    assert (cli_env.work_directory / "python.called").exists()
    assert "unreachable" not in cli_env.run_cli("events").stdout


def test_running_engine_imports_nothing_so_its_installation_may_be_replaced(ssh_env):
    patch_engine(
        ssh_env,
        """
import os, sys
class ImportRecorder:
    def find_spec(self, name, *_):
        if os.path.exists(os.environ["GRIDTUI_HOME"] + "/engine.sock"):
            with open(os.environ["HOME"] + "/work/imports", "a") as file:
                print(name, file=file)
sys.meta_path.insert(0, ImportRecorder())
""",
    )
    ssh_env.run_cli("engine", "start")
    transports = {"n1": {"transport": "paramiko"}, "n2": {"transport": "openssh"}}
    ssh_env.write_config(nodes=transports, queues={"both": {"nodes": ["n[1-2]"]}})
    wait_until(lambda: "reloaded" in ssh_env.run_cli("events").stdout)
    ssh_env.write_file("input", "")
    ssh_env.run_cli("nodes", "check", "n1", "n2")
    options = ["--queue=both", "--send=input", "--fetch=output", "--notify=true"]
    ssh_env.run_cli("run", *options, "--", "cp", "input", "output")
    ssh_env.run_cli(
        "grid", "--pre", "echo FORMATID=0101; echo A,n1", "--", "false", expected_exit_code=1
    )
    ssh_env.run_cli("report", 2)
    assert ssh_env.read_lines("imports") == []


def test_running_engine_deploys_its_original_runner_after_an_upgrade(cli_env):
    cli_env.run_cli("engine", "start", env=install_next_version(cli_env, "protocol/requests.py"))
    upgraded_env = {"PYTHONPATH": str(cli_env.root_directory / "upgrade")}
    increment_protocol_version(cli_env.root_directory / "upgrade/gridtui/runner/shared/protocol.py")
    cli_env.run_cli("nodes", "check", "local", env=upgraded_env)
