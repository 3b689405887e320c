"""Keeps as many batch jobs in the scheduler as a pool's waiting attempts need."""

import time
from collections.abc import Callable
from itertools import islice
from typing import Protocol

from gridtui.batch.dialect import SchedulerError
from gridtui.batch.scheduler_client import QueueLimitError
from gridtui.batch.script import create_tag
from gridtui.core.model import BatchLocation, Blockage
from gridtui.core.scheduling.batch_packing import SubmissionGroup, plan_submissions
from gridtui.engine.concurrency import run_in_batch_pool
from gridtui.engine.executors.batch.batch_job import BatchJob, BatchStatusReport
from gridtui.engine.executors.batch.spool import read_submission_directory
from gridtui.engine.executors.batch.submission import PoolContext, StoredSubmissions, Submission
from gridtui.runner.shared.filesystem import is_disk_full_error

_MAX_IDLE_SECONDS = 0.5
_FIRST_RETRY_SECONDS = 1.0


class BatchJobLimits(Protocol):
    """The limits on batch jobs that several pools share."""

    def count_live_jobs(self, pool: PoolContext) -> int:
        """Return the number of batch jobs that count towards the `max_jobs` of `pool`."""

    def has_accepted_jobs(self, pool: PoolContext) -> bool:
        """Return whether any pool has a live batch job in the scheduler of `pool`."""

    def limit_array_size(self, pool: PoolContext, batch_job_count: int) -> int:
        """Return how many of `batch_job_count` new jobs `max_running_jobs` allows `pool`."""


class Provisioner:
    """Submits batch jobs for one pool, replaces those that end, and cancels the surplus."""

    def __init__(self, context: PoolContext, limits: BatchJobLimits, is_retry: bool) -> None:
        """Create a provisioner. With `is_retry`, the pool's first attempt is a retry or rerun."""
        self._context = context
        self._limits = limits
        self._is_retry = is_retry
        self.submissions_by_tag: dict[str, Submission] = {}
        self.active_submissions: list[Submission] = []
        """The submissions that need updates, which in a long step are a small part of all."""
        self.is_paused = False
        """Set while attempts cannot be published, so that new batch jobs would find none."""
        self._has_any_job_started = False
        self.failure_cause = ""
        """Why the batch job that ended last must not be replaced, or "" if it may be."""
        self._wait_reason = ""
        """Why batch jobs that are needed have not been submitted."""
        self._max_array_size: int | None = None
        """The size to try next, while the site's limit on queued jobs rejects larger arrays."""
        self._limit_error = ""
        self._disk_error = ""
        self._retry_at = 0.0
        self._retry_seconds = _FIRST_RETRY_SECONDS

    @property
    def active_jobs(self) -> list[BatchJob]:
        return [job for item in self.active_submissions for job in item.batch_jobs.values()]

    @property
    def live_jobs(self) -> list[BatchJob]:
        return [job for job in self.active_jobs if not job.has_ended]

    @property
    def has_failed(self) -> bool:
        """Whether no batch job is left, and none will be submitted."""
        # A normal exit clears `failure_cause` in the next update.
        return bool(self.failure_cause) and all(
            job.has_ended and not job.has_unhandled_exit for job in self.active_jobs
        )

    @property
    def seconds_until_update(self) -> float:
        """How long `update_batch_jobs` can wait, unless `needs_update` becomes true."""
        if self._wait_reason or any(job.needs_exchange for job in self.active_jobs):
            return min(_MAX_IDLE_SECONDS, self._context.queue_config.poll_interval)
        poll_times = (item.next_poll_at for item in self.active_submissions if item.live_jobs)
        return max(
            0, min(poll_times, default=time.monotonic() + _MAX_IDLE_SECONDS) - time.monotonic()
        )

    def needs_update(self, waiting_count: int) -> bool:
        """Return whether `waiting_count` attempts require a submission or a cancellation now."""
        if not waiting_count:
            return any(not job.has_started for job in self.live_jobs)
        is_blocked = self._wait_reason or self.failure_cause or self.is_paused
        return not is_blocked and bool(self._plan_submissions(waiting_count))

    def record_claim(self, owner: str, attempt_count: int) -> BatchJob | None:
        """Record a claim of `attempt_count` attempts, and return the batch job named `owner`."""
        tag, _, index = owner.partition("/")
        submission = self.submissions_by_tag.get(tag)
        if not (submission and (job := submission.batch_jobs.get(int(index)))):
            return None
        if submission not in self.active_submissions:
            self.active_submissions.append(submission)
        self._has_any_job_started = True
        job.record_claim(attempt_count)
        return job

    async def restore_submissions(self, stored_submissions: StoredSubmissions) -> None:
        """Resume the submissions whose submit command may have run, or raise OSError."""
        submissions = []
        for tag, (directory, submission_id) in stored_submissions.items():
            if submission_id is None:
                continue
            try:
                options, indexes = await run_in_batch_pool(read_submission_directory, directory)
            except FileNotFoundError:
                if submission_id:
                    raise
                continue  # the engine ended while it discarded a rejected submission
            submission = Submission(
                self._context, tag, directory, options=options, array_indexes=indexes
            )
            submission.set_id(submission_id)
            submissions.append(submission)
        for submission in submissions:
            self._add_submission(submission)

    def restore_preassigned_jobs(
        self, locations: list[BatchLocation], submission_id: str | None
    ) -> list[BatchJob]:
        """Resume the only submission of a version 1 spool, and return the job of each location."""
        submission = Submission.from_locations(self._context, locations)
        submission.set_id(submission_id)
        self._add_submission(submission)
        return list(submission.batch_jobs.values())

    async def update_batch_jobs(self, count_waiting_attempts: Callable[[], int]) -> None:
        """Poll the submissions, and then cancel or submit batch jobs as the attempts require."""
        for submission in self.active_submissions:
            if failure_causes := await submission.update_jobs():
                self.failure_cause = failure_causes[-1]
        for submission in self.active_submissions:
            if not count_waiting_attempts():
                await submission.retire_idle_jobs()
            await submission.cancel_unneeded_jobs()
        self.active_submissions = [item for item in self.active_submissions if item.is_active]
        # Attempts that are still being created would need a submission of their own.
        is_count_final = not self._context.executor.scheduler.state.is_dispatch_incomplete
        if is_count_final and not self.is_paused and time.monotonic() >= self._retry_at:
            await self._submit_needed_jobs(count_waiting_attempts)

    async def _submit_needed_jobs(self, count_waiting_attempts: Callable[[], int]) -> None:
        self._wait_reason = self._limit_error = self._disk_error = ""
        while not self.failure_cause and (waiting_count := count_waiting_attempts()):
            groups = self._plan_submissions(waiting_count)
            needed_count = groups[0].batch_job_count if groups else 0
            allowed_count = self._limits.limit_array_size(self._context, needed_count)
            if not allowed_count:
                if needed_count or not self.live_jobs:
                    self._wait_reason = "it waits for earlier batch jobs to end"
                return
            if not await self._submit_group(groups[0]._replace(batch_job_count=allowed_count)):
                return

    def _plan_submissions(self, waiting_count: int) -> list[SubmissionGroup]:
        context = self._context
        pending_slot_count = sum(item.pending_slot_count for item in self.active_submissions)
        return plan_submissions(
            context.plan,
            context.requirements,
            waiting_count - pending_slot_count,
            live_job_count=self._limits.count_live_jobs(context),
            is_resubmission=self._is_resubmission,
        )

    @property
    def _is_resubmission(self) -> bool:
        return self._is_retry or self._has_any_job_started

    async def _submit_group(self, group: SubmissionGroup) -> bool:
        """Submit `group`, or as much as the site may accept, and return whether to continue."""
        context = self._context
        job_count = min(group.batch_job_count, self._max_array_size or group.batch_job_count)
        group = group._replace(batch_job_count=job_count)
        submission = Submission.from_group(context, create_tag(), group)
        self._add_submission(submission)
        try:
            await submission.submit_jobs(group, is_resubmission=self._is_resubmission)
        except QueueLimitError as error:
            await self._discard_submission(submission)
            return self._handle_queue_limit(job_count, error)
        except SchedulerError as error:
            self.failure_cause = f"{context.scheduler_name} rejected it: {error}"
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and is_disk_full_error(error):
                self._disk_error = context.describe_write_error(error)
                self._delay_submissions(self._disk_error)
            else:
                self.failure_cause = context.describe_write_error(error)
        else:
            self._max_array_size = self._max_array_size and 2 * job_count
            self._retry_seconds = _FIRST_RETRY_SECONDS
            return True
        await self._discard_submission(submission)
        return False

    def _handle_queue_limit(self, job_count: int, error: QueueLimitError) -> bool:
        """Halve the array size, and return True. If one job is too many, wait with backoff."""
        self._max_array_size = max(1, job_count // 2)
        if job_count > 1:
            return True
        self._limit_error = str(error)
        name = self._context.scheduler_name
        self._delay_submissions(f"it waits for room in the {name} queue: {error}")
        return False

    def _delay_submissions(self, wait_reason: str) -> None:
        """Submit nothing for twice as long as the last time, up to `poll_interval`."""
        self._wait_reason = wait_reason
        delay = min(self._retry_seconds, self._context.queue_config.poll_interval)
        self._retry_at = time.monotonic() + delay
        self._retry_seconds = 2 * delay

    def _add_submission(self, submission: Submission) -> None:
        self.submissions_by_tag[submission.tag] = submission
        self.active_submissions.append(submission)

    async def _discard_submission(self, submission: Submission) -> None:
        del self.submissions_by_tag[submission.tag]
        self.active_submissions.remove(submission)
        await self._context.remove_spool(submission.tag, submission.directory)

    async def cancel_remaining_jobs(self) -> None:
        """Cancel the batch jobs that will not exit by themselves, once the pool has no work."""
        started_at = time.monotonic()
        for submission in self.submissions_by_tag.values():
            await submission.retire_idle_jobs()
            await submission.find_unknown_id(started_at)
            await submission.cancel_unneeded_jobs()

    def find_blockage(self) -> Blockage | None:
        """Return why no batch job will claim an attempt until an operator acts, or None."""
        context = self._context
        if accepted := [item for item in self.active_submissions if item.id and item.live_jobs]:
            blockages = [item.find_blockage() for item in accepted]
            return blockages[0] if all(blockages) else None
        if self._disk_error:
            return Blockage(self._disk_error, "Free some space there. It then continues.")
        # One failure may be transient, and a limit clears when the user's other batch jobs end.
        latest_submissions = islice(reversed(self.submissions_by_tag.values()), 2)
        recent_errors = [item.submit_error for item in latest_submissions if not item.id]
        error = recent_errors[0] if len(recent_errors) == 2 else ""
        if self._limit_error and not self._limits.has_accepted_jobs(context):
            error = self._limit_error
        if not error or any(job.has_started for job in self.live_jobs):
            return None
        cause = f"{context.scheduler_name} keeps rejecting it: {error}"
        return Blockage(cause, "Fix that in the scheduler. It is submitted again automatically.")

    def publish_statuses(self) -> BatchStatusReport:
        """Report each batch job's status, and return the status of the unclaimed attempts."""
        for submission in self.active_submissions:
            submission.publish_statuses()
        name = self._context.scheduler_name
        for submission in self.active_submissions:
            if submission.id and any(job.is_working for job in submission.batch_jobs.values()):
                text = f"waiting for a slot in {name} job {submission.id}"
                return BatchStatusReport(submission.id, text)
        for job in self.live_jobs:
            if report := job.last_report:
                return BatchStatusReport(report.batch_job_id, report.description)
        return BatchStatusReport(None, self._wait_reason or f"being submitted to {name}")
