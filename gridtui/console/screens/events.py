"""The events screen: the log of operations, hook messages and node state changes."""

from typing import ClassVar

from textual.binding import BindingType

from gridtui.console.navigation import ShowJob
from gridtui.console.screens.base import TableScreen, build_screen_bindings
from gridtui.console.state.workers import BackgroundFetcher
from gridtui.console.text import formatting
from gridtui.console.text.formatting import StyledLine, make_line, wrap_text
from gridtui.console.widgets.table import Column, Table
from gridtui.core.events import Event, EventKind
from gridtui.protocol.requests import ListEventsRequest

_MAX_EVENT_COUNT = 2000
_MAX_DETAIL_LENGTH = 4000
_KIND_STYLES = {
    EventKind.HOOK: "error",
    EventKind.FILE: "error",
    EventKind.BLOCKED: "error",
    EventKind.REJECTED: "error",
    EventKind.LATE: "error",
    EventKind.MISSED: "error",
    EventKind.MESSAGE: "secondary",
    EventKind.NODE: "warning",
    EventKind.CONFIG: "warning",
    EventKind.ENGINE: "warning",
    EventKind.SUBMIT: "primary",
    EventKind.END: "",
}
"""Style names by event kind. The other kinds are operations, and have the accent style."""


class EventsScreen(TableScreen[Event]):
    """A table of the latest events, newest first, above the full text of the current event."""

    HELP = f"""
    The latest {_MAX_EVENT_COUNT:,} events, newest first: operations with their notes, messages from
    exec_write, failed hooks, and node state changes. "gridtui events" lists all events.
    """
    BINDINGS: ClassVar[list[BindingType]] = build_screen_bindings(
        "select filter sort back", "reverse"
    )
    FILTER_PLACEHOLDER = "cancel   alice   hook   !message"

    def __init__(self) -> None:
        columns: list[Column[Event]] = [
            Column("TIME", self._format_time, sort_key=lambda event: event.id),
            Column("KIND", _format_kind),
            Column("SUBJECT", lambda event: make_line(event.subject, "bold"), max_width=20),
            Column("OPERATOR", _format_operator, max_width=14, hide_priority=1),
            Column("MESSAGE", _format_message, min_width=30),
        ]
        super().__init__(Table("Events", "events", columns))
        self._events: list[Event] = []
        self._event_fetcher = BackgroundFetcher(self, self._handle_events)

    def update_panels(self) -> None:
        engine_state = self.engine_state
        self._event_fetcher.fetch_if_changed(
            (engine_state.last_event_id, engine_state.is_connected),
            lambda: engine_state.client.list_events(ListEventsRequest(max_count=_MAX_EVENT_COUNT)),
        )
        is_following_newest = self.table.cursor_index == 0
        self.show_rows(self._events, "No events yet.")
        if is_following_newest:
            self.table.cursor_index = 0

    def _handle_events(self, events: list[Event]) -> None:
        self._events = sorted(events, key=lambda event: -event.id)
        self.schedule_sync()

    def _format_time(self, event: Event) -> StyledLine:
        now = self.engine_state.clock()
        return make_line(formatting.format_timestamp(event.occurred_at, now), "muted")

    def get_search_text(self, key: Event) -> str:
        return f"{key.kind} {key.subject} {key.operator} {key.text} {key.note}"

    def describe_row(self, key: Event, width: int) -> tuple[str, list[StyledLine]]:
        note = f"{key.operator}: {key.note}" if key.note else ""
        lines = [make_line(text) for text in wrap_text(key.text[:_MAX_DETAIL_LENGTH], width)]
        lines += (make_line(text, "accent") for text in wrap_text(note[:_MAX_DETAIL_LENGTH], width))
        return f"{key.kind} {key.subject}", lines

    def on_table_row_selected(self) -> None:
        self.action_select()

    def action_select(self) -> None:
        """Show the job of the event at the cursor in the Jobs screen."""
        if (event := self.table.current_key) and event.job_id is not None:
            self.post_message(ShowJob(event.job_id))


def _format_kind(event: Event) -> StyledLine:
    return make_line(event.kind, _KIND_STYLES.get(event.kind, "accent"))


def _format_operator(event: Event) -> StyledLine:
    return make_line(event.operator, "muted")


def _format_message(event: Event) -> StyledLine:
    note = make_line(f'"{event.note}"' if event.note else None, "accent")
    return formatting.join_parts([note, make_line(event.text or None)])
