"""Times a server's /health from a process of its own, which the benchmark's work cannot delay."""

import asyncio
import http.client
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager
from multiprocessing import get_context

from bench.rig.servers import BenchmarkError

PROBE_GAP_S = 0.005


@asynccontextmanager
async def health_prober(url: str) -> AsyncIterator[Callable[[float], asyncio.Future[list[float]]]]:
    """Yields a function that starts probing for so many seconds."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:

        def probe(seconds: float) -> asyncio.Future[list[float]]:
            return asyncio.wrap_future(process.submit(_probe, url, seconds))

        await probe(0.1)
        yield probe


def _probe(url: str, seconds: float) -> list[float]:
    """A stall also counts for each probe that would have been sent during it."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)
    connection.connect()
    ends_at, times = time.monotonic() + seconds, []
    while (began := time.monotonic()) < ends_at:
        connection.request("GET", "/health")
        reply = connection.getresponse()
        reply.read()
        if reply.status != 200:
            raise BenchmarkError(f"/health answered {reply.status}")
        took_s = time.monotonic() - began
        times += [took_s - n * PROBE_GAP_S for n in range(int(took_s / PROBE_GAP_S) + 1)]
        time.sleep(PROBE_GAP_S - took_s % PROBE_GAP_S)
    connection.close()
    return times
