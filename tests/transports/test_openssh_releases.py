"""Behaviour that differs between releases of OpenSSH."""

import os
import shutil

import pytest

from gridtui.transports.base import TransportError
from gridtui.transports.factory import open_transport
from tests.support.ssh_client import (
    RecordingReceiver,
    build_target,
    override_ssh_config,
    run_openssh,
    run_remote_command,
)

with_latest_openssh = pytest.mark.parametrize("openssh_release", ["latest"])

# A model of ssh 7.4, which no registry has: it lacks these keywords, and rejects them as options.
OLD_SSH_SCRIPT = """#!/bin/sh
keywords='remotecommand|sessiontype|stdinnull|forkafterauthentication|logverbose|warnweakcrypto'
if printf '%s\\n' "$@" | grep -Ei "^-o($keywords)=" >&2; then
    echo "command-line: line 0: Bad configuration option" >&2
    exit 255
fi
[ "$1" = -G ] || exec {ssh} "$@"
{ssh} "$@" | grep -Ev "^($keywords) "
"""


async def test_ssh_without_newer_keywords_connects(sshd, transport_name, tmp_path, monkeypatch):
    (tmp_path / "ssh").write_text(OLD_SSH_SCRIPT.format(ssh=shutil.which("ssh")))
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert await run_remote_command(build_target(sshd, transport_name)) == b"in\n"


@with_latest_openssh
@pytest.mark.parametrize("criterion", ["sessiontype exec", "command *echo*"])
async def test_match_on_command_applies(sshd, transport_name, criterion):
    override_ssh_config(
        sshd, f"Match {criterion}", f"Port {sshd.port}", "Match all", "Port 1", "RemoteCommand tmux"
    )
    assert await run_remote_command(build_target(sshd, transport_name)) == b"in\n"


@with_latest_openssh
async def test_disabled_post_quantum_warning_allows_paramiko(sshd):
    override_ssh_config(sshd, "WarnWeakCrypto no")
    assert await run_remote_command(build_target(sshd, "paramiko")) == b"in\n"


@with_latest_openssh
@pytest.mark.parametrize("proxy", ["none", "gate"])
async def test_errors_omit_post_quantum_warning_and_banner(start_sshd, tmp_path, proxy):
    (tmp_path / "banner").write_text("Authorized users only\n")
    sshd = start_sshd(f"Banner {tmp_path}/banner")
    override_ssh_config(sshd, "Host node1", f"ProxyJump {proxy}")
    assert "post-quantum" in run_openssh(sshd, "true").stderr
    target = build_target(sshd, "openssh")
    receiver = RecordingReceiver()
    await open_transport(target, ["sh", "-c", "echo the cause >&2"], receiver, None)
    await receiver.read_until_closed()
    assert receiver.stderr_tail == "the cause\n"
    (sshd.home_directory / ".bashrc").write_text("echo closed for repairs; exit\n")
    with pytest.raises(TransportError, match=r"command \(closed for repairs\)"):
        await run_remote_command(target)
