"""A render server or an engine, which turns a file's requests into tokens."""

from router.cache.keys import Geometry, layout_key
from router.engines.base import Engine, Failure
from router.engines.identity import Identity, identify
from router.layout.renderers import with_fields
from router.protocol.apis import APIS
from router.protocol.prompt import Layout
from router.protocol.request import Request
from router.tools.loadtest.errors import BenchError
from router.upstream import Upstream, describe

TIMEOUT_S, IDENTIFY_TIMEOUT_S = 120.0, 10.0
_BLOCKS = Geometry(16)


class RejectedError(Exception):
    pass


class RenderServer:
    def __init__(self, upstream: Upstream, url: str, api_key: str | None) -> None:
        self.url = url
        self._upstream = upstream
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._identity = Identity()
        self._missing: set[str] = set()  # routes

    @property
    def engine(self) -> Engine:
        return self._identity.engine

    async def identify(self) -> None:
        """Raises BenchError."""

        async def get(path: str) -> tuple[int, bytes]:
            return await self._upstream.fetch(self.url, path, self._headers, (), IDENTIFY_TIMEOUT_S)

        try:
            self._identity = await identify(get)
        except OSError as error:
            raise BenchError(f"cannot use {self.url}: {describe(error)}") from error
        if self._identity.needs_key:
            raise BenchError(f"{self.url} needs another key: give it with --api-key")

    async def tokens(self, request: Request, body: bytes) -> tuple[bytes, int]:
        """Packed, with each media item's hash among them; and how many the request has.

        Raises RejectedError or BenchError.
        """
        if request.own_layout:
            return request.own_layout.tokens, len(request.own_layout)
        # A render server knows no adapter, and a log may have another name for the model.
        base = self._identity.base
        model = {"model": base.id} if base and request.model not in self._identity.cards else {}
        for route in self.engine.layout_routes(APIS[request.path], request):
            if route.path in self._missing:
                continue
            sent = with_fields([body], {**route.fields, **model})
            try:
                status, reply = await self._upstream.fetch(
                    self.url, route.path, self._headers, sent, TIMEOUT_S
                )
            except OSError as error:
                raise BenchError(f"cannot use {self.url}: {describe(error)}") from error
            if Failure.NO_ROUTE in self.engine.diagnose(status, reply):
                self._missing.add(route.path)
                continue
            if status != 200:
                raise RejectedError(f"{status} {reply[:200].decode(errors='replace')!r}")
            try:
                layout = route.parse(reply, None)
            except ValueError:
                raise RejectedError(f"the reply of {route.path} holds no tokens") from None
            key = layout_key(Layout(layout.tokens, layout.media), _BLOCKS)
            return key, len(layout) + layout.sibling_tokens
        raise RejectedError("the server has no route that renders it")
