"""Maintains the connection to one node: connects, handles its messages, and reconnects."""

import asyncio
import logging
import random
import time
from collections.abc import Sequence
from functools import partial
from math import inf

from gridtui.core.model import ENGINE_HOST_NODE_NAME, Node
from gridtui.core.scheduling.prefetch_times import compute_prefetch_times
from gridtui.engine.clock import get_engine_time
from gridtui.engine.concurrency import wait_for_event
from gridtui.engine.executors.base import ExecutorContext
from gridtui.engine.executors.nodes.connection_settings import (
    ConnectionSettings,
    read_connection_settings,
)
from gridtui.engine.executors.nodes.login_prompts import LoginPromptBroker
from gridtui.engine.executors.runner_messages import RunnerPeer
from gridtui.engine.message_validation import (
    MAX_TEXT_LENGTH,
    AttemptMessage,
    IncomingMessage,
    TransferMessage,
    validate_gpu_ids,
    validate_node_usage,
)
from gridtui.engine.previous_protocol import PREVIOUS_PROTOCOL_VERSION
from gridtui.engine.runner_connection import RunnerConnection, format_internal_error_reason
from gridtui.engine.step_templates import TemplateCache
from gridtui.engine.transfer.session import TransferSession
from gridtui.runner.bootstrap.payload import (
    BootstrapErrorCode,
    build_bootstrap_command,
    build_bootstrap_payload,
)
from gridtui.runner.shared.framing import FrameError
from gridtui.runner.shared.protocol import (
    RUNNER_PROTOCOL_VERSION,
    AttemptResult,
    CancelRequest,
    GpuListRequest,
    GpuListResponse,
    Hello,
    NodeUsageReport,
    Ping,
    Pong,
    PrefetchLimit,
    RetainInputs,
)
from gridtui.runner.shared.sizes import MAX_MEMORY_BYTES
from gridtui.transports.base import (
    ByteTransport,
    ConnectionTarget,
    TransportError,
    TransportErrorKind,
)
from gridtui.transports.factory import open_transport

log = logging.getLogger(__name__)

_MIN_RETRY_SECONDS = 0.25
_MAX_RETRY_SECONDS = 10.0
# Failed logins in quick succession can get this host banned.
_LOGIN_RETRY_SECONDS = 300.0
_MAX_KNOWN_ATTEMPTS = 200_000
_MAX_SKEW_SECONDS = 1e10
_MAX_CPU_COUNT = 4096
_GPU_TIMEOUT_SECONDS = 30.0
_GPU_RETRY_SECONDS = 120.0
# A runner of the previous version may exit between two connections, and a current one then starts.
_VERSION_SEQUENCE = (RUNNER_PROTOCOL_VERSION, PREVIOUS_PROTOCOL_VERSION, RUNNER_PROTOCOL_VERSION)


def estimate_clock_skew(skew: float, pong: Pong, now: float) -> float:
    """Clamp `skew` to the bounds that `pong` implies: it was stamped between the Ping and `now`."""
    return min(max(pong.node_time - now, skew), pong.node_time - pong.ping_sent_at)


class NodeConnector:
    """Connects to one node's runner, and retries with backoff for as long as work needs it."""

    def __init__(self, node: Node, context: ExecutorContext, prompts: LoginPromptBroker) -> None:
        self.node = node
        self._context = context
        self._scheduler = context.scheduler
        self._state = context.scheduler.state
        self._prompts = prompts
        self.agent_socket_path: str | None = None
        self.peer = RunnerPeer(lambda attempt: attempt.node_name == node.name)
        self.connection: RunnerConnection | None = None
        """Set while the node is up."""
        self.template_cache = TemplateCache(
            context.state_directory_path, inherits_environment=False
        )
        self.transport_error_kind: TransportErrorKind | None = TransportErrorKind.UNREACHABLE
        """Why the last transport could not be opened. None only if one was opened."""
        self.bootstrap_error_code: BootstrapErrorCode | None = None
        self.is_prompt_suppressed = False
        """Whether the user has declined this node's prompts since last asking to log in."""
        self._needs_user_input = False
        self._send_env_patterns: Sequence[str] = ()
        self._transfer_session: TransferSession | None = None
        self._quarantined_results: dict[int, AttemptResult] = {}
        self._gpu_retry_at = inf
        self._orphan_ids: set[int] = set()
        self._settings = self._read_settings()
        self._task: asyncio.Task[None] | None = None
        self._retry_requested = asyncio.Event()
        self._connect_finished = asyncio.Event()

    @property
    def has_login_failed(self) -> bool:
        return self.transport_error_kind is TransportErrorKind.LOGIN

    @property
    def _can_prompt(self) -> bool:
        return self._prompts.has_interactive_client and not self.is_prompt_suppressed

    @property
    def has_outdated_runner(self) -> bool:
        """Whether the node is connected to a runner of the previous protocol version."""
        connection = self.connection
        return connection is not None and connection.protocol_version == PREVIOUS_PROTOCOL_VERSION

    @property
    def is_busy(self) -> bool:
        """Whether a reconnection must wait for work on the node to end."""
        has_orphans = (
            self.has_outdated_runner and self._orphan_ids - self._quarantined_results.keys()
        )
        return bool(self.connection and (self.node.slots_by_attempt or has_orphans))

    @property
    def has_stale_settings(self) -> bool:
        """Whether the node's connection settings have changed since it was connected."""
        return self._settings != self._read_settings()

    def request_connection(self) -> None:
        """Try to connect now, unless a try is in progress."""
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run_reconnect_loop())
        self._retry_requested.set()

    async def wait_for_connection(
        self, *, retry_failed_login: bool = False
    ) -> RunnerConnection | None:
        """Return the connection once the node is up, or None after one failed try.

        During the backoff after a failed login, there is no try unless `retry_failed_login`.
        """
        is_backing_off = self.has_login_failed and self._task and not self._task.done()
        if self.connection is None and (retry_failed_login or not is_backing_off):
            self._connect_finished.clear()
            self._scheduler.handle_connection_requested(get_engine_time(), self.node)
            self.request_connection()
            await self._connect_finished.wait()
        return self.connection

    def disconnect(self) -> None:
        """Close the connection, and stop retrying."""
        if self._task:
            self._task.cancel()
        if self.connection:
            self.connection.close("the connection was closed")
        self._task = self.connection = None
        self._scheduler.handle_connection_closed(get_engine_time(), self.node)
        self._settings = self._read_settings()
        self._connect_finished.set()

    def queue_prefetch_limit(self) -> None:
        if self.connection:
            times = compute_prefetch_times(self.node.round_trip_seconds)
            message = PrefetchLimit(self.node.slot_count, times.timeout_seconds)
            self.connection.pending_messages.append(message)

    def queue_gpu_request(self) -> None:
        """Ask the runner for the node's devices, unless the configuration declares them."""
        self._gpu_retry_at = inf
        name = self.node.name
        is_needed = (
            name != ENGINE_HOST_NODE_NAME and self._state.config.get_node_config(name).gpus is None
        )
        if self.connection and is_needed:
            self.connection.pending_messages.append(GpuListRequest(_GPU_TIMEOUT_SECONDS))

    def queue_retain_inputs(self) -> None:
        if self.connection:
            job_ids = [job.id for job in self._state.active_jobs.values() if job.stages_files]
            self.connection.pending_messages.append(RetainInputs(job_ids))

    def _read_settings(self) -> ConnectionSettings:
        directory = self._context.state_directory_path
        return read_connection_settings(self._state.config, self.node.name, directory)

    async def _run_reconnect_loop(self) -> None:
        """Connect, and reconnect with exponential backoff while the node is needed."""
        backoff = _MIN_RETRY_SECONDS
        while True:
            started_at, agent_socket_path = time.monotonic(), self.agent_socket_path
            reason = await self._run_connection()
            self.connection = None
            if self.has_login_failed and self.agent_socket_path != agent_socket_path:
                continue
            self._retry_requested.clear()
            self._scheduler.handle_node_disconnected(get_engine_time(), self.node, reason)
            self._connect_finished.set()
            if time.monotonic() - started_at > _MAX_RETRY_SECONDS and not self.transport_error_kind:
                backoff = _MIN_RETRY_SECONDS
            delay = (
                _LOGIN_RETRY_SECONDS
                if self.has_login_failed
                else backoff * random.uniform(0.7, 1.3)
            )
            backoff = min(2 * backoff, _MAX_RETRY_SECONDS)
            self._scheduler.handle_reconnect_scheduled(get_engine_time(), self.node)
            await wait_for_event(delay, self._retry_requested)
            if not (self._retry_requested.is_set() or self._state.is_node_needed(self.node)):
                self._scheduler.handle_reconnect_stopped(get_engine_time(), self.node)
                return

    async def _run_connection(self, versions: tuple[int, ...] = _VERSION_SEQUENCE) -> str:
        """Connect and stay connected. Return why the connection ended or could not be made.

        The connection uses the first of `versions`, and is repeated if the runner has the next.
        """
        protocol_version, *later_versions = versions
        target, python, runner_directory = self._settings = self._read_settings()

        def receive_messages(messages: list[IncomingMessage]) -> None:
            self._handle_messages(connection, messages)
            self._context.commit_full_group()

        connection: RunnerConnection = RunnerConnection(receive_messages, protocol_version)
        try:
            target = target._replace(agent_socket_path=self.agent_socket_path)
            transport = await self._open_transport(
                target, build_bootstrap_command(python), connection
            )
            self.transport_error_kind = None
            self._send_env_patterns = transport.send_env_patterns
            payload = build_bootstrap_payload(
                self._context.store.id, self.node.name, runner_directory, protocol_version
            )
            reason = await connection.run_until_closed(transport, payload)
        except TransportError as error:
            self.transport_error_kind = error.kind
            return str(error)
        except Exception as error:
            log.exception("The connection to %s failed", self.node.name)
            self.transport_error_kind = TransportErrorKind.SETUP
            return format_internal_error_reason(error)
        finally:
            self.bootstrap_error_code = connection.bootstrap_error_code
        if later_versions[:1] == [connection.rejected_version]:
            return await self._run_connection(versions[1:])
        return reason

    async def _open_transport(
        self, target: ConnectionTarget, command: list[str], connection: RunnerConnection
    ) -> ByteTransport:
        """Open a transport without prompts or, if that fails and a user is present, with them."""
        # A failure that is already known is not repeated, because sshd penalises each.
        if not (self._needs_user_input and self._can_prompt):
            self._needs_user_input = False
            try:
                return await open_transport(target, command, connection, None)
            except TransportError as error:
                self._needs_user_input = error.needs_user_input
                if not (error.needs_user_input and self._can_prompt):
                    raise
                self._scheduler.handle_node_disconnected(get_engine_time(), self.node, str(error))
        # If this login fails, there are no more prompts until a user asks to log in.
        self.is_prompt_suppressed = True
        prompt_user = partial(self._prompts.prompt_user, self.node.name)
        transport = await open_transport(target, command, connection, prompt_user)
        self.is_prompt_suppressed = False
        self._needs_user_input = False
        return transport

    def _handle_messages(
        self, connection: RunnerConnection, messages: list[IncomingMessage]
    ) -> None:
        """Route each runner message to the handler of its type."""
        self._context.schedule_iteration()
        for message in messages:
            match message:
                case AttemptResult():
                    self._handle_result(message)
                case Hello():
                    self._handle_hello(connection, message)
                case Pong():
                    self._handle_pong(connection, message)
                case NodeUsageReport():
                    report = validate_node_usage(message)
                    self._scheduler.handle_node_sampled(get_engine_time(), self.node, report)
                case GpuListResponse():
                    self._handle_gpu_list(message)
                case _ if isinstance(message, AttemptMessage):
                    self._context.message_handler.handle_message(self.peer, message)
                case _ if isinstance(message, TransferMessage):
                    self._get_transfer_session(connection).handle_message(message)

    def _handle_result(self, result: AttemptResult) -> None:
        attempt_id = result.attempt_id
        attempt = self._state.live_attempts.get(attempt_id)
        if attempt and attempt.node_name == self.node.name:
            self._context.message_handler.handle_result(self.peer, attempt, result)
        elif attempt_id in self._state.quarantined_attempts:
            # Unacknowledged, it stays in the journal for an engine that has the job.
            self._quarantined_results[attempt_id] = result
        else:
            self._handle_orphan_result(attempt_id)

    def _handle_pong(self, connection: RunnerConnection, pong: Pong) -> None:
        now = get_engine_time()
        self._set_skew(estimate_clock_skew(self.peer.clock_skew_seconds, pong, now))
        self._scheduler.handle_load_average(now, self.node, round(pong.load_average, 1))
        if now >= self._gpu_retry_at:
            self.queue_gpu_request()
        if (seconds := connection.round_trip_seconds) != self.node.round_trip_seconds:
            self._scheduler.handle_round_trip_measured(now, self.node, seconds)
            self.queue_prefetch_limit()

    def _handle_gpu_list(self, response: GpuListResponse) -> None:
        now, error_message = get_engine_time(), response.error_message[:MAX_TEXT_LENGTH]
        self._gpu_retry_at = now + _GPU_RETRY_SECONDS if error_message else inf
        gpu_ids = validate_gpu_ids(response)
        self._scheduler.handle_gpus_discovered(now, self.node, gpu_ids, error_message)

    def _get_transfer_session(self, connection: RunnerConnection) -> TransferSession:
        if self._transfer_session is None or self._transfer_session.connection is not connection:
            self._transfer_session = TransferSession(
                self._context.staging_area, self.node, connection
            )
        return self._transfer_session

    def _set_skew(self, skew: float) -> None:
        self.peer.clock_skew_seconds = min(max(-_MAX_SKEW_SECONDS, skew), _MAX_SKEW_SECONDS)

    def _handle_orphan_result(self, attempt_id: int) -> None:
        # Every result is acknowledged, so a runner must not be able to invent them.
        if attempt_id not in self._orphan_ids:
            raise FrameError("it reported the result of an attempt that it does not have")
        self._orphan_ids.remove(attempt_id)
        self.peer.pending_ack_ids.append(attempt_id)
        if not self._orphan_ids:
            self._scheduler.handle_orphans_ended(get_engine_time(), self.node)

    def _handle_hello(self, connection: RunnerConnection, hello: Hello) -> None:
        """Mark the node up, reconcile its attempts, and cancel the runner's orphans."""
        if len(hello.known_attempt_ids) > _MAX_KNOWN_ATTEMPTS:
            raise FrameError(f"it claims to have {len(hello.known_attempt_ids):,} attempts")
        now, traces = get_engine_time(), self._context.message_handler.live_traces
        self.connection = connection
        is_local = self._settings.target.transport == "local"
        self.template_cache = TemplateCache(
            self._context.state_directory_path,
            inherits_environment=is_local,
            send_env_patterns=self._send_env_patterns,
        )
        self.peer.set_account(hello)
        self.peer.pending_ack_ids.clear()
        self._set_skew(hello.node_time - now)
        traced_ids = (attempt.id for attempt in self.node.attempts if attempt.id in traces)
        self._orphan_ids = self._scheduler.handle_node_connected(
            now,
            self.node,
            journal_id=f"{hello.journal_generation}/{hello.boot_id}"[:200],
            cpu_count=min(max(1, hello.cpu_count), _MAX_CPU_COUNT),
            memory_bytes=min(max(0, hello.memory_bytes), MAX_MEMORY_BYTES),
            known_attempt_ids=set(hello.known_attempt_ids),
            started_attempt_ids={
                attempt_id for attempt_id in traced_ids if traces[attempt_id][1].pid
            },
            damage_message=hello.journal_damage_message[:MAX_TEXT_LENGTH],
        )
        if self.has_outdated_runner:
            self._scheduler.handle_node_settings_changed(now, self.node, is_busy=True)
        self.queue_prefetch_limit()
        self.queue_gpu_request()
        self.queue_retain_inputs()
        self._quarantined_results.clear()
        self.cancel_orphans()
        connection.send_messages(Ping(now))
        self._connect_finished.set()

    def cancel_orphans(self) -> None:
        """Kill the runner's orphans, except the attempts of jobs that are quarantined."""
        if connection := self.connection:
            results, self._quarantined_results = self._quarantined_results, {}
            self._handle_messages(connection, list(results.values()))
            orphan_ids = self._orphan_ids - self._state.quarantined_attempts.keys()
            connection.send_messages(
                *(CancelRequest(attempt_id, "Given up", True) for attempt_id in orphan_ids)
            )
