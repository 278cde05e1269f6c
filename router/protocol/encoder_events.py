"""vLLM's encoder-cache event batches."""

from typing import Any, NamedTuple

import msgspec


class EncoderBatch(NamedTuple):
    rank: int
    changes: list[tuple[str | None, bool]]  # an identifier, or None for all; and whether it is held


class _Event(msgspec.Struct):
    type: str
    mm_hashes: list[str] = []
    medium: str | None = None


class _Batch(msgspec.Struct, array_like=True):
    timestamp: Any
    events: list[_Event]
    rank: int | None = None


def decode_encoder_batch(payload: bytes) -> EncoderBatch | None:
    """None for one that cannot be read. Unknown events are left out."""
    try:
        batch = msgspec.msgpack.decode(payload, type=_Batch)
    except (ValueError, TypeError, OverflowError, RecursionError):
        return None
    changes: list[tuple[str | None, bool]] = []
    for event in batch.events:
        if event.type == "AllECCleared":
            changes.append((None, False))
        elif event.type in ("ECStored", "ECRemoved") and event.medium in (None, "GPU"):
            changes += [(identifier, event.type == "ECStored") for identifier in event.mm_hashes]
    return EncoderBatch(batch.rank or 0, changes)
