"""Parsing of terminal input into key and paste events."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from textual.events import Key, Paste

from gridtui.console.textual_compat.input_parser import PASTE_TIMEOUT_SECONDS, InputParser
from tests.support.virtual_time import VirtualTimeLoop

PASTE_START, PASTE_END = "\x1b[200~", "\x1b[201~"
FRAGMENTS = [
    "a",
    "y\r",
    "売",
    "\x1b",
    "\x1b[31m",
    "\x1b[A",
    "\x1b[20",
    "\x1b]0;title\a",
    PASTE_START,
]
PASTES = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=12).map("".join)


def make_recording_parser(events):
    def record_event(event):
        if isinstance(event, Paste):
            events.append(("paste", event.text))
        else:
            events.append(event.key if isinstance(event, Key) else event.handler_name)

    return InputParser("utf-8", record_event, lambda _: False)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(PASTES, PASTES, st.integers(1, 40))
def test_paste_is_text_for_any_content_and_chunk_size(first, second, chunk_size):
    data = f"j\x1b{PASTE_START}{first}{PASTE_END}\x1b[B{PASTE_START}{second}{PASTE_END}k".encode()
    events = []

    async def feed_chunks():
        parser = make_recording_parser(events)
        for offset in range(0, len(data), chunk_size):
            parser.feed(data[offset : offset + chunk_size])

    asyncio.run(feed_chunks(), loop_factory=VirtualTimeLoop)
    assert events == ["j", "escape", ("paste", first), "down", ("paste", second), "k"]


def parse_timed_input(*steps):
    """Return the events of `steps`, each of which is text to feed or a delay in seconds."""
    events = []

    async def feed_steps():
        parser = make_recording_parser(events)
        for step in steps:
            if isinstance(step, str):
                parser.feed(step.encode())
            else:
                await asyncio.sleep(step)

    asyncio.run(feed_steps(), loop_factory=VirtualTimeLoop)
    return events


def test_escape_timeout_ends_sequence_but_not_paste():
    assert parse_timed_input("\x1b", 1) == ["escape"]
    events = parse_timed_input(f"{PASTE_START}one\x1b", 1, f"[0m{PASTE_END}")
    assert events == [("paste", "one\x1b[0m")]


def test_paste_without_end_marker_times_out():
    events = parse_timed_input(f"{PASTE_START}one", PASTE_TIMEOUT_SECONDS + 0.1, "q", "\x1b[A")
    assert events == [("paste", "one"), "q", "up"]


def test_mouse_burst_does_not_continue_paste_that_timed_out():
    events = parse_timed_input(PASTE_START, 60, "\x1b[<0;10;10M\x1b[<0;10;10m")
    assert events == ["on_mouse_down", "on_mouse_up"]


def test_typing_does_not_keep_unterminated_paste_open():
    events = parse_timed_input(PASTE_START, *["j", 0.1] * 30)
    assert events[-8:] == ["j"] * 8


def test_paste_over_serial_line_does_not_time_out():
    events = parse_timed_input(PASTE_START, *["x", 0.002] * 3000, PASTE_END)
    assert events == [("paste", "x" * 3000)]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("", ["x\r" * 20, f"y{PASTE_END}"], [("paste", "x\r" * 20 + "y")]),
        ("", [f"x\r{PASTE_END}"], [("paste", "x\r")]),
        (PASTE_END[:3], [PASTE_END[3:]], []),
        ("", [f"{PASTE_START}another paste{PASTE_END}"], [("paste", "another paste")]),
    ],
)
def test_rest_of_stalled_paste_is_never_keys(before, after, expected):
    events = parse_timed_input(f"{PASTE_START}one{before}", 60, *after, "k")
    assert events == [("paste", "one"), *expected, "k"]


@pytest.mark.parametrize(
    ("next_input", "next_key"),
    [(b"d", ("d", True)), (b"\x1bd", ("alt+d", False)), (b"\x1b[C", ("right", False))],
)
async def test_alt_key_is_reported_at_once_and_is_not_text(next_input, next_key):
    keys = []
    InputParser("utf-8", keys.append, lambda _: True).feed(b"\x1bd" + next_input)
    assert [(key.key, key.is_printable) for key in keys] == [("alt+d", False), next_key]
