"""The `setup` lines of a queue of nodes, and the errors for a program that cannot be started."""

import os
import sys

from tests.support.cli_environment import CliEnvironment
from tests.support.polling import wait_until
from tests.support.prerequisites import require_prerequisite
from tests.support.ssh_server import SshServer


def install_program(directory):
    directory.mkdir()
    (directory / "solve").write_text("#!/bin/sh\necho solved\n")
    (directory / "solve").chmod(0o755)
    return directory


def test_setup_runs_once_for_each_node_and_job(ssh_env, tmp_path):
    cli_env, home = ssh_env, ssh_env.sshd.home_directory
    directory = install_program(tmp_path / "x")
    # As on most clusters, only a login shell has the function.
    (home / ".bash_profile").write_text(f'module() {{ PATH={tmp_path}/$2:$PATH; echo "noise"; }}\n')
    setup = [
        "module load x",
        "echo ran >>setup-runs",
        f"export TMPDIR={directory} MODE=$'two\\nlines' LEVEL=setup; unset SSH_CLIENT",
        "ulimit -S -s 4321",
    ]
    queues = {"farm": {"nodes": ["n1", "n2"], "setup": setup}}
    cli_env.write_config(queues=queues, nodes={"n[1-2]": {"slots": 5}})
    placement = cli_env.write_placement(*(f"D{index},n{index % 2 + 1}" for index in range(10)))
    cli_env.run_cli("grid", placement, "--queue=farm", "--", "solve")
    assert cli_env.read_lines("setup-runs") == ["ran"] * 2
    script = 'solve; echo "$MODE" $LEVEL ${SSH_CLIENT-unset} ${TEMP_DIR%/*}; ulimit -s'
    result = cli_env.run_cli("run", "--queue=farm", "--env=LEVEL=job", "--", "sh", "-c", script)
    assert result.stdout == f"solved\ntwo\nlines job unset {directory}\n4321\n"
    assert len(cli_env.read_lines("setup-runs")) == 3
    assert "module load x" in cli_env.run_cli("run", "--queue=farm", "--dry-run", "solve").stdout


def test_local_setup_extends_the_submitters_environment(cli_env):
    cli_env.write_config(queues={"local": {"setup": ["export B=$A$A"]}})
    assert cli_env.run_cli("run", "--", "printenv", "B", env={"A": "a"}).stdout == "aa\n"
    cli_env.write_file("input", "")
    result = cli_env.run_cli("run", "--send=input", "--", "printenv", "B", env={"A": "b"})
    assert result.stdout == "bb\n"


def test_failed_setup_fails_the_subjob_and_is_repeated_by_a_rerun(cli_env):
    cli_env.write_config(queues={"local": {"setup": ["true", "cat license", "touch later"]}})
    job_id = cli_env.submit_detached("run", "--", "touch", "ran")
    cli_env.wait_for_state(job_id, "failed")
    [row] = cli_env.get_subjob_rows(job_id).values()
    assert "cat: license: No such file" in row.reason
    assert "setup failed on local" in row.reason
    assert not {"ran", "later"} & set(os.listdir(cli_env.work_directory))
    cli_env.write_file("license", "")
    cli_env.run_cli("rerun", job_id)
    cli_env.wait_for_state(job_id, "succeeded")


def test_blocked_setup_can_be_cancelled_and_times_out(cli_env):
    cli_env.write_config(
        queues={"local": {"setup": ["echo >>runs; until [ -e go ]; do sleep 0.05; done"]}},
        nodes={"local": {"slots": 2}},
    )
    result = cli_env.run_cli("run", "--hook-time-limit=0.2", "true", expected_exit_code=None)
    assert "hook_time_limit" in result.stderr
    cli_env.write_file("runs", "")
    job_id = cli_env.submit_detached(
        "grid", cli_env.write_placement("A,local", "B,local"), "--", "true"
    )
    wait_until(lambda: cli_env.read_lines("runs"))
    cli_env.run_cli("cancel", f"{job_id}.A")
    cli_env.wait_for_state(f"{job_id}.A", "cancelled")
    cli_env.write_file("go", "")
    cli_env.wait_for_state(f"{job_id}.B", "succeeded")


def test_missing_program_names_the_nodes_path_and_a_remedy_that_works(ssh_env, tmp_path):
    (ssh_env.sshd.home_directory / ".bashrc").write_text("cd; PATH=/usr/bin:/bin\n")
    env = {"PATH": f"{install_program(tmp_path / 'x')}:{ssh_env.env['PATH']}"}
    ssh_env.write_config(nodes={"n1": {"python": sys.executable}})
    stderr = ssh_env.run_cli("run", "--nodes=n1", "solve", env=env, expected_exit_code=None).stderr
    assert "not on PATH, which is /usr/bin:/bin." in stderr
    assert "--env PATH" in stderr and "`setup`" in stderr
    result = ssh_env.run_cli("run", "--nodes=n1", "--env", "PATH", "solve", env=env)
    assert result.stdout == "solved\n"


def test_noexec_temporary_disk_is_named_with_a_remedy_that_works(tmp_path):
    require_prerequisite(os.getuid() == 0, "root, to mount a tmpfs")
    script = f'mount -t tmpfs -o noexec tmpfs {tmp_path}/sshd/temp && exec "$@"'
    prefix = ["unshare", "-m", "sh", "-c", script, "sh"]
    with (
        SshServer(tmp_path / "sshd", command_prefix=prefix) as sshd,
        CliEnvironment(tmp_path, sshd) as cli_env,
    ):
        program = cli_env.write_script("job.sh", "echo ran")
        run_arguments = "run", "--nodes=n1", "--send=job.sh", "--", program
        message = cli_env.run_cli(*run_arguments, expected_exit_code=None).stderr
        check_output = cli_env.run_cli("nodes", "check", "n1", expected_exit_code=1).stdout
        for text in message, check_output:
            assert "noexec" in text and "`temp`" in text and "~/gridtui-$id" in text
        cli_env.write_config(defaults={"temp": "~/gridtui-$id"})
        assert cli_env.run_cli(*run_arguments).stdout == "ran\n"
        cli_env.run_cli("nodes", "check", "n1")
