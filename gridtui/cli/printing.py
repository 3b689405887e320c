"""Implements `--print`: writes each successful subjob's complete output, in input order."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import batched, groupby, product

from msgspec import structs

from gridtui.cli.forwarding import cancel_for_closed_pipe
from gridtui.cli.output import write_subjob_output
from gridtui.cli.progress import ProgressReporter
from gridtui.client.api import EngineClient
from gridtui.client.output_reader import OutputFollower, read_outputs
from gridtui.core.plan import JobPlan, StepPlan
from gridtui.core.reporting.views import SubjobView
from gridtui.core.states import SUCCESSFUL_STATES, TERMINAL_STATES
from gridtui.errors import GridtuiError, InvalidInputError
from gridtui.protocol.requests import OutputStream, ScanOutputsRequest
from gridtui.protocol.responses import WatchUpdate

_RECONNECT_TIMEOUT_SECONDS = 600
_MAX_BATCH_SIZE = 256


def prepare_printing(plan: JobPlan) -> JobPlan:
    """Return `plan` with the streams of its subjobs kept apart, or raise InvalidInputError."""
    if any(step.settings.out in (None, os.devnull) for step in plan.steps if _is_printed(step)):
        raise InvalidInputError("The output cannot be printed, because out is none.")
    steps = (
        structs.replace(step, separates_streams=True) if _is_printed(step) else step
        for step in plan.steps
    )
    return structs.replace(plan, steps=tuple(steps))


def _is_printed(step: StepPlan) -> bool:
    return bool(step.command) and not step.is_generator


class OrderedPrinter:
    """Prints a job's outputs in a background thread, each as soon as all earlier ones have ended.

    The steps from the first whose subjobs are not in the plan are printed when the job ends.
    """

    def __init__(
        self,
        client: EngineClient,
        job_id: int,
        plan: JobPlan,
        progress: ProgressReporter,
        *,
        has_tags: bool,
    ) -> None:
        self._client = client
        self._job_id = job_id
        self._plan = plan
        self._progress = progress
        self._has_tags = has_tags
        self._condition = threading.Condition()
        self._ended_rows: dict[tuple[int, int], SubjobView] = {}
        self._job_ended = threading.Event()
        self._was_printed_by_id: dict[str, bool] = {}
        self._shares_terminal = os.isatty(1)
        self._is_mid_line = False
        self.is_complete = False
        """Whether the output of every successful subjob has been printed."""
        self.has_closed_pipe = False
        self._thread = threading.Thread(target=self._print_job, daemon=True)
        self._thread.start()

    def handle_update(self, update: WatchUpdate) -> None:
        """Record which subjobs have ended, from a watch that has the job's details."""
        with self._condition:
            for row in update.subjobs_by_job.get(self._job_id, ()):
                if row.state in TERMINAL_STATES:
                    self._ended_rows[row.step_index, row.index] = row
                else:
                    self._ended_rows.pop((row.step_index, row.index), None)
            self._condition.notify()

    def flush_remaining_output(self) -> None:
        """Print the rest of the output, once the job has ended."""
        with self._condition:
            self._job_ended.set()
            self._condition.notify()
        self._thread.join()
        if self._is_mid_line and not self.has_closed_pipe:
            self._progress.print_message("")

    def _print_job(self) -> None:
        try:
            for rows in self._iter_ended_batches():
                self._print_rows(rows)
            self._job_ended.wait()
            self._print_remaining_rows()
        except BrokenPipeError:
            self.has_closed_pipe = True
            with contextlib.suppress(OSError, GridtuiError):
                cancel_for_closed_pipe(self._client, str(self._job_id))
        except (OSError, GridtuiError) as error:
            with contextlib.suppress(OSError):
                self._progress.print_message(f"The printed output is incomplete: {error}")

    def _iter_ended_batches(self) -> Iterator[list[SubjobView]]:
        """Yield consecutive subjobs as they end, until the job ends or the plan lists no more."""
        for step_index, step in enumerate(self._plan.steps):
            if step.generator_step_name or step.followed_step_name or step.round:
                return
            index = 0
            while _is_printed(step) and index < (len(step.subjob_specs) or step.subjob_count):
                if not (rows := self._wait_for_ended_rows(step_index, index)):
                    return
                yield rows
                index += len(rows)

    def _wait_for_ended_rows(self, step_index: int, index: int) -> list[SubjobView]:
        """Remove and return the ended subjobs from `index` on. Return none if the job has ended."""
        rows: list[SubjobView] = []
        with self._condition:
            self._condition.wait_for(
                lambda: (step_index, index) in self._ended_rows or self._job_ended.is_set()
            )
            while len(rows) < _MAX_BATCH_SIZE and (
                row := self._ended_rows.pop((step_index, index + len(rows)), None)
            ):
                rows.append(row)
        return rows

    def _print_remaining_rows(self) -> None:
        """Print what no update has reported, and check that no omitted subjob has succeeded."""
        generator_names = {step.name for step in self._plan.steps if step.is_generator}
        rows = [
            entry.subjob
            for entry in self._client.list_subjobs(str(self._job_id), tuple(SUCCESSFUL_STATES))
            if entry.step_name not in generator_names
            and not self._was_printed_by_id.get(entry.subjob.id)
        ]
        late_ids = [row.id for row in rows if row.id in self._was_printed_by_id]
        new_rows = [row for row in rows if row.id not in self._was_printed_by_id]
        for batch in batched(new_rows, _MAX_BATCH_SIZE, strict=False):
            self._print_rows(batch)
        if late_ids:
            raise InvalidInputError(
                f"{late_ids[0]} succeeded only after its position was passed. "
                f'"gridtui logs --stdout {self._job_id}" has it all.'
            )
        self.is_complete = True

    def _print_rows(self, rows: Iterable[SubjobView]) -> None:
        successful_rows = []
        for row in rows:
            # A subjob that was accepted without having run has no output.
            self._was_printed_by_id[row.id] = row.state in SUCCESSFUL_STATES
            if row.state in SUCCESSFUL_STATES and row.attempt_count:
                successful_rows.append(row)
        for number, group in groupby(successful_rows, lambda row: row.attempt_count):
            outputs = list(product(group, (OutputStream.STDOUT, OutputStream.STDERR)))
            request = ScanOutputsRequest(tuple((row.id, stream) for row, stream in outputs), number)
            contents = read_outputs(self._client, request, partial(self._follow_output, number))
            for (row, stream), chunks in zip(outputs, contents, strict=True):
                self._print_stream(row, stream, chunks)

    def _follow_output(
        self, attempt_number: int, subjob_id: str, stream: OutputStream
    ) -> Iterator[bytes]:
        """Yield the chunks of one stream, and retry during an engine or node outage."""
        return OutputFollower(
            self._client,
            subjob_id,
            stream,
            self._job_ended,
            reconnect_timeout_seconds=_RECONNECT_TIMEOUT_SECONDS,
        ).follow_attempt(attempt_number)

    def _print_stream(self, row: SubjobView, stream: OutputStream, chunks: Iterable[bytes]) -> None:
        if self._has_tags:
            chunks = tag_lines(chunks, os.fsencode(get_subjob_label(row)))
        is_stderr = stream is OutputStream.STDERR
        if is_stderr or self._shares_terminal:
            chunks = self._pause_progress(chunks)
        write_subjob_output(chunks, sys.stderr if is_stderr else sys.stdout)

    def _pause_progress(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self._progress.pause_for_output()
            self._is_mid_line = not chunk.endswith(b"\n")
            yield chunk


def get_subjob_label(subjob: SubjobView) -> str:
    """Return the subjob's name, with its step where names repeat."""
    return subjob.id.partition(".")[2] or subjob.name


def tag_lines(chunks: Iterable[bytes], tag: bytes) -> Iterator[bytes]:
    """Put `tag` and a tab before each line of the nonempty `chunks`, and end the last line."""
    prefix = tag + b"\t"
    is_line_start = True
    for chunk in chunks:
        tagged = chunk[:-1].replace(b"\n", b"\n" + prefix) + chunk[-1:]
        yield prefix + tagged if is_line_start else tagged
        is_line_start = chunk.endswith(b"\n")
    if not is_line_start:
        yield b"\n"
