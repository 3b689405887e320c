"""The local, paramiko and OpenSSH transports all behave as the same byte stream."""

import asyncio
import gc
import os
import random
import shutil
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import paramiko
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paramiko.common import MSG_CHANNEL_REQUEST
from paramiko.packet import NeedRekeyException

from gridtui.transports.base import ConnectionTarget, TransportError
from gridtui.transports.factory import open_transport
from gridtui.transports.ssh import askpass
from gridtui.transports.ssh.remote_command import (
    COMMAND_START_MARKER,
    RemoteCommand,
    build_command_line,
)
from tests.support.prerequisites import require_prerequisite
from tests.support.ssh_client import (
    RecordingReceiver,
    build_target,
    override_ssh_config,
    run_openssh,
    run_remote_command,
    wait_until_async,
)

with_every_transport = pytest.mark.parametrize("transport_name", ["local", "paramiko", "openssh"])
SHELLS = ["bash", "tcsh", "fish"]
SPECIAL_ARGUMENTS = ["a b", "it's", '"$HOME" `id`', "~ * {a,b} (c) #;|&", "é!x \\n\\", "", "%self"]


async def echo_chunks(target, chunks):
    """Send `chunks` through `cat` on `target`, and return the output."""
    receiver = RecordingReceiver()
    sent = b"".join(chunks)
    transport = await open_transport(target, ["cat"], receiver, None)
    for chunk in chunks:
        transport.send(chunk)
    await wait_until_async(
        lambda: len(receiver.data) >= len(sent) or receiver.stderr_tail is not None
    )
    transport.close()
    return receiver.data


def generate_chunks(chunk_count):
    generator = random.Random(1)
    return [generator.randbytes(generator.choice([0, 1, 100, 300_000])) for _ in range(chunk_count)]


@with_every_transport
async def test_bytes_arrive_complete_and_in_order(sshd, transport_name):
    chunks = [b"\n~.\n", *generate_chunks(100)]
    assert await echo_chunks(build_target(sshd, transport_name), chunks) == b"".join(chunks)


@pytest.mark.parametrize("side", ["server", "client"])
async def test_rekeying_loses_no_data(start_sshd, monkeypatch, side):
    sshd = start_sshd("RekeyLimit 200K") if side == "server" else start_sshd()
    if side == "client":
        monkeypatch.setattr("paramiko.Packetizer.REKEY_BYTES", 200_000)
    chunks = generate_chunks(100)
    assert await echo_chunks(build_target(sshd, "paramiko"), chunks) == b"".join(chunks)


async def test_keepalive_that_crosses_client_rekeying_is_answered(start_sshd, monkeypatch):
    read_message = paramiko.Packetizer.read_message
    keepalives = []

    def start_rekeying_before_first_keepalive(packetizer):
        if len(keepalives) == 1:
            keepalives.append(keepalives[0])
            return keepalives[0]
        message_type, message = read_message(packetizer)
        if message_type == MSG_CHANNEL_REQUEST and b"keepalive" in message.asbytes():
            keepalives.append((message_type, message))
            if len(keepalives) == 1:
                packetizer._trigger_rekey()
                raise NeedRekeyException
        return message_type, message

    monkeypatch.setattr("paramiko.Packetizer.read_message", start_rekeying_before_first_keepalive)
    sshd = start_sshd("ClientAliveInterval 1", "ClientAliveCountMax 100")
    receiver = RecordingReceiver()
    transport = await open_transport(build_target(sshd, "paramiko"), ["head", "-1"], receiver, None)
    await wait_until_async(lambda: len(keepalives) >= 2)
    transport.send(b"connected\n")
    assert await receiver.read_until_closed() == b"connected\n"


@with_every_transport
async def test_connection_lost_has_stderr_tail(sshd, transport_name):
    receiver = RecordingReceiver()
    argv = ["sh", "-c", "echo out; seq 100000 >&2"]
    transport = await open_transport(build_target(sshd, transport_name), argv, receiver, None)
    assert (receiver.data, receiver.stderr_tail) == (b"", None)
    assert await receiver.read_until_closed() == b"out\n"
    assert receiver.stderr_tail.endswith("99999\n100000\n")
    assert len(receiver.stderr_tail) < 5000
    transport.send(b"too late")
    transport.close()


@with_every_transport
async def test_close_sends_eof_without_signal_and_stops_callbacks(sshd, transport_name):
    receiver = RecordingReceiver()
    done_path = sshd.directory / "done"
    argv = ["sh", "-c", f"trap '' PIPE; echo early; cat; touch {done_path}"]
    transport = await open_transport(build_target(sshd, transport_name), argv, receiver, None)
    transport.close()
    await wait_until_async(done_path.exists)
    assert (receiver.data, receiver.stderr_tail) == (b"", None)


async def test_stalled_rekeying_does_not_block_event_loop(sshd, monkeypatch):
    monkeypatch.setattr("paramiko.Packetizer.REKEY_BYTES", 200_000)
    initial_resources = list_resources()
    receiver = RecordingReceiver()
    transport = await open_transport(build_target(sshd, "paramiko"), ["yes"], receiver, None)
    await wait_until_async(lambda: len(receiver.data) > 1_000_000)
    sshd.suspend_sessions()
    started_at = time.monotonic()
    for _ in range(20):
        transport.send(bytes(1_000_000))
        await asyncio.sleep(0.01)
    transport.close()
    assert time.monotonic() - started_at < 10
    await wait_until_async(lambda: list_resources() <= initial_resources)


async def test_paramiko_connection_uses_one_descriptor_and_two_threads(sshd):
    initial_resources = list_resources()
    target = build_target(sshd, "paramiko")
    transport = await open_transport(target, ["cat"], RecordingReceiver(), None)
    await wait_until_async(lambda: len(list_resources() - initial_resources) <= 3, timeout=10)
    transport.close()


@with_every_transport
async def test_send_is_not_starved_by_continuous_output(sshd, transport_name):
    receiver = RecordingReceiver()
    argv = ["sh", "-c", "yes & read line; kill $!; wait; echo $line"]
    transport = await open_transport(build_target(sshd, transport_name), argv, receiver, None)
    await wait_until_async(lambda: len(receiver.data) > 3_000_000)
    transport.send(b"stop\n")
    assert (await receiver.read_until_closed()).endswith(b"stop\n")


async def test_error_names_missing_program(sshd, transport_name):
    receiver = RecordingReceiver()
    await open_transport(build_target(sshd, transport_name), ["no-such-python"], receiver, None)
    assert await receiver.read_until_closed() == b""
    assert "no-such-python" in receiver.stderr_tail
    with pytest.raises(TransportError, match="no-such-python"):
        await run_remote_command(build_target(sshd, "local"), ["no-such-python"])


async def test_killed_connection_is_reported(sshd, transport_name):
    receiver = RecordingReceiver()
    await open_transport(build_target(sshd, transport_name), ["cat"], receiver, None)
    sshd.kill_sessions()
    assert await receiver.read_until_closed() == b""


def list_resources():
    """Return this process's descriptors, threads and child processes."""
    gc.collect()
    children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    return {*os.listdir("/proc/self/fd"), *threading.enumerate(), *map(int, children)}


async def test_stalled_transport_accepts_data_and_closes_without_leaks(sshd, transport_name):
    initial_resources = list_resources()
    transport = await open_transport(
        build_target(sshd, transport_name), ["cat"], RecordingReceiver(), None
    )
    sshd.suspend_sessions()
    transport.send(bytes(20_000_000))
    transport.close()
    await wait_until_async(lambda: list_resources() <= initial_resources)


async def test_transport_continues_after_server_resumes(sshd, transport_name):
    receiver = RecordingReceiver()
    transport = await open_transport(
        build_target(sshd, transport_name), ["head", "-1"], receiver, None
    )
    sshd.suspend_sessions()
    transport.send(b"later\n")
    sshd.resume_sessions()
    assert await receiver.read_until_closed() == b"later\n"


@pytest.mark.parametrize("iteration_count", range(4))
async def test_cancel_while_askpass_socket_opens_leaks_nothing(iteration_count):
    async def serve_socket(directory):
        async with askpass.serve_unix_sockets({f"{directory}/socket": None}):
            await asyncio.Event().wait()

    initial_resources = list_resources()
    with tempfile.TemporaryDirectory() as directory:
        task = asyncio.create_task(serve_socket(directory))
        for _ in range(iteration_count):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
    assert list_resources() <= initial_resources


async def test_cancel_at_any_login_stage_leaks_nothing(sshd, transport_name):
    initial_resources = list_resources()
    for step in range(1000):
        task = asyncio.create_task(
            open_transport(build_target(sshd, transport_name), ["cat"], RecordingReceiver(), None)
        )
        await asyncio.wait([task], timeout=0.0005 * 1.5**step)
        if not task.cancel():
            task.result().close()
            break
        await asyncio.wait([task])
        assert task.cancelled()
    await wait_until_async(
        lambda: list_resources() <= initial_resources and not sshd.list_session_pids()
    )


@pytest.mark.parametrize("shell", SHELLS)
async def test_every_login_shell_works_and_its_output_is_skipped(
    start_sshd, tmp_path, transport_name, shell
):
    shell_path = require_prerequisite(shutil.which(shell), shell)
    accounts = [line.split(":") for line in Path("/etc/passwd").read_text().splitlines()]
    lines = [":".join([*a[:6], shell_path] if int(a[2]) == os.getuid() else a) for a in accounts]
    (tmp_path / "passwd").write_text("\n".join(lines) + "\n")
    sshd = start_sshd(bind_mounts={"/etc/passwd": tmp_path / "passwd"})
    script = {"bash": ".bashrc", "tcsh": ".tcshrc", "fish": ".config/fish/config.fish"}[shell]
    (sshd.home_directory / script).parent.mkdir(parents=True, exist_ok=True)
    (sshd.home_directory / script).write_text("printf Welcome; touch ~/ran\n")
    output = await run_remote_command(
        build_target(sshd, transport_name), ["printf", "%s|", *SPECIAL_ARGUMENTS]
    )
    assert output.decode() == "|".join([*SPECIAL_ARGUMENTS, ""])
    assert (sshd.home_directory / "ran").exists()


@pytest.mark.parametrize("shell", SHELLS)
@settings(derandomize=True, max_examples=20, deadline=None, database=None)
@given(st.lists(st.text("a '\"\\!$`~*?{}[]()<>|&;#%^=\té"), min_size=1))
def test_shell_quoting_preserves_arguments(tmp_path_factory, shell, arguments):
    shell_path = require_prerequisite(shutil.which(shell), shell)
    command = [shell_path, "-c", build_command_line(["printf", "%s\\n", *arguments])]
    home_directory = tmp_path_factory.getbasetemp()
    env = {"HOME": home_directory, "PATH": os.defpath, "LANG": "C.UTF-8"}
    output = subprocess.check_output(command, env=env).decode()
    assert output.splitlines() == [COMMAND_START_MARKER, *arguments]


def test_login_output_is_skipped_at_any_chunk_size():
    stream = b"x" * 5000 + f"{COMMAND_START_MARKER}\nkept".encode()
    for chunk_size in 1, 7, len(stream):
        receiver = RecordingReceiver()
        command = RemoteCommand()
        for offset in range(0, len(stream), chunk_size):
            command.data_received(stream[offset : offset + chunk_size])
        command.attach_receiver(receiver)
        assert receiver.data == b"kept"


async def test_interactive_session_settings_do_not_affect_stream(sshd, transport_name):
    forward = f"LocalForward 127.0.0.1:{sshd.port} 127.0.0.1:{sshd.port}"
    terminal_options = [
        "RequestTTY force",
        "RemoteCommand tmux",
        "StdinNull yes",
        "SessionType none",
    ]
    override_ssh_config(
        sshd, *terminal_options, forward, "ExitOnForwardFailure yes", "ForkAfterAuthentication yes"
    )
    assert (
        await echo_chunks(build_target(sshd, transport_name), [b"a\r\n\x03\x04"])
        == b"a\r\n\x03\x04"
    )


async def test_send_env_and_set_env_are_applied(start_sshd, transport_name, monkeypatch):
    sshd = start_sshd("AcceptEnv SITE_*")
    monkeypatch.setenv("SITE_A", "sent")
    monkeypatch.setenv("SITE_C", "private")
    override_ssh_config(sshd, "SendEnv SITE_A*", 'SetEnv SITE_B="a b=c"')
    argv = ["sh", "-c", "echo $SITE_A,$SITE_B,$SITE_C"]
    assert await run_remote_command(build_target(sshd, transport_name), argv) == b"sent,a b=c,\n"


@pytest.mark.parametrize("started_by", ["user", "transport"])
async def test_control_master_is_used_and_outlives_transport(sshd, tmp_path_factory, started_by):
    control_path = tmp_path_factory.mktemp("m") / "s"
    override_ssh_config(
        sshd, "ControlMaster auto", f"ControlPath {control_path}", "ControlPersist 100"
    )
    try:
        if started_by == "user":
            assert run_openssh(sshd, "true").returncode == 0
        initial_resources = list_resources()
        assert await echo_chunks(build_target(sshd), [b"one"]) == b"one"
        await wait_until_async(lambda: list_resources() <= initial_resources)
        sshd.authorized_keys_path.write_text("")
        assert await run_remote_command(build_target(sshd)) == b"in\n"
        assert run_openssh(sshd, "true").returncode == 0
    finally:
        run_openssh(sshd, "-O", "exit")


async def test_transport_is_not_control_master_without_control_persist(sshd, tmp_path_factory):
    control_path = tmp_path_factory.mktemp("m") / "s"
    override_ssh_config(sshd, "ControlMaster auto", f"ControlPath {control_path}")
    transport = await open_transport(build_target(sshd), ["cat"], RecordingReceiver(), None)
    assert not control_path.exists()
    transport.close()


async def test_hidden_directories_are_empty_on_node(start_sshd, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/file").touch()
    sshd = start_sshd(hidden_directories=[tmp_path / "data"])
    argv = ["ls", str(tmp_path / "data")]
    assert await run_remote_command(build_target(sshd), argv) == b""
    assert await run_remote_command(ConnectionTarget("here", "", "local"), argv) == b"file\n"
