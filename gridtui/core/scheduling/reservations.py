"""Keeps later subjobs from starving an earlier one that does not fit yet.

When the head of a ready queue first fails to fit, the attempts that exist are its older attempts.
While they alone prevent it from starting, later subjobs may fill the gaps. Once only newer attempts
are in its way, its request is reserved, and later subjobs get only what is left over. Resources are
therefore idle only until those newer attempts end.

A dispatch cannot examine every waiting request. After the first few on a node, it examines only
those that fit the node's gap: what is available, plus what is held by attempts that are newer than
every request examined so far. Each of those starts, reserves, or makes the gap smaller.
"""

from collections.abc import Iterable, Iterator, Reversible
from itertools import takewhile

from gridtui.core.model import Attempt, ConcurrencyLimit, Node
from gridtui.core.resources import ResourceAmounts, compute_memory_share
from gridtui.core.scheduling.capacity import SlotAllocations, allocate_slots, count_fitting_slots
from gridtui.core.scheduling.constraints import (
    SchedulingConstraints,
    compute_step_rank,
    compute_subjob_rank,
)

MAX_SKIPPED_QUEUES = 8
"""After this many queues have not fit on a node, only those that fit its gap are examined."""
_NO_AMOUNTS = ResourceAmounts()


class Reservations:
    """What the queues that did not fit have reserved, during one dispatch."""

    def __init__(self) -> None:
        self.amounts_by_node: dict[Node, ResourceAmounts] = {}
        self._counts_by_limit: dict[ConcurrencyLimit, int] = {}
        self._skipped_counts: dict[Node, int] = {}
        self._available_by_node: dict[Node, ResourceAmounts] = {}
        """A cache, which any allocation or reservation invalidates."""
        self._last_older_ids: dict[Node, int] = {}
        """The highest `last_older_id` of the queues that were skipped on each node."""
        self._gaps_by_node: dict[Node, ResourceAmounts] = {}
        """A cache. An allocation changes no gap, because its attempt is a newer one."""
        self._searched_nodes: list[Node] | None = None
        self._full_node_count = 0
        """How many of `_searched_nodes` were full at the last search, and so still are."""

    def get_available_amounts(self, node: Node) -> ResourceAmounts:
        """Return what is free on `node`, and not reserved."""
        if (amounts := self._available_by_node.get(node)) is None:
            amounts = node.free_amounts.subtract_amounts(self._get_reserved(node))
            self._available_by_node[node] = amounts
        return amounts

    def get_gap(self, node: Node) -> ResourceAmounts | None:
        """Return the largest request to examine on `node`, or None to examine every request."""
        if self._skipped_counts.get(node, 0) < MAX_SKIPPED_QUEUES:
            return None
        if (gap := self._gaps_by_node.get(node)) is None:
            gap = self._compute_expected_amounts(node, self._last_older_ids[node])
            self._gaps_by_node[node] = gap
        return gap

    def allocate_subjob(
        self, constraints: SchedulingConstraints, nodes: list[Node]
    ) -> SlotAllocations | None:
        """Return slots on `nodes` for one subjob, if all that it requests is available.

        The caller must occupy them before the next call.
        """
        if constraints.limits:
            for limit, count in constraints.iter_limit_counts():
                if count > self._count_available(limit):
                    return None
        is_unreserved = constraints.is_minimal and not self._skipped_counts
        if is_unreserved and (node := self._find_free_node(nodes)):
            self._available_by_node.clear()
            return ((node, 1),)
        if allocations := allocate_slots(constraints, nodes, self.get_available_amounts):
            self._available_by_node.clear()
        return allocations

    def count_joint_starts(self, constraints: SchedulingConstraints, node: Node) -> int:
        """Return how many subjobs can start on `node`, given that one with `constraints` can."""
        limits = constraints.limits
        # Any later unit of a named resource may be reserved for a subjob of another queue.
        has_resource = any(limit.is_resource for limit in limits)
        if not constraints.is_minimal or has_resource or self._skipped_counts:
            return 1
        return min([node.free_slot_count, *map(self._count_available, limits)])

    def _find_free_node(self, nodes: list[Node]) -> Node | None:
        """Return the first of `nodes` with a free slot."""
        if nodes is not self._searched_nodes:
            self._searched_nodes = nodes
            self._full_node_count = 0
        for index in range(self._full_node_count, len(nodes)):
            if nodes[index].free_slot_count > 0:
                self._full_node_count = index
                return nodes[index]
        return None

    def record_skipped_queue(self, nodes: list[Node], last_older_id: int) -> None:
        """Count a queue that did not fit on its target `nodes`."""
        for node in nodes:
            self._skipped_counts[node] = self._skipped_counts.get(node, 0) + 1
            if last_older_id > self._last_older_ids.get(node, -1):
                self._last_older_ids[node] = last_older_id
                self._gaps_by_node.pop(node, None)

    def reserve_request(
        self, constraints: SchedulingConstraints, nodes: list[Node], rank: int, last_older_id: int
    ) -> None:
        """Reserve one subjob's request, unless attempts up to `last_older_id` are in its way.

        Nor is anything reserved while subjobs of a better `rank` hold its named resources.
        """
        limit_counts = list(constraints.iter_limit_counts())
        for limit, count in limit_counts:
            missing_count = count - self._count_available(limit)
            if missing_count > 0 and missing_count > _count_overtaken(limit, rank, last_older_id):
                return

        def get_expected_amounts(node: Node) -> ResourceAmounts:
            return self._compute_expected_amounts(node, last_older_id)

        nodes = [node for node in nodes if node.can_start_attempts]
        allocations: Iterable[tuple[Node, int]] | None
        if not (allocations := allocate_slots(constraints, nodes, get_expected_amounts)):
            return
        if constraints.is_multi_node:
            # Its ranks can use whichever slots are free first.
            allocations = [
                (node, count_fitting_slots(constraints, get_expected_amounts(node)))
                for node in nodes
            ]
        for node, slot_count in allocations:
            share = compute_memory_share(
                constraints.memory_bytes, slot_count, constraints.slot_count
            )
            self._reserve_amounts(node, ResourceAmounts(constraints.gpu_count, slot_count, share))
            if constraints.gpu_count:
                for other in {other for gpu in node.gpus or () for other in gpu.nodes} - {node}:
                    self._reserve_amounts(other, ResourceAmounts(constraints.gpu_count))
        for limit, count in limit_counts:
            self._counts_by_limit[limit] = self._counts_by_limit.get(limit, 0) + count

    def release_reservations(self, nodes: Iterable[Node]) -> None:
        """Drop what is reserved on `nodes`, and of every limit."""
        self._searched_nodes = None
        self._counts_by_limit.clear()
        self._available_by_node.clear()
        self._gaps_by_node.clear()
        for node in nodes:
            self.amounts_by_node.pop(node, None)

    def _reserve_amounts(self, node: Node, amounts: ResourceAmounts) -> None:
        self.amounts_by_node[node] = self._get_reserved(node).add_amounts(amounts)
        self._available_by_node.pop(node, None)
        self._gaps_by_node.pop(node, None)

    def _compute_expected_amounts(self, node: Node, last_older_id: int) -> ResourceAmounts:
        """Return what will be available once the attempts after `last_older_id` have ended."""
        attempts = node.slots_by_attempt
        if node.gpus or (attempts and next(reversed(attempts)).id > last_older_id):
            amounts = _get_amounts_without_newer(node, last_older_id)
            return amounts.subtract_amounts(self._get_reserved(node))
        return self.get_available_amounts(node)

    def _count_available(self, limit: ConcurrencyLimit) -> int:
        return limit.free_count - self._counts_by_limit.get(limit, 0)

    def _get_reserved(self, node: Node) -> ResourceAmounts:
        return self.amounts_by_node.get(node, _NO_AMOUNTS)


def _iter_newer_attempts(attempts: Reversible[Attempt], last_older_id: int) -> Iterator[Attempt]:
    """Yield those of `attempts`, which are in order of dispatch, with an id above the given one.

    Stalled attempts are omitted, because nothing may stay reserved until they end.
    """
    newer_attempts = takewhile(lambda attempt: attempt.id > last_older_id, reversed(attempts))
    return (attempt for attempt in newer_attempts if not attempt.is_stalled)


def _count_overtaken(limit: ConcurrencyLimit, rank: int, last_older_id: int) -> int:
    """Return the units of `limit` that newer attempts hold whose rank is worse than `rank`."""
    return sum(
        limit.holders[attempt]
        for attempt in _iter_newer_attempts(limit.holders, last_older_id)
        if compute_step_rank(attempt.subjob.step) | compute_subjob_rank(attempt.subjob) > rank
    )


def _get_amounts_without_newer(node: Node, last_older_id: int) -> ResourceAmounts:
    """Return what will be free on `node` when the attempts after `last_older_id` have ended.

    An amount is negative if the node has been made smaller than its older attempts.
    """
    gpu_count = 0
    if node.gpus:
        # A holder may be on another node of the same host.
        holders = (gpu.holder for gpu in node.gpus if gpu.holder and not gpu.holder.is_stalled)
        gpu_count = len(node.free_gpus) + sum(holder.id > last_older_id for holder in holders)
    slot_count = node.free_slot_count
    memory_bytes = node.memory_bytes - node.used_memory_bytes
    for attempt in _iter_newer_attempts(node.slots_by_attempt, last_older_id):
        slot_count += node.slots_by_attempt[attempt]
        memory_bytes += attempt.get_memory_share(node.name)
    return ResourceAmounts(gpu_count, slot_count, memory_bytes)
