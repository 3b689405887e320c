"""The command `shell`, with pipes and in a terminal."""

import os
import subprocess
from pathlib import Path

from tests.support.cli_environment import GRIDTUI_EXECUTABLE, is_process_alive
from tests.support.polling import wait_until
from tests.support.pseudo_terminal import PseudoTerminal

PRINT_CONTEXT = (
    'echo "$PWD $GRIDTUI_ID $SECRET $FROM_SETUP $CUDA_VISIBLE_DEVICES [$GRIDTUI_TOKEN]"; ulimit -n'
)


def submit_gpu_task(env, *command):
    queue = {"nodes": ["n1"], "setup": ["export FROM_SETUP=loaded", "ulimit -S -n 321"]}
    env.write_config(nodes={"n1": {"gpus": ["3"]}}, queues={"gpu": queue})
    options = "--queue", "gpu", "--gpus", "1", "--env", "SECRET=shell-test-secret"
    options += "--env", "SHELL=/bin/sh", "--env", "PS1=prompt>"
    env.submit_detached("run", *options, "--", *command)


def list_command_lines(env):
    lines = []
    for pid in env.list_process_ids():
        try:
            lines.append(Path(f"/proc/{pid}/cmdline").read_bytes())
        except OSError:
            continue
    return lines


def test_command_has_the_context_of_a_running_and_of_an_ended_subjob(ssh_env):
    submit_gpu_task(ssh_env, "sleep", "600")
    ssh_env.wait_for_state(1, "running")
    expected = f"{ssh_env.work_directory} 1 shell-test-secret loaded 3 []\n321\n"
    script = f'{PRINT_CONTEXT}; test -d "$TEMP_DIR" && echo "slot $GRIDTUI_SLOT" >&2; exit 7'
    result = ssh_env.run_cli("shell", "1", "--", "sh", "-c", script, expected_exit_code=7)
    assert (result.stdout, result.stderr) == (expected, "slot 0\n")

    ssh_env.run_cli("cancel", "1")
    ssh_env.wait_for_state(1, "cancelled")
    data = "line\0\n" * 500_000
    script = f"{PRINT_CONTEXT}; cat"
    result = ssh_env.run_cli("shell", "1", "--", "sh", "-c", script, input=data)
    assert result.stdout == expected + data
    kinds = [event["kind"] for event in ssh_env.run_cli_json("events", "1")]
    assert kinds.count("shell") == 2

    ssh_env.sshd.stop()
    assert "n1 is unreachable" in ssh_env.run_cli("shell", "1", expected_exit_code=1).stderr


def test_command_has_the_limits_of_an_ended_local_subjob(cli_env):
    cli_env.run_cli("engine", "start")
    script = 'ulimit -S -n 321; ulimit -S -t 4321; exec nice -n 3 "$0" run -- sh -c "$1"'
    print_limits = "ulimit -n; ulimit -t; nice"
    argv = "sh", "-c", script, GRIDTUI_EXECUTABLE, print_limits
    expected = subprocess.check_output(
        argv, env=cli_env.env, cwd=cli_env.work_directory, stdin=subprocess.DEVNULL, text=True
    )
    assert expected.startswith("321\n4321\n")
    assert cli_env.run_cli("shell", "1", "--", "sh", "-c", print_limits).stdout == expected


def test_interactive_shell_has_a_terminal(ssh_env):
    submit_gpu_task(ssh_env, "sleep", "600")
    ssh_env.wait_for_state(1, "running")
    argv = [GRIDTUI_EXECUTABLE, "shell", "1"]
    with PseudoTerminal(argv, env=ssh_env.env, size=(90, 30)) as terminal:
        terminal.wait_for_text("prompt>")
        terminal.press_and_wait("stty size\r", "30 90")
        assert not any(b"shell-test-secret" in line for line in list_command_lines(ssh_env))
        terminal.resize(100, 40)
        terminal.press_and_wait("until stty size | grep ^40; do sleep 0.05; done\r", "40 100")
        terminal.press_and_wait("sh -c 'echo sleep$((1+1)); exec sleep 600'\r", "sleep2")
        terminal.press_keys("\x03")
        terminal.wait_until(lambda screen: "prompt>" in screen.partition("^C")[2])
        terminal.press_and_wait("echo status=$?\r", "status=130")
        terminal.press_keys("exit 5\r")
        assert terminal.wait_for_exit() == 5
    assert ssh_env.get_subjob_states(1).popitem()[1] == "running"


def test_local_command_reports_errors_and_ends_with_its_client(cli_env):
    cli_env.change_work_directory(cli_env.root_directory / "deleted")
    cli_env.run_cli("run", "--out", "none", "--rep", "none", "--", "true")
    cli_env.submit_detached("run", "--hold", "--out", "none", "--", "true")
    assert "has not started" in cli_env.run_cli("shell", "2", expected_exit_code=2).stderr
    error = cli_env.run_cli("shell", "1", "--", "no-such-program", expected_exit_code=127).stderr
    assert "no-such-program cannot be run" in error

    client = cli_env.start_cli("shell", "1", "--", "sh", "-c", "echo $$; exec sleep 600")
    pid = int(client.stdout.readline())
    client.kill()
    wait_until(lambda: not is_process_alive(pid), "the command to exit")

    os.rmdir(cli_env.work_directory)
    cli_env.change_work_directory(cli_env.root_directory / "other")
    result = cli_env.run_cli("shell", "1", "--", "pwd", expected_exit_code=126)
    assert result.stdout == ""
    assert "deleted is unusable on local" in result.stderr
