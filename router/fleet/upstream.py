"""Kept-alive connections to the engines, on aiohttp's own client protocol.

A `ClientSession` would add redirects, cookies, tracing and a task for each request, none of which a
relay wants, and which together take a quarter of its time.
"""

import asyncio
import socket
import ssl
import sys
import time
from collections.abc import Sequence, Set

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError, RawResponseMessage, StreamWriter
from multidict import CIMultiDict
from yarl import URL

from router.fleet.client import CONNECT_TIMEOUT_S, KEEP_ALIVE_S, read_up_to

# A host that loses power closes nothing. Its kernel is asked, since an engine may well be silent.
DEAD_HOST_S = 30
_READ_BUFFER_BYTES = 1 << 16
_ONE_WRITE_BYTES = 1 << 20


class UnreachableError(aiohttp.ClientError):
    """Nothing was sent. Its text says why, and is fit for a client."""


class Reply:
    __slots__ = ("_connection", "_origin", "_upload", "content", "headers", "status")

    def __init__(
        self,
        origin: "_Origin",
        connection: ResponseHandler,
        upload: asyncio.Task[None] | None,
        message: RawResponseMessage,
        content: aiohttp.StreamReader,
    ) -> None:
        self.status = message.code
        self.headers = message.headers
        self.content = content
        self._origin = origin
        self._connection = connection
        self._upload = upload

    def release(self) -> None:
        """Call it once. It drops an unfinished reply's connection, which aborts the generation."""
        connection, upload = self._connection, self._upload
        if error := self.content.exception():
            # Its frames refer to the reader, and would keep the request until a full collection.
            error.__traceback__ = None
        if connection.should_close or self._origin.is_gone or (upload and not upload.done()):
            _drop(connection, upload)
        else:
            self._origin.idle.append((connection, time.monotonic()))


class _Origin:
    def __init__(self, url: str) -> None:
        parsed = URL(url)
        self.host, self.port = parsed.raw_host or "", parsed.port or 0
        self.authority = parsed.host_port_subcomponent or ""
        self.prefix = parsed.raw_path.rstrip("/")
        self.uses_tls = parsed.scheme == "https"
        self.idle: list[tuple[ResponseHandler, float]] = []  # with since when, oldest first
        self.is_gone = False

    def take_idle(self) -> ResponseHandler | None:
        while self.idle:
            connection, since = self.idle.pop()
            fresh = time.monotonic() - since < KEEP_ALIVE_S
            if fresh and connection.is_connected() and not connection.should_close:
                return connection
            connection.abort()
        return None


class Upstream:
    def __init__(self, tls: ssl.SSLContext, silence_s: float | None) -> None:
        self.silence_s = silence_s
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._origins: dict[str, _Origin] = {}

    def close_idle(self, older_than_s: float = KEEP_ALIVE_S) -> None:
        cutoff = time.monotonic() - older_than_s
        for origin in self._origins.values():
            for connection, since in origin.idle:
                if since <= cutoff:
                    connection.abort()
            origin.idle = [entry for entry in origin.idle if entry[1] > cutoff]

    def keep(self, urls: Set[str]) -> None:
        """Forgets all other servers. Their open replies run to their end."""
        for url in self._origins.keys() - urls:
            origin = self._origins.pop(url)
            origin.is_gone = True
            for connection, _ in origin.idle:
                connection.abort()

    async def send(
        self, url: str, method: str, path: str, headers: CIMultiDict[str], body: Sequence[bytes]
    ) -> Reply:
        """Returns when the reply's head is in. Raises one of NETWORK_ERRORS."""
        origin = self._origins.get(url) or self._origins.setdefault(url, _Origin(url))
        connection = origin.take_idle()
        if connection is None:
            connection = await self._connect(origin)
        upload = None
        try:
            size = len(body[0]) if len(body) == 1 else sum(map(len, body))
            headers = headers.copy()
            headers["Host"], headers["Content-Length"] = origin.authority, str(size)
            connection.set_response_params(
                skip_payload=method == "HEAD",
                read_until_eof=True,
                auto_decompress=False,
                read_timeout=self.silence_s,
                read_bufsize=_READ_BUFFER_BYTES,
            )
            writer = StreamWriter(connection, self._loop)
            await writer.write_headers(f"{method} {origin.prefix}{path} HTTP/1.1", headers)
            if size <= _ONE_WRITE_BYTES:
                await writer.write(b"".join(body), drain=False)
            else:  # beside the read, since an engine may refuse a body before it has all of it
                upload = asyncio.create_task(_upload(writer, body))
            if self.silence_s:
                connection.start_timeout()
            message, content = await connection.read()
            while message.code < 200:
                message, content = await connection.read()
        except BaseException as error:
            _drop(connection, upload)
            if isinstance(error, HttpProcessingError | aiohttp.EofStream):
                raise aiohttp.ServerDisconnectedError from None
            raise
        return Reply(origin, connection, upload, message, content)

    async def post(
        self,
        url: str,
        path: str,
        headers: CIMultiDict[str],
        body: Sequence[bytes],
        limit_bytes: int,
    ) -> tuple[int, bytes]:
        """For a reply that the router reads itself. Raises one of NETWORK_ERRORS."""
        headers = headers.copy()
        headers["Content-Type"] = "application/json"
        headers.popall("Accept-Encoding", None)
        reply = await self.send(url, "POST", path, headers, body)
        try:
            return reply.status, await read_up_to(reply.content, limit_bytes)
        finally:
            reply.release()

    async def _connect(self, origin: _Origin) -> ResponseHandler:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                transport, connection = await self._loop.create_connection(
                    lambda: ResponseHandler(self._loop),
                    origin.host,
                    origin.port,
                    ssl=self._tls if origin.uses_tls else None,
                )
            _notice_a_dead_host(transport)
        except ssl.SSLError:
            raise UnreachableError("TLS failed") from None
        except socket.gaierror:
            raise UnreachableError("its name does not resolve") from None
        except OSError:
            raise UnreachableError("it accepts no connection") from None
        return connection


def _notice_a_dead_host(transport: asyncio.BaseTransport) -> None:
    tcp = transport.get_extra_info("socket")
    if tcp is None or transport.is_closing():
        return
    tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        pause_s = max(1, DEAD_HOST_S // 6)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, pause_s)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, pause_s)
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, DEAD_HOST_S * 1000)


async def _upload(writer: StreamWriter, body: Sequence[bytes]) -> None:
    try:
        unpaused_bytes = 0
        for piece in body:
            await writer.write(piece)
            unpaused_bytes += len(piece)
            if unpaused_bytes > _ONE_WRITE_BYTES:  # a fast reader would never make `write` wait
                unpaused_bytes = 0
                await asyncio.sleep(0)
    except (OSError, aiohttp.ClientError):
        return  # the read reports a lost connection


def _drop(connection: ResponseHandler, upload: asyncio.Task[None] | None) -> None:
    if upload:
        upload.cancel()
    connection.abort()
