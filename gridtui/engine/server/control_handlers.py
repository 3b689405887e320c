"""Sends signals to running subjobs, and waits until runners confirm a signal or a suspension."""

import asyncio
import os
import time

from gridtui.core.events import EventKind
from gridtui.core.model import Attempt
from gridtui.core.operations.request import OperationRequest
from gridtui.core.selection import Selection, resolve_selections
from gridtui.core.states import EXECUTING_STATES, LIVE_STATES, SubjobState
from gridtui.engine.clock import get_engine_time
from gridtui.engine.main_loop import Engine
from gridtui.errors import InvalidInputError, NodeUnreachableError
from gridtui.formats.signals import parse_signal_name
from gridtui.formats.text import format_count, format_list
from gridtui.protocol.responses import CommitResponse
from gridtui.runner.shared.control_messages import SignalRequest

_CONFIRMATION_TIMEOUT_SECONDS = 20
_POLL_SECONDS = 0.02
_MAX_LISTED_IDS = 5


async def handle_signal(engine: Engine, request: OperationRequest) -> CommitResponse:
    """Send a signal once to each selected attempt. Raise an error if any did not get it."""
    try:
        signal_name = parse_signal_name(request.signal_name)
    except ValueError as error:
        raise InvalidInputError(str(error)) from None
    selections = resolve_selections(request.target_ids, engine.find_job)
    groups = [(selection, _select_live_attempts(selection)) for selection in selections]
    attempts = [attempt for _, members in groups for attempt in members]
    await _connect_nodes(engine, attempts)
    failures = {
        attempt: cause
        for attempt in attempts
        if (cause := _describe_unreachability(engine, attempt))
    }
    engine.commit_or_raise()
    previous_event_id = engine.state.last_event_id
    label = f"signal {signal_name}" if signal_name.isdigit() else signal_name
    for selection, members in groups:
        if count := sum(attempt not in failures for attempt in members):
            engine.scheduler.record_event(
                get_engine_time(),
                EventKind.SIGNAL,
                selection.job,
                selection.subject,
                f"sending {label} to {format_count(count, 'subjob')}",
                request.operator,
                request.note,
            )
    engine.commit_or_raise()
    targets = [attempt for attempt in attempts if attempt not in failures]
    causes = await asyncio.gather(*(_send_signal(engine, item, signal_name) for item in targets))
    failures |= {attempt: cause for attempt, cause in zip(targets, causes, strict=True) if cause}
    lines = [
        f"Job {selection.job.id}: sent {label} to {format_count(count, 'subjob')}."
        for selection, members in groups
        if (count := sum(attempt not in failures for attempt in members))
    ]
    if failures:
        raise NodeUnreachableError("\n".join([*_describe_failures(label, failures), *lines]))
    job_ids = [selection.job.id for selection in selections]
    warnings = _list_signal_warnings(signal_name, attempts)
    return CommitResponse("\n".join(lines), job_ids, warnings, previous_event_id)


def _select_live_attempts(selection: Selection) -> list[Attempt]:
    subjobs = [subjob for subjob in selection.subjobs if subjob.state in LIVE_STATES]
    selection.require_subjobs(subjobs, "signal", "is running")
    return [attempt for subjob in subjobs if (attempt := subjob.live_attempt)]


async def _connect_nodes(engine: Engine, attempts: list[Attempt]) -> None:
    """Wait for the nodes of `attempts` that are still connecting, as after the engine's start."""
    nodes = {engine.state.nodes[attempt.node_name] for attempt in attempts}
    connectors = [
        engine.node_executor.get_or_create_connector(node.name)
        for node in nodes
        if not (node.is_up or node.is_down)
    ]
    await asyncio.gather(*(connector.wait_for_connection() for connector in connectors))


def _describe_unreachability(engine: Engine, attempt: Attempt) -> str:
    """Return why no request can reach the runner of `attempt` now, or ""."""
    node = engine.state.nodes[attempt.node_name]
    if attempt.ended_at is not None:
        return "its command is not running"
    if not node.is_up:
        return f"{node.name} is unreachable: {node.disconnect_reason or 'it is still connecting'}"
    return "its batch job is unreachable" if attempt.is_batch_unreachable else ""


async def _send_signal(engine: Engine, attempt: Attempt, signal_name: str) -> str:
    """Send one request, and return why the signal was not delivered, or "" if it was."""
    request = SignalRequest(attempt.id, os.urandom(8).hex(), signal_name)
    futures = engine.message_handler.signal_futures
    future = futures[request.request_token] = asyncio.Future[str]()
    try:
        if not engine.get_executor(attempt).send_control_message(attempt, request):
            return (
                _describe_unreachability(engine, attempt)
                or "its runner is of an earlier gridtui version"
            )
        if signal_name == "SIGKILL":
            engine.scheduler.handle_sigkill_sent(attempt)
        return await asyncio.wait_for(future, _CONFIRMATION_TIMEOUT_SECONDS)
    except TimeoutError:
        return (
            f"its runner did not confirm it within {_CONFIRMATION_TIMEOUT_SECONDS} s. It is not "
            "sent again, but may still arrive"
        )
    finally:
        del futures[request.request_token]


def _describe_failures(label: str, failures: dict[Attempt, str]) -> list[str]:
    attempts_by_cause: dict[str, list[Attempt]] = {}
    for attempt, cause in failures.items():
        attempts_by_cause.setdefault(cause.rstrip("."), []).append(attempt)
    return [
        f"Sending {label} to {_format_ids(attempts)} failed: {cause}."
        for cause, attempts in attempts_by_cause.items()
    ]


def _list_signal_warnings(signal_name: str, attempts: list[Attempt]) -> list[str]:
    suspended = [attempt for attempt in attempts if attempt.suspended_at is not None]
    if suspended and signal_name != "SIGKILL":
        return [f'Still suspended, so it acts after "gridtui resume": {_format_ids(suspended)}']
    if signal_name == "SIGSTOP":
        return ['The time limit keeps running. "gridtui suspend" also pauses it.']
    return []


async def wait_for_suspension(engine: Engine, selections: list[Selection]) -> list[str]:
    """Wait until the runners have applied a suspend or a resume, and return any warnings."""
    subjobs = (subjob for selection in selections for subjob in selection.subjobs)
    attempts = [subjob.live_attempt for subjob in subjobs if subjob.state in LIVE_STATES]
    pending = list(filter(None, attempts))
    warnings = []
    if any(attempt.is_batch and attempt.suspend_reason for attempt in pending):
        warnings.append("The wall time of a batch job keeps running.")
    deadline = time.monotonic() + _CONFIRMATION_TIMEOUT_SECONDS
    await _connect_nodes(engine, pending)
    while pending := list(filter(_is_change_pending, pending)):
        if time.monotonic() > deadline or not any(map(_can_confirm_soon, pending)):
            text = "Not yet applied, until the command runs and its node responds"
            return [*warnings, f"{text}: {_format_ids(pending)}"]
        await asyncio.sleep(_POLL_SECONDS)
    return warnings


def _is_change_pending(attempt: Attempt) -> bool:
    is_applied = bool(attempt.suspend_reason) == (attempt.suspended_at is not None)
    is_ending = attempt.stop_intent or attempt.subjob.state is SubjobState.FINISHING
    return not (is_applied or is_ending) and attempt.ended_at is None


def _can_confirm_soon(attempt: Attempt) -> bool:
    """Return whether the attempt's runner is reachable, and reports no wait such as a transfer."""
    subjob = attempt.subjob
    return subjob.state in EXECUTING_STATES and not (subjob.reason or attempt.is_stalled)


def _format_ids(attempts: list[Attempt]) -> str:
    return format_list(attempts, _MAX_LISTED_IDS, lambda attempt: attempt.subjob.id)
