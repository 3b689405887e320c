"""The flow screen: a flow's notation above its tree, with the selected order beside the tree."""

from collections.abc import Iterable
from typing import ClassVar, Self

from textual.binding import BindingType
from textual.geometry import Region
from textual.widget import Widget

from gridtui.client.api import EngineClient
from gridtui.console.screens.base import BaseScreen, build_screen_bindings
from gridtui.console.screens.flow.edit_view import FlowEditView
from gridtui.console.screens.flow.job_view import FlowJobView


class FlowScreen(BaseScreen):
    """A screen that shows the submitted flow `job_id`, or edits a new flow if it is None."""

    HELP = (
        "Stages are numbered down the left, and a bracket holds orders that run side by side. "
        "└→ leads to a branch, < marks a wait, and c ← A:a is a transfer.\n\n"
        "A>B runs B after A, and B,C side by side. E<J>I makes I wait for J too. +D>G is a branch "
        "from D. D(A:a:c) sets c of D to a of A. !Z runs last, whatever happened.\n\n"
        'The orders follow the notation as JSON: {"A": {"class": "a.sh", "kv": {"day": "1"}}}. '
        "Running a flow with missing orders inserts a skeleton for them. "
        "The text is kept until you clear it, even if you quit or the connection drops."
    )
    BINDINGS: ClassVar[list[BindingType]] = build_screen_bindings("next-panel back")
    AUTO_FOCUS = "FlowTextArea, FlowTreeTable"
    DEFAULT_CSS = """
    FlowScreen #notation, FlowScreen #problems { height: 3; max-height: 30%; }
    FlowScreen #below { layout: horizontal; }
    FlowScreen #tree { width: 3fr; }
    FlowScreen #details { width: 2fr; }
    FlowScreen #output { display: none; }
    FlowScreen .-has-failure #output { display: block; }
    FlowScreen .-has-failure #order { max-height: 14; }
    FlowScreen.-narrow FlowJobView #below { layout: vertical; }
    FlowScreen.-narrow FlowJobView #tree { width: 1fr; }
    FlowScreen.-narrow FlowJobView #details { width: 1fr; height: 28%; min-height: 5; }
    FlowScreen.-narrow .-has-failure #below #details { height: 50%; }
    FlowScreen.-wide #tree { width: 4fr; }
    FlowScreen.-wide .-has-failure #tree { width: 3fr; }
    FlowScreen.-short #notation { display: none; }
    """

    def __init__(self, client: EngineClient, job_id: int | None = None) -> None:
        super().__init__()
        self.flow_view: FlowEditView | FlowJobView
        if job_id is None:
            self.flow_view = FlowEditView(client, self.sync_widgets)
        else:
            self.flow_view = FlowJobView(job_id, self.schedule_sync)

    def compose_panels(self) -> Iterable[Widget]:
        return [self.flow_view]

    def update_panels(self) -> None:
        self.flow_view.update_panels()

    def is_operation_applicable(self, operation_name: str) -> bool:
        view = self.flow_view
        return isinstance(view, FlowJobView) and bool(view.get_targets(operation_name).ids)

    def on_table_cursor_moved(self) -> None:
        self.sync_widgets()

    def refresh(self, *regions: Region, **options: bool) -> Self:
        # Textual passes regions when the screen beneath changes, and then repaints this whole one.
        return self if regions else super().refresh(**options)
