"""Repeating and ending background tasks."""

import asyncio
from collections.abc import Callable, Collection

from router.log import log_bug


async def every(seconds: float, *steps: Callable[[], None]) -> None:
    """A step that fails stops neither the others nor its own next turn, and is logged once."""
    logged: set[tuple[Callable[[], None], type]] = set()
    while True:
        await asyncio.sleep(seconds)
        for step in steps:
            try:
                step()
            except Exception as bug:
                if (step, type(bug)) not in logged:
                    logged.add((step, type(bug)))
                    log_bug(bug, "A background task")


async def cancel_all(tasks: Collection[asyncio.Task[object]]) -> None:
    """Returns once they have ended, whatever they raised."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
