"""The `wait` command, and the waiting that follows a submit or a rerun without `--detach`."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator

import click
from msgspec import structs

from gridtui.cli.forwarding import (
    OutputForwarder,
    OutputSource,
    has_separate_destinations,
    list_output_sources,
    list_reloaded_output_sources,
    list_rerun_output_sources,
    prepare_forwarding,
)
from gridtui.cli.output import print_message
from gridtui.cli.progress import ProgressReporter
from gridtui.client.api import EngineClient
from gridtui.client.stdin_store import StdinStore
from gridtui.client.watch import follow_job_changes, follow_job_to_end
from gridtui.core.events import EventKind
from gridtui.core.operations.request import OperationRequest
from gridtui.core.plan import JobKind, JobPlan
from gridtui.core.reporting.summary import format_job_summary
from gridtui.core.reporting.views import JobView
from gridtui.core.states import SUCCESSFUL_STATES, TERMINAL_STATES, JobState, SubjobState
from gridtui.errors import ExitCode, GridtuiError
from gridtui.protocol.requests import OutputStream
lazy from gridtui.cli.folding import FoldOptions
lazy from gridtui.cli.node_output import print_node_results
lazy from gridtui.cli.printing import OrderedPrinter, prepare_printing
lazy from gridtui.client.stdin_forwarder import StdinForwarder

_EXPLANATION_DELAY_SECONDS = 2.0


@click.command("wait")
@click.argument("target_ids", nargs=-1, required=True, metavar="ID...")
def wait_command(target_ids: tuple[str, ...]) -> int:
    """Wait for jobs or subjobs, and exit as their submit would have.

    Interrupting the wait cancels nothing. With several IDs, the exit code is that of the first
    that did not succeed.

    \b
    Example:
      gridtui wait 7 8
    """
    client = EngineClient()
    job_ids = [client.get_job(target_id).job.id for target_id in target_ids]
    exit_codes = [
        _wait_for_subjobs(client, job_id, target_id)
        if "." in target_id
        else _wait_for_job(client, job_id, None, [])
        for job_id, target_id in zip(job_ids, target_ids, strict=True)
    ]
    return next(filter(None, exit_codes), ExitCode.OK)


def submit_and_wait(
    client: EngineClient,
    plan: JobPlan,
    stdin_store: StdinStore,
    *,
    supersede: bool,
    prints_output: bool,
    tags_output: bool,
) -> int:
    """Submit `plan`, show its progress, and return its exit code. A signal cancels the job."""
    if prints_output:
        plan = prepare_printing(plan)
    plan, stdin_reader = prepare_forwarding(plan, stdin_store)
    canceller = _SignalCanceller(client)
    response = client.submit_job(plan, supersede=supersede)
    (job_id,) = response.job_ids
    canceller.set_targets((str(job_id),))
    is_task = plan.kind is JobKind.TASK
    if not is_task:
        print_message(response.text)
    for warning in response.warnings:
        print_message(warning)
    sources = list_output_sources(job_id, plan.kind, plan.settings, plan.steps)
    event_id = response.previous_event_id
    stdin_forwarder = stdin_reader and StdinForwarder(client, job_id, stdin_reader)
    progress = ProgressReporter(client, job_id, show_counts=not is_task)
    printer = None
    if prints_output:
        printer = OrderedPrinter(client, job_id, plan, progress, has_tags=tags_output)
        sources = [
            source
            for source in sources
            if source.stream is OutputStream.OUT_FILE and source.goes_to_stderr
        ]
    exit_code = _wait_for_job(client, job_id, event_id, sources, progress, printer)
    if stdin_forwarder:
        stdin_forwarder.close()
    return exit_code


def submit_and_fold(client: EngineClient, plan: JobPlan, options: FoldOptions) -> int:
    """Submit a `nodes` job, print its folded outputs, and return its exit code.

    A signal cancels the job. The wait also ends once the job has been blocked for its
    `node_wait_time`, as by a node that went down during the command, or at once if it is cancelled.
    """
    plan = prepare_printing(plan)
    canceller = _SignalCanceller(client)
    response = client.submit_job(plan)
    (job_id,) = response.job_ids
    canceller.set_targets((str(job_id),))
    for warning in response.warnings:
        print_message(warning)
    progress = ProgressReporter(client, job_id, show_counts=sys.stderr.isatty())
    try:
        for update in follow_job_to_end(
            client, job_id, response.previous_event_id, with_subjobs=False
        ):
            # The nodes that are down are listed at the end, folded.
            progress.handle_update(structs.replace(update, nodes=[]))
            if any(event.kind is EventKind.BLOCKED for event in update.events):
                break
            if any(view.is_blocked and view.state is JobState.CANCELLING for view in update.jobs):
                break
    finally:
        progress.clear_bar()
    job = client.get_job(str(job_id)).job
    with _restore_default_signals():
        is_complete = print_node_results(client, job_id, options)
    if job.exit_code is None:
        print_message(f'Job {job_id} still waits for those nodes. See "gridtui why {job_id}".')
        return ExitCode.CANCELLED if job.state is JobState.CANCELLING else ExitCode.FAILED
    return job.exit_code or (ExitCode.OK if is_complete else ExitCode.FAILED)


def rerun_and_wait(client: EngineClient, request: OperationRequest) -> int:
    """Send a rerun `request`, wait for its jobs, and return the exit code of `wait` for its IDs."""
    job_ids = {target_id: client.get_job(target_id).job.id for target_id in request.target_ids}
    sources_by_job = {
        job_id: list_rerun_output_sources(client, job_id, request.settings)
        for job_id in set(job_ids.values())
    }
    canceller = _SignalCanceller(client)
    response = client.run_operation(
        structs.replace(request, separates_streams=has_separate_destinations())
    )
    canceller.set_targets(request.target_ids)
    if request.reload:
        for job_id, sources in sources_by_job.items():
            sources_by_job[job_id] = list_reloaded_output_sources(client, job_id, sources)
    for text in [response.text, *response.warnings]:
        print_message(text)
    exit_codes_by_job = {
        job_id: _wait_for_job(client, job_id, response.previous_event_id, sources_by_job[job_id])
        for job_id in response.job_ids
    }
    exit_codes = (
        _get_subjob_exit_code(client, target_id) if "." in target_id else exit_codes_by_job[job_id]
        for target_id, job_id in job_ids.items()
    )
    return next(filter(None, exit_codes), ExitCode.OK)


class _SignalCanceller:
    """Cancels jobs on SIGINT or SIGTERM. A second signal sends SIGKILL, and a third exits."""

    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._target_ids: tuple[str, ...] = ()
        self._signal_count = 0
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, self._handle_signal)

    def set_targets(self, target_ids: tuple[str, ...]) -> None:
        """Set the jobs or subjobs to cancel, and cancel them now if a signal already arrived."""
        self._target_ids = target_ids
        if self._signal_count:
            self._cancel_targets()

    def _handle_signal(self, *_: object) -> None:
        self._signal_count += 1
        if self._signal_count > 2:
            sys.exit(ExitCode.CANCELLED)
        if self._target_ids:
            self._cancel_targets()

    def _cancel_targets(self) -> None:
        request = OperationRequest("cancel", self._target_ids, is_immediate=self._signal_count > 1)
        self._client.run_operation(request)
        next_action = "stop waiting" if request.is_immediate else "send SIGKILL immediately"
        # The signal may have interrupted a write to the stream, which is not reentrant.
        with contextlib.suppress(RuntimeError, OSError):
            print_message(f"\nCancelling. Interrupt again to {next_action}.")


def _wait_for_job(
    client: EngineClient,
    job_id: int,
    after_event_id: int | None,
    sources: list[OutputSource],
    progress: ProgressReporter | None = None,
    printer: OrderedPrinter | None = None,
) -> int:
    """Show progress and output until the job ends, print its summary, and return its exit code."""
    progress = progress or ProgressReporter(client, job_id, show_counts=True)
    forwarder = OutputForwarder(client, sources, progress)
    timer = threading.Timer(_EXPLANATION_DELAY_SECONDS, _explain_delay, (client, job_id, progress))
    timer.daemon = True
    timer.start()
    try:
        job = _wait_for_final_view(client, job_id, after_event_id, progress, printer)
    finally:
        timer.cancel()
        progress.clear_bar()
    writers: list[OutputForwarder | OrderedPrinter] = (
        [forwarder, printer] if printer else [forwarder]
    )
    with _restore_default_signals():
        for writer in writers:
            writer.flush_remaining_output()
    if any(writer.has_closed_pipe for writer in writers):
        return ExitCode.BROKEN_PIPE
    print_message(format_job_summary(client.get_job(str(job_id))))
    if job.exit_code == ExitCode.OK and job.kind is not JobKind.TASK and not printer:
        print_message(f"To see the output: gridtui logs {job_id}")
    if job.exit_code is None:
        print_message("The deadline has passed, and the remaining subjobs are unreachable.")
        return ExitCode.CANCELLED
    is_complete = all(writer.is_complete for writer in writers)
    return job.exit_code or (ExitCode.OK if is_complete else ExitCode.FAILED)


@contextlib.contextmanager
def _restore_default_signals() -> Iterator[None]:
    """Let SIGINT and SIGTERM end this process, while there is no job left to cancel."""
    numbers = (signal.SIGINT, signal.SIGTERM)
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _wait_for_final_view(
    client: EngineClient,
    job_id: int,
    after_event_id: int | None,
    progress: ProgressReporter,
    printer: OrderedPrinter | None,
) -> JobView:
    """Pass updates to `progress` until the job has ended or is overdue, and return its view."""
    for update in follow_job_to_end(client, job_id, after_event_id, with_subjobs=bool(printer)):
        progress.handle_update(update)
        if printer:
            printer.handle_update(update)
        if update.jobs:
            job = update.jobs[-1]
    return job


def _explain_delay(client: EngineClient, job_id: int, progress: ProgressReporter) -> None:
    """Print why a job has not started, unless a cause has already been reported."""
    with contextlib.suppress(GridtuiError, OSError):
        # The state is read second, as the job may start or end between the two requests.
        explanation = client.explain_state(str(job_id)).splitlines()[-1]
        is_waiting = client.get_job(str(job_id)).job.state in (JobState.QUEUED, JobState.HELD)
        if is_waiting and not progress.has_reported_delay:
            progress.print_message(explanation)


def _wait_for_subjobs(client: EngineClient, job_id: int, target_id: str) -> int:
    """Wait for the step or subjob `target_id`, print its explanation, and return an exit code."""
    active_states = tuple(set(SubjobState) - TERMINAL_STATES)
    progress = ProgressReporter(client, job_id, show_counts=False)
    for update in follow_job_changes(client, job_id, None):
        is_overdue = any(job.is_overdue for job in update.jobs)
        if is_overdue or not any(client.list_subjob_views(target_id, active_states)):
            break
        progress.report_blockage(update)
    print_message(client.explain_state(target_id))
    return _get_subjob_exit_code(client, target_id)


def _get_subjob_exit_code(client: EngineClient, target_id: str) -> int:
    """Return the exit code for the step or subjob `target_id`, ignoring the rest of its job."""
    states = {subjob.state for subjob in client.list_subjob_views(target_id)} - SUCCESSFUL_STATES
    if not states:
        return ExitCode.OK
    is_cancelled = states <= {SubjobState.CANCELLED, SubjobState.CANCELLING}
    return ExitCode.CANCELLED if is_cancelled else ExitCode.FAILED
