"""Keeps the selected job's subjobs and details up to date."""

import asyncio
import time
from contextlib import suppress

from gridtui.console.screens.base import BaseScreen
from gridtui.console.screens.jobs.failure_table import FailureCauseTable
from gridtui.console.screens.jobs.subjob_table import SubjobTable
from gridtui.console.state.engine_state import Subscription
from gridtui.console.state.workers import BackgroundFetcher
from gridtui.core.reporting.views import JobDetailView, JobView
from gridtui.protocol.requests import WatchRequest
from gridtui.protocol.responses import WatchUpdate

_JOB_LOAD_TIMEOUT_SECONDS = 3


class JobWatcher:
    """Fills `subjob_table` and `cause_table` with the data of one job at a time."""

    def __init__(
        self, screen: BaseScreen, subjob_table: SubjobTable, cause_table: FailureCauseTable
    ) -> None:
        self._screen = screen
        self._subjob_table = subjob_table
        self._cause_table = cause_table
        self._detail_fetcher = BackgroundFetcher(screen, self._handle_job_detail)
        self._subscription: Subscription | None = None
        self._watched_job_id: int | None = None
        self.is_loading = False
        """Whether the next action on subjobs must wait for the following two events."""
        self._rows_received = asyncio.Event()
        self._detail_received = asyncio.Event()

    def watch_job(self, job: JobView | None) -> None:
        """Switch to `job` if it is not the watched job, and refresh its details."""
        if (job_id := job.id if job else None) != self._watched_job_id:
            self._switch_job(job_id)
        if job:
            # Fetch a running job's details once a second, and any other job's on each change.
            key = job if job.ended_at or not job.started_at else (job.id, int(time.monotonic()))
            client = self._screen.engine_state.client
            self._detail_fetcher.fetch_if_changed(key, lambda: client.get_job(str(job.id)))

    async def wait_until_loaded(self) -> None:
        """Wait for the job's first rows and details, for at most _JOB_LOAD_TIMEOUT_SECONDS."""
        timeout_seconds = _JOB_LOAD_TIMEOUT_SECONDS if self._screen.engine_state.is_connected else 0
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                await self._rows_received.wait()
                await self._detail_received.wait()
        self.is_loading = False

    def _switch_job(self, job_id: int | None) -> None:
        """Discard the previous job's subjobs, and subscribe to those of `job_id`."""
        self.close_subscription()
        self._watched_job_id = job_id
        self._subjob_table.reset_model()
        self._cause_table.set_causes([])
        self._screen.refresh_bindings()
        self.is_loading = job_id is not None
        self._rows_received.clear()
        self._detail_received.clear()
        if job_id is not None:
            request = WatchRequest(
                job_id=job_id,
                detailed_job_ids=(job_id,),
                samples_usage=True,
                interval_seconds=self._screen.engine_state.update_interval_seconds,
            )
            client = self._screen.engine_state.client
            self._subscription = Subscription(self._screen, client, request, self._handle_update)

    def close_subscription(self) -> None:
        if self._subscription:
            self._subscription.close()

    def _handle_update(self, update: WatchUpdate, is_snapshot: bool) -> None:
        # After a reload, the indexes of the rows may mean other subjobs.
        if is_snapshot and self._rows_received.is_set():
            steps = self._subjob_table.steps
            self._subjob_table.reset_model()
            self._subjob_table.steps = steps
        self._rows_received.set()
        for rows in update.subjobs_by_job.values():
            self._subjob_table.model.update_rows(rows)
            self._sync_screen(is_first=is_snapshot)

    def _handle_job_detail(self, detail: JobDetailView) -> None:
        if detail.job.id == self._watched_job_id:
            self._subjob_table.steps = {step.index: step for step in detail.steps}
            self._subjob_table.model.set_failure_groups(detail.failure_groups)
            self._cause_table.set_causes(detail.failure_groups)
            self._sync_screen(is_first=not self._detail_received.is_set())
            self._detail_received.set()

    def _sync_screen(self, *, is_first: bool) -> None:
        if is_first:
            self._screen.schedule_sync()
        else:
            self._screen.handle_data_change()
