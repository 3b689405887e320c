"""The handle of a submitted job."""

import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import batched, chain
from typing import Any, Literal, Unpack

import msgspec

from gridtui.api.keywords import RerunKeywords
from gridtui.api.results import ResultRow, ResultTable
from gridtui.api.status import JobStatus
from gridtui.client.api import EngineClient
from gridtui.client.output_reader import OutputFollower, read_outputs
from gridtui.client.watch import follow_job_to_end
from gridtui.core.operations.request import OperationRequest
from gridtui.core.reporting.views import SubjobView
from gridtui.core.states import TERMINAL_STATES
from gridtui.errors import EngineUnavailableError, InvalidInputError, WaitTimeoutError
from gridtui.formats.text import decode_losslessly
from gridtui.protocol.requests import OutputStream, ScanOutputsRequest
from gridtui.protocol.responses import WatchUpdate
lazy from gridtui.api.arguments import parse_overrides
lazy from gridtui.client.timing_reader import read_job_stats
lazy from gridtui.specs.base import JobSpec

type Timeout = float | timedelta | None
type SubjobNames = str | int | Iterable[str | int] | None
"""One subjob or step, several, or None for the whole job. An empty collection selects nothing."""

_MAX_QUERY_RETRIES = 3
_MAX_IDS_PER_REQUEST = 1000


def run_query[T](query: Callable[[], T]) -> T:
    """Call the read-only `query`, and again if the engine exits meanwhile, which starts it."""
    for _ in range(_MAX_QUERY_RETRIES):
        with suppress(EngineUnavailableError):
            return query()
    return query()


def issue_warnings(messages: Iterable[str]) -> None:
    """Issue a UserWarning for each message, at the line that called the API."""
    for message in messages:
        text = message.removeprefix("warning: ")
        warnings.warn(text, stacklevel=2, skip_file_prefixes=(os.path.dirname(__file__),))


class Job:
    """A job in the engine, which runs independently of this object and of this process.

    `submit`, `submit_file`, `get_job` and `list_jobs` return one. Its methods block, may be called
    from any thread, and raise `GridtuiError`. A subjob's `name` is that of its row in the results.
    """

    def __init__(self, job_id: int, client: EngineClient) -> None:
        self._id = job_id
        self._client = client

    @property
    def id(self) -> int:
        """The job's number, which the commands and `get_job` take."""
        return self._id

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def get_status(self) -> JobStatus:
        """Return the job's current state, and the number of its subjobs in each state."""
        detail = run_query(lambda: self._client.get_job(str(self.id), samples_usage=True))
        return JobStatus.from_view(detail.job)

    def wait(self, timeout: Timeout = None) -> JobStatus:
        """Wait until the job ends, successfully or not, and return its status.

        Raises:
            WaitTimeoutError: `timeout` seconds have passed. The job continues.
        """
        for update in self._follow_to_end(timeout, with_subjobs=False):
            if update.jobs:
                view = update.jobs[-1]
        return JobStatus.from_view(view)

    def get_results(self) -> list[ResultRow]:
        """Return a dict for each subjob in input order, as `gridtui results --json` prints."""
        table = run_query(lambda: ResultTable(self._client.list_results(str(self.id))))
        issue_warnings(table.list_warnings())
        return list(table.iter_rows())

    def get_stats(self, against: Job | int | str | None = None) -> dict[str, Any]:
        """Return where the job's time went, as `gridtui stats --json` prints.

        It is compared with the job `against`, or else with the previous job of its name.
        """
        against = against.id if isinstance(against, Job) else against
        against_id = None if against is None else str(against)
        stats = run_query(lambda: read_job_stats(self._client, str(self.id), against_id))
        result: dict[str, Any] = msgspec.to_builtins(stats)
        return result

    def iter_completed(self, timeout: Timeout = None) -> Iterator[ResultRow]:
        """Yield each subjob's row of the results when it ends, until the job has ended.

        A row has only the output keys that its own subjob wrote. A rerun subjob is yielded again.

        Raises:
            WaitTimeoutError: The job has not ended `timeout` seconds after the iteration began.
        """
        seen_attempt_counts: dict[str, int] = {}
        for changed_subjobs in self._iter_changed_subjobs(timeout):
            subjobs = [
                subjob
                for subjob in changed_subjobs
                if subjob.state in TERMINAL_STATES
                and seen_attempt_counts.get(subjob.id) != subjob.attempt_count
            ]
            subjobs.sort(key=lambda subjob: subjob.ended_at or 0)
            seen_attempt_counts |= {subjob.id: subjob.attempt_count for subjob in subjobs}
            for batch in batched(subjobs, _MAX_IDS_PER_REQUEST, strict=False):
                yield from self._iter_ended_rows([subjob.id for subjob in batch])

    def _iter_changed_subjobs(self, timeout: Timeout) -> Iterator[list[SubjobView]]:
        """Yield the subjobs of each update, and all subjobs once the job has ended."""
        try:
            for update in self._follow_to_end(timeout, with_subjobs=True):
                yield update.subjobs_by_job.get(self.id, [])
        except WaitTimeoutError:
            # The job may have ended while the caller was processing earlier rows.
            if not self._client.can_reconnect() or self.get_status().ended is None:
                raise
        # A paged update can report the job's end before the last changes of its subjobs.
        yield run_query(lambda: list(self._client.list_subjob_views(str(self.id))))

    def _iter_ended_rows(self, subjob_ids: list[str]) -> Iterator[ResultRow]:
        for result in run_query(lambda: list(self._client.list_results(*subjob_ids))):
            # An operator may have rerun the subjob since the update.
            if result.state in TERMINAL_STATES:
                table = ResultTable([result])
                issue_warnings(table.list_warnings())
                yield from table.iter_rows()

    def _follow_to_end(self, timeout: Timeout, *, with_subjobs: bool) -> Iterator[WatchUpdate]:
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not isinstance(seconds, int | float | None):
            raise InvalidInputError(f"timeout must be seconds or a timedelta, not {timeout!r}.")
        return follow_job_to_end(
            self._client, self.id, None, with_subjobs=with_subjobs, timeout_seconds=seconds
        )

    def read_output(
        self, name: str | int | None = None, *, stream: Literal["stdout", "stderr"] | None = None
    ) -> str:
        """Return the output so far of the subjob or step `name`, or of all subjobs in input order.

        Without `stream` it is the `out` file, which has both streams unless `err` is set. It is
        decoded as UTF-8, and `.encode(errors="surrogateescape")` gives the exact bytes.
        """
        if stream not in (None, "stdout", "stderr"):
            raise InvalidInputError(f'stream must be "stdout", "stderr" or None, not {stream!r}.')
        target_id = str(self.id) if name is None else f"{self.id}.{name}"
        output_stream = OutputStream(stream) if stream else OutputStream.OUT_FILE
        read_bytes = partial(self._read_output_bytes, target_id, output_stream)
        return decode_losslessly(run_query(read_bytes))

    def _read_output_bytes(self, target_id: str, stream: OutputStream) -> bytes:
        subjobs = [
            entry.subjob
            for entry in self._client.list_subjobs(target_id)
            if entry.output_path or (entry.has_error_file and entry.subjob.attempt_count)
        ]
        stop_event = threading.Event()
        stop_event.set()
        attempt_counts = {subjob.id: subjob.attempt_count for subjob in subjobs}

        def follow_output(subjob_id: str, stream: OutputStream) -> Iterator[bytes]:
            follower = OutputFollower(self._client, subjob_id, stream, stop_event)
            return follower.follow_attempt(attempt_counts[subjob_id])

        request = ScanOutputsRequest(tuple((subjob.id, stream) for subjob in subjobs))
        return b"".join(chain.from_iterable(read_outputs(self._client, request, follow_output)))

    def cancel(self, names: SubjobNames = None, *, now: bool = False, note: str = "") -> None:
        """Cancel the job, or only the subjobs `names`, and return without waiting for their end.

        They get SIGTERM and later SIGKILL, or with `now`, SIGKILL. `note` goes to the event log.
        """
        target_ids = self._build_target_ids(names)
        self._run_operation(OperationRequest("cancel", target_ids, note=note, is_immediate=now))

    def rerun(
        self,
        names: SubjobNames = None,
        *,
        reload: bool = False,
        note: str = "",
        **changes: Unpack[RerunKeywords],
    ) -> None:
        """Start the unsuccessful subjobs again, or the subjobs `names`, and return without waiting.

        `changes` replace their settings, and `reload` reads the job's files again.
        """
        fixed_fields = set(JobSpec.__struct_fields__) - RerunKeywords.__optional_keys__
        fields, settings = parse_overrides(changes, tuple(sorted(fixed_fields)))
        request = OperationRequest(
            "rerun",
            self._build_target_ids(names),
            note=note,
            settings=settings,
            env=fields.get("env", {}),
            directory=fields.get("dir"),
            reload=reload,
        )
        self._run_operation(request)

    def _build_target_ids(self, names: SubjobNames) -> tuple[str, ...]:
        if names is None:
            return (str(self.id),)
        names = [names] if isinstance(names, str | int) else names
        return tuple(f"{self.id}.{name}" for name in names)

    def _run_operation(self, request: OperationRequest) -> None:
        if request.target_ids:
            issue_warnings(self._client.run_operation(request).warnings)
