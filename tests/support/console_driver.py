"""Runs a headless console, presses its keys and waits for its screen's text."""

import asyncio
import contextlib
import time

from textual import events
from textual._context import visible_screen_stack
from textual.keys import _character_to_key, key_to_character

_WAIT_TIMEOUT_SECONDS = 30


def get_screen_text(app):
    """Return the rows of the app's current screen, joined by newlines."""
    background_screens = app._background_screens.copy()
    token = visible_screen_stack.set(background_screens)
    try:
        return "\n".join(strip.text for strip in app.screen._compositor.render_strips())
    finally:
        visible_screen_stack.reset(token)


async def wait_until(pilot, predicate, description="the condition"):
    """Let the app run until `predicate()` is true, or fail with the screen's text on timeout."""
    deadline = time.monotonic() + _WAIT_TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline, (
            f"timed out waiting for {description}:\n{get_screen_text(pilot.app)}"
        )
        await asyncio.sleep(0.01)


async def wait_for_text(pilot, *texts):
    """Let the app run until its screen contains all `texts`."""
    await wait_until(
        pilot, lambda: all(text in get_screen_text(pilot.app) for text in texts), texts
    )


async def type_keys(pilot, *keys):
    """Press `keys`. Pilot.press waits for an idle processor, which a busy machine never has."""
    for key in keys:
        if len(key) == 1:
            pilot.app.post_message(events.Key(_character_to_key(key), key))
        else:
            pilot.app.post_message(events.Key(key, key_to_character(key)))
        await pilot.pause(0.01)


@contextlib.asynccontextmanager
async def run_console(engine, size=(80, 24), initial_texts=("STORE001", "─ Failures"), **options):
    """Run a headless console on `engine`, and yield its pilot once it shows `initial_texts`."""
    async with engine.create_console(**options).run_test(size=size, notifications=True) as pilot:
        await wait_for_text(pilot, *initial_texts)
        yield pilot
