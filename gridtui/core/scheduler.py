"""The core's interface to the engine: event methods in, effects out."""

from collections.abc import Callable, Container, Iterable

from msgspec import structs

from gridtui.config.schema import Config
from gridtui.config.settings import LOCAL_NAME
from gridtui.core.events import EventKind, NotificationTrigger
from gridtui.core.lifecycle import (
    attempt_transitions,
    blocked_jobs,
    dispatcher,
    job_start,
    job_transitions,
    job_waits,
    monitoring,
    node_health,
    node_transitions,
    slot_lending,
    step_transitions,
    suspensions,
)
from gridtui.core.model import Attempt, AttemptOutcome, Blockage, Job, Node, PoolLocation, Step
from gridtui.core.operations import recovery
from gridtui.core.operations.apply import apply_operation
from gridtui.core.operations.request import OperationRequest
from gridtui.core.plan import JobPlan, SubjobSpec, Submitter
from gridtui.core.scheduling import start_conditions
from gridtui.core.scheduling.scheduler_state import Effects, SchedulerState
from gridtui.core.selection import Selection
from gridtui.core.states import TRANSFER_STATES, SubjobState
from gridtui.core.usage import Forecast
from gridtui.runner.shared.protocol import AttemptSample, NodeUsageReport

_MAX_FILE_WARNINGS = 4


class Scheduler:
    """Owns the SchedulerState, and changes it in response to events.

    The engine reports each event by calling a `handle_*` method with the current time, `now`. It
    then calls `advance_time` and `dispatch_subjobs`, commits `state.effects` to the store, and
    takes and performs those effects. It reads `state`, and never modifies it.
    """

    def __init__(
        self, config: Config, now: float, on_event: Callable[[], None] = lambda: None
    ) -> None:
        """Create an empty scheduler. `on_event` is called for each event, to request a dispatch."""
        self.state = SchedulerState(config, now)
        self._on_event = on_event

    def _begin_event(self, now: float) -> SchedulerState:
        self.state.now = now
        self._on_event()
        return self.state

    # The main loop

    def advance_time(self, now: float) -> None:
        """Run the timers that are due: retry delays, deadlines, node waits and node faults."""
        self.state.advance_time(now)

    def dispatch_subjobs(self) -> None:
        """Create an attempt for each queued subjob that can start."""
        state = self.state
        job_start.start_ready_jobs(state)
        dispatcher.dispatch_subjobs(state)
        # Dispatching may skip the last subjobs of a job that others wait for.
        if state.jobs_to_check or state.nodes_to_prefetch or state.is_dispatch_incomplete:
            self._on_event()

    def update_blocked_jobs(self) -> None:
        """Recompute which jobs are blocked. Call this after dispatching, before each commit."""
        blocked_jobs.update_blocked_jobs(self.state)
        job_waits.update_wait_periods(self.state)

    def handle_store_error(self, now: float, error_message: str) -> None:
        """Record why a commit failed. An empty `error_message` means that one succeeded again."""
        state = self._begin_event(now)
        state.store_error = error_message
        state.has_stale_blockages = True

    def take_effects(self) -> Effects:
        """Return the accumulated effects, once they are committed, and start a new set."""
        effects, self.state.effects = self.state.effects, Effects()
        return effects

    def take_connection_requests(self) -> list[Node]:
        """Return and clear the nodes to connect, which need not wait for a commit."""
        nodes = list(self.state.effects.nodes_to_connect)
        self.state.effects.nodes_to_connect.clear()
        return nodes

    def take_notifications(self) -> list[tuple[Job, NotificationTrigger]]:
        """Return and clear the queued notifications, which the next commit must store."""
        notifications, self.state.effects.notifications = self.state.effects.notifications, []
        return notifications

    def handle_config_changed(self, now: float, config: Config) -> None:
        node_transitions.apply_config(self._begin_event(now), config)

    def handle_clock_stepped(self, now: float, step_seconds: float) -> None:
        """Keep the timers' remaining delays after the clock steps. No job may have started."""
        state = self._begin_event(now)
        state.shift_timers(step_seconds)
        for job in state.active_jobs.values():
            job_start.begin_waiting(state, job)

    def record_event(
        self,
        now: float,
        kind: EventKind,
        job: Job | None,
        subject: str,
        text: str,
        operator: str = "",
        note: str = "",
    ) -> None:
        """Add an entry to the event log, for something that changes no state."""
        self._begin_event(now).record_event(kind, job, subject, text, operator, note)

    # Restoring from the store

    def restore_counters(self, last_job_id: int, last_attempt_id: int, last_event_id: int) -> None:
        self.state.last_job_id = last_job_id
        self.state.last_attempt_id = last_attempt_id
        self.state.last_event_id = last_event_id

    def restore_node(
        self, name: str, drain_reason: str, has_abandoned_attempts: bool, last_connected_at: float
    ) -> None:
        node = self.state.get_or_create_node(name)
        node.drain_reason = drain_reason
        node.has_abandoned_attempts = has_abandoned_attempts
        node.last_connected_at = last_connected_at
        if has_abandoned_attempts:
            self.state.request_connection(node)

    def restore_job(self, job: Job) -> None:
        """Rebuild the graph of a job loaded from the store, and activate it if it has not ended."""
        if job.status.ended_at is None:
            job_transitions.restore_job(self.state, job)
        else:
            step_transitions.rebuild_step_graph(self.state, job)

    def handle_engine_restarted(self, now: float, stopped_at: float) -> None:
        """Record that the restored jobs have had no engine since `stopped_at`."""
        job_waits.record_engine_downtime(self._begin_event(now), stopped_at)

    def handle_job_quarantined(
        self, now: float, placeholder: Job, cause: str, node_names_by_attempt: dict[int, str]
    ) -> None:
        """Activate the placeholder of a job that cannot be loaded, and keep its live attempts."""
        recovery.quarantine_job(self._begin_event(now), placeholder, cause, node_names_by_attempt)

    def handle_placeholder_cancelled(self, now: float, placeholder: Job) -> None:
        """Have the live attempts of a quarantined job killed."""
        recovery.abandon_quarantined_attempts(self._begin_event(now), placeholder)

    def handle_crash_loop(self, now: float, crash_count: int, causing_job: Job | None) -> None:
        """Notify the active jobs that the engine keeps crashing, and hold `causing_job`."""
        recovery.report_crash_loop(self._begin_event(now), crash_count, causing_job)

    # Jobs

    def prepare_job(self, plan: JobPlan, submitter: Submitter) -> Job:
        """Build the next job, so that it can be stored before `handle_job_submitted`.

        Raises:
            InvalidInputError: The job needs more than its nodes have.
        """
        return job_transitions.prepare_job(self.state, plan, submitter)

    def handle_job_submitted(self, now: float, job: Job) -> None:
        job_transitions.admit_job(self._begin_event(now), job)

    def handle_operation(
        self, now: float, request: OperationRequest, selections: list[Selection]
    ) -> list[str]:
        """Apply an operator's operation, and return a line of confirmation for each job.

        Raises:
            InvalidInputError: The operation does not apply to a selection. Nothing has changed.
        """
        return apply_operation(self._begin_event(now), request, selections)

    def handle_file_ready(self, now: float, path: str) -> None:
        """Record that a file in `state.file_waiters` exists, and has stopped changing."""
        start_conditions.record_file_ready(self._begin_event(now), path)

    def handle_unscheduled_runs(self, now: float, runs: set[tuple[str, str]]) -> None:
        """Set `state.unscheduled_runs`, which blocks the jobs that depend on those runs."""
        if changed := runs ^ self.state.unscheduled_runs:
            state = self._begin_event(now)
            state.unscheduled_runs = runs
            for key in changed:
                state.jobs_to_check |= state.dependents.get(key, {})

    def handle_placement_printed(
        self, now: float, step: Step, specs: tuple[SubjobSpec, ...]
    ) -> None:
        """Add the subjobs that start program `step` printed, before its attempt ends."""
        job_transitions.generate_subjobs(self._begin_event(now), step, specs)

    def handle_placement_rejected(self, now: float, job: Job, exit_code: int) -> None:
        """Record the exit code for a start program's invalid output, before its attempt ends."""
        self._begin_event(now)
        job.status.rejection_exit_code = exit_code

    def handle_rounds_announced(self, now: float, step: Step, round_sizes: list[int]) -> None:
        """Add the rounds that probe `step` announced, before its attempt ends."""
        job_transitions.generate_rounds(self._begin_event(now), step, round_sizes)

    # Nodes

    def register_node(self, name: str) -> Node:
        """Return the node called `name`, adding it if it is new."""
        return self.state.get_or_create_node(name)

    def register_configured_nodes(self) -> None:
        """Add every node that the configuration names."""
        config = self.state.config
        queue_nodes = (name for queue in config.queues.values() for name in queue.nodes)
        for name in [LOCAL_NAME, *config.nodes, *queue_nodes]:
            self.state.get_or_create_node(name)

    def handle_connection_requested(self, now: float, node: Node) -> None:
        self._begin_event(now).request_connection(node)

    def handle_node_connected(
        self,
        now: float,
        node: Node,
        *,
        journal_id: str,
        cpu_count: int,
        memory_bytes: int = 0,
        known_attempt_ids: set[int],
        started_attempt_ids: Container[int] = (),
        damage_message: str = "",
    ) -> set[int]:
        """Mark `node` as up, and reconcile its attempts with its runner's journal.

        Args:
            now: The current time.
            node: The node whose runner has sent its Hello.
            journal_id: Identifies the runner's journal generation and the node's boot.
            cpu_count: The node's slot count, unless the configuration sets one.
            memory_bytes: The node's memory, unless the configuration sets it.
            known_attempt_ids: The attempts that the runner has.
            started_attempt_ids: The attempts whose command was reported as started earlier.
            damage_message: Why the runner's journal lost records, if it did.

        Returns:
            The orphans: attempts that the runner has, but that have ended here, as by a give-up.
        """
        state = self._begin_event(now)
        orphan_ids = known_attempt_ids - state.live_attempts.keys()
        # The node stays needed until its abandoned attempts are seen to end.
        node.has_abandoned_attempts = node.has_abandoned_attempts and bool(orphan_ids)
        if damage_message and journal_id != node.journal_id:
            text = f"has lost records of its subjobs. {damage_message}"
            state.record_event(EventKind.NODE, None, node.name, text)
        node_transitions.mark_node_up(state, node, journal_id, cpu_count, memory_bytes)
        node_transitions.reconcile_attempts(
            state, node, known_attempt_ids, started_attempt_ids, damage_message
        )
        return orphan_ids

    def handle_gpus_discovered(
        self, now: float, node: Node, gpu_ids: tuple[str, ...], error_message: str = ""
    ) -> None:
        """Record the devices that the runner of `node` found, and any error in listing them."""
        state = self._begin_event(now)
        node_transitions.record_discovered_gpus(state, node, gpu_ids, error_message)

    def handle_orphans_ended(self, now: float, node: Node) -> None:
        """Record that the last orphan that `handle_node_connected` returned has ended."""
        if node.has_abandoned_attempts:
            node.has_abandoned_attempts = False
            self._begin_event(now).effects.dirty_nodes[node] = None

    def handle_node_disconnected(self, now: float, node: Node, reason: str) -> None:
        """Record that a connection to `node` failed or was lost."""
        node_transitions.mark_node_down(self._begin_event(now), node, reason)

    def handle_reconnect_scheduled(self, now: float, node: Node) -> None:
        """Record that the engine will retry `node` after a delay, provided that work needs it."""
        node.is_reconnecting = self._begin_event(now).is_node_needed(node)

    def handle_reconnect_stopped(self, now: float, node: Node) -> None:
        """Record that the engine no longer retries `node`, so that new work requests it again."""
        node.is_reconnecting = False
        self._begin_event(now).mark_node_changed(node)

    def handle_login_backoff(self, now: float) -> None:
        """Delete empty ready queues, so that the next job retries a failed login at once."""
        self._begin_event(now).ready_queues.invalidate_target_nodes()

    def handle_connection_closed(self, now: float, node: Node) -> None:
        """Record that the engine closed the connection to `node` on purpose."""
        node_transitions.mark_node_idle(self._begin_event(now), node)

    def handle_node_settings_changed(self, now: float, node: Node, *, is_busy: bool) -> None:
        """Pause a busy node whose settings or runner are outdated, or let an idle one reconnect."""
        state = self._begin_event(now)
        if is_busy:
            node.pause_reason = (
                "its settings or gridtui's version changed, and it reconnects when its subjobs end"
            )
            return
        node.pause_reason = ""
        state.mark_node_changed(node)
        if state.is_node_needed(node):
            state.request_connection(node)

    def handle_node_drained(self, now: float, node: Node, reason: str) -> None:
        """Drain `node` for an operator, or resume it if `reason` is empty."""
        node_transitions.set_node_drained(self._begin_event(now), node, reason)

    def handle_node_probed(self, now: float, node: Node, *, is_healthy: bool) -> None:
        """Record the result of the probe that `Effects.nodes_to_probe` requested."""
        node_health.record_probe_result(self._begin_event(now), node, is_healthy=is_healthy)

    def handle_round_trip_measured(self, now: float, node: Node, seconds: float) -> None:
        node.round_trip_seconds = seconds
        self._begin_event(now).effects.nodes_with_usage_change[node] = None

    def handle_load_average(self, now: float, node: Node, load_average: float) -> None:
        if node.load_average != load_average:
            node.load_average = load_average
            self._begin_event(now).effects.nodes_with_usage_change[node] = None

    # Attempts. Each method takes a live attempt, unless it says otherwise.

    def handle_attempt_progress(
        self,
        now: float,
        attempt: Attempt,
        new_state: SubjobState,
        started_at: float,
        kill_at: float | None = None,
        wait_reason: str = "",
    ) -> None:
        """Record that `attempt` is PREPARING, RUNNING or FINISHING, and when SIGKILL is due.

        `wait_reason` says what it waits for on its node, such as a free file descriptor.
        """
        attempt_transitions.record_attempt_progress(
            self._begin_event(now), attempt, new_state, started_at, kill_at, wait_reason
        )

    def handle_sigkill_sent(self, attempt: Attempt) -> None:
        """Record an operator's SIGKILL, so that a lack of memory is not given as the cause."""
        attempt.is_killed_by_operator = True

    def handle_suspension_reported(self, now: float, attempt: Attempt, is_suspended: bool) -> None:
        """Record whether the processes of `attempt` are stopped. Call this before its progress."""
        suspensions.record_reported_suspension(self._begin_event(now), attempt, is_suspended)

    def handle_attempt_message(
        self, now: float, attempt: Attempt, sequence_number: int, kind: EventKind, text: str
    ) -> None:
        """Record an attempt's message as an event, unless it is a retransmission."""
        if sequence_number > attempt.message_count:
            state, subjob = self._begin_event(now), attempt.subjob
            attempt.message_count = sequence_number
            state.effects.dirty_subjobs[subjob] = None
            job = subjob.step.job
            state.record_event(kind, job, subjob.id, text)
            if kind is EventKind.FILE and len(job.status.file_warnings) < _MAX_FILE_WARNINGS:
                job.status.file_warnings.append(f"{subjob.id}: {text}")
                state.effects.dirty_jobs[job] = None

    def handle_stdin_consumed(self, now: float, attempt: Attempt) -> None:
        """Record that an attempt has read forwarded input, so that it is not repeated."""
        job = attempt.subjob.step.job
        if not job.status.stdin_attempt_number:
            job.status.stdin_attempt_number = attempt.number
            self._begin_event(now).effects.dirty_jobs[job] = None

    def handle_attempt_returned(
        self, now: float, attempt: Attempt, error_message: str = "", *, is_node_fault: bool = True
    ) -> None:
        """Requeue an attempt that never started.

        With `error_message`, its node is drained until that error ends. If the error concerns only
        the job's own paths, and so is no `is_node_fault`, the node is only excluded for its step.
        """
        state = self._begin_event(now)
        if error_message:
            node_health.record_returned_attempt(
                state, attempt, error_message, is_node_fault=is_node_fault
            )
        attempt_transitions.requeue_attempt(state, attempt)

    def handle_attempt_ended(self, now: float, attempt: Attempt, outcome: AttemptOutcome) -> None:
        attempt_transitions.finish_attempt(self._begin_event(now), attempt, outcome)

    def handle_attempts_blocked(
        self, now: float, attempts: Iterable[Attempt], blockage: Blockage | None
    ) -> None:
        """Record that `attempts` are blocked. None, or the report of a new phase, undoes it."""
        state = self._begin_event(now)
        for attempt in attempts:
            attempt_transitions.set_attempt_blockage(state, attempt, blockage)

    def handle_wait_started(self, now: float, attempt: Attempt, job: Job) -> None:
        """Lend the slots of `attempt` to `job`, for which one of its processes waits."""
        slot_lending.start_loan(self._begin_event(now), attempt, job)

    def handle_wait_ended(self, now: float, attempt: Attempt, job: Job) -> None:
        """Undo one `handle_wait_started`. `attempt` may have ended."""
        slot_lending.end_loan(self._begin_event(now), attempt, job)

    def handle_transfer_progress(self, now: float, attempt: Attempt, text: str) -> None:
        """Show `text` as the reason of a subjob that is transferring files. "" clears it."""
        subjob = attempt.subjob
        if attempt.ended_at is None and subjob.state in TRANSFER_STATES and subjob.reason != text:
            self._begin_event(now).transition_subjob(subjob, subjob.state, text)
            subjob.step.job.transferring_subjob = subjob if text else None

    # Monitoring

    def handle_attempt_sampled(self, now: float, attempt: Attempt, sample: AttemptSample) -> None:
        monitoring.record_attempt_sample(self._begin_event(now), attempt, sample)

    def handle_node_sampled(self, now: float, node: Node, report: NodeUsageReport) -> None:
        monitoring.record_node_sample(self._begin_event(now), node, report)

    def handle_forecast(
        self, now: float, job: Job, forecast: Forecast, attempts: list[Attempt]
    ) -> None:
        """Record the forecast of `job`, and find the stragglers among its started `attempts`."""
        if job.status.ended_at is None:
            monitoring.record_forecast(self._begin_event(now), job, forecast, attempts)

    # Batch queues

    def is_start_blocked(self, attempt: Attempt) -> bool:
        """Return whether a revoked attempt must not start, rather than just having a lower rank."""
        return attempt.is_outdated or step_transitions.is_start_blocked(attempt.subjob)

    def handle_batch_assigned(
        self, now: float, attempts: Iterable[Attempt], location: PoolLocation
    ) -> None:
        """Record the pool that will offer `attempts` to batch jobs, after the next commit."""
        state = self._begin_event(now)
        for attempt in attempts:
            attempt.location = location
            state.effects.dirty_subjobs[attempt.subjob] = None

    def handle_batch_started(self, now: float, attempts: Iterable[Attempt], host: str) -> None:
        """Record the host on which the batch job of `attempts` runs."""
        self._begin_event(now)
        for attempt in attempts:
            attempt.batch_host = host

    def handle_batch_status(
        self,
        now: float,
        attempts: Iterable[Attempt],
        batch_job_id: str | None,
        description: str,
        *,
        is_abnormal: bool = False,
        is_unreachable: bool = False,
    ) -> None:
        """Apply the status of a batch job to its `attempts`, ignoring those that have ended.

        Attempts that have not started show `description`. Running attempts show it only if
        `is_abnormal`. With `is_unreachable`, all of them become UNKNOWN.
        """
        state = self._begin_event(now)
        for attempt in attempts:
            if attempt.ended_at is None:
                attempt.batch_job_id = batch_job_id
                state.has_stale_blockages |= attempt.is_batch_unreachable != is_unreachable
                attempt.is_batch_unreachable = is_unreachable
                attempt_transitions.record_batch_status(state, attempt, description, is_abnormal)


def validate_plan(config: Config, plan: JobPlan) -> None:
    """Raise what submitting `plan` would raise, as far as the configuration alone shows it."""
    # Only each step's first subjob is checked, and a step may have a million.
    steps = (
        structs.replace(
            step, subjob_count=min(step.subjob_count, 1), subjob_specs=step.subjob_specs[:1]
        )
        for step in plan.steps
    )
    Scheduler(config, 0).prepare_job(
        structs.replace(plan, steps=tuple(steps)), Submitter("", {}, 0)
    )
