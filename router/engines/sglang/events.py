"""SGLang's event batches. They are framed as vLLM's, but name a salt and an owner in fields."""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from router.cache import events
from router.cache.events import AllBlocksCleared, EncoderBatch, Event, Unreadable

_Hash = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]


class BlockStored(msgspec.Struct, tag=True, gc=False):
    block_hashes: list[_Hash]
    parent_block_hash: _Hash | None
    token_ids: list[Any]  # with EAGLE, pairs of a token and the next
    block_size: int
    medium: str | None = None
    cache_salt: str | None = None
    lora_name: str | None = None
    ownership: str | None = None  # a storage backend that publishes its own blocks


class BlockRemoved(msgspec.Struct, tag=True, gc=False):
    block_hashes: list[_Hash]
    medium: str | None = None
    ownership: str | None = None


class _Batch(msgspec.Struct, array_like=True, gc=False):
    timestamp: Any
    events: list[msgspec.Raw]


class _Tagged(msgspec.Struct, gc=False):
    type: str


_decode_batch = msgspec.msgpack.Decoder(_Batch).decode
_decode_event = msgspec.msgpack.Decoder(BlockStored | BlockRemoved | AllBlocksCleared).decode
_decode_tag = msgspec.msgpack.Decoder(_Tagged).decode
_DECODE_ERRORS = (ValueError, TypeError, OverflowError, RecursionError)


def decode_batch(payload: bytes) -> Sequence[Event]:
    """Never raises, and one bad event costs none of its neighbours."""
    try:
        return [event for raw in _decode_batch(payload).events if (event := _read(raw))]
    except _DECODE_ERRORS:
        return [Unreadable("corrupt")]


def _read(raw: msgspec.Raw) -> Event | None:
    try:
        if _decode_tag(raw).type not in ("BlockStored", "BlockRemoved", "AllBlocksCleared"):
            return Unreadable("unknown_type")
        event: BlockStored | BlockRemoved | AllBlocksCleared = _decode_event(raw)
        if isinstance(event, AllBlocksCleared):
            return event
        if event.ownership:
            return None
        if isinstance(event, BlockStored):
            return _stored(event)
        return events.BlockRemoved([*event.block_hashes], event.medium)
    except _DECODE_ERRORS:
        return Unreadable("corrupt")


def _stored(event: BlockStored) -> events.BlockStored:
    tokens, lookahead = event.token_ids, None
    if tokens and type(tokens[0]) is list:
        pairs = msgspec.convert(tokens, list[tuple[int, int]])
        tokens, lookahead = [first for first, _ in pairs], [[pairs[-1][1]]]
    is_salted = event.cache_salt and event.parent_block_hash is None
    return events.BlockStored(
        [*event.block_hashes],
        event.parent_block_hash,
        tokens,
        event.block_size,
        medium=event.medium,
        lora_name=event.lora_name,
        # A key equal to the adapter's name, if it came first, would be taken for that.
        extra_keys=[[*filter(None, [event.lora_name]), event.cache_salt]] if is_salted else None,
        lookahead_token_ids=lookahead,
    )


def decode_encoder_batch(payload: bytes) -> EncoderBatch | None:
    """SGLang publishes none."""
    return None
