"""Tests of the escape sequences that the driver sends to a real pseudo-terminal."""

import re

from tests.support.cli_environment import GRIDTUI_EXECUTABLE
from tests.support.pseudo_terminal import PseudoTerminal


def test_frames_are_delimited_and_kitty_keyboard_protocol_is_never_enabled(cli_env, monkeypatch):
    terminal = PseudoTerminal([GRIDTUI_EXECUTABLE], cli_env.env, cli_env.work_directory)
    output = bytearray()
    monkeypatch.setattr(terminal._stream, "feed", output.extend)
    with terminal:
        terminal.wait_until(lambda _: b"yet" in output)
    assert b"\x1b[?2004h" in output
    assert any(b"yet" in frame for frame in re.findall(rb"\x1b\[\?2026h(.*?)\x1b\[\?2026l", output))
    assert not re.search(rb"\x1b\[>[\d;]*u", output)
