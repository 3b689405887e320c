"""The editor screen."""

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Container, Horizontal, Vertical
from textual.timer import Timer
from textual.widget import Widget

from gridtui.client import file_validation
from gridtui.client.file_validation import FileKind
from gridtui.console.actions import build_bindings
from gridtui.console.navigation import ShowSubmitForm
from gridtui.console.screens.editor.analysis import BufferAnalysis, get_diagnostic_row
from gridtui.console.screens.editor.file_controller import FileController
from gridtui.console.screens.editor.next_runs import NextRunsPanel
from gridtui.console.screens.editor.panels import (
    DiagnosticsPanel,
    NodeDistributionPanel,
    PlacementLimitsPanel,
)
from gridtui.console.screens.editor.prompt_bar import PromptBar, PromptMode
from gridtui.console.screens.editor.templates import build_template
from gridtui.console.screens.editor.text_view import TextView
from gridtui.console.screens.editor.title_bar import EditorTitleBar
from gridtui.console.text import file_io, formatting
from gridtui.console.text.buffer import TextBuffer, TextPosition
from gridtui.console.text.edit_session import EditSession
from gridtui.console.text.order_skeleton import build_order_skeleton
from gridtui.console.textual_compat.screen import CompatScreen
from gridtui.console.widgets.bars import KeyBar
from gridtui.console.widgets.notification_bar import NotificationBar
from gridtui.console.widgets.text_field import TextField
from gridtui.errors import GridtuiError, InvalidInputError
from gridtui.formats.text import escape_to_single_line, format_count, replace_unprintable

ENCODINGS = ("utf-8", "cp932", "euc_jp")
_FILE_POLL_INTERVAL_SECONDS = 1.0
_VALIDATION_DELAY_SECONDS = 0.15
_MIN_WIDE_COLUMNS = 120
_SIDEBAR_COLUMNS = 56
_MIN_PROBLEM_ROWS = 2


class EditorScreen(CompatScreen[None]):
    """A full-screen editor that validates its file as the user types."""

    HELP = (
        'The file is checked as you type, by the same parser as "gridtui check". ✘ marks an error '
        'and ▲ a warning. A problem labelled "fix" has an automatic fix, which the list shows '
        "before you apply it.\n\n"
        "Lines that you do not edit are saved exactly as they were read. Unsaved edits survive a "
        "dropped connection, and are offered when you open the file again. With no selection, cut "
        "and copy use the whole line."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        *build_bindings(
            "save submit next_problem mend find back",
            "previous_problem mend_all find_next replace go_to_line save_copy next_pane "
            "next_encoding toggle_gauges",
            prefix="editor.",
            priority=False,
        ),
        # The app's action, listed here for the footer because "?" inserts text in the editor.
        *build_bindings("help", priority=False),
    ]
    AUTO_FOCUS = "TextView"
    ALLOW_SELECT = False
    DEFAULT_CSS = """
    EditorScreen {
        background: $background;
        #body, #panes { height: 1fr; }
        TextView { width: 1fr; }
        NextRunsPanel { width: 33; height: 1fr; display: none; }
        #checks { height: auto; }
        #gauges { layout: horizontal; height: 7; }
        PlacementLimitsPanel, NodeDistributionPanel { width: 1fr; height: 1fr; }
        &.-sidebar #body { layout: horizontal; }
        &.-sidebar #checks { width: 56; height: 1fr; }
        &.-sidebar #gauges { layout: vertical; height: 1fr; }
        &.-sidebar PlacementLimitsPanel { height: 5; }
    }
    """

    def __init__(self, path: Path | str, *, encoding: str = "utf-8") -> None:
        """Load the file at `path`. Raise InvalidInputError if it exists and cannot be read."""
        super().__init__()
        self.path = path = Path(path)
        encoding = codecs.lookup(encoding).name
        self.edit_session = EditSession(TextBuffer(), encoding, self._schedule_update)
        self.analysis = BufferAnalysis(path, self.edit_session.buffer)
        self._file_controller = FileController(self, path, self.edit_session, self._schedule_update)
        self._title_bar = EditorTitleBar(path, self.edit_session, self.analysis)
        self._view = TextView(self.edit_session, self.analysis)
        self._diagnostics_panel = DiagnosticsPanel(self.edit_session, self.analysis)
        self._limits_panel = PlacementLimitsPanel(self.edit_session.buffer, self.analysis)
        self._distribution_panel = NodeDistributionPanel(self.analysis)
        self._gauges = Container(self._limits_panel, self._distribution_panel, id="gauges")
        self._should_show_gauges: bool | None = None
        """The user's choice, or None to show the gauges only in a wide terminal."""
        self._problem_row_count = 0
        self._next_runs_panel = NextRunsPanel(self.analysis)
        self._prompt = PromptBar(self._view)
        self._validation_timer: Timer | None = None
        self._is_update_pending = True
        try:
            self._file_controller.load_file()
        except OSError as error:
            raise InvalidInputError(f"{path} cannot be opened: {error.strerror}.") from None

    def compose(self) -> ComposeResult:
        yield self._title_bar
        with Container(id="body"):
            yield Horizontal(self._view, self._next_runs_panel, id="panes")
            yield Vertical(self._diagnostics_panel, self._gauges, id="checks")
        yield self._prompt
        yield NotificationBar()
        yield KeyBar()

    def on_mount(self) -> None:
        """Load the settings that validation needs, validate, and offer to recover a draft."""
        try:
            if self.analysis.placement_checker:
                self.analysis.configure_placement(*file_validation.read_placement_settings())
        except GridtuiError as error:
            message = f'Info is split at "," until the configuration is fixed. {error}'
            self.notify(escape_to_single_line(message), severity="warning", markup=False)
        template = build_template(self.analysis.file_kind, self.analysis.configured_nodes)
        self._file_controller.load_template(template)
        self._validate_buffer()
        self._update_widgets()
        self.set_interval(_FILE_POLL_INTERVAL_SECONDS, self._file_controller.check_external_change)
        self.call_after_refresh(self._file_controller.offer_draft_recovery)

    def on_unmount(self) -> None:
        self._file_controller.close()

    def on_resize(self) -> None:
        self._problem_row_count = 0
        self._update_layout()

    def _update_layout(self) -> None:
        """Show the gauges where there is space for them, and size the problems to their text."""
        width, height = self.app.size
        is_wide = width >= _MIN_WIDE_COLUMNS
        is_placement = bool(self.analysis.placement_checker)
        has_gauges = is_placement and (
            is_wide if self._should_show_gauges is None else self._should_show_gauges
        )
        has_sidebar = has_gauges and is_wide
        self._gauges.display = has_gauges
        self.set_class(has_sidebar, "-sidebar")
        panel = self._diagnostics_panel
        has_summary = is_placement and not has_gauges
        panel.footer_note = self._limits_panel.format_summary() if has_summary else []

        text_width = (_SIDEBAR_COLUMNS if has_sidebar else width) - 4
        row_count = panel.count_rows(text_width, height // (2 if has_sidebar else 3))
        # The number of problems changes with each key, so the panel only grows until the next save.
        previous_count = self._problem_row_count if self.edit_session.buffer.is_dirty else 0
        row_count = max(row_count, previous_count, _MIN_PROBLEM_ROWS)
        if row_count != self._problem_row_count:
            self._problem_row_count = row_count
            panel.styles.height = row_count + 2

    async def on_key(self, event: events.Key) -> None:
        """Insert a character or run a binding here, so that edits apply in input order."""
        # Textual runs bindings later than it delivers text, which would reorder a burst of keys
        # from a slow connection. So this handler does both, one key at a time.
        if not self.is_active:
            event.stop()
        elif isinstance(self.focused, TextField) and event.is_printable and event.character:
            event.stop()
            with self._handle_edit():
                self.focused.insert_text(event.character)
        elif (active := self.active_bindings.get(event.key)) and active.node is not self.app:
            event.stop()
            with self._handle_edit():
                await self.app.run_action(active.binding.action, active.node)

    def on_paste(self, event: events.Paste) -> None:
        event.stop()
        with self._handle_edit():
            if self.focused is self._view:
                self._paste_into_buffer(event.text)
            elif isinstance(self.focused, TextField):
                self.focused.insert_text(event.text)

    def _paste_into_buffer(self, text: str) -> None:
        """Insert `text`. Several lines replace a template that the user has not touched."""
        session = self.edit_session
        # Terminals send a pasted line break as CR.
        added_line_count = max(text.count("\r"), text.count("\n"))
        if len(session.buffer.lines) + added_line_count > file_io.MAX_OPEN_LINES:
            limit = f"{file_io.MAX_OPEN_LINES:,} lines"
            raise InvalidInputError(f"Nothing was inserted: the editor holds up to {limit}.")
        is_untouched = self._file_controller.has_unedited_template and session.cursor == (0, 0)
        if is_untouched and added_line_count:
            self._view.action_select_all()
        session.insert_text(text)

    @contextmanager
    def _handle_edit(self) -> Iterator[None]:
        """Wrap an editing action: report text that is rejected, then update the widgets."""
        try:
            yield
        except UnicodeEncodeError as error:
            encoding = self.edit_session.encoding
            character = replace_unprintable(error.object[error.start])
            message = f'Nothing was inserted: {encoding} cannot encode "{character}".'
            self.notify(message, severity="warning", markup=False)
        except InvalidInputError as error:
            self.notify(str(error), severity="warning", markup=False)
        self._schedule_update()

    def _schedule_update(self) -> None:
        if not self._is_update_pending:
            self._is_update_pending = True
            self.call_next(self._update_widgets)

    def _update_widgets(self) -> None:
        """Update all widgets together, so that an edit and its diagnostics share one frame."""
        if self.analysis.placement_checker:
            self._validate_buffer()
        elif self.analysis.is_stale and self.analysis.is_checked_live:
            # Only the placement checker is incremental, so debounce the other parsers.
            if self._validation_timer:
                self._validation_timer.stop()
            self._validation_timer = self.set_timer(
                _VALIDATION_DELAY_SECONDS, self._validate_buffer
            )
        self._title_bar.status_text = self._file_controller.status_text
        self._prompt.update_search()
        self._view.scroll_to_cursor()
        self._diagnostics_panel.sync_with_cursor()
        self._update_layout()
        for widget in (self._view, self._title_bar, self._diagnostics_panel):
            widget.redraw()
        self._limits_panel.redraw()
        self._distribution_panel.redraw()
        self._is_update_pending = False

    def _validate_buffer(self) -> None:
        if self.analysis.is_stale:
            self.analysis.update_diagnostics()
            self._distribution_panel.update_counts()
            # The panel stays while the file has errors, so that the text does not move.
            if self.analysis.calendar or not self.analysis.error_count:
                self._next_runs_panel.display = bool(self.analysis.calendar)
            self._next_runs_panel.redraw()
            heading = formatting.make_line(self.analysis.file_kind.title(), "bold")
            if heading != self._view.heading:
                self._view.heading = heading
                self.refresh_bindings()
            self._schedule_update()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action in ("submit", "problem", "fix") and self._prompt.has_focus_within:
            return False
        if action == "submit":
            return self.analysis.file_kind not in (FileKind.CONFIG, FileKind.HOLIDAYS)
        return action != "toggle_gauges" or self.analysis.file_kind is FileKind.PLACEMENT

    def action_save(self) -> None:
        self._file_controller.save_file()
        self._validate_buffer()
        self._schedule_update()

    def action_submit(self) -> None:
        self._validate_buffer()
        if self._insert_order_skeleton():
            return
        if self.analysis.error_count:
            self._diagnostics_panel.jump_to_first_error()
            errors = format_count(self.analysis.error_count, "error")
            self.notify(f"Not submitted: fix {errors} first.", severity="error")
        else:
            request = ShowSubmitForm(str(self.path))
            self._file_controller.save_file(lambda: self.post_message(request))

    def _insert_order_skeleton(self) -> bool:
        """Define a flow's missing orders, with no class yet. Return whether there were any."""
        session = self.edit_session
        if not any(item.code == "undefined-order" for item in self.analysis.diagnostics):
            return False
        text = b"".join(session.buffer.lines).decode()
        if not (skeleton := build_order_skeleton(text)):
            return False
        start = TextPosition(0, 0).advance_by(text[: skeleton.offset].encode())
        line_ending = session.buffer.get_line_ending(start.row)
        session.jump_to_position(start)
        session.insert_bytes(skeleton.text.encode().replace(b"\n", line_ending))
        text_before_cursor = skeleton.text[: skeleton.cursor_offset - skeleton.offset]
        session.jump_to_position(start.advance_by(text_before_cursor.encode()))
        self.set_focus(self._view)
        self.notify(skeleton.summary, markup=False)
        return True

    def action_problem(self, direction: int) -> None:
        self._validate_buffer()
        self._diagnostics_panel.jump_to_adjacent_diagnostic(direction)

    def action_fix(self) -> None:
        self._validate_buffer()
        self._diagnostics_panel.sync_with_cursor()
        row_diagnostics = self.analysis.get_row_diagnostics(self.edit_session.cursor.row)
        for diagnostic in (self._diagnostics_panel.current_diagnostic, *row_diagnostics):
            if diagnostic and diagnostic.fix is not None:
                self.edit_session.replace_lines({get_diagnostic_row(diagnostic): diagnostic.fix})
                return
        if not self._insert_order_skeleton():
            self.notify("No automatic fix for this line.", severity="warning")

    def action_fix_all(self) -> None:
        self._validate_buffer()
        fixes = self.analysis.collect_fixes()
        self.edit_session.replace_lines(fixes)
        message = f"Fixed {format_count(len(fixes), 'line')}."
        self.notify(message if fixes else "No automatic fix for any problem.")

    def action_search(self, mode: str) -> None:
        self._prompt.open_search(PromptMode(mode))

    def action_find_next(self) -> None:
        self._prompt.action_find(backward=False)

    def action_go_to_line(self) -> None:
        def go_to_line(text: str) -> str | None:
            if not (number := re.fullmatch(r"\s*(\d{1,9})\s*", text)):
                return "Not a number"
            self.edit_session.set_cursor(TextPosition(int(number[1]) - 1, 0))
            return None

        self._prompt.open_input("Go to line", "", go_to_line)

    def action_save_copy(self) -> None:
        def save_copy(text: str) -> str | None:
            if not text.strip() or "\0" in text:
                return "Not a file name"
            self._file_controller.save_copy(self.path.parent / os.path.expanduser(text))
            return None

        self._prompt.open_input("Save a copy as", f"{self.path.name}.copy", save_copy)

    def action_next_pane(self) -> None:
        third_pane = self._distribution_panel if self._gauges.display else self._view
        next_panes: dict[object, Widget] = {
            self._view: self._diagnostics_panel,
            self._diagnostics_panel: third_pane,
        }
        self.set_focus(next_panes.get(self.focused, self._view))

    def action_next_encoding(self) -> None:
        encoding = self.edit_session.encoding
        next_index = ENCODINGS.index(encoding) + 1 if encoding in ENCODINGS else 0
        self.edit_session.encoding = ENCODINGS[next_index % len(ENCODINGS)]
        self.edit_session.jump_to_position(self.edit_session.cursor)

    def action_toggle_gauges(self) -> None:
        self._should_show_gauges = not self._gauges.display
        self.on_resize()

    def action_back(self) -> None:
        if self._prompt.display or self.focused is not self._view:
            self._prompt.close()
        elif self.edit_session.is_mark_active:
            self.edit_session.jump_to_position(self.edit_session.cursor)
        else:
            self._file_controller.confirm_close(self.dismiss)
