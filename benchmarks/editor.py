"""The editor on a 43 MB placement in a pseudo-terminal, compared with Textual's TextArea."""

import statistics
import sys
import time
from collections.abc import Sequence

from benchmarks.check import build_all_nodes, build_max_size_placement
from benchmarks.measurement import (
    open_local_environment,
    read_memory_megabytes,
    report_p95_under,
    report_row,
    report_speedup,
    report_under,
)
from tests.support.cli_environment import GRIDTUI_EXECUTABLE
from tests.support.pseudo_terminal import PseudoTerminal

TERMINAL_SIZE = (160, 50)
OPEN_COUNT = 3
KEY_PRESS_COUNT = 60

BACKSPACE = "\x7f"
UP = "\x1b[A"
DOWN = "\x1b[B"
RIGHT = "\x1b[C"
PAGE_UP = "\x1b[5~"
PAGE_DOWN = "\x1b[6~"
GO_TO = "\x07"

TEXT_AREA_APP = """
import pathlib, sys
from textual.app import App
from textual.widgets import TextArea
class TextAreaApp(App):
    def compose(self):
        yield TextArea(pathlib.Path(sys.argv[1]).read_text(), soft_wrap=sys.argv[2] == "wrap")
TextAreaApp().run()
"""


def wait_until_idle(terminal: PseudoTerminal, idle_seconds: float) -> None:
    """Read output until none arrives for `idle_seconds`."""
    while terminal.read_output(idle_seconds):
        pass


def time_startup(argv: Sequence[object], env: dict[str, str], *expected_texts: str) -> float:
    """Return the seconds from starting `argv` until all `expected_texts` are on the screen."""
    started_at = time.perf_counter()
    with PseudoTerminal(argv, env, size=TERMINAL_SIZE) as terminal:
        for text in expected_texts:
            terminal.wait_for_text(text, timeout=120)
        return terminal.last_read_at - started_at


def measure_keys(terminal: PseudoTerminal, label: str, cycle: Sequence[tuple[str, str]]) -> None:
    """Repeat `cycle` of (key, expected text), and time each key to its last byte of output."""
    durations = []
    sizes = []
    for number in range(KEY_PRESS_COUNT):
        key, expected_text = cycle[number % len(cycle)]
        initial_bytes = terminal.received_bytes
        started_at = time.perf_counter()
        terminal.press_keys(key)
        terminal.read_output(5)
        wait_until_idle(terminal, 0.06)
        assert expected_text in terminal.get_screen_text(), terminal.get_screen_text()
        durations.append(terminal.last_read_at - started_at)
        sizes.append(terminal.received_bytes - initial_bytes)
    report_p95_under(f"editor: {label}", durations, 16)
    report_under("  maximum output per key", max(sizes) / 1024, 2, "KB")


def measure_editing(argv: Sequence[object], env: dict[str, str]) -> None:
    with PseudoTerminal(argv, env, size=TERMINAL_SIZE) as terminal:
        terminal.wait_for_text("✔ valid")

        def move_cursor(line: int, column: int) -> None:
            terminal.press_keys(f"{GO_TO}{line}\r{RIGHT * (column - 1)}")
            terminal.wait_for_text(f" {line}:{column} ")
            wait_until_idle(terminal, 0.3)

        move_cursor(2000, 9)
        measure_keys(terminal, "moving the cursor", [(DOWN, "2001:9"), (UP, "2000:9")])
        measure_keys(terminal, "typing in a data id", [(BACKSPACE, "✔ valid"), ("8", "✔ valid")])
        measure_keys(
            terminal,
            "creating and fixing a duplicate",
            [(BACKSPACE, "✔ valid"), ("7", "already"), (BACKSPACE, "✔ valid"), ("8", "✔ valid")],
        )
        measure_keys(
            terminal, "splitting and joining a line", [("\r", "2001:1"), (BACKSPACE, "2000:9")]
        )
        terminal.press_keys(UP * 17)
        terminal.wait_for_text(" 1983:9 ")
        wait_until_idle(terminal, 0.3)
        measure_keys(
            terminal,
            "splitting and joining at the top of the screen",
            [("\r", "1984:1"), (BACKSPACE, "1983:9")],
        )
        measure_keys(terminal, "paging", [(PAGE_DOWN, "DATA2040"), (PAGE_UP, "1983:9")])
        move_cursor(4090, 30)
        measure_keys(
            terminal, "typing a 129th node name", [(BACKSPACE, "least used"), ("\x1a", "✔ valid")]
        )
        initial_bytes = terminal.received_bytes
        time.sleep(3)
        idle_bytes = terminal.received_bytes - initial_bytes
        report_row("editor: idle traffic", f"{idle_bytes} bytes", "none", not idle_bytes)
        report_under("editor: peak memory", read_memory_megabytes(terminal.pid, "VmHWM"), 300, "MB")


def main() -> None:
    with open_local_environment() as cli_env:
        path = cli_env.write_file("full.placement", build_max_size_placement(build_all_nodes))
        env = cli_env.env | {"COLORTERM": "truecolor", "LC_ALL": "C.UTF-8"}
        argv = [GRIDTUI_EXECUTABLE, path]
        our_seconds = statistics.median(
            time_startup(argv, env, "DATA0001", "✔ valid") for _ in range(OPEN_COUNT)
        )
        report_under("editor: open 43 MB, including startup", our_seconds, 1, "s")
        for label, wrap in (("Textual's TextArea", "wrap"), ("TextArea without wrapping", "no")):
            text_area_seconds = time_startup(
                [sys.executable, "-c", TEXT_AREA_APP, path, wrap], env, "DATA0000"
            )
            report_speedup(
                f"  against {label}",
                our_seconds,
                text_area_seconds,
                10,
                f"({text_area_seconds:.1f} s)",
            )
        measure_editing(argv, env)


if __name__ == "__main__":
    main()
