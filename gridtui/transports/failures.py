"""Builders of TransportError, so that paramiko and OpenSSH report a failure in the same words."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from gridtui.transports.base import ConnectionTarget, TransportError, TransportErrorKind

SUMMARY_LINE_COUNT = 3
MAX_SUMMARY_LENGTH = 400


def strip_control_characters(text: str) -> str:
    """Remove the characters that a terminal would interpret, except newlines."""
    return "".join(c for c in text if c.isprintable() or c == "\n")


def summarize_stderr(text: str) -> str:
    """Return the last non-empty lines of `text` as one short line with no final period."""
    lines = [line.strip() for line in strip_control_characters(text).splitlines() if line.strip()]
    return "; ".join(lines[-SUMMARY_LINE_COUNT:])[-MAX_SUMMARY_LENGTH:].rstrip(".")


def _format_ssh_command(target: ConnectionTarget) -> str:
    config = ["-F", target.ssh_config_path] if target.ssh_config_path else []
    user = ["-l", target.user] if target.user else []
    port = ["-p", str(target.port)] if target.port else []
    return '"' + shlex.join(["ssh", *config, *user, *port, target.host]) + '"'


def _format_login_command(target: ConnectionTarget) -> str:
    return f'"gridtui nodes login {target.node_name}"'


def retarget_error(
    error: TransportError, source: ConnectionTarget, target: ConnectionTarget
) -> TransportError:
    """Return a copy of `error` whose suggested commands name `target` instead of `source`."""
    message = str(error)
    for format_command in _format_ssh_command, _format_login_command:
        message = message.replace(format_command(source), format_command(target))
    return TransportError(error.kind, message, needs_user_input=error.needs_user_input)


def build_setup_error(cause: str, next_step: str) -> TransportError:
    return TransportError(TransportErrorKind.SETUP, f"{cause}. {next_step}")


def build_host_key_error(cause: str, next_step: str) -> TransportError:
    return TransportError(TransportErrorKind.HOST_KEY, f"{cause}. {next_step}")


def build_unreachable_error(target: ConnectionTarget, cause: str) -> TransportError:
    """Report a failed connection. The last part of `cause` comes first, as a table may cut it."""
    context, _, reason = cause.rpartition(": ")
    cause = f"{reason} ({context.removeprefix('ssh: ')})" if context else reason
    next_step = f"Check that the host is up and that {_format_ssh_command(target)} works."
    return TransportError(TransportErrorKind.UNREACHABLE, f"{cause}. {next_step}")


def build_connection_dropped_error() -> TransportError:
    next_step = "Try again, or check its sshd's MaxStartups, PerSourcePenalties and access rules."
    return TransportError(TransportErrorKind.BUSY, f"the server drops new connections. {next_step}")


def build_unknown_host_key_error(target: ConnectionTarget) -> TransportError:
    next_step = f"Run {_format_login_command(target)} to check and accept it."
    message = f"host key is not known. {next_step}"
    return TransportError(TransportErrorKind.HOST_KEY, message, needs_user_input=True)


def build_strict_host_key_error() -> TransportError:
    cause = "host key is not known, and your ssh settings forbid prompting for it"
    return build_host_key_error(cause, "Add the key to your known_hosts file.")


def build_changed_host_key_error(lookup_name: str, known_hosts_path: str) -> TransportError:
    command = shlex.join(["ssh-keygen", "-f", known_hosts_path, "-R", lookup_name])
    next_step = f'If its administrator confirms the change, run "{command}" and log in again.'
    return build_host_key_error("host key has changed, so this may be another machine", next_step)


def build_input_required_error(
    target: ConnectionTarget, key_path: Path | None = None
) -> TransportError:
    """Report that login needs the passphrase of `key_path` or, without one, a password."""
    secret = f"the passphrase of {key_path}" if key_path else "a password or code"
    message = f"login needs {secret}. Run {_format_login_command(target)} to enter it."
    return TransportError(TransportErrorKind.LOGIN, message, needs_user_input=True)


def build_login_denied_error(
    target: ConnectionTarget, cause: str, unsafe_key_paths: Iterable[Path | str] = ()
) -> TransportError:
    """Report a rejected login, and the keys that were ignored because of their permissions."""
    notes = [f"{path} is ignored because others can read it" for path in unsafe_key_paths]
    cause = strip_control_characters("; ".join([cause, *notes]))
    next_step = f"Check that {_format_ssh_command(target)} works, and run gridtui from that shell."
    return TransportError(TransportErrorKind.LOGIN, f"login was rejected ({cause}). {next_step}")


def build_command_not_started_error(target: ConnectionTarget, output: str) -> TransportError:
    cause = f"the login shell did not run the command ({summarize_stderr(output) or 'no output'})"
    return build_setup_error(cause, f"Check that {_format_ssh_command(target)} can run commands.")
