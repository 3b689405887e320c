"""Simulates the dispatch of one job: when each slot that the job can use becomes free."""

from collections.abc import Hashable
from heapq import heapify, heappop, heappush, heapreplace, nsmallest
from math import inf

from gridtui.core.model import BATCH_NODE_NAME, Attempt, ConcurrencyLimit, Job, Node
from gridtui.core.scheduling.capacity import (
    get_max_capacity,
    list_usable_nodes,
)
from gridtui.core.scheduling.constraints import SchedulingConstraints
from gridtui.core.scheduling.scheduler_state import SchedulerState

type UnitClaim = tuple[list[float], int]
"""A heap of the times at which units become free, and the number of units that a subjob takes."""


class SlotPlan:
    """The free times of the slots and limits of one job. What other jobs hold now is left out."""

    def __init__(
        self, state: SchedulerState, job: Job, batch_capacity: int, max_unit_count: int
    ) -> None:
        """Create a plan in which everything is free now.

        `batch_capacity` subjobs can run at once on batch queues. The job could never use more
        than `max_unit_count` slots.
        """
        self._state = state
        self._job = job
        self._batch_capacity = batch_capacity
        self._max_unit_count = max_unit_count
        self._heaps: dict[Hashable, list[float]] = {}

    def _create_heap(self, key: Hashable, unit_count: int) -> list[float]:
        return self._heaps.setdefault(key, [0.0] * min(unit_count, self._max_unit_count))

    def _count_other_units(self, holders: dict[Attempt, int]) -> int:
        return sum(
            count
            for attempt, count in holders.items()
            if attempt.subjob.step.job is not self._job and not attempt.is_prefetched
        )

    def list_node_claims(self, node: Node, constraints: SchedulingConstraints) -> list[UnitClaim]:
        """Return what one rank of a subjob takes on `node`."""
        if node not in self._heaps:
            if node.name == BATCH_NODE_NAME:
                self._create_heap(node, self._batch_capacity)
            else:
                other_count = self._count_other_units(node.slots_by_attempt) - node.lent_slot_count
                self._create_heap(node, node.slot_count - max(0, other_count))
        request = constraints.rank_request
        claims = [(self._heaps[node], request.slot_count)]
        if request.memory_bytes or request.gpu_count:
            pairs = zip(get_max_capacity(node), request, strict=True)
            rank_count = min(available // needed for available, needed in pairs if needed)
            claims.append((self._create_heap((node, request), rank_count), 1))
        return claims

    def list_limit_claims(self, constraints: SchedulingConstraints) -> list[UnitClaim]:
        """Return what a subjob takes of named resources and of `max_running`."""
        return [(self._get_heap(limit), count) for limit, count in constraints.iter_limit_counts()]

    def _get_heap(self, limit: ConcurrencyLimit) -> list[float]:
        if limit not in self._heaps:
            self._create_heap(limit, limit.capacity - self._count_other_units(limit.holders))
        return self._heaps[limit]

    def add_running_attempt(self, attempt: Attempt, ends_at: float) -> None:
        """Occupy what `attempt` holds until `ends_at`."""
        constraints = self._state.get_constraints(attempt.subjob)
        claims = self.list_limit_claims(constraints)
        for node_name, slot_count in attempt.slot_allocations:
            node_claims = self.list_node_claims(self._state.nodes[node_name], constraints)
            claims += node_claims * max(1, slot_count // constraints.rank_request.slot_count)
        _occupy_units([(heap, min(count, len(heap))) for heap, count in claims], ends_at)

    def create_pool(self, constraints: SchedulingConstraints) -> SlotPool:
        """Return the slots on which subjobs with `constraints` can start."""
        nodes = list_usable_nodes(constraints, self._state.get_eligible_nodes(constraints))
        node_claims = [self.list_node_claims(node, constraints) for node in nodes]
        return SlotPool(node_claims, self.list_limit_claims(constraints), constraints.rank_count)


class SlotPool:
    """The nodes that subjobs with equal constraints may use. Pools share their plan's slots."""

    def __init__(
        self, node_claims: list[list[UnitClaim]], limit_claims: list[UnitClaim], rank_count: int
    ) -> None:
        self._node_claims = node_claims
        self._limit_claims = limit_claims
        self._rank_count = rank_count
        # Free times only increase, so an entry that another pool has outdated is a lower bound.
        self._nodes = [(_get_free_time(claims), index) for index, claims in enumerate(node_claims)]
        heapify(self._nodes)

    @property
    def slot_count(self) -> int:
        return sum(len(claims[0][0]) for claims in self._node_claims)

    def add_work(self, ready_at: float, seconds: float) -> float:
        """Run a subjob for `seconds` as early as possible. Return its end, or inf if none fits."""
        if not self._nodes:
            return inf
        starts_at = max(ready_at, _get_free_time(self._limit_claims))
        for _ in range(self._rank_count):
            claims = self._find_earliest_node()
            starts_at = max(starts_at, _get_free_time(claims))
            if starts_at == inf:
                return inf
            _occupy_units(claims, starts_at + seconds)
        _occupy_units(self._limit_claims, starts_at + seconds)
        return starts_at + seconds

    def _find_earliest_node(self) -> list[UnitClaim]:
        while True:
            known_time, index = self._nodes[0]
            free_time = _get_free_time(self._node_claims[index])
            if free_time <= known_time:
                return self._node_claims[index]
            heapreplace(self._nodes, (free_time, index))


def _get_free_time(claims: list[UnitClaim]) -> float:
    """Return when all of `claims` can be met, or inf if one has too few units."""
    free_time = 0.0
    for heap, count in claims:
        if len(heap) < count:
            return inf
        free_time = max(free_time, heap[0] if count == 1 else nsmallest(count, heap)[-1])
    return free_time


def _occupy_units(claims: list[UnitClaim], ends_at: float) -> None:
    for heap, count in claims:
        free_times = [heappop(heap) for _ in range(count)]
        for free_time in free_times:
            heappush(heap, max(free_time, ends_at))
