import asyncio

import pytest
from aiohttp import web

from router.media.store import MediaStore
from tests.support.ports import reserved_port


class Origin:
    """A loopback web server that gives the reply set for each path."""

    def __init__(self):
        self.requests = []
        self.connections = 0
        self.asked = asyncio.Event()
        self.may_answer = asyncio.Event()
        self.may_answer.set()
        self.hung_up = asyncio.Event()
        self._replies = {}

    async def start(self):
        self._web = web.Server(self._handle, handler_cancellation=True)
        loop = asyncio.get_running_loop()
        self.port = reserved_port()
        self._listener = await loop.create_server(self._accept, "127.0.0.1", self.port)

    async def stop(self):
        self._listener.close()
        self._web.pre_shutdown()
        await self._web.shutdown(0.1)

    def serve(self, body=b"", headers=None, status=200, path="/image", host="127.0.0.1"):
        """`body` may be a handler. Returns the URL."""
        self._replies[path] = (body, headers or {}, status)
        return f"http://{host}:{self.port}{path}"

    def _accept(self):
        self.connections += 1
        return self._web()

    async def _handle(self, request):
        self.requests.append(request)
        body, headers, status = self._replies[request.raw_path]
        self.asked.set()
        try:
            await self.may_answer.wait()
        except asyncio.CancelledError:
            self.hung_up.set()
            raise
        if callable(body):
            return await body(request)
        return web.Response(body=body, headers=headers, status=status)


@pytest.fixture
async def origin():
    server = Origin()
    await server.start()
    yield server
    await server.stop()


@pytest.fixture
async def make_store():
    stores = []

    def make(allowed_hosts=("127.0.0.1",), max_bytes=10**7):
        stores.append(MediaStore(allowed_hosts, max_bytes))
        return stores[-1]

    yield make
    for store in stores:
        await store.close()


@pytest.fixture
async def store(make_store):
    return make_store()
