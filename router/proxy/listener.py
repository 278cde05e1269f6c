"""A listening port: aiohttp's low-level server, with limits on clients and errors in JSON.

The port's share of descriptors is split in two. Each connection takes one. Each request may take
another for its backend, and there is room for fewer requests than connections, so that some
connection is always free, or soon idle, to serve a probe or to refuse with.
"""

import asyncio
import contextlib
import fcntl
import functools
import heapq
import logging
import socket
import ssl
import struct
import termios
import time
import traceback
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextvars import ContextVar
from http import HTTPStatus
from typing import cast

from aiohttp import HttpVersion11, StreamReader, web
from aiohttp.http import HttpProcessingError

from router.log import Warnings, log
from router.protocol.errors import ApiError
from router.proxy.acceptor import PAUSE_S, Acceptor
from router.routing.intake import PROGRESS_BYTES
from router.settings import LimitSettings

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

# Longer than load balancers keep theirs, so that they never send on a connection as it closes.
KEEP_ALIVE_S = 3630.0
MAX_HEADER_BYTES = 32768
# A client that was told to keep its connection may already be sending its next request on it.
REUSE_S = 1.0
_REQUESTS_SHARE = 0.45
_LAST_WORDS_S = 0.05

# aiohttp's tasks for a connection inherit it.
current: ContextVar["Connection"] = ContextVar("connection")


class ListenError(Exception):
    pass


class Connection(asyncio.Protocol):
    """Passes bytes to aiohttp, which has no limit on the time for headers, or on a slow reader."""

    def __init__(
        self, http: asyncio.Protocol, everyone: set["Connection"], may_stay: Callable[[], bool]
    ) -> None:
        self.may_stay = may_stay  # asked as a reply's headers are written
        self.transport: asyncio.Transport | None = None
        self.active_at = time.monotonic()
        self.headers_since: float | None = self.active_at
        self.upload: StreamReader | None = None  # the body of the request being answered
        self.has_replied = False
        self._http = http
        self._everyone = everyone
        self._opening: asyncio.Task[object] | None = None
        self._received_bytes = 0
        self._unsent = (0, 0)
        self._unsent_since = 0.0

    def open(self, accepted: socket.socket, tls: ssl.SSLContext | None) -> None:
        self._everyone.add(self)
        self._opening = asyncio.create_task(
            asyncio.get_running_loop().connect_accepted_socket(lambda: self, accepted, ssl=tls)
        )
        self._opening.add_done_callback(functools.partial(self._opened, accepted))

    def _opened(self, accepted: socket.socket, opening: asyncio.Task[object]) -> None:
        self._opening = None
        if opening.cancelled() or opening.exception():  # the client left, or does not speak TLS
            accepted.close()
            self._everyone.discard(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        current.set(self)
        self._http.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self._received_bytes += len(data)
        if self.upload is None and self.headers_since is None:
            self.headers_since = self.active_at = time.monotonic()
        elif self._received_bytes >= PROGRESS_BYTES:
            self._received_bytes, self.active_at = 0, time.monotonic()
        self._http.data_received(data)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._unsent = (0, 0)
        self._http.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self.transport = None
        self._everyone.discard(self)
        self._http.connection_lost(exc)

    def idle_s(self, now: float) -> float:
        """For how long it has been the client's turn, with next to nothing sent."""
        is_our_turn = self.upload is not None and self.upload.is_eof()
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
            fields = {"Content-Type": "application/json", "Content-Length": len(body)}
            fields |= {"Connection": "close", **error.headers}
            head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
            status = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}"
            self.transport.write(f"{status}\r\n{head}\r\n".encode() + body)
        if self.transport:
            self.transport.close()
        asyncio.get_running_loop().call_later(_LAST_WORDS_S, self.abort)

    def abort(self) -> None:
        if self.transport:
            self.transport.abort()
        elif self._opening:
            self._opening.cancel()

    def reset(self) -> None:
        """The kernel drops what it has not sent, and the client gets an error."""
        if self.transport:
            with contextlib.suppress(OSError, AttributeError):  # it has just closed
                no_linger = (socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self.transport.get_extra_info("socket").setsockopt(*no_linger)
            self.transport.abort()


async def start_reply(
    request: web.BaseRequest, reply: web.StreamResponse
) -> Callable[[bytes], Awaitable[None]]:
    """Sends a streamed reply's headers, and gives the function that sends a piece of its body."""
    connection = current.get()
    connection.has_replied = True
    if not connection.may_stay():
        reply.force_close()
    await reply.prepare(request)
    return reply.write


def break_off(request: web.BaseRequest) -> None:
    """Ends a reply that has begun, in such a way that no client takes it for complete."""
    transport = request.transport
    if transport is None or transport.is_closing():
        return
    if request.version >= HttpVersion11:
        transport.close()  # with no last chunk
    else:  # HTTP/1.0, which nginx speaks to its upstreams, ends a body by closing
        current.get().reset()


class _ParseErrors(logging.Handler):
    """aiohttp tells of a request that it cannot parse only by logging it, just before it replies.

    Both its record and its reply would quote the line, and that may hold a key.
    """

    def __init__(self, refusals: Counter[str]) -> None:
        super().__init__()
        self._refusals = refusals

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if isinstance(error, HttpProcessingError):
            self._refusals["bad_http"] += 1
            problem = f"The request is not valid HTTP ({type(error).__name__})."
            current.get().close(ApiError(400, "bad_http", problem))
        elif error and not isinstance(error, web.RequestPayloadError):
            _log_bug(error)


class Listener:
    def __init__(
        self,
        handler: Handler,
        limits: LimitSettings,
        refusals: Counter[str],
        descriptors: Callable[[], int],
    ) -> None:
        self.port = 0
        self.draining = False
        self._handler = handler
        self._limits = limits
        self._refusals = refusals
        self._descriptors = descriptors
        self._connections: set[Connection] = set()
        self._answering: set[Connection] = set()
        self._max_connections = self._max_requests = 0
        self._look_at = 0.0  # for stalled uploads
        self._warnings = Warnings("The router")
        self._acceptor: Acceptor | None = None
        logger = logging.Logger("aiohttp")
        logger.addHandler(_ParseErrors(refusals))
        self._server = web.Server(
            self._handle,
            handler_cancellation=True,
            logger=logger,
            access_log=None,
            auto_decompress=False,
            keepalive_timeout=KEEP_ALIVE_S,
            max_field_size=MAX_HEADER_BYTES,
        )

    @contextlib.asynccontextmanager
    async def listening(
        self, host: str, port: int, tls: ssl.SSLContext | None = None
    ) -> AsyncIterator[None]:
        """Leaving it cuts whatever is still open."""

        def serve(accepted: socket.socket) -> None:
            Connection(self._server(), self._connections, self._keeps_alive).open(accepted, tls)

        try:
            acceptor = self._acceptor = Acceptor(host, port, self._make_room, serve)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", "not a host name").partition(" (")[0]
            raise ListenError(f"cannot listen on {host}:{port} ({cause})") from None
        self.port = acceptor.port
        sweeper = asyncio.create_task(self._cut_slow_clients())
        try:
            yield
        finally:
            sweeper.cancel()
            acceptor.close()
            while self._connections:
                for one in list(self._connections):
                    one.abort()
                await asyncio.sleep(0)
            await self._server.shutdown(1.0)

    async def drain(self) -> None:
        """Returns when every request has been answered, and no connection was in use just now.

        The port stays open for as long as the requests of this moment take, so that a load balancer
        sees `/ready` fail and loses none of the requests that it sends meanwhile.
        """
        self.draining = True
        first = [one for one in self._connections if one.upload is not None]
        while any(one.upload is not None for one in first):
            await asyncio.sleep(0.02)
        if self._acceptor:
            self._acceptor.close()
        await asyncio.sleep(0.02)
        while self._answering or sum(
            one.idle_s(time.monotonic()) < REUSE_S for one in self._connections
        ):
            await asyncio.sleep(0.02)

    def _keeps_alive(self) -> bool:
        return not self.draining and len(self._connections) < self._max_connections

    def _make_room(self) -> bool:
        """Whether another connection fits now. If not, one soon will."""
        descriptors = self._descriptors()
        self._max_requests = int(descriptors * _REQUESTS_SHARE)
        self._max_connections = descriptors - self._max_requests
        if len(self._connections) < self._max_connections:
            return True
        self._close_idlest(self._connections - self._answering)
        return False

    def _close_idlest(self, among: Iterable[Connection]) -> None:
        """A batch at a time, since finding them takes a look at each."""
        now = time.monotonic()
        idle = [one for one in among if one.idle_s(now) >= REUSE_S]
        for one in heapq.nsmallest(
            max(8, self._max_connections // 8), idle, key=lambda one: one.active_at
        ):
            is_asking = one.headers_since or one in self._answering
            self._refusals["too_many_connections"] += bool(is_asking)
            self._answering.discard(one)
            one.close(self._too_many() if is_asking else None)

    def _admit(self, connection: Connection) -> None:
        """Uploads that have stalled give up their places. Raises ApiError."""
        if len(self._answering) >= self._max_requests and time.monotonic() > self._look_at:
            self._look_at = time.monotonic() + PAUSE_S
            self._close_idlest(self._answering)
        if len(self._answering) >= self._max_requests:
            raise self._too_many()
        self._answering.add(connection)
        if self._warnings and 2 * len(self._answering) < self._max_requests:
            self._warnings.clear()

    def _too_many(self) -> ApiError:
        self._warnings.warn(
            "full", "has too few file descriptors for its clients: raise ulimit -n."
        )
        message = "The router has too many connections. Try again shortly."
        return ApiError(429, "too_many_connections", message).with_header("Retry-After", 1)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = current.get()
        connection.upload, connection.headers_since = request.content, None
        connection.has_replied, connection.active_at = False, time.monotonic()
        try:
            # Probes, and engines that fetch a picture, need no backend.
            if request.method == "POST" or request.path.startswith("/v1/"):
                self._admit(connection)
            reply = await self._handler(request)
        except ApiError as error:
            reply = self._refuse(request, error)
        except ConnectionError:
            reply = web.Response(status=499)  # the client has left
        except Exception as error:
            _log_bug(error)
            reply = self._refuse(request, ApiError(500, "internal", "The router failed."))
        finally:
            self._answering.discard(connection)
            connection.upload, connection.active_at = None, time.monotonic()
        if not (reply.prepared or (request.content.is_eof() and self._keeps_alive())):
            reply.force_close()
        return reply

    def _refuse(self, request: web.BaseRequest, error: ApiError) -> web.Response:
        self._refusals[error.reason] += 1
        if current.get().has_replied:
            break_off(request)
        headers = {"Content-Type": "application/json", **error.headers}
        return web.Response(status=error.status, body=error.body(request.path), headers=headers)

    async def _cut_slow_clients(self) -> None:
        limits = self._limits
        while True:
            await asyncio.sleep(min(1.0, limits.header_s / 2, limits.stall_s / 2))
            now = time.monotonic()
            for one in list(self._connections):
                if one.headers_since and one.headers_since < now - limits.header_s:
                    self._refusals["slow_client"] += 1
                    one.close(ApiError(408, "slow_client", "The headers took too long to arrive."))
                elif one.unread_s(now) > limits.stall_s:
                    self._refusals["slow_client"] += 1
                    one.reset()


def _log_bug(error: BaseException) -> None:
    """Its message may quote a prompt."""
    where = "".join(traceback.format_tb(error.__traceback__))
    log.error("A request failed with %s, which is a bug:\n%s", type(error).__name__, where)
