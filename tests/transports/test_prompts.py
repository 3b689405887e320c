"""Host keys and passphrases are requested from the user, and never guessed."""

import asyncio
import socket
import subprocess

import pytest

from gridtui.transports.factory import open_transport
from gridtui.transports.ssh.paramiko_transport import ParamikoTransport
from tests.support.runner_harness import wait_until
from tests.support.ssh_client import (
    RecordingReceiver,
    ScriptedPromptHandler,
    build_target,
    get_connection_error,
    override_ssh_config,
    run_openssh,
    run_remote_command,
    run_ssh_agent,
    wait_until_async,
)
from tests.support.ssh_server import generate_key, read_public_key

PASSPHRASE = "correct hörse $battery"


def encrypt_identity(sshd, *options):
    command = ["ssh-keygen", "-qp", "-a1", "-N", PASSPHRASE, "-f", sshd.identity_path, *options]
    subprocess.run(command, check=True, capture_output=True)


async def test_unknown_host_key_requires_confirmation(sshd, transport_name):
    sshd.known_hosts_path.write_text("")
    declining = ScriptedPromptHandler(), ScriptedPromptHandler("no"), ScriptedPromptHandler("")
    for prompt_handler in None, *declining:
        error = await get_connection_error(build_target(sshd, transport_name), prompt_handler)
        assert (error.kind, error.needs_user_input) == ("host-key", True)
        assert '"gridtui nodes login node1"' in str(error)
    assert sshd.known_hosts_path.read_text() == ""


@pytest.mark.parametrize("hash_known_hosts", ["yes", "no"])
async def test_accepted_host_key_is_saved_to_known_hosts(sshd, transport_name, hash_known_hosts):
    # ssh itself would append to an unterminated last line.
    sshd.known_hosts_path.write_text(
        "# a comment\n" if transport_name == "openssh" else "# a comment"
    )
    override_ssh_config(sshd, f"HashKnownHosts {hash_known_hosts}")
    prompt_handler = ScriptedPromptHandler("yes")
    assert (
        await run_remote_command(build_target(sshd, transport_name), prompt_handler=prompt_handler)
        == b"in\n"
    )
    fingerprint = subprocess.check_output(
        ["ssh-keygen", "-lf", sshd.host_key_path], text=True
    ).split()
    [prompt] = prompt_handler.prompts
    assert fingerprint[1] in prompt.text
    assert not prompt.is_secret
    assert run_openssh(sshd, "true").returncode == 0
    assert ("127.0.0.1" in sshd.known_hosts_path.read_text()) == (hash_known_hosts == "no")


async def test_changed_host_key_fails_without_prompt(sshd, transport_name):
    other_key = read_public_key(generate_key(sshd.directory / "other"))
    sshd.known_hosts_path.write_text(f"[127.0.0.1]:{sshd.port} {other_key}\n")
    prompt_handler = ScriptedPromptHandler("yes")
    error = await get_connection_error(build_target(sshd, transport_name), prompt_handler)
    assert (error.needs_user_input, prompt_handler.prompts) == (False, [])
    assert f"ssh-keygen -f {sshd.known_hosts_path} -R '[127.0.0.1]:{sshd.port}'" in str(error)


async def test_one_passphrase_serves_every_node(sshd, transport_name):
    sshd.identity_path = sshd.identity_path.rename(sshd.directory / ("long" * 30))
    override_ssh_config(
        sshd, f"IdentityFile {sshd.identity_path}", removed_keywords=["IdentityFile"]
    )
    encrypt_identity(sshd)
    error = await get_connection_error(build_target(sshd, transport_name))
    assert (error.kind, error.needs_user_input) == ("login", True)
    assert str(sshd.identity_path) in str(error)
    prompt_handler = ScriptedPromptHandler("wrong", PASSPHRASE)
    targets = [build_target(sshd, transport_name, f"node{n}") for n in range(4)]
    assert (
        await asyncio.gather(
            *(run_remote_command(n, prompt_handler=prompt_handler) for n in targets)
        )
        == [b"in\n"] * 4
    )
    assert [prompt.is_secret for prompt in prompt_handler.prompts] == [True, True]
    assert await run_remote_command(targets[0]) == b"in\n"


@pytest.mark.parametrize("transport_name", ["auto", "paramiko"])
async def test_paramiko_is_used_once_key_is_decrypted(sshd, transport_name):
    encrypt_identity(sshd)
    target = build_target(sshd, transport_name)
    prompt_handler = ScriptedPromptHandler(PASSPHRASE)
    command = await open_transport(target, ["cat"], RecordingReceiver(), prompt_handler)
    command.close()
    assert isinstance(command.transport, ParamikoTransport)


async def test_unresponsive_agent_times_out(sshd, transport_name, tmp_path_factory, monkeypatch):
    monkeypatch.setattr("gridtui.transports.ssh.handshake.LOGIN_TIMEOUT_SECONDS", -14.5)
    override_ssh_config(sshd, removed_keywords=["IdentityAgent"])
    socket_path = str(tmp_path_factory.mktemp("a") / "s")
    with socket.create_server(socket_path, family=socket.AF_UNIX):
        target = build_target(sshd, transport_name, agent_socket_path=socket_path)
        assert "timed out" in str(await get_connection_error(target))


async def test_one_passphrase_serves_jump_host_and_node(sshd):
    encrypt_identity(sshd)
    override_ssh_config(sshd, "Host node1", "ProxyJump gate", removed_keywords=["IdentityAgent"])
    prompt_handler = ScriptedPromptHandler(PASSPHRASE)
    assert await run_remote_command(build_target(sshd), prompt_handler=prompt_handler) == b"in\n"
    assert await run_remote_command(build_target(sshd)) == b"in\n"


async def test_decrypted_key_is_offered_with_agent_keys(start_sshd, tmp_path_factory):
    sshd = start_sshd("AuthenticationMethods publickey,publickey")
    other_key = generate_key(sshd.directory / "other")
    sshd.authorized_keys_path.write_text(
        f"{read_public_key(other_key)}\n{read_public_key(sshd.identity_path)}\n"
    )
    encrypt_identity(sshd)
    override_ssh_config(sshd, "IdentitiesOnly no", removed_keywords=["IdentityAgent"])
    with run_ssh_agent(tmp_path_factory.mktemp("a") / "s", other_key) as agent:
        target = build_target(sshd, "openssh", agent_socket_path=agent)
        assert (
            await run_remote_command(target, prompt_handler=ScriptedPromptHandler(PASSPHRASE))
            == b"in\n"
        )
        assert await run_remote_command(target) == b"in\n"


async def test_key_with_unsupported_cipher_is_decrypted_by_openssh(sshd):
    encrypt_identity(sshd, "-Z", "chacha20-poly1305@openssh.com")
    assert (
        await run_remote_command(
            build_target(sshd), prompt_handler=ScriptedPromptHandler(PASSPHRASE)
        )
        == b"in\n"
    )


async def test_no_passphrase_prompt_for_unauthorized_key(sshd, transport_name):
    encrypt_identity(sshd)
    sshd.authorized_keys_path.write_text("")
    prompt_handler = ScriptedPromptHandler(PASSPHRASE)
    assert not (
        await get_connection_error(build_target(sshd, transport_name), prompt_handler)
    ).needs_user_input
    assert prompt_handler.prompts == []


async def test_next_key_is_tried_after_locked_key(sshd, transport_name):
    other_key = generate_key(sshd.directory / "other", "ed25519", "-a1", passphrase=PASSPHRASE)
    sshd.authorized_keys_path.write_text(
        f"{read_public_key(other_key)}\n{read_public_key(sshd.identity_path)}\n"
    )
    override_ssh_config(sshd, f"IdentityFile {other_key}")
    assert await run_remote_command(build_target(sshd, transport_name)) == b"in\n"


async def test_batch_mode_disables_prompts(sshd, transport_name):
    encrypt_identity(sshd)
    override_ssh_config(sshd, "BatchMode yes")
    prompt_handler = ScriptedPromptHandler(PASSPHRASE)
    assert not (
        await get_connection_error(build_target(sshd, transport_name), prompt_handler)
    ).needs_user_input
    assert prompt_handler.prompts == []


async def test_pending_prompts_block_no_other_node_and_can_be_cancelled(
    start_sshd, transport_name, monkeypatch
):
    monkeypatch.setattr("gridtui.transports.ssh.handshake.MAX_CONCURRENT_HANDSHAKES", 2)
    monkeypatch.setattr("gridtui.transports.ssh.handshake.PERMIT_TIMEOUT_SECONDS", 1000)
    sshd = start_sshd()
    for index in range(3):
        override_ssh_config(sshd, f"Host new{index}", f"HostKeyAlias unknown{index}")
    prompts = []

    async def never_respond(prompt):
        prompts.append(prompt)
        await asyncio.Future()

    targets = [build_target(sshd, transport_name, f"new{n}") for n in range(3)]
    tasks = [
        asyncio.create_task(run_remote_command(target, prompt_handler=never_respond))
        for target in targets
    ]
    await wait_until_async(lambda: len(prompts) == 3)
    assert await run_remote_command(build_target(sshd, transport_name)) == b"in\n"
    for task in tasks:
        task.cancel()
    results = await asyncio.gather(*tasks, return_exceptions=True)
    assert [type(result) for result in results] == [asyncio.CancelledError] * 3
    await wait_until_async(lambda: not sshd.list_session_pids())


async def test_login_is_retried_if_server_disconnects_during_prompt(sshd, transport_name):
    sshd.known_hosts_path.write_text("")

    async def disconnect_then_accept(prompt):
        sshd.kill_sessions()
        return "yes"

    assert (
        await run_remote_command(
            build_target(sshd, transport_name), prompt_handler=disconnect_then_accept
        )
        == b"in\n"
    )


async def test_transport_outlives_agent_and_new_agent_is_used(
    sshd, transport_name, tmp_path_factory
):
    key = generate_key(sshd.directory / "other")
    sshd.authorized_keys_path.write_text(read_public_key(key))
    override_ssh_config(sshd, "IdentitiesOnly no", removed_keywords=["IdentityAgent"])
    socket_directory = tmp_path_factory.mktemp("a")
    receiver = RecordingReceiver()
    with run_ssh_agent(socket_directory / "old", key) as old_agent:
        transport = await open_transport(
            build_target(sshd, transport_name, agent_socket_path=old_agent),
            ["head", "-1"],
            receiver,
            None,
        )
    assert (
        await get_connection_error(build_target(sshd, transport_name, agent_socket_path=old_agent))
    ).kind == "login"
    transport.send(b"still here\n")
    assert await receiver.read_until_closed() == b"still here\n"
    with run_ssh_agent(socket_directory / "new", key) as new_agent:
        assert (
            await run_remote_command(
                build_target(sshd, transport_name, agent_socket_path=new_agent)
            )
            == b"in\n"
        )


async def test_prompts_work_with_long_state_directory_path(sshd, state_directory_path, monkeypatch):
    monkeypatch.setenv("GRIDTUI_HOME", str(state_directory_path / ("deep" * 40)))
    encrypt_identity(sshd)
    assert (
        await run_remote_command(
            build_target(sshd, "openssh"), prompt_handler=ScriptedPromptHandler(PASSPHRASE)
        )
        == b"in\n"
    )


async def test_socket_directory_is_recreated_after_removal(sshd, state_directory_path):
    assert await run_remote_command(build_target(sshd, "openssh")) == b"in\n"
    (state_directory_path / "asking").rmdir()
    assert await run_remote_command(build_target(sshd, "openssh")) == b"in\n"


def test_next_engine_removes_stale_askpass_sockets(ssh_env):
    cli_env = ssh_env
    bashrc = cli_env.sshd.home_directory / ".bashrc"
    cli_env.write_config(nodes={"n1": {"transport": "openssh"}})
    bashrc.write_text("cd; touch begun; until [ -e go ]; do sleep 0.05; done\n")
    job_id = cli_env.submit_detached("run", "--nodes", "n1", "--", "true")
    wait_until(bashrc.with_name("begun").exists)
    cli_env.kill_engine()
    assert list(cli_env.state_directory.path.glob("asking/*/*"))
    bashrc.with_name("go").touch()
    cli_env.run_cli("wait", job_id)
    assert not list(cli_env.state_directory.path.glob("asking/*"))
