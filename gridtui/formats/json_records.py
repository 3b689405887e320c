"""Serialization of typed records as one line of JSON, for the store and the engine's socket.

File names that are not valid UTF-8 contain lone surrogates, which only the standard library's
JSON accepts. It therefore handles the records that the much faster msgspec rejects, and those that
may contain an infinite number, which msgspec would encode as null.
"""

import json

import msgspec

_encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode_record(record: object) -> str:
    return _encode_json(msgspec.to_builtins(record))


def encode_finite_record(record: object) -> str:
    """Encode a record whose numbers are all finite, about ten times faster than `encode_record`."""
    try:
        return msgspec.json.encode(record).decode()
    except UnicodeEncodeError:
        return encode_record(record)


def decode_record[T](text: str | bytes, record_type: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=record_type)
    except msgspec.DecodeError:
        return msgspec.convert(json.loads(text), record_type, str_keys=True)
