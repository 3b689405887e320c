"""Following an output file that grows, is truncated or is replaced."""

import threading
from types import SimpleNamespace

import pytest

from gridtui.client.output_reader import OutputCursor, OutputFollower, read_appended_output
from gridtui.protocol.requests import OutputStream
from gridtui.protocol.responses import OutputChunk


def build_chunk(data, inode, offset, *, is_live=True):
    return OutputChunk(
        data=data[offset:],
        offset=offset,
        file_size_bytes=len(data),
        inode=inode,
        attempt_number=1,
        is_live=is_live,
    )


@pytest.mark.parametrize(
    ("data", "inode", "expected"),
    [(b"abcdef", 1, True), (b"abcdef", 2, False), (b"a", 1, False), (b"uvwxyz", 1, False)],
    ids=["appended", "replaced", "truncated", "regrown"],
)
def test_read_appended_output_detects_rewritten_file(data, inode, expected):
    cursor = OutputCursor(offset=3, attempt_number=1, inode=1, overlap=b"bc")
    chunk, is_same_file = read_appended_output(
        lambda offset, _: build_chunk(data, inode, offset), cursor, 100
    )
    assert (chunk.data, is_same_file) == (data[3:], expected)


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        ([(b"old", 1), (b"newer", 2), (b"newer", 2)], b"oldnewer"),
        ([(b"old", 1), (b"n", 1), (b"n", 1)], b"oldn"),
        ([(b"old", 1), (b"", 0), (b"older", 1)], b"older"),
    ],
    ids=["replaced", "truncated", "briefly-unknown"],
)
def test_follow_restarts_only_if_file_was_rewritten(versions, expected):
    remaining = list(versions)

    def stream_output(request):
        data, inode = remaining.pop(0)
        yield build_chunk(data, inode, request.offset, is_live=bool(remaining))

    client = SimpleNamespace(stream_output=stream_output)
    follower = OutputFollower(client, "1", OutputStream.OUT_FILE, threading.Event())
    assert b"".join(follower.follow_attempt(1)) == expected
