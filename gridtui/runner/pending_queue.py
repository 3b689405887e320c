"""The queue of attempts that have been received and not yet started."""

import time
from collections import OrderedDict
from math import inf
from typing import Iterable, List, NamedTuple, Optional

from .shared.protocol import PrefetchLimit, StartRequest, StepTemplate


class PendingAttempt(NamedTuple):
    """All that is needed to start an attempt."""

    template: StepTemplate
    start_request: StartRequest
    queued_at: float  # monotonic time


class PendingQueue:
    """The attempts not yet started. Prefetched ones wait for a free slot; others start at once."""

    def __init__(self) -> None:
        self.prefetch_limit = PrefetchLimit(slot_count=1, timeout_seconds=None)
        self.prefetched: "OrderedDict[int, PendingAttempt]" = OrderedDict()
        self.immediate: "OrderedDict[int, PendingAttempt]" = OrderedDict()
        self._newest_generation = 0
        self._closed_generation = 0

    def __len__(self) -> int:
        return len(self.immediate) + len(self.prefetched)

    def get_attempt_ids(self) -> List[int]:
        """Return the ids of all queued attempts, in start order."""
        return [*self.immediate, *self.prefetched]

    def has_attempt(self, attempt_id: int) -> bool:
        """Return whether the attempt is queued."""
        return attempt_id in self.immediate or attempt_id in self.prefetched

    def add_attempt(self, pending: PendingAttempt, is_first: bool = False) -> None:
        """Append `pending`, or prepend it if `is_first`."""
        start = pending.start_request
        queue = self.prefetched if start.is_prefetched else self.immediate
        queue[start.attempt_id] = pending
        if start.prefetch_generation > self._newest_generation:
            self._newest_generation = start.prefetch_generation
        if is_first:
            queue.move_to_end(start.attempt_id, last=False)

    def close_generations(self) -> None:
        """Expire every attempt, present or future, of the generations received so far."""
        self._closed_generation = self._newest_generation

    def _is_closed(self, start: StartRequest) -> bool:
        return 0 < start.prefetch_generation <= self._closed_generation

    def pop_next_attempt(self, busy_slot_count: int) -> Optional[PendingAttempt]:
        """Remove and return the next attempt, if it may start with `busy_slot_count` slots used."""
        if self.immediate:
            return self.immediate.popitem(last=False)[1]
        if self.prefetched:
            start = self.get_oldest_prefetched().start_request
            slot_count = busy_slot_count + get_local_slot_count(start)
            if slot_count <= self.prefetch_limit.slot_count and not self._is_closed(start):
                return self.prefetched.popitem(last=False)[1]
        return None

    def remove_attempts(self, attempt_ids: Iterable[int]) -> List[int]:
        """Remove the attempts in `attempt_ids`, and return the ids of those that were queued."""
        removed_ids = []
        for attempt_id in attempt_ids:
            if self.prefetched.pop(attempt_id, None) or self.immediate.pop(attempt_id, None):
                removed_ids.append(attempt_id)
        return removed_ids

    def remove_expired_attempts(self) -> List[int]:
        """Remove all prefetched attempts if the oldest has timed out, so that none overtakes it."""
        if time.monotonic() < self.get_prefetch_deadline():
            return []
        return self.remove_attempts(list(self.prefetched))

    def get_prefetch_deadline(self) -> float:
        """Return the monotonic time at which the oldest prefetched attempt times out."""
        if self.prefetch_limit.timeout_seconds is None or not self.prefetched:
            return inf
        oldest = self.get_oldest_prefetched()
        if self._is_closed(oldest.start_request):
            return 0.0
        return oldest.queued_at + self.prefetch_limit.timeout_seconds

    def get_oldest_prefetched(self) -> PendingAttempt:
        """Return the first prefetched attempt. There must be one."""
        return next(iter(self.prefetched.values()))


def get_local_slot_count(start: StartRequest) -> int:
    """Return the number of slots that the attempt uses on this node."""
    return start.slot_allocations[0][1] if start.slot_allocations else 0
