"""The main process's stand-ins for a worker's client and relay. process.py is the other side."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

import msgspec
from multidict import CIMultiDict

from router.client import Client, Response
from router.layout.renderers import LayoutAnswer, LayoutQuestion, fetch_layout
from router.protocol.apis import Api
from router.protocol.errors import ApiError
from router.protocol.request import Caller, Request
from router.proxy.relay import Attempt, Feed, Relaying
from router.proxy.splice import Progress
from router.routing.intake import Body
from router.upstream import Upstream
from router.workers.link import Link

Handle = Callable[[Client], Awaitable[Response | None]]


class Clients:
    """What one worker calls."""

    def __init__(
        self, handle: Handle, count_refusal: Callable[[str], None], upstream: Upstream
    ) -> None:
        self.link = Link(self)
        self.count_refusal = count_refusal
        self.upstream = upstream
        self._handle = handle
        self._open: dict[int, RemoteClient] = {}

    async def handle(
        self,
        number: int,
        line: tuple[str, str, str],
        headers: list[tuple[str, str]],
        whole: list[bytes],  # the body, if it has arrived
    ) -> Response | None:
        client = self._open[number] = RemoteClient(self, number, whole)
        client.method, client.path, client.query = line
        client.headers = CIMultiDict(headers)
        try:
            return await self._handle(client)
        finally:
            del self._open[number]
            client.held = client.reader = None

    def add_piece(self, number: int, piece: bytes | ApiError | None) -> None:
        if (client := self._open.get(number)) and client.arriving:
            client.arriving.put_nowait(piece)

    def feed(self, number: int, piece: bytes) -> None:
        if (client := self._open.get(number)) and client.reader:
            client.reader[0](piece)

    def note_progress(self, numbers: list[int]) -> None:
        for number in numbers:
            if (client := self._open.get(number)) and client.reader:
                client.reader[1].has_progressed = True


class RemoteClient(Client):
    """It is also the worker's copy of the body."""

    __slots__ = ("_upstream", "_whole", "arriving", "held", "link", "number", "reader")

    def __init__(self, clients: Clients, number: int, whole: list[bytes]) -> None:
        self.link, self._upstream = clients.link, clients.upstream
        self.number = number
        self.held: Sequence[bytes] | None = None  # the pieces that the worker has too
        self.arriving: asyncio.Queue[bytes | ApiError | None] | None = None
        self.reader: tuple[Feed, Progress] | None = None  # of the reply
        self._whole = whole

    async def upload(self, body: Body) -> None:
        if self._whole:
            body.add(self._whole.pop())
        else:
            body.expect(int(self.headers.get("Content-Length", 0)))
            self.link.notify("upload", self.number)
            self.arriving = asyncio.Queue()
            try:
                await body.receive(_until_the_end(self.arriving))
            finally:
                self.arriving = None
        body.copy, self.held = self, body.pieces

    def holds(self, body: Sequence[bytes]) -> bool:
        return body is self.held

    async def read(
        self, path: str, body: list[bytes], caller: Caller
    ) -> tuple[Request, list[bytes]]:
        self.arriving = arriving = asyncio.Queue[bytes | ApiError | None]()
        try:
            request = await self.link.call("read", self.number, path, caller)
        finally:
            self.arriving = None
        pieces = [arriving.get_nowait() for _ in range(arriving.qsize())]
        edited = [piece for piece in pieces if isinstance(piece, bytes)]
        self.held = edited or body
        return request, edited

    async def fetch_layout(self, question: LayoutQuestion, body: Sequence[bytes]) -> LayoutAnswer:
        """A render may outlast its request, and the worker too."""
        if body is self.held:
            with contextlib.suppress(ConnectionError):
                answer: LayoutAnswer = await self.link.call("render", self.number, question)
                return answer
        return await fetch_layout(self._upstream, question, body)


async def _until_the_end(arriving: asyncio.Queue[bytes | ApiError | None]) -> AsyncIterator[bytes]:
    while (piece := await arriving.get()) is not None:
        if isinstance(piece, ApiError):
            raise ApiError(*piece.args)
        yield piece


class RemoteRelay(Relaying):
    def __init__(self, client: RemoteClient, api: Api | None) -> None:
        self._client = client
        self._has_begun = self._is_open = False

    async def begin(self, attempt: Attempt) -> tuple[int, bytes]:
        client, link = self._client, self._client.link
        self._has_begun = self._is_open = True
        if not (is_held := client.holds(attempt.body)):
            for position, piece in enumerate(attempt.body):
                if position:
                    await link.drain()
                link.notify("add_piece", client.number, piece)
        start: tuple[int, bytes] = await link.call(
            "begin",
            client.number,
            (attempt.url, attempt.target, list(attempt.headers.items()), is_held),
            msgspec.structs.astuple(attempt)[4:],
        )
        return start

    async def run(self, first: bytes, feed: Feed, progress: Progress) -> int:
        client = self._client
        client.held, client.reader = None, (feed, progress)
        feed(first)
        status: int = await client.link.call("run", client.number, id(progress))
        self._is_open = False
        return status

    def release(self) -> None:
        self._client.reader = None
        if self._is_open:
            self._is_open = False
            self._client.link.notify("release", self._client.number)

    async def fail(self, error: ApiError) -> int:
        client = self._client
        return int(self._has_begun and await client.link.call("fail", client.number, error))
