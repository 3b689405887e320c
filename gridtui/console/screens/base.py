"""The base classes of the console's screens."""

from collections.abc import Iterable
from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import ActiveBinding, BindingType
from textual.widget import Widget

from gridtui.console.actions import PAGE_ACTIONS, build_bindings
from gridtui.console.context import ContextConsumer
from gridtui.console.navigation import ShowPage
from gridtui.console.permissions import is_action_permitted
from gridtui.console.screens.sync_timer import SyncTimer
from gridtui.console.state.engine_state import EngineStateCache
from gridtui.console.state.workers import show_notification
from gridtui.console.text import formatting
from gridtui.console.text.filter_query import filter_items
from gridtui.console.text.formatting import StyledLine
from gridtui.console.textual_compat.screen import CompatScreen, is_screen_visible
from gridtui.console.widgets.bars import KeyBar, StatusBanner, TopBar
from gridtui.console.widgets.canvas import Canvas
from gridtui.console.widgets.notification_bar import NotificationBar
from gridtui.console.widgets.panel import Panel, TextPanel
from gridtui.console.widgets.table import Table
lazy from gridtui.console.dialogs.sort import choose_sort_column
lazy from gridtui.console.widgets.line_prompt import LinePrompt, OpenPrompt

_COMMON_ACTIONS = f"back next-panel zoom {PAGE_ACTIONS} new open flow engine help palette quit"
_KEYS_BYPASSING_PROMPT = ("up", "down", "pageup", "pagedown", "ctrl+l", "ctrl+q")
_BAR_ROW_COUNT = 2
"""The rows of the top bar and the key bar."""
_MIN_WIDE_COLUMNS = 120
_MIN_TALL_ROWS = 38


def build_screen_bindings(shown: str, hidden: str = "") -> list[BindingType]:
    """Return `build_bindings(shown, hidden)` plus the actions that every screen has."""
    listed_names = f"{shown} {hidden}".split()
    common_names = [name for name in _COMMON_ACTIONS.split() if name not in listed_names]
    return build_bindings(shown, " ".join([hidden, *common_names]))


class BaseScreen(CompatScreen[None], ContextConsumer, inherit_bindings=False):
    """A screen with the standard bars, whose panels follow the engine's state.

    Subclasses implement `compose_panels` and `update_panels`. The screen has the CSS class -wide or
    -narrow, and -tall or -short, according to the terminal's size.
    """

    DEFAULT_CSS = """
    BaseScreen { layout: vertical; overflow: hidden; background: $background; }
    BaseScreen > TopBar { dock: top; }
    BaseScreen > KeyBar { dock: bottom; }
    BaseScreen Panel { height: 1fr; width: 1fr; }
    BaseScreen.-maximized-view { hatch: none; }
    """
    ALLOW_IN_MAXIMIZED_VIEW = "TopBar, NotificationBar, KeyBar"
    ESCAPE_TO_MINIMIZE = False

    def __init__(self) -> None:
        super().__init__()
        self._key_bar = KeyBar(self.get_binding_state)
        self._sync_timer = SyncTimer(self, self.schedule_sync)

    @property
    def engine_state(self) -> EngineStateCache:
        """The context's copy of the engine's state."""
        return self.context.engine_state

    @property
    def active_bindings(self) -> dict[str, ActiveBinding]:
        """The permitted bindings that can apply now, which the key bar, help and palette list."""
        role = self.engine_state.role
        return {
            key: active
            for key, active in super().active_bindings.items()
            if is_action_permitted(active.binding.id, role)
            and (
                not active.binding.action.startswith("operation(")
                or self.is_operation_applicable(active.binding.id or "")
            )
        }

    def is_operation_applicable(self, operation_name: str) -> bool:
        """Return whether to offer an operation. If not, its key shows a message instead."""
        return True

    def get_binding_state(self) -> object | None:
        """Return a value that changes whenever the enabled actions do, or None if there is none.

        The key bar checks every binding on each sync, unless this value is unchanged.
        """
        return None

    @property
    def panel_row_count(self) -> int:
        """The rows that the bars, the banner and the notifications leave for the panels."""
        banner_row_count = self.query_one(StatusBanner).row_count
        notification_row_count = self.query_one(NotificationBar).row_count
        return self.size.height - _BAR_ROW_COUNT - banner_row_count - notification_row_count

    @property
    def is_prompt_open(self) -> bool:
        """Whether a LinePrompt has replaced the key bar."""
        return self._key_bar.prompt is not None

    def compose_panels(self) -> Iterable[Widget]:
        """Return the widgets to place between the bars, from top to bottom."""
        raise NotImplementedError

    def update_panels(self) -> None:
        """Copy `engine_state` into the panels. `sync_widgets` redraws them afterwards."""

    def compose(self) -> ComposeResult:
        self._update_size_classes()
        yield TopBar()
        yield StatusBanner()
        yield from self.compose_panels()
        yield NotificationBar()
        yield self._key_bar

    def on_mount(self) -> None:
        self.engine_state.changed_signal.subscribe(self, self.handle_data_change)
        self.set_interval(1, self._update_elapsed_times)

    def on_screen_resume(self) -> None:
        self.engine_state.ensure_connected()
        self.sync_widgets()

    def on_resize(self) -> None:
        self._update_size_classes()
        self.schedule_sync()

    def _update_size_classes(self) -> None:
        # Textual's breakpoints apply only after a first frame has been drawn without them.
        is_wide = self.app.size.width >= _MIN_WIDE_COLUMNS
        is_tall = self.app.size.height >= _MIN_TALL_ROWS
        self.update_classes(
            {"-wide": is_wide, "-narrow": not is_wide, "-tall": is_tall, "-short": not is_tall}
        )

    def _update_elapsed_times(self) -> None:
        if self.engine_state.has_active_jobs:
            self.defer_sync()

    def handle_data_change(self, *_: object) -> None:
        """Schedule a sync for new data from the engine. Continuous changes share one."""
        self._sync_timer.handle_change(self.engine_state.update_interval_seconds)

    def defer_sync(self) -> None:
        """Schedule a sync no sooner than one update interval after the last one."""
        self._sync_timer.defer_sync(self.engine_state.update_interval_seconds)

    def schedule_sync(self, *_: object) -> None:
        """Call `sync_widgets` when the redraw throttle allows, if the screen is visible."""
        if is_screen_visible(self):
            self.context.redraw_throttle.schedule_redraw(self, self.sync_widgets)

    def sync_widgets(self) -> None:
        """Update and redraw every panel and bar now."""
        if not self.is_running or not self._key_bar.is_attached:
            return
        with self._sync_timer.record_sync():
            self.query_one(StatusBanner).update_height()
            self.query_one(NotificationBar).update_height()
            self.update_panels()
            for canvas in self.walk_children(Canvas):
                canvas.redraw()

    def open_line_prompt(self, prompt: LinePrompt) -> None:
        """Replace the key bar with `prompt`."""
        self._key_bar.prompt = prompt
        self._key_bar.redraw()

    def on_open_prompt(self, message: OpenPrompt) -> None:
        self.open_line_prompt(message.prompt)

    async def intercept_input(self, event: events.Event) -> bool:
        """Handle `event` before the app routes the next one, and return whether it was consumed."""
        if (prompt := self._key_bar.prompt) and self._forward_to_prompt(prompt, event):
            return True
        # Among priority bindings Textual prefers the outermost, but a panel's must override ours.
        active = isinstance(event, events.Key) and super().active_bindings.get(event.key)
        role = self.engine_state.role
        if active and not is_action_permitted(active.binding.id, role):
            label = active.binding.description
            message = f'The {role.name.lower()} role does not permit "{label}".'
            show_notification(self.app, message, is_error=True)
            return True
        if active and active.binding.priority:
            await self.app.run_action(active.binding.action, active.node)
            return True
        return False

    def _forward_to_prompt(self, prompt: LinePrompt, event: events.Event) -> bool:
        """Pass `event` to `prompt` or close it, and return whether `event` was consumed."""
        key = event.key if isinstance(event, events.Key) else None
        clicked_outside = isinstance(event, events.MouseDown) and event.y != self._key_bar.region.y
        if key in ("enter", "escape") or clicked_outside:
            self._key_bar.prompt = None
            prompt.finish_input(key == "enter" or (clicked_outside and prompt.is_incremental))
            self.sync_widgets()
            return not clicked_outside
        if not isinstance(event, events.Key | events.Paste) or key in _KEYS_BYPASSING_PROMPT:
            return False
        prompt.line_editor.handle_input(event)
        # This queues behind the keys that arrived with this one, so a burst is a single change.
        self.app.call_later(self._apply_prompt_change, prompt)
        return True

    def _apply_prompt_change(self, prompt: LinePrompt) -> None:
        if prompt is self._key_bar.prompt:
            prompt.report_change()
            self.sync_widgets()

    def action_next_panel(self) -> None:
        self.focus_next()

    def action_zoom(self) -> None:
        if self.maximized:
            self.minimize()
        elif isinstance(self.focused, Panel):
            self.maximize(self.focused, container=False)

    async def action_back(self) -> None:
        if self.maximized:
            self.minimize()
        elif len(self.app.screen_stack) > 1:
            await self.app.pop_screen()
        else:
            self.post_message(ShowPage("queue"))


class TableScreen[KeyT](BaseScreen):
    """A screen with one filterable table, above a panel that describes the cursor's row."""

    DEFAULT_CSS = """
    TableScreen TextPanel#about { height: 6; }
    TableScreen.-tall TextPanel#about { height: 9; }
    """
    FILTER_PLACEHOLDER: ClassVar[str] = ""

    def __init__(self, table: Table[KeyT]) -> None:
        super().__init__()
        self.table = table
        self.detail_panel = TextPanel("", "about", self._build_detail_lines)
        self._filter_query = ""

    def compose_panels(self) -> Iterable[Widget]:
        return self.table, self.detail_panel

    def get_search_text(self, key: KeyT) -> str:
        """Return the text that the filter searches for the row `key`."""
        raise NotImplementedError

    def describe_row(self, key: KeyT, width: int) -> tuple[str, list[StyledLine]]:
        """Return the detail panel's title and lines for the row `key`, wrapped to `width`."""
        raise NotImplementedError

    def show_rows(self, keys: list[KeyT], empty_message: str) -> None:
        """Show the `keys` that match the filter, or `empty_message` if `keys` is empty."""
        table = self.table
        query = self._filter_query
        matches = filter_items(keys, query, lambda key: self.get_search_text(key).lower())
        table.set_row_keys(table.sort_keys(matches))
        match_summary = f"{len(table.row_keys):,} of {len(keys):,}"
        table.footer_note = formatting.format_filter_status(
            self._filter_query, match_summary, len(table.marked_keys)
        )
        placeholder = "Nothing matches. Escape clears the filter." if keys else empty_message
        table.placeholder_lines = [
            formatting.make_line(line, "muted")
            for line in formatting.wrap_text(placeholder, self.size.width - 4)
        ]

    def _build_detail_lines(self, width: int) -> list[StyledLine]:
        key = self.table.current_key
        title, lines = ("", []) if key is None else self.describe_row(key, width)
        self.detail_panel.heading = formatting.make_line(title or None, "bold")
        return lines

    def on_table_cursor_moved(self) -> None:
        self.sync_widgets()

    def on_table_header_clicked(self, event: Table.HeaderClicked) -> None:
        self.table.select_sort_column(event.title)
        self._show_first_row()

    async def action_sort(self) -> None:
        await choose_sort_column(self.app, self.table, self._show_first_row)

    def action_reverse(self) -> None:
        self.table.reverse_sort_order()
        self._show_first_row()

    def _show_first_row(self) -> None:
        self.sync_widgets()
        self.table.move_cursor(0)

    def action_filter(self) -> None:
        def set_query(query: str) -> None:
            self._filter_query = query.strip()
            self.table.marked_keys.clear()

        placeholder = self.FILTER_PLACEHOLDER
        prompt = LinePrompt(
            "/", self._filter_query, set_query, placeholder=placeholder, is_incremental=True
        )
        self.open_line_prompt(prompt)

    async def action_back(self) -> None:
        if self.table.marked_keys:
            self.table.marked_keys.clear()
        elif self._filter_query:
            self._filter_query = ""
        else:
            await super().action_back()
        self.sync_widgets()
