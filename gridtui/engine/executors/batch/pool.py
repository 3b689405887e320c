"""A pool: attempts of one step in a shared queue, and the batch jobs that claim them from it."""

import asyncio
import time
from collections.abc import Iterable
from itertools import batched

from gridtui.batch import script
from gridtui.core.model import Attempt, AttemptOutcome, BatchLocation, Blockage
from gridtui.engine.clock import get_engine_time
from gridtui.engine.concurrency import pause_for_clients, run_in_batch_pool, wait_for_event
from gridtui.engine.executors.batch.batch_job import BatchJob, BatchStatusReport
from gridtui.engine.executors.batch.provisioner import Provisioner
from gridtui.engine.executors.batch.shared_queue import QueueEntry, QueueUpdate, SharedQueue
from gridtui.engine.executors.batch.spool import (
    PREASSIGNED_SPOOL_VERSION,
    ControlMessage,
    ExchangeResult,
    read_spool_version,
)
from gridtui.engine.executors.batch.submission import PoolContext, StoredSubmissions
from gridtui.engine.step_templates import TemplateCache
from gridtui.engine.transfer.staging import format_file_error
from gridtui.errors import GridtuiError
from gridtui.runner.shared.framing import encode_frames
from gridtui.runner.shared.protocol import EndReason, StartRequest, StepTemplate

_MAX_ATTEMPTS = 100_000
"""Each attempt may cost a file until its pool ends, so later attempts go to a new pool."""
_ATTEMPTS_PER_SLICE = 500
_MIN_EXCHANGE_SECONDS = 0.05
_MAX_EXCHANGE_SECONDS = 1.0
_EXCHANGE_BACKOFF_FACTOR = 1.2


class AttemptPool:
    """Publishes attempts in a spool directory, and follows the batch jobs that claim them.

    An attempt is first in `_unclaimed`. It leaves for the `BatchJob` that claims it, or goes back
    to the scheduler once the claim log shows that no batch job can claim it.
    """

    def __init__(self, context: PoolContext, provisioner: Provisioner) -> None:
        self.context = context
        self.provisioner = provisioner
        self._scheduler = context.executor.scheduler
        self._queue = SharedQueue(context.directory)
        self._templates = TemplateCache(context.directory, inherits_environment=False)
        self._template_id = 0
        self._unclaimed: dict[int, Attempt] = {}
        self._uncommitted: list[Attempt] = []
        self._unpublished: list[Attempt] = []
        self._revocations: dict[int, Attempt] = {}
        self._failing_ids: set[int] = set()
        self._added_count = 0
        self._is_open = True
        self._spool_error = ""
        self._blockage: Blockage | None = None
        self._last_report: BatchStatusReport | None = None
        self._exchange_requested = context.exchange_requested

    @property
    def accepts_attempts(self) -> bool:
        """Whether the step's new attempts may join this pool."""
        context = self.context
        is_current = context.step.plan is context.step_plan and self._added_count < _MAX_ATTEMPTS
        return self._is_open and is_current and not self.provisioner.failure_cause

    @property
    def _has_work(self) -> bool:
        jobs = self.provisioner.active_jobs
        return bool(self._unclaimed) or any(job.live_attempts for job in jobs)

    def add_attempts(self, attempts: list[Attempt]) -> None:
        """Add attempts, which `publish_attempts` makes available after their commit."""
        self._unclaimed |= {attempt.id: attempt for attempt in attempts}
        self._uncommitted += attempts
        self._added_count += len(attempts)

    def publish_attempts(self) -> None:
        if self._last_report:
            self._last_report.apply_to(self._scheduler, self._uncommitted)
        if self._blockage:
            self._scheduler.handle_attempts_blocked(
                get_engine_time(), self._uncommitted, self._blockage
            )
        self._unpublished += self._uncommitted
        self._uncommitted.clear()
        self._exchange_requested.set()

    def withdraw_attempt(self, attempt: Attempt) -> None:
        """Revoke, cancel or abandon `attempt`, as `BatchJob.withdraw_attempt` describes."""
        if attempt.id in self._unclaimed:
            self._revocations[attempt.id] = attempt
            self._exchange_requested.set()
            return
        for job in self.provisioner.active_jobs:
            if attempt.id in job.live_attempts:
                job.withdraw_attempt(attempt)
                self._exchange_requested.set()

    def request_usage(self, attempt_ids: set[int]) -> None:
        """Ask the batch jobs that run any of `attempt_ids` for samples."""
        for job in self.provisioner.active_jobs:
            if job.request_usage(attempt_ids):
                self._exchange_requested.set()

    def send_to_attempt(self, attempt: Attempt, message: ControlMessage) -> bool:
        """Queue `message` for the batch job that has `attempt`. Return False if none has."""
        for job in self.provisioner.active_jobs:
            if attempt.id in job.live_attempts:
                job.pending_messages.append(message)
                self._exchange_requested.set()
                return True
        return False

    async def run_until_ended(self, stored_submissions: StoredSubmissions | None) -> None:
        """Run the pool. With `stored_submissions`, an earlier engine has written its spool."""
        if stored_submissions is None:
            await self._create_spool()
        else:
            self._is_open = False
            await self._restore_spool(stored_submissions)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._run_exchange_loop())
            tasks.create_task(self._run_scheduler_loop())

    def _stop_loops(self) -> None:
        """Accept no more attempts once either loop ends, and wake the other loop."""
        self._is_open = False
        self._exchange_requested.set()
        self.context.update_requested.set()

    async def _create_spool(self) -> None:
        """Write the spool with the first attempts, or fail them if that is impossible."""
        context = self.context
        template = self._build_template(next(iter(self._unclaimed.values())))
        environment = script.render_environment_file(context.step.job.submitter.environ)
        try:
            async with context.cluster.spool_write_lock:
                await context.save_record(context.tag, context.directory, None)
                create_directory = context.root.create_pool_directory
                await run_in_batch_pool(create_directory, context.directory, environment, template)
                if context.plan.settings.send:
                    staging_area = context.executor.staging_area
                    await staging_area.copy_shared_inputs(context.step, context.directory / "sent")
                if error := await self._exchange_messages():
                    raise error
        except GridtuiError as error:
            self._end_unclaimed(f"An input was not sent: {error}. Fix that, and rerun.")
        except (OSError, ValueError) as error:
            self._end_unclaimed(context.describe_write_error(error))

    def _build_template(self, attempt: Attempt) -> StepTemplate:
        template, _ = self._templates.build_launch_messages(attempt, self._scheduler.state.config)
        assert isinstance(template, StepTemplate)
        self._template_id = template.template_id
        # The batch script cannot export some names, such as those of bash's functions.
        unexported = {
            name: value
            for name, value in self.context.step.job.submitter.environ.items()
            if not script.EXPORTABLE_NAME_PATTERN.fullmatch(name)
        }
        staging = template.staging
        staging = staging and staging._replace(shared_directory=str(self.context.directory))
        return template._replace(env=unexported | template.env, staging=staging)

    def _build_entry(self, attempt: Attempt) -> QueueEntry:
        *_, request = self._templates.build_launch_messages(attempt, self._scheduler.state.config)
        assert isinstance(request, StartRequest)
        request = request._replace(template_id=self._template_id)
        return QueueEntry(attempt.id, encode_frames([request]))

    async def _restore_spool(self, stored_submissions: StoredSubmissions) -> None:
        """Read the spool of an earlier engine, waiting for as long as it is unreadable."""
        self._uncommitted.clear()
        while any(attempt.ended_at is None for attempt in self._unclaimed.values()):
            try:
                await self._load_spool(stored_submissions)
                return
            except FileNotFoundError as error:
                self._handle_spool_deleted(error)
            except (OSError, ValueError) as error:
                text = f"its batch job is unreachable: {format_file_error(error)}"
                self._publish_report(BatchStatusReport(None, text, is_unreachable=True))
                await asyncio.sleep(_MAX_EXCHANGE_SECONDS)
        self._end_unclaimed(cause="")

    def _handle_spool_deleted(self, error: FileNotFoundError) -> None:
        """End the unclaimed attempts as lost, because a claim that is now gone may have run one."""
        self._end_unclaimed(f"Its spool was deleted: {error.filename}", EndReason.LOST)

    async def _load_spool(self, stored_submissions: StoredSubmissions) -> None:
        context = self.context
        version = await run_in_batch_pool(read_spool_version, context.directory)
        if version == PREASSIGNED_SPOOL_VERSION:
            self._restore_preassigned_attempts(stored_submissions[context.tag][1])
            return
        claimable_ids = await run_in_batch_pool(self._queue.load_published_ids)
        await self.provisioner.restore_submissions(stored_submissions)
        for attempt_id in self._unclaimed.keys() - claimable_ids:
            self._revocations[attempt_id] = self._unclaimed[attempt_id]

    def _restore_preassigned_attempts(self, submission_id: str | None) -> None:
        """Give each attempt to the batch job in its location, as if that job had claimed it."""
        ids_by_location: dict[BatchLocation, list[int]] = {}
        for attempt in self._unclaimed.values():
            assert isinstance(attempt.location, BatchLocation)
            ids_by_location.setdefault(attempt.location, []).append(attempt.id)
        jobs = self.provisioner.restore_preassigned_jobs(list(ids_by_location), submission_id)
        for job, attempt_ids in zip(jobs, ids_by_location.values(), strict=True):
            self._assign_attempts(job, attempt_ids)

    async def _run_exchange_loop(self) -> None:
        """Exchange messages through the spool, more often while messages are arriving."""
        interval = _MIN_EXCHANGE_SECONDS
        while self._has_work or any(job.has_unsent_messages for job in self._list_polled_jobs()):
            self._exchange_requested.clear()
            started_at = time.monotonic()
            await self._exchange_messages()
            duration = time.monotonic() - started_at
            jobs = self._list_polled_jobs()
            self._publish_statuses()
            if self.provisioner.needs_update(self._count_waiting_attempts()) or not self._has_work:
                self.context.update_requested.set()
            if not self._has_work:
                continue
            if not (jobs or self._spool_error):
                watcher = self.context.root.claim_watcher
                await watcher.wait_for_file(self._queue.next_claim_path, self._exchange_requested)
                interval = _MIN_EXCHANGE_SECONDS
                continue
            has_messages = any(job.last_message_at > started_at for job in jobs)
            interval = (
                _MIN_EXCHANGE_SECONDS if has_messages else _EXCHANGE_BACKOFF_FACTOR * interval
            )
            interval = min(interval, _MAX_EXCHANGE_SECONDS)
            delay = min(max(interval, 2 * duration), _MAX_EXCHANGE_SECONDS)
            await wait_for_event(delay, self._exchange_requested)
        self._stop_loops()

    def _list_polled_jobs(self) -> list[BatchJob]:
        return [job for job in self.provisioner.active_jobs if job.needs_exchange]

    async def _exchange_messages(self) -> OSError | None:
        """Synchronize with the queue and each started batch job, and return the queue's error."""
        entries: list[QueueEntry] = []
        attempts, self._unpublished = self._unpublished, []
        for chunk in batched(attempts, _ATTEMPTS_PER_SLICE, strict=False):
            entries += (self._build_entry(item) for item in chunk if item.id in self._unclaimed)
            await pause_for_clients()
        revoked_ids = list(self._revocations)
        outgoing = [(job, job.pending_messages.copy()) for job in self._list_polled_jobs()]
        results, update = await run_in_batch_pool(
            _exchange_files, outgoing, self._queue, entries, revoked_ids
        )
        for owner, attempt_ids in update.claimed_ids.items():
            if job := self.provisioner.record_claim(owner, len(attempt_ids)):
                self._assign_attempts(job, attempt_ids)
        for (job, sent), result in zip(outgoing, results, strict=True):
            if not job.has_ended:
                # A cache may hide a claim for longer than the messages about its attempts.
                self._assign_attempts(job, result.list_attempt_ids())
            job.handle_exchange_result(sent, result)
            if result.has_more:
                self._exchange_requested.set()
        self._spool_error = format_file_error(update.error) if update.error else ""
        self.provisioner.is_paused = update.error is not None
        if update.error is None:
            for id_chunk in batched(revoked_ids, _ATTEMPTS_PER_SLICE, strict=False):
                self._complete_revocations(id_chunk)
                await pause_for_clients()
        elif isinstance(update.error, FileNotFoundError):
            self._handle_spool_deleted(update.error)
        return update.error

    def _assign_attempts(self, job: BatchJob, attempt_ids: Iterable[int]) -> None:
        attempts = [attempt for id_ in attempt_ids if (attempt := self._unclaimed.pop(id_, None))]
        job.add_attempts(attempts)
        for attempt in attempts:
            if self._revocations.pop(attempt.id, None):
                job.withdraw_attempt(attempt)

    def _complete_revocations(self, attempt_ids: Iterable[int]) -> None:
        for attempt_id in attempt_ids:
            if attempt := self._revocations.pop(attempt_id, None):
                del self._unclaimed[attempt_id]
                cause = self.provisioner.failure_cause if attempt_id in self._failing_ids else ""
                self._release_attempt(attempt, cause)

    def _end_unclaimed(self, cause: str, reason: EndReason = EndReason.FAILED) -> None:
        self._is_open = False
        for attempt in self._unclaimed.values():
            self._release_attempt(attempt, cause, reason)
        self._unclaimed.clear()
        self._revocations.clear()

    def _release_attempt(
        self, attempt: Attempt, cause: str, reason: EndReason = EndReason.FAILED
    ) -> None:
        """End an unclaimed attempt with `cause`, or return it to the scheduler if there is none."""
        if attempt.ended_at is not None:
            return
        if cause and not attempt.stop_intent:
            outcome = AttemptOutcome(reason, cause)
            self._scheduler.handle_attempt_ended(get_engine_time(), attempt, outcome)
        else:
            self._scheduler.handle_attempt_returned(get_engine_time(), attempt)

    async def _run_scheduler_loop(self) -> None:
        """Run the batch scheduler's commands, and fail the attempts that no job will claim."""
        provisioner, update_requested = self.provisioner, self.context.update_requested
        while self._has_work:
            update_requested.clear()
            await provisioner.update_batch_jobs(self._count_waiting_attempts)
            if provisioner.has_failed:
                self._failing_ids |= self._unclaimed.keys() - self._revocations.keys()
                self._revocations |= self._unclaimed
                self._exchange_requested.set()
            self._publish_statuses()
            await wait_for_event(provisioner.seconds_until_update, update_requested)
        self._stop_loops()
        await provisioner.cancel_remaining_jobs()

    def _count_waiting_attempts(self) -> int:
        return len(self._unclaimed) - len(self._revocations)

    def _publish_statuses(self) -> None:
        report = self.provisioner.publish_statuses()
        blockage = self.provisioner.find_blockage()
        if self._spool_error:
            report = report._replace(description=f"its spool is unusable: {self._spool_error}")
            blockage = Blockage(report.description, "It continues once that is fixed.")
        if blockage != self._blockage:
            self._blockage = blockage
            attempts = self._unclaimed.values()
            self._scheduler.handle_attempts_blocked(get_engine_time(), attempts, blockage)
        self._publish_report(report)

    def _publish_report(self, report: BatchStatusReport) -> None:
        if report != self._last_report:
            self._last_report = report
            report.apply_to(self._scheduler, self._unclaimed.values())


def _exchange_files(
    outgoing: list[tuple[BatchJob, list[ControlMessage]]],
    queue: SharedQueue,
    entries: list[QueueEntry],
    revoked_ids: list[int],
) -> tuple[list[ExchangeResult], QueueUpdate]:
    # Revocations go first, or the slot of a cancelled attempt could take one of them.
    queue.publish_changes(entries, revoked_ids)
    results = [job.channel.exchange_messages(messages) for job, messages in outgoing]
    # The claims are read last, so that they include those of a runner that has reported its exit.
    return results, queue.synchronize_log()
