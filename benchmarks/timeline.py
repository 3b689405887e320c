"""The Timeline screen and `stats` on a large job, while it runs and after it has ended."""

import os
import select
import statistics
import threading
import time

from benchmarks.console import TimingTerminal, measure_traffic, open_console, time_keys
from benchmarks.editor import wait_until_idle
from benchmarks.large_job import SUBJOB_COUNT, open_grid_environment, submit_large_job
from benchmarks.measurement import (
    report_p95_under,
    report_row,
    report_under,
    time_call,
    time_command,
    wait_for_job,
)
from tests.support.cli_environment import CliEnvironment
from tests.support.process_stats import read_cpu_seconds

OPEN_COUNT = 5
KEY_PAIR_COUNT = 30
ESCAPE = "\x1b"


def measure_cursor_keys(terminal: TimingTerminal, label: str) -> None:
    """Time the moves between the job's row and the row of the first slot."""
    terminal.press_keys("\x1b[5~")
    terminal.wait_for_text("At least one subjob")
    durations: list[float] = []
    for _ in range(KEY_PAIR_COUNT):
        durations += time_keys(terminal, "j", " on n1"), time_keys(terminal, "k", "At least one")
    report_p95_under(f"timeline: cursor key, {label}", durations, 50)


def time_redraw(terminal: TimingTerminal, key: str) -> float:
    """Return the seconds from pressing `key` to the end of the output that follows."""
    started_at = time.perf_counter()
    terminal.press_keys(key)
    data = b""
    ended_at = None
    while select.select([terminal.master_fd], [], [], 0.2 if ended_at else 5)[0]:
        data += os.read(terminal.master_fd, 65536)
        ended_at = time.perf_counter()
    assert ended_at, f"{key!r} changed nothing"
    terminal._stream.feed(data)
    return ended_at - started_at


def measure_running_job(cli_env: CliEnvironment, job_id: int) -> None:
    with open_console(cli_env, f"Subjobs of {job_id}") as terminal:
        time_keys(terminal, "T", "critical path")
        terminal.wait_for_text(" on n")
        report_under(
            "timeline: traffic of a busy job", measure_traffic(terminal, 5) / 1000, 20, "KB/s"
        )
        measure_cursor_keys(terminal, "while the job runs")
    if cli_env.client.get_job(str(job_id)).job.ended_at:
        report_row("timeline: the job ended before these measurements did", "")
    wait_for_job(cli_env, job_id)


def wait_for_analysis(terminal: TimingTerminal) -> None:
    """Wait for the end of the analysis that follows a screen's first frame."""
    previous_seconds = -1.0
    while (cpu_seconds := read_cpu_seconds(terminal.pid)) > previous_seconds + 0.02:
        previous_seconds = cpu_seconds
        wait_until_idle(terminal, 0.3)


def measure_ended_job(cli_env: CliEnvironment, job_id: int) -> None:
    with open_console(cli_env, f"Output of {job_id}") as terminal:
        for key, name, expected_text in (
            ("T", "timeline", " on n"),
            ("i", "stats screen", "WALL TIME"),
        ):
            durations = []
            for _ in range(OPEN_COUNT):
                durations.append(time_keys(terminal, key, expected_text))
                wait_for_analysis(terminal)
                time_keys(terminal, ESCAPE, "Subjobs of")
            report_under(
                f"{name}: open, {SUBJOB_COUNT:,} subjobs", statistics.median(durations), 0.5, "s"
            )
        time_keys(terminal, "T", " on n")
        wait_for_analysis(terminal)
        durations = [time_redraw(terminal, key) for key in "++++<><>----" * 3]
        report_p95_under("timeline: zoom or pan", durations, 50)
        measure_cursor_keys(terminal, "after the job")


def measure_other_client(cli_env: CliEnvironment, job_id: int) -> None:
    """Time another client's requests while a `stats` command reads the job."""
    thread = threading.Thread(target=time_command, args=(cli_env, "stats", job_id))
    thread.start()
    durations = []
    while thread.is_alive():
        durations.append(time_call(cli_env.client.read_engine_time))
        time.sleep(0.005)
    report_under("stats: longest response to another client", 1000 * max(durations), 50, "ms")


def main() -> None:
    with open_grid_environment() as cli_env:
        job_id = submit_large_job(cli_env)
        measure_running_job(cli_env, job_id)
        measure_ended_job(cli_env, job_id)
        # A new engine does not have the job in memory.
        cli_env.client.stop_engine()
        cli_env.run_cli("engine", "start")
        # The job is read and analysed twice, so it costs as much as an earlier run of its size.
        for options, label in ([], "alone"), (["--against", job_id], "against as many"):
            seconds = time_command(cli_env, "stats", job_id, *options)
            report_under(f"stats: {SUBJOB_COUNT:,} subjobs, {label}", seconds, 0.5, "s")
        measure_other_client(cli_env, job_id)


if __name__ == "__main__":
    main()
