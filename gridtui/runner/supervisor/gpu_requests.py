"""Answers the engine's requests for the node's GPUs in a child process, so that nothing waits."""

from typing import Dict, List, Optional

from ..channel import Channel
from ..shared.filesystem import format_error_cause
from ..shared.node_info import NodeInfo
from ..shared.protocol import GpuListRequest, GpuListResponse
from ..transport import Outbox
from .child_process import ChildProcess


class GpuRequestHandler:
    """Runs at most one discovery at a time. Its response answers every request made meanwhile."""

    def __init__(self, node: NodeInfo, outbox: Outbox) -> None:
        self._node = node
        self._outbox = outbox
        self._channel: Optional[Channel] = None

    def handle_request(self, request: GpuListRequest) -> None:
        """Start a discovery, unless one is running."""
        if self._channel:
            return
        try:
            process = ChildProcess(
                b"gridtui-gpus",
                self._node.name,
                lambda channel, _: self._discover_gpus(request, channel),
                [],
            )
        except OSError as error:
            message = f"no process can be started: {format_error_cause(error)}"
            self._outbox.queue_message(GpuListResponse([], message))
        else:
            self._channel = process.channel

    def list_channels(self) -> List[Channel]:
        """Return the channels to poll."""
        return [self._channel] if self._channel else []

    def relay_response(self, ready_fds: Dict[int, int]) -> None:
        """Send the result of the discovery to the engine, if it has arrived."""
        channel = self._channel
        if channel and channel.fd in ready_fds:
            responses = channel.receive_messages()
            if responses or not channel.transport:
                failure = GpuListResponse([], "the process that lists the devices was killed")
                self._outbox.queue_message(responses[0] if responses else failure)
                channel.close()
                self._channel = None

    def _discover_gpus(self, request: GpuListRequest, channel: Channel) -> None:
        """Send the node's devices over `channel`. This runs in the child process."""
        from ..gpu_discovery import discover_gpus

        listing = discover_gpus(self._node.env, request.timeout_seconds)
        channel.queue_message(GpuListResponse(*listing))
        channel.send_final_messages()
