"""A worker. It tells the main process of each request, and then does as that says."""

import asyncio
import contextlib
import itertools
import signal
import socket
import sys
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

import uvloop
from multidict import CIMultiDict

from router import garbage
from router.admin.logs import set_up_logs
from router.client import Response
from router.layout.renderers import LayoutAnswer, LayoutQuestion, fetch_layout
from router.protocol.apis import APIS, REALTIME
from router.protocol.errors import ApiError
from router.protocol.request import Caller, Request
from router.proxy.acceptor import descriptor_limit
from router.proxy.exchange import Exchange
from router.proxy.listener import Listener, server_tls
from router.proxy.relay import Attempt, Relay
from router.routing.intake import add_piece
from router.routing.reader import Readers
from router.settings import LimitSettings, TlsSettings
from router.upstream import Upstream
from router.workers.link import Link, take_over
from router.workers.tunnel import tunnel

PROGRESS_EVERY_S = 0.1


@dataclass(slots=True)
class _Reading:
    """What the main process is told of a reply."""

    link: Link
    number: int
    engine: int  # equal for the requests on one
    has_usage: bool
    first: bytes  # which it has already
    has_progressed: bool = False

    def feed(self, piece: bytes) -> None:
        if not self.has_usage:
            self.has_progressed = True
        elif piece is not self.first:
            self.link.notify("feed", self.number, piece)


@dataclass(slots=True)
class _Open:
    """A request."""

    exchange: Exchange
    relay: Relay
    body: list[bytes] | None  # until its reply begins
    other_body: list[bytes] = field(default_factory=list)  # for the next backend alone
    upload: asyncio.Task[None] | None = None
    first: bytes = b""
    reading: _Reading | None = None


class Worker:
    def __init__(self, channel: socket.socket, stack: contextlib.AsyncExitStack) -> None:
        self.link = Link(self)
        self._channel = channel
        self._stack = stack
        self._readers = Readers()
        self._numbers = itertools.count()
        self._open: dict[int, _Open] = {}

    async def _handle(self, exchange: Exchange) -> Response | None:
        if exchange.is_upgrade and exchange.path == REALTIME:
            await tunnel(exchange, self._channel)
            return None
        number, whole = next(self._numbers), [exchange.take()] if exchange.is_complete else []
        relay = Relay(self._upstream, exchange, APIS.get(exchange.path))
        request = self._open[number] = _Open(exchange, relay, whole)
        line, headers = (exchange.method, exchange.path, exchange.query), exchange.headers.items()
        try:
            call = self.link.call("handle", number, line, list(headers), whole[:])
            del whole  # so that a long stream does not keep it
            reply: Response | None = await call
            return reply
        finally:
            del self._open[number]
            relay.release()
            if request.upload:
                request.upload.cancel()
                request.upload = None  # whose frames refer to the request

    def _find(self, number: int) -> _Open:
        if number not in self._open:
            raise ConnectionResetError  # the client has left, as the main process is about to hear
        return self._open[number]

    async def _report_progress(self) -> None:
        while True:
            await asyncio.sleep(PROGRESS_EVERY_S)
            if numbers := self._take_progress():
                self.link.notify("note_progress", numbers)

    def _take_progress(self) -> list[int]:
        """One request for each engine that has sent something."""
        by_engine = {}
        for number, request in self._open.items():
            if (reading := request.reading) and reading.has_progressed:
                by_engine[reading.engine], reading.has_progressed = number, False
        return list(by_engine.values())

    # What the main process calls for the worker as a whole.

    async def start(self, limits: LimitSettings, tls: TlsSettings) -> None:
        self._upstream = Upstream(tls.backend_ca_file)
        self._listener = Listener(
            self._handle,
            limits,
            lambda reason: self.link.notify("count_refusal", reason),
            lambda: descriptor_limit() * 3 // 4,
        )
        self._stack.push_async_callback(self._readers.close)
        self._stack.callback(asyncio.create_task(self._report_progress()).cancel)
        accepting = self._listener.accepting([self._channel], take_over, server_tls(tls))
        await self._stack.enter_async_context(accepting)

    async def keep(self, urls: Set[str]) -> None:
        self._upstream.keep(urls)

    async def finish_open_requests(self) -> None:
        await self._listener.finish_open_requests()

    async def finish_latecomers(self) -> None:
        self._listener.draining = True  # it may have started since the drain did
        await self._listener.finish_latecomers()

    # And for a request.

    def upload(self, number: int) -> None:
        if request := self._open.get(number):
            request.upload = asyncio.create_task(self._upload(number, request))

    async def _upload(self, number: int, request: _Open) -> None:
        body = request.body = []
        request.exchange.invite()
        try:
            async for piece in request.exchange.pieces():
                add_piece(body, piece)
                self.link.notify("add_piece", number, piece)
                await self.link.drain()
            self.link.notify("add_piece", number, None)
        except ApiError as error:
            self.link.notify("add_piece", number, error.with_traceback(None))

    async def read(self, number: int, path: str, caller: Caller) -> Request:
        held = self._find(number)
        request, edited = await self._readers.read(path, held.body or [], caller)
        if request.fields:  # else a reader's process has done so
            request.detach()
        held.body = edited or held.body
        for position, piece in enumerate(edited):
            if position:
                await self.link.drain()
            self.link.notify("add_piece", number, piece)
        return request

    async def render(self, number: int, question: LayoutQuestion) -> LayoutAnswer:
        if (body := self._find(number).body) is None:
            raise ConnectionResetError
        return await fetch_layout(self._upstream, question, body)

    def add_piece(self, number: int, piece: bytes) -> None:
        if request := self._open.get(number):
            request.other_body.append(piece)

    async def begin(self, number: int, what: Any, how: Any) -> tuple[int, bytes]:
        request, (url, target, headers, is_held) = self._find(number), what
        body, request.other_body = (request.body or []) if is_held else request.other_body, []
        attempt = Attempt(url, target, CIMultiDict(headers), body, *how)
        try:
            status, request.first = await request.relay.begin(attempt)
        finally:
            if number not in self._open:  # its client has left meanwhile
                request.relay.release()
        if attempt.may_go_ahead:
            request.relay.go_ahead(request.first)
        return status, request.first

    async def run(self, number: int, engine: int) -> int:
        request = self._find(number)
        reading = _Reading(self.link, number, engine, request.exchange.path in APIS, request.first)
        request.body, request.reading = None, reading
        try:
            return await request.relay.run(request.first, reading.feed, reading)
        finally:
            request.relay.release()

    def release(self, number: int) -> None:
        if request := self._open.get(number):
            request.other_body = []
            request.relay.release()

    async def fail(self, number: int, error: ApiError) -> int:
        return await self._find(number).relay.fail(error)


async def work(link_end: socket.socket, channel: socket.socket) -> None:
    channel.setblocking(False)
    async with contextlib.AsyncExitStack() as stack:
        link = Worker(channel, stack).link
        await link.open(link_end)
        await link.closed.wait()


async def _work_alone(link_end: socket.socket, channel: socket.socket) -> None:
    async with garbage.collecting():
        await work(link_end, channel)


def main() -> None:
    # These may come to the whole group. The main process drains, and a worker ends with its link.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    level, log_format, *descriptors = sys.argv[1:]
    set_up_logs(level, as_json=log_format == "json")
    uvloop.run(_work_alone(*(socket.socket(fileno=int(number)) for number in descriptors)))


if __name__ == "__main__":
    main()
