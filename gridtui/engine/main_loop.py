"""The engine's iteration: let the scheduler decide, commit the changes, and only then act."""

import asyncio
import logging
import shutil
import sqlite3
from collections import deque
from weakref import WeakValueDictionary

from gridtui.core.events import EventKind
from gridtui.core.model import Attempt, Job
from gridtui.core.scheduler import Scheduler
from gridtui.core.scheduling.scheduler_state import Effects
from gridtui.engine.active_config import ActiveConfig
from gridtui.engine.clock import get_engine_time
from gridtui.engine.clock_sync import ClockSynchronizer
from gridtui.engine.concurrency import CLIENT_PAUSE_SECONDS
from gridtui.engine.crash_recovery import CrashHistory, exit_after_exception
from gridtui.engine.directory_lease import DirectoryLease
from gridtui.engine.downtime import record_downtime
from gridtui.engine.executors.base import Executor, ExecutorContext
from gridtui.engine.executors.batch.executor import BatchExecutor
from gridtui.engine.executors.nodes.executor import NodeExecutor
from gridtui.engine.executors.nodes.login_prompts import LoginPromptBroker
from gridtui.engine.executors.runner_messages import RunnerMessageHandler
from gridtui.engine.executors.stdin_feeder import StdinFeeder
from gridtui.engine.executors.traces import TraceCheckpointer
from gridtui.engine.group_commit import MAX_GROUP_RESULT_COUNT, compute_commit_delay
from gridtui.engine.job_loader import load_stored_job, restore_active_jobs
from gridtui.engine.monitoring.forecaster import Forecaster
from gridtui.engine.monitoring.sampler import UsageSampler
from gridtui.engine.notifier import Notifier
from gridtui.engine.schedules.manager import ScheduleManager
from gridtui.engine.step_templates import get_private_output_directory
from gridtui.engine.storage.store import Store
from gridtui.engine.subscriptions import SubscriberRegistry
from gridtui.engine.transfer.staging import StagingArea
from gridtui.engine.transfer.stdin_files import delete_unused_stdin_files
from gridtui.errors import EngineError
from gridtui.runner.shared.control_messages import SuspendRequest
from gridtui.state_directory import StateDirectory

log = logging.getLogger(__name__)

_COMMIT_RETRY_SECONDS = 1.0
_RECENT_JOB_COUNT = 4


class Engine:
    """Connects the scheduler to the store, the executors, the notifier and the subscribers."""

    def __init__(
        self, state_directory: StateDirectory, store: Store, lease: DirectoryLease
    ) -> None:
        self.state_directory = state_directory
        self.store = store
        self.lease = lease
        self.watchdog_pid: int | None = None
        self.clock_synchronizer = ClockSynchronizer(store)
        self.started_at = get_engine_time()
        self.stop_requested = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._scheduled_iteration: asyncio.Handle | None = None
        self._next_iteration_at = 0.0
        """The event loop's time before which no scheduled iteration runs."""
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due_at: float | None = None
        # A job has exactly one object for as long as anything refers to it, even after it ends.
        self._loaded_jobs: WeakValueDictionary[int, Job] = WeakValueDictionary()
        self._recent_jobs: deque[Job] = deque(maxlen=_RECENT_JOB_COUNT)

        self.active_config = ActiveConfig(state_directory, store)
        scheduler = Scheduler(self.active_config.config, self.started_at, self.schedule_iteration)
        self.scheduler = scheduler
        self.state = scheduler.state
        self.subscribers = SubscriberRegistry()
        self.notifier = Notifier(scheduler, store, self.find_job)
        self.schedule_manager = ScheduleManager(
            scheduler, store, self.notifier, self.commit_or_raise
        )
        self.prompt_broker = LoginPromptBroker(self.subscribers.notify_subscribers)
        self.staging_area = StagingArea(scheduler, state_directory.path, store.id)
        self.stdin_feeder = StdinFeeder(scheduler, self.get_executor)
        self.message_handler = RunnerMessageHandler(
            scheduler,
            state_directory.path,
            self.staging_area,
            self.stdin_feeder.handle_stream_trace,
        )
        self.trace_checkpointer = TraceCheckpointer(self.state, self.message_handler, store)
        context = ExecutorContext(
            scheduler=scheduler,
            store=store,
            message_handler=self.message_handler,
            staging_area=self.staging_area,
            state_directory_path=state_directory.path,
            schedule_iteration=self.schedule_iteration,
            commit_full_group=self._commit_full_group,
        )
        self.node_executor = NodeExecutor(context, self.prompt_broker)
        self._executors: list[Executor] = [self.node_executor, BatchExecutor(context)]
        self.forecaster = Forecaster(scheduler, store, self.subscribers)
        self.usage_sampler = UsageSampler(
            self.state, self.subscribers, self._executors, self.node_executor
        )

        crash_history = CrashHistory(store, lease.previous_record)
        store.restore_state(scheduler)
        restore_active_jobs(scheduler, store, lease, crash_history)
        record_downtime(scheduler, store, lease)
        crash_history.report_crashes(scheduler)
        self._loaded_jobs.update(self.unarchived_jobs)
        self.trace_checkpointer.restore_traces()
        self.staging_area.remove_orphaned_directories()
        for executor in self._executors:
            executor.restore_attempts()
        self.notifier.restore_notifications()
        self.schedule_iteration()

    @property
    def error_message(self) -> str:
        """The store's or the configuration's current error, or ""."""
        return self.state.store_error or self.active_config.error_message

    @property
    def unarchived_jobs(self) -> dict[int, Job]:
        """The active jobs, and the jobs whose end is not yet committed, as on a full disk."""
        return self.state.active_jobs | {job.id: job for job in self.state.effects.dirty_jobs}

    def get_executor(self, attempt: Attempt) -> Executor:
        return next(executor for executor in self._executors if executor.owns_attempt(attempt))

    def find_job(self, job_id: int) -> Job | None:
        """Return a job, loading it from the store if it has ended. May raise JobLoadError."""
        job = self._loaded_jobs.get(job_id)
        if job is None and (job := load_stored_job(self.store, job_id)):
            self.scheduler.restore_job(job)
        if job:
            self.cache_job(job)
        return job

    def cache_job(self, job: Job) -> None:
        self._loaded_jobs[job.id] = job
        if job not in self._recent_jobs:
            self._recent_jobs.append(job)

    def forget_jobs(self, job_ids: list[int], events_before: float = 0) -> None:
        """Delete ended jobs, and the events of no job that are older than `events_before`."""
        self.store.delete_jobs(job_ids, events_before)
        for job_id in job_ids:
            directory = get_private_output_directory(self.state_directory.path, job_id)
            shutil.rmtree(directory, ignore_errors=True)
            if (job := self._loaded_jobs.pop(job_id, None)) and job in self._recent_jobs:
                self._recent_jobs.remove(job)
        delete_unused_stdin_files(self.state_directory)
        self.subscribers.publish_forgotten_jobs(job_ids)

    def reload_config(self) -> None:
        """Apply the configuration that is on disk now. An invalid one changes nothing."""
        now, old_error = get_engine_time(), self.active_config.error_message
        if self.active_config.reload_files():
            self.scheduler.handle_config_changed(now, self.active_config.config)
            self.node_executor.handle_config_changed()
            self.scheduler.record_event(
                now, EventKind.CONFIG, None, "", "the configuration was reloaded"
            )
        if (error := self.active_config.error_message) != old_error:
            if error:
                self.scheduler.record_event(now, EventKind.CONFIG, None, "", error)
            self.subscribers.notify_subscribers()

    def schedule_iteration(self) -> None:
        """Run an iteration after the callbacks that are ready now, so one commit covers them."""
        if self._scheduled_iteration is None:
            self._scheduled_iteration = self._loop.call_soon(self._run_scheduled_iteration)

    def _run_scheduled_iteration(self) -> None:
        if self._next_iteration_at > self._loop.time():
            due_at = self._next_iteration_at
            self._scheduled_iteration = self._loop.call_at(due_at, self.run_iteration)
        else:
            self.run_iteration()

    def _commit_full_group(self) -> None:
        ended_count = len(self.state.effects.ended_attempts)
        if ended_count >= MAX_GROUP_RESULT_COUNT and not self.state.store_error:
            self.run_iteration()

    def commit_or_raise(self) -> None:
        """Run an iteration now, and raise EngineError unless every change is then on disk."""
        self.run_iteration()
        if self.stop_requested.is_set():
            raise EngineError("The engine is stopping. Try again.")
        if self.state.store_error:
            raise EngineError(self.state.store_error)

    def run_iteration(self) -> None:
        """Run timers, dispatch subjobs, commit the effects, and then perform them."""
        if self._scheduled_iteration:
            self._scheduled_iteration.cancel()
            self._scheduled_iteration = None
        if self.stop_requested.is_set():
            return
        try:
            self._decide_commit_and_act()
        except Exception as error:
            exit_after_exception(self.lease, error)

    def _decide_commit_and_act(self) -> None:
        started_at = self._loop.time()
        self.scheduler.advance_time(get_engine_time())
        if not self.state.store_error:
            self.scheduler.dispatch_subjobs()
            for executor in self._executors:
                executor.prepare_launches(self.state.effects.attempts_to_launch)
        self.scheduler.update_blocked_jobs()
        self.notifier.collect_job_notifications()
        is_committed = self._commit_effects()
        # Connecting and cancelling are safe without a commit, and may be what frees a full disk.
        self.node_executor.connect_nodes(self.scheduler.take_connection_requests())
        if is_committed:
            self._next_iteration_at = started_at + compute_commit_delay(self.state)
            self._perform_effects(self.scheduler.take_effects())
            if self.state.is_dispatch_incomplete:
                self._next_iteration_at = self._loop.time() + CLIENT_PAUSE_SECONDS
            self._set_timer(self.state.next_timer_at)
        else:
            for executor in self._executors:
                executor.cancel_attempts(
                    _filter_owned(executor, self.state.effects.attempts_to_stop)
                )
            self.notifier.handle_commit_failure()
            self.subscribers.publish_blocked_jobs(self.state.active_jobs.values())
            self._set_timer(self.state.now + _COMMIT_RETRY_SECONDS)

    def _perform_effects(self, effects: Effects) -> None:
        """Act on committed `effects`: launch and stop attempts, publish, and notify."""
        self.message_handler.handle_commit(effects)
        self.staging_area.handle_commit(effects)
        for executor in self._executors:
            executor.launch_attempts(_filter_owned(executor, effects.attempts_to_launch))
            executor.revoke_attempts(_filter_owned(executor, effects.attempts_to_revoke))
            executor.cancel_attempts(_filter_owned(executor, effects.attempts_to_stop))
            for attempt in _filter_owned(executor, effects.attempts_to_suspend_or_resume):
                request = SuspendRequest(attempt.id, bool(attempt.suspend_reason))
                executor.send_control_message(attempt, request)
            executor.handle_commit(effects)
        self.subscribers.publish_effects(effects)
        self.notifier.handle_commit()

    def _commit_effects(self) -> bool:
        """Write the pending effects to the store, and return whether that succeeded."""
        error_message = ""
        try:
            notifications = self.notifier.uncommitted_records.values()
            if self.state.effects.needs_commit or notifications:
                records = self.message_handler.list_uncommitted_records()
                self.store.commit_effects(self.state, records, notifications)
        except sqlite3.Error as error:
            error_message = format_store_write_error(self.state_directory, error)
        if error_message != self.state.store_error:
            log.warning(error_message or "The store can be written again")
            self.scheduler.handle_store_error(self.state.now, error_message)
            self.subscribers.notify_subscribers()
        return not error_message

    def _set_timer(self, due_at: float | None) -> None:
        if due_at != self._timer_due_at:
            if self._timer:
                self._timer.cancel()
            self._timer_due_at = due_at
            if due_at is not None:
                self._timer = self._loop.call_later(due_at - get_engine_time(), self._handle_timer)

    def _handle_timer(self) -> None:
        self._timer_due_at = None
        self.schedule_iteration()


def _filter_owned(executor: Executor, attempts: list[Attempt]) -> list[Attempt]:
    """Return those of `attempts` that `executor` runs and that are still live."""
    return [
        attempt
        for attempt in attempts
        if attempt.ended_at is None and executor.owns_attempt(attempt)
    ]


def format_store_write_error(state_directory: StateDirectory, error: sqlite3.Error) -> str:
    return (
        f"The store in {state_directory.path} cannot be written: {error}. Running subjobs "
        "continue, and nothing new starts until there is free space."
    )
