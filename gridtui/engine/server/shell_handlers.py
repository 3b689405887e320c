"""Opens a shell or runs a command beside a subjob, and relays its frames to the owner's client.

Each session has its own connection to the node, so its traffic never delays a runner. The
environment is sent over that connection, so it appears in no process's arguments.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator

from gridtui.core.events import EventKind
from gridtui.core.selection import resolve_subjob
from gridtui.engine.clock import get_engine_time
from gridtui.engine.main_loop import Engine
from gridtui.engine.server.query_handlers import find_attempt
from gridtui.engine.server.shell_routes import ShellRoute, build_shell_route
from gridtui.engine.step_templates import list_forwarded_variables
from gridtui.errors import InvalidInputError, NodeUnreachableError
from gridtui.protocol.requests import OpenShellRequest, WriteShellRequest
from gridtui.protocol.shell import ShellOutput
from gridtui.runner.bootstrap.payload import build_shell_payload
from gridtui.runner.shared.protocol import PROTOCOL_MARKER
from gridtui.runner.shared.shell_frames import (
    WINDOW_BYTES,
    FrameKind,
    ShellStart,
    encode_frame,
    take_frames,
)
from gridtui.transports.base import AuthenticationPrompt, ByteTransport, TransportError
from gridtui.transports.factory import open_transport
from gridtui.transports.failures import summarize_stderr
from gridtui.transports.marker import MarkerScanner
from gridtui.transports.process import ProcessTransport

# The timeout is counted in pings, so that a stall of the engine never causes one.
_PING_INTERVAL_SECONDS = 5
_MAX_SILENT_PINGS = 6
_MAX_BUFFERED_BYTES = 8 * WINDOW_BYTES

_sessions_by_id: dict[str, _ShellSession] = {}


async def handle_open_shell(
    engine: Engine, request: OpenShellRequest
) -> AsyncGenerator[ShellOutput]:
    """Yield the prompts and the frames of a new session, up to its EXIT frame."""
    subjob = resolve_subjob(request.target_id, engine.find_job)
    attempt, _, trace, _ = find_attempt(engine, subjob, request.attempt_number)
    if attempt is None or (attempt.is_batch and not attempt.batch_host):
        raise InvalidInputError(
            f"{subjob.id} is {subjob.state}, and has not started on any node.",
            f'"gridtui why {subjob.id}" gives the cause.',
        )
    route = build_shell_route(engine, attempt, trace)
    session = _sessions_by_id[request.session_id] = _ShellSession(route.target.node_name)
    task = asyncio.create_task(session.run_connection(route, request))
    task.add_done_callback(lambda _: session.connection_lost("an internal error occurred"))
    try:
        while True:
            output = await session.take_output()
            if output.kind == FrameKind.READY:
                action = "ran a command" if request.command else "opened a shell"
                text = f"{action} on {route.target.node_name}"
                job, now = subjob.step.job, get_engine_time()
                engine.scheduler.record_event(
                    now, EventKind.SHELL, job, subjob.id, text, request.operator
                )
            yield output
            if output.kind == FrameKind.EXIT:
                return
    finally:
        task.cancel()
        del _sessions_by_id[request.session_id]


async def handle_write_shell(_: Engine, request: WriteShellRequest) -> bool:
    """Pass a frame or a prompt's answer to a session. Return False if the session has ended."""
    session = _sessions_by_id.get(request.session_id)
    if session and request.prompt_answer is not None:
        session.prompt_answers.put_nowait(request.prompt_answer)
    elif session and session.transport:
        session.transport.send(request.data)
    return session is not None


class _ShellSession:
    """The receiver of a session's transport. It queues what is to be sent to the client."""

    def __init__(self, node_name: str) -> None:
        self.transport: ByteTransport | None = None
        self.prompt_answers: asyncio.Queue[str] = asyncio.Queue()
        self._node_name = node_name
        self._outputs: asyncio.Queue[ShellOutput | NodeUnreachableError] = asyncio.Queue()
        self._scanner = MarkerScanner(PROTOCOL_MARKER)
        self._receive_buffer = bytearray()
        self._queued_bytes = 0
        self._is_ready = False
        self._silent_ping_count = 0

    async def run_connection(self, route: ShellRoute, request: OpenShellRequest) -> None:
        """Connect, start the relay, and ping it until this task is cancelled."""
        try:
            if route.launcher_env is None:
                transport = await open_transport(route.target, route.argv, self, self._prompt_user)
            else:
                transport = ProcessTransport(route.argv, self, route.launcher_env)
        except TransportError as error:
            message = f"{self._node_name} is unreachable: {error}"
            self._outputs.put_nowait(NodeUnreachableError(message))
            return
        variables = list_forwarded_variables(route.submitter_environ, transport.send_env_patterns)
        template = route.context.template._replace(forwarded_env=variables)
        start = ShellStart(
            context=route.context._replace(template=template),
            command=list(request.command),
            terminal_type=request.terminal_type,
            window_size=request.window_size,
        )
        self.transport = transport
        with contextlib.closing(transport):
            transport.send(build_shell_payload())
            transport.send(encode_frame(FrameKind.START, json.dumps(start).encode()))
            while self._silent_ping_count < _MAX_SILENT_PINGS:
                await asyncio.sleep(_PING_INTERVAL_SECONDS)
                # Before READY, `setup` may be running, and the client's ctrl+c ends the wait.
                self._silent_ping_count += self._is_ready
                transport.send(encode_frame(FrameKind.PING))
        self.connection_lost(f"no response for {_MAX_SILENT_PINGS * _PING_INTERVAL_SECONDS} s")

    async def _prompt_user(self, prompt: AuthenticationPrompt) -> str:
        self._outputs.put_nowait(
            ShellOutput(prompt_text=prompt.text, is_prompt_secret=prompt.is_secret)
        )
        return await self.prompt_answers.get()

    async def take_output(self) -> ShellOutput:
        """Return the next output, or raise NodeUnreachableError once the connection has ended."""
        output = await self._outputs.get()
        if isinstance(output, NodeUnreachableError):
            raise output
        self._queued_bytes -= len(output.data) + 1
        return output

    def data_received(self, data: bytes) -> None:
        self._silent_ping_count = 0
        self._receive_buffer += self._scanner.feed(data)
        for kind, content in take_frames(self._receive_buffer):
            self._is_ready |= kind == FrameKind.READY
            self._queued_bytes += len(content) + 1
            self._outputs.put_nowait(ShellOutput(kind, data=content))
        if self._queued_bytes + len(self._receive_buffer) > _MAX_BUFFERED_BYTES and self.transport:
            self.transport.close()
            self.connection_lost("the node sent more than its flow control window")

    def connection_lost(self, stderr_tail: str) -> None:
        cause = summarize_stderr(stderr_tail) or "the connection was closed"
        message = f"The session on {self._node_name} ended without an exit status: {cause}"
        self._outputs.put_nowait(NodeUnreachableError(message))
