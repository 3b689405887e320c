"""Parses the name or number of a signal."""

import signal

from gridtui.formats.text import format_suggestion

SIGNAL_NAMES = [name.removeprefix("SIG") for name in signal.Signals.__members__]


def parse_signal_name(text: str) -> str:
    """Return "SIGUSR1" for USR1, SIGUSR1, usr1 or its number. An unnamed signal stays a number.

    Raises:
        ValueError: `text` is not a signal. The message is a complete sentence.
    """
    name = text.strip().upper().removeprefix("SIG")
    if name in SIGNAL_NAMES:
        return signal.Signals[f"SIG{name}"].name
    if name in map(str, map(int, signal.valid_signals())):
        return signal.Signals(int(name)).name if int(name) in signal.Signals else name
    raise ValueError(
        f'"{text}" is not a signal.{format_suggestion(name, SIGNAL_NAMES)} '
        f"Give a name such as USR1, or a number from 1 to {signal.NSIG - 1}."
    )
