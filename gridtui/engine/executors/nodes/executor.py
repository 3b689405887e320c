"""Runs attempts on local and SSH nodes, through a connection to each node's runner."""

from collections import deque

from gridtui.core.model import Attempt, Node
from gridtui.core.scheduling.scheduler_state import Effects
from gridtui.engine.clock import get_engine_time
from gridtui.engine.concurrency import create_background_task
from gridtui.engine.executors.base import Executor, ExecutorContext
from gridtui.engine.executors.nodes.connector import NodeConnector
from gridtui.engine.executors.nodes.login_prompts import LoginPromptBroker
from gridtui.errors import NodeUnreachableError, OutputUnavailableError
from gridtui.runner.shared.control_messages import SignalRequest, SuspendRequest
from gridtui.runner.shared.protocol import (
    AttemptUsageRequest,
    CancelRequest,
    FileReadRequest,
    FileReadResponse,
    FileScanRequest,
    FileScanResponse,
    HealthCheckRequest,
    HealthCheckResponse,
    NodeUsageRequest,
    ResultAck,
    RevokeRequest,
    StdinWriteRequest,
    StdinWriteResponse,
)
from gridtui.transports.base import TransportErrorKind

_AUTHENTICATION_ERRORS = (TransportErrorKind.LOGIN, TransportErrorKind.HOST_KEY)


class NodeExecutor(Executor):
    """The executor for local and SSH nodes. It has one NodeConnector for each node."""

    def __init__(self, context: ExecutorContext, prompts: LoginPromptBroker) -> None:
        self._context = context
        self._scheduler = context.scheduler
        self._prompts = prompts
        self._connectors: dict[str, NodeConnector] = {}
        self._reconfigured_connectors: set[NodeConnector] = set()
        self.agent_socket_path: str | None = None
        self._tried_agent_paths: deque[str] = deque(maxlen=64)

    def get_or_create_connector(self, node_name: str) -> NodeConnector:
        if node_name not in self._connectors:
            node = self._scheduler.register_node(node_name)
            self._connectors[node_name] = NodeConnector(node, self._context, self._prompts)
            self._connectors[node_name].agent_socket_path = self.agent_socket_path
        return self._connectors[node_name]

    def connect_nodes(self, nodes: list[Node]) -> None:
        for node in nodes:
            self.get_or_create_connector(node.name).request_connection()

    def owns_attempt(self, attempt: Attempt) -> bool:
        return not attempt.is_batch

    def restore_attempts(self) -> None:
        """Do nothing: each runner reports its attempts when its node connects."""

    def prepare_launches(self, attempts: list[Attempt]) -> None:
        """Do nothing: an attempt's location on a node is known when it is dispatched."""

    def launch_attempts(self, attempts: list[Attempt]) -> None:
        config = self._scheduler.state.config
        for attempt in attempts:
            connector = self.get_or_create_connector(attempt.node_name)
            if attempt.stop_intent or connector.connection is None:
                self._scheduler.handle_attempt_returned(get_engine_time(), attempt)
            else:
                messages = connector.template_cache.build_launch_messages(attempt, config)
                connector.connection.pending_messages += messages

    def revoke_attempts(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            if connection := self.get_or_create_connector(attempt.node_name).connection:
                connection.pending_messages.append(RevokeRequest([attempt.id]))

    def cancel_attempts(self, attempts: list[Attempt]) -> None:
        connections = set()
        for attempt in attempts:
            connection = self.get_or_create_connector(attempt.node_name).connection
            if connection and attempt.stop_intent:
                connection.pending_messages.append(CancelRequest(attempt.id, *attempt.stop_intent))
                connections.add(connection)
        for connection in connections:
            connection.send_messages()

    def send_control_message(
        self, attempt: Attempt, message: SignalRequest | SuspendRequest
    ) -> bool:
        connector = self.get_or_create_connector(attempt.node_name)
        if connector.connection is None or connector.has_outdated_runner:
            return False
        connector.connection.send_messages(message)
        return True

    def handle_commit(self, effects: Effects) -> None:
        has_job_ended = any(job.status.ended_at for job in effects.dirty_jobs)
        for connector in self._connectors.values():
            if connection := connector.connection:
                if ack_ids := connector.peer.pending_ack_ids:
                    connection.pending_messages.append(ResultAck(ack_ids.copy()))
                    ack_ids.clear()
                if has_job_ended:
                    connection.pending_messages += (
                        connector.template_cache.evict_finished_templates()
                    )
                    if any(job.stages_files for job in effects.dirty_jobs):
                        connector.queue_retain_inputs()
                if connection.pending_messages:
                    connection.send_messages()
                if connector.has_outdated_runner:
                    self._reconfigured_connectors.add(connector)
            elif has_job_ended and connector.has_login_failed:
                self._scheduler.handle_login_backoff(get_engine_time())
        for node in effects.nodes_to_probe:
            create_background_task(self._probe_node(node))
        self._reconnect_reconfigured_nodes()

    async def _probe_node(self, node: Node) -> None:
        """Report whether the runner of an automatically drained node can write its directories."""
        response = None
        if connection := self.get_or_create_connector(node.name).connection:
            response = await connection.send_request(lambda number: HealthCheckRequest(number, []))
        is_healthy = isinstance(response, HealthCheckResponse) and all(
            is_ok for topic, is_ok, _ in response.checks if topic == "directories"
        )
        self._scheduler.handle_node_probed(get_engine_time(), node, is_healthy=is_healthy)

    def request_usage(self, attempts: list[Attempt]) -> None:
        ids_by_node: dict[str, list[int]] = {}
        for attempt in attempts:
            ids_by_node.setdefault(attempt.node_name, []).append(attempt.id)
        for node_name, attempt_ids in ids_by_node.items():
            if connection := self.get_or_create_connector(node_name).connection:
                connection.send_messages(AttemptUsageRequest(attempt_ids))

    def request_node_usage(self) -> None:
        """Ask each connected node for its CPU and memory counters."""
        for connector in self._connectors.values():
            if connector.connection:
                connector.connection.send_messages(NodeUsageRequest())

    async def read_output(self, attempt: Attempt, request: FileReadRequest) -> FileReadResponse:
        return await self._send_request(attempt.node_name, request, FileReadResponse)

    async def scan_files(self, node_name: str, request: FileScanRequest) -> FileScanResponse:
        """Read or search files on a node, or raise OutputUnavailableError."""
        return await self._send_request(node_name, request, FileScanResponse)

    async def write_stdin(self, attempt: Attempt, request: StdinWriteRequest) -> StdinWriteResponse:
        return await self._send_request(attempt.node_name, request, StdinWriteResponse)

    async def _send_request[T](
        self,
        node_name: str,
        request: FileReadRequest | FileScanRequest | StdinWriteRequest,
        response_type: type[T],
    ) -> T:
        connector = self.get_or_create_connector(node_name)
        connection = await connector.wait_for_connection()
        if connection is None:
            reason = connector.node.disconnect_reason
            raise NodeUnreachableError(f"{node_name} is unreachable: {reason}")
        if connector.has_outdated_runner and isinstance(request, FileScanRequest):
            raise OutputUnavailableError(
                f"{node_name} has the previous release's runner until its subjobs end.",
                "Until then, read one subjob at a time, without --grep, --tail or --fold.",
            )
        response = await connection.send_request(lambda number: request._replace(request_id=number))
        if not isinstance(response, response_type):
            raise NodeUnreachableError(f"{node_name} became unreachable.")
        return response

    def update_ssh_agent(self, socket_path: str) -> None:
        """Use a client's SSH agent from now on. If it is new, retry the logins that failed."""
        if socket_path != self.agent_socket_path:
            self.agent_socket_path = socket_path
            for connector in self._connectors.values():
                connector.agent_socket_path = socket_path
            # Two shells may offer their agents alternately, and failed logins get a host banned.
            if socket_path not in self._tried_agent_paths:
                self._tried_agent_paths.append(socket_path)
                self.retry_failed_logins()

    def retry_failed_logins(self) -> None:
        for connector in self._connectors.values():
            has_failed = connector.transport_error_kind in _AUTHENTICATION_ERRORS
            if has_failed and connector.node.is_reconnecting:
                connector.request_connection()

    def cancel_orphans(self) -> None:
        for connector in self._connectors.values():
            connector.cancel_orphans()

    def handle_config_changed(self) -> None:
        """Send the new slot counts, and reconnect the nodes whose connection settings changed."""
        for connector in self._connectors.values():
            connector.queue_prefetch_limit()
            connector.queue_gpu_request()
            if connector.has_stale_settings:
                self._reconfigured_connectors.add(connector)
        self._reconnect_reconfigured_nodes()

    def _reconnect_reconfigured_nodes(self) -> None:
        """Reconnect each reconfigured node that is idle, and keep the others paused until then."""
        for connector in tuple(self._reconfigured_connectors):
            node = connector.node
            is_stale = connector.has_stale_settings or connector.has_outdated_runner
            is_busy = is_stale and connector.is_busy
            if not is_busy:
                self._reconfigured_connectors.remove(connector)
                if is_stale:
                    connector.disconnect()
            if not (is_busy and node.pause_reason):
                self._scheduler.handle_node_settings_changed(
                    get_engine_time(), node, is_busy=is_busy
                )

    def close(self) -> None:
        for connector in self._connectors.values():
            connector.disconnect()
