"""Expansion, folding and sorting of node names with ranges such as `node[01-16]`."""

__lazy_modules__ = ["ClusterShell.NodeSet"]

import re
from collections.abc import Iterable
from math import prod

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

MAX_NODE_NAMES = 4096
MAX_NODE_NAME_LENGTH = 255
_PRINTABLE_ASCII = re.compile(r"[!-~]+")
_PATTERN_IN_LIST = re.compile(r"(?:\A|,)((?:[^,\[]++|\[[^\[\]]*+\]?)*+)")
_BRACKETS = re.compile(r"\[([^\[\]]*+)\]")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18})(?:/([1-9][0-9]{0,17}))?)?")
_TOO_MANY_NAMES_MESSAGE = f"there are more than {MAX_NODE_NAMES:,} node names, which is the limit"


def expand_node_patterns(patterns: Iterable[str] | str) -> tuple[str, ...]:
    """Return the distinct node names in `patterns`, in the order written.

    Each pattern is a name, a range, or a comma-separated list of both.

    Raises:
        ValueError: A pattern is invalid, or all expand to more than MAX_NODE_NAMES names.
    """
    names: list[str] = []
    name_count = 0
    for pattern_list in [patterns] if isinstance(patterns, str) else patterns:
        if pattern_list.startswith(","):
            raise ValueError("a node name is missing before the first comma")
        for match in _PATTERN_IN_LIST.finditer(pattern_list):
            pattern = match[1].strip()
            # NodeSet expands a range before its size can be queried, so compute the size first.
            name_count += _count_names(pattern)
            if name_count > MAX_NODE_NAMES:
                raise ValueError(_TOO_MANY_NAMES_MESSAGE)
            names += _expand_ranges(pattern) if "[" in pattern else [pattern]
    return tuple(dict.fromkeys(names))


def _count_names(pattern: str) -> int:
    """Return an upper bound for the number of names in `pattern`, or raise ValueError."""
    if not _PRINTABLE_ASCII.fullmatch(pattern):
        raise ValueError(f"{pattern!r} is not a node name: use ASCII without spaces")
    shortest_name = _BRACKETS.sub("0", pattern, count=MAX_NODE_NAME_LENGTH)
    if len(shortest_name) > MAX_NODE_NAME_LENGTH:
        raise ValueError(f"a node name has more than {MAX_NODE_NAME_LENGTH} characters")
    if "[" in shortest_name:
        raise ValueError(f"{pattern} is not a range such as node[01-16]: a [ has no matching ]")
    return prod(
        sum(_count_range(text, pattern) for text in ranges.split(",", MAX_NODE_NAMES))
        for ranges in _BRACKETS.findall(pattern)
    )


def _count_range(text: str, pattern: str) -> int:
    """Return how many numbers `text`, such as "7", "1-9" or "1-9/2", stands for."""
    if "," in text:
        raise ValueError(_TOO_MANY_NAMES_MESSAGE)
    if not (match := _RANGE.fullmatch(text)):
        cause = f'"{text}" is not a number, or two numbers with - between them'
        raise ValueError(f"{pattern} is not a range such as node[01-16]: {cause}")
    return abs(int(match[2] or match[1]) - int(match[1])) // int(match[3] or 1) + 1


def _expand_ranges(pattern: str) -> list[str]:
    """Return the node names of a pattern such as `node[01-16]`, or raise ValueError."""
    try:
        return list(NodeSet(pattern, resolver=RESOLVER_NOGROUP))
    except NodeSetException as error:
        raise ValueError(f"{pattern} is not a range such as node[01-16]: {error}") from None


def fold_node_names(names: Iterable[str]) -> str:
    """Abbreviate `names` with ranges. Names that contain NodeSet's operators are not folded."""
    all_names = list(names)
    if len(all_names) < 3:
        return ",".join(all_names)
    foldable = [name for name in all_names if re.fullmatch(r"[\w.-]+", name)]
    folded = [str(NodeSet(",".join(foldable), resolver=RESOLVER_NOGROUP))] if foldable else []
    return ",".join(folded + sorted(set(all_names) - set(foldable)))


def get_natural_sort_key(name: str) -> str:
    """Return a key that sorts embedded numbers by value, so that n2 precedes n10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(32), name)
