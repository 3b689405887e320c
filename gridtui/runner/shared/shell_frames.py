"""The protocol between `gridtui shell` and its relay on a node.

A frame is a kind, a length and that many bytes. The relay's first frame follows PROTOCOL_MARKER.
"""

import struct
from enum import IntEnum
from typing import List, NamedTuple, Tuple

from .protocol import StartRequest, StepTemplate

_HEADER = struct.Struct(">BI")
WINDOW_SIZE = struct.Struct("!HH")
"""A terminal's rows and columns."""
WINDOW_BYTES = 1024 * 1024
"""Each side stops reading its source while this much of its data is unacknowledged."""


class FrameKind(IntEnum):
    """What a frame's data means. A number is sent as decimal digits."""

    # To the relay.
    START = 1  # a ShellStart, as JSON
    STDIN = 2
    STDIN_END = 3
    RESIZE = 4  # a WINDOW_SIZE
    SIGNAL = 5  # a number
    PING = 6  # the reply is an ACK of 0 bytes
    # To the client.
    READY = 7  # the program has started
    STDOUT = 8
    STDERR = 9
    EXIT = 10  # the exit status
    # In both directions.
    ACK = 11  # the number of bytes of input or output that were passed on


class ShellContext(NamedTuple):
    """What the relay needs to reproduce an attempt's directory and environment."""

    node_name: str
    template: StepTemplate
    start: StartRequest
    pid: int  # of the command, whose environment is copied while it runs; 0 if it has ended
    working_directory: str
    temp_directory: str


class ShellStart(NamedTuple):
    """Starts the program of a session."""

    context: ShellContext
    command: List[str]  # empty for the user's shell
    terminal_type: str  # the value of TERM; empty to use pipes instead of a terminal
    window_size: Tuple[int, int]


def encode_frame(kind: FrameKind, data: bytes = b"") -> bytes:
    """Return the frame of `kind` with `data`."""
    return _HEADER.pack(kind, len(data)) + data


def take_frames(buffer: bytearray) -> List[Tuple[int, bytes]]:
    """Remove the complete frames from `buffer`, and return the kind and data of each."""
    frames = []
    while len(buffer) >= _HEADER.size:
        kind, length = _HEADER.unpack_from(buffer)
        end_offset = _HEADER.size + length
        if len(buffer) < end_offset:
            break
        frames.append((kind, bytes(buffer[_HEADER.size : end_offset])))
        del buffer[:end_offset]
    return frames
