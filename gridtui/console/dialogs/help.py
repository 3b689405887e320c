"""The help screen, which is generated from another screen's HELP text and enabled keys."""

import inspect
import math
import re
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen

from gridtui.console.actions import MOVEMENT_ACTIONS
from gridtui.console.dialogs.base import OverlayScreen
from gridtui.console.text import formatting
from gridtui.console.text.formatting import StyledLine
from gridtui.console.widgets.bars import list_enabled_bindings
from gridtui.console.widgets.panel import TextPanel

_MIN_COLUMN_WIDTH = 74
_MAX_TEXT_WIDTH = 100
_MOVEMENT_ACTION_NAMES = f"{MOVEMENT_ACTIONS} left right word-left word-right home end".split()


class HelpScreen(OverlayScreen[None]):
    """Shows `intro`, then the HELP text and the enabled keys of `source_screen`."""

    DEFAULT_CSS = """
    HelpScreen TextPanel { width: 100%; max-width: 154; height: 100%; max-height: 42; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q,question_mark,f1", "dismiss")]

    def __init__(self, source_screen: Screen[object], intro: str) -> None:
        super().__init__()
        self._text = "\n\n".join(filter(None, [intro, _to_plain_text(source_screen.HELP or "")]))
        self._listed_bindings = sorted(
            list_documented_bindings(source_screen), key=lambda pair: is_movement_binding(pair[0])
        )

    def compose(self) -> ComposeResult:
        panel = TextPanel("Help", "help", self._build_lines)
        panel.footer_note = formatting.format_key_hints(("↑↓", "Scroll"), ("esc", "Close"))
        yield panel

    def _build_lines(self, width: int) -> list[StyledLine]:
        """Return the wrapped help text, followed by the key bindings in columns."""
        text_lines = formatting.wrap_text(self._text, min(width, _MAX_TEXT_WIDTH))
        column_count = max(1, width // _MIN_COLUMN_WIDTH)
        key_width = max([9, *(len(keys) for _, keys in self._listed_bindings)])
        cells = [
            formatting.fit_line(
                [
                    (f"{keys:>{key_width}}  ", "primary bold"),
                    (f"{binding.description:<11} ", "bold"),
                    (binding.tooltip, "muted"),
                ],
                width // column_count,
            )
            for binding, keys in self._listed_bindings
        ]
        row_count = math.ceil(len(cells) / column_count)
        key_lines = (
            [span for cell in cells[y::row_count] for span in cell] for y in range(row_count)
        )
        return [*map(formatting.make_line, text_lines), [], *key_lines]


def list_documented_bindings(screen: Screen[object]) -> list[tuple[Binding, str]]:
    """Return the enabled bindings of `screen`, except the palette's, with their key names."""
    return [
        (binding, " ".join(keys))
        for binding, keys in list_enabled_bindings(screen)
        if binding.action != "command_palette"
    ]


def is_movement_binding(binding: Binding) -> bool:
    """Return whether `binding` only moves a cursor or scrolls."""
    return (binding.id or "").removeprefix("editor.").replace("_", "-") in _MOVEMENT_ACTION_NAMES


def _to_plain_text(help_text: str) -> str:
    """Remove Markdown's heading and emphasis from `help_text`, and unwrap its paragraphs."""
    text = re.sub(r"\A# .*\n+|`|\*\*?(?=\w)|(?<=\w)\*\*?", "", inspect.cleandoc(help_text))
    return re.sub(r"(?<!\n)\n(?!\n)", " ", text)
