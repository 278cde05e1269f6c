"""Loads in progress, which callers that want the same thing share.

A load ends with a pinned image. It keeps that pin until its last caller has taken one of its own,
so nothing is evicted in between. A load that every caller has left is cancelled.
"""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from router.media.errors import MediaError
from router.media.shelf import Image, Shelf
from router.tasks import cancel_all


@dataclass(slots=True)
class _Load:
    task: asyncio.Task[Image]
    callers: int = 0


class Loads:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._open: dict[bytes, _Load] = {}
        self._running: set[asyncio.Task[Image]] = set()

    async def share(self, key: bytes, start: Callable[[], Coroutine[Any, Any, Image]]) -> Image:
        load = self._open.get(key)
        if load is None or load.task.done():
            load = self._open[key] = _Load(asyncio.create_task(start()))
            self._running.add(load.task)
            load.task.add_done_callback(self._running.discard)
        load.callers += 1
        try:
            await asyncio.wait([load.task])
            if load.task.cancelled():
                raise MediaError("was not loaded, because the router is shutting down", 429)
            image = load.task.result()
            self._shelf.pin(image)
            return image
        finally:
            load.callers -= 1
            if load.callers == 0:
                self._end(key, load)

    def stop_sharing(self, key: bytes) -> None:
        """For a load to call on itself, once its result is too old for a new caller."""
        if key in self._open and self._open[key].task is asyncio.current_task():
            del self._open[key]

    def _end(self, key: bytes, load: _Load) -> None:
        if self._open.get(key) is load:
            del self._open[key]
        if load.task.cancel():
            load.task.add_done_callback(self._drop_pin)
        else:
            self._drop_pin(load.task)

    def _drop_pin(self, task: asyncio.Task[Image]) -> None:
        if not task.cancelled() and task.exception() is None:
            self._shelf.unpin(task.result())

    async def close(self) -> None:
        await cancel_all(self._running)
