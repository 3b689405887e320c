"""The base of the screens that follow one job's timings."""

import gc
import math
import time
from functools import partial
from typing import Literal

from gridtui.client.timing_reader import TimingReader
from gridtui.console.navigation import ShowTimings
from gridtui.console.screens.base import BaseScreen
from gridtui.console.state.workers import BackgroundFetcher
from gridtui.console.text import formatting
from gridtui.console.text.formatting import StyledLine, make_line
from gridtui.core.timing.job_timings import JobTimings
from gridtui.core.timing.wall_time import PhaseKind
from gridtui.errors import GridtuiError

PHASE_STYLES = {
    PhaseKind.RUNNING: "primary",
    PhaseKind.QUEUED: "muted",
    PhaseKind.BLOCKED: "error",
}
_MIN_REFRESH_INTERVAL_SECONDS = 0.5
_MAX_CPU_FRACTION = 0.04
"""The analysis competes with key handling for the GIL, so a large job is refreshed less often."""
_MAX_CPU_FRACTION_WHILE_TYPING = 0.005


class JobTimingScreen[ResultT](BaseScreen):
    """A screen that analyses a job's timings in a thread, and again while the job changes."""

    def __init__(self, job_id: int) -> None:
        super().__init__()
        self.job_id = job_id
        self.error_message = ""
        """Why the last read failed, if it did."""
        self._reader: TimingReader | None = None
        self._fetcher = BackgroundFetcher(self, self._handle_result, self._handle_error)
        self._next_refresh_at = 0.0
        self._max_delay_seconds = 0.0
        """How long a refresh that is due may wait for a pause between keys."""
        self._generation = 0

    def analyse_timings(self, timings: JobTimings) -> ResultT:
        """Return what the screen shows. This runs in a thread, and may call the engine."""
        raise NotImplementedError

    def show_result(self, result: ResultT) -> None:
        """Give a result of `analyse_timings` to the panels."""
        raise NotImplementedError

    def request_refresh(self) -> None:
        """Analyse the job again at once, even if it has not changed."""
        self._generation += 1
        self._next_refresh_at = 0

    def get_binding_state(self) -> object:
        return self.focused, self.engine_state.role

    def update_panels(self) -> None:
        engine_state, now = self.engine_state, time.monotonic()
        job = engine_state.jobs.get(self.job_id)
        is_active = job is not None and job.ended_at is None
        is_user_typing = self.context.redraw_throttle.is_in_grace_period
        delay_seconds = self._max_delay_seconds if is_user_typing else 0
        if is_active and now < self._next_refresh_at + delay_seconds:
            return
        self._next_refresh_at = math.inf if is_active else 0
        self._reader = self._reader or TimingReader(engine_state.client, str(self.job_id))
        key = job, engine_state.is_connected, self._generation, now if is_active else None
        self._fetcher.fetch_if_changed(key, partial(self._read_and_analyse, self._reader))

    def _read_and_analyse(self, reader: TimingReader) -> tuple[ResultT, float]:
        started_at = time.thread_time()
        # Collections would traverse the new columns many times, for a third of the total time.
        gc.disable()
        try:
            result = self.analyse_timings(reader.read_timings())
        finally:
            gc.enable()
        return result, time.thread_time() - started_at

    def _handle_result(self, outcome: tuple[ResultT, float]) -> None:
        result, cpu_seconds = outcome
        interval = max(_MIN_REFRESH_INTERVAL_SECONDS, cpu_seconds / _MAX_CPU_FRACTION)
        self._next_refresh_at = time.monotonic() + interval
        self._max_delay_seconds = cpu_seconds / _MAX_CPU_FRACTION_WHILE_TYPING
        self.error_message = ""
        self.show_result(result)
        self.schedule_sync()

    def _handle_error(self, error: GridtuiError) -> None:
        self._next_refresh_at = time.monotonic() + _MIN_REFRESH_INTERVAL_SECONDS
        # A sync repeats the failed read, so only a new message may cause one.
        if error.message != self.error_message:
            self.error_message = error.message
            self.schedule_sync()

    def action_timings(self, screen_name: Literal["timeline", "stats"]) -> None:
        self.post_message(ShowTimings(self.job_id, screen_name, replaces_screen=True))

    def format_heading(self, title: str) -> StyledLine:
        """Return `title` with the job's number, name and state."""
        job = self.engine_state.jobs.get(self.job_id)
        name = formatting.truncate_middle(job.name, self.size.width // 4) if job else ""
        return formatting.join_parts(
            [
                [(title, "bold")],
                make_line(f"{self.job_id} {name}".rstrip()),
                formatting.format_state(job.state_label) if job else [],
            ]
        )
