"""Delivers notifications: stores each with its cause, runs its `notify` command, and retries it.

Delivery is at least once. A notification is deleted from the store only after its command has
succeeded or has used up its retries, so the next engine repeats one that a crash interrupted.
"""

import asyncio
import contextlib
import os
import signal
import sqlite3
import subprocess
import uuid
from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

from msgspec import structs

from gridtui.core.events import EventKind, NotificationTrigger
from gridtui.core.job_outcome import get_job_state
from gridtui.core.model import Job
from gridtui.core.plan import BUSINESS_DATE_VARIABLE, JobPlan, Submitter
from gridtui.core.reporting.notification_text import format_notification_text
from gridtui.core.scheduler import Scheduler
from gridtui.core.states import JobState
from gridtui.engine.clock import get_engine_time
from gridtui.engine.concurrency import create_background_task, run_in_new_thread
from gridtui.engine.job_loader import JobLoadError
from gridtui.engine.storage.schema import NotificationRecord
from gridtui.engine.storage.store import Store
from gridtui.formats.durations import format_duration
from gridtui.runner.shared.process_limits import apply_process_limits

RETRY_DELAYS_SECONDS = (2, 10, 60, 300, 900)
DIRECTORY_TIMEOUT_SECONDS = 15
_MAX_CONCURRENT_COMMANDS = 32
_STDERR_TAIL_BYTES = 300


class Notifier:
    """Runs `notify` commands in the background. A job's first tries run in order."""

    def __init__(
        self, scheduler: Scheduler, store: Store, find_job: Callable[[int], Job | None]
    ) -> None:
        self._scheduler = scheduler
        self._store = store
        self._find_job = find_job
        self.uncommitted_records: dict[str, NotificationRecord] = {}
        """The notifications that the next commit must store, by id."""
        self._undelivered_ids: set[str] = set()
        self._command_tasks: set[asyncio.Task[None]] = set()
        self._locks_by_job: WeakValueDictionary[int | None, asyncio.Lock] = WeakValueDictionary()
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_COMMANDS)

    def add_notification(
        self,
        plan: JobPlan,
        submitter: Submitter,
        trigger: NotificationTrigger,
        text: str,
        job_id: int | None = None,
        job_state: JobState | None = None,
    ) -> None:
        """Have the next commit store a notification, if `plan` has a `notify` command.

        Record its cause as an event in the same iteration, which also requests that commit.

        Args:
            plan: Provides the command, its directory and its time limit.
            submitter: Provides the command's environment, umask and limits.
            trigger: The value of GRIDTUI_EVENT.
            text: The command's standard input.
            job_id: The value of GRIDTUI_ID. Forgetting that job discards the notification.
            job_state: The value of GRIDTUI_STATE.
        """
        if not plan.settings.notify:
            return
        notification_id = str(uuid.uuid7())
        variables = {
            "GRIDTUI_ID": str(job_id or ""),
            "GRIDTUI_STATE": str(job_state or ""),
            "GRIDTUI_EVENT": str(trigger),
            "GRIDTUI_EVENT_ID": notification_id,
        }
        if plan.business_date:
            variables[BUSINESS_DATE_VARIABLE] = plan.business_date
        self.uncommitted_records[notification_id] = NotificationRecord(
            id=notification_id,
            job_id=job_id,
            trigger=trigger,
            command=plan.settings.notify,
            directory=plan.submit_directory,
            environ=submitter.environ | variables,
            umask=submitter.umask,
            process_limits=submitter.process_limits,
            timeout_seconds=plan.settings.hook_time_limit,
            text=text,
        )

    def collect_job_notifications(self) -> None:
        """Add the notifications that the scheduler has queued, with each job's current summary."""
        for job, trigger in self._scheduler.take_notifications():
            text = format_notification_text(self._scheduler.state, job, trigger)
            job_state = get_job_state(job)
            self.add_notification(job.plan, job.submitter, trigger, text, job.id, job_state)

    def handle_commit(self) -> None:
        """Start to deliver the notifications that were just stored."""
        for record in self.uncommitted_records.values():
            self._start_delivery(record)
        self.uncommitted_records.clear()

    def handle_commit_failure(self) -> None:
        """Deliver the notifications unstored, so that a full disk does not silence them."""
        for record in self.uncommitted_records.values():
            self._start_delivery(record)

    def restore_notifications(self) -> None:
        """Retry the notifications that the previous engine did not deliver."""
        for record in self._store.list_notifications():
            if record.retry_count < len(RETRY_DELAYS_SECONDS):
                self._undelivered_ids.add(record.id)
                self._retry_notification(record)
            else:
                self._handle_failure(record, "was interrupted by a restart of the engine")

    async def wait_for_pending(self, timeout_seconds: float) -> None:
        """Wait for the commands that are running or due. Retries are left to the next engine."""
        if self._command_tasks:
            await asyncio.wait(self._command_tasks, timeout=timeout_seconds)

    def _start_delivery(self, record: NotificationRecord) -> None:
        if record.id not in self._undelivered_ids:
            self._undelivered_ids.add(record.id)
            self._start_command(record)

    def _start_command(self, record: NotificationRecord) -> None:
        task = create_background_task(self._run_command(record))
        self._command_tasks.add(task)
        task.add_done_callback(self._command_tasks.discard)

    async def _run_command(self, record: NotificationRecord) -> None:
        async with self._locks_by_job.setdefault(record.job_id, asyncio.Lock()), self._semaphore:
            error = await _run_notify_command(record)
        if error:
            self._handle_failure(record, error)
        else:
            self._delete_notification(record)

    def _handle_failure(self, record: NotificationRecord, error: str) -> None:
        """Record a failed try as an event, and schedule the next retry if one is left."""
        job, is_job_forgotten = None, False
        with contextlib.suppress(JobLoadError):
            job = self._find_job(record.job_id) if record.job_id else None
            is_job_forgotten = bool(record.job_id and not job)
        text = f"notify {error.rstrip('.: ')} (event {record.trigger}). "
        if is_job_forgotten or record.retry_count == len(RETRY_DELAYS_SECONDS):
            self._delete_notification(record)
            text += "It is not retried again"
        else:
            delay = RETRY_DELAYS_SECONDS[record.retry_count]
            asyncio.get_running_loop().call_later(delay, self._retry_notification, record)
            text += f"Retry {record.retry_count + 1} is in {format_duration(delay)}"
        subject = str(record.job_id or "")
        self._scheduler.record_event(get_engine_time(), EventKind.HOOK, job, subject, text)

    def _retry_notification(self, record: NotificationRecord) -> None:
        record = structs.replace(record, retry_count=record.retry_count + 1)
        # The count is stored first, so that a command that crashes the engine is not retried
        # without limit. A full disk must not prevent the retry.
        with contextlib.suppress(sqlite3.Error):
            is_stored = self._store.update_notification(record)
            if not is_stored and record.id not in self.uncommitted_records:
                self._undelivered_ids.discard(record.id)
                return
        self._start_command(record)

    def _delete_notification(self, record: NotificationRecord) -> None:
        self._undelivered_ids.discard(record.id)
        self.uncommitted_records.pop(record.id, None)
        # If this fails, the next engine repeats the notification with the same id.
        with contextlib.suppress(sqlite3.Error):
            self._store.delete_notification(record.id)


async def _select_working_directory(directory: str) -> str:
    """Return `directory`, or / if it is gone or hangs. A spawn there would block the engine."""
    with contextlib.suppress(TimeoutError, RuntimeError):  # the latter if no thread can start
        async with asyncio.timeout(DIRECTORY_TIMEOUT_SECONDS):
            if await run_in_new_thread(os.access, f"{directory}/.", os.X_OK):
                return directory
    return "/"


async def _run_notify_command(record: NotificationRecord) -> str | None:
    """Run the command with `record.text` as its input, and return a description of any failure."""
    limits = record.process_limits
    try:
        process = await asyncio.create_subprocess_shell(
            record.command,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.PIPE,
            cwd=await _select_working_directory(record.directory),
            env=record.environ,
            umask=record.umask,
            preexec_fn=partial(apply_process_limits, limits) if limits else None,
            start_new_session=True,
        )
    except OSError as error:
        return f"could not be run: {error.strerror}"
    except subprocess.SubprocessError:
        return "could not be started within the submitter's limit on memory"
    assert process.stdin and process.stderr
    stderr_tail = b""
    try:
        async with asyncio.timeout(record.timeout_seconds):
            process.stdin.write(record.text.encode(errors="backslashreplace"))
            process.stdin.close()
            while data := await process.stderr.read(65536):
                stderr_tail = (stderr_tail + data)[-_STDERR_TAIL_BYTES:]
            await process.wait()
    except TimeoutError:
        # If the command has exited, a background process still holds its standard error.
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            return "was killed at its hook_time_limit"
    if process.returncode:
        return f"failed with status {process.returncode}: {os.fsdecode(stderr_tail).strip()}"
    return None
