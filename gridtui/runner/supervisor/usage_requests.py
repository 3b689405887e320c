"""Answers the engine's requests for the usage of attempts. Nothing runs between requests.

Only a worker knows which processes belong to its attempts, so it lists their roots. A child process
then measures them and reads the output files, because both can block on a user's file system.
"""

import contextlib
import time
from typing import Dict, List

from ..attempt_sampling import sample_attempt
from ..channel import Channel, ProcessRootsQuery, ProcessRootsReply
from ..node_usage import read_node_usage
from ..process.event_loop import EventPoller
from ..shared.protocol import AttemptUsageReport, AttemptUsageRequest, NodeUsageRequest
from .child_process import ChildProcess
from .worker_handle import WorkerHandle
from .worker_messages import WorkerMessageHandler
from .worker_pool import WorkerPool

# Walking the page tables of large processes is slow. This limits it to a tenth of a core.
_PAUSE_FACTOR = 10
_MIN_THROTTLED_CPU_SECONDS = 0.1


class UsageRequestHandler:
    """Runs at most one sampler for each worker, so a hung path affects only its own job."""

    def __init__(self, pool: WorkerPool, worker_messages: WorkerMessageHandler) -> None:
        self._pool = pool
        self._channels: Dict[int, Channel] = {}  # of the samplers, by worker id
        worker_messages.register_handler(ProcessRootsReply, self._start_sampler)

    def handle_node_request(self, _: NodeUsageRequest) -> None:
        """Send the node's counters."""
        self._pool.outbox.queue_message(read_node_usage())

    def handle_attempt_request(self, request: AttemptUsageRequest) -> None:
        """Ask the workers of the requested attempts for their processes."""
        for worker in self._pool.workers.values():
            attempt_ids = [key for key in request.attempt_ids if key in worker.attempts]
            if attempt_ids and not worker.is_blocked and worker.id not in self._channels:
                worker.send_message(ProcessRootsQuery(attempt_ids))

    def list_channels(self) -> List[Channel]:
        """Return the channels to poll."""
        return list(self._channels.values())

    def relay_reports(self, ready_fds: Dict[int, int]) -> None:
        """Send the reports that have arrived to the engine."""
        for worker_id, channel in list(self._channels.items()):
            for report in channel.receive_messages() if channel.fd in ready_fds else []:
                self._pool.outbox.queue_message(report)
            if not channel.transport:
                del self._channels[worker_id]

    def _start_sampler(self, worker: WorkerHandle, reply: ProcessRootsReply) -> None:
        if worker.id not in self._channels:
            with contextlib.suppress(OSError):  # the engine asks again
                process = ChildProcess(
                    b"gridtui-usage",
                    self._pool.node.name,
                    lambda channel, _: _send_report(reply, channel),
                    [],
                )
                self._channels[worker.id] = process.channel


def _send_report(reply: ProcessRootsReply, channel: Channel) -> None:
    """Sample the attempts of `reply`, and send the report. This runs in the child process."""
    started_cpu_seconds = time.process_time()
    channel.queue_message(AttemptUsageReport([sample_attempt(*item) for item in reply.attempts]))
    channel.send_final_messages()
    cpu_seconds = time.process_time() - started_cpu_seconds
    if cpu_seconds > _MIN_THROTTLED_CPU_SECONDS:
        # The next sampler starts only after this one exits, or the supervisor does.
        deadline = time.monotonic() + _PAUSE_FACTOR * cpu_seconds
        EventPoller().wait_for_events(channel.get_poll_events(), deadline)
