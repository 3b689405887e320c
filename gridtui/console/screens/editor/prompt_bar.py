"""The editor's input row, for search and replacement text, a line number or a file name."""

from collections.abc import Callable
from enum import StrEnum, auto
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal
from textual.widgets import Label

from gridtui.console.actions import TEXT_EDITING_ACTIONS, build_bindings
from gridtui.console.screens.editor.text_view import TextView
from gridtui.console.text.search import SearchQuery, replace_all_matches, select_next_match
from gridtui.console.widgets.input_field import InputField
from gridtui.formats.text import decode_losslessly

_MAX_PREFILL_BYTES = 200


class PromptMode(StrEnum):
    """The purpose for which the prompt bar is open."""

    FIND = auto()
    REPLACE = auto()
    INPUT = auto()


class _PromptField(InputField, inherit_bindings=False):
    """An input field with the editor's remappable keys."""

    BINDINGS: ClassVar[list[BindingType]] = build_bindings(
        "", TEXT_EDITING_ACTIONS, prefix="editor.", priority=False
    )


class PromptBar(Horizontal):
    """The editor's input row: incremental find and replace in `view`, or a one-line prompt."""

    BINDINGS: ClassVar[list[BindingType]] = build_bindings(
        "prompt_accept prompt_next replace_all",
        "prompt_previous prompt_switch",
        prefix="editor.",
        priority=False,
    )
    DEFAULT_CSS = """
    PromptBar {
        display: none;
        height: 1;
        padding: 0 1;
        Label { padding: 0 1; color: $primary; text-style: bold; }
        #status { width: 16; text-align: right; color: $warning; text-style: none; }
    }
    """

    def __init__(self, view: TextView) -> None:
        super().__init__()
        self._view = view
        self._mode = PromptMode.FIND
        self._on_submit: Callable[[str], str | None] = lambda text: None
        self._search_origin = view.edit_session.cursor
        self._query = SearchQuery()
        self._label = Label()
        self._replacement_label = Label("with")
        self._status_label = Label(id="status", markup=False)
        self._input_field = _PromptField()
        self._replacement_field = _PromptField()

    def compose(self) -> ComposeResult:
        yield from (self._label, self._input_field)
        yield from (self._replacement_label, self._replacement_field, self._status_label)

    def open_search(self, mode: PromptMode) -> None:
        """Open the bar in FIND or REPLACE `mode`, with the selection or the last query."""
        session = self._view.edit_session
        self._search_origin, end = session.selection
        selected = session.selected_bytes if end.row == self._search_origin.row else b""
        text = self._query.text
        if 0 < len(selected) < _MAX_PREFILL_BYTES:
            text = decode_losslessly(selected, session.encoding)
        self._open_prompt(mode, mode.capitalize(), text)

    def open_input(self, label: str, text: str, on_submit: Callable[[str], str | None]) -> None:
        """Prompt for one line, initially `text`, and pass it to `on_submit`.

        `on_submit` returns an error message to keep the prompt open, or None to close it.
        """
        self._on_submit = on_submit
        self._open_prompt(PromptMode.INPUT, label, text)

    def _open_prompt(self, mode: PromptMode, label: str, text: str) -> None:
        """Show and focus the bar in `mode`, with `text` selected in its input field."""
        self._mode = mode
        self._label.update(label)
        self._set_status("")
        for widget in (self._replacement_label, self._replacement_field):
            widget.display = mode is PromptMode.REPLACE
        self._input_field.value = text
        self._input_field.action_select_all()
        self.display = True
        self.screen.set_focus(self._input_field, scroll_visible=False)
        self.refresh_bindings()

    def close(self) -> None:
        self.screen.set_focus(self._view, scroll_visible=False)
        self._view.highlighted_query = SearchQuery()
        self.display = False

    def update_search(self) -> None:
        """Search again if the query has changed."""
        if not self.display:
            return
        text = self._input_field.value
        # Node names and data ids are case-sensitive, so replacement is too.
        ignore_case = self._mode is PromptMode.FIND and text == text.lower()
        query = SearchQuery(text, ignore_case)
        if self._mode is not PromptMode.INPUT and query != self._view.highlighted_query:
            self._query = self._view.highlighted_query = query
            is_found = select_next_match(self._view.edit_session, query, self._search_origin)
            self._set_status("Not found" if text and not is_found else "")

    def _set_status(self, text: str) -> None:
        if text != self._status_label.content:
            self._status_label.update(text, layout=False)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "find":
            return self._mode is not PromptMode.INPUT
        return self._mode is PromptMode.REPLACE or action not in ("switch_field", "replace_all")

    def action_find(self, backward: bool) -> None:
        session = self._view.edit_session
        origin = min(session.selection) if backward else max(session.selection)
        if not self._query.text:
            self.open_search(PromptMode.FIND)
        elif select_next_match(session, self._query, origin, backward):
            self._search_origin = session.selection[0]
        elif not self.display:
            self.notify(f"{self._query.text!r} is not in this file.", markup=False)

    def action_accept(self) -> None:
        """Handle enter: submit the input, end the search, or replace and find the next."""
        session = self._view.edit_session
        if self._mode is PromptMode.INPUT:
            if error_message := self._on_submit(self._input_field.value):
                self._set_status(error_message)
            else:
                self.close()
        elif self._mode is PromptMode.FIND:
            self.close()
        elif self.screen.focused is self._input_field:
            self.action_switch_field()
        elif self._query.text:
            if decode_losslessly(session.selected_bytes, session.encoding) == self._query.text:
                session.insert_text(self._replacement_field.value)
            is_found = select_next_match(session, self._query, session.cursor)
            self._set_status("" if is_found else "No more")

    def action_switch_field(self) -> None:
        is_input_focused = self.screen.focused is self._input_field
        other_field = self._replacement_field if is_input_focused else self._input_field
        other_field.action_select_all()
        self.screen.set_focus(other_field, scroll_visible=False)

    def action_replace_all(self) -> None:
        replacement = self._replacement_field.value
        count = replace_all_matches(self._view.edit_session, self._query.text, replacement)
        self._set_status(f"{count:,} replaced")
