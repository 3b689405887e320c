"""Fixtures and process-wide setup that all tests share."""

import os
import signal

import pytest

from tests.support.cli_environment import NO_SCHEDULER_ENV, CliEnvironment
from tests.support.ssh_server import SshServer

os.environ |= NO_SCHEDULER_ENV
# Under nohup or a script's "&" these signals are ignored, and child processes would inherit that.
# A handler is reset to the default action by exec, so tests can signal their children.
for signal_number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(signal_number) == signal.SIG_IGN:
        signal.signal(signal_number, lambda *_: None)


@pytest.fixture
def cli_env(tmp_path):
    """Provide an isolated gridtui environment whose jobs run on this machine."""
    with CliEnvironment(tmp_path) as cli_env:
        yield cli_env


@pytest.fixture
def ssh_env(tmp_path):
    """Provide an isolated environment in which every node name resolves to a loopback sshd."""
    with SshServer(tmp_path / "sshd") as sshd, CliEnvironment(tmp_path, sshd) as cli_env:
        yield cli_env
