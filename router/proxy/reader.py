"""Reads a body into a `Request`: a small one here, a large one in a worker process."""

import asyncio
import contextlib
import pickle
import sys
from asyncio.subprocess import PIPE, Process
from pathlib import Path

import router
from router.fleet.notices import log
from router.protocol.apis import FORM_PASS_THROUGH
from router.protocol.errors import ApiError
from router.protocol.request import Caller, Request, read_request
from router.protocol.spelling import count
from router.proxy import worker
from router.proxy.body import WHOLE_BODY_BYTES, Body
from router.proxy.form import read_form

WORKERS = 2
# Each message or part takes some microseconds to outline.
MAX_OBJECTS_HERE = 2048
_ALWAYS_HERE_BYTES = 8 * MAX_OBJECTS_HERE
_PIECE_BYTES = 1 << 18

Answer = tuple[Request | ApiError, list[bytes]]


class Reader:
    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(WORKERS)
        self._idle: list[Process] = []
        self._errands: set[asyncio.Task[Answer]] = set()

    async def close(self) -> None:
        await asyncio.gather(*self._errands, return_exceptions=True)
        while self._idle:
            await _stop(self._idle.pop())

    async def read(self, path: str, body: Body, caller: Caller) -> Request:
        """Puts an edited body in the original's place. Raises ApiError."""
        if path in FORM_PASS_THROUGH:
            return await read_form(path, body.pieces, caller)
        if _is_slow_to_read(body):
            result, edited = await self._ask_worker(path, body, caller)
            if isinstance(result, ApiError):
                raise result
        else:
            result = read_request(path, b"".join(body.pieces), caller)
            edited = [result.edited_body] if result.edited_body else []
        if edited:
            body.replace(edited)
        return result

    async def _ask_worker(self, path: str, body: Body, caller: Caller) -> Answer:
        await self._slots.acquire()
        # Once begun it runs to its end, or the worker would be left in the middle of a message.
        errand = asyncio.create_task(self._errand(pickle.dumps((path, caller)), body.pieces))
        self._errands.add(errand)
        errand.add_done_callback(self._errand_done)
        try:
            return await asyncio.shield(errand)
        except (OSError, EOFError, RuntimeError) as error:
            # Whatever ended it, such as a lack of memory, would do the same to the router.
            log.warning(
                "The body worker failed (%s); its request is refused.", type(error).__name__
            )
            message = "The router's process that read this body has ended. Try again."
            raise ApiError(503, "reader_failed", message).with_header("Retry-After", 1) from None

    def _errand_done(self, errand: asyncio.Task[Answer]) -> None:
        self._errands.remove(errand)
        self._slots.release()
        if not errand.cancelled():
            errand.exception()  # its client may have left

    async def _errand(self, question: bytes, pieces: list[bytes]) -> Answer:
        while self._idle and self._idle[-1].returncode is not None:
            await _stop(self._idle.pop())
        process = self._idle.pop() if self._idle else await _start()
        try:
            answer = await _converse(process, question, pieces)
        except BaseException:
            await _stop(process)
            raise
        self._idle.append(process)
        return answer


def _is_slow_to_read(body: Body) -> bool:
    if body.size > WHOLE_BODY_BYTES:
        return True
    if body.size <= _ALWAYS_HERE_BYTES:
        return False
    text = b"".join(body.pieces)
    return count(text, b"{[") > MAX_OBJECTS_HERE or count(text, b'"') > 16 * MAX_OBJECTS_HERE


async def _start() -> Process:
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", worker.__name__),
        stdin=PIPE,
        stdout=PIPE,
        limit=_PIECE_BYTES,
        cwd=Path(router.__file__).parent.parent,
    )


async def _stop(process: Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    await process.wait()
    assert process.stdin
    process.stdin.close()


async def _converse(process: Process, question: bytes, pieces: list[bytes]) -> Answer:
    assert process.stdin
    assert process.stdout
    process.stdin.write(worker.LENGTHS.pack(len(question), sum(map(len, pieces))) + question)
    for piece in pieces:
        process.stdin.write(piece)
        await process.stdin.drain()
        await asyncio.sleep(0)
    pickle_bytes, left = worker.LENGTHS.unpack(
        await process.stdout.readexactly(worker.LENGTHS.size)
    )
    result = pickle.loads(await process.stdout.readexactly(pickle_bytes))
    edited = []
    while left:
        edited.append(await process.stdout.readexactly(min(left, _PIECE_BYTES)))
        left -= len(edited[-1])
    return result, edited
