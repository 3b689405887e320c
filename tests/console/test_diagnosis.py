"""An operator diagnoses a job by keyboard alone, in a real terminal of 80x24 and over SSH."""

import re
import sys

from tests.console.test_end_to_end import ENTER, ESCAPE, start_console
from tests.support.process_control import wait_until_continued, wait_until_stopped

WORK_SCRIPT = f"""
case $UGPSM_DATAID-$GRIDTUI_NODE in
    SHORT*-n2) exec sleep 3 ;;
    SHORT*) exit ;;
    LEDGER-*) echo "ERROR: the ledger is locked" ;;
esac
echo $$ > $UGPSM_DATAID.pid
echo working
[ $UGPSM_DATAID = SALES ] || exec sleep 600
exec {sys.executable} -c 'import time; data = b"x" * 150 * 2**20; time.sleep(600)'
"""


def list_rows(screen):
    """Return the names of the running or suspended subjobs on `screen`, in their order."""
    return re.findall(r"^│ +([A-Z]+) +\S (?:running|suspended)", screen, re.MULTILINE)


def test_slow_node_largest_subjob_and_error_are_found_and_reached(ssh_env):
    ssh_env.write_config(nodes={"n[1-3]": {"slots": 7}})
    short_lines = [f"SHORT{index},n{index % 3 + 1}" for index in range(15)]
    placement = ssh_env.write_placement(*short_lines, "COSTS,n1", "SALES,n2", "LEDGER,n3")
    script = ssh_env.write_script("work.sh", WORK_SCRIPT)
    ssh_env.submit_detached("grid", "--env", "SHELL=/bin/sh", placement, "--", script)
    with start_console(ssh_env) as terminal:
        terminal.wait_for_text("● 3  ✔ 15", 60)
        terminal.press_and_wait("i", "n2 is", "slower than the others")
        terminal.press_and_wait(ESCAPE, "Subjobs of 1")

        terminal.press_and_wait(f"{ENTER}/!state:succeeded{ENTER}", "3 of 18", "MEM")
        terminal.press_and_wait(f"smem{ENTER}", "MEM↓")
        terminal.wait_until(
            lambda screen: list_rows(screen)[:1] == ["SALES"] and re.search(r"1[56]\dM", screen)
        )

        terminal.press_keys(f"/ output:ERROR{ENTER}")
        terminal.wait_until(lambda screen: list_rows(screen) == ["LEDGER"])
        pids = [int(ssh_env.read_lines("LEDGER.pid")[0])]

        terminal.press_and_wait("Z", "Suspend subjob 1.LEDGER?")
        terminal.press_and_wait(ENTER, "◆ suspended")
        wait_until_stopped(pids)
        terminal.press_and_wait("C", "Resume subjob 1.LEDGER?")
        terminal.press_keys(ENTER)
        wait_until_continued(pids)
        terminal.wait_until(lambda screen: "◆ suspended" not in screen and list_rows(screen))

        terminal.press_and_wait("!", "Shell beside subjob 1.LEDGER")
        terminal.press_and_wait(f'echo "$UGPSM_DATAID on $GRIDTUI_NODE"{ENTER}', "LEDGER on n3")
        terminal.press_and_wait(f"exit{ENTER}", "Subjobs of 1")
