"""One call of a batch scheduler's submit command, and the batch jobs that it creates."""

import asyncio
import contextlib
import shutil
import sqlite3
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from gridtui.batch import script
from gridtui.batch.dialect import BatchJobStatus, SchedulerError
from gridtui.batch.scheduler_client import QueueLimitError, UnknownOutcomeError
from gridtui.config.schema import QueueConfig
from gridtui.core.model import BatchLocation, Blockage, Step
from gridtui.core.plan import StepPlan
from gridtui.core.scheduling.batch_packing import (
    BatchRequirements,
    SubmissionGroup,
    get_max_attempt_seconds,
)
from gridtui.engine.concurrency import run_in_batch_pool
from gridtui.engine.executors.base import ExecutorContext
from gridtui.engine.executors.batch import spool
from gridtui.engine.executors.batch.batch_job import BatchJob
from gridtui.engine.executors.batch.monitor import BatchCluster, BatchJobMonitor
from gridtui.engine.storage.submission_store import StoredSubmission
from gridtui.engine.transfer.staging import format_file_error
from gridtui.runner.shared.claims import BatchJobOptions
from gridtui.runner.shared.protocol import PrefetchLimit

type StoredSubmissions = dict[str, StoredSubmission]
"""The directory and scheduler id of each submission in the store, by tag."""

_FIRST_POLL_SECONDS = 2.0


class PoolContext(NamedTuple):
    """What a pool and its submissions share."""

    executor: ExecutorContext
    cluster: BatchCluster
    root: spool.SpoolRoot
    tag: str
    directory: Path
    step: Step
    step_plan: StepPlan
    """The step's plan when the pool was created. A rerun may replace the step's own."""
    plan: StepPlan
    """`step_plan` with the limits that `retry_growth` has raised for the pool's subjobs."""
    requirements: BatchRequirements
    exchange_requested: asyncio.Event
    """Set to read and write the spool without waiting for the next interval."""
    update_requested: asyncio.Event
    """Set to run the scheduler's commands without waiting for the next interval."""

    @property
    def queue_config(self) -> QueueConfig:
        assert self.plan.queue_config
        return self.plan.queue_config

    @property
    def scheduler_name(self) -> str:
        return self.cluster.dialect.display_name

    def describe_write_error(self, error: Exception) -> str:
        return f"The files for {self.scheduler_name} cannot be written: {format_file_error(error)}"

    async def save_record(self, tag: str, directory: Path, submission_id: str | None) -> None:
        """Record a spool directory in the store, retrying for as long as the disk is full."""
        while True:
            with contextlib.suppress(sqlite3.Error):
                self.executor.store.submissions.save_submission(tag, directory, submission_id)
                return
            await asyncio.sleep(1)

    async def remove_spool(self, tag: str, directory: Path) -> None:
        await remove_spool(self.executor, [tag], directory)


async def remove_spool(context: ExecutorContext, tags: Iterable[str], directory: Path) -> None:
    """Delete `directory`, and then the store's records of `tags`."""
    await run_in_batch_pool(partial(shutil.rmtree, directory, ignore_errors=True))
    with contextlib.suppress(sqlite3.Error):
        for tag in tags:
            context.store.submissions.delete_submission(tag)


class Submission:
    """Submits one batch job or array, polls its state, and cancels its unneeded batch jobs."""

    def __init__(
        self,
        context: PoolContext,
        tag: str,
        directory: Path,
        options: BatchJobOptions,
        array_indexes: Iterable[int],
    ) -> None:
        self._context = context
        self._cluster = context.cluster
        self.tag = tag
        self.directory = directory
        self._options = options
        is_preassigned = directory == context.directory
        self.batch_jobs = {
            index: BatchJob(context.executor, spool.SpoolChannel(directory, index), is_preassigned)
            for index in array_indexes
        }
        self._monitors = {
            index: BatchJobMonitor(job, context.scheduler_name, context.queue_config.result_wait)
            for index, job in self.batch_jobs.items()
        }
        for monitor in self._monitors.values():
            monitor.walltime_seconds = options.walltime_seconds
        self._poll_interval = _FIRST_POLL_SECONDS
        self._polled_at = time.monotonic()
        self._unsubmitted_reason = f"being submitted to {context.scheduler_name}"
        self._unlisted_since: float | None = None
        self.submit_error = ""
        """The error of a submit command whose effect is unknown."""
        self.id: str | None = None
        """The scheduler's id. None before submission, and "" while its effect is unknown."""

    @classmethod
    def from_group(cls, context: PoolContext, tag: str, group: SubmissionGroup) -> Self:
        """Create a submission that `submit_jobs` will send."""
        options = BatchJobOptions(
            batch_job_count=group.batch_job_count,
            group_size=group.group_size,
            attempt_seconds=get_max_attempt_seconds(context.plan.settings),
            walltime_seconds=script.get_walltime_seconds(context.plan),
        )
        return cls(context, tag, context.directory / tag, options, range(group.batch_job_count))

    @classmethod
    def from_locations(cls, context: PoolContext, locations: list[BatchLocation]) -> Self:
        """Create the submission of a version 1 spool, with a batch job for each location."""
        options = BatchJobOptions(
            batch_job_count=locations[0].batch_job_count,
            group_size=0,
            attempt_seconds=None,
            walltime_seconds=None,
        )
        indexes = [location.array_index for location in locations]
        return cls(context, context.tag, context.directory, options, indexes)

    @property
    def live_jobs(self) -> list[BatchJob]:
        return [job for job in self.batch_jobs.values() if not job.has_ended]

    @property
    def is_active(self) -> bool:
        """Whether any batch job is live, or has a message, an exit or a cancel to be handled."""
        return any(
            not job.has_ended or job.has_unsent_messages or job.has_unhandled_exit
            for job in self.batch_jobs.values()
        ) or any(monitor.is_cancel_due for monitor in self._monitors.values())

    @property
    def pending_slot_count(self) -> int:
        """The number of attempts that the batch jobs will take with their first claims."""
        job_count = sum(job.is_first_claim_expected for job in self.batch_jobs.values())
        return self._options.group_size * job_count

    @property
    def next_poll_at(self) -> float:
        return self._polled_at + min(self._poll_interval, self._context.queue_config.poll_interval)

    def find_blockage(self) -> Blockage | None:
        """Return why no live job will claim an attempt until an operator acts, or None."""
        blockages = [
            item.find_blockage() for item in self._monitors.values() if not item.batch_job.has_ended
        ]
        return blockages[0] if blockages and all(blockages) else None

    @property
    def _has_started(self) -> bool:
        return any(job.has_started for job in self.batch_jobs.values())

    def set_id(self, submission_id: str | None) -> None:
        self.id = submission_id
        if submission_id:
            self._cluster.submission_ids[self] = submission_id
            for index, job in self.batch_jobs.items():
                element_id = self._cluster.dialect.format_array_element_id(submission_id, index)
                job.id = element_id if self._options.batch_job_count > 1 else submission_id

    async def _adopt_id(self, submission_id: str) -> None:
        self.set_id(submission_id)
        self.publish_statuses()
        await self._context.save_record(self.tag, self.directory, submission_id)

    async def submit_jobs(self, group: SubmissionGroup, *, is_resubmission: bool) -> None:
        """Write the submission's directory, and run the submit command.

        Raises:
            SchedulerError: The scheduler rejected the submission.
            OSError: The directory cannot be written.
        """
        context, plan = self._context, self._context.plan
        spec = script.build_submission_spec(
            plan, context.step.job.plan.name, self.tag, group, is_resubmission=is_resubmission
        )
        await run_in_batch_pool(
            spool.create_submission_directory,
            self.directory,
            script.render_batch_script(plan, spec, str(self.directory)),
            self._options,
            PrefetchLimit(spec.cpu_count, None),
        )
        await self._submit_script()

    async def _submit_script(self) -> None:
        """Run the submit command and record the result. Raise SchedulerError on a rejection."""
        context = self._context
        self._unlisted_since = None
        path = str(self.directory / script.SCRIPT_FILE_NAME)
        submit_directory = context.step.job.plan.submit_directory
        async with self._cluster.submit_lock:
            self.id = ""
            await context.save_record(self.tag, self.directory, "")
            try:
                submit = self._cluster.client.submit_script
                limits = context.step.job.submitter.process_limits
                await self._adopt_id(
                    await run_in_batch_pool(submit, path, submit_directory, limits)
                )
            except QueueLimitError:
                raise
            except UnknownOutcomeError as error:
                self.submit_error = str(error)
                self._unsubmitted_reason = (
                    f"{context.scheduler_name} may not have accepted it, and is polled: {error}"
                )
            except SchedulerError:
                await self._poll_queue(time.monotonic())
                if not (self.id or self._has_started):
                    raise
        self._poll_interval = _FIRST_POLL_SECONDS
        self._polled_at = time.monotonic()

    async def update_jobs(self) -> list[str]:
        """Poll the scheduler if that is due, and finish the batch jobs that have ended.

        Returns:
            For each job that has ended, why it must not be replaced, or "" if it may be.
        """
        failure_causes = []
        for job in self.batch_jobs.values():
            if job.has_unhandled_eviction:
                self._poll_interval = _FIRST_POLL_SECONDS / 4
            if job.has_unhandled_exit:
                failure_causes.append(job.launch_error)
            job.has_unhandled_eviction = job.has_unhandled_exit = False
        if self.live_jobs and time.monotonic() >= self.next_poll_at:
            interval = self.next_poll_at - self._polled_at
            self._poll_interval = 4 * interval
            await self._poll_queue(time.monotonic() - interval)
            self._polled_at = time.monotonic()
        return failure_causes + await self._finish_ended_jobs()

    async def find_unknown_id(self, newer_than: float) -> None:
        if self.id == "":
            await self._poll_queue(newer_than)

    async def _poll_queue(self, newer_than: float) -> None:
        """Update the batch jobs from a queue listing made after the monotonic time `newer_than`."""
        snapshot = await self._cluster.get_queue_snapshot(newer_than)
        statuses = snapshot.statuses_by_tag.get(self.tag, [])
        if statuses and not self.id:
            await self._adopt_id(statuses[0].submission_id)
        if self.id or self._has_started:
            own_statuses = {
                status.array_index: status for status in statuses if status.submission_id == self.id
            }
            for index, monitor in self._monitors.items():
                monitor.record_status(snapshot, own_statuses.get(index))
            await self._publish_walltime(own_statuses.values())
            if any(job.needs_exchange for job in self.batch_jobs.values()):
                self._context.exchange_requested.set()
        elif not snapshot.error_message:
            self._unlisted_since = self._unlisted_since or snapshot.queried_at
            if snapshot.queried_at - self._unlisted_since >= self._context.queue_config.result_wait:
                # The scheduler did not accept the jobs. If they appear after all, they do nothing.
                await self._prevent_starts(self.live_jobs)

    async def _publish_walltime(self, statuses: Iterable[BatchJobStatus]) -> None:
        """Write the listed wall time, which may be a site default, to the runners' options."""
        options = self._options
        walltime = min(filter(None, (status.walltime_seconds for status in statuses)), default=None)
        if options.attempt_seconds and walltime and walltime != options.walltime_seconds:
            options = options._replace(walltime_seconds=walltime)
            with contextlib.suppress(OSError):
                await run_in_batch_pool(spool.write_options, self.directory, options)
                self._options = options

    async def _finish_ended_jobs(self) -> list[str]:
        """Finish the batch jobs presumed ended, using their accounting records and logs."""
        now = time.monotonic()
        ended = {
            index: monitor
            for index, monitor in self._monitors.items()
            if not monitor.batch_job.has_ended
            and monitor.is_presumed_ended
            and (monitor.accounting_retry_at or 0) <= now
        }
        statuses = []
        if self.id and not all(monitor.is_end_confirmed for monitor in ended.values()):
            statuses = await run_in_batch_pool(self._cluster.client.query_accounting, self.id)
        accounting = {status.array_index: status for status in statuses if self.tag in status.name}
        failure_causes = []
        result_wait = self._context.queue_config.result_wait
        accounting_delay = min(self._cluster.dialect.accounting_delay_seconds, result_wait)
        for index, monitor in ended.items():
            job = monitor.batch_job
            is_record_due = job.is_eviction_complete and not monitor.is_end_confirmed
            is_first_miss = index not in accounting and not monitor.accounting_retry_at
            if accounting_delay and is_record_due and is_first_miss:
                monitor.accounting_retry_at = now + accounting_delay
                continue
            log_tail = await run_in_batch_pool(job.channel.read_log_tail)
            was_rerun = await run_in_batch_pool(job.channel.was_rerun)
            if not job.has_started:
                await run_in_batch_pool(job.channel.prevent_start)
            # A message may have arrived during the calls above.
            if not job.has_ended and monitor.is_presumed_ended:
                cause = monitor.finish_batch_job(accounting.get(index), log_tail, was_rerun)
                # The scheduler may have forgotten why a job ended before the restart.
                if not job.was_collected_before_restart:
                    failure_causes.append(cause)
                self._context.exchange_requested.set()
        return failure_causes

    async def retire_idle_jobs(self) -> None:
        """Retire the batch jobs without attempts, except those that will exit by themselves."""
        idle_jobs = [job for job in self.live_jobs if not job.live_attempts]
        for job in idle_jobs:
            if job.has_started and job.is_unreachable:
                job.retire_batch_job()
        await self._prevent_starts(idle_jobs)

    async def _prevent_starts(self, jobs: list[BatchJob]) -> None:
        if jobs := [job for job in jobs if not job.has_started]:
            results = await run_in_batch_pool(lambda: [job.channel.prevent_start() for job in jobs])
            for job, is_prevented in zip(jobs, results, strict=True):
                if is_prevented:
                    job.retire_batch_job()
                else:
                    job.has_started = True
            self._context.exchange_requested.set()

    async def cancel_unneeded_jobs(self) -> None:
        """Run the scheduler's cancel command for the batch jobs that need it."""
        if monitors := [monitor for monitor in self._monitors.values() if monitor.is_cancel_due]:
            for monitor in monitors:
                monitor.cancelled_at = time.monotonic()
            is_whole_submission = len(monitors) == self._options.batch_job_count
            targets = (
                [self.id] if is_whole_submission else [monitor.batch_job.id for monitor in monitors]
            )
            await run_in_batch_pool(self._cluster.client.cancel_jobs, targets)

    def publish_statuses(self) -> None:
        for monitor in self._monitors.values():
            if not monitor.batch_job.has_ended:
                monitor.publish_status(None if self.id else self._unsubmitted_reason)
