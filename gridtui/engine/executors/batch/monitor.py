"""Polls a batch scheduler, and infers each batch job's status from its listings and its runner."""

import asyncio
import time
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gridtui.batch.dialect import BatchJobState, BatchJobStatus, SchedulerError
from gridtui.batch.scheduler_client import SchedulerClient
from gridtui.batch.script import SUBMISSION_TAG_PATTERN
from gridtui.core.model import Blockage
from gridtui.engine.concurrency import run_in_batch_pool
from gridtui.engine.executors.batch.batch_job import BatchJob
from gridtui.formats.durations import format_duration

# A batch script starts after its wall time has, by the duration of the user's login files.
_WALLTIME_TOLERANCE_SECONDS = 30
_WALLTIME_TOLERANCE_FRACTION = 0.05


class QueueSnapshot(NamedTuple):
    """One listing of the user's batch jobs. `queried_at` is on the monotonic clock."""

    queried_at: float
    statuses_by_tag: dict[str, list[BatchJobStatus]]
    error_message: str = ""


class BatchCluster:
    """One batch scheduler, whose listings and locks all of its submissions share."""

    def __init__(self, client: SchedulerClient) -> None:
        self.client = client
        self.dialect = client.dialect
        # Both locks are first in, first out, so submissions keep their order of priority.
        self.spool_write_lock = asyncio.Lock()
        self.submit_lock = asyncio.Lock()
        self.submission_ids: WeakKeyDictionary[object, str] = WeakKeyDictionary()
        """The scheduler's id of each submission, which may name another cluster to list."""
        self._query_lock = asyncio.Lock()
        self._snapshot: QueueSnapshot | None = None

    async def get_queue_snapshot(self, newer_than: float) -> QueueSnapshot:
        """Return a snapshot taken after `newer_than`. Concurrent callers share one query."""
        async with self._query_lock:
            if self._snapshot is None or self._snapshot.queried_at <= newer_than:
                submission_ids = list(self.submission_ids.values())
                self._snapshot = await run_in_batch_pool(self._query_queue, submission_ids)
            return self._snapshot

    def _query_queue(self, submission_ids: list[str]) -> QueueSnapshot:
        snapshot = QueueSnapshot(time.monotonic(), {})
        try:
            for status in self.client.list_jobs(submission_ids):
                if match := SUBMISSION_TAG_PATTERN.search(status.name):
                    snapshot.statuses_by_tag.setdefault(match[1], []).append(status)
        except SchedulerError as error:
            return snapshot._replace(error_message=str(error))
        return snapshot


class BatchJobMonitor:
    """Decides whether one batch job is pending, running, unreachable or ended."""

    def __init__(self, batch_job: BatchJob, scheduler_name: str, result_wait: float) -> None:
        """Create a monitor. New files may take `result_wait` seconds to become visible."""
        self.batch_job = batch_job
        self._scheduler_name = scheduler_name
        self._result_wait = result_wait
        self.last_status: BatchJobStatus | None = None
        self.walltime_seconds: float | None = None
        """The requested wall time, and then the one that the scheduler lists."""
        self.accounting_retry_at: float | None = None
        """When to look again for an accounting record that was missing."""
        self.cancelled_at: float | None = None
        """When the engine last ran the scheduler's cancel command for the job."""
        self._query_error = ""
        self._absent_period: tuple[float, float] | None = None
        """The times of the first and last consecutive snapshots in which the job is not live."""

    def record_status(self, snapshot: QueueSnapshot, status: BatchJobStatus | None) -> None:
        """Record the job's `status` in `snapshot`, which is None if the job is not listed."""
        self._query_error = snapshot.error_message
        if snapshot.error_message:
            return
        if status and not status.state.has_ended:
            self._absent_period = None
        else:
            since = self._absent_period[0] if self._absent_period else snapshot.queried_at
            self._absent_period = since, snapshot.queried_at
        is_pending = bool(status and status.state is BatchJobState.PENDING)
        self.batch_job.is_listed_as_pending = is_pending
        if status and status.walltime_seconds:
            self.walltime_seconds = status.walltime_seconds
        if status or not self.is_end_confirmed:
            self.last_status = status

    @property
    def is_end_confirmed(self) -> bool:
        """Whether the batch scheduler has listed the job as ended."""
        return bool(self.last_status and self.last_status.state.has_ended)

    @property
    def is_presumed_ended(self) -> bool:
        """Whether the job has ended, allowing for a wrong listing and for results that are late."""
        if self._absent_period is None:
            return False
        job = self.batch_job
        first_absent_at, last_absent_at = self._absent_period
        silent_since = max(first_absent_at, job.last_message_at)
        is_absent = self.is_end_confirmed or last_absent_at - silent_since >= self._result_wait
        is_drained = job.last_read_at - silent_since >= self._result_wait
        return job.is_eviction_complete or (is_absent and is_drained)

    @property
    def _label(self) -> str:
        job_id = self.batch_job.id
        return (
            f"{self._scheduler_name} job {job_id}" if job_id else f"its {self._scheduler_name} job"
        )

    @property
    def is_cancel_due(self) -> bool:
        """Whether to cancel the job in the scheduler, again after `result_wait` if it remains."""
        job = self.batch_job
        if not (job.id and job.needs_scheduler_cancel):
            return False
        if self.cancelled_at is None:
            return True
        return not job.has_ended and time.monotonic() - self.cancelled_at > self._result_wait

    def find_blockage(self) -> Blockage | None:
        """Return why the job will claim no attempt until an operator acts, or None."""
        job, status = self.batch_job, self.last_status
        if status and status.needs_intervention:
            cause = f"{self._label} is {status.native_state}"
            return Blockage(cause, "Fix that in the scheduler, or cancel the job.")
        if job.last_report and job.is_unreachable:
            return Blockage(job.last_report.description, "Fix its host, or cancel the job.")
        return None

    def publish_status(self, unsubmitted_reason: str | None) -> None:
        """Report the job's status. `unsubmitted_reason` is why it has no id, or else None."""
        job, label, status = self.batch_job, self._label, self.last_status
        silent_seconds = job.last_read_at - job.last_message_at
        is_silent = job.host and not job.is_eviction_complete and silent_seconds > self._result_wait
        if time.monotonic() - job.last_read_at > self._result_wait and job.error_message:
            job.report_status(f"{label} is unreachable: {job.error_message}", is_unreachable=True)
        elif status and status.state is BatchJobState.SUSPENDED and not self._query_error:
            job.report_status(f"{label} is {status.native_state}", is_abnormal=True)
        elif is_silent and (self._absent_period is None or self._query_error):
            text = f"{label} has been silent for over {format_duration(self._result_wait)}"
            if self._query_error:
                text += f", and {self._query_error}"
            elif status:
                text += f", and it is listed as {status.native_state}"
            job.report_status(text, is_unreachable=True)
        elif job.evicted_attempt_ids is not None:
            job.report_status(f"{label} is being ended by the scheduler", is_abnormal=True)
        elif status and self.is_end_confirmed:
            text = f"{label} is {status.native_state}, and its last results are awaited"
            job.report_status(text, is_abnormal=True)
        elif job.host:
            job.report_status(f"waiting for a slot in {label} on {job.host}")
        elif unsubmitted_reason:
            job.report_status(unsubmitted_reason)
        elif self._query_error:
            job.report_status(f"{label} has not started, and cannot be listed: {self._query_error}")
        elif status:
            job.report_status(f"{label} is {status.native_state}")
        else:
            job.report_status(f"{label} is {'not listed' if self._absent_period else 'submitted'}")

    def finish_batch_job(
        self, accounting_status: BatchJobStatus | None, log_tail: str | None, was_rerun: bool
    ) -> str:
        """End the job's remaining attempts. `log_tail` is None if the batch script never ran.

        Returns:
            The cause of the end if another batch job must not replace this one, or else "".
        """
        job = self.batch_job
        status = self.last_status if self.is_end_confirmed else accounting_status
        state = status.state if status else None
        if state in (None, BatchJobState.ENDED) and self._was_evicted_at_walltime:
            state = BatchJobState.TIMED_OUT
        elif state in (None, BatchJobState.ENDED) and was_rerun:
            state = BatchJobState.REQUEUED
        is_timed_out = state is BatchJobState.TIMED_OUT
        if status and status.state.has_ended and status.state is not BatchJobState.ENDED:
            event = "reached its wall time" if is_timed_out else "ended"
            cause = f"{self._label} {event}: {status.native_state}"
        elif state is BatchJobState.REQUEUED:
            cause = f"{self._label} was requeued"
        elif is_timed_out:
            cause = f"{self._label} reached its wall time"
        elif job.evicted_attempt_ids is not None:
            cause = f"{self._label} was cancelled or ended by the scheduler"
        elif status and status.state.has_ended:
            cause = f"{self._label} ended: {status.native_state}"
        else:
            cause = f"{self._label} is no longer known to the scheduler"
        if log_tail:
            cause += f". It printed: {log_tail}"
        elif log_tail is None and job.host is None:
            cause += (
                ". Its script wrote no log: if it ran, its host does not share the spool directory"
            )
        is_replaceable = self._is_replaceable(state)
        is_requeued = state is BatchJobState.REQUEUED
        job.finish_remaining_attempts(
            cause,
            is_timed_out=is_timed_out,
            is_replaceable=is_replaceable,
            may_still_run=is_requeued or not self.is_end_confirmed,
        )
        return "" if is_replaceable else cause

    @property
    def _was_evicted_at_walltime(self) -> bool:
        """Whether the runner was signalled at the wall time, which a scheduler may not record."""
        if not (walltime := self.walltime_seconds):
            return False
        tolerance = min(_WALLTIME_TOLERANCE_SECONDS, _WALLTIME_TOLERANCE_FRACTION * walltime)
        return self.batch_job.seconds_until_eviction >= walltime - tolerance

    def _is_replaceable(self, state: BatchJobState | None) -> bool:
        """Return whether a new batch job should take what the one that ended in `state` has left.

        It should not after an outside cancel, or if this job failed before it claimed an attempt.
        """
        job = self.batch_job
        if self.cancelled_at is not None:
            return True
        if state in (BatchJobState.TIMED_OUT, BatchJobState.LIMIT_EXCEEDED):
            return job.has_claimed_attempts and job.has_started
        if state and state.is_interrupted:
            return True
        is_cancelled = state is BatchJobState.CANCELLED or job.evicted_attempt_ids is not None
        return job.has_claimed_attempts and job.has_started and not is_cancelled
