"""A transport through OpenSSH's ssh, which supports every configuration but costs a process."""

import re
import subprocess
from contextlib import ExitStack

from gridtui.transports import failures
from gridtui.transports.base import TransportError, TransportErrorKind
from gridtui.transports.process import ProcessTransport
from gridtui.transports.ssh.askpass import AskpassServer
from gridtui.transports.ssh.handshake import Handshake
from gridtui.transports.ssh.remote_command import RemoteCommand
from gridtui.transports.ssh.settings import SshSettings, build_destination_arguments

FORCED_SSH_OPTIONS = {
    "RequestTTY": "no",
    "ClearAllForwardings": "yes",
    "ForwardX11": "no",
    "PermitLocalCommand": "no",
    "SessionType": "default",
    "StdinNull": "no",
    "ForkAfterAuthentication": "no",
    "LogLevel": "VERBOSE",  # From 9.5 on, INFO does not identify a dropped connection.
    "VisualHostKey": "no",
}
"""Overrides of the settings for interactive sessions that would corrupt the byte stream."""
VERSION_DEPENDENT_OPTIONS = {"SessionType", "StdinNull", "ForkAfterAuthentication"}
TERMINATE_TIMEOUT_SECONDS = 5

CONNECTION_DROPPED_PATTERN = (
    r"(kex|ssh)_exchange_identification: (read: )?Connection (closed|reset)"
)
UNREACHABLE_PATTERN = (
    r"(?<=ssh: )(connect to host|Could not resolve).*|open failed: .*(?=\nstdio forwarding)"
    r"|Connection (to .* )?timed out.*|Bad packet.*"
)
CONNECTION_CLOSED_PATTERN = (
    r"Connection (closed|reset) by .*|Connection to .* closed by remote host.*"
    r"|(banner exchange|(kex|ssh)_exchange_identification|ssh_dispatch_run_fatal): .*"
)
LOGIN_END_PATTERN = r"(?ms).*^Authenticated to [^\n]*\n"
"""Everything up to ssh's report of a successful login, which includes the servers' banners."""
NOTICE_PATTERN = (
    r"(?m)^(\*\* |Warning: Permanently added |Authenticated (to|using|with) |Transferred: sent "
    r"|Bytes per second: sent ).*\n?"
)
"""Lines that never explain a failure. The post-quantum warning of 10.1 starts with asterisks."""


class _OpenSshCommand(RemoteCommand):
    """A RemoteCommand that removes ssh's notices from stderr."""

    has_authenticated = False

    def connection_lost(self, stderr_tail: str) -> None:
        if login_output := re.match(LOGIN_END_PATTERN, stderr_tail):
            self.has_authenticated = True
            stderr_tail = stderr_tail[login_output.end() :]
        super().connection_lost(re.sub(NOTICE_PATTERN, "", stderr_tail))


class _OpenSshTransport(ProcessTransport):
    """A ProcessTransport that terminates its ssh process on close."""

    def _reap_process(self) -> None:
        # Signal only ssh, which stops its own proxy. A control master that it started survives.
        self.process.terminate()
        try:
            self.process.wait(TERMINATE_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


async def open_openssh_transport(
    handshake: Handshake, askpass: AskpassServer, command_line: str
) -> RemoteCommand:
    """Run `command_line` through ssh. Raise TransportError or KeyUnlockedError if it fails."""
    settings = handshake.settings
    command = _OpenSshCommand()
    handshake.record_credentials_sent()
    arguments = [*_build_options(handshake), *build_destination_arguments(settings.target)]
    with ExitStack() as cleanup:
        async with askpass.serve_prompts() as (agent_options, env):
            argv = ["ssh", *agent_options, *arguments, command_line]
            command.transport = transport = _OpenSshTransport(argv, command, env)
            cleanup.callback(transport.abort)
            askpass.ssh_pid = transport.process.pid
            try:
                has_started = await command.wait_for_start()
            except BaseException:
                # Stop ssh before the askpass socket closes, or ssh would try an empty password.
                cleanup.close()
                raise
        cleanup.pop_all()
    if has_started:
        return command
    output = failures.strip_control_characters(command.failure_output)
    error = _classify_failure(settings, output)
    # If a proxy fails, ssh reports that the connection closed before the node's version arrived.
    is_node_failure = error.kind in (TransportErrorKind.LOGIN, TransportErrorKind.HOST_KEY) and (
        not re.search(CONNECTION_DROPPED_PATTERN, output)
    )
    if command.has_authenticated or (settings.proxy and is_node_failure):
        handshake.record_first_hop_passed()
    if askpass.locked_key_path and error.kind is TransportErrorKind.LOGIN:
        raise failures.build_input_required_error(settings.target, askpass.locked_key_path)
    raise error


def _build_options(handshake: Handshake) -> list[str]:
    """Return ssh's `-o` arguments: the forced options, the timeout and keepalive defaults."""
    settings = handshake.settings
    options = {
        name: value
        for name, value in FORCED_SSH_OPTIONS.items()
        if name not in VERSION_DEPENDENT_OPTIONS or settings[name.lower()]
    }
    if settings.has_remote_command:
        options["RemoteCommand"] = "none"
    # ssh's timeout would run during a jump host's prompts. The handshake's timeout does not.
    is_timeout_suspendable = settings.proxy and handshake.can_prompt
    options["ConnectTimeout"] = str(
        0 if is_timeout_suspendable else settings.connect_timeout_seconds
    )
    if settings["serveraliveinterval"] == "0":
        # Without keepalives, ssh on a dead connection would outlive a killed engine forever.
        options |= {"ServerAliveInterval": "30", "ServerAliveCountMax": "4"}
    if not settings.is_enabled("controlpersist"):
        # As a control master, this ssh would end the user's own sessions when it exits.
        options["ControlMaster"] = "no"
    return [f"-o{name}={value}" for name, value in options.items()]


def _classify_failure(settings: SshSettings, output: str) -> TransportError:
    """Return the error that corresponds to the `output` of an ssh that ran no command."""
    target = settings.target
    if "Host key verification failed" in output:
        return _classify_host_key_failure(settings, output)
    if match := re.search(r"Permission denied \(.*\)|Too many authentication failures", output):
        unsafe_key_paths = re.findall(r"Permissions \d+ for '(.*)' are too open", output)
        return failures.build_login_denied_error(target, match[0], unsafe_key_paths)
    if "Bad server host key: Invalid key length" in output:
        cause = "host key is shorter than your ssh settings allow"
        return failures.build_host_key_error(cause, "Ask the host's administrator to replace it.")
    if match := re.search(r"Unable to negotiate .*?found", output):
        next_step = "Allow one of the server's algorithms in your ssh settings."
        return failures.build_setup_error(match[0], next_step)
    if match := re.search(UNREACHABLE_PATTERN, output):
        return failures.build_unreachable_error(target, failures.summarize_stderr(match[0]))
    # A failed proxy looks like a server that drops the connection, but also prints a reason.
    other_output = re.sub(CONNECTION_CLOSED_PATTERN, "", output)
    if re.search(CONNECTION_DROPPED_PATTERN, output) and not other_output.strip():
        return failures.build_connection_dropped_error()
    if re.search(CONNECTION_CLOSED_PATTERN, output):
        return failures.build_unreachable_error(target, failures.summarize_stderr(output))
    return failures.build_command_not_started_error(target, output)


def _classify_host_key_failure(settings: SshSettings, output: str) -> TransportError:
    """Return the host key error that ssh's `output` describes."""
    next_step = "Ask the host's administrator to replace it."
    if re.search("REVOKED HOST KEY|revoked by file", output):
        return failures.build_host_key_error("host key is revoked", next_step)
    if name_match := re.search(r"Host key for (\S+) has changed", output):
        path_match = re.search(r"Offending \S+ key in (.*):\d+", output)
        path = path_match[1] if path_match else settings["userknownhostsfile"]
        return failures.build_changed_host_key_error(name_match[1], path)
    if match := re.search(r"Certificate invalid: .*", output):
        cause = f"host certificate is rejected ({match[0]})"
        return failures.build_host_key_error(cause, next_step)
    return failures.build_strict_host_key_error()
