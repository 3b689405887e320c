"""A console app that only runs the editor, and a driver that sends it input."""

import asyncio

from textual import events

from gridtui.client.api import EngineClient
from gridtui.console.app import ConsoleApp
from tests.support.console_driver import get_screen_text


class EditorTestApp(ConsoleApp):
    """A console that opens `path` in the editor, and records submissions and notifications."""

    def __init__(self, path):
        super().__init__(
            EngineClient(autostart=False), EngineClient(autostart=False), path=str(path)
        )
        self.submitted_paths = []
        self.notification_messages = []

    async def _open_editor(self, path, on_close):
        await super()._open_editor(path, on_close)
        self.editor_screen = self.screen_stack[1]

    async def action_show_page(self, page):
        pass

    async def action_new_job(self, path=""):
        self.submitted_paths.append(path)

    def notify(self, message, **options):
        self.notification_messages.append(message)
        super().notify(message, **options)


class EditorDriver:
    """Sends input to an open editor, and reads its buffer and its screen."""

    def __init__(self, pilot, path):
        self.pilot = pilot
        self.app = pilot.app
        self.path = path

    @property
    def buffer_bytes(self):
        return b"".join(self.app.editor_screen.edit_session.buffer.lines)

    @property
    def screen_text(self):
        return get_screen_text(self.app)

    async def press_keys(self, *keys):
        """Send `keys` in one burst, as a slow connection delivers them."""
        for key in keys:
            self.app.post_message(events.Key(key, key if len(key) == 1 else None))
        await self.wait_until_idle()

    async def paste_text(self, text):
        self.app.post_message(events.Paste(text))
        await self.wait_until_idle()

    async def wait_until_idle(self):
        # At each node that keys pass through, a callback runs after all queued keys.
        for node in (self.app, *getattr(self.app.focused, "ancestors_with_self", ())):
            processed = asyncio.Event()
            if node.call_later(processed.set):
                while node.is_running and not processed.is_set():
                    await asyncio.sleep(0.001)
        await self.pilot.pause()

    async def wait_for_text(self, text):
        async with asyncio.timeout(30):
            while text not in self.screen_text:
                await self.pilot.pause(0.02)
