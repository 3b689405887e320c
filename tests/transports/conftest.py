"""Fixtures for the transport tests."""

import os

import pytest

from tests.support.ssh_server import (
    FAST_KEX_OPTION,
    LATEST_OPENSSH_DIRECTORY,
    SSHD_EXECUTABLE,
    SshServer,
)


@pytest.fixture(autouse=True)
def remove_user_agent(monkeypatch):
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)


@pytest.fixture(autouse=True)
def state_directory_path(monkeypatch, tmp_path):
    monkeypatch.setenv("GRIDTUI_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


@pytest.fixture
def openssh_release():
    """Return "system". A test parametrizes this with "latest" for conda-forge's OpenSSH."""
    return "system"


@pytest.fixture
def sshd_executable(openssh_release, monkeypatch):
    """Return the sshd of `openssh_release`, and put its client first on the PATH."""
    monkeypatch.setattr("gridtui.transports.ssh.settings._default_values", {})
    if openssh_release == "system":
        # Only the latest sshd has penalties, so the other tests need not wait for them to expire.
        monkeypatch.setattr("gridtui.transports.ssh.login_gate.MAX_PENALTY_SECONDS", 1000)
        return SSHD_EXECUTABLE
    monkeypatch.setenv("PATH", str(LATEST_OPENSSH_DIRECTORY), prepend=os.pathsep)
    return str(LATEST_OPENSSH_DIRECTORY / "sshd")


@pytest.fixture
def start_sshd(tmp_path, sshd_executable):
    """Return a function that starts an SshServer for the duration of the test."""
    servers = []

    def start_server(*options, **arguments):
        options = [*options, FAST_KEX_OPTION]
        directory = tmp_path / f"sshd{len(servers)}"
        servers.append(
            SshServer(directory, options=options, executable=sshd_executable, **arguments)
        )
        servers[-1].start()
        return servers[-1]

    yield start_server
    for server in servers:
        server.stop()


@pytest.fixture
def sshd(start_sshd):
    return start_sshd()


@pytest.fixture(params=["paramiko", "openssh"])
def transport_name(request):
    return request.param
