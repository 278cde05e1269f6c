"""vLLM's event batches. KV events are maps today, and were arrays before."""

import struct
from collections.abc import Sequence
from typing import Any

import msgspec

from router.cache.events import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    EncoderBatch,
    Event,
    Unreadable,
)


class _Batch(msgspec.Struct, array_like=True, gc=False):
    timestamp: Any
    events: list[BlockStored | BlockRemoved | AllBlocksCleared]


class _RawBatch(msgspec.Struct, array_like=True, gc=False):
    timestamp: Any
    events: list[msgspec.Raw]


class _EncoderEvent(msgspec.Struct):
    type: str
    mm_hashes: list[str] = []
    medium: str | None = None


class _EncoderBatch(msgspec.Struct, array_like=True):
    timestamp: Any
    events: list[_EncoderEvent]
    rank: int | None = None


_decode_batch = msgspec.msgpack.Decoder(_Batch).decode
_decode_raw_batch = msgspec.msgpack.Decoder(_RawBatch).decode
_TYPES: dict[str, type[Event]] = {
    kind.__name__: kind for kind in (BlockStored, BlockRemoved, AllBlocksCleared)
}
# Lookahead came after the array form, whose later positions mean other things.
_ARRAY_FIELDS = 11
_DECODE_ERRORS = (ValueError, TypeError, OverflowError, RecursionError)


def decode_batch(payload: bytes) -> Sequence[Event]:
    """Never raises, and one bad event costs none of its neighbours."""
    try:
        return _decode_batch(payload).events
    except _DECODE_ERRORS:
        pass
    try:
        return [_decode_event(raw) for raw in _decode_raw_batch(payload).events]
    except _DECODE_ERRORS:
        return [Unreadable("corrupt")]


def _decode_event(raw: msgspec.Raw) -> Event:
    try:
        match msgspec.msgpack.decode(raw):
            case [str(name), *values] if name in _TYPES:
                names = _TYPES[name].__struct_fields__[:_ARRAY_FIELDS]
                return msgspec.convert(dict(zip(names, values, strict=False)), _TYPES[name])
            case {"type": str(name)} as fields if name in _TYPES:
                return msgspec.convert(fields, _TYPES[name])
            case [str(), *_] | {"type": str()}:
                return Unreadable("unknown_type")
    except _DECODE_ERRORS:
        pass
    return Unreadable("corrupt")


def batch_time(payload: bytes) -> float | None:
    """When the engine made the batch, by its own clock, if that is spelled as usual."""
    if payload[1:2] != b"\xcb" or len(payload) < 10:
        return None
    return float(struct.unpack_from(">d", payload, 2)[0])


def decode_encoder_batch(payload: bytes) -> EncoderBatch | None:
    """None for one that cannot be read. Unknown events are left out."""
    try:
        batch = msgspec.msgpack.decode(payload, type=_EncoderBatch)
    except _DECODE_ERRORS:
        return None
    changes: list[tuple[str | None, bool]] = []
    for event in batch.events:
        if event.type == "AllECCleared":
            changes.append((None, False))
        elif event.type in ("ECStored", "ECRemoved") and event.medium in (None, "GPU"):
            changes += [(identifier, event.type == "ECStored") for identifier in event.mm_hashes]
    return EncoderBatch(batch.rank or 0, changes)
