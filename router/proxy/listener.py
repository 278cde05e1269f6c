"""A listening port: aiohttp's low-level server, with limits on clients and errors in JSON.

The port's share of descriptors is split in two. Each connection takes one. Each request may take
another for its backend, and there is room for fewer requests than connections, so that some
connection is always free, or soon idle, to serve a probe or to refuse with.
"""

import asyncio
import contextlib
import heapq
import logging
import socket
import ssl
import time
import traceback
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from router.fleet.notices import Notices, log
from router.protocol.errors import ApiError
from router.proxy.acceptor import PAUSE_S, Acceptor
from router.proxy.connection import Connection, current
from router.settings import LimitSettings

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

# Longer than load balancers keep theirs, so that they never send on a connection as it closes.
KEEP_ALIVE_S = 3630.0
MAX_HEADER_BYTES = 32768
# A client that was told to keep its connection may already be sending its next request on it.
REUSE_S = 1.0
_REQUESTS_SHARE = 0.45


class ListenError(Exception):
    pass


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
        self._notices = Notices("The router")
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

    def _too_many(self) -> ApiError:
        self._notices.warn("full", "has too few file descriptors for its clients: raise ulimit -n.")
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
