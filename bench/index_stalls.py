"""The longest that the index holds up the event loop: `python -m bench.index_stalls`.

Each fleet is built in a process of its own, which takes up to 3 GB. Times are CPU time.
"""

import asyncio
import gc
import multiprocessing
import random
import resource
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import msgpack
import zmq

from bench.index_traffic import BLOCK, VOCABULARY, Traffic, offloaded, removed, salted, stored
from bench.rig.report import print_table, progress
from router import garbage
from router.cache.backend import BackendCache
from router.cache.index import CacheIndex
from router.engines import vllm
from router.engines.base import EventSource
from router.fleet.inbox import event_context
from router.fleet.subscriber import END_OF_REPLAY, StreamStatus, Subscriber

# Backends, and the blocks of each on the GPU and in the tier.
FLEETS = {
    "256 backends": (256, 40_000, 0),
    "256 with tiers": (256, 10_000, 39_000),
    "One large tier": (1, 250_000, 2_000_000),
}
REPLAY_BATCHES, LONG_PROMPT_TOKENS = 10_000, 131_072
_CLEARED = msgpack.packb([0.0, [{"type": "AllBlocksCleared"}], 0])


class Longest(defaultdict[str, float]):
    """Milliseconds, by what was done."""

    def time(self, name: str, call: Callable[..., Any], *arguments: Any) -> Any:
        started = time.thread_time()
        result = call(*arguments)
        self[name] = max(self[name], 1000 * (time.thread_time() - started))
        return result


def measure(backends: int, gpu_blocks: int, tier_blocks: int) -> dict[str, str]:
    traffic, longest, index = Traffic(gpu_blocks, tier_blocks), Longest(float), CacheIndex()
    frames = traffic.frames(int(max(gpu_blocks, tier_blocks) * (1.2 if backends > 1 else 1.5)))
    replayed = _long_history()
    gc.collect()
    gc.freeze()
    gc.disable()
    before, collect_at = peak_bytes(), 0.0

    def apply(cache: BackendCache, frame: bytes) -> None:
        index.clock.mark()  # as if requests with late renders came all the time
        cache.apply(vllm.decode_batch(frame), 0.0)

    def tidy(name: str) -> None:
        while longest.time(name, index.tidy):
            pass

    caches = [index.add_backend() for _ in range(backends)]
    for number, cache in enumerate(caches):
        cache.has_events, cache.capacity_blocks = True, gpu_blocks
        for frame in salted(frames, number):
            if time.thread_time() >= collect_at:
                longest.time("A collection of young garbage", garbage.collect_young)
                collect_at = time.thread_time() + garbage.YOUNG_EVERY_S
            longest.time("A batch, while the index grows and evicts", apply, cache, frame)
        if +cache.skipped or (cache.table.blocks, cache.cpu.blocks) != (gpu_blocks, tier_blocks):
            raise RuntimeError(
                f"the index holds {cache.table.blocks} and {cache.cpu.blocks} blocks"
            )
    blocks = backends * max(gpu_blocks, tier_blocks)
    size = (peak_bytes() - before) / blocks
    longest.time("A full garbage collection", gc.collect)
    longest["A replay of 10,000 batches"] = asyncio.run(_replay(index.add_backend(), replayed))
    late = index.add_backend()
    late.has_events = True
    for frame in [*replayed[1:-3], replayed[0]]:  # so the first is the parent of all that wait
        longest.time("Placing what a late router could not", apply, late, frame)
    tidy("Placing what a late router could not")
    longest.time("A reset of the GPU cache", apply, caches[0], _CLEARED)
    tidy("A reset of the GPU cache")
    longest.time("The removal of every backend at once", lambda: [one.reset() for one in caches])
    tidy("A step of freeing them")
    times = {name: f"{ms:.1f} ms" for name, ms in longest.items()}
    return {"Blocks": f"{blocks:,}", "Memory per block": f"{size:.0f} B", **times}


def _long_history() -> list[bytes]:
    """It ends with one long prompt, which is stored, offloaded and evicted in a batch each."""
    rng = random.Random(3)
    event = stored(rng, None, rng.choices(range(VOCABULARY), k=LONG_PROMPT_TOKENS))
    hashes = event["block_hashes"]
    last = [[event], offloaded(hashes), [removed([one], "GPU") for one in reversed(hashes)]]
    frames = Traffic(20_000, 40_000).frames(REPLAY_BATCHES * BLOCK)[: REPLAY_BATCHES - len(last)]
    return [*salted(frames, 999_999), *(msgpack.packb([0.0, events, 0]) for events in last)]


async def _replay(cache: BackendCache, frames: list[bytes]) -> float:
    """The longest turn of the loop, while the router's own subscriber catches up."""
    context, status, longest_s = event_context(), StreamStatus(), 0.0
    with zmq.Context() as engine, engine.socket(zmq.PUB) as live, engine.socket(zmq.ROUTER) as old:
        old.sndhwm = 0
        ports = [one.bind_to_random_port("tcp://127.0.0.1") for one in (live, old)]

        def answer() -> None:
            client = old.recv_multipart()[0]
            for number, frame in enumerate(frames):
                old.send_multipart([client, b"", b"", number.to_bytes(8), frame])
            old.send_multipart([client, b"", b"", END_OF_REPLAY, b""])

        (thread := threading.Thread(target=answer)).start()
        source = EventSource(*(f"tcp://127.0.0.1:{port}" for port in ports))
        task = asyncio.create_task(
            Subscriber(context, vllm, source, cache, status).run(lambda: None)
        )
        while not status.is_live.is_set():
            started = time.thread_time()
            await asyncio.sleep(0)
            longest_s = max(longest_s, time.thread_time() - started)
        task.cancel()
        await asyncio.wait([task])
        thread.join()
    context.destroy(linger=0)
    if status.batches != len(frames):
        raise RuntimeError(f"{status.batches} of {len(frames)} batches were replayed")
    return 1000 * longest_s


def peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def print_stalls() -> None:
    columns = []
    for name, fleet in FLEETS.items():
        progress(name)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            columns.append(pool.submit(measure, *fleet).result())
    rows = [(name, *(column[name] for column in columns)) for name in columns[0]]
    print_table(["Longest call", *FLEETS], rows)


if __name__ == "__main__":
    print_stalls()
