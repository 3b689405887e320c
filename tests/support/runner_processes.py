"""Finding and killing the processes of a node's runner."""

import signal

from gridtui.runner.journal import read_journal
from tests.support.cli_environment import is_process_alive
from tests.support.polling import wait_until
from tests.support.process_stats import signal_processes


def list_worker_pids(runner_directory):
    """Return the pids of the live workers that the supervisor's journal lists."""
    pids = read_journal(f"{runner_directory}/journal").worker_pids.values()
    return list(filter(is_process_alive, pids))


def kill_processes(pids):
    """Kill `pids` so that none sees another die, and wait until all have exited."""
    for signal_number in (signal.SIGSTOP, signal.SIGKILL):
        signal_processes(pids, signal_number)
    wait_until(lambda: not any(map(is_process_alive, pids)), "the killed processes to exit")
