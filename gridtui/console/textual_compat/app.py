"""An app base class that connects Textual to TerminalDriver."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from rich.console import RenderableType
from rich.text import Text
from textual._compositor import ChopsUpdate, LayoutUpdate
from textual.app import App
from textual.screen import Screen

from gridtui.console.textual_compat.driver import TerminalDriver
from gridtui.formats.text import escape_unprintable


class CompatApp(App[None]):
    """An app that sends only changed cells to the terminal, and prints no locals on a crash."""

    def __init__(self, *, ansi_color: bool | None) -> None:
        super().__init__(TerminalDriver, ansi_color=ansi_color)

    def is_alt_sequence(self, character: str) -> bool:
        """Return whether escape directly followed by `character` is one alt key, not two keys."""
        return False

    def get_sent_bytes(self) -> int:
        """Return the number of bytes written to the terminal, which is 0 in headless mode."""
        return self._driver.sent_bytes if isinstance(self._driver, TerminalDriver) else 0

    def action_redraw(self) -> None:
        """Send every cell to the terminal again."""
        if isinstance(self._driver, TerminalDriver):
            self._driver.repaint_screen()

    @contextmanager
    def release_terminal(self) -> Iterator[None]:
        """Leave the terminal to a child process while the event loop runs, and then repaint."""
        driver = self._driver
        if not isinstance(driver, TerminalDriver):
            yield
            return
        with self.suspend():
            driver.is_released = True
            try:
                yield
            finally:
                driver.is_released = False
        driver.repaint_screen()

    def _display(self, screen: Screen[object], renderable: RenderableType | None) -> None:
        driver = self._driver
        if isinstance(driver, TerminalDriver) and isinstance(
            renderable, LayoutUpdate | ChopsUpdate
        ):
            renderable = cast(RenderableType, driver.wrap_update(renderable))
        super()._display(screen, renderable)

    def _fatal_error(self) -> None:
        # Textual's report prints every local variable, and one may be a password.
        self.panic(Text(escape_unprintable(traceback.format_exc())))
