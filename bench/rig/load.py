"""The loads of the data path benchmark. Each gives a rate, and the router's CPU time for it."""

import asyncio
import random
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from bench.rig.probe import health_prober
from bench.rig.servers import BenchmarkError, Program
from bench.rig.stub import BLOCK_BYTES, CHUNK, MODEL, NAME_BYTES, Stub

CONNECTIONS, STREAMS = 32, 500
WARMUP_S = 1.0
LARGE_BYTES, LARGE_CLIENTS = 32_000_000, 2
FLOOD_BATCH_BLOCKS, FLOOD_BLOCKS_PER_S = 512, 100_000


@dataclass(frozen=True)
class Rate:
    count: int
    seconds: float
    cpu_seconds: float

    @property
    def per_s(self) -> float:
        return self.count / self.seconds

    @property
    def per_cpu_s(self) -> float:
        return self.count / self.cpu_seconds

    @property
    def busy(self) -> float:
        return self.cpu_seconds / self.seconds


async def _rate(router: Program, count: Callable[[], int], seconds: float) -> Rate:
    """Measures a load that has already started, after a warm-up."""
    idle = count()
    async with asyncio.timeout(30):
        while count() == idle:
            await asyncio.sleep(0.01)
    await asyncio.sleep(WARMUP_S)
    cpu_s, counted, began = router.cpu_seconds(), count(), time.monotonic()
    await asyncio.sleep(seconds)
    return Rate(count() - counted, time.monotonic() - began, router.cpu_seconds() - cpu_s)


class _Wrk:
    """Sends requests for the length of an `async with`, and fails if any got an error."""

    def __init__(self, router: Program, kind: str, size: int, connections: int, seed: int) -> None:
        script = Path(__file__).with_name("bodies.lua")
        self._arguments = ["-t1", f"-c{connections}", "-d1h", "--timeout=30s", f"-s{script}"]
        self._arguments += [router.url, "--", kind, str(size), str(seed)]

    async def __aenter__(self) -> None:
        self._process = await asyncio.create_subprocess_exec(
            "wrk", *self._arguments, stdout=asyncio.subprocess.PIPE
        )

    async def __aexit__(self, error_type: object, *error: object) -> None:
        self._process.send_signal(signal.SIGINT)  # which makes it report
        output, _ = await self._process.communicate()
        if error_type is None:
            replies, errors = map(int, output.split()[-2:])
            if errors or not replies:
                raise BenchmarkError(f"not every request succeeded:\n{output.decode()}")


def _answered(backends: Sequence[Stub]) -> int:
    return sum(backend.answered for backend in backends)


async def requests(
    kind: str, size: int, router: Program, backends: Sequence[Stub], seconds: float
) -> Rate:
    async with _Wrk(router, kind, size, CONNECTIONS, random.getrandbits(31)):
        return await _rate(router, lambda: _answered(backends), seconds)


class _Reader(asyncio.Protocol):
    """Has the backend send a stream's next chunk once the last has come through the router.

    Left to run ahead, chunks pile up behind a slow router, which then relays many in one write
    and looks fast. In lockstep, every chunk costs it a read and a write.
    """

    def __init__(self, name: bytes, backends: Sequence[Stub]) -> None:
        self.chunks = 0
        self.failure: str | None = None
        self._name = name
        self._backends = backends
        self._source: asyncio.Transport | None = None
        self._has_status = False

    def data_received(self, data: bytes) -> None:
        if not self._has_status:
            self._has_status = True
            if not data.startswith(b"HTTP/1.1 200"):
                self.failure = repr(data[:200])
            sources = (backend.streams.pop(self._name, None) for backend in self._backends)
            self._source = next(filter(None, sources), None)
        if b"\n\n" in data:
            self.chunks += 1
            if self.chunks > 1:
                self.ask()

    def ask(self) -> None:
        if self._source and not self._source.is_closing():
            self._source.write(CHUNK)

    def connection_lost(self, error: Exception | None) -> None:
        self.failure = self.failure or "the stream was cut"


async def chunks(router: Program, backends: Sequence[Stub], seconds: float) -> Rate:
    loop, readers, transports = asyncio.get_running_loop(), [], []
    try:
        for _ in range(STREAMS):
            readers.append(
                _Reader(name := random.randbytes(NAME_BYTES // 2).hex().encode(), backends)
            )
            transport, _ = await loop.create_connection(
                lambda: readers[-1], "127.0.0.1", router.port
            )
            transports.append(transport)
            transport.write(_stream_request(name))
        async with asyncio.timeout(30):
            while not all(reader.chunks or reader.failure for reader in readers):
                await asyncio.sleep(0.01)
        for reader in readers:
            reader.ask()
        before = [reader.chunks for reader in readers]
        rate = await _rate(router, lambda: sum(reader.chunks for reader in readers), seconds)
        for reader, earlier in zip(readers, before, strict=True):
            if reader.failure or reader.chunks == earlier:
                raise BenchmarkError(f"a stream failed: {reader.failure or 'it stalled'}")
        return rate
    finally:
        for transport in transports:
            transport.abort()


def _stream_request(name: bytes) -> bytes:
    messages = [{"role": "user", "content": name.decode() + " words" * 300}]
    options = {"stream": True, "stream_options": {"include_usage": True}}
    body = msgspec.json.encode({"model": MODEL, **options, "messages": messages})
    return (
        b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    )


async def health(
    router: Program, backends: Sequence[Stub], seconds: float
) -> tuple[list[float], Rate]:
    """The times of /health under large bodies and an event flood, and the rate of the bodies."""
    async with health_prober(router.url) as probe:
        flood = asyncio.create_task(_flood(backends))
        try:
            async with _Wrk(router, "large", LARGE_BYTES, LARGE_CLIENTS, random.getrandbits(31)):
                await _rate(router, lambda: _answered(backends), 0)
                times = probe(seconds + WARMUP_S)
                rate = await _rate(router, lambda: _answered(backends), seconds)
                return await times, rate
        finally:
            flood.cancel()


async def _flood(backends: Sequence[Stub]) -> None:
    due_at = time.monotonic()
    while True:
        for backend in backends:
            backend.prefill(memoryview(random.randbytes(FLOOD_BATCH_BLOCKS * BLOCK_BYTES)))
            due_at += FLOOD_BATCH_BLOCKS / FLOOD_BLOCKS_PER_S
            await asyncio.sleep(due_at - time.monotonic())
