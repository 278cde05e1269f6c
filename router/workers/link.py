"""Calls between the main process and a worker, over a pair of sockets that only they hold.

The messages of one turn of the loop go as one pickle, so a busy process pays less for each.
"""

import asyncio
import contextlib
import itertools
import pickle
import socket
from typing import Any, cast

from router.garbage import drop_tracebacks
from router.protocol.errors import ApiError
from router.proxy.listener import internal_error
from router.proxy.relay import AbortedError

_NOTE, _CALL, _CANCEL, _RESULT, _ERROR = range(5)
_LENGTH_BYTES = 8


class Link(asyncio.Protocol):
    """Runs the methods of `served` for the other side. A cancellation or an error crosses too."""

    def __init__(self, served: object) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed = asyncio.Event()
        self._served = served
        self._transport: asyncio.Transport | None = None
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._outbox: list[tuple[Any, ...]] = []
        self._inbox = bytearray()
        self._has_room = asyncio.Event()
        self._has_room.set()

    async def open(self, end: socket.socket) -> None:
        await self._loop.connect_accepted_socket(lambda: self, end)

    def close(self) -> None:
        if self._transport:
            self._transport.abort()

    def notify(self, method: str, *arguments: object) -> None:
        """For a plain method. It runs in order, and before any call that is made later."""
        self._send((_NOTE, 0, method, arguments))

    async def call(self, method: str, *arguments: object) -> Any:
        """For a coroutine. Raises what that does, or ConnectionError."""
        if not self._transport:
            raise ConnectionResetError
        number = next(self._numbers)
        self._calls[number] = self._loop.create_future()
        self._send((_CALL, number, method, arguments))
        del arguments  # a stream would keep its body
        try:
            return await self._calls[number]
        except asyncio.CancelledError:
            self._send((_CANCEL, number, "", ()))
            raise
        finally:
            del self._calls[number]

    async def drain(self) -> None:
        """Between the pieces of something large."""
        await asyncio.sleep(0)
        await self._has_room.wait()

    def _send(self, message: tuple[Any, ...]) -> None:
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox.append(message)

    def _flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if self._transport:
            pickled = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
            self._transport.write(len(pickled).to_bytes(_LENGTH_BYTES) + pickled)

    async def _serve(self, number: int, method: str, arguments: tuple[object, ...]) -> None:
        try:
            self._send((_RESULT, number, "", await getattr(self._served, method)(*arguments)))
        except (ApiError, OSError, AbortedError) as error:
            drop_tracebacks(error)
            self._send((_ERROR, number, "", error))
        except asyncio.CancelledError:
            pass  # the task would keep it, and with it the frames that have the body
        except Exception as error:
            self._send((_ERROR, number, "", internal_error(error)))
        finally:
            self._tasks.pop(number, None)

    def _receive(self, kind: int, number: int, method: str, value: Any) -> None:
        if kind == _CALL:
            self._tasks[number] = self._loop.create_task(self._serve(number, method, value))
        elif kind == _NOTE:
            getattr(self._served, method)(*value)
        elif kind == _CANCEL:
            if task := self._tasks.pop(number, None):
                task.cancel()
        elif (call := self._calls.get(number)) and not call.done():
            (call.set_result if kind == _RESULT else call.set_exception)(value)

    # What the transport calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        inbox = self._inbox
        inbox += data
        while len(inbox) >= (end := _LENGTH_BYTES + int.from_bytes(inbox[:_LENGTH_BYTES])):
            messages = pickle.loads(memoryview(inbox)[_LENGTH_BYTES:end])
            del inbox[:end]
            for message in messages:
                self._receive(*message)

    def pause_writing(self) -> None:
        self._has_room.clear()

    def resume_writing(self) -> None:
        self._has_room.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        while self._tasks:
            self._tasks.popitem()[1].cancel()
        for call in self._calls.values():
            with contextlib.suppress(asyncio.InvalidStateError):
                call.set_exception(ConnectionResetError())
        self._has_room.set()
        self.closed.set()


def hand_over(channel: socket.socket, connection: socket.socket) -> None:
    """Gives the other process the connection. Raises OSError, and then keeps it."""
    socket.send_fds(channel, [b"."], [connection.fileno()])
    connection.close()


def take_over(channel: socket.socket) -> socket.socket:
    """Raises OSError."""
    if not (descriptors := socket.recv_fds(channel, 1, 1)[1]):
        raise ConnectionResetError
    connection = socket.socket(fileno=descriptors[0])
    connection.set_inheritable(False)
    return connection
