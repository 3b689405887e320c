"""The package's entry point, which selects a transport for a node and opens it."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from gridtui.transports.base import (
    ByteTransport,
    ConnectionTarget,
    LockedKeyError,
    OpenSshRequiredError,
    PromptHandler,
    TransportReceiver,
)
from gridtui.transports.failures import build_setup_error
from gridtui.transports.process import ProcessTransport
from gridtui.transports.ssh.askpass import AskpassServer, KeyUnlockedError
from gridtui.transports.ssh.handshake import Handshake, acquire_handshake_permit
from gridtui.transports.ssh.openssh_transport import open_openssh_transport
from gridtui.transports.ssh.paramiko_login import open_paramiko_transport
from gridtui.transports.ssh.remote_command import RemoteCommand, build_command_line
from gridtui.transports.ssh.settings import read_ssh_settings


async def open_transport(
    target: ConnectionTarget,
    argv: Sequence[str],
    receiver: TransportReceiver,
    prompt_handler: PromptHandler | None,
) -> ByteTransport:
    """Run `argv` on the node `target`, and return a transport to its stdin and stdout.

    `receiver` is not called before this function returns, and never gets the stdout of login
    scripts. If `prompt_handler` is None, a login that needs user input fails.

    Raises:
        TransportError: The command could not be started.
    """
    if target.transport == "local":
        return ProcessTransport(argv, receiver)
    command_line = build_command_line(argv)
    async with acquire_handshake_permit():
        settings = await read_ssh_settings(target, command_line)
    try:
        command = await _start_over_ssh(Handshake(settings, prompt_handler), command_line)
    except OSError as error:
        next_step = 'Check "ulimit -a" and the free space in gridtui\'s state directory.'
        raise build_setup_error(f"cannot start a connection ({error})", next_step) from None
    command.send_env_patterns = settings.values.get("sendenv", ())
    asyncio.get_running_loop().call_soon(command.attach_receiver, receiver)
    return command


async def _start_over_ssh(handshake: Handshake, command_line: str) -> RemoteCommand:
    """Start `command_line` with paramiko if possible, and otherwise with OpenSSH."""
    use_paramiko = handshake.target.transport != "openssh"
    askpass = AskpassServer(handshake)
    while True:
        if use_paramiko:
            try:
                await handshake.settings.check_paramiko_support()
                return await handshake.run_with_retries(
                    lambda: open_paramiko_transport(handshake, command_line)
                )
            except LockedKeyError:
                pass  # ssh prompts for the passphrase only if the server accepts the key.
            except OpenSshRequiredError as feature:
                if handshake.target.transport == "paramiko":
                    cause = f"paramiko does not support {feature}"
                    next_step = 'Set transport = "auto" for this node.'
                    raise build_setup_error(cause, next_step) from None
                use_paramiko = False
        with suppress(KeyUnlockedError):
            return await handshake.run_with_retries(
                lambda: open_openssh_transport(handshake, askpass, command_line)
            )
