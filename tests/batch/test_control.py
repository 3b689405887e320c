"""Signals, suspensions and shells in the batch jobs of real schedulers."""

from tests.support.polling import wait_until
from tests.support.process_control import (
    PROCESS_TREE_SCRIPT,
    wait_for_tree_pids,
    wait_until_continued,
    wait_until_stopped,
)
from tests.support.ssh_server import SshServer


def test_subjob_in_a_batch_job_is_signalled_suspended_and_entered(cluster_env, tmp_path):
    cli_env = cluster_env
    script = cli_env.write_script("tree.sh", PROCESS_TREE_SCRIPT)
    cli_env.submit_detached("array", "--count", 2, script)
    pids = wait_for_tree_pids(cli_env.work_directory, "1.1")
    cli_env.wait_for_state("1.1", "running")

    cli_env.run_cli("signal", "USR1", "1.1")
    wait_until(lambda: cli_env.read_lines("1.1.signals"))
    assert "wall time" in cli_env.run_cli("suspend", "1.1").stderr
    wait_until_stopped(pids)
    command = "sh", "-c", 'echo "$PWD $GRIDTUI_ID"; cat; exit 3'
    result = cli_env.run_cli("shell", "1.1", "--", *command, input="a\nb", expected_exit_code=3)
    assert result.stdout == f"{cli_env.work_directory} 1.1\na\nb"

    cli_env.kill_engine()
    cli_env.run_cli("resume", "1")
    wait_until_continued(pids)
    cli_env.run_cli("cancel", "1")
    cli_env.wait_for_state(1, "cancelled")
    assert cli_env.read_lines("1.1.signals") == ["USR1", "TERM"]

    # The batch job has ended, so its host is reached by SSH.
    with SshServer(tmp_path / "sshd", command_prefix=cli_env.command_prefix) as cli_env.sshd:
        cli_env.configure_queue()
        cli_env.run_cli("engine", "reload")
        result = cli_env.run_cli("shell", "1.1", "--", *command, input="c", expected_exit_code=3)
    assert result.stdout == f"{cli_env.work_directory} 1.1\nc"
