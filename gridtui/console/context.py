"""The services that all of the console's screens and widgets share."""

from dataclasses import dataclass, field
from typing import Protocol, cast

from textual.dom import DOMNode

from gridtui.console.preferences import PreferencesManager
from gridtui.console.state.engine_state import EngineStateCache
from gridtui.console.state.notifications import NotificationList
from gridtui.console.terminal.output import RedrawThrottle
from gridtui.console.themes import StyleTable


@dataclass(kw_only=True, slots=True)
class ConsoleContext:
    """The shared state and services that a widget may use."""

    engine_state: EngineStateCache
    preferences: PreferencesManager
    redraw_throttle: RedrawThrottle
    style_table: StyleTable = field(init=False)
    """Set by the app whenever a theme is applied."""
    notifications: NotificationList = field(default_factory=NotificationList)
    tip: str
    """The text of the status banner while the engine has no error."""


class _ContextProvider(Protocol):
    context: ConsoleContext


class ContextConsumer(DOMNode):
    """A mixin that gives a widget or screen the ConsoleContext of the running app."""

    @property
    def context(self) -> ConsoleContext:
        """The shared state and services."""
        return cast(_ContextProvider, self.app).context
