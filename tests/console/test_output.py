"""Rendering, windowing, following and searching in the output pane."""

import threading
from functools import reduce
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.console.text import formatting
from gridtui.console.widgets.output.file_window import READ_SIZE_BYTES, FileWindow, update_window
from gridtui.console.widgets.output.rendering import (
    RenderOptions,
    ScrollPosition,
    Viewport,
    apply_sgr_code,
    compute_style_at_offset,
    render_output_line,
)
from gridtui.console.widgets.output.search import search_file_blocks
from gridtui.protocol.responses import OutputChunk
from tests.support.console_driver import get_screen_text, run_console, type_keys, wait_for_text


class FakeOutputFile:
    """An in-memory ChunkSource that counts the bytes that are read."""

    def __init__(self, data=b""):
        self.data = data
        self.inode = 1
        self.read_bytes = 0

    def __call__(self, offset, length):
        start = max(0, len(self.data) + offset) if offset < 0 else min(offset, len(self.data))
        data = self.data[start : start + min(length, READ_SIZE_BYTES)]
        self.read_bytes += len(data)
        return OutputChunk(data, start, len(self.data), self.inode, 1, True)


def render_window(window, width=40, height=5, **options):
    viewport = Viewport(window, width, height, RenderOptions(**options))
    return [
        "".join(text for text, _ in line)
        for _, line in viewport.render_rows(viewport.get_bottom_position())
    ]


def render_bytes(data, **options):
    return render_window(update_window(FakeOutputFile(data), FileWindow(), None), **options)


@pytest.mark.parametrize(
    ("data", "lines"),
    [
        (b"one\n 10%\r 55%\r100%", ["one", "100%"]),
        (b"loading....\rdone\n", ["doneing...."]),
        (b"loading....\r\x1b[Kdone\r\n", ["done"]),
        (b"a\n" + b"".join(b"\r%6d" % n for n in range(9000)), ["a", "  8999"]),
        (b"|\b/\b-\n", ["-"]),
        (b"a\tb\n", ["a       b"]),
        (b"caf\xe9\n\x00\x07\n", ["caf\ufffd", r"\x00\x07"]),
        (b"[bold]x[/a/b]\n", ["[bold]x[/a/b]"]),
        (b"\x1b[2J\x1b]0;title\x07\xc2\x9b\n", [r"\x1b[2J\x1b]0;title\x07\x9b"]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_control_sequences_are_interpreted_or_escaped(data, lines):
    assert render_bytes(data) == lines


def test_colour_can_be_disabled():
    ((red, plain),) = render_output_line(b"\x1b[31mno\x1b[0m go\n", 40, RenderOptions())
    assert (red[0], red[1].color.number, plain) == ("no", 1, (" go", ""))
    assert render_output_line(b"\x1b[31mno\x1b[0m go\n", 40, RenderOptions(use_colour=False)) == [
        [("no go", "")]
    ]


def render_row_styles(data, height=5, **options):
    viewport = Viewport(FileWindow(data, 0, len(data)), 40, height, RenderOptions(**options))
    styles = (line[0][1] for _, line in viewport.render_rows(viewport.get_bottom_position()))
    return [str(style) for style in styles]


@pytest.mark.parametrize("reset", [b"\x1b[0m", b"\x1b[m", b"\x1b[00m", b"\x1b(B\x1b[m"])
def test_colour_persists_across_lines_until_reset(reset):
    data = b"a\n\x1b[31mb\nc\nd" + reset + b"\ne\n"
    assert render_row_styles(data) == ["", "color(1)", "color(1)", "color(1)", ""]
    assert render_row_styles(data, use_colour=False) == [""] * 5


def test_colour_carries_from_distant_lines_and_through_progress_bar():
    above = b"\x1b[1m" + b"\x1b[32mline\n" * 50_000
    bar = b"\x1b[34m" + b"\r\x1b[K 50%" * 5000
    assert render_row_styles(above + b"a\n" + bar, 2) == ["bold color(2)", "bold color(4)"]


SGR_PARAMETERS = ["0", "", "1", "22", "31", "39", "44", "0;32", "4;38;5;200", "38;2;1;2;3"]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(SGR_PARAMETERS), st.sampled_from([0, 1, 16_380]))),
    st.integers(16_370, 16_390),
    st.floats(0, 1),
)
def test_carried_style_equals_sequential_application_of_codes(parts, start, fraction):
    data = b"".join(b"\x1b[%sm" % code.encode() + b"." * gap for code, gap in parts)
    window, middle = FileWindow(data, start), start + int(fraction * len(data))
    expected = reduce(apply_sgr_code, (f"\x1b[{code}m" for code, _ in parts), "")
    assert (
        compute_style_at_offset(
            compute_style_at_offset("", window, start, middle), window, middle, window.end_offset
        )
        == expected
    )


def test_wrapping_keeps_wide_characters_whole():
    data = "売上集計です\n".encode("cp932")
    assert render_bytes(data, width=5, wrap_lines=True, encoding="cp932") == [
        "売上",
        "集計",
        "です",
    ]


def test_character_split_across_reads_appears_when_complete():
    file = FakeOutputFile("a売".encode()[:-1])
    window = update_window(file, FileWindow(), None)
    assert render_window(window) == ["a"]
    file.data = "a売".encode()
    assert render_window(update_window(file, window, None)) == ["a売"]


def test_both_ends_of_100_mb_line_need_only_small_reads():
    file = FakeOutputFile(b"begin" + "売".encode() * 33_400_000 + b"end")
    tail = update_window(file, FileWindow(), None)
    assert render_window(tail, wrap_lines=True)[-1].endswith("end")
    assert "\ufffd" not in "".join(render_window(tail))
    head = update_window(file, tail, 0)
    assert (
        Viewport(head, 40, 5, RenderOptions())
        .render_rows(ScrollPosition(0))[0][1][0][0]
        .startswith("begin売")
    )
    assert file.read_bytes < 4 * READ_SIZE_BYTES


def test_window_size_is_bounded_while_following():
    file = FakeOutputFile()
    window = FileWindow()
    for number in range(40):
        file.data += b"x" * 99_990 + b"\nline %d\n" % number
        window = update_window(file, window, None)
        assert render_window(window)[-1] == f"line {number}"
        assert (
            window.data == file.data[window.start_offset :]
            and len(window.data) <= 4 * READ_SIZE_BYTES
        )


@pytest.mark.parametrize(
    ("data", "inode"),
    [(b"new\n", 1), (b"", 1), (b"new and longer\nthan before\n", 1), (b"old\nlines\nmore\n", 2)],
)
def test_truncated_or_replaced_file_is_followed_without_duplicates(data, inode):
    file = FakeOutputFile(b"old\nlines\n")
    before = update_window(file, FileWindow(), None)
    file.data, file.inode = data, inode
    after = update_window(file, before, None)
    assert render_window(after) == data.decode().splitlines()
    assert after.file_identity != before.file_identity


output_bytes = st.lists(
    st.sampled_from([b"\n", b"\r", b"\x1b[", b"31m", b"K", b"38;5;", b"m", b"\xe5", b"x" * 3000])
    | st.binary(max_size=4),
    max_size=20,
).map(b"".join)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(output_bytes, st.integers(0, 5000))
def test_arbitrary_bytes_split_consistently_and_render_safely(data, start):
    window = FileWindow(data, start, start + len(data))
    lines = list(window.iter_lines_from(start))
    assert b"".join(raw_line for _, raw_line in lines) == data
    assert list(window.iter_lines_before(window.end_offset)) == lines[::-1]
    viewport = Viewport(window, 30, 8, RenderOptions(wrap_lines=True))
    for _, line in viewport.render_rows(viewport.get_bottom_position()):
        assert formatting.measure_width(line) <= 30
        assert not any(
            ord(char) < 32 or 127 <= ord(char) < 160 for text, _ in line for char in text
        )


def test_search_spans_blocks_and_wraps_around():
    first_offset = 4 * READ_SIZE_BYTES - 3
    file = FakeOutputFile(b"." * first_offset + b"Needle" + b"." * READ_SIZE_BYTES + b"NEEDLE.")

    def find_first(start, direction):
        results = search_file_blocks(file, b"needle", start, len(file.data), direction)
        return list(islice((offset for offset in results if offset is not None), 1))

    last_offset = first_offset + 6 + READ_SIZE_BYTES
    assert [find_first(0, 1), find_first(first_offset + 1, 1), find_first(last_offset + 1, 1)] == [
        [first_offset],
        [last_offset],
        [first_offset],
    ]
    assert [find_first(last_offset, -1), find_first(first_offset, -1)] == [
        [first_offset],
        [last_offset],
    ]


async def test_pane_follows_pauses_searches_and_jumps(fake_engine):
    fake_engine.output = b"".join(b"line %d\n" % n for n in range(200_000))
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "enter", "/", *"running", "enter", "enter")
        await wait_for_text(pilot, "line 199999", "following")
        fake_engine.output += b"fresh\n"
        await wait_for_text(pilot, "fresh")
        await type_keys(pilot, "f")
        fake_engine.output += b"unseen\n" * 100_000
        await wait_for_text(pilot, "paused", "3.0 MB")
        assert "unseen" not in get_screen_text(pilot.app)
        await type_keys(pilot, "g")
        await wait_for_text(pilot, "line 0 ")
        await type_keys(pilot, "/", *"E 12345", "enter")
        await wait_for_text(pilot, "line 12345 ")
        await type_keys(pilot, "n")
        await wait_for_text(pilot, "line 123450 ")
        await type_keys(pilot, "k")
        await wait_for_text(pilot, "line 123449 ")
        fake_engine.output += b"-" * 500 + b"far right\n"
        await type_keys(pilot, "G")
        await wait_for_text(pilot, "unseen", "following", "-----")
        await type_keys(pilot, "/", *"far", "enter")
        await wait_for_text(pilot, "far right")


async def test_key_chooses_stream(fake_engine):
    fake_engine.output = b"whole file\n"
    fake_engine.outputs_by_stream = {"stdout": b"only results\n", "stderr": b"only errors\n"}
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "enter", "/", *"running", "enter", "enter")
        await wait_for_text(pilot, "whole file")
        for expected in (
            ["standard error", "only errors"],
            ["standard output", "only results"],
            ["whole file"],
        ):
            await type_keys(pilot, "s")
            await wait_for_text(pilot, *expected)


async def test_jump_to_top_before_output_loads_is_applied(fake_engine):
    fake_engine.output = b"".join(b"line %d\n" % n for n in range(200_000))
    inspect_subjobs = fake_engine.inspect_subjobs
    may_respond = threading.Event()

    def inspect_after_key(*args, **kwargs):
        may_respond.wait(30)
        return inspect_subjobs(*args, **kwargs)

    fake_engine.inspect_subjobs = inspect_after_key
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "enter", "/", *"running", "enter", "enter", "g")
        may_respond.set()
        await wait_for_text(pilot, "line 0 ")
