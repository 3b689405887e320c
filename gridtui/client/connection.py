"""A connection to the engine's Unix socket, which carries one request and its responses."""

import contextlib
import os
import socket
from collections.abc import Iterator
from typing import Self

import msgspec

from gridtui.errors import EngineError, EngineUnavailableError
from gridtui.formats.json_records import decode_record, encode_record
from gridtui.protocol.raw_data import (
    RAW_DATA_PREFIX,
    attach_raw_data,
    detach_raw_data,
    enlarge_send_buffer,
)
from gridtui.protocol.requests import PROTOCOL_VERSION, AnyRequest, RequestEnvelope
from gridtui.protocol.responses import ErrorResponse


class ResponseStream[T]:
    """Sends one request to the engine, and iterates over the responses as they arrive.

    Each response is a line: a status character ("-" for an error) and then JSON. An empty line
    ends the stream. Iteration raises the engine's error, or `EngineUnavailableError` if the
    connection is lost. Leaving the `with` block closes the connection.
    """

    def __init__(self, connection: socket.socket, request: AnyRequest, response_type: type[T]):
        self._connection = connection
        self._response_type = response_type
        self._is_closed = False
        raw_parts, request = detach_raw_data(request)
        envelope = RequestEnvelope(request, os.environ.get("SSH_AUTH_SOCK"))
        # If the engine has already closed the connection, its last line has the reason.
        with contextlib.suppress(OSError):
            enlarge_send_buffer(connection)
            for part in raw_parts:
                connection.sendall(part)
            connection.sendall(f"{PROTOCOL_VERSION} {encode_record(envelope)}\n".encode())

    def __iter__(self) -> Iterator[T]:
        with contextlib.suppress(OSError), self._connection.makefile("rb") as lines:
            data = b""
            for line in lines:
                if not line.endswith(b"\n"):
                    break
                if line == b"\n":
                    return
                if line.startswith(RAW_DATA_PREFIX):
                    data = lines.read(int(line[1:]))
                else:
                    yield attach_raw_data(self._decode_response(line), data)
                    data = b""
        if not self._is_closed:
            raise EngineUnavailableError(
                "The connection to the engine was lost. "
                '"gridtui status" starts the engine and lists the jobs.'
            )

    def _decode_response(self, line: bytes) -> T:
        try:
            if line.startswith(b"-"):
                raise decode_record(line[1:], ErrorResponse).to_error()
            return decode_record(line[1:], self._response_type)
        except ValueError, msgspec.ValidationError:
            raise EngineError(
                "The running engine is of another version, and its response cannot be decoded. "
                'Run "gridtui engine stop", which does not affect running subjobs.'
            ) from None

    def close(self) -> None:
        """End the iteration without an error. Any thread may call this."""
        self._is_closed = True
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()
