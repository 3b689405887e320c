"""The panes screen: the output of up to four pinned subjobs, side by side."""

import time
from collections.abc import Iterable
from functools import partial
from typing import ClassVar

from textual.binding import BindingType
from textual.containers import Horizontal
from textual.widget import Widget

from gridtui.console.navigation import ShowSubjob
from gridtui.console.screens.base import BaseScreen, build_screen_bindings
from gridtui.console.state.engine_state import MAX_PINNED_SUBJOBS
from gridtui.console.state.workers import BackgroundFetcher
from gridtui.console.text import formatting
from gridtui.console.text.formatting import StyledLine, make_line
from gridtui.console.widgets.output.pane import OutputPane
from gridtui.console.widgets.panel import TextPanel
from gridtui.core.reporting.views import SubjobView
from gridtui.protocol.responses import AttemptDetailView

_PANES_PER_ROW = 2
_EMPTY_MESSAGE = (
    f"Nothing is pinned. In Jobs, press p to pin the output of up to {MAX_PINNED_SUBJOBS} "
    "subjobs here."
)


class PinnedOutputScreen(BaseScreen):
    """A two-by-two grid of panes, each of which streams the output of one pinned subjob."""

    HELP = """
    Each pane streams one subjob's output from its node. Tab moves between the panes, z maximizes
    the focused pane, and p unpins it.
    """
    BINDINGS: ClassVar[list[BindingType]] = build_screen_bindings("select pin next-panel zoom back")

    def __init__(self) -> None:
        super().__init__()
        panes = self._panes = [OutputPane("", f"pane-{i}") for i in range(MAX_PINNED_SUBJOBS)]
        self._pane_rows = Horizontal(*panes[:_PANES_PER_ROW]), Horizontal(*panes[_PANES_PER_ROW:])
        self._empty_panel = TextPanel("Panes", "empty", _format_empty_message)
        self._subjobs: dict[str, SubjobView] = {}
        self._detail_fetchers = [BackgroundFetcher(self, self._handle_details) for _ in panes]

    def compose_panels(self) -> Iterable[Widget]:
        return self._empty_panel, *self._pane_rows

    def update_panels(self) -> None:
        pinned_ids = self.engine_state.pinned_subjob_ids
        self._empty_panel.display = not pinned_ids
        for index, pane_row in enumerate(self._pane_rows):
            pane_row.display = len(pinned_ids) > _PANES_PER_ROW * index
        for index, pane in enumerate(self._panes):
            pane.display = index < len(pinned_ids)
            if pane.display:
                self._update_pane(index, pinned_ids[index])
            else:
                pane.show_output(None)
        if pinned_ids and self._focused_subjob_id is None:
            self.set_focus(self._panes[0])

    def _update_pane(self, index: int, subjob_id: str) -> None:
        engine_state = self.engine_state
        subjob = self._subjobs.get(subjob_id)
        self._panes[index].show_output(subjob)
        state = formatting.format_state(subjob.state_label) if subjob else []
        self._panes[index].heading = formatting.join_parts([make_line(subjob_id, "bold"), state])
        second = int(time.monotonic()) if engine_state.has_active_jobs else None
        fetch = partial(engine_state.client.inspect_subjobs, subjob_id)
        key = subjob_id, engine_state.version, second
        self._detail_fetchers[index].fetch_if_changed(key, fetch)

    def _handle_details(self, details: list[AttemptDetailView]) -> None:
        self._subjobs[details[0].subjob.id] = details[0].subjob
        self.schedule_sync()

    @property
    def _focused_subjob_id(self) -> str | None:
        pairs = zip(self.engine_state.pinned_subjob_ids, self._panes, strict=False)
        return next((subjob_id for subjob_id, pane in pairs if pane is self.focused), None)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action not in ("pin", "select") or self._focused_subjob_id is not None

    def action_pin(self) -> None:
        """Unpin the subjob of the focused pane."""
        self.minimize()
        if subjob_id := self._focused_subjob_id:
            self.engine_state.toggle_pin(subjob_id)

    def action_select(self) -> None:
        """Open the subjob screen on the subjob of the focused pane."""
        if subjob_id := self._focused_subjob_id:
            self.post_message(ShowSubjob(subjob_id))


def _format_empty_message(width: int) -> list[StyledLine]:
    return [make_line(text, "muted") for text in formatting.wrap_text(_EMPTY_MESSAGE, width)]
