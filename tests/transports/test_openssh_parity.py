"""For each client and server configuration, gridtui logs in if and only if ssh does."""

import pytest

from gridtui.transports.base import TransportError
from tests.support.openssh_cases import CASES, generate_other_key
from tests.support.ssh_client import (
    build_target,
    override_ssh_config,
    run_openssh,
    run_remote_command,
    run_ssh_agent,
)
from tests.support.ssh_server import read_public_key

pytestmark = pytest.mark.parametrize("openssh_release", ["system", "latest"])


@pytest.mark.parametrize(("configure", "expected_error", "paramiko", "sshd_options"), CASES)
async def test_login_result_matches_openssh(
    start_sshd, configure, expected_error, paramiko, sshd_options
):
    sshd = start_sshd(*sshd_options)
    configure(sshd)
    assert (run_openssh(sshd, "true").returncode == 0) == (expected_error is None)
    for transport_name in ["paramiko", "openssh"] if paramiko else ["auto"]:
        if expected_error is None:
            assert await run_remote_command(build_target(sshd, transport_name)) == b"in\n"
        else:
            with pytest.raises(TransportError, match=expected_error[1]) as raised:
                await run_remote_command(build_target(sshd, transport_name))
            assert raised.value.kind == expected_error[0]
    if not paramiko:
        with pytest.raises(TransportError, match="paramiko does not support"):
            await run_remote_command(build_target(sshd, "paramiko"))


@pytest.mark.parametrize(
    ("lines", "can_log_in"),
    [
        (["IdentitiesOnly no"], True),
        (["IdentitiesOnly no", "IdentityAgent none"], False),
        (["IdentitiesOnly no", "IdentityAgent {directory}/absent"], False),
        (["IdentitiesOnly yes"], False),
        (["IdentitiesOnly yes", "IdentityFile {directory}/other.pub"], True),
        (["IdentitiesOnly yes", "IdentityFile {directory}/other"], True),
    ],
)
async def test_agent_key_selection_matches_openssh(sshd, tmp_path_factory, lines, can_log_in):
    key = generate_other_key(sshd, "rsa", "-b", "1024")
    sshd.authorized_keys_path.write_text(read_public_key(key))
    override_ssh_config(
        sshd,
        *(line.format(directory=sshd.directory) for line in lines),
        removed_keywords=["IdentityAgent"],
    )
    with run_ssh_agent(tmp_path_factory.mktemp("a") / "s", key) as agent:
        key.unlink()
        assert (run_openssh(sshd, "true", agent=agent).returncode == 0) == can_log_in
        for transport_name in "paramiko", "openssh":
            if can_log_in:
                assert (
                    await run_remote_command(
                        build_target(sshd, transport_name, agent_socket_path=agent)
                    )
                    == b"in\n"
                )
            else:
                with pytest.raises(TransportError, match="rejected"):
                    await run_remote_command(
                        build_target(sshd, transport_name, agent_socket_path=agent)
                    )
