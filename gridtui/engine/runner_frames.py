"""Encodes and decodes the frames of the runner protocol with msgspec, which a runner lacks."""

from collections.abc import Iterable

import msgspec

from gridtui.formats.json_records import encode_finite_record
from gridtui.runner.shared import framing


def encode_runner_frames(messages: Iterable[framing.RunnerMessage]) -> bytes:
    return framing.encode_frames(messages, encode_text=encode_finite_record)


def create_frame_decoder() -> framing.FrameDecoder:
    return framing.FrameDecoder(decode_bytes=_decode_json)


def _decode_json(json_bytes: bytes) -> object:
    try:
        return msgspec.json.decode(json_bytes)
    except msgspec.DecodeError:
        # Only the standard library accepts the lone surrogates of names that are not UTF-8.
        return framing.decode_finite_json(json_bytes)
