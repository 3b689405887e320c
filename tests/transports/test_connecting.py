"""Connecting with invalid names, and to servers that are busy, unresponsive or not SSH."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest

from gridtui.transports.base import TransportError
from tests.support.ssh_client import (
    build_target,
    override_ssh_config,
    run_remote_command,
    wait_until_async,
)

with_each_openssh_release = pytest.mark.parametrize("openssh_release", ["system", "latest"])


@asynccontextmanager
async def run_fake_server(sshd, banner, *, close_immediately):
    """Listen in place of `sshd` and send `banner`. Yield the list of accepted connections."""
    writers = []

    def accept_client(reader, writer):
        writers.append(writer)
        writer.write(banner)
        if close_immediately:
            writer.close()

    async with await asyncio.start_server(accept_client, "127.0.0.1", 0) as server:
        override_ssh_config(sshd, f"Port {server.sockets[0].getsockname()[1]}", "ConnectTimeout 1")
        try:
            yield writers
        finally:
            for writer in writers:
                writer.close()


@pytest.mark.parametrize(
    "name", ["-V", "a b", "a;b", "$(b)", "`b`", "a|b", "a'b", "a\n", "a@-b", "*", "~", ""]
)
async def test_invalid_name_is_rejected_before_ssh_runs(sshd, name):
    override_ssh_config(sshd, f'Match exec "touch {sshd.directory}/ran"')
    for target in build_target(sshd, host=name), build_target(sshd, user=name + ";"):
        with pytest.raises(TransportError, match=r"is not a (host|user) name"):
            await run_remote_command(target)
    assert not (sshd.directory / "ran").exists()


async def test_valid_names_are_accepted(sshd):
    for name in "Node_3.site-a", "::1", "nœud", f"{sshd.user}@node":
        assert await run_remote_command(build_target(sshd, "paramiko", name)) == b"in\n"


async def test_node_user_and_port_override_ssh_config(sshd, transport_name):
    override_ssh_config(sshd, "User no-such-user", "Port 1")
    assert (
        await run_remote_command(build_target(sshd, transport_name, user=sshd.user, port=sshd.port))
        == b"in\n"
    )


async def test_error_names_missing_ssh_config(sshd):
    sshd.ssh_config_path.unlink()
    with pytest.raises(TransportError, match=r"ssh_config: No such file"):
        await run_remote_command(build_target(sshd))


@with_each_openssh_release
async def test_connections_dropped_by_max_startups_are_retried(start_sshd, transport_name):
    sshd = start_sshd("MaxStartups 1")
    with socket.create_connection(("127.0.0.1", sshd.port)):
        await wait_until_async(sshd.list_session_pids)
        logins = asyncio.gather(
            *(run_remote_command(build_target(sshd, transport_name, f"n{n}")) for n in range(3))
        )
        await wait_until_async(lambda: "drop connection" in sshd.log_path.read_text())
    assert await logins == [b"in\n"] * 3


async def test_concurrent_logins_stay_under_default_max_startups(sshd, monkeypatch):
    monkeypatch.setattr("gridtui.transports.ssh.login_gate.STALL_TIMEOUT_SECONDS", 1000)
    targets = [build_target(sshd, "paramiko", f"n{n}") for n in range(24)]
    assert await asyncio.gather(*map(run_remote_command, targets)) == [b"in\n"] * 24
    assert "MaxStartups" not in sshd.log_path.read_text()


@with_each_openssh_release
async def test_retries_stop_after_timeout(sshd, transport_name, monkeypatch):
    monkeypatch.setattr("gridtui.transports.ssh.handshake.RETRY_TIMEOUT_SECONDS", 0.01)
    async with run_fake_server(sshd, b"", close_immediately=True) as connections:
        with pytest.raises(TransportError, match="MaxStartups") as raised:
            await run_remote_command(build_target(sshd, transport_name))
    assert raised.value.kind == "busy"
    assert len(connections) == 2


@pytest.mark.parametrize("banner", [b"", b"SSH-2.0-x\r\n" + b"\xff" * 64])
async def test_unresponsive_or_invalid_server_is_unreachable(sshd, transport_name, banner, capfd):
    async with run_fake_server(sshd, banner, close_immediately=False):
        with pytest.raises(TransportError) as raised:
            await run_remote_command(build_target(sshd, transport_name))
    assert raised.value.kind == "reach"
    assert capfd.readouterr() == ("", "")


async def test_invalid_utf8_before_server_version_is_ignored(sshd, transport_name, monkeypatch):
    monkeypatch.setattr("gridtui.transports.ssh.handshake.LOGIN_TIMEOUT_SECONDS", 0)
    async with run_fake_server(sshd, b"Gr\xfc\xdfe\r\nSSH-2.0-x\r\n", close_immediately=False):
        with pytest.raises(TransportError, match="timed out"):
            await run_remote_command(build_target(sshd, transport_name))


async def test_overlong_banner_line_is_rejected(sshd):
    async with run_fake_server(sshd, b"x" * 300_000, close_immediately=False):
        with pytest.raises(TransportError, match="line of over"):
            await run_remote_command(build_target(sshd, "paramiko"))


async def test_blocked_login_script_times_out(start_sshd, transport_name, monkeypatch):
    monkeypatch.setattr("gridtui.transports.ssh.handshake.LOGIN_TIMEOUT_SECONDS", -14.5)
    sshd = start_sshd("ForceCommand cat")
    with pytest.raises(TransportError, match="timed out"):
        await run_remote_command(build_target(sshd, transport_name))
    await wait_until_async(lambda: not sshd.list_session_pids())
