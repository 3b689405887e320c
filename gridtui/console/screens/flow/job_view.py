"""The flow screen's job view: a submitted flow's tree with each order's state, node and time."""

from collections.abc import Callable
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType

from gridtui.console.actions import CONTROL_ACTIONS, build_bindings
from gridtui.console.dialogs.operation import confirm_and_run_operation
from gridtui.console.navigation import OpenShell, ShowSubjob
from gridtui.console.screens.flow.base_view import BaseFlowView, FlowTreeTable, set_panel_height
from gridtui.console.screens.flow.job_model import FlowJobModel
from gridtui.console.state.applicability import applies_to_job, applies_to_subjob
from gridtui.console.state.operations import OperationTargets
from gridtui.console.text import formatting
from gridtui.console.text.formatting import StyledLine, join_parts, make_line
from gridtui.console.widgets.output.pane import OutputPane
from gridtui.console.widgets.panel import TextPanel
from gridtui.core.plan import JobKind

_MAX_NOTATION_LENGTH = 2000


class FlowJobView(BaseFlowView):
    """The view that shows a submitted flow's live tree and runs operations on its orders.

    `on_change` is called when the job has changed, and should schedule `update_panels`.
    """

    BINDINGS: ClassVar[list[BindingType]] = [
        *build_bindings("open failure", prefix="flow."),
        *build_bindings("cancel rerun", "kill hold release accept reload move note"),
        *build_bindings("", CONTROL_ACTIONS),
    ]

    def __init__(self, job_id: int, on_change: Callable[[], object]) -> None:
        self._model = model = FlowJobModel(self, job_id, on_change)
        columns = [
            ("State", model.format_order_state),
            ("Node", model.format_order_nodes),
            ("Time", model.format_order_duration),
        ]
        self._output_pane = OutputPane("Output", "output")
        super().__init__(FlowTreeTable(columns, model.format_status_note), self._output_pane)
        self._displayed_spec = model.spec
        self._notation_panel = TextPanel("Notation", "notation", self._format_notation)

    def compose(self) -> ComposeResult:
        yield from (self._notation_panel, self.tree_container)

    def on_mount(self) -> None:
        self._model.start_subscription()

    def on_unmount(self) -> None:
        self._model.close()

    def describe_order(self, order_id: str, width: int) -> list[StyledLine]:
        return self._model.describe_order(order_id, width)

    def update_panels(self) -> None:
        model = self._model
        if model.spec is not self._displayed_spec:
            self._displayed_spec = model.spec
            self.flow_tree.set_graph(model.spec.graph)
        if job := model.job:
            now = self.context.engine_state.clock()
            elapsed = formatting.format_elapsed_time(job.started_at, job.ended_at, now)
            name = make_line(f"Job {job.id} {job.name}", "bold")
            self.flow_tree.heading = join_parts([name, formatting.format_state(job.state_label)])
            counts = formatting.format_job_counts(job)
            self.flow_tree.header_note = join_parts([counts, make_line(elapsed or None)])
        is_other_kind = job and job.kind is not JobKind.FLOW
        placeholder = "This job is not a flow." if is_other_kind else ""
        self.flow_tree.placeholder_lines = [make_line(model.error_message or placeholder, "muted")]
        line_count = len(self._format_notation(self.screen.size.width - 4))
        set_panel_height(self._notation_panel, min(3, line_count) or 1)
        model.fetch_order_details(self.flow_tree.current_order_id)
        self._show_failed_output()
        super().update_panels()

    def _show_failed_output(self) -> None:
        """Show the output of the order at the cursor if it failed, or else of the first failure."""
        failed_ids = self._model.list_failed_orders()
        order_id = self.flow_tree.current_order_id
        if order_id not in failed_ids:
            order_id = next(iter(failed_ids), "")
        self.set_class(bool(order_id), "-has-failure")
        self._output_pane.show_output(self._model.get_representative_subjob(order_id))

    def _format_notation(self, width: int) -> list[StyledLine]:
        notation = " ".join(self._model.spec.notation[:_MAX_NOTATION_LENGTH].split())
        return [[(part, "")] for part in formatting.wrap_text(notation, width)]

    def on_table_row_selected(self) -> None:
        self.action_open()

    def action_open(self) -> None:
        if subjob := self._model.get_representative_subjob(self.flow_tree.current_order_id):
            self.post_message(ShowSubjob(subjob.id))

    def action_shell(self) -> None:
        if subjob := self._model.get_representative_subjob(self.flow_tree.current_order_id):
            self.post_message(OpenShell(subjob.id))

    def action_failure(self) -> None:
        self.flow_tree.select_first_order(self._model.list_failed_orders())

    def get_targets(self, operation_name: str) -> OperationTargets:
        """Return the applicable subjobs of the current order, or the job for a rerun or reload."""
        if operation_name in ("rerun", "reload"):
            job = self._model.job
            job_ids = [str(job.id)] if job and applies_to_job(operation_name, job) else []
            return OperationTargets("job", job_ids)
        subjobs = self._model.get_order_subjobs(self.flow_tree.current_order_id)
        subjob_ids = [row.id for row in subjobs if applies_to_subjob(operation_name, row)]
        return OperationTargets("subjob", subjob_ids)

    async def action_operation(self, operation_name: str) -> None:
        """Confirm an operation, such as "cancel", and run it on its targets."""
        await confirm_and_run_operation(self, operation_name, self.get_targets(operation_name))
