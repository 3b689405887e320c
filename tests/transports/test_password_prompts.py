"""Passwords and codes are requested from the user, and are neither guessed nor kept."""

import asyncio
import gc
import socket
import struct
import threading
import weakref
from contextlib import closing, suppress
from pathlib import Path

import pytest

from gridtui.transports.factory import open_transport
from tests.support.ssh_client import (
    RecordingReceiver,
    ScriptedPromptHandler,
    build_target,
    get_connection_error,
    override_ssh_config,
    run_remote_command,
    wait_until_async,
)
from tests.support.ssh_server import create_password_mounts

PASSWORD = "correct hörse $battery"


@pytest.fixture
def start_password_sshd(start_sshd, tmp_path):
    """Return a function that starts a server with its own shadow file and PAM stack."""
    bind_mounts = create_password_mounts(tmp_path, PASSWORD)
    return lambda *options: start_sshd(
        "PermitRootLogin yes", "UsePAM yes", *options, bind_mounts=bind_mounts
    )


@pytest.mark.parametrize("method", ["PasswordAuthentication", "KbdInteractiveAuthentication"])
async def test_password_is_prompted_for_and_never_guessed(
    start_password_sshd, transport_name, method, capfd
):
    sshd = start_password_sshd(f"{method} yes", "PubkeyAuthentication no")
    error = await get_connection_error(build_target(sshd, transport_name))
    assert (error.kind, error.needs_user_input) == ("login", True)
    assert "Failed" not in sshd.log_path.read_text()
    prompt_handler = ScriptedPromptHandler("wrong", PASSWORD)
    assert (
        await run_remote_command(build_target(sshd, transport_name), prompt_handler=prompt_handler)
        == b"in\n"
    )
    assert [prompt.is_secret for prompt in prompt_handler.prompts] == [True, True]
    assert not (
        await get_connection_error(
            build_target(sshd, transport_name), ScriptedPromptHandler("a", "b", "c", PASSWORD)
        )
    ).needs_user_input
    assert capfd.readouterr() == ("", "")


async def test_partial_success_continues_with_keyboard_interactive(
    start_password_sshd, transport_name
):
    methods = "AuthenticationMethods publickey,keyboard-interactive"
    sshd = start_password_sshd("KbdInteractiveAuthentication yes", methods)
    assert (
        await run_remote_command(
            build_target(sshd, transport_name), prompt_handler=ScriptedPromptHandler(PASSWORD)
        )
        == b"in\n"
    )


async def test_keyboard_interactive_prompt_can_be_cancelled(start_password_sshd, transport_name):
    sshd = start_password_sshd("KbdInteractiveAuthentication yes", "PubkeyAuthentication no")
    initial_threads = set(threading.enumerate())

    async def cancel_login(prompt):
        task.cancel()
        await asyncio.Future()

    target = build_target(sshd, transport_name)
    task = asyncio.create_task(run_remote_command(target, prompt_handler=cancel_login))
    await asyncio.wait([task])
    assert task.cancelled()
    await wait_until_async(lambda: set(threading.enumerate()) <= initial_threads)
    assert "Failed" not in sshd.log_path.read_text()


async def test_password_is_not_in_ssh_arguments_or_environment(start_password_sshd):
    sshd = start_password_sshd("PasswordAuthentication yes", "PubkeyAuthentication no")
    transport = await open_transport(
        build_target(sshd, "openssh"), ["cat"], RecordingReceiver(), ScriptedPromptHandler(PASSWORD)
    )
    process_directory = Path(f"/proc/{transport.transport.process.pid}")
    process_data = (process_directory / "cmdline").read_bytes() + (
        process_directory / "environ"
    ).read_bytes()
    transport.close()
    assert b"SSH_ASKPASS" in process_data
    assert PASSWORD.encode() not in process_data


@pytest.mark.parametrize("method", ["PasswordAuthentication", "KbdInteractiveAuthentication"])
async def test_open_connection_does_not_retain_password(start_password_sshd, method):
    class Password(str):
        """A str that supports weak references."""

    sshd = start_password_sshd(f"{method} yes", "PubkeyAuthentication no")
    prompt_handler = ScriptedPromptHandler(Password(PASSWORD))
    reference = weakref.ref(prompt_handler.responses[0])
    target = build_target(sshd, "paramiko")
    with closing(await open_transport(target, ["cat"], RecordingReceiver(), prompt_handler)):
        gc.collect()
        assert reference() is None


@pytest.mark.parametrize("method", ["PasswordAuthentication", "KbdInteractiveAuthentication"])
async def test_login_is_retried_after_tcp_reset_during_prompt(
    start_password_sshd, transport_name, method
):
    sshd = start_password_sshd(f"{method} yes", "PubkeyAuthentication no")
    client_writers = []

    async def copy_stream(reader, writer):
        with closing(writer), suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def forward_connection(reader, writer):
        client_writers.append(writer)
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", sshd.port)
        await asyncio.gather(copy_stream(reader, server_writer), copy_stream(server_reader, writer))

    async def reset_first_connection(prompt):
        if len(client_writers) == 1:
            [writer] = client_writers
            zero_linger = struct.pack("ii", 1, 0)
            writer.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, zero_linger
            )
            writer.close()
            await writer.wait_closed()
        return PASSWORD

    async with await asyncio.start_server(forward_connection, "127.0.0.1") as proxy:
        port = proxy.sockets[0].getsockname()[1]
        override_ssh_config(sshd, f"Port {port}", "StrictHostKeyChecking accept-new")
        target = build_target(sshd, transport_name)
        assert await run_remote_command(target, prompt_handler=reset_first_connection) == b"in\n"
    assert len(client_writers) == 2
