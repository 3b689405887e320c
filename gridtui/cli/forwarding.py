"""Copies subjobs' output to this process's own streams, while a command waits for a job."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import structs

from gridtui.cli.output import print_message, write_subjob_output
from gridtui.cli.progress import ProgressReporter
from gridtui.client.api import EngineClient
from gridtui.client.output_reader import OutputFollower
from gridtui.client.stdin_reader import StdinReader, open_stdin_reader
from gridtui.client.stdin_store import StdinStore
from gridtui.config.settings import SettingOverrides, Settings
from gridtui.core.operations.request import OperationRequest
from gridtui.core.plan import JobKind, JobPlan, StepPlan, StepRole
from gridtui.core.reporting.views import StepView
from gridtui.core.states import UNSUCCESSFUL_STATES
from gridtui.errors import GridtuiError, OutputUnavailableError
from gridtui.protocol.requests import OutputStream, ReadOutputRequest

_RECONNECT_TIMEOUT_SECONDS = 60
_PROBE_TAIL_BYTES = 4096


class OutputSource(NamedTuple):
    """A stream of a subjob that a waiting command copies to one of its own."""

    subjob_id: str
    stream: OutputStream = OutputStream.OUT_FILE
    goes_to_stderr: bool = False
    first_attempt: int = 1
    only_last_attempt: bool = False
    """Whether to wait for the job's end, and copy only what its last attempt wrote."""
    only_if_failed: bool = False
    cancels_on_closed_pipe: bool = False


def has_separate_destinations() -> bool:
    """Return whether this process's standard output and error go to different files.

    If they do not, a subjob's streams can share a file too, which keeps their order exact.
    """
    if sys.stdout is None or sys.stderr is None:
        return True
    return not os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())


def prepare_forwarding(
    plan: JobPlan, stdin_store: StdinStore
) -> tuple[JobPlan, StdinReader | None]:
    """Return `plan` adapted to this process's streams, and the input to forward to a task."""
    is_separate = has_separate_destinations()
    if plan.kind is JobKind.TASK:
        (step,) = plan.steps
        if step.settings.out in (None, os.devnull):
            print_message("warning: out is none, so the command's output is discarded.")
        reader = None if step.stdin else open_stdin_reader()
        stdin = reader and stdin_store.create_forwarding_plan(is_terminal=reader.is_terminal)
        step = structs.replace(
            step, stdin=stdin or step.stdin, separates_streams=is_separate or step.separates_streams
        )
        return structs.replace(plan, steps=(step,)), reader
    if is_separate and plan.kind is not JobKind.FLOW:
        steps = tuple(
            structs.replace(step, separates_streams=True) if step.role is StepRole.END else step
            for step in plan.steps
        )
        return structs.replace(plan, steps=steps), None
    return plan, None


def list_output_sources(
    job_id: int, kind: JobKind, settings: Settings, steps: Iterable[StepPlan | StepView]
) -> list[OutputSource]:
    """Return the outputs to forward: a task's own, or those of start, end and probe programs."""
    is_separate = has_separate_destinations()
    if kind is JobKind.TASK:
        source = OutputSource(str(job_id), cancels_on_closed_pipe=True)
        if not (is_separate or settings.error_template):
            return [source]
        # The partial output of a failed attempt would corrupt what a file or a pipe receives.
        is_deferred = bool(settings.retries) and is_separate and not os.isatty(1)
        stdout_source, stderr_source = _split_source(source)
        return [stdout_source._replace(only_last_attempt=is_deferred), stderr_source]
    sources: list[OutputSource] = []
    for step in steps if kind is not JobKind.FLOW else ():
        source = OutputSource(f"{job_id}.{step.name}:{step.name}")
        if step.role is StepRole.END:
            sources += _split_source(source) if is_separate else [source]
        elif step.role is not StepRole.WORK:
            is_probe = step.role is StepRole.PROBE
            sources.append(source._replace(goes_to_stderr=True, only_if_failed=is_probe))
    return sources


def list_rerun_output_sources(
    client: EngineClient, job_id: int, overrides: SettingOverrides
) -> list[OutputSource]:
    """Return a job's output sources from their next attempts on. Call this before the rerun."""
    detail = client.get_job(str(job_id))
    settings = structs.replace(detail.settings, **overrides)
    sources = []
    for source in list_output_sources(job_id, detail.job.kind, settings, detail.steps):
        attempt_count = client.inspect_subjobs(source.subjob_id)[0].subjob.attempt_count
        sources.append(source._replace(first_attempt=attempt_count + 1))
    return sources


def list_reloaded_output_sources(
    client: EngineClient, job_id: int, old_sources: list[OutputSource]
) -> list[OutputSource]:
    """Return the output sources of a job whose reload may have added or removed programs."""
    first_attempts = {source.subjob_id: source.first_attempt for source in old_sources}
    detail = client.get_job(str(job_id))
    return [
        source._replace(first_attempt=first_attempts.get(source.subjob_id, 1))
        for source in list_output_sources(job_id, detail.job.kind, detail.settings, detail.steps)
    ]


def cancel_for_closed_pipe(client: EngineClient, target_id: str) -> None:
    """Cancel `target_id`, as SIGPIPE would end a local command whose output has no reader."""
    note = "its output pipe was closed"
    client.run_operation(OperationRequest("cancel", (target_id,), note=note))


def _split_source(source: OutputSource) -> list[OutputSource]:
    return [
        source._replace(stream=OutputStream.STDOUT),
        source._replace(stream=OutputStream.STDERR, goes_to_stderr=True),
    ]


class OutputForwarder:
    """Copies subjobs' output to this process's streams in background threads, as it is written."""

    def __init__(
        self, client: EngineClient, sources: list[OutputSource], progress: ProgressReporter
    ) -> None:
        self._client = client
        self._sources = sources
        self._progress = progress
        self._stop_event = threading.Event()
        self._is_stdout_with_stderr = not has_separate_destinations()
        self._is_mid_line = False
        self.is_complete = True
        """Whether there has been no read or write error."""
        self.has_closed_pipe = False
        """Whether a task's output found its pipe closed, which would have ended it with SIGPIPE."""
        # Each source has its own thread, as an earlier source may never run again.
        self._threads = [
            threading.Thread(target=self._forward_output, args=(source,), daemon=True)
            for source in sources
            if not (source.only_if_failed or source.only_last_attempt)
        ]
        for thread in self._threads:
            thread.start()

    def flush_remaining_output(self) -> None:
        """Forward the rest of the output, once the job has ended."""
        self._stop_event.set()
        for thread in self._threads:
            thread.join()
        for source in self._sources:
            if source.only_if_failed or source.only_last_attempt:
                subjob = self._client.inspect_subjobs(source.subjob_id)[0].subjob
                if source.only_last_attempt:
                    number = max(source.first_attempt, subjob.attempt_count)
                    self._forward_output(source._replace(first_attempt=number))
                elif subjob.state in UNSUCCESSFUL_STATES:
                    self._forward_output(source)
        if self._is_mid_line and not self.has_closed_pipe:
            self._progress.print_message("")

    def _forward_output(self, source: OutputSource) -> None:
        """Copy the output of `source` to its stream. Print a message if that fails."""
        destination = sys.stderr if source.goes_to_stderr else sys.stdout
        try:
            chunks = self._read_tail(source) if source.only_if_failed else self._read_chunks(source)
            write_subjob_output(chunks, destination)
        except BrokenPipeError:
            self._handle_closed_pipe(source)
        except (OSError, GridtuiError) as error:
            self.is_complete = False
            with contextlib.suppress(OSError):
                text = f"The output of {source.subjob_id} is incomplete: {error}"
                self._progress.print_message(text)

    def _handle_closed_pipe(self, source: OutputSource) -> None:
        with contextlib.suppress(OSError, GridtuiError):
            if source.cancels_on_closed_pipe:
                self.has_closed_pipe = True
                cancel_for_closed_pipe(self._client, source.subjob_id)
            else:
                self._progress.print_message(
                    f'The pipe was closed. "gridtui logs {source.subjob_id}" has the rest.'
                )

    def _read_tail(self, source: OutputSource) -> Iterator[bytes]:
        """Yield the end of a failed probe's output, which is where the cause is."""
        chunk = self._client.read_output(ReadOutputRequest(source.subjob_id, -_PROBE_TAIL_BYTES))
        if chunk.offset:
            self._progress.print_message(
                f'This is the end of the output. "gridtui logs {source.subjob_id}" has it all.'
            )
        self._progress.pause_for_output()
        self._is_mid_line = chunk.data[-1:] not in (b"", b"\n")
        yield chunk.data

    def _read_chunks(self, source: OutputSource) -> Iterator[bytes]:
        follower = OutputFollower(
            self._client,
            source.subjob_id,
            source.stream,
            self._stop_event,
            reconnect_timeout_seconds=_RECONNECT_TIMEOUT_SECONDS,
        )
        is_data = source.stream is OutputStream.STDOUT and not os.isatty(1)
        forwarded_number = 0
        for chunk in follower.follow_attempts(source.first_attempt):
            number = follower.attempt_number
            if is_data and not self._is_stdout_with_stderr and forwarded_number not in (0, number):
                raise OutputUnavailableError(
                    f"attempt {forwarded_number} was interrupted, and {number} started over. "
                    f'"gridtui logs --stdout {source.subjob_id}" has the latest.'
                )
            forwarded_number = number
            if source.goes_to_stderr or self._is_stdout_with_stderr:
                self._progress.pause_for_output()
                self._is_mid_line = not chunk.endswith(b"\n")
            yield chunk
