"""Spreads connections as a Kubernetes Service does: at random, and blind to what they carry."""

import asyncio
import contextlib
import random
import threading
from collections.abc import Iterator

import uvloop

from tests.vllm.harness.process import free_port


class Balancer:
    def __init__(self, ports: list[int]) -> None:
        self.ports = ports  # replace the list to change where new connections go
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self._random = random.Random(0)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        listening, stop = threading.Event(), threading.Event()

        async def serve() -> None:
            server = await asyncio.start_server(self._join, "127.0.0.1", self._port)
            listening.set()
            await asyncio.to_thread(stop.wait)
            server.close()

        thread = threading.Thread(target=lambda: uvloop.run(serve()))
        thread.start()
        try:
            if not listening.wait(10):
                raise TimeoutError("the balancer did not start")
            yield
        finally:
            stop.set()
            thread.join()

    async def _join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            port = self._random.choice(self.ports)
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError, RuntimeError):
        while piece := await reader.read(1 << 16):
            writer.write(piece)
            await writer.drain()
