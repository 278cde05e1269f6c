"""Reads bodies, and large ones in another process. A parser holds the GIL, so no thread would do.

Each message, in either direction, is two lengths, a pickle, and a body.
"""

import asyncio
import contextlib
import os
import pickle
import struct
import sys
from asyncio.subprocess import PIPE, Process
from pathlib import Path

from router.log import log
from router.protocol.errors import ApiError
from router.protocol.jsontext import count
from router.protocol.request import Caller, Request, read_request
from router.protocol.sketch import Sketch

PROCESSES = 2
# A larger body stays in pieces and is parsed in another process: either would hold up the loop.
WHOLE_BODY_BYTES = 1 << 20
# Each message or part takes some microseconds to outline.
MAX_OBJECTS_HERE = 2048
_LENGTHS = struct.Struct("<QQ")
_PIECE_BYTES = 1 << 18

Answer = tuple[Request | ApiError, list[bytes]]


class Readers:
    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(PROCESSES)
        self._idle: list[Process] = []
        self._calls: set[asyncio.Task[Answer]] = set()

    async def close(self) -> None:
        await asyncio.gather(*self._calls, return_exceptions=True)
        while self._idle:
            await _stop(self._idle.pop())

    async def read(
        self, path: str, body: list[bytes], caller: Caller
    ) -> tuple[Request, list[bytes]]:
        """The request, and its body if that was edited. Raises ApiError."""
        if is_quick_to_read(body):
            request = read_request(path, b"".join(body), caller)
            return request, [request.edited_body] if request.edited_body else []
        return await self._read_elsewhere(path, body, caller)

    async def sketch(self, path: str, body: list[bytes]) -> Sketch | None:
        """Of a body that has been read and edited before. Raises ApiError."""
        if is_quick_to_read(body):
            return _sketched(path, b"".join(body)).sketch
        return (await self._read_elsewhere(path, body, None))[0].sketch

    async def _read_elsewhere(
        self, path: str, body: list[bytes], caller: Caller | None
    ) -> tuple[Request, list[bytes]]:
        """With no caller, it is sketched."""
        await self._slots.acquire()
        # Once begun it runs to its end, or the process would be left in the middle of a message.
        call = asyncio.create_task(self._call(pickle.dumps((path, caller)), body))
        self._calls.add(call)
        call.add_done_callback(self._calls.remove)
        result, edited = await asyncio.shield(call)
        if isinstance(result, ApiError):
            raise result
        return result, edited

    async def _call(self, question: bytes, body: list[bytes]) -> Answer:
        process = None
        try:
            while self._idle and self._idle[-1].returncode is not None:
                await _stop(self._idle.pop())
            process = self._idle.pop() if self._idle else await _start()
            answer = await _converse(process, question, body)
            self._idle.append(process)
            return answer
        except (OSError, EOFError, RuntimeError) as error:
            # Whatever ended it, such as a lack of memory, would do the same to the router.
            log.warning(
                "The body reader failed (%s); its request is refused.", type(error).__name__
            )
            if process:
                await _stop(process)
            message = "The router's process that read this body has ended. Try again."
            return ApiError(503, "reader_failed", message).with_header("Retry-After", 1), []
        finally:
            self._slots.release()


def is_quick_to_read(body: list[bytes]) -> bool:
    return sum(map(len, body)) <= WHOLE_BODY_BYTES and not _has_many_values(b"".join(body))


def _sketched(path: str, body: bytes) -> Request:
    request = read_request(path, body, Caller(0, may_steer_engines=True))
    request.make_sketch(request.fields)
    request.drop_body()
    return request


def _has_many_values(text: bytes) -> bool:
    if len(text) <= 8 * MAX_OBJECTS_HERE:
        return False
    return count(text, b"{[") > MAX_OBJECTS_HERE or count(text, b'"') > 16 * MAX_OBJECTS_HERE


async def _start() -> Process:
    command, root = (sys.executable, "-m", __name__), Path(__file__).parents[2]
    return await asyncio.create_subprocess_exec(
        *command, stdin=PIPE, stdout=PIPE, limit=_PIECE_BYTES, cwd=root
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
    process.stdin.write(_LENGTHS.pack(len(question), sum(map(len, pieces))) + question)
    for piece in pieces:
        process.stdin.write(piece)
        await process.stdin.drain()
        await asyncio.sleep(0)
    pickle_bytes, left = _LENGTHS.unpack(await process.stdout.readexactly(_LENGTHS.size))
    result = pickle.loads(await process.stdout.readexactly(pickle_bytes))
    edited = []
    while left:
        edited.append(await process.stdout.readexactly(min(left, _PIECE_BYTES)))
        left -= len(edited[-1])
    return result, edited


def main() -> None:
    # It outlasts a Ctrl-C, for the drain, and ends with its input. In a session of its own, Linux
    # would give it half of the core whatever its niceness.
    os.setpgid(0, 0)
    os.nice(10)  # where it shares a core with the router, open streams come first
    source, sink = sys.stdin.buffer, sys.stdout.buffer
    while len(lengths := source.read(_LENGTHS.size)) == _LENGTHS.size:
        pickle_bytes, body_bytes = _LENGTHS.unpack(lengths)
        path, caller = pickle.loads(source.read(pickle_bytes))
        result: Request | ApiError
        edited = b""
        try:
            if caller:
                result = read_request(path, source.read(body_bytes), caller)
                edited = result.edited_body or b""
                result.detach()
            else:
                result = _sketched(path, source.read(body_bytes))
        except ApiError as error:
            result = error.with_traceback(None)
        pickled = pickle.dumps(result)
        sink.writelines([_LENGTHS.pack(len(pickled), len(edited)), pickled, edited])
        sink.flush()


if __name__ == "__main__":
    main()
