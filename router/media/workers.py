"""A few threads for work that must not run on the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class Workers:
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
        future.add_done_callback(self._finished)
        await asyncio.wait([future])  # if cancelled, the thread stays taken until the job ends
        return future.result()

    def _finished(self, future: asyncio.Future[Result]) -> None:
        self._idle.release()
        future.exception()  # seen, even if its caller has gone

    async def close(self) -> None:
        await asyncio.to_thread(self._pool.shutdown)
