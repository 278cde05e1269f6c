"""Engines' block hashes as unsigned 64-bit numbers, and tables by hash.

The index keeps millions, so they lie in byte strings and in dicts of plain values, which the
garbage collector does not walk.
"""

import struct
import sys
from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice, repeat
from typing import Any, TypeAlias

import xxhash

from router.cache.changes import ChangeLog, Clock
from router.cache.events import EngineHash
from router.cache.tree import Holding

Hashes: TypeAlias = "array[int]"
HASH_BYTES = 8
UNKNOWN = 0  # in place of the hash of a block that no event has named
pack_hash = struct.Struct("Q").pack

# A dict grows by being built anew, and that holds up the event loop for up to 12 ms at 80,000.
SHARD_ENTRIES = 40_000
# Under churn a dict grows to as much as 120 bytes an entry, and a copy of it takes half.
_MAX_ENTRY_BYTES = 80
# A busy engine changes its blocks about a thousand times a second.
_LOGGED_CHANGES = 8192


def short_hash(block_hash: EngineHash) -> int:
    if isinstance(block_hash, bytes):
        return xxhash.xxh3_64_intdigest(block_hash)
    return block_hash & 0xFFFF_FFFF_FFFF_FFFF


def short_hashes(hashes: Sequence[Any]) -> Hashes:
    try:
        return array("Q", hashes)
    except TypeError:
        pass
    except OverflowError:
        try:
            return array("Q", array("q", hashes).tobytes())
        except (OverflowError, TypeError):
            pass
    return array("Q", map(short_hash, hashes))


def unpack(packed: bytes | bytearray) -> Hashes:
    return array("Q", packed)


def position_of(block_hash: int, packed: bytearray) -> int:
    """The last, or -1."""
    wanted = pack_hash(block_hash)
    at = packed.rfind(wanted)
    while at > 0 and at % HASH_BYTES:
        at = packed.rfind(wanted, 0, at + HASH_BYTES - 1)
    return at // HASH_BYTES


def pop_all(mapping: dict[int, Any], keys: Iterable[int]) -> None:
    deque(map(mapping.pop, keys, repeat(None)), maxlen=0)  # a loop that runs in C


class Directory:
    """The holding that has each hash. All the hashes of one holding are in one shard."""

    def __init__(self) -> None:
        self.shards: list[dict[int, Holding]] = [{}]

    def get(self, block_hash: int) -> Holding | None:
        for shard in self.shards:
            if (holding := shard.get(block_hash)) is not None:
                return holding
        return None

    def shard_with_room(self) -> int:
        for number, shard in enumerate(self.shards):
            if len(shard) < SHARD_ENTRIES:
                return number
        self.shards.append({})
        return len(self.shards) - 1

    def add(self, holding: Holding, hashes: Iterable[int]) -> None:
        shard = self.shards[holding.shard]
        for block_hash in hashes:
            shard[block_hash] = holding

    def remove(self, holding: Holding, hashes: Iterable[int]) -> None:
        shard = self.shards[holding.shard]
        pop_all(shard, hashes)
        if sys.getsizeof(shard) > _MAX_ENTRY_BYTES * len(shard) + 1024:
            self.shards[holding.shard] = dict(shard)


class HashValues:
    """A number from 1 to 255 for each hash, oldest first."""

    def __init__(self, clock: Clock) -> None:
        self._values: dict[int, int] = {}
        self._log = ChangeLog[int](clock, _LOGGED_CHANGES)

    def __len__(self) -> int:
        return len(self._values)

    def get(self, block_hash: int) -> int:
        return self._values.get(block_hash, 0)

    def read(self, hashes: Sequence[int], moment: int = 0) -> bytes:
        """With 0 for those that it lacks, now or at a moment. Raises ForgottenError."""
        values = bytes(map(self._values.get, hashes, repeat(0)))
        if not moment or self._log.changed_at < moment:
            return values
        past = map(self._log.since, repeat(moment), hashes)
        return bytes(was[-1] if was else now for was, now in zip(past, values, strict=True))

    def put(self, block_hash: int, value: int) -> None:
        """0 removes it."""
        former = self._values.pop(block_hash, 0)
        if value:
            self._values[block_hash] = min(value, 255)
        if value != former:
            self._log.note(block_hash, former)

    def count_up(self, hashes: Iterable[int], limit: int) -> None:
        for block_hash in hashes:
            self.put(block_hash, self.get(block_hash) + 1)
        self.shrink_to(limit)

    def shrink_to(self, limit: int) -> bool:
        """Whether any had to go. Finding the oldest takes a scan, so some more go with it."""
        excess = len(self._values) - limit
        if excess > 0:
            pop_all(self._values, list(islice(self._values, excess + min(limit // 64, 1024))))
        return excess > 0

    def clear(self) -> None:
        self._values = {}
