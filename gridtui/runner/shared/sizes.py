"""Parsing and formatting of memory sizes such as `500M` and `1.5GiB`. All units are binary."""

import math
import re
from typing import Tuple

_UNITS = "KMGTP"
_BYTES_BY_UNIT = {unit: 1 << (10 * exponent) for exponent, unit in enumerate(_UNITS, 1)}
_SIZE_PATTERN = re.compile(r"([0-9]{1,16}(?:\.[0-9]{1,16})?) ?([KMGTP])(?:I?B|I)?", re.ASCII)
MEBIBYTE = _BYTES_BY_UNIT["M"]
MAX_MEMORY_BYTES = _BYTES_BY_UNIT["P"]


def parse_memory_size(value: object) -> int:
    """Convert a size with a unit to bytes, or raise ValueError."""
    match = _SIZE_PATTERN.fullmatch(str(value).strip().upper())
    if not match:
        raise ValueError("must be a size with a unit, such as 500M or 1.5G")
    size_bytes = math.ceil(float(match.group(1)) * _BYTES_BY_UNIT[match.group(2)])
    if not MEBIBYTE <= size_bytes <= MAX_MEMORY_BYTES:
        raise ValueError("must be from 1M to 1P")
    return size_bytes


def format_memory_size(size_bytes: int, decimal_count: int = 1) -> str:
    """Format `size_bytes` in the largest unit that it reaches: "512M", "9.1G" or "0"."""
    if size_bytes <= 0:
        return "0"
    unit = next((unit for unit in reversed(_UNITS) if size_bytes >= _BYTES_BY_UNIT[unit]), "K")
    return f"{round(size_bytes / _BYTES_BY_UNIT[unit], decimal_count):g}{unit}"


def format_memory_sizes(first_bytes: int, second_bytes: int) -> Tuple[str, str]:
    """Format two sizes for a comparison, with up to three decimals to distinguish them."""
    for decimal_count in (1, 2, 3):
        first = format_memory_size(first_bytes, decimal_count)
        second = format_memory_size(second_bytes, decimal_count)
        if first != second:
            break
    return first, second
