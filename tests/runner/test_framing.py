"""Encoding messages as frames, and decoding valid and corrupt streams."""

import contextlib
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.engine.runner_frames import create_frame_decoder, encode_runner_frames
from gridtui.runner.shared import framing
from gridtui.runner.shared.framing import FrameDecoder, FrameError, encode_frames
from gridtui.runner.shared.protocol import MESSAGE_TAGS, CancelRequest, FileReadResponse, Pong

MESSAGES = [
    FileReadResponse(1, 0, 3, 9, "", b"\0\xff\n"),
    CancelRequest(2, "é \udcff", True),
    FileReadResponse(3, 0, 0, 9, "", b""),
    Pong(1.5, 2.5, 0.0),
    FileReadResponse(4, 1, 3, 9, "", b"ab"),
]
DECODED_MESSAGES = [(MESSAGE_TAGS[type(message)], list(message)) for message in MESSAGES]


def build_frame(json_bytes, blob=b""):
    return struct.pack(">II", len(json_bytes), len(blob)) + json_bytes + blob


def test_messages_round_trip():
    assert FrameDecoder().feed(encode_frames(MESSAGES) * 2) == DECODED_MESSAGES * 2


def test_decoder_accepts_one_byte_at_a_time():
    decoder = FrameDecoder()
    stream = encode_frames(MESSAGES) * 2
    assert [
        message for byte in stream for message in decoder.feed(bytes([byte]))
    ] == DECODED_MESSAGES * 2


def test_empty_message_list_encodes_to_no_frame():
    assert encode_frames([]) == b""


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 900), max_size=40))
def test_large_batch_is_split_into_frames_within_the_limit(sizes):
    messages = [FileReadResponse(n, 0, 0, 0, "", b"x" * size) for n, size in enumerate(sizes)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(framing, "MAX_FRAME_BYTES", 1000)
        stream = encode_frames(messages)
    assert [FileReadResponse(*fields) for _, fields in FrameDecoder(1000).feed(stream)] == messages


@pytest.mark.parametrize(
    "stream",
    [
        struct.pack(">II", framing.MAX_FRAME_BYTES, 1),
        b"Welcome to the node",
        build_frame(b""),
        build_frame(b"[" * 100_000),
        build_frame(b'[["Pong",NaN,0,0]]'),
        build_frame(b'[["Pong",-Infinity,0,0]]'),
        build_frame(b'[["Pong",1e999,0,0]]'),
        build_frame(b'[["Pong",' + b"9" * 100_000 + b"]]"),
        build_frame(b'["\xff"]'),
        build_frame(b"{}"),
        build_frame(b"[[]]"),
        build_frame(b"[[[1]]]"),
        build_frame(b'[["Data"]]'),
        build_frame(b'[["Data",-1]]'),
        build_frame(b'[["Data",true]]', b"x"),
        build_frame(b'[["Data",2]]', b"x"),
        build_frame(b"[]", b"x"),
    ],
    ids=lambda stream: ascii(stream[8:30]),
)
@pytest.mark.parametrize("create_decoder", [FrameDecoder, create_frame_decoder])
def test_malformed_frame_raises_frame_error(stream, create_decoder):
    with pytest.raises(FrameError):
        create_decoder().feed(stream)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.binary(max_size=12) | st.text(max_size=6).map(str.encode), st.integers(-1, 2**70))
def test_engine_and_runner_decode_the_frames_of_each_other(path_bytes, number):
    message = FileReadResponse(number, 0, 0, 0, path_bytes.decode(errors="surrogateescape"), b"x")
    expected = [("Data", list(message))]
    assert FrameDecoder().feed(encode_runner_frames([message])) == expected
    assert create_frame_decoder().feed(encode_frames([message])) == expected


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(0, len(encode_frames(MESSAGES)) - 1), st.binary(min_size=1, max_size=4))
def test_corrupt_stream_yields_messages_or_frame_error(offset, corruption):
    stream = bytearray(encode_frames(MESSAGES))
    stream[offset : offset + len(corruption)] = corruption
    with contextlib.suppress(FrameError):
        for tag, fields in FrameDecoder().feed(bytes(stream)):
            assert (type(tag), type(fields)) == (str, list)
