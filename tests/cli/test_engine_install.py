"""`engine install` and `uninstall`, against stand-ins for systemctl, loginctl and crontab."""

import os
import shlex
import shutil
import socket
import subprocess

import pytest

from tests.support.cli_environment import CliEnvironment, is_process_alive
from tests.support.prerequisites import require_prerequisite

# Each stand-in keeps its state in $HOME, which is the test's directory.
STAND_IN_SCRIPTS = {
    "systemctl": '[ -e "$HOME/has-systemd" ] && echo "$*" >>"$HOME/work/systemctl-calls"',
    "loginctl": 'if [ -e "$HOME/lingers" ]; then echo Linger=yes; else echo Linger=no; fi',
    "crontab": """\
[ ! -e "$HOME/denied" ] || { echo "not allowed to use this program" >&2; exit 1; }
[ "$1" = -l ] || exec cat >"$HOME/crontab"
cat "$HOME/crontab" 2>/dev/null || { echo "no crontab for operator" >&2; exit 1; }""",
}


@pytest.fixture
def cli_env(tmp_path):
    """Provide an environment with the stand-ins, at a path that needs quoting."""
    with CliEnvironment(tmp_path / '50% "it\'s" $HOME') as cli_env:
        for name, script in STAND_IN_SCRIPTS.items():
            cli_env.write_script(name, script)
        cli_env.env["PATH"] = f"{cli_env.work_directory}:{cli_env.env['PATH']}"
        cli_env.env["TOKEN"] = "hunter2"
        yield cli_env


def install_systemd_unit(cli_env):
    (cli_env.root_directory / "has-systemd").touch()
    result = cli_env.run_cli("engine", "install")
    (unit_path,) = cli_env.root_directory.glob(".config/systemd/user/*.service")
    return unit_path, result


def test_systemd_service_is_installed_used_and_uninstalled(cli_env):
    cli_env.remove_state_directories()
    (cli_env.root_directory / "has-systemd").touch()
    dry_run = cli_env.run_cli("engine", "install", "--dry-run")
    assert "loginctl enable-linger" in dry_run.stderr
    assert cli_env.read_lines("systemctl-calls") == ["--user show-environment"]
    assert not (cli_env.root_directory / ".config").exists()
    assert not cli_env.state_directory.path.exists()

    (cli_env.root_directory / "lingers").touch()
    unit_path, result = install_systemd_unit(cli_env)
    assert result.stderr == ""
    assert unit_path.read_text() == dry_run.stdout and "hunter2" not in dry_run.stdout
    # The stand-in starts no engine, so the client asks for the service and then starts one itself.
    actions = [f"--user {action} {unit_path.name}" for action in ("enable", "restart", "start")]
    assert cli_env.read_lines("systemctl-calls")[-3:] == actions

    cli_env.run_cli("engine", "uninstall", "--dry-run")
    assert unit_path.exists()
    cli_env.run_cli("engine", "uninstall")
    assert f"--user disable {unit_path.name}" in cli_env.read_lines("systemctl-calls")
    assert not unit_path.exists()
    assert "not installed" in cli_env.run_cli("engine", "uninstall").stderr


def test_unit_is_valid_and_its_command_reports_readiness_and_stops_on_sigterm(cli_env, tmp_path):
    require_prerequisite(shutil.which("systemd-analyze"), "systemd-analyze")
    unit_path, _ = install_systemd_unit(cli_env)
    cli_env.run_cli("engine", "stop")
    copy_path = shutil.copy(unit_path, tmp_path)
    verification = subprocess.run(
        ["systemd-analyze", "--user", "verify", copy_path],
        env={"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path), "PATH": os.environ["PATH"]},
        capture_output=True,
        text=True,
    )
    assert verification.returncode == 0 and unit_path.name not in verification.stderr, verification

    lines = [line.replace("%%", "%").partition("=") for line in unit_path.read_text().splitlines()]
    env = dict(
        shlex.split(value)[0].split("=", 1) for key, _, value in lines if key == "Environment"
    )
    (command,) = (shlex.split(value) for key, _, value in lines if key == "ExecStart")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("")
        manager.settimeout(120)
        env["NOTIFY_SOCKET"] = "@" + manager.getsockname()[1:].decode()
        with subprocess.Popen(command, env=env) as service:
            try:
                assert manager.recv(100) == b"READY=1"
                engine_pid = cli_env.get_engine_pid()
            finally:
                service.terminate()
    assert service.returncode == 0 and not is_process_alive(engine_pid)


def test_crontab_line_starts_the_engine_and_other_lines_are_kept(cli_env):
    crontab_path = cli_env.root_directory / "crontab"
    entry = cli_env.run_cli("engine", "install", "--dry-run").stdout
    assert not crontab_path.exists() and "hunter2" not in entry
    cli_env.run_cli("engine", "install")
    assert crontab_path.read_text() == entry

    other_lines = b"MAILTO=me\n\n0 2 * * * backup caf\xe9\n"
    crontab_path.write_bytes(entry.encode() + other_lines)
    cli_env.run_cli("engine", "install")
    assert crontab_path.read_bytes() == other_lines + entry.encode()

    cli_env.run_cli("engine", "stop")
    assert "%" not in entry.replace("\\%", "")
    command = entry.removeprefix("@reboot ").replace("\\%", "%")
    assert subprocess.run(["/bin/sh", "-c", command], env={}, capture_output=True).stderr == b""
    assert cli_env.run_cli_json("engine", "status")["running"]

    denied_path = cli_env.root_directory / "denied"
    denied_path.touch()
    assert "not allowed" in cli_env.run_cli("engine", "install", expected_exit_code=4).stderr
    denied_path.unlink()
    cli_env.run_cli("engine", "uninstall")
    assert crontab_path.read_bytes() == other_lines
