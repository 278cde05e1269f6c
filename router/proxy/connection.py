"""A client's connection: httptools parses its requests, and one task answers them in turn."""

import asyncio
import contextlib
import fcntl
import socket
import ssl
import struct
import termios
from collections import deque
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import cast

import httptools
from multidict import CIMultiDict

from router.protocol.errors import ApiError
from router.proxy.exchange import Exchange, reply_head
from router.routing.intake import PROGRESS_BYTES

MAX_HEADER_BYTES, MAX_HEADERS = 32768, 128
# Closing on a client that is still sending would reset it before it has read its refusal.
LINGER_S = 10.0
_MAX_FRAMING_BYTES = 1 << 18  # in a row with no body, which the parser may be holding
_READ_AHEAD_BYTES = 1 << 19
_LAST_WORDS_S = 0.05


class Connection(asyncio.Protocol):
    def __init__(
        self,
        answer: Callable[[Exchange], Awaitable[None]],
        may_stay: Callable[[], bool],  # asked as a reply's headers are written
        count_refusal: Callable[[str], None],
        everyone: set["Connection"],
    ) -> None:
        self.may_stay = may_stay
        self.transport: asyncio.Transport | None = None
        self.write: Callable[[bytes], None] = _discard
        self.may_write = False
        self.active_at = monotonic()
        self.headers_since: float | None = self.active_at
        self.exchange: Exchange | None = None  # the one being answered
        self._answer = answer
        self._count_refusal = count_refusal
        self._everyone = everyone
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._target, self._headers = b"", CIMultiDict[str]()
        self._arriving: Exchange | None = None  # the one whose body is being parsed
        self._waiting: deque[Exchange] = deque()
        self._next: asyncio.Future[None] | None = None
        self._room: asyncio.Future[None] | None = None
        self._successor: asyncio.Protocol | None = None  # after an upgrade
        self._for_successor = b""
        self._is_reading = True
        self._received_bytes = self._framing_bytes = 0
        self._unsent = (0, 0)
        self._unsent_since = 0.0

    def open(self, accepted: socket.socket, tls: ssl.SSLContext | None) -> None:
        def tidy(task: asyncio.Task[None]) -> None:
            if self in self._everyone and not self.transport:  # it left, or does not speak TLS
                accepted.close()
                self._everyone.remove(self)
                self._parser = None

        self._everyone.add(self)
        self.task = asyncio.create_task(self._serve(accepted, tls))
        self.task.add_done_callback(tidy)

    async def _serve(self, accepted: socket.socket, tls: ssl.SSLContext | None) -> None:
        loop, waiting = asyncio.get_running_loop(), self._waiting
        # A task would keep its cancellation, whose frames refer to the last request.
        with contextlib.suppress(asyncio.CancelledError, OSError, ApiError):
            await loop.connect_accepted_socket(lambda: self, accepted, ssl=tls)
            while self.transport:
                if not waiting:
                    self._next = loop.create_future()
                    await self._next
                exchange = self.exchange = waiting.popleft()
                if not self._is_reading:
                    self.resume_reading()
                await self._answer(exchange)
                self.exchange, self.active_at = None, monotonic()
                self.headers_since = self.headers_since and self.active_at
                if not exchange.keeps_alive:
                    await self._linger(exchange)
                    break
                del exchange
                if waiting or not self.may_write:
                    await self.drain()
                    await asyncio.sleep(0)
        if self.transport:
            self.transport.close()

    async def _linger(self, exchange: Exchange) -> None:
        if self.transport and not exchange.is_complete:
            async with asyncio.timeout(LINGER_S):
                async for _ in exchange.pieces():
                    pass

    async def drain(self) -> None:
        """Waits for a slow client. Raises ConnectionError."""
        while not self.may_write:
            if not self.transport:
                raise ConnectionResetError
            self._room = asyncio.get_running_loop().create_future()
            await self._room

    def resume_reading(self) -> None:
        if self.transport and not self._is_reading and len(self._waiting) <= 1:
            self._is_reading = True
            self.transport.resume_reading()

    def switch(self, exchange: Exchange, successor: asyncio.Protocol) -> None:
        """Gives another protocol the request for an upgrade, and all that follows it."""
        if not self.transport:
            raise ConnectionResetError
        self._successor = successor
        successor.connection_made(self.transport)
        successor.data_received(exchange.head() + self._for_successor)
        self.resume_reading()

    # What the transport calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.write, self.may_write = self.transport.write, True

    def data_received(self, data: bytes) -> None:
        self._received_bytes += len(data)
        if self._received_bytes >= PROGRESS_BYTES:
            self._received_bytes, self.active_at = 0, monotonic()
        if self._successor:
            self._successor.data_received(data)
            return
        self._parse(data)
        is_ahead = self._arriving and self._arriving.unread_bytes > _READ_AHEAD_BYTES
        if (is_ahead or len(self._waiting) > 1) and self.transport and self._is_reading:
            self._is_reading = False
            self.transport.pause_reading()

    def _parse(self, data: bytes) -> None:
        while self._parser:
            self._framing_bytes += len(data)
            try:
                self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._upgrade(data[upgrade.args[0] :])
                continue
            except httptools.HttpParserCallbackError:
                self._reject("its target or headers are too long, or its target is not ASCII")
            except httptools.HttpParserError as error:  # whose text may quote a key
                self._reject(type(error).__name__)
            if self._framing_bytes > _MAX_FRAMING_BYTES:
                self._reject("its headers are too long")
            return
        self._for_successor = (self._for_successor + data)[:MAX_HEADER_BYTES]

    def _upgrade(self, rest: bytes) -> bytes:
        """Returns what is left to parse. The parser has skipped any body."""
        exchange, self._arriving = self._arriving, None
        assert exchange
        protocol = exchange.headers.get("Upgrade", "").lower()
        if exchange.method == "CONNECT" or (exchange.method, protocol) == ("GET", "websocket"):
            self._parser, exchange.keeps_alive = None, False
            exchange.complete()
            self._queue(exchange)
            return rest
        # Java's client offers HTTP/2 with every request. It is read again, without the offer.
        exchange.headers.popall("Upgrade", None)
        self._parser = httptools.HttpRequestParser(self)
        return exchange.head() + rest

    def _reject(self, why: str) -> None:
        arriving, self._arriving, self._parser = self._arriving, None, None
        self._framing_bytes, self.headers_since = 0, None
        if arriving and not arriving.is_upgrade:
            arriving.complete(is_broken=True)
        elif last := self._waiting[-1] if self._waiting else self.exchange:
            last.keeps_alive = False
        else:
            self._count_refusal("bad_http")
            self.close(ApiError(400, "bad_http", f"The request is not valid HTTP ({why})."))

    def pause_writing(self) -> None:
        self.may_write = False
        if self._successor:
            self._successor.pause_writing()

    def resume_writing(self) -> None:
        self.may_write, self._unsent = True, (0, 0)
        if self._successor:
            self._successor.resume_writing()
        if self._room and not self._room.done():
            self._room.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.transport, self.write, self.may_write = None, _discard, False
        self._everyone.discard(self)
        if self._successor:
            self._successor.connection_lost(exc)
        if not (self.exchange and self.exchange.has_ended):  # else it would count as abandoned
            self.task.cancel()
        # These refer to this.
        self._parser = self._successor = self._arriving = self.exchange = None
        self._waiting.clear()

    # What the parser calls.

    def on_message_begin(self) -> None:
        self.headers_since = self.active_at = self.headers_since or monotonic()

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(name) + len(value) > MAX_HEADER_BYTES:
            raise ValueError
        if not self._arriving:  # else it is a trailer
            self._headers.add(name.decode(), value.decode("utf-8", "surrogateescape").rstrip(" \t"))

    def on_headers_complete(self) -> None:
        assert self._parser
        if len(self._headers) > MAX_HEADERS or len(self._target) > MAX_HEADER_BYTES:
            raise ValueError
        exchange = self._arriving = Exchange(self, self._parser, self._target, self._headers)
        self._target, self._headers = b"", CIMultiDict()
        self.headers_since, self._framing_bytes = None, 0
        if not exchange.is_upgrade:
            self._queue(exchange)

    def _queue(self, exchange: Exchange) -> None:
        self._waiting.append(exchange)
        if self._next and not self._next.done():
            self._next.set_result(None)

    def on_body(self, piece: bytes) -> None:
        assert self._arriving
        self._framing_bytes = 0
        self._arriving.add(piece)

    def on_message_complete(self) -> None:
        if self._arriving and not self._arriving.is_upgrade:
            self._arriving.complete()
            self._arriving = None

    # What the listener calls.

    def idle_s(self, now: float) -> float:
        """For how long it has been the client's turn, with next to nothing sent."""
        is_our_turn = self._waiting or (self.exchange and self.exchange.is_complete)
        if is_our_turn or (self.transport and self.transport.get_write_buffer_size()):
            self.active_at = now
        return now - self.active_at

    def unread_s(self, now: float) -> float:
        """For how long the client has taken none of a reply that overflows the kernel's buffer."""
        ours = self.transport.get_write_buffer_size() if self.transport else 0
        unsent = (ours, self._queued_in_kernel() if ours else 0)
        if not ours or unsent != self._unsent:
            self._unsent, self._unsent_since = unsent, now
        return now - self._unsent_since

    def _queued_in_kernel(self) -> int:
        """Our own buffer moves only when a third of the kernel's, which is megabytes, is free."""
        assert self.transport
        with contextlib.suppress(OSError, ValueError, AttributeError):
            descriptor = self.transport.get_extra_info("socket").fileno()
            return int(struct.unpack("i", fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))[0])
        return 0

    def close(self, error: ApiError | None = None) -> None:
        """Frees the descriptor at once, whatever the client does."""
        self.headers_since = None
        if error and self.transport and not self.transport.is_closing():
            body = error.body("/")
            headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
            headers |= {"Connection": "close", **error.headers}
            self.write(reply_head(error.status, headers) + body)
        if self.transport:
            self.write = _discard
            self.transport.close()
        asyncio.get_running_loop().call_later(_LAST_WORDS_S, self.abort)

    def abort(self) -> None:
        if self.transport:
            self.transport.abort()
        elif self in self._everyone:
            self.task.cancel()

    def reset(self) -> None:
        """The kernel drops what it has not sent, and the client gets an error."""
        if self.transport:
            with contextlib.suppress(OSError, AttributeError):  # it has just closed
                no_linger = (socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self.transport.get_extra_info("socket").setsockopt(*no_linger)
            self.transport.abort()


def _discard(data: bytes) -> None:
    """For a client that has left."""
