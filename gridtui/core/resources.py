"""Amounts of slots, memory and GPUs, and the arithmetic on them."""

from typing import NamedTuple


class ResourceAmounts(NamedTuple):
    """What a subjob requests, or what a node has. The field order is the order of sorting."""

    gpu_count: int = 0
    slot_count: int = 0
    memory_bytes: int = 0

    def add_amounts(self, other: ResourceAmounts) -> ResourceAmounts:
        return ResourceAmounts(
            self.gpu_count + other.gpu_count,
            self.slot_count + other.slot_count,
            self.memory_bytes + other.memory_bytes,
        )

    def subtract_amounts(self, other: ResourceAmounts) -> ResourceAmounts:
        """Return what remains without `other`. No amount is negative."""
        return ResourceAmounts(
            max(0, self.gpu_count - other.gpu_count),
            max(0, self.slot_count - other.slot_count),
            max(0, self.memory_bytes - other.memory_bytes),
        )


class GrownLimits(NamedTuple):
    """The `memory` and `time_limit` of a subjob after `retry_growth`. It is stored by position."""

    memory_bytes: int
    time_limit_seconds: float | None


def compute_memory_share(memory_bytes: int, slot_count: int, total_slot_count: int) -> int:
    """Return the part of a subjob's memory that goes with `slot_count` of its slots."""
    return -(-memory_bytes * slot_count // total_slot_count)
