"""Ending background tasks."""

import asyncio
from collections.abc import Collection


async def cancel_all(tasks: Collection[asyncio.Task[object]]) -> None:
    """Returns once they have ended, whatever they raised."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
