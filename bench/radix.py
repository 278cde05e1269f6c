"""Measures the index for SGLang's pages of one token: `python -m bench.radix`.

The events come from a model of its radix cache. Times are CPU time.
"""

import random
import time
import tracemalloc
from collections.abc import Iterator

from bench.rig.report import print_table
from router.cache.backend import BackendCache
from router.cache.events import BlockStored
from router.cache.index import CacheIndex
from router.engines.sglang import decode_batch
from tests.support.radix import RadixCache

CAPACITY_TOKENS = 512_000
VOCABULARY = 150_000


def _batches(engine: RadixCache) -> Iterator[bytes]:
    """Three cachefuls of conversations, shaped like those of `bench.index`."""
    rng, stored = random.Random(0), 0
    systems = [rng.choices(range(VOCABULARY), k=1024) for _ in range(4)]
    recent = systems[:]
    while stored < 3 * CAPACITY_TOKENS:
        earlier = rng.choice(recent[-64:])
        if len(earlier) > 4096 or rng.random() < 0.5:
            earlier = rng.choice(systems)
        # A chat template seldom spells a reply in all of the tokens that were generated.
        tokens = earlier[: len(earlier) - rng.randint(0, 20)]
        for least, most in (128, 1920), (64, 448):  # the prompt, and then the reply
            tokens = tokens + rng.choices(range(VOCABULARY), k=rng.randint(least, most))
            hit, batch = engine.serve(tokens)
            stored += len(tokens) - hit
            yield batch
        recent.append(tokens)


def _follow(batches: list[bytes], is_radix: bool) -> BackendCache:
    cache = CacheIndex().add_backend()
    cache.is_radix, cache.capacity_blocks = is_radix, CAPACITY_TOKENS
    cache.reset()
    for batch in batches:
        cache.apply(decode_batch(batch), 0.0)
    return cache


def main() -> None:
    engine, rows = RadixCache(CAPACITY_TOKENS), []
    batches = list(_batches(engine))
    for name, is_radix in ("For radix caches", True), ("For vLLM's blocks", False):
        started = time.process_time()
        _follow(batches, is_radix)
        token_us = 1e6 * (time.process_time() - started) / (3 * CAPACITY_TOKENS)
        tracemalloc.start()
        cache = _follow(batches, is_radix)
        token_bytes = tracemalloc.get_traced_memory()[0] / engine.held
        tracemalloc.stop()
        if +cache.skipped or cache.table.blocks != engine.held:
            raise RuntimeError(f"the index holds {cache.table.blocks} of {engine.held} tokens")
        stray = BlockStored([1], 2, [3], 1)
        started = time.process_time()
        cache.apply([stray], 0.0)
        search_ms = 1000 * (time.process_time() - started)
        rows.append(
            [
                name,
                f"{token_bytes:.1f} B",
                f"{16 * token_bytes:,.0f} B",
                f"{token_us:.2f} µs",
                f"{search_ms:.2f} ms",
            ]
        )
    print_table(
        [
            "Table",
            "Memory per token",
            "Per 16 tokens",
            "To store and evict a token",
            "An unknown parent",
        ],
        rows,
    )


if __name__ == "__main__":
    main()
