"""The syntax of IDs and lists of states. Clients parse them without importing the job model."""

import re

from gridtui.errors import InvalidInputError
from gridtui.formats.text import format_suggestion

NUMERIC_ID_PATTERN = re.compile(r"([0-9]{1,12})(\..+)?", re.DOTALL)
"""Matches an ID that starts with a job's number. Any other starts with a job's name."""


def parse_states(text: str, valid_states: list[str]) -> tuple[str, ...]:
    """Return the states in a comma-separated list, or raise InvalidInputError."""
    states = tuple(filter(None, map(str.strip, text.lower().split(","))))
    for state in states:
        if state not in valid_states:
            suggestion = format_suggestion(state, valid_states)
            raise InvalidInputError(
                f'"{state}" is not one of {", ".join(valid_states)}.{suggestion}'
            )
    return states
