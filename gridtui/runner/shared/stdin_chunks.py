"""The kinds of chunks of standard input. Clients import them without the runner's protocol."""

from enum import Enum


class StdinChunkKind(str, Enum):
    """What a chunk of an attempt's standard input means. The values are sent, and name files."""

    DATA = "data"
    END = "end"  # the input ends at the chunk's offset
    HANGUP = "hangup"  # the terminal is gone, so the input ends after what has arrived
    ABANDONED = "abandoned"  # the sender is gone; the data is the message for a partial input
    ERROR = "error"  # the attempt must fail; the data is the message
