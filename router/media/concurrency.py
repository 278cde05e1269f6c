"""How loads share the work, the threads and a limited number of slots."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar, TypeVarTuple

from router.media.errors import TOO_BUSY, MediaError
from router.tasks import cancel_all

QUEUE_TIMEOUT_S = 15.0

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class SharedLoads(Generic[Result]):
    """Callers with one key share one load, which is cancelled when the last of them leaves."""

    def __init__(self) -> None:
        self._loads: dict[bytes, asyncio.Task[Result]] = {}
        self._callers: Counter[asyncio.Task[Result]] = Counter()

    async def run(self, key: bytes, start: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        load = self._loads.get(key)
        if load is None or load.done():
            load = self._loads[key] = asyncio.create_task(start())
            load.add_done_callback(_mark_seen)
        self._callers[load] += 1
        try:
            await asyncio.wait([load])
        finally:
            self._callers[load] -= 1
            if self._callers[load] == 0:
                del self._callers[load]
                self.stop_sharing(key, load)
                load.cancel()
        if load.cancelled():
            raise MediaError("was not loaded, because the router is shutting down", 429)
        return load.result()

    def stop_sharing(self, key: bytes, load: asyncio.Task[Any] | None) -> None:
        if self._loads.get(key) is load:
            self._loads.pop(key, None)

    async def close(self) -> None:
        await cancel_all(self._callers)


class Workers:
    """A few threads for work that must not run on the event loop."""

    def __init__(self, threads: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix=name)
        # Jobs wait here, since the pool's own queue keeps the data of those that were cancelled.
        self._idle = asyncio.Semaphore(threads)

    async def run(self, job: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        await self._idle.acquire()
        try:
            future = asyncio.get_running_loop().run_in_executor(self._pool, job, *arguments)
        except RuntimeError:  # closed
            self._idle.release()
            raise
        future.add_done_callback(lambda _: self._idle.release())
        future.add_done_callback(_mark_seen)
        await asyncio.wait([future])  # if cancelled, the thread stays taken until the job ends
        return future.result()

    async def close(self) -> None:
        await asyncio.to_thread(self._pool.shutdown)


@contextlib.asynccontextmanager
async def slot(slots: asyncio.Semaphore) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(QUEUE_TIMEOUT_S):
            await slots.acquire()
    except TimeoutError:
        raise MediaError(TOO_BUSY, 429) from None
    try:
        yield
    finally:
        slots.release()


def _mark_seen(future: asyncio.Future[Any]) -> None:
    """Otherwise asyncio logs an error whose callers have all gone."""
    if not future.cancelled():
        future.exception()
