"""Event batches shaped like vLLM's, for the benchmarks of the index."""

import random
import time
from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgpack

BLOCK = 16
VOCABULARY = 150_000
RUNNING = 16
SYSTEM_PROMPTS, SYSTEM_BLOCKS = 4, 64
# Replaced for each backend, so that no two share the storage of a block.
SALT = "salt-000000"


class Traffic:
    """The frames of one engine that serves conversations and evicts the least recently used."""

    def __init__(self, capacity_blocks: int, tier_blocks: int = 0) -> None:
        self._rng = random.Random(0)
        self._free = capacity_blocks
        self._has_tier, self._tier_free = bool(tier_blocks), tier_blocks
        self._tier: OrderedDict[int, list[int]] = OrderedDict()  # by each prompt's first hash
        self._events: list[dict[str, Any]] = []
        self._idle: deque[list[int]] = deque()
        self._systems = [self._store(None, SYSTEM_BLOCKS)[-1] for _ in range(SYSTEM_PROMPTS)]
        self._running = [self._begin_turn() for _ in range(RUNNING)]

    def frames(self, blocks: int) -> list[bytes]:
        """The steps that store this many more blocks. In each, one request fills a block."""
        frames = []
        while blocks > 0:
            hashes, output_blocks = self._running.pop(0)
            hashes += self._store(hashes[-1], 1)
            if output_blocks > 1:
                self._running.append((hashes, output_blocks - 1))
            else:
                self._idle.append(hashes)
                self._running.append(self._begin_turn())
            blocks -= sum(len(event.get("token_ids", ())) for event in self._events) // BLOCK
            frames.append(msgpack.packb([time.time(), self._events, 0]))
            self._events = []
        return frames

    def _begin_turn(self) -> tuple[list[int], int]:
        rng = self._rng
        goes_on = len(self._idle) > 1 and len(self._idle[-1]) < 256 and rng.random() < 0.5
        hashes = self._idle.pop() if goes_on else []
        parent = hashes[-1] if goes_on else rng.choice(self._systems)
        hashes += self._store(parent, rng.randint(8, 120))
        if self._has_tier:
            self._offload(hashes)
        return hashes, rng.randint(4, 28)

    def _offload(self, hashes: list[int]) -> None:
        new = hashes[len(self._tier.pop(hashes[0], ())) :]
        self._tier[hashes[0]] = list(hashes)
        self._tier_free -= len(new)
        evicted = []
        while self._tier_free < 0:
            first, oldest = next(iter(self._tier.items()))
            evicted.append(oldest.pop())
            self._tier_free += 1
            if not oldest:
                del self._tier[first]
        self._events += [removed(evicted, "CPU")] * bool(evicted) + offloaded(new)

    def _store(self, parent: int | None, blocks: int) -> list[int]:
        rng = self._rng
        self._free -= blocks
        while self._free < 0 and self._idle:
            self._events.append(removed([self._idle[0].pop()], "GPU"))
            self._free += 1
            if not self._idle[0]:
                self._idle.popleft()
        event = stored(rng, parent, rng.choices(range(VOCABULARY), k=blocks * BLOCK))
        if parent is None:
            event["extra_keys"][0] = [SALT]
        self._events.append(event)
        return list(event["block_hashes"])


def stored(rng: random.Random, parent: int | None, tokens: list[int]) -> dict[str, Any]:
    blocks = len(tokens) // BLOCK
    return {
        "type": "BlockStored",
        "block_hashes": [rng.getrandbits(64) for _ in range(blocks)],
        "parent_block_hash": parent,
        "token_ids": tokens,
        "block_size": BLOCK,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
        "extra_keys": [None] * blocks,
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }


def offloaded(hashes: list[int]) -> list[dict[str, Any]]:
    blank = {"parent_block_hash": None, "token_ids": [], "block_size": 0, "lora_id": None}
    event = {"type": "BlockStored", **blank, "medium": "CPU", "group_idx": 0}
    return [event | {"block_hashes": [one]} for one in set(hashes)]


def removed(hashes: list[int], medium: str) -> dict[str, Any]:
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": medium, "group_idx": 0}


def salted(frames: list[bytes], number: int) -> Iterator[bytes]:
    yield frames[0].replace(SALT.encode(), f"salt-{number:06}".encode())
    yield from islice(frames, 1, None)
