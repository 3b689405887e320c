"""Starts the engine at boot, as a systemd user service or from the user's crontab."""

import hashlib
import os
import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from gridtui.client.engine_environment import ENGINE_COMMAND, build_persistent_environment
from gridtui.errors import EngineError, InvalidInputError
from gridtui.state_directory import StateDirectory, get_user_name

_COMMAND_TIMEOUT_SECONDS = 330
_UNIT_TEMPLATE = """\
# Written by "gridtui engine install". "gridtui engine uninstall" removes it.
[Unit]
Description=gridtui engine
# Other hosts may share this home directory.
ConditionHost={host}

[Service]
Type=notify
{command_line}
{environment_lines}
TimeoutStartSec=300
Restart=on-failure
RestartSec=10
# Local subjobs outlive the engine, and one that runs out of memory must not stop it.
KillMode=process
OOMPolicy=continue

[Install]
WantedBy=default.target
"""


def _run_command(*arguments: str, input_text: str = "") -> subprocess.CompletedProcess[str]:
    """Run a command with English messages. If it cannot run, its status is 127."""
    try:
        return subprocess.run(
            arguments,
            input=input_text,
            env=os.environ | {"LC_ALL": "C"},
            capture_output=True,
            errors="surrogateescape",
            timeout=_COMMAND_TIMEOUT_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(arguments, 127, "", str(error))


def _require_success(result: subprocess.CompletedProcess[str]) -> None:
    if result.returncode:
        cause = result.stderr.strip() or f"exit status {result.returncode}"
        raise EngineError(f'"{shlex.join(result.args)}" failed: {cause}')


def _get_service_name(directory: StateDirectory) -> str:
    return "gridtui-" + hashlib.sha256(os.fsencode(directory.path)).hexdigest()[:8]


def _require_single_lines(environment: dict[str, str]) -> None:
    for name, value in (environment | {"The path of Python": ENGINE_COMMAND[0]}).items():
        if "\n" in value or "\r" in value:
            raise InvalidInputError(f"{name} contains a line break, which a service cannot hold.")


class SystemdService:
    """The user service of one state directory."""

    def __init__(self, directory: StateDirectory) -> None:
        self._directory = directory
        self.name = f"{_get_service_name(directory)}.service"
        config_home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        self._path = config_home / "systemd/user" / self.name
        self.description = f"the systemd user service {self._path}"

    @staticmethod
    def is_available() -> bool:
        return _run_command("systemctl", "--user", "show-environment").returncode == 0

    def is_installed(self) -> bool:
        return self._path.exists()

    def render_definition(self) -> str:
        environment = build_persistent_environment(self._directory)
        _require_single_lines(environment)
        return _UNIT_TEMPLATE.format(
            host=os.uname().nodename,
            command_line=_format_command_line(),
            environment_lines="\n".join(_format_environment_lines(environment)),
        )

    def install_service(self) -> None:
        """Write and enable the unit, without starting it."""
        definition = self.render_definition()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_bytes(os.fsencode(definition))
        _require_success(_run_command("systemctl", "--user", "daemon-reload"))
        _require_success(_run_command("systemctl", "--user", "enable", self.name))

    def uninstall_service(self) -> None:
        """Disable and delete the unit. A running engine continues."""
        _require_success(_run_command("systemctl", "--user", "disable", self.name))
        self._path.unlink()
        _require_success(_run_command("systemctl", "--user", "daemon-reload"))

    def restart_service(self) -> None:
        """Start the service anew, and return once the engine listens, or raise EngineError."""
        _require_success(_run_command("systemctl", "--user", "restart", self.name))

    def start_if_current(self) -> None:
        """Try to start the service, if it has this client's installation and configuration."""
        expected = [
            _format_command_line(),
            *_format_environment_lines(self._directory.to_environ()),
        ]
        with suppress(OSError):
            if set(expected) <= set(os.fsdecode(self._path.read_bytes()).splitlines()):
                _run_command("systemctl", "--user", "start", self.name)


def _quote_for_systemd(word: str) -> str:
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def _format_command_line() -> str:
    python, *arguments = ENGINE_COMMAND
    return f"ExecStart={_quote_for_systemd(python)} {' '.join(arguments)} --foreground"


def _format_environment_lines(environment: dict[str, str]) -> list[str]:
    assignments = (f"{name}={value}" for name, value in sorted(environment.items()))
    return [f"Environment={_quote_for_systemd(assignment)}" for assignment in assignments]


def describe_missing_linger() -> str | None:
    """Return a warning unless systemd keeps the user's services running between logins."""
    user = get_user_name()
    if _run_command("loginctl", "show-user", user, "--property=Linger").stdout == "Linger=yes\n":
        return None
    return (
        f"Lingering is off for {user}, so the service stops at your last logout and does not start "
        f'at boot. Run "loginctl enable-linger {user}", or have an administrator run it.'
    )


class CronEntry:
    """The `@reboot` line of one state directory in the user's crontab."""

    description = "the @reboot line in your crontab"

    def __init__(self, directory: StateDirectory) -> None:
        self._directory = directory
        self._marker = f" # {_get_service_name(directory)}"

    @staticmethod
    def is_available() -> bool:
        return shutil.which("crontab") is not None

    def is_installed(self) -> bool:
        lines = _run_command("crontab", "-l").stdout.split("\n")
        return any(line.endswith(self._marker) for line in lines)

    def render_definition(self) -> str:
        environment = build_persistent_environment(self._directory)
        _require_single_lines(environment)
        assignments = (
            f"{name}={shlex.quote(value)}" for name, value in sorted(environment.items())
        )
        command = " ".join([*assignments, shlex.join(ENGINE_COMMAND)])
        # cron turns an unescaped % into a line break.
        return f"@reboot {command.replace('%', '\\%')}{self._marker}\n"

    def install_service(self) -> None:
        self._replace_entry(self.render_definition())

    def uninstall_service(self) -> None:
        self._replace_entry("")

    def _replace_entry(self, entry: str) -> None:
        listing = _run_command("crontab", "-l")
        # After any other failure, writing the crontab would delete the user's lines.
        if "no crontab" not in listing.stderr and "No such file" not in listing.stderr:
            _require_success(listing)
        lines = listing.stdout.removesuffix("\n").split("\n") if listing.stdout else []
        kept = "".join(f"{line}\n" for line in lines if not line.endswith(self._marker))
        _require_success(_run_command("crontab", "-", input_text=kept + entry))


def select_service(directory: StateDirectory) -> SystemdService | CronEntry:
    """Return the means of starting the engine that this host offers, or raise EngineError."""
    if SystemdService.is_available():
        return SystemdService(directory)
    if CronEntry.is_available():
        return CronEntry(directory)
    raise EngineError(
        'This host has neither a systemd user manager nor crontab. Have "gridtui engine start" '
        "run as this user at boot."
    )


def list_installed_services(directory: StateDirectory) -> list[SystemdService | CronEntry]:
    services = SystemdService(directory), CronEntry(directory)
    return [service for service in services if service.is_installed()]
