"""Measures the cache index beside its yardsticks: `python -m bench.index`.

Each fleet is built in a process of its own, from frames shaped like vLLM's. Times are CPU time.
"""

import gc
import multiprocessing
import random
import resource
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import msgpack
import orjson

from bench.rig.report import print_table, progress
from router.cache.backend import BackendCache
from router.cache.index import CacheIndex
from router.engines.vllm.events import decode_batch
from router.protocol.prompt import Layout, Prompt, pack_tokens

BLOCK = 16
VOCABULARY = 150_000
PROMPT_TOKENS = 32_768
RUNNING = 16
SYSTEM_PROMPTS, SYSTEM_BLOCKS = 4, 64
TURN_TOKENS = 1024
# Replaced for each backend, so that no two share the storage of a block.
SALT = "salt-000000"


class Traffic:
    """The frames of one engine that serves conversations and evicts the least recently used."""

    def __init__(self, capacity_blocks: int) -> None:
        self._rng = random.Random(0)
        self._free = capacity_blocks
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
        return hashes, rng.randint(4, 28)

    def _store(self, parent: int | None, blocks: int) -> list[int]:
        rng = self._rng
        self._free -= blocks
        while self._free < 0 and self._idle:
            evicted = {"block_hashes": [self._idle[0].pop()], "medium": "GPU", "group_idx": 0}
            self._events.append({"type": "BlockRemoved", **evicted})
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


@dataclass
class Match:
    """Median microseconds."""

    orjson: float
    packed: float
    with_packing: float


@dataclass
class Result:
    blocks: int = 0
    bytes_per_block: float = 0.0
    msgpack_us: float = 0.0  # for each block stored, with its eviction
    ingest_us: float = 0.0
    full_collection_ms: float = 0.0
    matches: dict[str, Match] = field(default_factory=dict)


def measure(backends: int, blocks_each: int, long_prompt: bool = False) -> Result:
    traffic = Traffic(blocks_each)
    filling, steady = traffic.frames(blocks_each), traffic.frames(blocks_each)
    index, result, before = CacheIndex(), Result(), _peak_bytes()
    caches = [index.add_backend() for _ in range(backends)]
    for number, cache in enumerate(caches):
        cache.has_events = True
        salt = f"salt-{number:06}".encode()
        _ingest(cache, [filling[0].replace(SALT.encode(), salt), *filling[1:]])
        result.msgpack_us += _time_us(lambda: deque(map(msgpack.unpackb, steady), maxlen=0))
        result.ingest_us += _time_us(lambda cache=cache: _ingest(cache, steady))
        if +cache.skipped or cache.table.blocks != blocks_each:
            raise RuntimeError(f"the index holds {cache.table.blocks} of {blocks_each} blocks")
    result.blocks = backends * blocks_each
    result.bytes_per_block = (_peak_bytes() - before) / result.blocks
    result.msgpack_us /= result.blocks
    result.ingest_us /= result.blocks
    result.full_collection_ms = _time_us(gc.collect) / 1000
    result.matches["conversation"] = _match_conversation(index, caches)
    result.matches["document"] = _match_document(index, caches, PROMPT_TOKENS)
    if long_prompt:
        result.matches["long document"] = _match_document(index, caches, 10 * PROMPT_TOKENS)
    return result


def _ingest(cache: BackendCache, frames: list[bytes]) -> None:
    for frame in frames:
        cache.apply(decode_batch(frame), 0.0)


def _match_conversation(index: CacheIndex, caches: list[BackendCache]) -> Match:
    """All hold the first two turns, and four hold more. Each turn forks off a generated block."""
    rng = random.Random(1)
    tokens = rng.choices(range(VOCABULARY), k=PROMPT_TOKENS)
    frames = list(_chunks(rng, tokens, TURN_TOKENS, forks=True))
    turns = [32, 24, 16, 8] + [2] * (len(caches) - 4)
    for cache, count in zip(caches, turns, strict=True):
        _ingest(cache, frames[:count])
    return _match(index, caches, tokens, [count * TURN_TOKENS for count in turns])


def _match_document(index: CacheIndex, caches: list[BackendCache], length: int) -> Match:
    """Every backend holds all of it."""
    rng = random.Random(length)
    tokens = rng.choices(range(VOCABULARY), k=length)
    frames = list(_chunks(rng, tokens, 8192, forks=False))
    for cache in caches:
        _ingest(cache, frames)
    return _match(index, caches, tokens, [length] * len(caches))


def _chunks(rng: random.Random, tokens: list[int], size: int, forks: bool) -> Iterator[bytes]:
    parent = None
    for start in range(0, len(tokens), size):
        events = [stored(rng, parent, tokens[start : start + size])]
        parent = events[0]["block_hashes"][-1]
        if forks:
            events.append(stored(rng, parent, [0] * BLOCK))
        yield msgpack.packb([0.0, events, 0])


def _match(
    index: CacheIndex, caches: list[BackendCache], tokens: list[int], held: list[int]
) -> Match:
    text, packed = orjson.dumps(tokens), pack_tokens(tokens)
    hits = index.match(Prompt.whole(Layout(packed)), caches, 0.0)
    if [hit.tokens for hit in hits] != [min(count, len(tokens) - BLOCK) for count in held]:
        raise RuntimeError("the match is wrong")
    calls = [
        lambda: orjson.loads(text),
        lambda: index.match(Prompt.whole(Layout(packed)), caches, 0.0),
        lambda: index.match(Prompt.whole(Layout(pack_tokens(tokens))), caches, 0.0),
    ]
    rounds = [[_time_us(call) for call in calls] for _ in range(101)]
    return Match(*map(statistics.median, zip(*rounds, strict=True)))


def _time_us(call: Callable[[], object]) -> float:
    start = time.process_time_ns()
    call()
    return (time.process_time_ns() - start) / 1000


def _peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def _in_own_process(backends: int, blocks_each: int, long_prompt: bool = False) -> Result:
    progress(f"{backends} backends of {blocks_each:,} blocks")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, backends, blocks_each, long_prompt).result()


def _print_measures(result: Result) -> None:
    rows = [
        (f"Match, {name}, {label}", ours, match.orjson)
        for name, match in result.matches.items()
        for label, ours in (("packed", match.packed), ("with packing", match.with_packing))
    ]
    rows.append(("Ingest, per block", result.ingest_us, result.msgpack_us))
    print_table(
        ["Measure", "warmroute", "Yardstick", "Result"],
        [
            *(
                (name, _us(ours), _us(theirs), f"{ours / theirs:.2f}x")
                for name, ours, theirs in rows
            ),
            ("Memory per block held", _size(result), "", _size(result)),
        ],
    )
    print(f"One full garbage collection: {result.full_collection_ms:.0f} ms\n")


def _us(value: float) -> str:
    return f"{value:,.0f} µs" if value >= 10 else f"{value:.2f} µs"


def _beside(ours_us: float, yardstick_us: float) -> str:
    return f"{_us(ours_us)} ({ours_us / yardstick_us:.2f}x)"


def _size(result: Result) -> str:
    return f"{result.bytes_per_block:.0f} B"


def main() -> None:
    base = _in_own_process(64, 3_200, long_prompt=True)
    large = _in_own_process(64, 32_000)
    fleet = _in_own_process(640, 3_200)
    _print_measures(large)
    scales = {"base": base, "10x index": large, "10x fleet": fleet}
    rows = [
        (
            name,
            f"{r.blocks:,}",
            _beside(m.packed, m.orjson),
            _beside(r.ingest_us, r.msgpack_us),
            _size(r),
        )
        for name, r in scales.items()
        for m in [r.matches["document"]]
    ]
    long = base.matches["long document"]
    rows.append(("10x prompt", f"{base.blocks:,}", _beside(long.packed, long.orjson), "", ""))
    print_table(["Size", "Blocks", "Match", "Ingest per block", "Memory per block"], rows)


if __name__ == "__main__":
    main()
