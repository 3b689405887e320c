"""The parser of requests for named resources, such as `orders_db` and `licence=2`."""

import re
from collections.abc import Iterable

_REQUEST_PATTERN = re.compile(r"([^\s=,]+)(?: *= *([0-9]{1,9}))?")


def parse_resource_requests(requests: Iterable[str]) -> dict[str, int]:
    """Return the requested count of each resource, or raise ValueError.

    An element of `requests` may list several, separated by commas.
    """
    counts: dict[str, int] = {}
    for request in (part.strip() for text in requests for part in text.split(",")):
        match = _REQUEST_PATTERN.fullmatch(request)
        if not match or not request.isprintable() or not (count := int(match[2] or 1)):
            raise ValueError("must be NAME or NAME=COUNT, with a count of 1 or more")
        if counts.setdefault(match[1], count) != count:
            raise ValueError(f"has two different counts for {match[1]}")
    return counts
