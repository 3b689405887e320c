"""Asks runners for samples of attempts and nodes. With no client to show them, it asks for none."""

import asyncio
import time
from collections.abc import Iterable, Sequence

from gridtui.core.model import Attempt
from gridtui.core.monitoring.stragglers import MIN_SILENT_SECONDS
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.core.usage import SAMPLED_STATES
from gridtui.engine.clock import get_engine_time
from gridtui.engine.executors.base import Executor
from gridtui.engine.executors.nodes.executor import NodeExecutor
from gridtui.engine.subscriptions import SubscriberRegistry

_TICK_SECONDS = 1.0
_TICKS_PER_NODE_SAMPLE = 2
_INTERVAL_SECONDS = 1.9
_BATCH_INTERVAL_SECONDS = 10.0
"""Each sample in a batch job adds to two files on the shared file system."""
_SILENCE_INTERVAL_SECONDS = 30.0
"""For the long attempts of jobs that a console lists, but does not show."""
_MAX_SAMPLES_PER_SECOND = 500
_MAX_INTERVAL_SECONDS = 45.0
_RESPONSE_TIMEOUT_SECONDS = 2.0
_RESPONSE_POLL_SECONDS = 0.02


class UsageSampler:
    """Requests samples periodically for watching clients, and once for a query."""

    def __init__(
        self,
        state: SchedulerState,
        subscribers: SubscriberRegistry,
        executors: Sequence[Executor],
        node_executor: NodeExecutor,
    ) -> None:
        self._state = state
        self._subscribers = subscribers
        self._executors = executors
        self._node_executor = node_executor
        self._request_times: dict[Attempt, float] = {}

    @property
    def is_watched(self) -> bool:
        """Whether a client, such as a console, shows samples live."""
        return any(member.request.samples_usage for member in self._subscribers.members)

    async def run_sampling_loop(self) -> None:
        tick_count = 0
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._request_times = {
                attempt: at
                for attempt, at in self._request_times.items()
                if attempt.ended_at is None and get_engine_time() - at < _MAX_INTERVAL_SECONDS
            }
            requests = [item.request for item in self._subscribers.members]
            requests = [request for request in requests if request.samples_usage]
            tick_count = tick_count + 1 if requests else 0
            if tick_count % _TICKS_PER_NODE_SAMPLE == 1:
                self._node_executor.request_node_usage()
            if requests:
                self._sample_watched_jobs(
                    {key for item in requests for key in item.detailed_job_ids}
                )

    def _sample_watched_jobs(self, detailed_job_ids: set[int]) -> None:
        shown: list[Attempt] = []
        listed: list[Attempt] = []
        now = get_engine_time()
        for attempt in filter(_is_sampled, self._state.live_attempts.values()):
            if attempt.subjob.step.job.id in detailed_job_ids:
                shown.append(attempt)
            elif attempt.get_running_seconds(now) >= MIN_SILENT_SECONDS:
                listed.append(attempt)
        self.request_samples(shown)
        self._request_samples(listed, _SILENCE_INTERVAL_SECONDS)

    def request_samples(self, attempts: Iterable[Attempt]) -> None:
        """Request the samples of running `attempts` that are due, for a client that shows them."""
        attempts = list(filter(_is_sampled, attempts))
        interval_seconds = max(_INTERVAL_SECONDS, len(attempts) / _MAX_SAMPLES_PER_SECOND)
        self._request_samples(attempts, min(interval_seconds, _MAX_INTERVAL_SECONDS))

    async def wait_for_samples(self, attempts: Iterable[Attempt]) -> None:
        """Sample the running `attempts`, and wait up to _RESPONSE_TIMEOUT_SECONDS for reports."""
        attempts = list(attempts)
        # A node that has left one request unanswered must not delay every query.
        pending = [item for item in attempts if self._is_answered(item) or self._is_recent(item)]
        self.request_samples(attempts)
        # Other clients renew the requests, so their age alone does not bound this wait.
        deadline = time.monotonic() + _RESPONSE_TIMEOUT_SECONDS
        while pending := [item for item in pending if self._is_report_expected(item)]:
            if time.monotonic() >= deadline:
                return
            await asyncio.sleep(_RESPONSE_POLL_SECONDS)

    def _is_answered(self, attempt: Attempt) -> bool:
        sampled_at = attempt.usage.sampled_at if attempt.usage else 0
        return sampled_at >= self._request_times.get(attempt, 0)

    def _is_recent(self, attempt: Attempt) -> bool:
        return get_engine_time() - self._request_times.get(attempt, 0) < _RESPONSE_TIMEOUT_SECONDS

    def _is_report_expected(self, attempt: Attempt) -> bool:
        return _is_sampled(attempt) and self._is_recent(attempt) and not self._is_answered(attempt)

    def _request_samples(self, attempts: list[Attempt], interval_seconds: float) -> None:
        now = get_engine_time()
        batch_interval_seconds = max(interval_seconds, _BATCH_INTERVAL_SECONDS)
        due_attempts = [
            attempt
            for attempt in attempts
            if now - self._request_times.get(attempt, 0)
            >= (batch_interval_seconds if attempt.is_batch else interval_seconds)
        ]
        self._request_times |= dict.fromkeys(due_attempts, now)
        for executor in self._executors:
            executor.request_usage(list(filter(executor.owns_attempt, due_attempts)))


def _is_sampled(attempt: Attempt) -> bool:
    return attempt.ended_at is None and attempt.subjob.state in SAMPLED_STATES
