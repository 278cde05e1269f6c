"""Measures the cache index beside its yardsticks: `python -m bench.index`.

Each fleet is built in a process of its own, from frames shaped like vLLM's. Times are CPU time.
"""

import gc
import multiprocessing
import random
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

import msgpack
import orjson

from bench.index_stalls import peak_bytes, print_stalls
from bench.index_traffic import BLOCK, VOCABULARY, Traffic, offloaded, removed, salted, stored
from bench.rig.report import print_table, progress
from router.cache.backend import BackendCache
from router.cache.forecast import Forecast
from router.cache.in_flight import EVENT_TRAIL_S
from router.cache.index import CacheIndex
from router.engines.vllm.events import decode_batch
from router.protocol.prompt import Layout, Prompt, pack_tokens
from router.protocol.replies import Usage

PROMPT_TOKENS = 32_768
TURN_TOKENS = 1024


@dataclass
class Match:
    """Median microseconds."""

    orjson: float
    packed: float
    with_packing: float
    request: float  # all that the index does for it, from the match to the reply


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
    index, result, before = CacheIndex(), Result(), peak_bytes()
    caches = [index.add_backend() for _ in range(backends)]
    for number, cache in enumerate(caches):
        cache.has_events = True
        _ingest(cache, salted(filling, number))
        result.msgpack_us += _time_us(lambda: deque(map(msgpack.unpackb, steady), maxlen=0))
        result.ingest_us += _time_us(lambda cache=cache: _ingest(cache, steady))
        if +cache.skipped or cache.table.blocks != blocks_each:
            raise RuntimeError(f"the index holds {cache.table.blocks} of {blocks_each} blocks")
    result.blocks = backends * blocks_each
    result.bytes_per_block = (peak_bytes() - before) / result.blocks
    result.msgpack_us /= result.blocks
    result.ingest_us /= result.blocks
    result.full_collection_ms = _time_us(gc.collect) / 1000
    result.matches["conversation"] = _match_conversation(index, caches)
    result.matches["document"] = _match_document(index, caches, PROMPT_TOKENS)
    result.matches["document in every tier"] = _match_offloaded(index, caches)
    if long_prompt:
        result.matches["long document"] = _match_document(index, caches, 10 * PROMPT_TOKENS)
    return result


def _ingest(cache: BackendCache, frames: Iterable[bytes]) -> None:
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


def _match_offloaded(index: CacheIndex, caches: list[BackendCache]) -> Match:
    rng = random.Random(2)
    tokens = rng.choices(range(VOCABULARY), k=PROMPT_TOKENS + 1)
    event = stored(rng, None, tokens[:-1])
    hashes = event["block_hashes"]
    frame = msgpack.packb([0.0, [event, *offloaded(hashes), removed(hashes[::-1], "GPU")], 0])
    for cache in caches:
        _ingest(cache, [frame])
    return _match(index, caches, tokens, [PROMPT_TOKENS] * len(caches))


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
    longest = (len(tokens) - 1) // BLOCK * BLOCK
    if [hit.tokens for hit in hits] != [min(count, longest) for count in held]:
        raise RuntimeError("the match is wrong")

    def serve(prompt: Prompt) -> None:
        hit = index.match(prompt, caches, 0.0)[0]
        forecast = Forecast(index, caches[0], prompt, hit, 0.0)
        forecast.stayed_exact()
        forecast.check(Usage(prompt.total_tokens, hit.tokens, 1), parallel=False)
        forecast.close(False, -2 * EVENT_TRAIL_S)  # so that the next round finds no trace of it

    def one_round() -> list[float]:
        # Copies, since the index remembers the last prompt that it has looked up.
        same = Prompt.whole(Layout(bytes(bytearray(packed))))
        next_turn = Prompt.whole(Layout(packed + pack_tokens(tokens[:TURN_TOKENS])))
        calls = [
            lambda: orjson.loads(text),
            lambda: index.match(same, caches, 0.0),
            lambda: index.match(Prompt.whole(Layout(pack_tokens(tokens))), caches, 0.0),
            lambda: serve(next_turn),
        ]
        return list(map(_time_us, calls))

    rounds = [one_round() for _ in range(101)]
    return Match(*map(statistics.median, zip(*rounds, strict=True)))


def _time_us(call: Callable[[], object]) -> float:
    start = time.process_time_ns()
    call()
    return (time.process_time_ns() - start) / 1000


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
    turn = result.matches["conversation"]
    rows.append(("A conversation's next turn, from match to reply", turn.request, turn.orjson))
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
    print_stalls()


if __name__ == "__main__":
    main()
