"""Handles the requests that list, drain, check and log in to nodes."""

import asyncio
from collections.abc import AsyncGenerator

from gridtui.core.events import EventKind
from gridtui.core.model import BATCH_NODE_NAME, ENGINE_HOST_NODE_NAME, Node
from gridtui.core.operations.request import format_operator_reason
from gridtui.core.reporting.view_builders import build_node_view, list_visible_nodes
from gridtui.core.reporting.views import NodeView
from gridtui.engine.clock import get_engine_time, get_system_clock_offset
from gridtui.engine.executors.nodes.connector import NodeConnector
from gridtui.engine.main_loop import Engine
from gridtui.errors import InvalidInputError
from gridtui.formats.durations import format_duration
from gridtui.formats.nodesets import fold_node_names
from gridtui.formats.text import format_suggestion
from gridtui.protocol.requests import (
    AnswerPromptRequest,
    CheckNodesRequest,
    DrainRequest,
    ListNodesRequest,
)
from gridtui.protocol.responses import CommitResponse, NodeCheckResult
from gridtui.runner.bootstrap.payload import BootstrapErrorCode
from gridtui.runner.shared.protocol import HealthCheckRequest, HealthCheckResponse
from gridtui.transports.base import TransportErrorKind

_MAX_CLOCK_SKEW_SECONDS = 5
# Limits on a runner's response, which is not trusted.
_MAX_CHECK_COUNT = 50
_MAX_CHECK_NAME_LENGTH = 20
_MAX_CHECK_TEXT_LENGTH = 1000


def list_known_nodes(engine: Engine) -> list[Node]:
    """Return the nodes that are configured, connected, drained or needed, in natural order."""
    engine.scheduler.register_configured_nodes()
    return list_visible_nodes(engine.state)


async def handle_list_nodes(engine: Engine, request: ListNodesRequest) -> list[NodeView]:
    return [build_node_view(engine.state, node) for node in list_known_nodes(engine)]


async def handle_drain(engine: Engine, request: DrainRequest) -> CommitResponse:
    """Drain the named nodes, or resume them if `request.resume` is set."""
    engine.reload_config()
    now = get_engine_time()
    names = request.node_names
    engine.scheduler.register_configured_nodes()
    internal_names = BATCH_NODE_NAME, ENGINE_HOST_NODE_NAME
    nodes = {name: node for name, node in engine.state.nodes.items() if name not in internal_names}
    for name in names:
        if name not in nodes:
            raise InvalidInputError(
                f'No job or configuration has named a node "{name}".'
                f'{format_suggestion(name, nodes)} "gridtui nodes check {name}" makes it known.'
            )
    kind, text, reason = EventKind.RESUME, "resumed", ""
    if not request.resume:
        kind, text = EventKind.DRAIN, "drained"
        reason = format_operator_reason("Drained", request.operator, request.note)
    for name in names:
        engine.scheduler.handle_node_drained(now, nodes[name], reason)
    engine.scheduler.record_event(
        now, kind, None, " ".join(names), text, request.operator, request.note
    )
    engine.commit_or_raise()
    return CommitResponse(f"{fold_node_names(names)}: {text}.")


async def handle_answer_prompt(engine: Engine, request: AnswerPromptRequest) -> bool:
    return engine.prompt_broker.resolve_prompt(request.prompt_id, request.text)


async def handle_check_nodes(
    engine: Engine, request: CheckNodesRequest
) -> AsyncGenerator[list[NodeCheckResult]]:
    """Check the nodes concurrently, and yield each node's results in the requested order."""
    engine.reload_config()
    names = request.node_names or [node.name for node in list_known_nodes(engine)]
    tasks = [asyncio.create_task(_check_node(engine, name, request)) for name in names]
    try:
        for task in tasks:
            yield await task
    finally:
        for task in tasks:
            task.cancel()


async def _check_node(
    engine: Engine, name: str, request: CheckNodesRequest
) -> list[NodeCheckResult]:
    """Connect to the node `name` and return its check results, up to a connection failure."""
    connector = engine.node_executor.get_or_create_connector(name)
    if request.is_interactive_login:
        connector.is_prompt_suppressed = False
    connection = await connector.wait_for_connection(retry_failed_login=True)
    response = None
    if connection and not request.is_interactive_login:
        directories = list(request.directories)
        temp = request.temp_templates.get(name, request.temp_templates.get("", ""))
        response = await connection.send_request(
            lambda number: HealthCheckRequest(number, directories, temp, request.fallback_directory)
        )
    user = connector.peer.account.user
    host = engine.state.config.get_node_config(name).host or name
    results = [
        NodeCheckResult(name, "reach", is_ok=True, text=host),
        NodeCheckResult(name, "login", is_ok=True, text=f"as {user}" if user else "accepted"),
    ]
    if not connector.connection:
        check_name, passed_count = _get_failed_check(connector)
        failure = NodeCheckResult(
            name, check_name, is_ok=False, text=connector.node.disconnect_reason
        )
        return [*results[:passed_count], failure]
    if request.is_interactive_login:
        return results
    if not isinstance(response, HealthCheckResponse):
        text = "Its runner did not respond. See whether a disk hangs there, and check again."
        return [*results, NodeCheckResult(name, "python", is_ok=False, text=text)]
    for check_name, is_ok, text in response.checks[:_MAX_CHECK_COUNT]:
        check_name = check_name[:_MAX_CHECK_NAME_LENGTH]
        results.append(NodeCheckResult(name, check_name, is_ok, text[:_MAX_CHECK_TEXT_LENGTH]))
    return [
        *results,
        _check_clock(name, connector.peer.clock_skew_seconds - get_system_clock_offset()),
    ]


def _get_failed_check(connector: NodeConnector) -> tuple[str, int]:
    """Return the name of the check at which a connection failed, and how many passed before it."""
    match connector.transport_error_kind:
        case None:
            is_directory_error = connector.bootstrap_error_code is BootstrapErrorCode.DIRECTORY
            return "directories" if is_directory_error else "python", 2
        case TransportErrorKind.LOGIN | TransportErrorKind.HOST_KEY:
            return "login", 1
        case _:
            return "reach", 0


def _check_clock(name: str, skew_seconds: float) -> NodeCheckResult:
    if abs(skew_seconds) <= _MAX_CLOCK_SKEW_SECONDS:
        return NodeCheckResult(
            name, "clock", is_ok=True, text=f"within {_MAX_CLOCK_SKEW_SECONDS} s of this machine's"
        )
    direction = "ahead of" if skew_seconds > 0 else "behind"
    text = (
        f"{format_duration(abs(skew_seconds))} {direction} this machine's. Limits and durations "
        "stay correct, but reports show its time. Turn on NTP there."
    )
    return NodeCheckResult(name, "clock", is_ok=False, text=text)
