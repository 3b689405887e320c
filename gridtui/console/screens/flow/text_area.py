"""The text area in which a flow is typed."""

import re
from collections.abc import Sequence
from typing import ClassVar

from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding
from textual.widgets.text_area import Edit, EditResult

from gridtui.console.state.workers import show_notification
from gridtui.console.text import syntax
from gridtui.console.text.order_skeleton import OrderSkeleton, skip_to_empty_class
from gridtui.console.textual_compat.text_area import CompatTextArea
from gridtui.console.themes import StyleTable
from gridtui.formats.diagnostics import Diagnostic
from gridtui.formats.text import replace_unprintable

MAX_TEXT_LENGTH = 20_000
"""In characters. Textual wraps a whole line again on each key."""
_MAX_HIGHLIGHTED_LINE_LENGTH = 1000
_PLACEHOLDER_TEXT = 'fetch > clean, count > report ! tidy  {"fetch": {"class": "fetch.sh"}, …}'
_DIAGNOSTIC_STYLE = Style(underline=True, bold=True)
_ID_PREFIX_PATTERN = re.compile(r'[^\s()<>:!+,={}"]{0,200}$')
_ID_SUFFIX_PATTERN = re.compile(r'[^\s()<>:!+,={}"]*')


class FlowTextArea(CompatTextArea):
    """A text area that highlights flow syntax and underlines diagnostics."""

    DEFAULT_CSS = """
    FlowTextArea, FlowTextArea:focus {
        height: auto; min-height: 3; max-height: 42%; padding: 0 1; background: $background;
        border: round $border-blurred; border-title-color: $foreground; border-title-style: bold;
        scrollbar-size-vertical: 1;
    }
    FlowTextArea:focus { border: round $primary; }
    """
    BINDINGS: ClassVar = [Binding("alt+d", "delete_word_right", show=False)]
    BORDER_TITLE = "Notation, then orders"

    def __init__(self) -> None:
        super().__init__(placeholder=_PLACEHOLDER_TEXT, highlight_cursor_line=False)
        self.cursor_blink = False
        self._diagnostics: Sequence[Diagnostic] = ()
        self._style_table: StyleTable | None = None

    @property
    def source_text(self) -> str:
        """The text with LF line endings. A restored draft may have others."""
        return "\n".join(self.document.lines)

    @property
    def identifier_at_cursor(self) -> str:
        """The order id that the cursor touches, or ""."""
        row, column = self.cursor_location
        line = self.document.get_line(row)
        prefix = _ID_PREFIX_PATTERN.search(line, max(0, column - 200), column)
        suffix = _ID_SUFFIX_PATTERN.match(line, column)
        return "".join(match[0] for match in (prefix, suffix) if match)

    async def on_key(self, event: events.Key) -> None:
        # Textual runs bindings later than it inserts text, which would reorder a burst of keys.
        active_binding = None if event.is_printable else self.screen.active_bindings.get(event.key)
        if active_binding and active_binding.node in (self, self.parent):
            event.stop()
            await self.app.run_action(active_binding.binding.action, active_binding.node)

    def edit(self, edit: Edit) -> EditResult:
        """Apply `edit`, unless it makes the text grow beyond MAX_TEXT_LENGTH."""
        added_length = len(edit.text) - len(self.get_text_range(edit.top, edit.bottom))
        if added_length > 0 and len(self.text) + added_length > MAX_TEXT_LENGTH:
            message = (
                f"Nothing was inserted: this screen holds up to {MAX_TEXT_LENGTH:,} characters. "
                "Open a larger flow as a .flow file in the editor."
            )
            show_notification(self, message, is_error=True)
            return EditResult(self.cursor_location, "")
        return super().edit(edit)

    def insert_skeleton(self, skeleton: OrderSkeleton) -> None:
        """Insert `skeleton` as one undo step, and move the cursor to its first empty class."""
        old_text = self.source_text
        self.history.checkpoint()
        self.insert(skeleton.text, _get_location(old_text, skeleton.offset))
        self.history.checkpoint()
        if self.source_text != old_text:
            self.move_cursor(_get_location(self.source_text, skeleton.cursor_offset))
            self.focus()
            show_notification(self, skeleton.summary)

    def set_diagnostics(self, diagnostics: Sequence[Diagnostic], style_table: StyleTable) -> None:
        if diagnostics != self._diagnostics or style_table is not self._style_table:
            self._diagnostics = diagnostics
            self._style_table = style_table
            # This clears TextArea's line cache.
            self.notify_style_update()
            self.refresh()

    def jump_to_diagnostic(self, diagnostic: Diagnostic) -> None:
        row = (diagnostic.line or 1) - 1
        column = skip_to_empty_class(self.document.get_line(row), (diagnostic.column or 1) - 1)
        self.move_cursor((row, column))
        self.focus()

    def get_line(self, line_index: int) -> Text:
        raw_text = self.document.get_line(line_index)
        line = Text("\t".join(map(replace_unprintable, raw_text.split("\t"))), end="", no_wrap=True)
        if len(raw_text) > _MAX_HIGHLIGHTED_LINE_LENGTH:
            return line
        for start, end, token_type in syntax.tokenize_line("flow", raw_text, len(raw_text)):
            line.stylize(self._get_colour_style(syntax.TOKEN_STYLE_NAMES[token_type]), start, end)
        for diagnostic in self._diagnostics:
            if diagnostic.line == line_index + 1 and diagnostic.column:
                start = diagnostic.column - 1
                style = self._get_colour_style(diagnostic.severity) + _DIAGNOSTIC_STYLE
                line.stylize(style, start, start + diagnostic.length)
        return line

    def _get_colour_style(self, style_name: str) -> Style:
        return Style(
            color=None if self._style_table is None else self._style_table[style_name].color
        )


def _get_location(text: str, offset: int) -> tuple[int, int]:
    """Return the zero-based row and column of index `offset` in `text`."""
    return text.count("\n", 0, offset), offset - text.rfind("\n", 0, offset) - 1
