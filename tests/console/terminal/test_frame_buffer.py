"""Frame diffing, checked against a terminal emulator."""

import pyte
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.color import ColorSystem
from rich.segment import Segment
from rich.style import Style

from gridtui.console.terminal.frame_buffer import FrameBuffer

WIDTH, HEIGHT = 48, 9
COLOURS = st.sampled_from([None, "red", "#102030", "color(200)"])
STYLES = st.builds(
    Style, color=COLOURS, bgcolor=COLOURS, bold=st.booleans(), reverse=st.sampled_from([None, True])
)
TEXTS = st.text("ab  │売é", min_size=1, max_size=14) | st.just("     ")
ROWS = st.lists(st.builds(Segment, TEXTS, STYLES, st.none()), max_size=6)
CHANGES = st.one_of(
    st.tuples(st.just("write"), st.integers(0, HEIGHT - 1), ROWS),
    st.tuples(st.just("insert"), st.integers(0, HEIGHT - 1), ROWS),
    st.tuples(st.just("remove"), st.integers(0, HEIGHT - 1), ROWS),
)


class EmulatedTerminal:
    """A frame buffer whose output is fed to a terminal emulator."""

    def __init__(self, width=WIDTH, height=HEIGHT):
        self.width = width
        self.frame_buffer = FrameBuffer(ColorSystem.TRUECOLOR)
        self.frame_buffer.resize(width, height)
        self.screen = pyte.Screen(width, height)
        self.stream = pyte.Stream(self.screen)
        self.stream.feed("\x1b[?7l")

    def show_frame(self, rows):
        for y, row in enumerate(rows):
            self.frame_buffer.write_segments(0, y, Segment.adjust_line_length(row, self.width))
        output = self.frame_buffer.flush()
        self.stream.feed(output)
        return output

    def get_visible_cells(self):
        """Return all cells, reducing each plain space to its background colour."""
        cells = (self.screen.buffer[y][x] for y in range(HEIGHT) for x in range(self.width))
        return [cell.bg if cell.data == " " and not cell.reverse else cell for cell in cells]


def render_full_repaint(rows):
    terminal = EmulatedTerminal()
    for y, row in enumerate(rows):
        terminal.stream.feed(f"\x1b[{y + 1}H")
        for text, style, _ in Segment.adjust_line_length(row, WIDTH):
            terminal.stream.feed(style.render(text) if style else text)
    return terminal.get_visible_cells()


def build_numbered_rows(first_number, row_count=30):
    return [
        [Segment(f"{n:>4} {n * 7919**9:<60}", Style(color="red"))]
        for n in range(first_number, first_number + row_count)
    ]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(ROWS, min_size=HEIGHT, max_size=HEIGHT), st.lists(CHANGES, max_size=5))
def test_incremental_updates_match_full_repaint(rows, changes):
    terminal = EmulatedTerminal()
    terminal.show_frame(rows)
    for change_kind, y, row in changes:
        above, below = rows[:y], rows[y + (change_kind != "insert") :]
        rows = [*above, *below, row] if change_kind == "remove" else [*above, row, *below][:HEIGHT]
        terminal.show_frame(rows)
        assert terminal.get_visible_cells() == render_full_repaint(rows)


def test_unchanged_frame_sends_nothing():
    terminal = EmulatedTerminal(80, 30)
    terminal.show_frame(build_numbered_rows(1))
    assert terminal.show_frame(build_numbered_rows(1)) == ""


def test_only_changed_character_is_sent():
    terminal = EmulatedTerminal()
    terminal.show_frame([[Segment("took 41s so far")]])
    assert terminal.show_frame([[Segment("took 42s so far")]]) == "\x1b[1;7H\x1b[0;49;39m2\x1b[m"


def test_moved_rows_are_scrolled_in_both_directions_between_fixed_rows():
    terminal = EmulatedTerminal(80, 32)
    border = [[Segment("=" * 80)]]
    terminal.show_frame(border + build_numbered_rows(10) + border)
    for first_number in (12, 11, 8):
        assert len(terminal.show_frame(border + build_numbered_rows(first_number) + border)) < 350
        expected = [
            row[0].text.ljust(80) for row in border + build_numbered_rows(first_number) + border
        ]
        assert terminal.screen.display == expected


def test_invalidate_repaints_over_external_output():
    terminal = EmulatedTerminal(80, 30)
    terminal.show_frame(build_numbered_rows(1))
    before = terminal.screen.display
    terminal.stream.feed("\r\nBroadcast message\r\n")
    terminal.frame_buffer.invalidate()
    terminal.show_frame([])
    assert terminal.screen.display == before


def test_ambiguous_width_character_does_not_shift_border():
    # pyte measures the family emoji as three wide characters, and the emoji heart as one cell.
    for text in ("👨\u200d👩\u200d👧", "❤\ufe0f"):
        terminal = EmulatedTerminal(20, 1)
        terminal.show_frame([[Segment("x" * 20)]])
        terminal.show_frame([[Segment(f"│ a{text}bcdefgh │")]])
        row = [terminal.screen.buffer[0][x].data for x in range(20)]
        assert "".join(row[5:]) == "bcdefgh │      "
        assert "x" not in row


def test_stray_joiner_keeps_layout_width():
    terminal = EmulatedTerminal(20, 1)
    segment = Segment("\u200dab")
    terminal.show_frame([[segment, Segment("│")]])
    assert terminal.screen.buffer[0][segment.cell_length].data == "│"


def test_control_characters_are_not_sent():
    terminal = EmulatedTerminal(20, 1)
    terminal.show_frame([[Segment("a\x1b]0;forged\a"), Segment("é\x9b2J│")]])
    assert terminal.screen.title == "" and terminal.screen.display == ["a]0;forgedé2J│".ljust(20)]
