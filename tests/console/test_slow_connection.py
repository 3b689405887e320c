"""Tests of input that arrives in one burst, and of a terminal that stops accepting output."""

import contextlib
import os
import signal
import termios

import pytest

from tests.support.cli_environment import GRIDTUI_EXECUTABLE, wait_until
from tests.support.pseudo_terminal import PseudoTerminal

ESCAPE = "\x1b"
UP = "\x1b[A"
BACKSPACE = "\x7f"
FOCUS_OUT = "\x1b[O"
WHEEL_DOWN = "\x1b[<65;20;4M"


def encode_paste(text):
    return f"\x1b[200~{text}\x1b[201~"


def encode_clicks(x, y, count):
    return f"\x1b[<0;{x + 1};{y + 1}M\x1b[<0;{x + 1};{y + 1}m" * count


def encode_click_on(terminal, text):
    """Return the escape sequence for a click on the first occurrence of `text`."""
    terminal.wait_for_text(text)
    y, row = next(
        (y, row) for y, row in enumerate(terminal.get_screen_text().split("\n")) if text in row
    )
    return encode_clicks(row.index(text), y, 1)


@pytest.fixture
def terminal(cli_env):
    cli_env.run_cli("run", "--", "false", expected_exit_code=1)
    with PseudoTerminal([GRIDTUI_EXECUTABLE], cli_env.env, cli_env.work_directory) as terminal:
        terminal.wait_for_text("exit status 1")
        yield terminal


@contextlib.contextmanager
def stall_output(terminal):
    terminal_fd = os.open(f"/proc/{terminal.pid}/fd/2", os.O_RDWR | os.O_NOCTTY)
    termios.tcflow(terminal_fd, termios.TCOOFF)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcflow(terminal_fd, termios.TCOON)
        os.close(terminal_fd)


@pytest.mark.parametrize("next_keys", ["\r", "j\r", "f\r"])
def test_escape_cancels_dialog_when_next_key_is_in_same_burst(terminal, cli_env, next_keys):
    terminal.press_and_wait("r", "Rerun job 1?")
    terminal.press_and_wait(f"{ESCAPE}{next_keys}{ESCAPE}3", "slots in use")
    assert "rerun" not in cli_env.run_cli("events").stdout


def test_alt_keys_move_by_word_in_text_inputs(terminal):
    terminal.press_and_wait("n", "A command alone")
    terminal.press_and_wait(f"one two{ESCAPE}bX\x01{ESCAPE}fY", "one YXtwo")
    terminal.press_and_wait(f"{ESCAPE}/", "state:")
    terminal.press_and_wait(f"one two{ESCAPE}bX", "one Xtwo")


def test_burst_fills_each_field_and_stops_at_enter(terminal, cli_env):
    terminal.press_and_wait("r", "Rerun job 1?")
    settings = f"time_limit=100 retry_delay=7x{BACKSPACE}"
    terminal.press_and_wait(f"{UP}{settings}\tnote\r4", "SUBJECT")
    wait_until(lambda: cli_env.client.get_job("1").settings.retry_delay == 7)
    assert "note" in cli_env.run_cli("events").stdout
    assert "note4" not in cli_env.run_cli("events").stdout


def test_file_picker_completes_text_from_same_burst(terminal, cli_env):
    cli_env.write_file("a.placement", "FORMATID=0101\nFIRST,n1\n")
    cli_env.write_file("b.placement", "FORMATID=0101\nSECOND,n1\n")
    terminal.press_and_wait("e", "b.placement")
    terminal.press_and_wait("b\t\r", "SECOND")


def test_multiline_paste_is_joined_after_terminal_loses_focus(terminal, cli_env):
    terminal.press_and_wait("n", "A command alone")
    terminal.press_and_wait(FOCUS_OUT + encode_paste("echo one \\\rtwo\r") + "\r", "succeeded")
    assert cli_env.run_cli("logs", "2").stdout == "one two\n"


def test_pasted_escape_sequences_trigger_no_action(terminal, cli_env):
    terminal.press_and_wait(
        encode_paste("\x1b[31merror\x1b[0m in run 7\r" * 3) + "3", "slots in use"
    )
    assert "rerun" not in cli_env.run_cli("events").stdout


def test_field_escapes_pasted_control_characters_and_submits_them_unchanged(terminal, cli_env):
    terminal.press_and_wait("n", "A command alone")
    terminal.press_and_wait(encode_paste("echo '\x1b]0;forged\a'"), "echo '␛]0;forged␇'")
    terminal.press_and_wait(encode_paste(" #" + "\x1b" * 90) + "END", "␛END")
    terminal.press_and_wait("\r", "succeeded")
    assert (cli_env.work_directory / "gridtui-2/echo.out").read_bytes() == b"\x1b]0;forged\a\n"
    assert terminal.screen.title != "forged"


def test_repeated_click_outside_palette_closes_only_palette(terminal):
    terminal.press_and_wait("\r\r", "─ Timeline")
    terminal.press_and_wait(":", "Find an action")
    terminal.press_keys(encode_clicks(0, 22, 3))
    terminal.wait_until(lambda screen: "Find an action" not in screen)
    terminal.press_and_wait("v", "Pseudo-variables")


def test_palette_closes_reopens_and_runs_command_in_one_burst(terminal):
    terminal.press_and_wait(f":{'x' * 40}{ESCAPE}:forget\r", "Forget job 1?")


def test_keys_after_palette_command_reach_opened_input(terminal, cli_env):
    terminal.press_and_wait(":filter\rr86\r", "r86")
    terminal.press_and_wait(":new job\recho hi", "Command   echo hi")
    assert "rerun" not in cli_env.run_cli("events").stdout


def test_operation_key_after_click_targets_clicked_row(terminal, cli_env):
    cli_env.run_cli("run", "--name=second", "--", "false", expected_exit_code=1)
    terminal.wait_for_text("0 active · 2 ended")
    for name, job_id in [("second", 2), ("false", 1), ("second", 2)]:
        terminal.press_and_wait(encode_click_on(terminal, name) + "r", f"Rerun job {job_id}?")
        terminal.press_keys(ESCAPE)
        terminal.wait_until(lambda screen: "Rerun job" not in screen)


def test_keys_after_click_reach_opened_or_focused_widget(terminal):
    terminal.press_and_wait(encode_click_on(terminal, "Filter") + "r86", "r86")
    terminal.press_and_wait(f"{ESCAPE}n", "A command alone")
    terminal.press_and_wait(
        encode_click_on(terminal, "Directory") + "\x15/there", "Directory /there"
    )
    terminal.press_and_wait(f"{ESCAPE}r", "Rerun job 1?")
    terminal.press_and_wait(encode_click_on(terminal, "esc No") + "3", "slots in use")


def test_editor_keeps_order_of_keys_and_clicks(cli_env):
    path = cli_env.write_file("a.placement", "FORMATID=0101\nONE,n1\nTWO,n1\n")
    with PseudoTerminal(
        [GRIDTUI_EXECUTABLE, path], cli_env.env, cli_env.work_directory
    ) as terminal:
        first_click = encode_click_on(terminal, "ONE")
        second_click = encode_click_on(terminal, "TWO")
        terminal.press_keys(f"{first_click}{'a' * 25}{second_click}b\x13\x11")
        assert terminal.wait_for_exit() == 0
    assert path.read_text() == f"FORMATID=0101\n{'a' * 25}ONE,n1\nbTWO,n1\n"


@pytest.mark.parametrize(
    ("keys", "expected_title"),
    [
        ("j\rr", "Rerun subjob 2.0?"),
        ("jfr", "Rerun subjob 2.1?"),
        ("j\tr", "Rerun subjob 2.1?"),
        ("j\t\tr", "Rerun subjob 2.0?"),
        (f"{WHEEL_DOWN}r", "Rerun job 1?"),
    ],
)
def test_operation_key_after_cursor_move_targets_new_job(cli_env, keys, expected_title):
    for _ in range(3):
        cli_env.run_cli(
            "array", "--count=3", "sh", "-c", "[ $GRIDTUI_INDEX != 1 ]", expected_exit_code=1
        )
    with PseudoTerminal([GRIDTUI_EXECUTABLE], cli_env.env, cli_env.work_directory) as terminal:
        terminal.wait_for_text("─ Failures")
        terminal.press_and_wait(keys, expected_title)


def test_keys_after_click_on_key_hint_reach_opened_input(terminal):
    terminal.press_and_wait(":filter", "Show only the rows")
    terminal.press_and_wait(encode_click_on(terminal, "enter Run") + "alpha", "/ alpha")


def test_second_click_is_ignored_after_screen_change(terminal):
    terminal.press_and_wait("5", "queue = local")
    terminal.press_and_wait(encode_click_on(terminal, "Back") * 2 + "3", "slots in use")


def test_editor_receives_only_keys_typed_before_screen_change(cli_env):
    path = cli_env.write_file("a.placement", "FORMATID=0101\nA,n1\n")
    with PseudoTerminal(
        [GRIDTUI_EXECUTABLE, path], cli_env.env, cli_env.work_directory
    ) as terminal:
        terminal.wait_for_text("valid")
        terminal.press_and_wait("\x1b[Babc\x10", "Find an action")
        terminal.press_and_wait(f"{ESCAPE}\x12echo hi", "Command   echo hi")
    assert path.read_text() == "FORMATID=0101\nabcA,n1\n"


def test_save_and_quit_in_one_burst_writes_file(cli_env):
    path = cli_env.write_file("a.placement", "# last\n")
    text = "".join(f"D{n},n1\n" for n in range(20))
    with PseudoTerminal(
        [GRIDTUI_EXECUTABLE, path], cli_env.env, cli_env.work_directory
    ) as terminal:
        terminal.wait_for_text("Problems")
        terminal.press_keys(text.replace("\n", "\r") + "\x13\x11")
        assert terminal.wait_for_exit() == 0
    assert path.read_text() == text + "# last\n"


def test_stalled_terminal_does_not_block_input_and_skips_stale_frames(terminal, cli_env):
    initial_bytes = terminal.received_bytes
    with stall_output(terminal):
        terminal.press_keys("35" * 10 + "1rstalled\r")
        wait_until(lambda: "stalled" in cli_env.run_cli("events").stdout)
        terminal.press_keys("4")
    terminal.wait_for_text("SUBJECT")
    terminal.wait_for_text("stalled")
    assert terminal.received_bytes - initial_bytes < 25_000


def test_sigterm_exits_while_terminal_is_stalled(terminal, cli_env):
    with stall_output(terminal):
        terminal.press_keys("rstalled\r")
        wait_until(lambda: "stalled" in cli_env.run_cli("events").stdout)
        terminal.process.terminate()
        assert terminal.process.wait(30) == 0


def test_terminal_attributes_are_restored_after_sigstop_and_quit(terminal):
    terminal.stop_and_continue(signal.SIGSTOP)
    terminal.wait_for_text("exit status 1")
    terminal.press_keys("q")
    assert terminal.wait_for_exit() == 0
    assert termios.tcgetattr(terminal.master_fd)[3] & termios.ECHO
