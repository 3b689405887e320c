"""A subjob with several process groups, and checks of their state."""

from tests.support.polling import wait_until
from tests.support.process_stats import read_stat_fields

PROCESS_TREE_SCRIPT = """
trap 'echo USR1 >> "$GRIDTUI_ID.signals"' USR1
trap 'trap "" TERM; echo TERM >> "$GRIDTUI_ID.signals"; exit 0' TERM
(trap '' USR1; setsid sh -c 'echo $$ > "$GRIDTUI_ID.orphan"; exec sleep 600' &)
until [ -s "$GRIDTUI_ID.orphan" ]; do sleep 0.02; done
sh -c 'trap "" USR1; echo $PPID $$ $(cat "$GRIDTUI_ID.orphan") > "$GRIDTUI_ID.pids"
    exec sleep 600' &
while :; do wait; done
"""
"""Logs its signals to ID.signals, and writes its own, a child's and an orphan's pid to ID.pids."""


def wait_for_tree_pids(directory, subjob_id):
    """Wait until `PROCESS_TREE_SCRIPT` has started its processes, and return their pids."""
    path = directory / f"{subjob_id}.pids"
    text = wait_until(lambda: path.exists() and path.read_text(), f"the pids of {subjob_id}")
    return [int(word) for word in text.split()]


def list_stopped_flags(pids):
    """Return whether each of `pids` is stopped."""
    return [read_stat_fields(pid)[0] == "T" for pid in pids]


def wait_until_stopped(pids):
    wait_until(lambda: all(list_stopped_flags(pids)), "all processes to stop")


def wait_until_continued(pids):
    wait_until(lambda: not any(list_stopped_flags(pids)), "all processes to continue")
