"""Tests of mouse input and PuTTY's key sequences, sent as raw bytes to a pseudo-terminal."""

import pytest

from tests.support.cli_environment import GRIDTUI_EXECUTABLE, wait_until
from tests.support.pseudo_terminal import PseudoTerminal

LEFT_BUTTON = 0
WHEEL_UP = 64
WHEEL_DOWN = 65
HOME = "\x1b[1~"
END = "\x1b[4~"
F1, F2, F4, F5, F8 = (f"\x1b[{number}~" for number in (11, 12, 14, 15, 19))


class MouseTerminal(PseudoTerminal):
    """A pseudo-terminal that sends mouse events to the position of a text on the screen."""

    def send_mouse_event(self, text, button, count=1):
        """Press `button` on the lowest occurrence of `text`, and return its row and column."""
        self.wait_for_text(text)
        rows = self.get_screen_text().split("\n")
        y = max(y for y, row in enumerate(rows) if text in row)
        x = rows[y].index(text)
        report = f"\x1b[<{button};{x + 1};{y + 1}"
        self.press_keys((f"{report}M{report}m" if button == LEFT_BUTTON else f"{report}M") * count)
        return y, x

    def click_text(self, text, expected_text="", count=1):
        self.send_mouse_event(text, LEFT_BUTTON, count)
        self.wait_for_text(expected_text)

    def click_label(self, label):
        """Click `label`, and wait until it turns bold, which shows that its field has the focus."""
        y, x = self.send_mouse_event(label, LEFT_BUTTON)
        self.wait_until(lambda _: self.screen.buffer[y][x].bold)

    def click_to_close(self, text, closed_text):
        self.send_mouse_event(text, LEFT_BUTTON)
        self.wait_until(lambda screen: closed_text not in screen)


@pytest.fixture
def terminal(cli_env):
    script = cli_env.write_script("count.sh", "seq -f 'line %g.' 500; exit 3")
    cli_env.run_cli("run", "--", script, expected_exit_code=3)
    with MouseTerminal([GRIDTUI_EXECUTABLE], cli_env.env, cli_env.work_directory) as terminal:
        # The last line is also shown outside the output pane, and may be there first.
        terminal.wait_for_text("line 499.")
        yield terminal


def test_mouse_in_output_panes_and_operation_dialog(terminal, cli_env):
    terminal.press_and_wait("\rp\r", "─ Timeline")
    terminal.send_mouse_event("line 499.", WHEEL_UP, 10)
    terminal.wait_for_text("line 465.")
    terminal.send_mouse_event("State: ", WHEEL_DOWN, 4)
    terminal.wait_for_text("Attempt: 1")
    terminal.click_text("Variables", "Pseudo-variables")
    terminal.click_text("Rerun", "Rerun subjob")
    terminal.click_label("Settings ")
    terminal.press_and_wait("retries=3", "Settings  retries=3")
    terminal.click_text("Yes, rerun")
    wait_until(lambda: cli_env.client.get_job("1").settings.retries == 3)
    terminal.click_text("Panes", "Next panel")
    terminal.send_mouse_event("line 490.", WHEEL_UP, 20)
    terminal.wait_for_text("line 430.")


def test_mouse_on_nodes_events_and_settings_pages(terminal):
    terminal.click_text("Nodes", "SLOTS")
    terminal.click_text("Drain", "Drain node local?")
    terminal.click_to_close("esc No", "Drain node")
    terminal.click_text("Settings", "queue = local")
    terminal.send_mouse_event("priority", WHEEL_DOWN, 2)
    terminal.wait_for_text("temp = none")
    terminal.click_text("Filter", "!default")
    terminal.press_and_wait("retr", "3 of")
    terminal.click_text("SETTING", "Next queue")
    terminal.click_text("retry_delay", "retry_delay = 5")
    terminal.click_text("Events", "SUBJECT")
    terminal.click_text("submit ", "Subjobs of 1", count=2)


def test_mouse_in_submit_form_file_picker_and_choice_dialog(terminal, cli_env):
    job_path = cli_env.write_file("job.toml", "")
    terminal.press_and_wait("n", "New job")
    terminal.click_label("Directory")
    terminal.click_text("./total.sh")
    terminal.press_and_wait("true", "Command   true")
    terminal.click_text("Save", "Save as")
    terminal.press_and_wait("\r", "job.toml exists")
    terminal.click_text("y Replace", "Saved as job.toml")
    assert '"true"' in job_path.read_text()
    terminal.click_text("Back", "Subjobs of 1")
    terminal.press_and_wait("e", "Edit a file")
    terminal.click_text("job.toml", 'kind = "task"')


def test_mouse_on_flow_screen(terminal):
    terminal.press_and_wait("Ffirst>second,third", "3 orders")
    terminal.click_text("┬ second", "─ second ─")
    terminal.click_text("second,third")
    terminal.press_and_wait("my_", "┬ my_second")
    terminal.click_text("Clear", "side by side")
    terminal.press_and_wait('x{"x": {"class": "seq", "exec": "7"}}', "seq 7")
    terminal.click_text("Run", "─ x  ✔ succeeded")
    terminal.click_text("─ x  ✔", "─ Timeline", count=2)


def test_putty_keys_in_fields_panes_and_flow_screen(terminal):
    terminal.press_and_wait(f"\r\r{HOME}", "line 1.")
    terminal.press_and_wait(END, "line 499.")
    terminal.press_and_wait(f"rotx\x08y\x7fe{HOME}n{END}d", "Note      noted")
    terminal.click_text("esc No")
    terminal.wait_until(lambda screen: "Rerun subjob" not in screen)
    terminal.press_and_wait(f"F>>bx\x08y\x7f{HOME}a{END}c", "a>>bc")
    terminal.press_and_wait(f"{F8}\x1b[3~", "2 ─ bc")
    terminal.press_and_wait(F5, "needs a class")
    terminal.press_and_wait(F4, "side by side")
    terminal.press_and_wait(F2, "Save as")
    terminal.click_text("▦", "Clear")
    terminal.press_and_wait(F1, "Save the text as a flow file")
