"""What an engine announces of its caches."""

from typing import Any, NamedTuple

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


class EncoderBatch(NamedTuple):
    rank: int
    changes: list[tuple[str | None, bool]]  # an identifier, or None for all; and whether it is held
