"""The KV block pool, by vLLM's rules for one full-attention group. No I/O.

- A full block is named by its parent, its tokens, the media that it overlaps and, if it is the
  first, the salt.
- Equal blocks are not merged. Each copy is announced and removed on its own.
- Blank blocks are reused first, then cached ones in order of release, a prompt's tail first.
- Block 0 is never handed out.
"""

from array import array
from collections import OrderedDict

import msgspec
from xxhash import xxh3_64_intdigest

from router.tools.engine.prompt import Prompt

ExtraKeys = list[tuple[str, int] | str]


class BlockStored(msgspec.Struct, tag=True, kw_only=True):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: None = None
    medium: str = "GPU"
    lora_name: None = None
    extra_keys: list[ExtraKeys | None]
    group_idx: int = 0
    kv_cache_spec_kind: str = "full_attention"


class BlockRemoved(msgspec.Struct, tag=True, gc=False):
    block_hashes: tuple[int]
    medium: str = "GPU"
    group_idx: int = 0


class EventBatch(msgspec.Struct, array_like=True):
    """As msgpack, this is the payload of one of vLLM's event frames."""

    ts: float
    events: list[BlockStored | BlockRemoved]
    data_parallel_rank: int = 0


class Chain:
    """A growing run of tokens, with the hashes of its full blocks."""

    __slots__ = ("block_size", "extra_keys", "hashes", "tokens")

    def __init__(self, prompt: Prompt, block_size: int) -> None:
        self.block_size = block_size
        self.tokens = array("I", prompt.tokens)
        self.hashes: list[int] = []
        self.extra_keys: dict[int, ExtraKeys] = {}
        for item in prompt.media:
            for index in range(item.offset // block_size, (item.end - 1) // block_size + 1):
                key = (item.identifier, item.offset - index * block_size)
                self.extra_keys.setdefault(index, []).append(key)
        if prompt.salt:
            self.extra_keys.setdefault(0, []).append(prompt.salt)
        self.hash_new_blocks()

    def hash_new_blocks(self) -> None:
        size, hashes, tokens = self.block_size, self.hashes, self.tokens
        digest = hashes[-1] if hashes else 0
        for index in range(len(hashes), len(tokens) // size):
            if index in self.extra_keys:
                digest = xxh3_64_intdigest(msgspec.msgpack.encode(self.extra_keys[index]), digest)
            digest = xxh3_64_intdigest(tokens[index * size : (index + 1) * size], digest)
            hashes.append(digest)


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.capacity = num_blocks - 1
        self._users = [0] * num_blocks
        self._hash_of: list[int | None] = [None] * num_blocks
        self._copies: dict[int, list[int]] = {}
        self._blank = list(range(num_blocks - 1, 0, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._events: list[BlockStored | BlockRemoved] = []

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._evictable)

    @property
    def usage(self) -> float:
        """The share that requests hold: a full but idle cache reads 0."""
        return 1 - self.free / self.capacity

    def longest_hit(self, chain: Chain) -> list[int]:
        """Stops short of the last token, which must be computed to give the next one."""
        blocks = []
        for digest in chain.hashes[: (len(chain.tokens) - 1) // chain.block_size]:
            copies = self._copies.get(digest)
            if copies is None:
                break
            blocks.append(copies[0])
        return blocks

    def free_after_holding(self, blocks: list[int]) -> int:
        return self.free - sum(map(self._evictable.__contains__, blocks))

    def hold(self, blocks: list[int]) -> None:
        for block in blocks:
            if not self._users[block]:
                del self._evictable[block]
            self._users[block] += 1

    def allocate(self, count: int) -> list[int]:
        blocks = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        for block in blocks:
            self._users[block] = 1
        return blocks

    def store(self, chain: Chain, blocks: list[int], start: int, stop: int) -> None:
        """Makes `blocks[start:stop]` hittable."""
        chain.hash_new_blocks()
        hashes, size = chain.hashes[start:stop], chain.block_size
        for block, digest in zip(blocks[start:stop], hashes, strict=True):
            self._hash_of[block] = digest
            self._copies.setdefault(digest, []).append(block)
        self._events.append(
            BlockStored(
                block_hashes=hashes,
                parent_block_hash=chain.hashes[start - 1] if start else None,
                token_ids=chain.tokens[start * size : stop * size].tolist(),
                block_size=size,
                extra_keys=list(map(chain.extra_keys.get, range(start, stop))),
            )
        )

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block]:
                continue
            if self._hash_of[block] is None:
                self._blank.append(block)
            else:
                self._evictable[block] = None

    def take_events(self, now: float) -> EventBatch | None:
        if not self._events:
            return None
        events, self._events = self._events, []
        return EventBatch(now, events)

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        digest = self._hash_of[block]
        assert digest is not None
        self._hash_of[block] = None
        copies = self._copies[digest]
        copies.remove(block)
        if not copies:
            del self._copies[digest]
        self._events.append(BlockRemoved((digest,)))
        return block
