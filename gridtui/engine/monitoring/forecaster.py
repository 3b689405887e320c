"""Keeps current the forecasts of the jobs that a client watches or that have a `due` time."""

import asyncio
import logging
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from gridtui.core.model import Attempt, Job
from gridtui.core.monitoring.time_left import Computation, predict_job
from gridtui.core.scheduler import Scheduler
from gridtui.core.usage import Forecast, JobHistory
from gridtui.engine.clock import get_engine_time
from gridtui.engine.monitoring.history import load_job_history
from gridtui.engine.storage.store import Store
from gridtui.engine.subscriptions import SubscriberRegistry

log = logging.getLogger(__name__)

_INTERVAL_SECONDS = 1.0
_MAX_SLICE_SECONDS = 0.002
_PAUSE_FACTOR = 50
"""The loop pauses for this many times its CPU time, which limits all forecasts to 2% of a core."""
_EXPIRY_FACTOR = 200
"""A forecast is kept for this many times its CPU time, so one large job takes 0.5% of a core."""


class Forecaster:
    """Computes forecasts in short slices, between which the event loop runs."""

    def __init__(self, scheduler: Scheduler, store: Store, subscribers: SubscriberRegistry) -> None:
        self._scheduler = scheduler
        self._state = scheduler.state
        self._store = store
        self._subscribers = subscribers
        self._histories: WeakKeyDictionary[Job, JobHistory] = WeakKeyDictionary()
        self._expiry_times: WeakKeyDictionary[Job, float] = WeakKeyDictionary()
        self._lock = asyncio.Lock()
        self._unyielded_seconds = 0.0

    async def run_forecast_loop(self) -> None:
        cpu_seconds = 0.0
        while True:
            await asyncio.sleep(max(_INTERVAL_SECONDS, _PAUSE_FACTOR * cpu_seconds))
            watched_ids = {member.request.job_id for member in self._subscribers.members}
            cpu_seconds = await self.update_forecasts(
                job
                for job in self._state.active_jobs.values()
                if None in watched_ids or job.id in watched_ids or _may_become_late(job)
            )

    async def update_forecasts(self, jobs: Iterable[Job]) -> float:
        """Update the forecasts and stragglers of `jobs`. Return the CPU seconds of predicting."""
        jobs = [job for job in jobs if job.status.started_at or _may_become_late(job)]
        total_seconds = 0.0
        attempts_by_job = self._group_started_attempts() if jobs else {}
        async with self._lock:
            for job in jobs:
                if job.status.ended_at is not None:
                    continue
                forecast = job.forecast
                if forecast is None or time.monotonic() >= self._expiry_times.get(job, 0):
                    forecast, cpu_seconds = await self._predict_job(job)
                    total_seconds += cpu_seconds
                attempts = [item for item in attempts_by_job.get(job, ()) if item.ended_at is None]
                self._scheduler.handle_forecast(get_engine_time(), job, forecast, attempts)
        return total_seconds

    def _group_started_attempts(self) -> dict[Job, list[Attempt]]:
        attempts_by_job = defaultdict(list)
        for attempt in self._state.live_attempts.values():
            if not attempt.is_prefetched:
                attempts_by_job[attempt.subjob.step.job].append(attempt)
        return attempts_by_job

    async def _predict_job(self, job: Job) -> tuple[Forecast, float]:
        """Return a new forecast for `job`, and the CPU seconds that it took."""
        if job not in self._histories:
            history: JobHistory = {}
            try:
                history, _ = await self._run_in_slices(load_job_history(self._store, job))
            except sqlite3.Error, ValueError, LookupError:
                log.exception("The earlier jobs of job %d cannot be read", job.id)
            self._histories[job] = history
        computation = predict_job(self._state, job, self._histories[job], get_engine_time())
        try:
            forecast, cpu_seconds = await self._run_in_slices(computation)
        except Exception:
            # A prediction must never end the engine, even if a reload changed the job meanwhile.
            log.exception("The end of job %d cannot be predicted", job.id)
            forecast, cpu_seconds = Forecast(None, {}), 0
        self._expiry_times[job] = time.monotonic() + _EXPIRY_FACTOR * cpu_seconds
        return forecast, cpu_seconds

    async def _run_in_slices[T](self, computation: Computation[T]) -> tuple[T, float]:
        """Return the result of `computation`, and its CPU seconds."""
        total_seconds = 0.0
        while True:
            if self._unyielded_seconds > _MAX_SLICE_SECONDS:
                self._unyielded_seconds = 0
                await asyncio.sleep(0)
            started_seconds = time.thread_time()
            try:
                next(computation)
            except StopIteration as stop:
                return stop.value, total_seconds + time.thread_time() - started_seconds
            seconds = time.thread_time() - started_seconds
            total_seconds += seconds
            self._unyielded_seconds += seconds


def _may_become_late(job: Job) -> bool:
    return bool(job.plan.start_conditions.due_at) and not job.status.is_late
