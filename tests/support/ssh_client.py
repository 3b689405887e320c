"""The client side of SSH tests: ssh_config, an agent, a prompt handler and a receiver."""

import asyncio
import os
import subprocess
import time
from contextlib import contextmanager

import pytest

from gridtui.transports.base import ConnectionTarget, TransportError
from gridtui.transports.factory import open_transport


async def wait_until_async(condition, timeout=60):
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.005)


class RecordingReceiver:
    """A TransportReceiver that records its calls, and fails on any call after the last."""

    def __init__(self):
        self.data = bytearray()
        self.stderr_tail = None

    def data_received(self, data):
        assert self.stderr_tail is None
        self.data += data

    def connection_lost(self, stderr_tail):
        assert self.stderr_tail is None
        self.stderr_tail = stderr_tail

    async def read_until_closed(self):
        await wait_until_async(lambda: self.stderr_tail is not None)
        return bytes(self.data)


class ScriptedPromptHandler:
    """A PromptHandler that returns `responses` in order, and then declines."""

    def __init__(self, *responses):
        self.responses = list(responses)
        self.prompts = []

    async def __call__(self, prompt):
        self.prompts.append(prompt)
        return self.responses.pop(0) if self.responses else None


def override_ssh_config(sshd, *lines, removed_keywords=()):
    """Prepend `lines` to the server's ssh_config, where the first value of a keyword applies."""
    kept_lines = [
        line
        for line in sshd.ssh_config_path.read_text().splitlines()
        if line.split()[0] not in removed_keywords
    ]
    sshd.ssh_config_path.write_text("\n".join([*lines, *kept_lines]) + "\n")


def build_target(sshd, transport="auto", host="node1", **fields):
    return ConnectionTarget(
        host, host, transport, ssh_config_path=str(sshd.ssh_config_path), **fields
    )


async def run_remote_command(target, argv=("echo", "in"), prompt_handler=None):
    """Run `argv` on `target` through open_transport, and return its stdout."""
    receiver = RecordingReceiver()
    await open_transport(target, argv, receiver, prompt_handler)
    return await receiver.read_until_closed()


def run_openssh(sshd, *arguments, host="node1", agent=None):
    """Run OpenSSH's ssh in batch mode, and return the CompletedProcess."""
    env = {"PATH": os.environ["PATH"], **({"SSH_AUTH_SOCK": agent} if agent else {})}
    return subprocess.run(
        ["ssh", "-F", sshd.ssh_config_path, "-oBatchMode=yes", host, *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=env,
    )


@contextmanager
def run_ssh_agent(socket_path, *key_paths):
    """Run an ssh-agent that has the keys in `key_paths`, and yield its socket's path."""
    command = ["ssh-agent", "-D", "-a", socket_path]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            env = {**os.environ, "SSH_AUTH_SOCK": str(socket_path)}
            while subprocess.run(["ssh-add", "-l"], env=env, capture_output=True).returncode == 2:
                assert process.poll() is None
                time.sleep(0.005)
            for key_path in key_paths:
                subprocess.run(["ssh-add", "-q", key_path], env=env, check=True)
            yield str(socket_path)
        finally:
            process.terminate()


async def get_connection_error(target, prompt_handler=None):
    """Return the TransportError that connecting to `target` raises."""
    with pytest.raises(TransportError) as raised:
        await run_remote_command(target, prompt_handler=prompt_handler)
    return raised.value
