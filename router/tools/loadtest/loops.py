"""Closed and open loops. An open loop keeps to its schedule however slow the replies are."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from random import Random

# Keeps clients from spinning on a target that refuses at once.
_PAUSE_AFTER_ERROR_S = 0.1
# A tester that cannot keep up with a rate stops this long after the step should have ended.
_OVERRUN_S = 1.0


async def closed_loop(send: Callable[[None], Awaitable[bool]], clients: int, end: float) -> None:
    """`send` says whether it succeeded. Returns once the last request has ended."""

    async def client() -> None:
        while time.perf_counter() < end:
            if not await send(None):
                await asyncio.sleep(_PAUSE_AFTER_ERROR_S)

    async with asyncio.TaskGroup() as tasks:
        for _ in range(clients):
            tasks.create_task(client())


async def open_loop(
    send: Callable[[float], Awaitable[object]], start: float, offsets_s: Iterable[float], end: float
) -> None:
    """Calls `send` at each offset, with the time at which it was due."""

    async def arrive(due: float) -> None:
        await send(due)

    async with asyncio.TaskGroup() as tasks:
        for offset_s in offsets_s:
            due = start + offset_s
            if due >= end or time.perf_counter() >= end + _OVERRUN_S:
                break
            await asyncio.sleep(due - time.perf_counter())
            tasks.create_task(arrive(due))


def poisson_offsets(rate: float, seed: int) -> Iterator[float]:
    # Seeded apart from the workload, so that gaps and prompt lengths are independent.
    random = Random(f"arrivals {seed}")
    offset_s = 0.0
    while True:
        offset_s += random.expovariate(rate)
        yield offset_s
