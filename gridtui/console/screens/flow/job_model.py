"""The state of a submitted flow's orders, which a subscription keeps current."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable

from gridtui.console.context import ContextConsumer
from gridtui.console.screens.flow.order_details import (
    format_detail,
    format_pending_transfers,
    format_resolved_values,
    format_value_lines,
)
from gridtui.console.state.engine_state import EngineStateCache, Subscription
from gridtui.console.state.workers import BackgroundFetcher
from gridtui.console.text import formatting
from gridtui.console.text.formatting import StyledLine, make_line
from gridtui.core.reporting.views import JobDetailView, JobView, StepView, SubjobView
from gridtui.core.states import (
    EXECUTING_STATES,
    FAILURE_STATES,
    LIVE_STATES,
    PENDING_STATES,
    UNSUCCESSFUL_STATES,
    SubjobState,
)
from gridtui.errors import GridtuiError
from gridtui.formats.text import format_count
from gridtui.protocol.requests import WatchRequest
from gridtui.protocol.responses import AttemptDetailView, WatchUpdate
from gridtui.specs.flow import FlowSpec, find_parent_order


class FlowJobModel:
    """The subjobs and values of each order of a submitted flow, kept current by a subscription.

    Engine calls run in workers of `owner`, and never start a stopped engine. `on_change` is called
    after each update or error.
    """

    def __init__(
        self, owner: ContextConsumer, job_id: int, on_change: Callable[[], object]
    ) -> None:
        self.job_id = job_id
        self.job: JobView | None = None
        self.spec = FlowSpec()
        self.error_message = ""
        self._owner = owner
        self._on_change = on_change
        self._subjobs_by_step: dict[int, dict[int, SubjobView]] = defaultdict(dict)
        self._steps_by_order: dict[str, list[StepView]] = {}
        self._step_count = 0
        self._inspection: AttemptDetailView | None = None
        self._detail_fetcher = BackgroundFetcher(owner, self._handle_detail, self._handle_error)
        self._inspection_fetcher = BackgroundFetcher(owner, self._handle_inspection)
        self._update_count = 0
        # The steps whose values may have changed since the last fetch.
        self._stale_step_indexes: set[int] = set()
        self._subscription: Subscription | None = None

    @property
    def _engine_state(self) -> EngineStateCache:
        return self._owner.context.engine_state

    def start_subscription(self) -> None:
        request = WatchRequest(
            job_id=self.job_id,
            detailed_job_ids=(self.job_id,),
            interval_seconds=self._engine_state.update_interval_seconds,
        )
        self._subscription = Subscription(
            self._owner,
            self._engine_state.client,
            request,
            on_changes=self._handle_update,
            on_error=self._handle_error,
        )

    def close(self) -> None:
        if self._subscription:
            self._subscription.close()

    def list_failed_orders(self) -> list[str]:
        return [
            order_id
            for order_id in self._steps_by_order
            if any(subjob.state in FAILURE_STATES for subjob in self.get_order_subjobs(order_id))
        ]

    def get_order_subjobs(self, order_id: str) -> list[SubjobView]:
        steps = self._steps_by_order.get(order_id, ())
        return [row for step in steps for row in self._subjobs_by_step.get(step.index, {}).values()]

    def get_representative_subjob(self, order_id: str) -> SubjobView | None:
        """Return the order's last subjob among those with the most severe state."""

        def get_rank(subjob: SubjobView) -> tuple[bool, int]:
            severity = formatting.STATE_SEVERITY_RANKS[subjob.state_label]
            return subjob.state is not SubjobState.SUCCEEDED, severity

        return max(reversed(self.get_order_subjobs(order_id)), key=get_rank, default=None)

    def format_order_state(self, order_id: str) -> StyledLine:
        subjob = self.get_representative_subjob(order_id)
        return formatting.format_state(subjob.state_label) if subjob else []

    def format_order_nodes(self, order_id: str) -> StyledLine:
        nodes = {row.node_name for row in self.get_order_subjobs(order_id) if row.node_name}
        label = format_count(len(nodes), "node") if len(nodes) > 1 else min(nodes, default="")
        return make_line(label)

    def format_order_duration(self, order_id: str) -> StyledLine:
        subjobs = [row for row in self.get_order_subjobs(order_id) if row.started_at is not None]
        started_at = min((row.started_at or 0 for row in subjobs), default=None)
        is_live = any(row.state in LIVE_STATES for row in subjobs)
        ended_at = None if is_live else max((row.ended_at or 0 for row in subjobs), default=None)
        now = self._engine_state.clock()
        return make_line(formatting.format_elapsed_time(started_at, ended_at, now))

    def format_status_note(self, order_id: str) -> StyledLine:
        """Return an order's state counts or, if it has one subjob, why that did not succeed."""
        subjobs = self.get_order_subjobs(order_id)
        subjob = self.get_representative_subjob(order_id)
        if len(subjobs) > 1:
            return formatting.format_state_counts(Counter(subjob.state_label for subjob in subjobs))
        if subjob and subjob.state in UNSUCCESSFUL_STATES | {SubjobState.CANCELLING}:
            return formatting.format_state_detail(subjob, "", self._engine_state.clock())
        return []

    def fetch_order_details(self, order_id: str) -> None:
        """Fetch the values and the attempt details of `order_id`, which the subscription omits."""
        steps = self._steps_by_order.get(order_id, ())
        if any(step.index in self._stale_step_indexes for step in steps):
            self._fetch_detail()
        if subjob := self.get_representative_subjob(order_id):
            # A pending subjob's explanation depends on other subjobs, so refetch on each update.
            key = subjob, subjob.state in PENDING_STATES and self._update_count
            client = self._engine_state.client
            self._inspection_fetcher.fetch_if_changed(
                key, lambda: client.inspect_subjobs(subjob.id)
            )

    def describe_order(self, order_id: str, width: int) -> list[StyledLine]:
        """Return the state explanation, command, values and output path of order `order_id`."""
        subjob = self.get_representative_subjob(order_id)
        steps = self._steps_by_order.get(order_id)
        inspection = self._inspection
        if not subjob or not steps:
            return []
        if not inspection or inspection.subjob.id != subjob.id:
            inspection = AttemptDetailView(
                subjob=subjob, explanation="", variables={}, timeline=[], report=""
            )
        step = next(step for step in steps if step.index == subjob.step_index)
        command = inspection.variables.get("task") or shlex.join(step.command)
        state = subjob.state
        needs_explanation = state not in EXECUTING_STATES and state is not SubjobState.SUCCEEDED
        explanation = inspection.explanation if needs_explanation else ""
        values = format_pending_transfers(self.spec.graph, order_id)
        values |= format_resolved_values(steps[-1].order_values)
        return [
            *format_detail("Why", explanation, width, formatting.STATE_MARKERS[state][1]),
            *format_detail("Command", command, width),
            *format_value_lines(values),
            *format_detail("Output", inspection.variables.get("out", ""), width),
        ]

    def _handle_update(self, update: WatchUpdate, is_snapshot: bool) -> None:
        """Store the changed job and subjobs. A snapshot or a new step refetches the detail."""
        self._update_count += 1
        self.error_message = ""
        self.job = next((job for job in update.jobs if job.id == self.job_id), self.job)
        subjobs = update.subjobs_by_job.get(self.job_id, [])
        if is_snapshot:
            self._subjobs_by_step.clear()
        for subjob in subjobs:
            self._subjobs_by_step[subjob.step_index][subjob.index] = subjob
            self._stale_step_indexes.add(subjob.step_index)
        if is_snapshot or any(subjob.step_index >= self._step_count for subjob in subjobs):
            self._fetch_detail()
        self._on_change()

    def _fetch_detail(self) -> None:
        self._stale_step_indexes.clear()
        self._detail_fetcher.fetch_if_changed(
            self._update_count, lambda: self._engine_state.client.get_job(str(self.job_id))
        )

    def _handle_detail(self, detail: JobDetailView) -> None:
        """Update the flow's spec from `detail`, and group the job's steps by order."""
        if detail.flow_source != self.spec.notation:
            self.spec = FlowSpec(notation=detail.flow_source)
        orders = self.spec.graph.orders
        self.job = self.job or detail.job
        self._steps_by_order = {}
        self._step_count = len(detail.steps)
        for step in detail.steps:
            order_id = step.name if step.name in orders else find_parent_order(step.name, orders)
            self._steps_by_order.setdefault(order_id, []).append(step)
        self._steps_by_order.pop("", None)
        self._on_change()

    def _handle_inspection(self, inspections: list[AttemptDetailView]) -> None:
        (self._inspection,) = inspections
        self._on_change()

    def _handle_error(self, error: GridtuiError) -> None:
        self.error_message = str(error)
        self._on_change()
