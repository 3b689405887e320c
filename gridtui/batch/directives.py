"""Parses a queue's `directives`, and merges them with the directives that gridtui writes.

Schedulers disagree on whether the first or the last of two directives wins, and reject some pairs.
So the merge leaves one source for each option.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

_QUOTED_TEXT = r"""\\.|"[^"]*"|'[^']*'"""
_WORD_PATTERN = re.compile(rf"(?:{_QUOTED_TEXT}|\S)+")
_LIST_ITEM_PATTERN = re.compile(rf"(?:{_QUOTED_TEXT}|[^,])+")
_OPTION_PATTERN = re.compile("-[A-Za-z-]")


class Directive(NamedTuple):
    """One option, or one resource of a `-l` list. Its text is `prefix` followed by `value`."""

    prefix: str
    """The option and its separator, such as "--time=", "-q " or "-l h_rt="."""
    value: str = ""
    """The value with any quotes, or "" for a flag."""

    def __str__(self) -> str:
        return self.prefix + self.value


def build_directives(options: Mapping[str, object]) -> list[Directive]:
    """Return a directive for each prefix in `options` whose value is true. True makes a flag."""
    return [
        Directive(prefix, "" if value is True else str(value))
        for prefix, value in options.items()
        if value
    ]


def split_options(lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each option word in `lines`, with the text of the words that follow it."""
    for line in lines:
        options: list[list[str]] = []
        for word in _WORD_PATTERN.findall(line):
            if word.startswith("#"):
                break
            if _OPTION_PATTERN.match(word) or not options:
                options.append([])
            options[-1].append(word)
        for option, *arguments in options:
            yield option, " ".join(arguments)


def parse_qsub_option(option: str, argument: str) -> list[Directive]:
    """Return the directives in one option of any `qsub`. Each resource of `-l` is a directive."""
    if option == "-l" and argument:
        resources = [item.strip().partition("=") for item in _LIST_ITEM_PATTERN.findall(argument)]
        return [Directive(f"-l {name}{equals}", value) for name, equals, value in resources]
    return [Directive(f"{option} " if argument else option, argument)]


def find_value(directives: Iterable[Directive], prefix: str) -> str | None:
    """Return the unquoted value of the last of `directives` that has `prefix`, if there is one."""
    value = dict(directives).get(prefix)
    return None if value is None else value.strip("\"'")


def merge_directives(
    defaults: list[Directive],
    queue_directives: list[Directive],
    job_directives: list[Directive],
    equivalent_prefixes: Mapping[str, str],
) -> list[Directive]:
    """Concatenate three lists, omitting each directive that a later list overrides.

    `equivalent_prefixes` maps an option to another that requests the same resource.
    """

    def get_key(directive: Directive) -> str:
        return equivalent_prefixes.get(directive.prefix, directive.prefix)

    merged = defaults
    for overrides in (queue_directives, job_directives):
        keys = set(map(get_key, overrides))
        merged = [*(item for item in merged if get_key(item) not in keys), *overrides]
    return merged


def parse_clock_duration(text: str | None) -> int | None:
    """Return the seconds in `[[HOURS:]MINUTES:]SECONDS`, or None for zero or any other text."""
    if not text or not re.fullmatch(r"([0-9]{0,12}:){0,2}[0-9]{0,12}", text):
        return None
    fields = reversed(text.split(":"))
    return sum(int(field or 0) * 60**power for power, field in enumerate(fields)) or None
