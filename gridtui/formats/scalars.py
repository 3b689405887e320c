"""Converts the numbers, dates and booleans of TOML and JSON back to the text that was written."""

from datetime import date, time
from typing import Self


class FloatLiteral(float):
    """A float that keeps its source text, so that `3.10` can reach a program as "3.10"."""

    text: str

    def __new__(cls, text: str) -> Self:
        literal = super().__new__(cls, text)
        literal.text = text.replace("_", "")
        return literal


def stringify_scalar(value: object) -> object:
    """Convert a boolean, number, date or time to text. Return any other value unchanged."""
    match value:
        case bool():
            return str(value).lower()
        case FloatLiteral():
            return value.text
        case int() | float():
            return str(value)
        case date() | time():
            return value.isoformat()
    return value
