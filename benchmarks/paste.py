"""A paste of 1 MB into each kind of input, and the keys that follow it, in a pseudo-terminal."""

import json
import os
import time

from benchmarks.console import open_console
from benchmarks.editor import BACKSPACE, wait_until_idle
from benchmarks.measurement import open_local_environment, report_p95_under, report_under
from gridtui.console.screens.flow.text_area import MAX_TEXT_LENGTH
from tests.support.cli_environment import GRIDTUI_EXECUTABLE
from tests.support.pseudo_terminal import PseudoTerminal

PASTE_BYTES = 1_000_000
KEY_PRESS_COUNT = 20
_BYTES_PER_ORDER = 42


def build_flow(size_bytes: int) -> str:
    order_ids = [f"order{number}" for number in range(size_bytes // _BYTES_PER_ORDER)]
    orders = ",\n".join(f'{json.dumps(name)}: {{"class": "a.sh"}}' for name in order_ids)
    return f"{'>'.join(order_ids)}\n{{{orders}}}"


def build_placement(size_bytes: int) -> str:
    lines = (
        f"D{number:04},node{number % 100:02};{'x' * 236}\n" for number in range(size_bytes // 250)
    )
    return "FORMATID=0101\n" + "".join(lines)


def time_input(terminal: PseudoTerminal, text: str, idle_seconds: float) -> float:
    """Return the seconds from sending `text` to the last byte of the output that follows it."""
    data = text.encode()
    started_at = time.perf_counter()
    while data:
        data = data[os.write(terminal.master_fd, data[:4096]) :]
    assert terminal.read_output(30), "the console did not respond"
    wait_until_idle(terminal, idle_seconds)
    return terminal.last_read_at - started_at


def measure_paste(terminal: PseudoTerminal, label: str, text: str, expected_text: str) -> None:
    wait_until_idle(terminal, 0.5)
    paste_seconds = time_input(terminal, f"\x1b[200~{text}\x1b[201~", 0.5)
    assert expected_text in terminal.get_screen_text(), terminal.get_screen_text()
    report_under(f"paste: {label}", paste_seconds, 1, "s")
    keys = ["x", BACKSPACE] * (KEY_PRESS_COUNT // 2)
    report_p95_under("  later keys", [time_input(terminal, key, 0.06) for key in keys], 50)


def main() -> None:
    flow = build_flow(PASTE_BYTES)
    with open_local_environment() as cli_env:
        for label, key, title, text, expected_text in [
            ("1 MB on the Flow screen, rejected", "F", "Notation", flow, "Nothing was inserted"),
            ("Flow screen, at its limit", "F", "Notation", build_flow(MAX_TEXT_LENGTH), "order0"),
            ("1 MB in a field, rejected", "n", "Command", flow, "Nothing was inserted"),
        ]:
            with open_console(cli_env, "Help") as terminal:
                terminal.press_and_wait(key, title)
                measure_paste(terminal, label, text, expected_text)
        for name, text, expected_text in [
            ("a.flow", flow, "checked on save"),
            ("a.placement", build_placement(PASTE_BYTES), "4,001/4,096"),
        ]:
            with open_console(cli_env, "template", str(GRIDTUI_EXECUTABLE), name) as terminal:
                measure_paste(terminal, f"1 MB in the editor, {name}", text, expected_text)


if __name__ == "__main__":
    main()
