"""The pane that displays a subjob's output or report."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

from textual.binding import BindingType

from gridtui.client.output_reader import ChunkSource
from gridtui.console.actions import MOVEMENT_ACTIONS, build_bindings
from gridtui.console.state.workers import start_thread
from gridtui.console.text import formatting
from gridtui.console.text.formatting import StyledLine, join_parts, make_line
from gridtui.console.textual_compat.screen import is_screen_visible
from gridtui.console.widgets.line_prompt import LinePrompt, OpenPrompt
from gridtui.console.widgets.output.file_window import (
    FileWindow,
    FileWindowPoller,
    create_bytes_source,
)
from gridtui.console.widgets.output.rendering import (
    RenderOptions,
    ScrollPosition,
    Viewport,
    compute_match_scroll_column,
    drop_leading_characters,
)
from gridtui.console.widgets.output.search import OutputSearcher
from gridtui.console.widgets.panel import Panel
from gridtui.core.reporting.views import SubjobView
from gridtui.core.states import PENDING_STATES, TERMINAL_STATES
from gridtui.errors import GridtuiError
from gridtui.protocol.requests import OutputStream, ReadOutputRequest
from gridtui.protocol.responses import OutputChunk

_HORIZONTAL_SCROLL_COLUMNS = 16
_STREAM_LABELS = {OutputStream.STDOUT: "standard output", OutputStream.STDERR: "standard error"}
_NEXT_STREAMS = {
    OutputStream.OUT_FILE: OutputStream.STDERR,
    OutputStream.STDERR: OutputStream.STDOUT,
    OutputStream.STDOUT: OutputStream.OUT_FILE,
}


class OutputPane(Panel, can_focus=True):
    """A scrollable, searchable view of a subjob's output file, or of a fixed text."""

    BINDINGS: ClassVar[list[BindingType]] = build_bindings(
        "search next-match follow wrap",
        f"previous-match colour stream {MOVEMENT_ACTIONS} left right",
    )

    def __init__(self, title: str, id: str) -> None:
        super().__init__(title, id)
        self.file_window = FileWindow()
        self.render_options = RenderOptions()
        self.on_size_change: Callable[[], object] | None = None
        """Called when the size of the displayed file changes."""
        self._title = title
        self._stream = OutputStream.OUT_FILE
        self._shown_attempt: tuple[SubjobView | None, int | None] | None = None
        """The last arguments of `show_output`."""
        self._content_key: object = None
        self._poller: FileWindowPoller | None = None
        self._top: ScrollPosition | None = None
        """The first visible row, or None while following the end of the file."""
        self._left_column = 0
        self._should_reveal_match = False
        """Whether to scroll sideways to a match, once that part of the file is loaded."""
        self._message = ""
        self._searcher = OutputSearcher(self, self._show_match)

    def show_output(self, subjob: SubjobView | None, attempt_number: int | None = None) -> None:
        """Follow the output of `subjob`: that of `attempt_number`, or of the latest attempt."""
        self.heading = [(self._title, "bold"), *make_line(subjob and f" of {subjob.id}", "muted")]
        self._open_attempt(subjob, attempt_number)

    def _open_attempt(self, subjob: SubjobView | None, attempt_number: int | None) -> None:
        self._shown_attempt = subjob, attempt_number
        stream = self._stream
        if subjob is None or (subjob.state in PENDING_STATES and not subjob.attempt_count):
            self._open_source(None, None, "The subjob has not started yet." if subjob else "")
            return
        client = self.context.engine_state.client

        def read_chunk(offset: int, max_bytes: int) -> OutputChunk:
            request = ReadOutputRequest(subjob.id, offset, max_bytes, attempt_number, stream)
            return client.read_output(request)

        content_key = subjob.id, attempt_number or subjob.attempt_count, stream
        self._open_source(content_key, read_chunk, "")
        is_window_stale = self.file_window.is_live == (subjob.state in TERMINAL_STATES)
        if self._poller and (self._poller.is_paused or is_window_stale):
            self._poller.set_anchor(self._top and self._top.byte_offset)

    def show_text(self, text: str, empty_message: str) -> None:
        """Display `text` from its start, or `empty_message` if `text` is empty."""
        if text != self._content_key:
            data = text.encode(self.context.preferences.config.encoding, "replace")
            self._open_source(text, create_bytes_source(data) if text else None, empty_message)
            self._top = ScrollPosition(0)

    def _open_source(self, content_key: object, source: ChunkSource | None, message: str) -> None:
        """Display `source`, or `message` if it is None. An unchanged `content_key` is a no-op."""
        if content_key == self._content_key and source:
            return
        self.close()
        self._content_key = content_key
        self._message = message
        self.file_window = FileWindow()
        if source:
            poll_interval_seconds = self.context.engine_state.update_interval_seconds * 0.4
            on_update = partial(self.call_later, self._handle_update)
            self._poller = FileWindowPoller(source, poll_interval_seconds, on_update)
            self._poller.set_anchor(self._top and self._top.byte_offset)
            # Starting a thread waits for a processor, which would delay the response to a key.
            self.call_after_refresh(start_thread, self, self._poller.run_poll_loop)

    def close(self) -> None:
        """Stop polling and searching."""
        if self._poller:
            self._poller.close()
        # A scroll position that was chosen before any content arrived applies to that content.
        if self._content_key is not None:
            self._top = None
        self._poller = self._content_key = None
        self._searcher.reset_search()

    def on_mount(self) -> None:
        self.app.screen_change_signal.subscribe(self, self._pause_if_hidden)

    def _pause_if_hidden(self, _: object) -> None:
        if self._poller and self.file_window.is_live and not is_screen_visible(self.screen):
            self._poller.is_paused = True

    def on_unmount(self) -> None:
        self.close()

    def _handle_update(self, poller: FileWindowPoller, update: FileWindow | GridtuiError) -> None:
        """Show a new window or a read error from `poller`, unless it has been replaced."""
        if poller is not self._poller:
            return
        if isinstance(update, GridtuiError):
            self._message = str(update)
        else:
            if update.file_identity != self.file_window.file_identity and self.file_window.data:
                self._top = None
                self._searcher.reset_search()
            if update.file_size_bytes != self.file_window.file_size_bytes and self.on_size_change:
                self.on_size_change()
            self.file_window = update
            empty_message = "No output yet." if update.is_live else "No output."
            self._message = "" if update.file_size_bytes else empty_message
        if is_screen_visible(self.screen):
            self.context.redraw_throttle.schedule_redraw(self, self.redraw)

    @property
    def _viewport(self) -> Viewport:
        options = self.render_options._replace(encoding=self.context.preferences.config.encoding)
        width, height = self.size
        return Viewport(self.file_window, width - 4, max(height - 2, 1), options)

    def draw_body(self, width: int, height: int) -> list[StyledLine]:
        viewport = self._viewport
        window = self.file_window
        top = self._top or viewport.get_bottom_position()
        rows = viewport.render_rows(top) if window.start_offset <= top.byte_offset else []
        bottom_offset = window.end_offset
        if top < viewport.get_bottom_position():
            bottom_offset = viewport.move_position(top, height).byte_offset
        self.scrollbar_range = 0, 1
        if size_bytes := window.file_size_bytes:
            self.scrollbar_range = top.byte_offset / size_bytes, bottom_offset / size_bytes
        stream_label = make_line(_STREAM_LABELS.get(self._stream), "warning")
        self.header_note = join_parts([stream_label, self._format_status(bottom_offset)])
        self.footer_note = make_line(self._searcher.status_text or None, "warning")
        if not window.data:
            return [make_line(line, "muted") for line in formatting.wrap_text(self._message, width)]
        if self._should_reveal_match and rows:
            self._should_reveal_match = False
            self._left_column = compute_match_scroll_column([line for _, line in rows], width)
        if self._message:
            self.footer_note = make_line(self._message, "error")
        left_column = 0 if self.render_options.wrap_lines else self._left_column
        return [drop_leading_characters(line, left_column) for _, line in rows]

    def _format_status(self, bottom_offset: int) -> StyledLine:
        """Return the header note: the follow mode or scroll percentage, and the file size."""
        window = self.file_window
        if not window.file_size_bytes or isinstance(self._content_key, str):
            return []
        if self._top is None:
            mode = make_line("● following" if window.is_live else None, "primary")
        else:
            paused = "‖ paused " if window.is_live else ""
            mode = make_line(f"{paused}{bottom_offset * 100 // window.file_size_bytes}%", "warning")
        size = make_line(formatting.format_size(window.file_size_bytes), "muted")
        return join_parts([mode, size])

    def _scroll_to_position(self, top: ScrollPosition | None) -> None:
        self._top = top
        if self._poller:
            self._poller.set_anchor(top and top.byte_offset)
        self.redraw()

    def action_move(self, row_delta: int) -> None:
        viewport = self._viewport
        bottom = viewport.get_bottom_position()
        top = viewport.move_position(self._top or bottom, row_delta)
        is_at_end = top >= bottom and viewport.window.end_offset >= viewport.window.file_size_bytes
        should_follow = is_at_end and (row_delta > 0 or self._top is None)
        self._scroll_to_position(None if should_follow else top)

    def action_page(self, page_delta: int) -> None:
        self.action_move(page_delta * self._viewport.height)

    def action_top(self) -> None:
        self._scroll_to_position(ScrollPosition(0))

    def action_bottom(self) -> None:
        self._scroll_to_position(None)

    def action_follow(self) -> None:
        self._scroll_to_position(None if self._top else self._viewport.get_bottom_position())

    def action_shift(self, direction: int) -> None:
        self._left_column = max(0, self._left_column + direction * _HORIZONTAL_SCROLL_COLUMNS)
        self.redraw()

    def action_wrap(self) -> None:
        options = self.render_options
        self.render_options = options._replace(wrap_lines=not options.wrap_lines)
        self._scroll_to_position(self._top and ScrollPosition(self._top.byte_offset))

    def action_colour(self) -> None:
        options = self.render_options
        self.render_options = options._replace(use_colour=not options.use_colour)
        self.redraw()

    def action_stream(self) -> None:
        if self._shown_attempt:
            self._stream = _NEXT_STREAMS[self._stream]
            self._open_attempt(*self._shown_attempt)
            self.redraw()

    def on_mouse_scroll_down(self) -> None:
        self.action_move(3)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-3)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "stream":
            return self._shown_attempt is not None
        return action != "match" or bool(self.render_options.search_text)

    def action_search(self) -> None:
        def start_search(text: str) -> None:
            self.render_options = self.render_options._replace(search_text=text)
            self._searcher.reset_search()
            if text:
                self.action_match(1 if self._top else -1)

        placeholder = "case-insensitive text; empty input clears the search"
        prompt = LinePrompt("Search", "", start_search, placeholder=placeholder)
        self.post_message(OpenPrompt(prompt))

    def action_match(self, direction: int) -> None:
        if self._poller:
            size_bytes = self.file_window.file_size_bytes
            start_offset = self._top.byte_offset if self._top else size_bytes
            self._searcher.find_next_match(
                self._poller.source, self._viewport.options, start_offset, size_bytes, direction
            )
            self.redraw()

    def _show_match(self, offset: int | None) -> None:
        self._should_reveal_match = offset is not None
        top = self._top
        if offset is not None:
            top = self._viewport.get_position_for_offset(offset, top)
        self._scroll_to_position(top)
