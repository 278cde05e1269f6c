"""A listening port, with limits on clients and errors in JSON.

The port's share of descriptors is split in two. Each connection takes one. Each request may take
another for its backend, and there is room for fewer requests than connections, so that some
connection is always free, or soon idle, to serve a probe or to refuse with.
"""

import asyncio
import contextlib
import heapq
import socket
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from email.utils import formatdate

from router.client import Response
from router.garbage import drop_tracebacks
from router.log import Warnings, log_bug, request_id
from router.protocol.errors import ApiError
from router.proxy.acceptor import PAUSE_S, Acceptor, Take, accept, listen
from router.proxy.connection import Connection
from router.proxy.exchange import Exchange
from router.settings import LimitSettings, TlsSettings

# It returns nothing if it has written the reply itself.
Handler = Callable[[Exchange], Awaitable[Response | None]]

# Longer than load balancers keep theirs, so that they never send on a connection as it closes.
KEEP_ALIVE_S = 3630.0
# A client that was told to keep its connection may already be sending its next request on it.
REUSE_S = 1.0
_REQUESTS_SHARE = 0.45


class ListenError(Exception):
    pass


def open_port(host: str, port: int) -> list[socket.socket]:
    """Raises ListenError."""
    try:
        return listen(host, port)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "not a host name").partition(" (")[0]
        raise ListenError(f"cannot listen on {host}:{port} ({cause})") from None


def server_tls(settings: TlsSettings) -> ssl.SSLContext | None:
    if not settings.cert_file:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.cert_file, settings.key_file, password="")
    except OSError:
        problem = "tls.cert_file and tls.key_file must be a PEM certificate and its unencrypted key"
        raise ListenError(problem) from None
    return context


class Listener:
    def __init__(
        self,
        handler: Handler,
        limits: LimitSettings,
        count_refusal: Callable[[str], None],
        descriptors: Callable[[], int],
    ) -> None:
        self.port = 0
        self.draining = False
        self._handler = handler
        self._limits = limits
        self._count_refusal = count_refusal
        self._descriptors = descriptors
        self._connections: set[Connection] = set()
        self._answering: set[Connection] = set()
        self._max_connections = self._max_requests = 0
        self._look_at = 0.0  # for stalled uploads
        self._warnings = Warnings("The router")
        self._acceptor: Acceptor | None = None

    def listening(
        self, host: str, port: int, tls: ssl.SSLContext | None = None
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """Raises ListenError."""
        sockets = open_port(host, port)
        self.port = sockets[0].getsockname()[1]
        return self.accepting(sockets, accept, tls)

    @contextlib.asynccontextmanager
    async def accepting(
        self, sources: list[socket.socket], take: Take, tls: ssl.SSLContext | None = None
    ) -> AsyncIterator[None]:
        """Leaving it cuts whatever is still open."""

        def serve(accepted: socket.socket) -> None:
            everyone, count = self._connections, self._count_refusal
            Connection(self._answer, self._keeps_alive, count, everyone).open(accepted, tls)

        acceptor = self._acceptor = Acceptor(sources, take, self._make_room, serve)
        sweeper = asyncio.create_task(self._cut_slow_clients())
        try:
            yield
        finally:
            sweeper.cancel()
            acceptor.close()
            tasks = [sweeper, *(one.task for one in self._connections)]
            while self._connections:
                for one in list(self._connections):
                    one.abort()
                await asyncio.sleep(0)
            await asyncio.wait(tasks, timeout=1.0)

    async def drain(self) -> None:
        """Returns when every request has been answered, and no connection was in use just now.

        The port stays open for as long as the requests of this moment take, so that a load balancer
        sees `/ready` fail and loses none of the requests that it sends meanwhile.
        """
        await self.finish_open_requests()
        if self._acceptor:
            self._acceptor.close()
        await self.finish_latecomers()

    async def finish_open_requests(self) -> None:
        self.draining = True
        first = [one for one in self._connections if one.exchange]
        while any(one.exchange for one in first):
            await asyncio.sleep(0.02)

    async def finish_latecomers(self) -> None:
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
            if is_asking := one.headers_since or one in self._answering:
                self._count_refusal("too_many_connections")
            self._answering.discard(one)
            one.close(self._too_many() if is_asking else None)

    def _admit(self, exchange: Exchange) -> None:
        """Uploads that have stalled give up their places. Raises ApiError."""
        if len(self._answering) >= self._max_requests:
            if time.monotonic() > self._look_at:
                self._look_at = time.monotonic() + PAUSE_S
                self._close_idlest(self._answering)
            if len(self._answering) >= self._max_requests:
                exchange.keeps_alive = False
                raise self._too_many()
        self._answering.add(exchange.connection)
        if self._warnings and 2 * len(self._answering) < self._max_requests:
            self._warnings.clear()

    def _too_many(self) -> ApiError:
        self._warnings.warn(
            "full", "has too few file descriptors for its clients: raise ulimit -n."
        )
        message = "The router has too many connections. Try again shortly."
        return ApiError(429, "too_many_connections", message).with_header("Retry-After", 1)

    async def _answer(self, exchange: Exchange) -> None:
        request_id.set(None)  # a connection's requests share its task
        try:
            # Probes, and engines that fetch a picture, need no backend.
            if exchange.method == "POST" or exchange.path.startswith("/v1/"):
                self._admit(exchange)
            reply = await self._handler(exchange)
        except ApiError as error:
            reply = self._refusal(exchange, error)
            drop_tracebacks(error)
        except ConnectionError as error:  # the client has left
            reply = None
            drop_tracebacks(error)
        except asyncio.CancelledError as error:  # likewise
            drop_tracebacks(error)
            raise
        except Exception as error:
            reply = self._refusal(exchange, internal_error(error))
            drop_tracebacks(error)
        finally:
            self._answering.discard(exchange.connection)
        if reply and not exchange.status:
            headers = {**reply.headers, "Date": formatdate(usegmt=True)}
            exchange.respond(reply.status, headers, reply.body)
        elif not (exchange.has_ended or exchange.is_upgrade):
            exchange.break_off()

    def _refusal(self, exchange: Exchange, error: ApiError) -> Response:
        self._count_refusal(error.reason)
        headers = {"Content-Type": "application/json", **error.headers}
        return Response(error.status, error.body(exchange.path), headers)

    async def _cut_slow_clients(self) -> None:
        limits = self._limits
        while True:
            await asyncio.sleep(min(1.0, limits.header_s / 2, limits.stall_s / 2))
            now = time.monotonic()
            for one in list(self._connections):
                since = None if one.exchange else one.headers_since
                if since and since < now - limits.header_s:
                    self._count_refusal("slow_client")
                    one.close(ApiError(408, "slow_client", "The headers took too long to arrive."))
                elif one.unread_s(now) > limits.stall_s:
                    self._count_refusal("slow_client")
                    one.reset()
                elif not one.exchange and one.idle_s(now) > KEEP_ALIVE_S:
                    one.close()


def internal_error(error: Exception) -> ApiError:
    log_bug(error)
    return ApiError(500, "internal", "The router failed.")
