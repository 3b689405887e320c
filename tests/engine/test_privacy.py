"""Other users of the same machines cannot read a job's data."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from tests.support.prerequisites import require_prerequisite
from tests.support.secret_leaks import find_secret_leaks

_BLOCKING_SCRIPT = "echo ${#GIVEN} ${#PASSED} ${#INHERITED}; until [ -e go ]; do sleep 0.03; done"


def test_state_and_runner_directories_are_private_regardless_of_umask(ssh_env):
    cli_env = ssh_env
    cli_env.remove_state_directories()
    cli_env.state_directory.path.mkdir(0o777)
    cli_env.state_directory.path.chmod(0o777)
    (cli_env.sshd.home_directory / ".bashrc").write_text("cd; umask 0\n")
    pre = "printf 'FORMATID=0101\\nA,n1\\n'"
    cli_env.run_cli("grid", "--pre", pre, "--", "sh", "-c", 'stat -c %a "$TEMP_DIR" >mode', umask=0)
    roots = [
        cli_env.state_directory.path,
        cli_env.sshd.home_directory / ".local/state/gridtui-runner",
    ]
    paths = [*roots, *(path for root in roots for path in root.rglob("*"))]
    assert {"engine.sock", "store.sqlite", "journal", "socket"} <= {path.name for path in paths}
    assert [path for path in paths if stat.S_IMODE(path.lstat().st_mode) & 0o077] == []
    assert cli_env.read_lines("mode") == ["700"]


def test_state_directory_of_another_user_is_rejected_and_left_empty(cli_env):
    require_prerequisite(os.getuid() == 0, "root, to change a directory's owner")
    cli_env.remove_state_directories()
    cli_env.state_directory.path.mkdir()
    os.chown(cli_env.state_directory.path, 12345, 12345)
    assert "belongs to another user" in cli_env.run_cli("status", expected_exit_code=4).stderr
    cli_env.state_directory.path.rmdir()


def test_the_engine_listens_on_no_network_port(ssh_env):
    ssh_env.run_cli("run", "--nodes=n1", "--", "true")
    open_targets = set()
    for descriptor_path in Path(f"/proc/{ssh_env.get_engine_pid()}/fd").iterdir():
        # The engine may be closing a client connection, or the file of a module it imported.
        with suppress(FileNotFoundError):
            open_targets.add(os.readlink(descriptor_path))
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    established = "01"
    assert {row[3] for row in rows if f"socket:[{row[9]}]" in open_targets} == {established}


def test_environment_values_are_only_in_the_store_and_are_deleted_with_the_job(ssh_env):
    cli_env = ssh_env
    env = {"PASSED": "hunter2-passed", "INHERITED": "hunter2-inherited"}
    options = ["--env", "GIVEN=hunter2", "--env=ALSO=hunter2", "--env", "PASSED"]
    options += ["--pre-exec=true", "--exec-line=nice $task"]
    submitters = [
        cli_env.start_cli("run", node_option, *options, "--", "sh", "-c", _BLOCKING_SCRIPT, env=env)
        for node_option in ("--nodes=n1", "--local")
    ]
    assert [submitter.stdout.readline() for submitter in submitters] == ["7 14 0\n", "7 14 17\n"]
    store_file_names = {"store.sqlite", "store.sqlite-wal"}
    assert (
        set()
        < find_secret_leaks("hunter2", cli_env, include_environments=False)
        <= store_file_names
    )
    assert "GIVEN=*" in Path(f"/proc/{submitters[0].pid}/cmdline").read_text()
    cli_env.write_file("go", "")
    assert "hunter2" not in str([submitter.communicate() for submitter in submitters])
    assert "hunter2" not in cli_env.run_cli("report", "1").stdout + str(
        cli_env.client.inspect_subjobs("1")
    )
    assert (
        "hunter2" not in cli_env.run_cli("run", "--dry-run", *options, "--", "true", env=env).stdout
    )
    cli_env.run_cli("forget", "1", "2")
    cli_env.run_cli("run", "--", "true")
    assert not any(
        b"hunter2" in file.read_bytes() for file in cli_env.state_directory.path.glob("store*")
    )
