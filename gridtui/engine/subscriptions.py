"""Tracks what has changed for each client that watches the engine.

A subscriber only collects references to what has changed. Views are built when its client is ready
for them, so a slow client never delays the engine.
"""

import asyncio
import resource
from collections import deque
from collections.abc import Iterable

from gridtui.core.events import Event
from gridtui.core.model import IndexRange, Job, Node, Subjob
from gridtui.core.scheduling.scheduler_state import Effects
from gridtui.errors import EngineError
from gridtui.protocol.requests import WatchRequest

_MAX_PENDING_EVENTS = 20_000
_MAX_SUBSCRIBER_COUNT = 4096
_RESERVED_DESCRIPTOR_COUNT = 768
"""The descriptors kept for nodes, files, `notify` commands and other requests."""
_RESERVED_CONSOLE_COUNT = 16


class Subscriber:
    """The changes that one watching client has not yet been sent."""

    def __init__(self, request: WatchRequest) -> None:
        self.request = request
        self.changed_jobs: dict[Job, None] = {}
        self.changed_subjobs: dict[Subjob | IndexRange, None] = {}
        self.changed_nodes: dict[Node, None] = {}
        self.pending_events: deque[Event] = deque(maxlen=_MAX_PENDING_EVENTS)
        self.forgotten_job_ids: list[int] = []
        self.needs_snapshot = False
        """Whether a reload has renumbered subjobs that the client may have."""
        self.update_available = asyncio.Event()
        self.flush_requested = asyncio.Event()
        """Set for a change that must not wait for the next interval, such as a job's end."""

    def collect_changes(self, effects: Effects) -> None:
        """Accumulate the changes in `effects` that this subscriber's request selects."""
        job_id, detailed_ids = self.request.job_id, self.request.detailed_job_ids
        for job in effects.dirty_jobs:
            if job_id in (None, job.id):
                self.changed_jobs[job] = None
                if job_id and job.status.ended_at is not None:
                    self.flush_requested.set()
        for job in effects.jobs_to_publish:
            if job_id in (None, job.id):
                self.changed_jobs[job] = None
        if detailed_ids:
            self.needs_snapshot |= any(job.id in detailed_ids for job in effects.reloaded_jobs)
            for subjob in effects.subjobs_to_publish:
                if subjob.step.job.id in detailed_ids:
                    self.changed_subjobs[subjob] = None
        self.changed_nodes |= effects.dirty_nodes
        if job_id is None:
            self.changed_nodes |= effects.nodes_with_usage_change
        self.add_events(effects.events)
        if self.changed_jobs or self.changed_nodes or self.pending_events:
            self.update_available.set()

    def add_events(self, events: Iterable[Event]) -> None:
        job_id = self.request.job_id
        self.pending_events += (
            event for event in events if job_id is None or event.job_id in (None, job_id)
        )


class SubscriberRegistry:
    """Distributes committed changes to all subscribers."""

    def __init__(self) -> None:
        self.members: set[Subscriber] = set()
        self._descriptor_limit = limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        available_count = max(limit - _RESERVED_DESCRIPTOR_COUNT, limit // 4)
        self._max_waiter_count = min(available_count, _MAX_SUBSCRIBER_COUNT)
        self.max_count = self._max_waiter_count + _RESERVED_CONSOLE_COUNT

    def require_capacity(self, request: WatchRequest) -> None:
        """Raise EngineError if there are too many subscribers to accept `request`."""
        max_count = self._max_waiter_count if request.job_id else self.max_count
        if len(self.members) < max_count:
            return
        message = f"{max_count:,} clients are waiting already, which is the engine's limit"
        if self._max_waiter_count < _MAX_SUBSCRIBER_COUNT:
            message += f' under "ulimit -Hn {self._descriptor_limit}"'
        if job_id := request.job_id:
            message += f'. Job {job_id} continues: run "gridtui wait {job_id}" later'
        raise EngineError(f"{message}.")

    def publish_effects(self, effects: Effects) -> None:
        for subscriber in self.members:
            subscriber.collect_changes(effects)

    def publish_blocked_jobs(self, jobs: Iterable[Job]) -> None:
        """Publish those of `jobs` that are blocked, at a time when nothing can be committed."""
        self.publish_effects(Effects(dirty_jobs={job: None for job in jobs if job.blockage}))

    def publish_forgotten_jobs(self, job_ids: list[int]) -> None:
        for subscriber in self.members:
            subscriber.forgotten_job_ids += job_ids
            subscriber.changed_jobs = {
                job: None for job in subscriber.changed_jobs if job.id not in job_ids
            }
        self.notify_subscribers()

    def notify_subscribers(self) -> None:
        """Send every subscriber an update now, as when the prompts or the engine's error change."""
        for subscriber in self.members:
            subscriber.update_available.set()
            subscriber.flush_requested.set()
