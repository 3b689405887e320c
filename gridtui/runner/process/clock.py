"""The precision of the times that a runner records."""


def round_to_microseconds(seconds: float) -> float:
    """Round `seconds`, so that its JSON is short. `round(seconds, 6)` would convert it to text."""
    return round(seconds * 1e6) / 1e6
