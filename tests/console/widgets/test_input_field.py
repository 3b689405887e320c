"""Tests of the single-line input's editing keys and rendering."""

import pytest
from textual import events

from gridtui.console.text.formatting import measure_width, wrap_text
from gridtui.console.text.line_editor import LineEditor
from tests.support.console_driver import run_console, type_keys, wait_for_text


def press_keys(editor, keys):
    for key in keys.split():
        editor.handle_input(events.Key(key, key if len(key) == 1 else None))


def draw_text(editor, left_column=0, width=12):
    line = editor.draw_line(left_column, width, has_focus=True)
    assert measure_width(line) == width
    return "".join(text for text, _ in line).rstrip()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("ctrl+w", "one "),
        ("left ctrl+u", "o"),
        ("ctrl+a right ctrl+k", "o"),
        ("home ctrl+d delete", "e two"),
        ("home ctrl+right X", "one Xtwo"),
        ("ctrl+shift+left X", "one X"),
        ("shift+home backspace", ""),
        ("ctrl+shift+a X", "X"),
    ],
)
def test_editing_keys(keys, expected):
    editor = LineEditor("one two")
    press_keys(editor, keys)
    assert editor.value == expected


def test_alt_d_deletes_next_word_and_inserts_nothing():
    editor = LineEditor("one two")
    press_keys(editor, "home")
    editor.handle_input(events.Key("alt+d", "d"))
    assert editor.value == " two"


def test_right_arrow_accepts_suggestion_only_at_end():
    editor = LineEditor("re", lambda _: ["queue=", "retries="])
    assert draw_text(editor) == "retries="
    press_keys(editor, "left right")
    assert editor.value == "re"
    press_keys(editor, "right")
    assert editor.value == "retries="


def test_placeholder_is_shown_only_while_empty():
    editor = LineEditor(placeholder="optional")
    assert draw_text(editor) == "optional"
    press_keys(editor, "a")
    assert draw_text(editor) == "a"


def test_secret_is_masked():
    editor = LineEditor("pa売", is_secret=True)
    assert draw_text(editor) == "•••"


def test_wide_characters_scroll_by_cells():
    assert draw_text(LineEditor("売上売上ab"), left_column=4) == "売上ab"


@pytest.mark.parametrize("key", "/ne")
async def test_oversized_paste_leaves_field_unchanged(fake_engine, key):
    async with run_console(fake_engine, size=(160, 50)) as pilot:
        await type_keys(pilot, key, *"qz")
        pilot.app.post_message(events.Paste("x" * 2**20))
        await type_keys(pilot, "j")
        await wait_for_text(pilot, "qzj ", "a field holds up to 16 KB")


def test_wide_characters_are_wrapped_by_cells():
    lines = wrap_text("node 東京支店東京支店 is down", 10)
    assert lines == [
        "node",
        "東京支店東",
        "京支店 is",
        "down",
    ]
