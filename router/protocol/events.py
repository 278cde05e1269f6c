"""vLLM's KV event batches. Events are maps today, and were arrays before."""

import struct
from collections.abc import Sequence
from typing import Any

import msgspec

# An engine's name for a block. It is only ever compared, never computed.
EngineHash = int | bytes


class BlockStored(msgspec.Struct, tag=True, gc=False):
    # In the order of the array form.
    block_hashes: list[EngineHash]
    parent_block_hash: EngineHash | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None
    lookahead_token_ids: list[list[int]] | None = None


class BlockRemoved(msgspec.Struct, tag=True, gc=False):
    block_hashes: list[EngineHash]
    medium: str | None = None
    group_idx: int | None = None


class AllBlocksCleared(msgspec.Struct, tag=True, gc=False):
    pass


class Unreadable(msgspec.Struct, gc=False):
    """Stands in for an event, or a whole batch, that has to be skipped."""

    reason: str


Event = BlockStored | BlockRemoved | AllBlocksCleared | Unreadable


class _Batch(msgspec.Struct, array_like=True, gc=False):
    timestamp: Any
    events: list[BlockStored | BlockRemoved | AllBlocksCleared]


class _RawBatch(msgspec.Struct, array_like=True, gc=False):
    timestamp: Any
    events: list[msgspec.Raw]


_decode_batch = msgspec.msgpack.Decoder(_Batch).decode
_decode_raw_batch = msgspec.msgpack.Decoder(_RawBatch).decode
_TYPES: dict[str, type[BlockStored | BlockRemoved | AllBlocksCleared]] = {
    "BlockStored": BlockStored,
    "BlockRemoved": BlockRemoved,
    "AllBlocksCleared": AllBlocksCleared,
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
