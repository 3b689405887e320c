"""The scheduler's complete state, and the effects that it accumulates for the engine."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from heapq import heappop, heappush
from weakref import WeakValueDictionary

from gridtui.config.schema import Config
from gridtui.core.events import Event, EventKind, NotificationTrigger
from gridtui.core.model import (
    BATCH_NODE_NAME,
    ENGINE_HOST_NODE_NAME,
    Attempt,
    ConcurrencyLimit,
    Gpu,
    IndexRange,
    Job,
    Node,
    ParentKey,
    Step,
    Subjob,
)
from gridtui.core.scheduling.constraints import SchedulingConstraints, build_constraints
from gridtui.core.scheduling.ready_queues import ReadyQueueIndex
from gridtui.core.states import (
    ALLOWED_TRANSITIONS,
    LIVE_STATES,
    TERMINAL_STATES,
    ConnectionState,
    SubjobState,
)
from gridtui.core.wait_periods import WaitPeriod
from gridtui.errors import shorten_message
from gridtui.formats.resource_requests import parse_resource_requests
from gridtui.runner.shared.gpu_ids import is_gpu_uuid
from gridtui.runner.shared.sizes import parse_memory_size

_UNLIMITED_SLOT_COUNT = 2**31
# These states are recomputed when a job is loaded, so a transition between them needs no write.
_DERIVED_STATES = LIVE_STATES | {SubjobState.WAITING, SubjobState.QUEUED}

type SubjobKey = tuple[int, int]
"""The index of a subjob's step, and its index in that step."""


@dataclass(slots=True)
class Effects:
    """The changes that the engine must store, and the actions to take once they are committed."""

    dirty_jobs: dict[Job, None] = field(default_factory=dict)
    dirty_steps: dict[Step, None] = field(default_factory=dict)
    dirty_subjobs: dict[Subjob | IndexRange, None] = field(default_factory=dict)
    dirty_nodes: dict[Node, None] = field(default_factory=dict)
    reloaded_jobs: dict[Job, dict[SubjobKey, SubjobKey | None]] = field(default_factory=dict)
    """The new key of each subjob that a reload has renumbered, or None if it was removed."""
    ended_attempts: list[tuple[Attempt, SubjobState, str]] = field(default_factory=list)
    """Each attempt that ended, with its end state and reason."""
    ended_wait_periods: list[tuple[Job, WaitPeriod]] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    subjobs_to_publish: list[Subjob | IndexRange] = field(default_factory=list)
    """The subjobs whose view has changed, whether or not they need storing."""
    jobs_to_publish: dict[Job, None] = field(default_factory=dict)
    """The jobs whose view has changed although nothing needs storing."""
    nodes_with_usage_change: dict[Node, None] = field(default_factory=dict)
    attempts_to_launch: list[Attempt] = field(default_factory=list)
    attempts_to_stop: list[Attempt] = field(default_factory=list)
    attempts_to_suspend_or_resume: list[Attempt] = field(default_factory=list)
    attempts_to_revoke: list[Attempt] = field(default_factory=list)
    nodes_to_connect: dict[Node, None] = field(default_factory=dict)
    nodes_to_probe: list[Node] = field(default_factory=list)
    notifications: list[tuple[Job, NotificationTrigger]] = field(default_factory=list)

    @property
    def needs_commit(self) -> bool:
        return bool(self.dirty_jobs or self.dirty_subjobs or self.dirty_nodes or self.events)


class SchedulerState:
    """All active jobs, nodes, live attempts, ready queues and timers.

    Any code may read it. Only `core` modifies it, in response to the events of `Scheduler`.
    """

    def __init__(self, config: Config, now: float) -> None:
        self.config = config
        self.now = now
        self.active_jobs: dict[int, Job] = {}
        self.nodes: dict[str, Node] = {}
        self.live_attempts: dict[int, Attempt] = {}
        self.resource_limits: WeakValueDictionary[str, ConcurrencyLimit] = WeakValueDictionary()
        self._gpus: dict[tuple[str, str], Gpu] = {}
        self.ready_queues = ReadyQueueIndex(self._request_eligible_nodes)
        self.effects = Effects()
        self.store_error = ""
        """Why the engine cannot commit. Nothing starts until it can."""
        self.slot_loans: Counter[tuple[Attempt, Job]] = Counter()
        """For each attempt and job, how many clients inside the attempt wait for the job."""
        self.has_stale_blockages = False
        """Whether jobs that have not changed may have become blocked or unblocked."""
        self.may_have_blocked_jobs = False
        self.steps_with_node_wait_timer: set[tuple[int, int]] = set()
        """Pairs of job id and step index."""
        self.quarantined_attempts: dict[int, tuple[int, str]] = {}
        """The job id and node name of each live attempt of a job that could not be loaded."""
        self.dependents: dict[ParentKey, dict[Job, None]] = {}
        self.file_waiters: dict[str, dict[Job, None]] = {}
        self.unscheduled_runs: set[tuple[str, str]] = set()
        """The names and business dates in `dependents` for which no schedule will submit a job."""
        self.jobs_to_check: dict[Job, None] = {}
        """The jobs whose start conditions may have changed."""
        self.nodes_to_prefetch: dict[Node, None] = {}
        """The nodes whose prefetch the last dispatch has left to the next."""
        self.is_dispatch_incomplete = False
        """Whether the last dispatch has left subjobs that could start to the next."""
        self.last_job_id = self.last_attempt_id = self.last_event_id = 0
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._timer_sequence = itertools.count()
        self.get_or_create_node(BATCH_NODE_NAME).connection_state = ConnectionState.UP

    def get_or_create_node(self, name: str) -> Node:
        node = self.nodes.get(name)
        if node is None:
            node = self.nodes[name] = Node(name)
            self.update_node_capacity(node)
        return node

    def update_node_capacity(self, node: Node) -> None:
        """Set a node's slots, memory and GPUs from the configuration, or else from its runner."""
        if node.name in (ENGINE_HOST_NODE_NAME, BATCH_NODE_NAME):
            node.slot_count = _UNLIMITED_SLOT_COUNT
            return
        config = self.config.get_node_config(node.name)
        node.slot_count = config.slots or node.cpu_count
        node.memory_bytes = (
            parse_memory_size(config.memory) if config.memory else node.discovered_memory_bytes
        )
        gpu_ids = node.discovered_gpu_ids if config.gpus is None else config.gpu_ids
        node.gpus = None
        if config.gpus is not None:
            node.gpu_error = ""
        if gpu_ids is not None:
            node.gpus = tuple(self.get_or_create_gpu(node, gpu_id) for gpu_id in gpu_ids)

    def get_or_create_gpu(self, node: Node, gpu_id: str) -> Gpu:
        key = "" if is_gpu_uuid(gpu_id) else node.name, gpu_id
        gpu = self._gpus.setdefault(key, Gpu(gpu_id))
        gpu.nodes[node] = None
        return gpu

    def get_constraints(self, subjob: Subjob) -> SchedulingConstraints:
        requests = subjob.step.plan.settings.resources
        counts = parse_resource_requests(requests) if requests else {}
        if subjob.spec and subjob.spec.resource_name:
            counts.setdefault(subjob.spec.resource_name, 1)
        limit_counts = {self._get_or_create_limit(name): count for name, count in counts.items()}
        return build_constraints(subjob, limit_counts)

    def _get_or_create_limit(self, name: str) -> ConcurrencyLimit:
        limit = ConcurrencyLimit(name, self.config.resources.get(name, 1), is_resource=True)
        return self.resource_limits.setdefault(name, limit)

    def get_eligible_nodes(self, constraints: SchedulingConstraints) -> list[Node]:
        names = constraints.node_selector
        if isinstance(names, str):
            queue = self.config.queues.get(names)
            names = queue.nodes if queue else ()
        return [self.get_or_create_node(name) for name in names]

    def get_own_node_names(self, subjob: Subjob) -> tuple[str, ...]:
        """Return the nodes of the subjob's placement line or order, or else of its queue."""
        if subjob.spec and subjob.spec.node_names:
            return subjob.spec.node_names
        plan = subjob.step.plan
        queue = plan.queue_config or self.config.queues.get(plan.settings.queue)
        return queue.nodes if queue else ()

    def get_live_attempts(self, job: Job) -> list[Attempt]:
        attempts = self.live_attempts.values()
        return [attempt for attempt in attempts if attempt.subjob.step.job is job]

    def is_node_needed(self, node: Node) -> bool:
        """Return whether `node` has live attempts, abandoned attempts or queued subjobs."""
        has_attempts = bool(node.slots_by_attempt) or node.has_abandoned_attempts
        return has_attempts or self.ready_queues.has_work_for_node(node)

    def request_connection(self, node: Node) -> None:
        """Ask the engine to connect `node`. It is CONNECTING unless it is already being retried."""
        if node.is_up:
            return
        self.effects.nodes_to_connect[node] = None
        if node.connection_state is not ConnectionState.CONNECTING and not node.is_reconnecting:
            node.connection_state = ConnectionState.CONNECTING
            self.mark_node_changed(node)

    def _request_eligible_nodes(self, constraints: SchedulingConstraints) -> list[Node]:
        nodes = self.get_eligible_nodes(constraints)
        for node in nodes:
            self.request_connection(node)
        return nodes

    def mark_node_changed(self, node: Node) -> None:
        """Have `node` stored, and the ready queues' target nodes recomputed."""
        self.effects.dirty_nodes[node] = None
        self.invalidate_node_choices()

    def invalidate_node_choices(self) -> None:
        """Have the ready queues' target nodes, and the jobs' blockages, recomputed."""
        self.ready_queues.invalidate_target_nodes()
        self.has_stale_blockages = True

    def mark_slots_available(self, node: Node) -> None:
        """Have the dispatcher consider `node` again."""
        self.ready_queues.candidate_nodes[node] = None
        self.effects.nodes_with_usage_change[node] = None

    def transition_subjob(self, subjob: Subjob, new: SubjobState, reason: str = "") -> None:
        """Set the state and reason of a subjob or range, and the counts of its step and job."""
        old, step, count, effects = subjob.state, subjob.step, subjob.count, self.effects
        if new is not old:
            assert new in ALLOWED_TRANSITIONS[old], f"{subjob.id} cannot go from {old} to {new}"
            step.state_counts[old] -= count
            step.state_counts[new] += count
            step.job.state_counts[old] -= count
            step.job.state_counts[new] += count
            step.unfinished_count += count * ((old in TERMINAL_STATES) - (new in TERMINAL_STATES))
        subjob.state = new
        subjob.reason = reason
        subjob.queue_entry = None
        effects.dirty_jobs[step.job] = None
        key = subjob if count == 1 else subjob.change_key
        effects.subjobs_to_publish.append(key)
        if new not in _DERIVED_STATES or old not in _DERIVED_STATES:
            effects.dirty_subjobs[key] = None

    def record_event(
        self,
        kind: EventKind,
        job: Job | None,
        subject: str,
        text: str,
        operator: str = "",
        note: str = "",
    ) -> None:
        self.last_event_id += 1
        event = Event(
            id=self.last_event_id,
            occurred_at=self.now,
            kind=kind,
            job_id=job.id if job else None,
            subject=subject,
            text=shorten_message(text),
            operator=operator,
            note=note,
        )
        self.effects.events.append(event)

    def queue_notification(self, job: Job, trigger: NotificationTrigger) -> None:
        """Ask the engine to run the job's `notify` command, at most once for each trigger."""
        if job.plan.settings.notify and trigger not in job.status.sent_notifications:
            job.status.sent_notifications.add(trigger)
            self.effects.notifications.append((job, trigger))

    def schedule_timer(self, due_at: float, action: Callable[[], None]) -> None:
        """Run `action` at `due_at`. It cannot be cancelled, so it must check that it applies."""
        heappush(self._timers, (due_at, next(self._timer_sequence), action))

    def shift_timers(self, seconds: float) -> None:
        self._timers = [(due + seconds, order, action) for due, order, action in self._timers]

    @property
    def next_timer_at(self) -> float | None:
        return self._timers[0][0] if self._timers else None

    def advance_time(self, now: float) -> None:
        """Set the current time, and run the timers that are due."""
        self.now = now
        while self._timers and self._timers[0][0] <= now:
            heappop(self._timers)[2]()
