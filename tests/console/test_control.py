"""The console's keys for signal, suspend, resume and shell, in a real terminal and over SSH."""

from tests.console.test_end_to_end import ENTER, start_console
from tests.support.polling import wait_until
from tests.support.process_control import (
    PROCESS_TREE_SCRIPT,
    wait_for_tree_pids,
    wait_until_continued,
    wait_until_stopped,
)


def test_keys_reach_a_running_subjob(ssh_env):
    script = ssh_env.write_script("tree.sh", PROCESS_TREE_SCRIPT)
    options = "--nodes", "n1", "--env", "SHELL=/bin/sh"
    ssh_env.submit_detached("run", *options, "--", script)
    pids = wait_for_tree_pids(ssh_env.work_directory, "1")
    ssh_env.wait_for_state(1, "running")
    with start_console(ssh_env, size=(120, 40)) as terminal:
        terminal.wait_for_text("Subjobs of 1")
        terminal.press_and_wait("K", "Signal job 1?")
        terminal.press_and_wait(f"usr3{ENTER}", "is not a signal")
        terminal.press_and_wait(f"\x7f1{ENTER}", "sent SIGUSR1")
        wait_until(lambda: ssh_env.read_lines("1.signals"))

        terminal.press_and_wait("Z", "Suspend job 1?")
        terminal.press_keys(ENTER)
        terminal.wait_until(lambda screen: screen.count("◆ suspended") == 2)
        wait_until_stopped(pids)

        terminal.press_and_wait("!", "Shell beside subjob 1.")
        terminal.press_and_wait(f'echo "id=$GRIDTUI_ID on $GRIDTUI_NODE"{ENTER}', "id=1 on n1")
        terminal.press_keys(f"exit 3{ENTER}")
        terminal.wait_until(lambda screen: "id=1" not in screen and "Subjobs of 1" in screen)

        terminal.press_and_wait("C", "Resume job 1?")
        terminal.press_keys(ENTER)
        terminal.wait_until(lambda screen: screen.count("● running") == 2)
        wait_until_continued(pids)

        ssh_env.submit_detached("run", "--hold", "--", "true")
        terminal.wait_for_text("‖ held")
        terminal.press_and_wait("/held\r", "Subjobs of 2")
        terminal.press_and_wait("!", "Subjobs of 2", "has not started")
        terminal.press_keys("q")
        assert terminal.wait_for_exit() == 0
