"""Encoding of protocol messages as frames, and decoding of a byte stream of frames.

A frame is two big-endian 32-bit lengths, a JSON list of messages, and a binary blob. Each message
is a list of its wire tag and its fields. If its last field is `bytes`, the content is in the blob
and the JSON holds its length.
"""

import json
import math
import struct
from typing import Any, Callable, Dict, Iterable, List, Optional, Tuple

from .protocol import MESSAGE_TAGS, MESSAGE_TYPES

MAX_FRAME_BYTES = 16 * 1024 * 1024
UNLIMITED_FRAME_BYTES = 2**33  # more than a frame header can express

_HEADER = struct.Struct(">II")
_TAGS_WITH_BLOB = frozenset(
    tag
    for tag, message_type in MESSAGE_TYPES.items()
    if message_type._fields and message_type.__annotations__[message_type._fields[-1]] is bytes
)

RunnerMessage = Tuple[Any, ...]
DecodedMessage = Tuple[str, List[Any]]
JsonEncoder = Callable[[Any], str]

encode_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class FrameError(Exception):
    """The peer's byte stream violates the protocol, so no more of it can be decoded."""


def encode_frames(
    messages: Iterable[RunnerMessage],
    tags: Dict[Any, str] = MESSAGE_TAGS,
    encode_text: JsonEncoder = encode_json,
) -> bytes:
    """Return the frames of `encode_frame_parts` as one string."""
    return b"".join(encode_frame_parts(messages, tags, encode_text))


def encode_frame_parts(
    messages: Iterable[RunnerMessage], tags: Dict[Any, str], encode_text: JsonEncoder = encode_json
) -> List[bytes]:
    """Encode `messages` in as many frames as are needed to keep each within MAX_FRAME_BYTES.

    A single larger message gets its own frame, which only a runner accepts: a `StartRequest` may
    hold any amount of input, whereas every message from a runner is bounded. The frames are the
    concatenation of the returned parts, so that no blob is copied here.
    """
    rows: List[RunnerMessage] = []
    blobs: List[bytes] = []
    for message in messages:
        tag = tags[type(message)]
        if tag in _TAGS_WITH_BLOB:
            rows.append((tag, *message[:-1], len(message[-1])))
            blobs.append(message[-1])
        else:
            rows.append((tag, *message))
            blobs.append(b"")
    return _encode_rows(rows, blobs, encode_text) if rows else []


def _encode_rows(
    rows: List[RunnerMessage], blobs: List[bytes], encode_text: JsonEncoder
) -> List[bytes]:
    json_bytes = encode_text(rows).encode("utf-8")
    blob_size = sum(map(len, blobs))
    frame_count = min(len(rows), (len(json_bytes) + blob_size - 1) // MAX_FRAME_BYTES * 2)
    if frame_count <= 1:
        return [_HEADER.pack(len(json_bytes), blob_size), json_bytes, *filter(None, blobs)]
    step = len(rows) // frame_count
    slices = [slice(start, start + step) for start in range(0, len(rows), step)]
    return [part for span in slices for part in _encode_rows(rows[span], blobs[span], encode_text)]


def _parse_finite_float(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError("a number is not finite")
    return number


_JSON_DECODER = json.JSONDecoder(
    parse_float=_parse_finite_float, parse_constant=_parse_finite_float
)


def decode_finite_json(json_bytes: bytes) -> Any:
    """Decode UTF-8 JSON. Raise ValueError if it is invalid, or has a number that is not finite."""
    return _JSON_DECODER.decode(json_bytes.decode("utf-8"))


class FrameDecoder:
    """An incremental decoder for a stream of frames, which may be split at any byte."""

    def __init__(
        self,
        max_frame_bytes: int = MAX_FRAME_BYTES,
        decode_bytes: Callable[[bytes], Any] = decode_finite_json,
    ) -> None:
        self._decode_bytes = decode_bytes
        self._max_frame_bytes = max_frame_bytes
        # A frame has three sections: header, JSON and blob. Each is copied once, when complete.
        self._section_parts: List[memoryview] = []
        self._blob_size: Optional[int] = None  # known once the header is complete
        self._json_bytes: Optional[bytes] = None
        self.missing_bytes = _HEADER.size
        """How much more is needed to complete the current section."""

    def feed(self, data: bytes) -> List[DecodedMessage]:
        """Append `data`, and return the tag and unvalidated fields of each completed message.

        Raises FrameError if a frame is malformed or larger than `max_frame_bytes`.
        """
        messages: List[DecodedMessage] = []
        remaining = memoryview(data)
        while len(remaining) >= self.missing_bytes:
            section = b"".join([*self._section_parts, remaining[: self.missing_bytes]])
            remaining = remaining[self.missing_bytes :]
            messages += self._complete_section(section)
            self._section_parts = []
        if remaining:
            self._section_parts.append(remaining)
            self.missing_bytes -= len(remaining)
        return messages

    def _complete_section(self, section: bytes) -> List[DecodedMessage]:
        """Advance to the next section. Return the frame's messages if `section` is its blob."""
        messages = []
        if self._blob_size is None:
            json_size, blob_size = _HEADER.unpack(section)
            if json_size + blob_size > self._max_frame_bytes:
                raise FrameError(f"a frame of {json_size + blob_size} bytes is over the limit")
            self._blob_size = blob_size
            self.missing_bytes = json_size
        elif self._json_bytes is None:
            self._json_bytes = section
            self.missing_bytes = self._blob_size
        else:
            messages = _decode_frame(self._json_bytes, section, self._decode_bytes)
            self._blob_size = self._json_bytes = None
            self.missing_bytes = _HEADER.size
        return messages


def _decode_frame(
    json_bytes: bytes, blob: bytes, decode_bytes: Callable[[bytes], Any]
) -> List[DecodedMessage]:
    """Return a frame's (tag, fields) pairs, with their data from `blob`, or raise FrameError."""
    try:
        rows = decode_bytes(json_bytes)
    except (ValueError, RecursionError) as error:
        raise FrameError(f"a frame is not valid JSON: {error}") from None
    if type(rows) is not list:
        raise FrameError("a frame is not a list of messages")
    messages = []
    blob_offset = 0
    for row in rows:
        if type(row) is not list or not row or type(row[0]) is not str:
            raise FrameError("a message does not start with a tag")
        if row[0] in _TAGS_WITH_BLOB:
            size = row[-1]
            if type(size) is not int or not 0 <= size <= len(blob) - blob_offset:
                raise FrameError(f"the data length of a {row[0]} message does not match the blob")
            row[-1] = blob[blob_offset : blob_offset + size]
            blob_offset += size
        messages.append((row[0], row[1:]))
    if blob_offset != len(blob):
        raise FrameError("a frame's blob has bytes that belong to no message")
    return messages
