"""Edit sessions, row layout and search, without a running app."""

from io import BytesIO
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.console.screens.editor.analysis import BufferAnalysis
from gridtui.console.screens.editor.text_row import TextRowSpec
from gridtui.console.text.buffer import TextBuffer, TextPosition
from gridtui.console.text.decoded_line import count_cells, to_display_text
from gridtui.console.text.edit_session import CursorMotion, EditSession
from gridtui.console.text.search import SearchQuery, replace_all_matches, select_next_match
from gridtui.formats.placement import parse_placement
from tests.support.placement_strategies import line_fragments, placement_lines

deterministic = settings(derandomize=True, deadline=None, max_examples=150, database=None)
encodings = st.sampled_from(["utf-8", "cp932", "euc_jp"])
file_contents = st.builds(
    bytes.__add__, st.lists(placement_lines, max_size=6).map(b"".join), line_fragments
)
motions = st.sampled_from(get_args(CursorMotion.__value__))
short_texts = st.text("D1n,;* 表\n", min_size=1, max_size=2)
edit_sequences = st.lists(
    st.one_of(
        st.tuples(st.just(EditSession.move_cursor), motions, st.booleans()),
        st.tuples(st.just(EditSession.move_cursor_by_rows), st.integers(-3, 3), st.booleans()),
        st.tuples(st.just(EditSession.insert_text), short_texts),
        st.tuples(st.just(EditSession.insert_bytes), line_fragments | placement_lines),
        st.tuples(st.just(EditSession.delete_text), motions),
        st.tuples(st.just(replace_all_matches), short_texts, st.text("n2,", max_size=2)),
        st.tuples(
            st.sampled_from([EditSession.undo_edit, EditSession.redo_edit, EditSession.select_line])
        ),
    ),
    min_size=4,
    max_size=25,
)


def create_session(data, encoding="utf-8"):
    return EditSession(TextBuffer(BytesIO(data)), encoding)


def get_contents(session):
    return b"".join(session.buffer.lines)


@deterministic
@given(file_contents, encodings, edit_sequences)
def test_undo_and_redo_restore_exact_bytes(data, encoding, steps):
    session = create_session(data, encoding)
    for operation, *arguments in steps:
        operation(session, *arguments)
    edited = get_contents(session)
    undo_count = 0
    assert session.buffer.size_bytes == len(edited)
    while session.buffer.undo_edit():
        undo_count += 1
    assert (get_contents(session), session.buffer.is_dirty) == (data, False)
    for _ in range(undo_count):
        session.redo_edit()
    assert get_contents(session) == edited


@deterministic
@given(file_contents, encodings, edit_sequences)
def test_incremental_diagnostics_equal_full_parse(data, encoding, steps):
    session = create_session(data, encoding)
    analysis = BufferAnalysis(Path("a.placement"), session.buffer)
    for operation, *arguments in steps:
        operation(session, *arguments)
        analysis.update_diagnostics()
        assert analysis.diagnostics == parse_placement(get_contents(session)).diagnostics


@deterministic
@given(
    st.lists(line_fragments, max_size=4).map(b"".join),
    encodings,
    st.integers(0, 9),
    st.integers(1, 20),
)
def test_scrolled_row_aligns_wide_characters(line, encoding, left, width):
    row = TextRowSpec(
        line, encoding, left, width, None, None, "prioritized", search_query=SearchQuery("n")
    )
    drawn_text = to_display_text("".join(text for text, _ in row.draw_line()))
    full_text = to_display_text(line.decode(encoding, "surrogateescape"))
    columns = {
        count_cells(full_text[:index]): char
        for index, char in enumerate(full_text)
        if count_cells(char)
    }
    for index, char in enumerate(drawn_text):
        if char not in " ›" and count_cells(char):
            assert columns[left + count_cells(drawn_text[:index])] == char
    assert drawn_text.endswith("›") or count_cells(drawn_text.rstrip()) <= width


def test_new_line_uses_adjacent_line_ending():
    session = create_session(b"a\r\nb\nc\x0c\xff")
    session.move_cursor("end")
    session.insert_text("\nx\ry")
    assert get_contents(session) == b"a\r\nx\r\ny\r\nb\nc\x0c\xff"


def test_backspace_deletes_whole_crlf():
    session = create_session(b"a\r\nb")
    session.set_cursor(TextPosition(1, 0))
    session.delete_text("left")
    assert get_contents(session) == b"ab"


def test_edit_preserves_noncanonical_bytes():
    session = create_session(b"\x87\x90\xee\xe0", "cp932")
    session.move_cursor("right")
    session.insert_text("表")
    assert get_contents(session) == b"\x87\x90\x95\\\xee\xe0"


def test_vertical_motion_keeps_screen_column():
    session = create_session("abcd\n表示x\n\nabcde".encode())
    session.move_cursor("end")
    positions = []
    for _ in range(3):
        session.move_cursor_by_rows(1)
        positions.append(session.cursor)
    assert positions == [(1, 6), (2, 0), (3, 4)]


def test_undo_groups_by_word_and_stops_at_save():
    session = create_session(b"")
    for char in "D1,no":
        session.insert_text(char)
    session.buffer.mark_saved()
    session.insert_text("d")
    states = []
    for _ in range(3):
        session.undo_edit()
        states.append((get_contents(session), session.buffer.is_dirty))
    assert states == [(b"D1,no", False), (b"D1,", True), (b"", True)]


def test_search_never_matches_half_of_shift_jis_character():
    session = create_session(b"\x95\\\x87\x90\\", "cp932")
    assert select_next_match(session, SearchQuery("\\"), TextPosition(0, 0))
    assert session.selection == ((0, 4), (0, 5))
    assert replace_all_matches(session, "\\", "/") == 1
    assert get_contents(session) == b"\x95\\\x87\x90/"


@pytest.mark.parametrize(("backward", "expected"), [(False, (0, 0)), (True, (1, 0))])
def test_search_wraps_around(backward, expected):
    session = create_session(b"Ab\nab\nc")
    origin = TextPosition(0, 0) if backward else TextPosition(1, 1)
    assert select_next_match(session, SearchQuery("ab", ignore_case=True), origin, backward)
    assert session.selection[0] == expected
