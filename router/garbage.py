"""Collects garbage by the clock, so that each pause is short.

Python collects when objects grow in number. In a router they only turn over, so all of them would
be young by then, and any collection would walk every open stream.
"""

import asyncio
import contextlib
import gc
from collections.abc import AsyncIterator

from router.tasks import cancel_all, every

YOUNG_EVERY_S = 0.1
# A request leaves no cycles, so a full collection is only for what an unusual error may leave.
# It takes 50 µs for each open stream, which has a task. So a busy router puts it off.
FULL_EVERY_S, MAX_FULL_TASKS, MAX_PUT_OFF = 60.0, 250, 60


def collect_young() -> None:
    gc.collect(1)


async def _collect_all_rarely() -> None:
    while True:
        for _ in range(MAX_PUT_OFF):
            await asyncio.sleep(FULL_EVERY_S)
            if len(asyncio.all_tasks()) <= MAX_FULL_TASKS:
                break
        gc.collect()


@contextlib.asynccontextmanager
async def collecting() -> AsyncIterator[None]:
    """For a process that has loaded all its modules."""
    gc.freeze()
    gc.disable()
    schedules = every(YOUNG_EVERY_S, collect_young), _collect_all_rarely()
    tasks = [asyncio.create_task(one) for one in schedules]
    try:
        yield
    finally:
        gc.enable()
        await cancel_all(tasks)


def drop_tracebacks(error: BaseException) -> None:
    """Of one that has been dealt with. Its frames may refer to it, and keep a body in a cycle."""
    chain: list[BaseException | None] = [error]
    while chain:
        if (one := chain.pop()) and one.__traceback__:
            one.__traceback__ = None
            chain += one.__cause__, one.__context__
            chain += one.exceptions if isinstance(one, BaseExceptionGroup) else ()
