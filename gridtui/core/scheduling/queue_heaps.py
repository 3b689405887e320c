"""A ready queue, and the heaps in which the ready queues of one node are ordered."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush

from gridtui.core.model import ConcurrencyLimit, Node, Subjob
from gridtui.core.resources import ResourceAmounts
from gridtui.core.scheduling.constraints import SchedulingConstraints, compute_step_rank

MAX_OVERTAKE_COUNT = 8
"""How often later jobs may take the named resource of a minimal request before it may reserve.

Such requests are common, and slots would often be idle if each of them could reserve at once.
"""


@dataclass(eq=False, slots=True)
class ReadyQueue:
    """A heap, ordered by rank, of the queued subjobs that have equal constraints."""

    constraints: SchedulingConstraints
    eligible_nodes: list[Node]
    target_nodes: list[Node] = field(default_factory=list)
    """The eligible nodes that can be used now, in order of preference."""
    entries: list[tuple[int, Subjob]] = field(default_factory=list)
    generation: int = 0
    """Identifies the queue's current registration. Heap entries with another value are stale."""
    reservation: tuple[Subjob, int] | None = None
    """A head that did not fit, and the newest attempt id at that time."""
    contending_head: Subjob | None = None
    """A head that may reserve its named resources, so that a full one does not block the queue."""
    overtaken_head: tuple[Subjob, int] | None = None
    """A minimal head, and how often a later job has held its named resource."""

    @property
    def may_reserve(self) -> bool:
        """Whether the head, which must be valid, may get a reservation."""
        return not self.constraints.is_minimal or self.entries[0][1] is self.contending_head

    def record_full_resource(self, limit: ConcurrencyLimit) -> None:
        """Make a minimal head contend for `limit` if later jobs have held that too often."""
        subjob, holder = self.entries[0][1], next(reversed(limit.holders)).subjob
        if holder.step is subjob.step or not self.constraints.is_minimal:
            return
        if compute_step_rank(holder.step) > compute_step_rank(subjob.step):
            previous_head, overtake_count = self.overtaken_head or (subjob, 0)
            overtake_count = overtake_count + 1 if previous_head is subjob else 1
            self.overtaken_head = subjob, overtake_count
            if overtake_count >= MAX_OVERTAKE_COUNT:
                self.contending_head = subjob

    def peek_entry(self) -> tuple[int, Subjob] | None:
        """Return the best valid (rank, subjob) entry, discarding the stale ones before it."""
        entries = self.entries
        while entries:
            if entries[0][1].queue_entry is entries[0]:
                return entries[0]
            heappop(entries)
        return None


type ReadyQueueHeap = list[tuple[int, int, ReadyQueue]]
"""Entries of (rank of the queue's head, generation, queue)."""


def push_queue(heap: ReadyQueueHeap, queue: ReadyQueue, queue_count: int) -> None:
    """Add `queue` to `heap`, and compact a heap that is far longer than `queue_count`."""
    if len(heap) > 2 * queue_count + 64:
        heap[:] = [entry for entry in heap if entry[1] == entry[2].generation]
        heapify(heap)
    heappush(heap, (queue.entries[0][0] if queue.entries else 0, queue.generation, queue))


class NodeHeaps:
    """The ready queues that are registered on one node.

    Each is in the heap of all queues, and in the heap of those with the same request for one rank.
    The second kind finds the queues that fit a gap, without visiting the queues that do not.
    """

    def __init__(self) -> None:
        self.all_queues: ReadyQueueHeap = []
        self.heaps_by_request: dict[ResourceAmounts, ReadyQueueHeap] = {}
        self._sorted_requests: list[ResourceAmounts] = []

    def add_queue(self, queue: ReadyQueue, request: ResourceAmounts, queue_count: int) -> None:
        if request not in self.heaps_by_request:
            self.heaps_by_request[request] = []
            insort(self._sorted_requests, request)
        push_queue(self.all_queues, queue, queue_count)
        push_queue(self.heaps_by_request[request], queue, queue_count)

    def iter_fitting_requests(self, gap: ResourceAmounts) -> Iterator[ResourceAmounts]:
        """Yield each key of `heaps_by_request` that is at most `gap` in every amount."""
        requests, index = self._sorted_requests, 0
        while index < len(requests) and requests[index].gpu_count <= gap.gpu_count:
            gpu_count, slot_count, memory_bytes = request = requests[index]
            if slot_count > gap.slot_count:
                index = bisect_left(requests, (gpu_count + 1,), index)
            elif memory_bytes > gap.memory_bytes:
                index = bisect_left(requests, (gpu_count, slot_count + 1), index)
            else:
                yield request
                index += 1

    def delete_heap_if_empty(self, request: ResourceAmounts) -> None:
        if not self.heaps_by_request[request]:
            del self.heaps_by_request[request]
            del self._sorted_requests[bisect_left(self._sorted_requests, request)]
