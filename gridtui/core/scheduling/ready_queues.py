"""The queued subjobs, indexed so that finding the next one never scans those that are blocked.

Subjobs with equal constraints share a ready queue, so only each queue's head matters. A queue is
either registered with the nodes that could run it, or blocked on a full concurrency limit. Deletion
is lazy: a heap entry is valid only while its subjob or queue still refers to it.
"""

from collections import Counter
from collections.abc import Callable
from heapq import heapify, heappop, heappush, heapreplace
from itertools import count, islice, takewhile
from weakref import WeakKeyDictionary

from gridtui.core.model import ConcurrencyLimit, Job, Node, Subjob
from gridtui.core.resources import ResourceAmounts
from gridtui.core.scheduling.capacity import list_usable_nodes
from gridtui.core.scheduling.constraints import SchedulingConstraints
from gridtui.core.scheduling.queue_heaps import NodeHeaps, ReadyQueue, ReadyQueueHeap, push_queue
from gridtui.core.scheduling.reservations import MAX_SKIPPED_QUEUES


def _select_targets(
    constraints: SchedulingConstraints, nodes: list[Node]
) -> tuple[list[Node], bool]:
    """Return the nodes to use now, and whether the preferred node is still connecting."""
    if constraints.takes_no_slot:
        return [], False
    usable = list_usable_nodes(constraints, nodes)
    if not constraints.waits_for_connection:
        return usable, False
    targets = list(takewhile(lambda node: node.is_up, usable))
    return targets, bool(usable and not targets)


def _mark_contending(queue: ReadyQueue) -> None:
    if not queue.constraints.is_minimal:
        queue.contending_head = queue.entries[0][1]


class ReadyQueueIndex:
    """All ready queues, indexed by target node and by the concurrency limit that blocks them."""

    def __init__(self, resolve_nodes: Callable[[SchedulingConstraints], list[Node]]) -> None:
        self._resolve_nodes = resolve_nodes
        self._queues: dict[SchedulingConstraints, ReadyQueue] = {}
        self._heaps_by_node: dict[Node, NodeHeaps] = {}
        self._heaps_by_limit = WeakKeyDictionary[ConcurrencyLimit, ReadyQueueHeap]()
        self._released_limits: dict[ConcurrencyLimit, None] = {}
        self._connecting_queues: dict[ConcurrencyLimit, list[ReadyQueue]] = {}
        self._generations = count(1)
        self._has_stale_targets = False
        self._unchecked_queues: dict[ReadyQueue, None] = {}
        self._skipped_queues: set[ReadyQueue] = set()
        self._skipped_counts_by_limit: Counter[ConcurrencyLimit] = Counter()
        self._skipped_entries: list[tuple[ReadyQueueHeap, tuple[int, int, ReadyQueue]]] = []
        self._emptied_requests: set[tuple[NodeHeaps, ResourceAmounts]] = set()
        self.slotless_queues: dict[ReadyQueue, None] = {}
        """The queues whose subjobs take no slot. They are registered on no node."""
        self.candidate_nodes: dict[Node, None] = {}
        """The nodes that may have both a free slot and a registered queue."""

    def enqueue_subjob(self, subjob: Subjob, constraints: SchedulingConstraints, rank: int) -> None:
        queue = self._queues.get(constraints)
        if queue is None:
            nodes = self._resolve_nodes(constraints)
            queue = self._queues[constraints] = ReadyQueue(constraints, nodes)
            self._set_targets(queue, *_select_targets(constraints, nodes))
            if constraints.takes_no_slot:
                self.slotless_queues[queue] = None
            if not constraints.is_minimal:
                self._unchecked_queues[queue] = None
        entry = subjob.queue_entry = (rank, subjob)
        subjob.queue_heap = queue.entries
        heappush(queue.entries, entry)
        if queue.entries[0] is entry:
            self.register_queue(queue)

    def register_queue(self, queue: ReadyQueue) -> None:
        """Add `queue` to the heap of each of its target nodes, replacing its old entries."""
        queue.generation = next(self._generations)
        self._register_on_nodes(queue.target_nodes, queue)

    def unregister_queue(self, queue: ReadyQueue) -> None:
        """Invalidate all heap entries of `queue`."""
        queue.generation = next(self._generations)

    def skip_queue(self, queue: ReadyQueue) -> None:
        """Omit `queue`, whose head does not fit, from searches until `restore_skipped_queues`."""
        self._skipped_queues.add(queue)
        for limit in queue.constraints.limits:
            self._skipped_counts_by_limit[limit] += 1
        _mark_contending(queue)

    def restore_skipped_queues(self) -> None:
        """End a dispatch. A skipped queue is examined again when one of its nodes has changed."""
        for heap, entry in self._skipped_entries:
            heappush(heap, entry)
        for queue in self._skipped_queues:
            # A limit can be released on any node.
            if queue.constraints.limits:
                self.candidate_nodes |= dict.fromkeys(queue.target_nodes)
        for heaps, request in self._emptied_requests:
            heaps.delete_heap_if_empty(request)
        self._skipped_entries.clear()
        self._skipped_queues.clear()
        self._skipped_counts_by_limit.clear()
        self._emptied_requests.clear()

    def request_capacity_check(self) -> None:
        """Have `take_unchecked_queues` return every large request, as a node's size is known."""
        queues = self._queues.values()
        self._unchecked_queues = {
            queue: None for queue in queues if not queue.constraints.is_minimal
        }

    def take_unchecked_queues(self) -> list[ReadyQueue]:
        """Return the queues whose request has not been compared with the sizes of its nodes."""
        queues = list(self._unchecked_queues)
        self._unchecked_queues.clear()
        return queues

    def remove_stale_entries(self, changed_count: int) -> None:
        """Compact each queue if that is cheaper than lazily deleting `changed_count` entries."""
        for queue in self._queues.values():
            if changed_count > len(queue.entries) // 32:
                entries = queue.entries
                entries[:] = [entry for entry in entries if entry[1].queue_entry is entry]
                heapify(entries)

    def handle_limit_released(self, limit: ConcurrencyLimit) -> None:
        self._released_limits[limit] = None

    def invalidate_target_nodes(self) -> None:
        """Recompute every queue's target nodes before the next search."""
        self._has_stale_targets = True

    def refresh_eligible_nodes(self) -> None:
        """Resolve every queue's node selector again, after a configuration change."""
        for queue in self._queues.values():
            queue.eligible_nodes = self._resolve_nodes(queue.constraints)
        self._has_stale_targets = True

    def has_work_for_node(self, node: Node) -> bool:
        return any(
            queue.peek_entry() and node in queue.eligible_nodes for queue in self._queues.values()
        )

    def list_job_queues(self, jobs: set[Job]) -> list[ReadyQueue]:
        """Return the nonempty queues, best first, of `jobs` that have queues of their own."""
        queues = (
            queue
            for constraints, queue in self._queues.items()
            if constraints.step and constraints.step.job in jobs and queue.peek_entry()
        )
        return sorted(queues, key=lambda queue: queue.entries[0][0])

    def list_slotless_queues(self) -> list[ReadyQueue]:
        """Return the nonempty `slotless_queues`, best first, and delete the others."""
        for queue in [queue for queue in self.slotless_queues if not queue.peek_entry()]:
            self._delete_queue(queue)
        return sorted(self.slotless_queues, key=lambda queue: queue.entries[0][0])

    def find_reserved_limit(self, constraints: SchedulingConstraints) -> ConcurrencyLimit | None:
        """Return a resource of `constraints` that is kept for subjobs with connecting nodes."""
        queue = self._queues.get(constraints)
        if not (queue and queue.peek_entry()):
            return None
        return next(
            (
                limit
                for limit in constraints.limits
                if not limit.is_full and self._is_reserved(limit, queue)
            ),
            None,
        )

    def find_best_queue(
        self, get_gap: Callable[[Node], ResourceAmounts | None]
    ) -> ReadyQueue | None:
        """Return the best unblocked queue that is registered on a node with a free slot.

        On a node for which `get_gap` returns amounts, only the queues that fit them are considered.
        """
        if self._has_stale_targets:
            self._refresh_targets()
        while True:
            for limit in tuple(self._released_limits):
                self._unblock_queues(limit)
            best = None
            unbeatable = self._find_unbeatable_queue()
            for node in tuple(self.candidate_nodes):
                queue = None
                if node.free_slot_count > 0:
                    queue = self.find_best_queue_for_node(node, get_gap(node))
                if queue is None:
                    del self.candidate_nodes[node]
                elif queue is unbeatable:
                    return queue
                elif best is None or queue.entries[0][0] < best.entries[0][0]:
                    best = queue
            if best or not self._released_limits:
                return best

    def _find_unbeatable_queue(self) -> ReadyQueue | None:
        """Return the queue with the best head of all, if that is cheaper than searching nodes."""
        if len(self._queues) >= len(self.candidate_nodes):
            return None
        best = None
        for queue in self._queues.values():
            if (head := queue.peek_entry()) and (best is None or head[0] < best.entries[0][0]):
                best = queue
        return best

    def find_best_queue_for_node(
        self, node: Node, gap: ResourceAmounts | None = None
    ) -> ReadyQueue | None:
        """Return the best unblocked queue that is registered on `node`, and that fits any `gap`."""
        if (heaps := self._heaps_by_node.get(node)) is None:
            return None
        if gap is None:
            best = self._peek_queue(heaps.all_queues, is_gap_search=False)
            if best is None and not self._skipped_queues:
                del self._heaps_by_node[node]
            return best
        best = None
        for request in heaps.iter_fitting_requests(gap):
            queue = self._peek_queue(heaps.heaps_by_request[request], is_gap_search=True)
            if queue is None:
                self._emptied_requests.add((heaps, request))
            elif best is None or queue.entries[0][0] < best.entries[0][0]:
                best = queue
        return best

    def _peek_queue(self, heap: ReadyQueueHeap, *, is_gap_search: bool) -> ReadyQueue | None:
        """Return the best queue of `heap` that is neither stale, skipped nor blocked."""
        while heap:
            rank, generation, queue = heap[0]
            if generation != queue.generation:
                heappop(heap)
            elif queue in self._skipped_queues:
                self._skipped_entries.append((heap, heappop(heap)))
            elif not self.check_ready(queue, is_gap_search=is_gap_search):
                heappop(heap)
            elif rank != queue.entries[0][0]:
                heapreplace(heap, (queue.entries[0][0], generation, queue))
            else:
                return queue
        return None

    def _register_on_nodes(self, nodes: list[Node], queue: ReadyQueue) -> None:
        request = queue.constraints.rank_request
        for node in nodes:
            if node not in self._heaps_by_node:
                self._heaps_by_node[node] = NodeHeaps()
            self._heaps_by_node[node].add_queue(queue, request, len(self._queues))
            self.candidate_nodes[node] = None

    def check_ready(self, queue: ReadyQueue, *, is_gap_search: bool = False) -> bool:
        """Return whether `queue` should be examined. If not, delete it or block it on a limit."""
        if (head := queue.peek_entry()) is None:
            self._delete_queue(queue)
            return False
        for limit in queue.constraints.limits:
            if limit.is_full:
                if limit.is_resource:
                    queue.record_full_resource(limit)
                is_contending = limit.is_resource and head[1] is queue.contending_head
                is_blocked = not is_contending or (
                    is_gap_search and self._skipped_counts_by_limit[limit] >= MAX_SKIPPED_QUEUES
                )
            else:
                is_blocked = self._is_reserved(limit, queue)
            if is_blocked:
                self.unregister_queue(queue)
                push_queue(self._heaps_by_limit.setdefault(limit, []), queue, len(self._queues))
                return False
        return True

    def _delete_queue(self, queue: ReadyQueue) -> None:
        self.unregister_queue(queue)
        del self._queues[queue.constraints]
        self.slotless_queues.pop(queue, None)

    def _unblock_queues(self, limit: ConcurrencyLimit) -> None:
        """Register the queues blocked on `limit`, up to one that can start and may fill it."""
        heap = self._heaps_by_limit.get(limit)
        while heap and not limit.is_full:
            rank, generation, queue = heap[0]
            is_current = generation == queue.generation
            if is_current and queue.peek_entry() and self._is_reserved(limit, queue):
                break
            heappop(heap)
            if is_current and queue.peek_entry():
                _mark_contending(queue)
            if not is_current or not self.check_ready(queue):
                continue
            if rank != queue.entries[0][0]:
                push_queue(heap, queue, len(self._queues))
                continue
            self.register_queue(queue)
            if any(node.free_slot_count > 0 for node in queue.target_nodes):
                return
        del self._released_limits[limit]

    def _is_reserved(self, limit: ConcurrencyLimit, queue: ReadyQueue) -> bool:
        """Return whether better subjobs whose nodes are connecting need the rest of a resource."""
        connecting = self._connecting_queues.get(limit)
        if not connecting:
            return False
        rank = queue.entries[0][0]
        better = (other for other in connecting if (head := other.peek_entry()) and head[0] < rank)
        return next(islice(better, limit.free_count - 1, None), None) is not None

    def _set_targets(self, queue: ReadyQueue, targets: list[Node], is_connecting: bool) -> None:
        queue.target_nodes = targets
        if is_connecting:
            for limit in queue.constraints.limits:
                if limit.is_resource:
                    self._connecting_queues.setdefault(limit, []).append(queue)

    def _refresh_targets(self) -> None:
        """Recompute each queue's target nodes, and delete the queues that are empty."""
        self._has_stale_targets = False
        self._connecting_queues.clear()
        selections: dict[SchedulingConstraints, tuple[list[Node], bool]] = {}
        for queue in tuple(self._queues.values()):
            old_targets = queue.target_nodes
            key = queue.constraints._replace(limits=(), resource_counts=())
            if key not in selections:
                selections[key] = _select_targets(key, queue.eligible_nodes)
            self._set_targets(queue, *selections[key])
            if queue.peek_entry() is None:
                self._delete_queue(queue)
            elif queue.target_nodes[: len(old_targets)] == old_targets:
                self._register_on_nodes(queue.target_nodes[len(old_targets) :], queue)
            else:
                self.register_queue(queue)
        self.candidate_nodes |= dict.fromkeys(self._heaps_by_node)
        self._released_limits |= dict.fromkeys(self._heaps_by_limit)
