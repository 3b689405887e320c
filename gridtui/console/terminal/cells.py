"""Conversion of styled text to terminal cells, and of style changes to SGR escape sequences."""

import re
from functools import lru_cache
from itertools import repeat
from operator import itemgetter
from typing import NamedTuple

from rich.cells import cell_len, split_graphemes
from rich.color import ColorSystem
from rich.style import Style
from textual.strip import Strip

_KNOWN_WIDTH_RANGES = (
    " -~\xa0-\xac\xae-\u02ff\u0391-\u03c9\u0400-\u045f\u2010-\u2027\u2030-\u205e\u2190-\u22ff"
    "\u2400-\u2426\u2500-\u25fc✔✘\ufffd\u3000-\u3029\u3041-\u3096\u30a0-\u30ff\u4e00-\u9fa5"
    "\uac00-\ud7a3\uff01-\uff9d"
)
AMBIGUOUS_WIDTH_PATTERN = re.compile(f"[^{_KNOWN_WIDTH_RANGES}]")
"""Characters whose width varies by terminal: emoji, combining marks and recent additions."""
_CONTROL_CHARACTER_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f]")


class CellStyle(NamedTuple):
    """The SGR parameters of a terminal cell. The style of a blank cell has only `background`."""

    effects: str
    background: str
    foreground: str
    has_visible_blanks: bool = False
    """Whether a space shows more than the background, as in reverse video or underlined text."""


type Cell = tuple[str, CellStyle]
"""A grapheme and its style. The text is empty in the right half of a wide character."""
type CellRow = list[Cell]

UNKNOWN_STYLE = CellStyle("", "", "")
UNKNOWN_CELL: Cell = ("?", UNKNOWN_STYLE)
"""A cell whose content is unknown. It differs from every cell that can be drawn."""


@lru_cache(4096)
def split_into_cells(text: str, style: Style | None, color_system: ColorSystem) -> CellRow:
    """Return a cell for each terminal column of `text`. The list is cached: do not modify it."""
    cell_style = _convert_style(style or Style.null(), color_system)
    # No control character may reach the terminal, even if a widget fails to escape it.
    # The layout counts these characters as zero cells wide.
    text = _CONTROL_CHARACTER_PATTERN.sub("", text)
    if text.isascii():
        if text.isspace() and not cell_style.has_visible_blanks:
            cell_style = CellStyle("", cell_style.background, "")
        return list(zip(text, repeat(cell_style)))
    graphemes, total_width = split_graphemes(text)
    # With a stray zero-width joiner, split_graphemes disagrees with the layout's cell_len.
    if total_width != cell_len(text):
        return [("\ufffd", cell_style)] * cell_len(text)
    return [
        ("" if column else text[start:end], cell_style)
        for start, end, width in graphemes
        for column in range(width)
    ]


@lru_cache(1024)
def _convert_style(style: Style, color_system: ColorSystem) -> CellStyle:
    """Convert a Rich `style` to SGR parameters, downgrading its colours to `color_system`."""
    background = foreground = None
    if style.bgcolor:
        background = ";".join(style.bgcolor.downgrade(color_system).get_ansi_codes(False))
    if style.color:
        foreground = ";".join(style.color.downgrade(color_system).get_ansi_codes())
    has_line = style.underline or style.underline2 or style.strike or style.overline
    return CellStyle(
        effects=Strip.render_ansi(style.without_color, color_system),
        background=background or "49",
        foreground=foreground or "39",
        has_visible_blanks=bool(style.reverse or has_line),
    )


def get_row_text(cells: CellRow) -> str:
    return "".join(map(itemgetter(0), cells))


def can_share_style(style: CellStyle, other: CellStyle) -> bool:
    """Return whether `style` belongs to blank cells that look the same if written in `other`."""
    return (
        not style.foreground
        and not other.has_visible_blanks
        and style.background == other.background
    )


def encode_style_change(old: CellStyle, new: CellStyle) -> str:
    """Return the shortest SGR sequence that changes the terminal's style from `old` to `new`."""
    if old.effects != new.effects or not old.background:
        changes = ["0", new.effects, new.background, new.foreground]
    else:
        changes = [
            new.background if new.background != old.background else "",
            new.foreground if new.foreground != old.foreground else "",
        ]
    parameters = ";".join(filter(None, changes))
    return parameters and f"\x1b[{parameters}m"
