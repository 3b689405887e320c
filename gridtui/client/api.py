"""The client through which the command line and the console send requests to the engine."""

import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import structs

from gridtui.client.connection import ResponseStream
from gridtui.client.paths import find_directory_alias
from gridtui.client.shared_engine import connect_to_shared_engine, get_shared_socket_path
from gridtui.client.stdin_store import StdinStore
from gridtui.core.events import Event
from gridtui.core.operations.request import OperationRequest
from gridtui.core.plan import JobPlan, Submitter
from gridtui.core.reporting.views import JobDetailView, JobView, NodeView, SubjobView
from gridtui.core.schedules.schedule import ScheduleDefinition
from gridtui.core.selection_syntax import NUMERIC_ID_PATTERN
from gridtui.errors import AccessDeniedError, EngineUnavailableError
from gridtui.ownership import check_engine_host, connect_to_engine, get_peer_uid
from gridtui.protocol import requests, responses
from gridtui.protocol.access import Role, require_role
from gridtui.protocol.responses import CommitResponse, NodeCheckResult, ReportView, WatchUpdate
from gridtui.protocol.shell import ShellOutput
from gridtui.runner.shared.process_limits import read_process_limits
from gridtui.state_directory import StateDirectory, get_user_name
from gridtui.version import __version__
lazy from gridtui.client.engine_launcher import (
    cancel_engine_restart,
    hold_start_lock,
    launch_engine,
)
lazy from gridtui.client.reload import rebuild_plan

# `os.umask` reads the umask by changing it briefly, so it is called only once.
_UMASK_AT_IMPORT = os.umask(0o077)
os.umask(_UMASK_AT_IMPORT)


def _read_umask() -> int:
    """Return the umask, which a program that uses the API may have changed since the import."""
    with suppress(OSError):
        if match := re.search(rb"\nUmask:\s*([0-7]+)", Path("/proc/self/status").read_bytes()):
            return int(match[1], 8)
    return _UMASK_AT_IMPORT


def _get_operator_name() -> str:
    return os.environ.get("GRIDTUI_OPERATOR") or os.environ.get("SUDO_USER") or get_user_name()


def _parse_version(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _build_submitter() -> Submitter:
    return Submitter(
        operator=_get_operator_name(),
        environ=dict(os.environ),
        umask=_read_umask(),
        process_limits=read_process_limits(),
        directory_alias=find_directory_alias(),
    )


def _reject_submit_to_other_user(connection: socket.socket, request: requests.AnyRequest) -> None:
    """Raise AccessDeniedError rather than send this process's environment to another user."""
    if hasattr(request, "submitter") and get_peer_uid(connection) != os.geteuid():
        connection.close()
        require_role(request, Role.OPERATOR, get_user_name())


class EngineClient:
    """A blocking, thread-safe client of the engine, which opens a connection for each request.

    A `target_id` is the ID of a job, a step or a subjob, as a user writes it. An `attempt` is
    numbered from 1, and None selects the latest. Empty `states` select every state.

    Each method raises the `GridtuiError` with which the engine rejected the request, or
    `EngineUnavailableError` if no engine responded.
    """

    def __init__(
        self, state_directory: StateDirectory | None = None, *, autostart: bool = True
    ) -> None:
        """Create a client. With `autostart`, it starts an engine, and replaces an older one.

        Without `state_directory`, it uses any engine that GRIDTUI_ENGINE names, and never starts
        or stops that engine.
        """
        self.shared_socket_path: Path | None = None if state_directory else get_shared_socket_path()
        self.state_directory = state_directory or StateDirectory.from_environ()
        self._autostart = autostart
        self._should_check_version = autostart and not self.shared_socket_path
        self._numeric_ids: dict[str, str] = {}

    def submit_job(self, plan: JobPlan, *, supersede: bool = False) -> CommitResponse:
        """Submit `plan` with this process's environment, umask and limits.

        With `supersede`, first cancel the job that holds the plan's exclusive name.
        """
        request_id = os.urandom(16).hex()
        with StdinStore(self.state_directory) as stdin_store:
            plan = stdin_store.store_job_inputs(plan)
            request = requests.SubmitRequest(
                plan=plan,
                submitter=_build_submitter(),
                config_paths=self._config_paths,
                request_id=request_id,
                supersede=supersede,
            )
            return self._send_submit_request(request)

    def _send_submit_request(self, request: requests.SubmitRequest) -> CommitResponse:
        with self._open_stream(request, CommitResponse) as stream, suppress(EngineUnavailableError):
            (response,) = stream
            return response
        # The engine died during the request. Its socket may accept one more connection as it
        # exits, which this request absorbs. If it stored the job, the next engine returns that job.
        with suppress(EngineUnavailableError):
            self.get_engine_status()
        return self._send_request(request, CommitResponse)

    @property
    def _config_paths(self) -> tuple[str, str]:
        directory = self.state_directory
        return str(directory.user_config_path), str(directory.site_config_path)

    def add_schedule(self, definition: ScheduleDefinition) -> responses.ScheduleView:
        """Add or replace a schedule, with this process's environment, umask and limits."""
        request = requests.AddScheduleRequest(definition, _build_submitter(), self._config_paths)
        return self._send_request(request, responses.ScheduleView)

    def list_schedules(self, name: str | None = None) -> list[responses.ScheduleView]:
        """Return all schedules in order of name, or only the one called `name`."""
        return self._send_request(requests.ListSchedulesRequest(name), list[responses.ScheduleView])

    def run_operation(
        self, request: OperationRequest | requests.DrainRequest | requests.ScheduleOperationRequest
    ) -> CommitResponse:
        """Apply an operation, such as cancel or drain, in the name of the current operator."""
        request = structs.replace(request, operator=_get_operator_name())
        warnings: list[str] = []
        with StdinStore(self.state_directory) as stdin_store:
            if isinstance(request, OperationRequest):
                request = stdin_store.store_rerun_input(request)
                if request.reload:
                    job_id = self.resolve_id(request.target_ids[0]).partition(".")[0]
                    plan = self._send_request(requests.GetPlanRequest(job_id), JobPlan)
                    plan = rebuild_plan(job_id, plan, self.state_directory, warnings.append)
                    request = structs.replace(request, plan=stdin_store.store_job_inputs(plan))
            response = self._send_request(request, CommitResponse)
        return structs.replace(response, warnings=[*warnings, *response.warnings])

    def list_jobs(
        self,
        history: int | None = None,
        states: tuple[str, ...] = (),
        *,
        samples_usage: bool = False,
    ) -> list[JobView]:
        """Return the active jobs and the last `history` ended jobs (all if None) in `states`."""
        return self._send_request(
            requests.ListJobsRequest(history, states, samples_usage), list[JobView]
        )

    def get_job(self, target_id: str, *, samples_usage: bool = False) -> JobDetailView:
        """Return the details of the job that `target_id` names or belongs to."""
        return self._send_request(requests.GetJobRequest(target_id, samples_usage), JobDetailView)

    def list_subjobs(
        self, target_id: str, states: tuple[str, ...] = ()
    ) -> Iterator[responses.SubjobListEntry]:
        """Yield the subjobs that `target_id` selects and that are in `states`."""
        request = requests.ListSubjobsRequest(target_id, states)
        return self._iter_paged_items(request, list[responses.SubjobListEntry])

    def list_subjob_views(
        self, target_id: str, states: tuple[str, ...] = ()
    ) -> Iterator[SubjobView]:
        """Yield only the views of what `list_subjobs` yields, which is several times faster."""
        request = requests.ListSubjobsRequest(target_id, states, is_view_only=True)
        entries = self._iter_paged_items(request, list[responses.SubjobListEntry])
        return (entry.subjob for entry in entries)

    def inspect_subjobs(
        self, *subjob_ids: str, attempt: int | None = None
    ) -> list[responses.AttemptDetailView]:
        """Return the details of one attempt for each ID, which must name exactly one subjob."""
        request = requests.InspectRequest(subjob_ids, attempt)
        return self._send_request(request, list[responses.AttemptDetailView])

    def list_reports(
        self, target_id: str, attempt: int | None = None, *, is_structured: bool = False
    ) -> Iterator[ReportView]:
        """Yield the report of each subjob that `target_id` selects, as text or as fields."""
        request = requests.ListReportsRequest(target_id, attempt, is_structured)
        return self._iter_paged_items(request, list[ReportView])

    def list_results(self, *target_ids: str) -> Iterator[responses.ResultView]:
        """Yield the parameters and results of each subjob that `target_ids` select."""
        request = requests.ListResultsRequest(target_ids)
        return self._iter_paged_items(request, list[responses.ResultView])

    def iter_timing_pages(
        self, request: requests.GetTimingsRequest
    ) -> Iterator[responses.TimingPage]:
        """Yield a job's recorded timings, which `TimingReader` assembles."""
        with self._open_stream(request, responses.TimingPage) as pages:
            yield from pages

    def explain_state(self, target_id: str) -> str:
        """Return a text that explains what `target_id` is waiting for, or why it ended."""
        return self._send_request(requests.ExplainRequest(target_id), str)

    def read_output(self, request: requests.ReadOutputRequest) -> responses.OutputChunk:
        """Read a byte range of a subjob's output file from its node."""
        return self._send_request(request, responses.OutputChunk)

    def stream_output(
        self, request: requests.StreamOutputRequest
    ) -> Iterator[responses.OutputChunk]:
        """Yield at least one chunk of a subjob's output, up to its current end."""
        with self._open_stream(request, responses.OutputChunk) as chunks:
            yield from chunks

    def iter_output_pages(
        self, request: requests.ScanOutputsRequest
    ) -> Iterator[responses.OutputPage]:
        """Yield the pages of a scan of many outputs, which `scan_outputs` splits by output."""
        with self._open_stream(request, responses.OutputPage) as pages:
            yield from pages

    def write_stdin(
        self, request: requests.WriteStdinRequest
    ) -> ResponseStream[responses.StdinProgress]:
        """Send `request` without waiting. Read its one response in a `with` block."""
        return self._open_stream(request, responses.StdinProgress)

    def open_shell(self, request: requests.OpenShellRequest) -> ResponseStream[ShellOutput]:
        """Return the stream of a new shell session. Leaving its `with` block ends the session."""
        request = structs.replace(request, operator=_get_operator_name())
        return self._open_stream(request, ShellOutput)

    def write_shell(self, request: requests.WriteShellRequest) -> None:
        self._send_request(request, bool)

    def list_events(self, request: requests.ListEventsRequest) -> list[Event]:
        return self._send_request(request, list[Event])

    def list_nodes(self) -> list[NodeView]:
        return self._send_request(requests.ListNodesRequest(), list[NodeView])

    def check_nodes(self, request: requests.CheckNodesRequest) -> Iterator[NodeCheckResult]:
        """Connect to nodes, run their health checks, and yield the results as they arrive."""
        return self._iter_paged_items(request, list[NodeCheckResult])

    def answer_prompt(self, prompt_id: int, text: str | None) -> None:
        """Answer a login prompt with `text`, or decline it with None."""
        self._send_request(requests.AnswerPromptRequest(prompt_id, text), bool)

    def watch_changes(self, request: requests.WatchRequest) -> ResponseStream[WatchUpdate]:
        """Return a stream of a snapshot followed by changes, for use in a `with` block.

        The stream ends only when it is closed, or with `EngineUnavailableError`.
        """
        return self._open_stream(request, WatchUpdate)

    def control_engine(self, request: requests.ControlRequest) -> responses.EngineStatusResponse:
        """Send a control action, such as a configuration reload, and return the engine's status."""
        return self._send_request(request, responses.EngineStatusResponse)

    def get_engine_status(self) -> responses.EngineStatusResponse:
        return self.control_engine(requests.ControlRequest("status"))

    def read_engine_time(self) -> float:
        """Return the current time on the engine's clock, which every timestamp refers to."""
        status = self.get_engine_status()
        return time.time() - status.clock_offset_seconds

    def stop_engine(self) -> responses.EngineStatusResponse | None:
        """Stop the engine and wait for its exit. Return its last status, or None if none ran."""
        if self.shared_socket_path:
            raise AccessDeniedError(
                "Access denied: an engine cannot be stopped through its shared socket.",
                "To stop your own engine, unset GRIDTUI_ENGINE.",
            )
        directory = self.state_directory
        connection = connect_to_engine(directory) or cancel_engine_restart(directory)
        if connection is None:
            check_engine_host(directory)
            return None
        request = requests.ControlRequest("stop")
        with ResponseStream(connection, request, responses.EngineStatusResponse) as stream:
            (status,) = stream
            # The engine keeps this connection open until it exits.
            connection.recv(1)
        return status

    def can_reconnect(self) -> bool:
        """Return whether the next request may reach an engine, without starting a stopped one.

        An engine that crashed leaves its socket file, and one that was stopped removes it.
        """
        if not self.shared_socket_path:
            return self.state_directory.socket_path.exists()
        with suppress(EngineUnavailableError), connect_to_shared_engine(self.shared_socket_path):
            return True
        return False

    def _stop_outdated_engine(self) -> None:
        """Stop an engine that is older than this client. Running subjobs continue."""
        with suppress(EngineUnavailableError):
            if self._is_engine_outdated():
                with hold_start_lock(self.state_directory):
                    # Another client may have replaced it meanwhile.
                    if self._is_engine_outdated():
                        self.stop_engine()

    def _is_engine_outdated(self) -> bool:
        client = EngineClient(self.state_directory, autostart=False)
        status = client.get_engine_status()
        own_version = _parse_version(__version__), requests.PROTOCOL_VERSION
        return (_parse_version(status.version), status.protocol_version) < own_version

    def resolve_id(self, target_id: str) -> str:
        """Return `target_id` with a job's name replaced by its number, which is then cached."""
        if NUMERIC_ID_PATTERN.fullmatch(target_id):
            return target_id
        if target_id not in self._numeric_ids:
            request = requests.ResolveIdRequest(target_id)
            self._numeric_ids[target_id] = self._send_request(request, str)
        return self._numeric_ids[target_id]

    def _resolve_request_ids(self, request: requests.AnyRequest) -> requests.AnyRequest:
        if (target_id := getattr(request, "target_id", None)) is not None:
            return structs.replace(request, target_id=self.resolve_id(target_id))
        if target_ids := getattr(request, "target_ids", None):
            return structs.replace(request, target_ids=tuple(map(self.resolve_id, target_ids)))
        return request

    def _open_stream[T](
        self, request: requests.AnyRequest, response_type: type[T]
    ) -> ResponseStream[T]:
        request = self._resolve_request_ids(request)
        if self.shared_socket_path:
            shared_connection = connect_to_shared_engine(self.shared_socket_path)
            _reject_submit_to_other_user(shared_connection, request)
            return ResponseStream(shared_connection, request, response_type)
        if self._should_check_version:
            self._stop_outdated_engine()
            self._should_check_version = False
        connection = connect_to_engine(self.state_directory)
        if connection is None:
            check_engine_host(self.state_directory)
            if not self._autostart:
                raise EngineUnavailableError(
                    'The engine is not running. "gridtui engine start" starts it.'
                )
            connection = launch_engine(self.state_directory)
        return ResponseStream(connection, request, response_type)

    def _send_request[T](self, request: requests.AnyRequest, response_type: type[T]) -> T:
        with self._open_stream(request, response_type) as stream:
            (response,) = stream
        return response

    def _iter_paged_items[T](
        self, request: requests.AnyRequest, page_type: type[list[T]]
    ) -> Iterator[T]:
        with self._open_stream(request, page_type) as pages:
            for page in pages:
                yield from page
