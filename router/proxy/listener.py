"""A listening port: aiohttp's low-level server, with a limit on header time and JSON errors."""

import asyncio
import contextlib
import socket
import ssl
import struct
import time
import traceback
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, cast

from aiohttp import HttpVersion11, StreamReader, web

from router.fleet.notices import log
from router.protocol.errors import ApiError
from router.proxy.acceptor import Acceptor

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

# Longer than load balancers keep theirs, so that they never send on a connection as it closes.
KEEP_ALIVE_S = 3630.0
MAX_HEADER_BYTES = 32768
# A client that was told to keep its connection may already be sending its next request on it.
REUSE_S = 1.0
_TIMED_OUT = ApiError(408, "slow_client", "The headers took too long to arrive.").body("/")
_TIMED_OUT_REPLY = (
    b"HTTP/1.1 408 Request Timeout\r\nContent-Type: application/json\r\nConnection: close\r\n"
    b"Content-Length: %d\r\n\r\n%s" % (len(_TIMED_OUT), _TIMED_OUT)
)


class ListenError(Exception):
    pass


def break_off(request: web.BaseRequest) -> None:
    """Ends a reply that has begun, in such a way that no client takes it for complete."""
    transport = request.transport
    if transport is None or transport.is_closing():
        return
    if request.version >= HttpVersion11:
        transport.close()  # with no last chunk
        return
    # HTTP/1.0, which nginx speaks to its upstreams, ends a body by closing. So send a reset.
    no_linger = struct.pack("ii", 1, 0)
    transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
    transport.abort()


class _Connection(web.RequestHandler):
    listener: "Listener"
    refusals: Counter[str]
    busy_at = 0.0
    headers_since: float | None = None
    is_answering = False
    upload: StreamReader | None = None  # the body being received, if there is one

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.headers_since = self.busy_at = time.monotonic()
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        if not self.is_answering and self.headers_since is None and data:
            self.headers_since = self.busy_at = time.monotonic()
        super().data_received(data)
        self.fail_broken_upload()

    def is_in_use(self, now: float) -> bool:
        if self.transport is None:
            return False
        if self.is_answering or self.transport.get_write_buffer_size():
            self.busy_at = now
        return now < self.busy_at + REUSE_S

    def fail_broken_upload(self) -> None:
        """aiohttp queues a framing error as the next request, and leaves the body waiting."""
        if self._messages and self.upload and not self.upload.is_eof():
            self.upload.set_exception(web.RequestPayloadError())

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp would log the line that it could not parse, and that may hold a key."""
        self.refusals["bad_http"] += 1
        problem = f"The request is not valid HTTP ({type(exc).__name__})."
        reply = _error_reply(ApiError(status, "bad_http", problem), "/")
        reply.force_close()
        return reply


class _Request(web.BaseRequest):
    @property
    def keep_alive(self) -> bool:
        """Read as the reply's headers are written, so a connection closes only if they said so."""
        return not (
            self._message.should_close or cast(_Connection, self.protocol).listener.draining
        )


class Listener:
    def __init__(self, handler: Handler, header_s: float, refusals: Counter[str]) -> None:
        self.port = 0
        self.draining = False
        self._handler = handler
        self._header_s = header_s
        self._refusals = refusals
        self._loop = asyncio.get_running_loop()
        self._server = web.Server(
            self._handle, request_factory=self._new_request, handler_cancellation=True
        )
        self._acceptor: Acceptor | None = None

    @contextlib.asynccontextmanager
    async def listening(
        self, host: str, port: int, tls: ssl.SSLContext | None = None
    ) -> AsyncIterator[None]:
        """Leaving it cuts whatever is still open."""

        def connection() -> _Connection:
            made = _Connection(
                self._server,
                loop=self._loop,
                access_log=None,  # type: ignore[arg-type]
                auto_decompress=False,
                keepalive_timeout=KEEP_ALIVE_S,
                max_field_size=MAX_HEADER_BYTES,
            )
            made.listener, made.refusals = self, self._refusals
            return made

        try:
            acceptor = self._acceptor = Acceptor(host, port, connection, tls, self._header_s)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", "not a host name").partition(" (")[0]
            raise ListenError(f"cannot listen on {host}:{port} ({cause})") from None
        self.port = acceptor.port
        sweeper = asyncio.create_task(self._cut_slow_headers())
        try:
            yield
        finally:
            sweeper.cancel()
            acceptor.close()
            await acceptor.abandon_handshakes()
            for open_connection in self._connections():
                if open_connection.transport:
                    open_connection.transport.abort()
            await asyncio.sleep(0)
            await self._server.shutdown(1.0)

    async def drain(self) -> None:
        """Returns when every request has been answered, and no connection was in use just now.

        The port stays open for as long as the requests of this moment take, so that a load balancer
        sees `/ready` fail and loses none of the requests that it sends meanwhile.
        """
        self.draining = True
        first = [one for one in self._connections() if one.is_answering]
        while any(one.is_answering for one in first):
            await asyncio.sleep(0.02)
        if self._acceptor:
            self._acceptor.close()
        await asyncio.sleep(0.02)
        while sum(one.is_in_use(time.monotonic()) for one in self._connections()):
            await asyncio.sleep(0.02)

    def _new_request(self, *parts: Any) -> web.BaseRequest:
        return _Request(*parts, loop=self._loop)  # type: ignore[misc]

    def _connections(self) -> list[_Connection]:
        return cast(list[_Connection], self._server.connections)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = cast(_Connection, request.protocol)
        connection.is_answering, connection.headers_since = True, None
        if not request.content.is_eof():
            connection.upload = request.content
            connection.fail_broken_upload()
        try:
            reply = await self._handler(request)
        except ApiError as error:
            reply = self._refuse(request, error)
        except ConnectionError:
            reply = web.Response(status=499)  # the client has left
        except Exception as error:
            where = "".join(traceback.format_tb(error.__traceback__))
            log.error("A request failed with %s, which is a bug:\n%s", type(error).__name__, where)
            reply = self._refuse(request, ApiError(500, "internal", "The router failed."))
        finally:
            connection.is_answering, connection.upload = False, None
            connection.busy_at = time.monotonic()
        if not request.content.is_eof():
            reply.force_close()
            if request.content.exception():
                request.content.feed_eof()  # or aiohttp would read on, and log the error
        return reply

    def _refuse(self, request: web.BaseRequest, error: ApiError) -> web.Response:
        self._refusals[error.reason] += 1
        if request.writer.output_size:
            break_off(request)
        return _error_reply(error, request.path)

    async def _cut_slow_headers(self) -> None:
        while True:
            await asyncio.sleep(min(1.0, self._header_s / 2))
            cutoff = time.monotonic() - self._header_s
            for one in self._connections():
                if one.headers_since and one.headers_since < cutoff and one.transport:
                    self._refusals["slow_client"] += 1
                    one.transport.write(_TIMED_OUT_REPLY)
                    one.force_close()


def _error_reply(error: ApiError, path: str) -> web.Response:
    headers = {"Content-Type": "application/json", **error.headers}
    return web.Response(status=error.status, body=error.body(path), headers=headers)
