"""Keeps the order of input events that a slow connection delivers in one burst."""

import asyncio

from textual import events
from textual.app import App

_MAX_LOOP_ITERATIONS = 100
"""A widget may itself be waiting for the app, so the app's wait must be bounded."""


class InputSequencer:
    """Delays each input event until the widgets have handled the earlier events.

    Each widget has its own message queue, so an operation's key could otherwise overtake the cursor
    movement or click that selects its target.
    """

    def __init__(self, app: App[None]) -> None:
        self._app = app
        self._is_typing = False
        self._last_press: tuple[events.MouseDown, object] | None = None
        """The last mouse button press, and the screen that received it."""
        self._is_ignoring_click = False

    async def admit_event(self, event: events.Event) -> bool:
        """Wait for the effects of earlier input, and return whether to dispatch `event`."""
        if isinstance(event, events.MouseMove):
            return True
        # Consecutive characters all go to one widget, and are faster to draw together.
        if not (self._is_typing and self._is_text_input(event)):
            await self._drain_queues()
        self._is_typing = self._is_text_input(event)
        if isinstance(event, events.MouseDown):
            self._is_ignoring_click = self._is_double_click_across_screens(event)
            if not self._is_ignoring_click:
                self._last_press = event, self._app.screen
        is_click = isinstance(event, events.MouseDown | events.MouseUp)
        return not (is_click and self._is_ignoring_click)

    def _is_text_input(self, event: events.Event) -> bool:
        if not (isinstance(event, events.Key) and event.is_printable):
            return False
        focused = self._app.focused
        return bool(focused and focused.check_consume_key(event.key, event.character))

    async def _drain_queues(self) -> None:
        app = self._app
        for _ in range(_MAX_LOOP_ITERATIONS):
            if app._next_callbacks:
                await app._flush_next_callbacks()
            elif any(widget.message_queue_size for widget in app._registry):
                await asyncio.sleep(0)
            else:
                return

    def _is_double_click_across_screens(self, event: events.MouseDown) -> bool:
        """Return whether `event` ends a double click whose first click changed the screen."""
        if self._last_press is None:
            return False
        first_press, first_screen = self._last_press
        return (
            event.time - first_press.time <= self._app.CLICK_CHAIN_TIME_THRESHOLD
            and event.screen_offset == first_press.screen_offset
            and first_screen is not self._app.screen
        )
