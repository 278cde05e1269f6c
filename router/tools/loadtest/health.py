"""Times backends' `/health`, which shows when an engine's API process is starved."""

import asyncio
import itertools
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import aiohttp

from router.tools.loadtest.client import open_session
from router.tools.loadtest.loops import open_loop

_INTERVAL_S = 0.1
_TIMEOUT_S = 10.0


@dataclass(slots=True)
class Probes:
    times_s: list[float] = field(default_factory=list)
    failures: int = 0


async def probe_health(results: Mapping[str, Probes], start: float, end: float) -> None:
    """Fills in each backend's probes. They keep to a schedule, so a stall weighs as it lasts."""
    if not results:
        return
    async with open_session() as session:

        async def probe_all(due: float) -> None:
            await asyncio.gather(*(_probe(session, *item) for item in results.items()))

        await open_loop(probe_all, start, itertools.count(0, _INTERVAL_S), end)


async def _probe(session: aiohttp.ClientSession, backend: str, probes: Probes) -> None:
    started = time.perf_counter()
    url = f"{backend}/health"
    try:
        async with asyncio.timeout(_TIMEOUT_S), session.get(url, allow_redirects=False) as reply:
            await reply.read()
            probes.failures += reply.status != 200
    except TimeoutError:
        probes.failures += 1
    except aiohttp.ClientError:
        # How quickly a connection is refused says nothing about the backend's speed.
        probes.failures += 1
        return
    probes.times_s.append(time.perf_counter() - started)
