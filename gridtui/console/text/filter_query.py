"""The query language of table filters: terms that must all match, as in `node:n1,n2 !failed`."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial, reduce
from itertools import compress, repeat
from operator import contains, not_, or_
from typing import NamedTuple

_TERM_PATTERN = re.compile(r'(!?)(?:(\w+):)?(?:"((?:[^"]|"")*)"?|(\S+))')
OUTPUT_FIELD = "output"


class OutputTerm(NamedTuple):
    """A term that selects subjobs by a regular expression in their output."""

    pattern: str
    is_negated: bool


def split_output_terms(query: str) -> tuple[list[OutputTerm], str]:
    """Return the `output:` terms of `query`, and the query without them."""
    terms, other_terms = [], []
    for match in _TERM_PATTERN.finditer(query):
        negated, field, phrase, word = match.groups("")
        if field != OUTPUT_FIELD:
            other_terms.append(match[0])
        elif pattern := phrase.replace('""', '"') or word:
            terms.append(OutputTerm(pattern, bool(negated)))
    return terms, " ".join(other_terms)


def quote_filter_value(value: str) -> str:
    """Quote `value` so that a filter query treats it as one literal value."""
    return '"' + value.replace('"', '""') + '"'


def filter_items[T](
    items: Iterable[T],
    query: str,
    get_search_text: Callable[[T], str],
    field_getters: Mapping[str, Callable[[T], str | None]] = {},
) -> list[T]:
    """Return the `items` that match every term of `query`, ignoring case.

    A bare word must be a substring of `get_search_text(item)`, which must return lowercase text. A
    `field:value` term must equal the result of that field's getter in `field_getters`. Commas
    separate alternatives, and `!` negates a term.

    All loops over `items` run in C, because there may be a million items.
    """
    remaining = list(items)
    for negated, field, phrase, word in dict.fromkeys(_TERM_PATTERN.findall(query)):
        values = [phrase.replace('""', '"')] if phrase else word.split(",")
        matches: Iterable[bool]
        if field in field_getters:
            # A value may contain commas, as a node list does.
            expected = {value.lower() for value in [*values, ",".join(values)]}
            field_values = list(map(field_getters[field], remaining))
            accepted = {value for value in set(field_values) if (value or "").lower() in expected}
            matches = map(accepted.__contains__, field_values)
        elif values := [f"{field}:{value}" if field else value for value in values if value]:
            matches_by_value = (
                map(contains, map(get_search_text, remaining), repeat(value.lower()))
                for value in dict.fromkeys(values)
            )
            matches = reduce(partial(map, or_), matches_by_value)
        else:
            continue
        remaining = list(compress(remaining, map(not_, matches) if negated else matches))
    return remaining
