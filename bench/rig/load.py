"""The loads of the data path benchmark. They run in the stubs' process, and so share their clock.

A stream gets its next chunk only when the last has come through. Left to run ahead, chunks pile up
behind a slow router, which then relays many in one write and looks fast.
"""

import asyncio
import itertools
import math
import random
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from typing import cast

import httptools

from bench.rig import prompts
from bench.rig.probe import health_prober
from bench.rig.prompts import Chat
from bench.rig.servers import BenchmarkError
from bench.rig.stub import BLOCK_BYTES, CHUNK, Stub

CONNECTIONS, STREAMS, REPLY_TOKENS = 32, 2000, 256
LARGE_BYTES, LARGE_CLIENTS = 32_000_000, 2
FLOOD_BATCH_BLOCKS, FLOOD_BLOCKS_PER_S = 512, 100_000
_HEAD = (
    b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\n"
    b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n"
)


class _Client(asyncio.Protocol):
    def __init__(self, backends: Sequence[Stub]) -> None:
        self.chunks, self.reply_tokens = 0, REPLY_TOKENS
        self.on_chunk: Callable[[_Client], None] = _Client.until_the_end
        self.asked_at = 0.0  # while a chunk is on its way
        self._backends = backends
        self._parser = httptools.HttpResponseParser(self)
        self.data_received = self._parser.feed_data  # type: ignore[method-assign, assignment]
        self.reply = asyncio.Future[float]()

    def post(self, chat: Chat) -> asyncio.Future[float]:
        """The seconds until the reply's first byte, once it is whole."""
        self._chat, self.chunks, self.reply = chat, 0, asyncio.Future()
        pieces = chat.pieces()
        self._sent_at = time.perf_counter()
        self.transport.writelines([_HEAD % sum(map(len, pieces)), *pieces])
        return self.reply

    def ask(self) -> None:
        self.asked_at = time.perf_counter()
        self._source.write(CHUNK)

    def until_the_end(self) -> None:
        if self.chunks < self.reply_tokens:
            self.ask()
        elif self.chunks == self.reply_tokens:
            self._source.write(self._ending)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._fail("the connection was cut")

    def on_headers_complete(self) -> None:
        self._waited_s = time.perf_counter() - self._sent_at
        if (status := self._parser.get_status_code()) != 200:
            self._fail(f"it answered {status}")
        elif self._chat.streamed:
            found = (backend.streams.pop(self._chat.name, None) for backend in self._backends)
            self._source, self._ending = next(filter(None, found))

    def on_body(self, piece: bytes) -> None:
        if self._chat.streamed and piece.endswith(b"\n\n"):
            self.chunks += 1
            self.on_chunk(self)

    def on_message_complete(self) -> None:
        if not self.reply.done():
            self.reply.set_result(self._waited_s)

    def _fail(self, why: str) -> None:
        if not self.reply.done():
            self.reply.set_exception(BenchmarkError(f"a request failed: {why}"))


@asynccontextmanager
async def _clients(port: int, backends: Sequence[Stub], count: int) -> AsyncIterator[list[_Client]]:
    connect, clients = asyncio.get_running_loop().create_connection, list[_Client]()
    try:
        for _ in range(count):
            clients.append((await connect(lambda: _Client(backends), "127.0.0.1", port))[1])
        yield clients
    finally:
        for client in clients:
            client.reply.cancel()
            client.transport.abort()


class Requests:
    def __init__(self, chats: Iterator[Chat], clients: list[_Client]) -> None:
        self._chats = chats
        self._clients = clients

    async def saturate(self, seconds: float, reply_tokens: int = REPLY_TOKENS) -> int:
        """Returns how many were answered, which is all that were sent."""
        ends_at = time.monotonic() + seconds

        async def keep_asking(client: _Client) -> int:
            count, client.reply_tokens = 0, reply_tokens
            while not count or time.monotonic() < ends_at:
                await client.post(next(self._chats))
                count += 1
            return count

        return sum(await asyncio.gather(*map(keep_asking, self._clients)))

    async def pace(self, per_s: float, seconds: float) -> list[float]:
        """Poisson arrivals. Returns each one's seconds until its reply's first byte."""
        idle, due_at, replies = asyncio.Queue[_Client](), time.monotonic(), []
        for client in self._clients:
            idle.put_nowait(client)

        async def ask() -> float:
            came_at, client = time.perf_counter(), await idle.get()
            waited_s = time.perf_counter() - came_at + await client.post(next(self._chats))
            idle.put_nowait(client)
            return waited_s

        gaps = random.Random(0)
        for _ in range(max(100, math.ceil(per_s * seconds))):
            due_at += gaps.expovariate(per_s)
            if due_at > time.monotonic():
                await asyncio.sleep(due_at - time.monotonic())
            replies.append(asyncio.create_task(ask()))
        return await asyncio.gather(*replies)


@asynccontextmanager
async def requests(
    chats: Callable[[], Iterator[Chat]], port: int, backends: Sequence[Stub]
) -> AsyncIterator[Requests]:
    async with _clients(port, backends, CONNECTIONS) as clients:
        yield Requests(chats(), clients)


class Chunks:
    def __init__(self, clients: list[_Client]) -> None:
        self._clients = clients

    async def saturate(self, seconds: float) -> int:
        before = sum(client.chunks for client in self._clients)
        self._on_chunk(_Client.ask)
        for client in self._clients:
            client.ask()
        await asyncio.sleep(seconds)
        await self.settle(lambda seconds: None)
        return sum(client.chunks for client in self._clients) - before

    async def pace(self, per_s: float, seconds: float) -> list[float]:
        """The streams take turns. Returns each chunk's seconds from the backend to the client."""
        delays_s: list[float] = []
        self._note_arrivals(delays_s.append)
        turns, began, sent = itertools.cycle(self._clients), time.monotonic(), 0
        while (elapsed_s := time.monotonic() - began) < seconds:
            for client in itertools.islice(turns, due := int(per_s * elapsed_s) - sent):
                if not client.asked_at:
                    client.ask()
            sent += due
            await asyncio.sleep(0.001)
        await self.settle(delays_s.append)
        return delays_s

    async def settle(self, note: Callable[[float], None]) -> None:
        """Waits for the chunks that are on their way."""
        self._note_arrivals(note)
        async with asyncio.timeout(60):
            while any(client.asked_at for client in self._clients):
                for client in self._clients:
                    if client.reply.done():
                        raise client.reply.exception() or BenchmarkError("a stream has ended")
                await asyncio.sleep(0.005)

    def _note_arrivals(self, note: Callable[[float], None]) -> None:
        def arrived(client: _Client) -> None:
            note(time.perf_counter() - client.asked_at)
            client.asked_at = 0.0

        self._on_chunk(arrived)

    def _on_chunk(self, callback: Callable[[_Client], None]) -> None:
        for client in self._clients:
            client.on_chunk = callback


@asynccontextmanager
async def chunks(port: int, backends: Sequence[Stub]) -> AsyncIterator[Chunks]:
    async with _clients(port, backends, STREAMS) as clients:
        chats = prompts.new(2000, streamed=True)
        for start in range(0, STREAMS, 100):
            for client in clients[start : start + 100]:
                client.asked_at = time.perf_counter()
                client.post(next(chats))
            await Chunks(clients[start : start + 100]).settle(lambda seconds: None)
        yield Chunks(clients)


async def health(port: int, backends: Sequence[Stub], seconds: float) -> tuple[list[float], float]:
    """The times of /health under large bodies and an event flood, and the rate of the bodies."""
    async with (
        health_prober(f"http://127.0.0.1:{port}") as probe,
        _clients(port, backends, LARGE_CLIENTS) as clients,
    ):
        flood = asyncio.create_task(_flood(backends))
        try:
            bodies = Requests(prompts.large(LARGE_BYTES), clients)
            await bodies.saturate(1.0)
            times, began = probe(seconds), time.monotonic()
            per_s = await bodies.saturate(seconds) / (time.monotonic() - began)
            return await times, per_s
        finally:
            flood.cancel()


async def _flood(backends: Sequence[Stub]) -> None:
    due_at = time.monotonic()
    while True:
        for backend in backends:
            backend.prefill(memoryview(random.randbytes(FLOOD_BATCH_BLOCKS * BLOCK_BYTES)))
            due_at += FLOOD_BATCH_BLOCKS / FLOOD_BLOCKS_PER_S
            await asyncio.sleep(due_at - time.monotonic())
