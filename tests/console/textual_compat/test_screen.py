"""Workarounds in the base class of every screen."""

from textual import events
from textual.app import App
from textual.widgets import Static

from gridtui.console.textual_compat.screen import CompatScreen
from tests.support.console_driver import wait_for_text


async def test_click_on_widget_that_was_just_removed_is_ignored(monkeypatch):
    async with App().run_test() as pilot:
        await pilot.app.push_screen(screen := CompatScreen())
        await screen.mount(toast := Static("Saved."))
        await wait_for_text(pilot, "Saved.")
        # The screen's map has the widget until the next layout, as when a toast expires.
        monkeypatch.setattr(screen, "_refresh_layout", lambda *_, **__: None)
        await toast.remove()
        assert screen.get_widget_at(1, 0)[0] is toast
        await pilot.app.on_event(events.MouseDown(None, 1, 0, 0, 0, 1, False, False, False))
