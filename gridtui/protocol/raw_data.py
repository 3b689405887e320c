"""Sends the `data` field of bulk records as raw bytes, which is much faster than JSON."""

import socket

from msgspec import structs

from gridtui.protocol.requests import WriteStdinRequest
from gridtui.protocol.responses import OutputChunk, OutputPage, TimingPage

RAW_DATA_PREFIX = b"*"
_SEND_BUFFER_BYTES = 2**20
_BulkRecord = OutputChunk | OutputPage | TimingPage | WriteStdinRequest


def enlarge_send_buffer(connection: socket.socket) -> None:
    """Let one system call send a whole chunk on `connection`, if the system's limit allows it."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)


def detach_raw_data[T](record: T) -> tuple[list[bytes], T]:
    """Return what to send before the line of `record`, and the record to send in that line."""
    if isinstance(record, _BulkRecord) and record.data:
        header = b"%b%d\n" % (RAW_DATA_PREFIX, len(record.data))
        return [header, record.data], structs.replace(record, data=b"")
    return [], record


def attach_raw_data[T](record: T, data: bytes) -> T:
    """Return `record` with the `data` that preceded its line."""
    if isinstance(record, _BulkRecord) and data:
        return structs.replace(record, data=data)
    return record
