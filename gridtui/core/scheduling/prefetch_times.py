"""Scales the prefetch of short subjobs to the round-trip time of their node."""

from typing import NamedTuple

_MAX_ROUND_TRIP_SECONDS = 0.4


class PrefetchTimes(NamedTuple):
    """The times that govern the prefetch to one node."""

    max_duration_seconds: float
    """Longer subjobs are not prefetched, as the round trip costs them under a tenth of a slot."""
    lead_seconds: float
    """How much work is queued for each slot."""
    timeout_seconds: float
    """How long an attempt may wait for a slot before its runner returns it."""


def compute_prefetch_times(round_trip_seconds: float) -> PrefetchTimes:
    seconds = min(round_trip_seconds, _MAX_ROUND_TRIP_SECONDS)
    max_duration_seconds = max(0.2, 10 * seconds)
    return PrefetchTimes(max_duration_seconds, max(0.4, 3 * seconds), 5 * max_duration_seconds)
