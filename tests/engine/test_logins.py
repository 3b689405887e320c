"""SSH logins and node checks, through the command line."""

import os
import shutil
import socket
import subprocess

import pytest

from gridtui.errors import GridtuiError
from gridtui.protocol.requests import ReadOutputRequest
from tests.support import blocking_job
from tests.support.cli_environment import CliEnvironment, wait_until
from tests.support.prerequisites import require_prerequisite
from tests.support.secret_leaks import find_secret_leaks
from tests.support.ssh_client import override_ssh_config, run_ssh_agent
from tests.support.ssh_server import (
    FAST_KEX_OPTION,
    SshServer,
    create_password_mounts,
    generate_key,
    read_public_key,
)

SECRET = "correct-horse-battery"
SSHD_OPTIONS_BY_SECRET_TYPE = {
    "passphrase": [],
    "password": ["AuthenticationMethods password", "PasswordAuthentication yes"],
    "code": [
        "AuthenticationMethods publickey,keyboard-interactive",
        "KbdInteractiveAuthentication yes",
    ],
}


@pytest.mark.parametrize("transport", ["paramiko", "openssh"])
@pytest.mark.parametrize("secret_type", SSHD_OPTIONS_BY_SECRET_TYPE)
def test_login_prompts_for_secret_and_does_not_leak_it(tmp_path, transport, secret_type):
    options = [FAST_KEX_OPTION, *SSHD_OPTIONS_BY_SECRET_TYPE[secret_type]]
    bind_mounts = {}
    if secret_type != "passphrase":
        options += ["PermitRootLogin yes", "UsePAM yes"]
        bind_mounts = create_password_mounts(tmp_path, SECRET)
    with SshServer(tmp_path / "sshd", options=options, bind_mounts=bind_mounts) as sshd:
        if secret_type == "passphrase":
            encrypt_command = ["ssh-keygen", "-qp", "-a1", "-N", SECRET, "-f", sshd.identity_path]
            subprocess.run(encrypt_command, check=True, capture_output=True)
        with CliEnvironment(tmp_path, sshd) as cli_env:
            cli_env.write_config(nodes={"n1": {"transport": transport}})
            job_id = blocking_job.submit_job(cli_env, "A,n1")
            wait_until(lambda: "gridtui nodes login n1" in cli_env.run_cli("why", job_id).stdout)
            login = cli_env.run_cli(
                "nodes", "login", "n1", input=f"{SECRET}\n", start_new_session=True
            )
            blocking_job.wait_until_running(cli_env, job_id, "A")
            assert SECRET not in login.stdout + login.stderr
            assert find_secret_leaks(SECRET, cli_env) == set()


def test_connections_outlive_agent_and_new_client_agent_is_used(ssh_env, tmp_path_factory):
    cli_env = ssh_env
    socket_directory = tmp_path_factory.mktemp("a")
    key = generate_key(cli_env.root_directory / "key")
    cli_env.sshd.authorized_keys_path.write_text(read_public_key(key))
    override_ssh_config(cli_env.sshd, "IdentitiesOnly no", removed_keywords=["IdentityAgent"])
    with run_ssh_agent(socket_directory / "old", key) as old_agent:
        cli_env.run_cli("nodes", "check", "n1", env={"SSH_AUTH_SOCK": old_agent})
    job_id = blocking_job.submit_job(cli_env, "A,n1", "B,n2")
    blocking_job.wait_until_running(cli_env, job_id, "A")
    wait_until(lambda: "login was rejected" in cli_env.run_cli("why", f"{job_id}.B").stdout)
    with run_ssh_agent(socket_directory / "new", key) as new_agent:
        cli_env.run_cli("status", env={"SSH_AUTH_SOCK": new_agent})
        blocking_job.wait_until_running(cli_env, job_id, "B")
        cli_env.run_cli("nodes", "check", "n3", env={"SSH_AUTH_SOCK": old_agent})


def test_alternating_agents_do_not_repeat_failed_login(ssh_env, tmp_path_factory):
    cli_env = ssh_env
    socket_directory = tmp_path_factory.mktemp("a")
    cli_env.sshd.authorized_keys_path.write_text("")
    with (
        run_ssh_agent(socket_directory / "a") as first_agent,
        run_ssh_agent(socket_directory / "b") as second_agent,
    ):
        cli_env.run_cli("engine", "start", env={"SSH_AUTH_SOCK": first_agent})
        cli_env.run_cli("status", env={"SSH_AUTH_SOCK": second_agent})
        job_id = blocking_job.submit_job(cli_env, "A,n1")
        wait_until(lambda: "login was rejected" in cli_env.run_cli("why", job_id).stdout)
        for agent in [first_agent, second_agent] * 3:
            cli_env.run_cli("status", env={"SSH_AUTH_SOCK": agent})
    assert cli_env.sshd.log_path.read_text().count("authenticating user") <= 1


def test_reading_output_does_not_repeat_failed_login(ssh_env):
    cli_env = ssh_env
    job_id = blocking_job.submit_job(cli_env, "A,n1")
    blocking_job.wait_until_running(cli_env, job_id, "A")
    cli_env.sshd.authorized_keys_path.write_text("")
    cli_env.sshd.kill_sessions()
    wait_until(lambda: "login was rejected" in cli_env.run_cli("nodes").stdout)
    # With the file here, the engine would read it without the node.
    shutil.rmtree(cli_env.work_directory / f"gridtui-{job_id}")
    for _ in range(5):
        with pytest.raises(GridtuiError, match="login was rejected"):
            cli_env.client.read_output(ReadOutputRequest(f"{job_id}.A", 0))
    assert cli_env.sshd.log_path.read_text().count("authenticating user") <= 1


def test_new_job_retries_failed_login_immediately(ssh_env):
    cli_env = ssh_env
    cli_env.sshd.authorized_keys_path.write_text("")
    job_id = blocking_job.submit_job(cli_env, "A,n1")
    wait_until(lambda: "login was rejected" in cli_env.run_cli("why", job_id).stdout)
    cli_env.run_cli("cancel", job_id)
    cli_env.sshd.authorized_keys_path.write_text(read_public_key(cli_env.sshd.identity_path))
    cli_env.run_cli("grid", cli_env.write_placement("A,n1"), "--node-wait-time=20", "--", "true")


def test_login_command_rejects_changed_host_key(ssh_env):
    cli_env = ssh_env
    other_key = read_public_key(generate_key(cli_env.root_directory / "other"))
    cli_env.sshd.known_hosts_path.write_text(f"[127.0.0.1]:{cli_env.sshd.port} {other_key}\n")
    assert (
        "has changed"
        in cli_env.run_cli("nodes", "login", "n1", input="yes\n", expected_exit_code=1).stdout
    )


def test_max_startups_and_login_output_fail_no_subjob(tmp_path):
    with (
        SshServer(tmp_path / "sshd", options=["MaxStartups 2"]) as sshd,
        CliEnvironment(tmp_path, sshd) as cli_env,
    ):
        (sshd.home_directory / ".bashrc").write_text(
            "cd; echo Welcome; printf 'no newline'; echo oh >&2\n"
        )
        placement = cli_env.write_placement(*(f"D{n},n{n}" for n in range(12)))
        # Fast logins may never overlap, so two idle connections reach MaxStartups first.
        address = "127.0.0.1", sshd.port
        with socket.create_connection(address), socket.create_connection(address):
            job_id = cli_env.submit_detached("grid", placement, "--", "true")
            wait_until(lambda: "MaxStartups" in sshd.log_path.read_text())
        cli_env.run_cli("wait", job_id)


def run_node_checks(cli_env, *arguments, expected_exit_code=1):
    """Return the texts of the passed checks for exit code 0, and otherwise of the failed ones."""
    results = cli_env.run_cli_json(
        "nodes", "check", *arguments, expected_exit_code=expected_exit_code
    )
    return {
        (f["node"], f["topic"]): f["text"] for f in results if f["ok"] == (expected_exit_code == 0)
    }


def test_node_check_covers_each_topic_and_suggests_fix(ssh_env):
    cli_env = ssh_env
    cli_env.write_config(
        nodes={"old": {"python": "/no/python"}, "bad-user": {"user": "no-such-user"}}
    )
    topics = ["reach", "login", "python", "folders", "logout", "clock"]
    assert [topic for _, topic in run_node_checks(cli_env, "n1", expected_exit_code=0)] == topics
    failures = run_node_checks(cli_env, "n1", "old", "bad-user", "--dir", "/no/directory")
    assert list(failures) == [("n1", "folders"), ("old", "python"), ("bad-user", "login")]
    assert "/no/directory" in failures["n1", "folders"] and "--dir" in failures["n1", "folders"]
    assert "No Python 3.6" in failures["old", "python"]
    assert "python setting" in failures["old", "python"]
    cli_env.write_config(
        nodes={"bad-path": {"runner_dir": str(cli_env.write_file("a-file", "") / "runners")}}
    )
    (message,) = run_node_checks(cli_env, "bad-path").values()
    assert "a-file/runners" in message and "`runner_dir`" in message
    cli_env.sshd.stop()
    assert "Check that the host is up" in run_node_checks(cli_env, "n2")["n2", "reach"]


def test_node_name_is_never_parsed_as_option_or_command(ssh_env):
    cli_env = ssh_env
    (cli_env.root_directory / "bin").mkdir()
    ssh_wrapper = cli_env.write_script(
        "ssh", f'echo "$@" >>{cli_env.work_directory}/ssh-calls; exec {shutil.which("ssh")} "$@"'
    )
    shutil.move(cli_env.work_directory / ssh_wrapper, cli_env.root_directory / "bin")
    cli_env.env["PATH"] = f"{cli_env.root_directory}/bin:{cli_env.env['PATH']}"
    names = ["-oProxyCommand=true", "$(true)", "a;true", "`true`"]
    output = cli_env.run_cli("nodes", "check", "--", "n1", *names, expected_exit_code=1).stdout
    assert output.count("is not a host name") == len(names)
    assert cli_env.read_lines("ssh-calls") and "true" not in str(cli_env.read_lines("ssh-calls"))


def test_runner_directory_of_another_user_is_rejected(ssh_env):
    require_prerequisite(os.getuid() == 0, "root, to change a directory's owner")
    foreign_directory = ssh_env.root_directory / "foreign"
    foreign_directory.mkdir()
    os.chown(foreign_directory, 12345, 12345)
    ssh_env.write_config(nodes={"n1": {"runner_dir": str(foreign_directory)}})
    assert "not owned by this user" in str(run_node_checks(ssh_env, "n1"))
    assert list(foreign_directory.iterdir()) == []
