"""The flow screen end to end, in a pseudo-terminal with a real engine."""

import pytest

from tests.support.cli_environment import GRIDTUI_EXECUTABLE, CliEnvironment
from tests.support.pseudo_terminal import PseudoTerminal

ORDERS = '{"give": {"class": "give.sh"}, "take": {"class": "take.sh"}}'


def test_flow_is_typed_submitted_watched_and_opened(tmp_path):
    with CliEnvironment(tmp_path) as cli_env:
        cli_env.write_script("give.sh", "until [ -e open ]; do sleep 0.02; done; echo 1207")
        cli_env.write_script("take.sh", 'echo "received $2 rows"')
        with PseudoTerminal(
            [GRIDTUI_EXECUTABLE], env=cli_env.env, cwd=cli_env.work_directory
        ) as terminal:
            for keys, expected in [
                ("", "Write a flow"),
                ("F", "side by side"),
                ("give>take(give:_result:rows)", "rows ← give:_result"),
                (f"\x1b[200~{ORDERS}\x1b[201~", '"take.sh"}}'),
                ("\x12", "1 ─ give  ● running"),
                ("j", "waiting"),
            ]:
                terminal.press_keys(keys)
                terminal.wait_for_text(expected)
            cli_env.write_file("open", "")
            terminal.wait_for_text("rows = 1207")
            terminal.press_keys("\r")
            terminal.wait_for_text("received 1207 rows")


@pytest.mark.parametrize("exit_method", ["quit", "hang up"])
def test_draft_is_restored_by_next_console_in_any_directory(cli_env, exit_method):
    with PseudoTerminal([GRIDTUI_EXECUTABLE], cli_env.env, cli_env.work_directory) as terminal:
        terminal.wait_for_text("Write a flow")
        terminal.press_keys("F売上>x\x7ftotal")
        terminal.wait_for_text("2 ─ total")
        if exit_method == "quit":
            terminal.press_keys("\tq")
        else:
            terminal.hang_up()
        assert terminal.process.wait(30) == 0
    with PseudoTerminal([GRIDTUI_EXECUTABLE], cli_env.env, cli_env.root_directory) as terminal:
        terminal.wait_for_text("Write a flow")
        terminal.press_keys("F")
        terminal.wait_for_text("売上>total")
