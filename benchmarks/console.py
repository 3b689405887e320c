"""The console in a pseudo-terminal, connected to a real engine with SSH nodes."""

import os
import select
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.editor import TERMINAL_SIZE, wait_until_idle
from benchmarks.large_job import SUBJOB_COUNT, open_grid_environment, submit_large_job
from benchmarks.measurement import (
    read_memory_megabytes,
    report_p95_under,
    report_row,
    report_under,
)
from gridtui.core.states import SubjobState
from tests.support.cli_environment import GRIDTUI_EXECUTABLE, CliEnvironment
from tests.support.polling import wait_until
from tests.support.process_stats import read_cpu_seconds
from tests.support.pseudo_terminal import PseudoTerminal

START_COUNT = 5
KEY_PRESS_COUNT = 100
OUTPUT_LINE_COUNT = 20
MINIMAL_APP = """
from textual.app import App
from textual.widgets import Static
class MinimalApp(App):
    def compose(self):
        yield Static("ready")
MinimalApp().run()
"""


class TimingTerminal(PseudoTerminal):
    """A pseudo-terminal that records when each chunk of output arrives."""

    def wait_for_arrival(self, text: str) -> float:
        """Return the `perf_counter` time at which the output that displays `text` arrived.

        The emulator is slower than the console, so output is timestamped first and emulated later.
        """
        deadline = time.perf_counter() + 30
        while time.perf_counter() < deadline:
            chunks = []
            read_deadline = time.perf_counter() + 0.25
            while (remaining := read_deadline - time.perf_counter()) > 0:
                if select.select([self.master_fd], [], [], min(remaining, 0.06))[0]:
                    chunks.append((os.read(self.master_fd, 65536), time.perf_counter()))
                elif chunks:
                    break
            arrived_at = None
            for data, read_at in chunks:
                self._stream.feed(data)
                if arrived_at is None and text in self._render_screen():
                    arrived_at = read_at
            if arrived_at is not None:
                return arrived_at
        raise AssertionError(f"timed out waiting for {text!r}:\n{self.get_screen_text()}")

    def _render_screen(self) -> str:
        rows = (self.screen.buffer[y] for y in range(self.screen.lines))
        return "\n".join("".join(row[x].data for x in range(TERMINAL_SIZE[0])) for row in rows)


@contextmanager
def open_console(
    cli_env: CliEnvironment, expected_text: str, *argv: str
) -> Iterator[TimingTerminal]:
    """Start the console, or `argv`, and yield its terminal once it displays `expected_text`."""
    # Cache bytecode, as an installed package does.
    env = cli_env.env | {
        "COLORTERM": "truecolor",
        "LC_ALL": "C.UTF-8",
        "PYTHONPYCACHEPREFIX": str(cli_env.root_directory / "bytecode"),
    }
    with TimingTerminal(
        argv or [GRIDTUI_EXECUTABLE], env, cli_env.work_directory, TERMINAL_SIZE
    ) as terminal:
        terminal.wait_for_text(expected_text, 120)
        yield terminal


def time_keys(terminal: TimingTerminal, keys: str, expected_text: str) -> float:
    """Return the seconds from pressing `keys` to the output that displays `expected_text`."""
    assert expected_text not in terminal.get_screen_text(), (
        f"{expected_text!r} is already displayed:\n{terminal.get_screen_text()}"
    )
    started_at = time.perf_counter()
    terminal.press_keys(keys)
    return terminal.wait_for_arrival(expected_text) - started_at


def read_output_for(terminal: PseudoTerminal, duration_seconds: float) -> None:
    deadline = time.monotonic() + duration_seconds
    while time.monotonic() < deadline:
        terminal.read_output(0.05)


def measure_traffic(terminal: PseudoTerminal, duration_seconds: float) -> float:
    """Return the output rate in bytes per second, after the response to the last key has ended."""
    read_output_for(terminal, 1.5)
    initial_bytes = terminal.received_bytes
    read_output_for(terminal, duration_seconds)
    return (terminal.received_bytes - initial_bytes) / duration_seconds


def measure_first_frame(cli_env: CliEnvironment) -> None:
    def time_startup(expected_text: str, *argv: str) -> float:
        started_at = time.perf_counter()
        with open_console(cli_env, expected_text, *argv) as terminal:
            return terminal.last_read_at - started_at

    runs = [
        (
            time_startup("ready", sys.executable, "-c", MINIMAL_APP),
            time_startup("Jobs"),
            time_startup("succeeded"),
        )
        for _ in range(START_COUNT + 1)
    ]
    minimal_seconds, frame_seconds, jobs_seconds = (
        statistics.median(column) for column in zip(*runs[1:], strict=True)
    )
    report_under(
        "console: first frame, against a minimal app",
        frame_seconds / minimal_seconds,
        1.5,
        "times",
        f"({frame_seconds:.2f} s)",
    )
    report_row(
        "console: first frame that lists jobs",
        f"{jobs_seconds:.2f} s, {jobs_seconds / minimal_seconds:.2f} times",
    )
    with open_console(cli_env, "succeeded") as terminal:
        idle_rate = measure_traffic(terminal, 4)
        report_row(
            "console: traffic with nothing running",
            f"{idle_rate:.0f} bytes/s",
            "none",
            not idle_rate,
        )


def measure_large_output(cli_env: CliEnvironment) -> None:
    # The table shows the last line too, so only the one before it proves that the pane has loaded.
    script = """out=$(readlink /proc/$$/fd/1); truncate -s 1999M "$out"
        { seq 200000; echo near the end; echo end; } >> "$out"; touch written
        while read -r line < lines; do echo "$line" >> "$out"; done"""
    os.mkfifo(cli_env.work_directory / "lines")
    # Keep the FIFO open, so that the script never reads end-of-file.
    fifo = os.open(cli_env.work_directory / "lines", os.O_RDWR)
    job_id = cli_env.submit_detached(
        "run", "--queue", "ssh", "--", cli_env.write_script("large.sh", script)
    )
    wait_until((cli_env.work_directory / "written").exists)
    with open_console(cli_env, "near the end") as terminal:
        durations = []
        for _ in range(5):
            time_keys(terminal, "j", "Subjobs of 1 ")
            wait_until_idle(terminal, 0.2)
            durations.append(time_keys(terminal, "k", "near the end"))
        report_p95_under("console: the end of a 2 GB file on an SSH node", durations, 300)
        time_keys(terminal, "\r\r", "Last output")
        terminal.wait_for_text("near the end")
        initial_megabytes = read_memory_megabytes(terminal.pid, "VmHWM")
        for _ in range(20):
            time_keys(terminal, "g", r"\x00")
            time_keys(terminal, "G", "near the end")
        growth = read_memory_megabytes(terminal.pid, "VmHWM") - initial_megabytes
        report_row(
            "console: memory after 40 jumps to start and end",
            f"{initial_megabytes:.0f} MB, and {growth:.0f} MB more",
        )
        durations = []
        for number in range(OUTPUT_LINE_COUNT):
            time.sleep(0.2 + number * 0.007)
            started_at = time.perf_counter()
            os.write(fifo, b"new line %d.\n" % number)
            durations.append(terminal.wait_for_arrival(f"new line {number}.") - started_at)
        report_p95_under("console: latency of a new output line from a node", durations, 200)
    cli_env.run_cli("cancel", "--now", job_id)
    os.close(fifo)
    flood_job = cli_env.submit_detached(
        "run", "--queue", "ssh", "--", "sh", "-c", "while seq 5000 | shuf; do sleep 0.02; done"
    )
    with open_console(cli_env, "following") as terminal:
        report_under(
            "console: traffic with continuous output",
            measure_traffic(terminal, 4) / 1000,
            20,
            "KB/s",
        )
    cli_env.run_cli("cancel", "--now", flood_job)


def measure_busy_keys(terminal: TimingTerminal, job_id: int) -> None:
    """Time keys that each scroll the table by a row, and show another subjob's output."""
    first_index = TERMINAL_SIZE[1]
    terminal.press_and_wait("g" + "j" * first_index, f"Output of {job_id}.{first_index} ")
    initial_cpu_seconds = read_cpu_seconds(terminal.pid)
    durations = [
        time_keys(terminal, "j", f"Output of {job_id}.{first_index + number} ")
        for number in range(1, KEY_PRESS_COUNT + 1)
    ]
    cpu_seconds = read_cpu_seconds(terminal.pid) - initial_cpu_seconds
    report_p95_under(f"console: key press, with {SUBJOB_COUNT:,} subjobs running", durations, 50)
    report_row("  CPU time per key, with updates", f"{1000 * cpu_seconds / len(durations):.1f} ms")


def measure_busy_filters(terminal: TimingTerminal) -> None:
    durations = []
    for query in ("77", "n3", "state:queued", "!succeeded", "4242") * 3:
        time_keys(terminal, "/", "exit:3")
        # Paste the query, so that the filter changes once.
        durations.append(time_keys(terminal, f"\x1b[200~{query}\x1b[201~", f"/{query}  "))
        time_keys(terminal, "\x1b", "enter Open")
    report_p95_under("console: filter", durations, 200)


def measure_busy_sorts(terminal: TimingTerminal) -> None:
    """Time the sort by each column. The table is left sorted by start time."""
    durations = []
    for title in ("STATE", "SUBJOB", "NODE", "ATTEMPT", "TIME", "EXIT", "STARTED") * 2:
        time_keys(terminal, f"s{title}", "Sort by")
        # Otherwise enter would queue behind the title's characters.
        read_output_for(terminal, 0.5)
        arrow = "↑" if title in ("SUBJOB", "NODE") else "↓"
        durations.append(time_keys(terminal, "\r", title + arrow))
    report_p95_under("console: sort", durations, 200)


def measure_busy_job(cli_env: CliEnvironment) -> None:
    job_id = submit_large_job(cli_env)

    def count_succeeded() -> int:
        return cli_env.client.get_job(str(job_id)).job.state_counts.get(SubjobState.SUCCEEDED, 0)

    with open_console(cli_env, f"Subjobs of {job_id}") as terminal:
        time_keys(terminal, "\r/!nothing\r", f"{SUBJOB_COUNT:,} of {SUBJOB_COUNT:,}")
        terminal.press_keys("\x1b")
        terminal.wait_until(lambda screen: "/!nothing" not in screen)
        started_at = time.monotonic()
        initial_count = count_succeeded()
        measure_busy_keys(terminal, job_id)
        report_under("console: traffic", measure_traffic(terminal, 3) / 1000, 20, "KB/s")
        measure_busy_filters(terminal)
        measure_busy_sorts(terminal)
        kilobytes_per_second = measure_traffic(terminal, 3) / 1000
        report_under("console: traffic, sorted by start time", kilobytes_per_second, 20, "KB/s")
        peak_megabytes = read_memory_megabytes(terminal.pid, "VmHWM")
        report_under("console: peak memory", peak_megabytes, 250, "MB")
        final_count = count_succeeded()
        assert final_count < SUBJOB_COUNT, "the job ended before the measurements did"
        rate = (final_count - initial_count) / (time.monotonic() - started_at)
        report_row("console: subjob rate during the measurements", f"{rate:,.0f} per second")
    cli_env.run_cli("cancel", "--now", job_id)


def main() -> None:
    with open_grid_environment() as cli_env:
        cli_env.run_cli("run", "--", "true")
        for measure in (measure_first_frame, measure_large_output, measure_busy_job):
            measure(cli_env)


if __name__ == "__main__":
    main()
