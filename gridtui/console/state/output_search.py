"""Keeps the results of a filter's `output:` terms current, by searching on the nodes."""

import time
from collections.abc import Callable

from textual.widget import Widget

from gridtui.client.api import EngineClient
from gridtui.client.output_scan import OutputSearchResult, search_job_outputs
from gridtui.console.state.workers import call_in_thread
from gridtui.errors import GridtuiError
from gridtui.formats.text import format_count

_TYPING_DELAY_SECONDS = 0.3
_MIN_REPEAT_SECONDS = 3.0
_REPEAT_INTERVAL_FACTOR = 10
"""The minimum interval between equal searches, as a multiple of a search's duration."""

type _SearchKey = tuple[int, tuple[str, ...]]
"""A job's id, and the patterns to find in its outputs."""


class OutputSearch:
    """Searches one job's outputs in a worker, and again while they may change."""

    def __init__(self, owner: Widget, on_change: Callable[[], object]) -> None:
        self._owner = owner
        self._on_change = on_change
        self._key: _SearchKey | None = None
        self._searched_version: object = None
        self._next_search_at = 0.0
        self._is_busy = False
        self._has_timer = False
        self._error_message = ""
        self.results_by_pattern: dict[str, OutputSearchResult] = {}
        """It is replaced, and never modified."""

    @property
    def status_text(self) -> str:
        """Why the results are absent or incomplete, or an empty string."""
        if self._key and not self.results_by_pattern:
            return self._error_message or "Searching the outputs…"
        results = self.results_by_pattern.values()
        if errors := {key: text for result in results for key, text in result.errors_by_id.items()}:
            outputs = format_count(len(errors), "output")
            return f"{outputs} not searched: {next(iter(errors.values()))}"
        return ""

    def update_search(
        self, client: EngineClient, job_id: int | None, patterns: tuple[str, ...], version: object
    ) -> None:
        """Search for `patterns`, unless that was done for this `version` of the job's subjobs.

        A `version` of None means that an output may be growing.
        """
        key = (job_id, patterns) if job_id is not None and patterns else None
        now = time.monotonic()
        if key != self._key:
            self._key = key
            self._searched_version = None
            self._next_search_at = now + _TYPING_DELAY_SECONDS
            self._error_message = ""
            self.results_by_pattern = {}
        if key is None or self._is_busy:
            return
        if version is not None and version == self._searched_version:
            return
        if now >= self._next_search_at:
            self._searched_version = version
            self._start_search(client, key)
        elif not self._has_timer:
            self._has_timer = True
            delay_seconds = min(self._next_search_at - now, _MIN_REPEAT_SECONDS)
            self._owner.set_timer(delay_seconds, self._handle_timer)

    def _handle_timer(self) -> None:
        self._has_timer = False
        self._on_change()

    def _start_search(self, client: EngineClient, key: _SearchKey) -> None:
        job_id, patterns = key
        started_at = time.monotonic()

        def search_outputs() -> dict[str, OutputSearchResult]:
            return {pattern: search_job_outputs(client, job_id, pattern) for pattern in patterns}

        def record_results(results: dict[str, OutputSearchResult], error_message: str = "") -> None:
            self._is_busy = False
            if key == self._key:
                now = time.monotonic()
                interval_seconds = _REPEAT_INTERVAL_FACTOR * (now - started_at)
                self._next_search_at = now + max(_MIN_REPEAT_SECONDS, interval_seconds)
                self.results_by_pattern = results
                self._error_message = error_message
                if error_message or any(result.errors_by_id for result in results.values()):
                    self._searched_version = None
            self._on_change()

        def record_error(error: GridtuiError) -> None:
            record_results({}, str(error))

        self._is_busy = True
        call_in_thread(self._owner, search_outputs, record_results, record_error)
