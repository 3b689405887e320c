"""Failed logins never get this machine banned by an sshd with its default PerSourcePenalties."""

import asyncio

import pytest

from gridtui.transports.base import TransportError
from gridtui.transports.ssh import login_gate
from tests.support.ssh_client import (
    ScriptedPromptHandler,
    build_target,
    override_ssh_config,
    run_openssh,
    run_remote_command,
    wait_until_async,
)
from tests.support.ssh_server import create_password_mounts

pytestmark = pytest.mark.parametrize("openssh_release", ["latest"])

PASSWORD = "correct horse"
NODE_NAMES = [f"node{index}" for index in range(8)]


@pytest.fixture(autouse=True)
def disable_stall_timeout(monkeypatch):
    monkeypatch.setattr(login_gate, "STALL_TIMEOUT_SECONDS", 1000)


@pytest.fixture
def start_jump_host(sshd, start_sshd):
    """Return a function that starts a second server, through which `sshd`'s nodes are reached."""

    def start_server(*options, proxy="ProxyJump gate", **arguments):
        jump_host = start_sshd(*options, **arguments)
        with sshd.known_hosts_path.open("a") as known_hosts:
            known_hosts.write(jump_host.known_hosts_path.read_text())
        override_ssh_config(sshd, "Host gate", f"Port {jump_host.port}", "Host node*", proxy)
        return jump_host

    return start_server


@pytest.fixture
def password_jump_host(start_jump_host, tmp_path):
    options = "PermitRootLogin yes", "UsePAM yes", "PasswordAuthentication yes"
    return start_jump_host(*options, bind_mounts=create_password_mounts(tmp_path, PASSWORD))


async def connect_nodes(sshd, transport_name="auto", prompt_handler=None):
    """Connect to NODE_NAMES at once, and return the output or the error of each."""
    targets = [build_target(sshd, transport_name, name) for name in NODE_NAMES]
    logins = (run_remote_command(target, prompt_handler=prompt_handler) for target in targets)
    return await asyncio.gather(*logins, return_exceptions=True)


def assert_not_banned(server):
    server.authorized_keys_path.write_text(server.identity_path.with_suffix(".pub").read_text())
    assert run_openssh(server, "true", host="direct").returncode == 0
    assert "penalty" not in server.log_path.read_text().replace("deferred penalty", "")


async def test_jump_host_that_needs_password_does_not_ban_client(sshd, password_jump_host):
    for name, error in zip(NODE_NAMES, await connect_nodes(sshd), strict=True):
        assert (error.kind, error.needs_user_input) == ("login", True)
        assert f'"gridtui nodes login {name}"' in str(error)
    assert_not_banned(password_jump_host)


async def test_jump_host_prompts_one_login_at_a_time(sshd, password_jump_host):
    async def enter_password(prompt):
        log = password_jump_host.log_path.read_text()
        accepted_counts.append(log.count("Accepted password"))
        return PASSWORD

    accepted_counts = []
    assert await connect_nodes(sshd, prompt_handler=enter_password) == [b"in\n"] * 8
    assert accepted_counts == list(range(8))


async def test_control_master_of_jump_host_needs_one_password(
    sshd, password_jump_host, tmp_path_factory
):
    control_path = tmp_path_factory.mktemp("m") / "s"
    settings = "ControlMaster auto", f"ControlPath {control_path}", "ControlPersist 100"
    override_ssh_config(sshd, "Host gate", *settings)
    try:
        results = await connect_nodes(sshd, prompt_handler=ScriptedPromptHandler(PASSWORD))
    finally:
        run_openssh(sshd, "-O", "exit", host="gate")
    assert results == [b"in\n"] * 8


async def test_connect_timeout_excludes_jump_host_prompt(sshd, password_jump_host):
    async def enter_password_late(prompt):
        prompts.append(prompt)
        await asyncio.sleep(1.2)
        return PASSWORD

    prompts = []
    override_ssh_config(sshd, "Host node1", "ConnectTimeout 1")
    output = await run_remote_command(build_target(sshd), prompt_handler=enter_password_late)
    assert (output, len(prompts)) == (b"in\n", 1)


@pytest.mark.parametrize("proxy", ["ProxyJump gate", "ProxyCommand ssh -F {} -W %h:%p gate"])
async def test_rejection_by_jump_host_is_shared(sshd, start_jump_host, proxy):
    jump_host = start_jump_host(proxy=proxy.format(sshd.ssh_config_path))
    for name, error in zip(NODE_NAMES, await connect_nodes(sshd), strict=True):
        assert "login was rejected" in str(error)
        assert f'{name}" works' in str(error)
    assert_not_banned(jump_host)


async def test_rejection_of_many_names_for_one_server_is_shared(sshd, transport_name):
    sshd.authorized_keys_path.write_text("")
    assert {error.kind for error in await connect_nodes(sshd, transport_name)} == {"login"}
    assert_not_banned(sshd)


@pytest.mark.parametrize("setting", ["User no-such-user", "HostKeyAlias unknown", "Port 1"])
async def test_failure_of_node_behind_jump_host_is_not_shared(sshd, setting):
    override_ssh_config(sshd, "Host node0 node1", setting, "Host node*", "ProxyJump gate")
    results = await connect_nodes(sshd)
    assert [type(result) for result in results[:2]] == [TransportError] * 2
    assert results[2:] == [b"in\n"] * 6


async def test_prompt_or_stall_of_node_behind_jump_host_blocks_no_other(sshd, monkeypatch):
    async def never_respond(prompt):
        prompts.append(prompt)
        await asyncio.Future()

    prompts = []
    override_ssh_config(sshd, "Host node0", "HostKeyAlias unknown", "Host node*", "ProxyJump gate")
    target = build_target(sshd, host="node0")
    prompting = asyncio.create_task(run_remote_command(target, prompt_handler=never_respond))
    await wait_until_async(lambda: prompts)
    assert await run_remote_command(build_target(sshd)) == b"in\n"
    prompting.cancel()
    await asyncio.wait([prompting])

    monkeypatch.setattr(login_gate, "STALL_TIMEOUT_SECONDS", 0.1)
    writers = []
    async with await asyncio.start_server(lambda _, w: writers.append(w), "127.0.0.1") as server:
        port = server.sockets[0].getsockname()[1]
        override_ssh_config(sshd, "Host node0", f"Port {port}", "ConnectTimeout 1000")
        stalled = asyncio.create_task(run_remote_command(target))
        await wait_until_async(lambda: writers)
        assert await run_remote_command(build_target(sshd)) == b"in\n"
        stalled.cancel()
        await asyncio.wait([stalled])
        writers[0].close()


async def test_consecutive_failures_are_spaced_out(start_sshd, monkeypatch):
    # The defaults, divided by five.
    sshd = start_sshd("PerSourcePenalties authfail:1s min:3s")
    monkeypatch.setattr(login_gate, "AUTHFAIL_PENALTY_SECONDS", 1)
    monkeypatch.setattr(login_gate, "MAX_PENALTY_SECONDS", 0.8)
    sshd.authorized_keys_path.write_text("")
    for _ in range(4):
        with pytest.raises(TransportError, match="rejected"):
            await run_remote_command(build_target(sshd), prompt_handler=ScriptedPromptHandler())
    assert_not_banned(sshd)
