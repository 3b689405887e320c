"""The hosts of a batch job's ranks, which its script passes to its runner."""

from collections import OrderedDict
from functools import lru_cache
from typing import Dict, List, Tuple

RANK_HOSTS_VARIABLE = "gridtui_rank_hosts"
"""Holds lines of HOST or HOST RANK_COUNT, starting with the runner's host."""


@lru_cache(maxsize=1)
def divide_slots(rank_hosts: str, slot_count: int) -> List[Tuple[str, int]]:
    """Return each host in `rank_hosts`, in order, with the part of `slot_count` for its ranks."""
    rank_counts: Dict[str, int] = OrderedDict()
    for host, *counts in filter(None, map(str.split, rank_hosts.splitlines())):
        rank_counts[host] = rank_counts.get(host, 0) + (int(counts[0]) if counts else 1)
    slots_per_rank = max(1, slot_count // sum(rank_counts.values()))
    return [(host, count * slots_per_rank) for host, count in rank_counts.items()]
