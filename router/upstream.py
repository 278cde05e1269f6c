"""An HTTP/1.1 client with kept-alive connections, for engines and render servers.

aiohttp's `ClientSession` would add redirects, cookies and a task to each request, which take a
quarter of a relay's time, and it drops the header bytes that are not UTF-8.
"""

import asyncio
import errno
import functools
import socket
import ssl
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import cast

import httptools
from multidict import CIMultiDict, istr
from yarl import URL

# vLLM closes a connection that has been idle for 5 s, and a request sent just then is lost.
KEEP_ALIVE_S = 3.0
CONNECT_TIMEOUT_S = 3.0
# A host that loses power closes nothing. Its kernel is asked, since an engine may well be silent.
DEAD_HOST_S = 30
MAX_REPLY_BYTES = 16 << 20  # of one that the router reads itself: two million token ids
_READ_AHEAD_BYTES = 1 << 17
_WRITE_BYTES = _MAX_HEAD_BYTES = 1 << 20
# `istr` saves folding their case at each look-up.
_HOP_BY_HOP = [*map(istr, ("Keep-Alive", "Transfer-Encoding", "TE", "Trailer", "Upgrade"))]
_HOP_BY_HOP += map(istr, ("Proxy-Authorization", "Proxy-Connection"))
MAX_SUNK_BYTES = 16384  # of a piece that goes straight to a sink
# By the length of a whole chunk, the line that it begins with.
_SIZE_LINES = {len(x := b"%x\r\n" % size) + size + 2: x for size in range(2, 2048)}
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


# Takes one HTTP chunk and where its data begins, and says whether it has dealt with it.
Sink = Callable[[bytes, int], bool]


class UpstreamError(OSError):
    """Raised as such when the server breaks off the connection."""


class UnreachableError(UpstreamError):
    """Nothing was sent. Its text says why, and is fit for a client."""


class ShortageError(UpstreamError):
    """The router has no descriptor or memory for a connection, which is not the server's fault."""


class ReplyTooLargeError(UpstreamError):
    pass


class Connection(asyncio.Protocol):
    """Carries one request at a time. Once `send` has returned, it is that request's reply."""

    __slots__ = (
        *("_arrival", "_has_ended", "_heard_at", "_is_between_chunks", "_is_head", "_is_reusable"),
        *("_may_write", "_origin", "_parser", "_silence_s", "_sink", "_transport", "_unread"),
        *("_unread_bytes", "_unsent", "headers", "idle_since", "is_closed", "on_body", "status"),
    )

    def __init__(self, origin: "_Origin") -> None:
        self.status = 0
        self.headers: CIMultiDict[str] = CIMultiDict()
        self.idle_since = 0.0
        self.is_closed = False
        self._origin = origin
        self._unread: list[bytes] = []
        self.on_body = self._unread.append  # for the parser
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._unsent: deque[memoryview] = deque()
        self._may_write = self._has_ended = True
        self._is_head = self._is_reusable = self._is_between_chunks = False
        self._silence_s: float | None = None
        self._heard_at = 0.0
        self._sink: Sink | None = None
        self._unread_bytes = 0
        self._arrival: asyncio.Future[None] | None = None

    async def send(self, head: bytes, body: Sequence[bytes], silence_s: float | None) -> None:
        self.status, self.headers, self._has_ended = 0, CIMultiDict(), False
        self._is_head, self._silence_s = head.startswith(b"HEAD "), silence_s
        self._is_between_chunks = False
        if sum(map(len, body)) <= _WRITE_BYTES:
            # A system call leaves the CPU's caches cold. So the requests of one turn of the loop
            # are all routed before any is written, which saves a tenth of a busy router's time.
            self._origin.loop.call_soon(self._write, (head, *filter(None, body)))
        else:  # beside the read, since an engine may refuse a body before it has all of it
            self._unsent.extend(map(memoryview, (head, *body)))
            self._upload()
        while not self.status:
            await self._arrived()
        self._arrival = None

    @property
    def is_read(self) -> bool:
        return self._has_ended and not self._unread

    async def read(self, sink: Sink | None = None) -> bytes:
        """All that has arrived, or nothing at the end. Raises OSError.

        While it waits, pieces go straight to `sink`, until that declines one.
        """
        try:
            while not self._unread and not self._has_ended:
                self._sink = sink
                await self._arrived()
        finally:
            self._sink = self._arrival = None
        piece = b"".join(self._unread)
        if self._unread_bytes > _READ_AHEAD_BYTES and not self._transport.is_closing():
            self._transport.resume_reading()
        self._unread.clear()
        self._unread_bytes = 0
        return piece

    def release(self) -> None:
        """Call it once. It drops an unfinished reply's connection, which aborts the generation."""
        # A read that has yet to wake would take the next request's reply.
        is_busy = self._unsent or self._arrival
        if self.is_read and self._is_reusable and not (is_busy or self._origin.is_gone):
            self.idle_since = time.monotonic()
            self._origin.idle.append(self)
        else:
            self.close()

    def close(self) -> None:
        self.is_closed, self._sink = True, None
        self._unsent.clear()
        self._transport.abort()

    def _arrived(self) -> Awaitable[None]:
        if self.is_closed:
            raise UpstreamError
        self._arrival = self._origin.loop.create_future()
        return self._within(self._arrival, self._silence_s) if self._silence_s else self._arrival

    async def _within(self, arrival: asyncio.Future[None], silence_s: float) -> None:
        """What goes to the sink breaks a silence too."""
        self._heard_at = time.monotonic()
        while not arrival.done():
            if (left_s := self._heard_at + silence_s - time.monotonic()) <= 0:
                raise TimeoutError
            await asyncio.wait([arrival], timeout=left_s)

    def _wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def _write(self, pieces: Sequence[bytes]) -> None:
        if not self._transport.is_closing():
            self._transport.writelines(pieces)

    def _upload(self) -> None:
        """In turns, since a fast reader would never make the writes pause."""
        room = _WRITE_BYTES
        while self._unsent and self._may_write and room > 0 and not self._transport.is_closing():
            piece = self._unsent.popleft()
            if len(piece) > _WRITE_BYTES:
                self._unsent.appendleft(piece[_WRITE_BYTES:])
            self._transport.write(piece[:_WRITE_BYTES])
            room -= len(piece)
        if room <= 0:
            self._origin.loop.call_soon(self._upload)

    # What the transport calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._silence_s:
            self._heard_at = time.monotonic()
        # One whole chunk would leave the parser as it finds it.
        if (sink := self._sink) and self._is_between_chunks:
            line = _SIZE_LINES.get(len(data))
            if line and data.startswith(line) and sink(data, len(line)):
                return None
        return self._parse(data)

    def _parse(self, data: bytes) -> None:
        if self._has_ended or not self._parser:
            return self.close()  # nobody asked
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self.close()
        # Else the next chunk's size has begun.
        self._is_between_chunks &= data.endswith(b"\r\n")
        unread = self._unread
        if self._sink and 0 < len(piece := b"".join(unread)) <= MAX_SUNK_BYTES:
            chunk = chunked(piece)
            if self._sink(chunk, len(chunk) - len(piece) - 2):
                unread.clear()
                return self._wake() if self._has_ended else None
        self._sink = None
        self._unread_bytes += len(data)
        if not unread:
            if self.status:
                self._unread_bytes = 0
            elif self._unread_bytes > _MAX_HEAD_BYTES:
                return self.close()
        elif self._unread_bytes > _READ_AHEAD_BYTES:
            self._transport.pause_reading()
        return self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        is_framed = "Content-Length" in self.headers or "Transfer-Encoding" in self.headers
        if self.status and not (is_framed or exc or self.is_closed):
            self._has_ended = True
        self.is_closed, self._parser = True, None  # which refers to this
        self._unsent.clear()
        self._wake()

    def pause_writing(self) -> None:
        self._may_write = False

    def resume_writing(self) -> None:
        self._may_write = True
        self._upload()

    # What the parser calls.

    def on_message_begin(self) -> None:
        if self.status:  # a second reply to one request
            raise ValueError

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # else it is a trailer
            self.headers.add(name.decode("latin-1"), value.decode("utf-8", "surrogateescape"))

    def on_headers_complete(self) -> None:
        assert self._parser
        if (status := self._parser.get_status_code()) < 200:
            self.headers.clear()
        else:
            self.status, self._has_ended = status, self._is_head
            self._is_reusable = self._parser.should_keep_alive() and not self._is_head

    def on_chunk_header(self) -> None:
        self._is_between_chunks = False

    def on_chunk_complete(self) -> None:
        self._is_between_chunks = True

    def on_message_complete(self) -> None:
        self._has_ended, self._is_between_chunks = bool(self.status), False


class _Origin:
    def __init__(self, url: str) -> None:
        self.url = URL(url)
        self.authority = self.url.host_port_subcomponent
        self.prefix = self.url.raw_path.rstrip("/")
        self.loop = asyncio.get_running_loop()
        self.idle: deque[Connection] = deque()  # oldest first
        self.is_gone = False

    def close_idle(self, older_than_s: float) -> None:
        cutoff = time.monotonic() - older_than_s
        while self.idle and self.idle[0].idle_since <= cutoff:
            self.idle.popleft().close()

    def take_idle(self) -> Connection | None:
        while self.idle:
            connection = self.idle.pop()
            if connection.idle_since <= time.monotonic() - KEEP_ALIVE_S:
                connection.close()
            elif not connection.is_closed:
                return connection
        return None


class Upstream:
    def __init__(self, ca_file: Path | None = None) -> None:
        """Raises ssl.SSLError if the file holds no certificate."""
        self.tls = _trusting(ca_file)
        self._origins: dict[str, _Origin] = {}

    def keep(self, urls: Set[str] = frozenset()) -> None:
        """Closes stale connections and forgets other servers. Open replies run to their end."""
        for url, origin in list(self._origins.items()):
            origin.is_gone = url not in urls
            origin.close_idle(0 if origin.is_gone else KEEP_ALIVE_S)
            if origin.is_gone:
                del self._origins[url]

    async def send(
        self,
        url: str,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: Sequence[bytes] = (),
        *,
        silence_s: float | None = None,
        may_reuse: bool = True,
    ) -> Connection:
        """Returns when the reply's head is in. Raises OSError, or TimeoutError after silence."""
        origin = self._origins.get(url) or self._origins.setdefault(url, _Origin(url))
        connection = (may_reuse and origin.take_idle()) or await self._connect(origin)
        lines = [
            f"{method} {origin.prefix}{path} HTTP/1.1\r\nHost: {origin.authority}",
            *map(": ".join, headers.items()),
            f"Content-Length: {sum(map(len, body))}\r\n\r\n",
        ]
        head = "\r\n".join(lines).encode(errors="surrogateescape")
        try:
            await connection.send(head, body, silence_s)
        except BaseException:
            connection.close()
            raise
        return connection

    async def fetch(
        self,
        url: str,
        path: str,
        headers: Mapping[str, str],
        body: Sequence[bytes] = (),
        timeout_s: float | None = None,
    ) -> tuple[int, bytes]:
        """A GET, or a POST of JSON, whose reply the router reads itself. Raises OSError."""
        if timeout_s is not None:
            async with asyncio.timeout(timeout_s):
                return await self.fetch(url, path, headers, body)
        headers = CIMultiDict(headers)
        headers.popall("Accept-Encoding", None)
        if body:
            headers["Content-Type"] = "application/json"
        reply = await self.send(url, "POST" if body else "GET", path, headers, body)
        try:
            pieces, size = list[bytes](), 0
            while not reply.is_read:
                pieces.append(piece := await reply.read())
                if (size := size + len(piece)) > MAX_REPLY_BYTES:
                    raise ReplyTooLargeError
            return reply.status, b"".join(pieces)
        finally:
            reply.release()

    async def _connect(self, origin: _Origin) -> Connection:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                transport, connection = await origin.loop.create_connection(
                    lambda: Connection(origin),
                    origin.url.raw_host or "",
                    origin.url.port or 0,
                    ssl=self.tls if origin.url.scheme == "https" else None,
                )
        except OSError as error:
            raise _why_not_connected(error) from None
        if transport.is_closing():
            raise UpstreamError
        _notice_a_dead_host(transport.get_extra_info("socket"))
        return connection


@functools.cache
def _trusting(ca_file: Path | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_file)


def _why_not_connected(error: OSError) -> OSError:
    if isinstance(error, ssl.SSLError):
        return UnreachableError("TLS failed; check tls.backend_ca_file")
    try:
        socket.socket().close()  # a resolver that has no descriptor says that the name is unknown
    except OSError as own:
        error = own
    if error.errno in _SHORTAGES:
        return ShortageError()
    if isinstance(error, socket.gaierror):
        return UnreachableError("its name does not resolve")
    return UnreachableError("it accepts no connection")


def _notice_a_dead_host(tcp: socket.socket) -> None:
    tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        pause_s = max(1, DEAD_HOST_S // 6)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, pause_s)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, pause_s)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, DEAD_HOST_S * 1000)


def chunked(piece: bytes) -> bytes:
    """`piece` must not be empty, since such a chunk ends the body."""
    return b"%x\r\n%b\r\n" % (len(piece), piece)


def unchunked(chunk: bytes) -> bytes:
    return chunk[chunk.index(b"\n") + 1 : -2]


def end_to_end(headers: CIMultiDict[str]) -> CIMultiDict[str]:
    """Removes those that concern one connection alone."""
    for named in headers.popall("Connection", ()):
        drop(headers, map(str.strip, named.split(",")))
    drop(headers, _HOP_BY_HOP)
    return headers


def drop(headers: CIMultiDict[str], names: Iterable[str]) -> None:
    for name in filter(headers.__contains__, names):
        del headers[name]


def describe(error: OSError) -> str:
    if isinstance(error, UnreachableError):
        return str(error)
    return "it timed out" if isinstance(error, TimeoutError) else "it broke off the connection"
