"""The admin port."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, ProcessCollector
from prometheus_client.exposition import generate_latest
from prometheus_client.registry import Collector

from router.admin.origin import refuse_other_sites
from router.admin.page import status_page
from router.protocol.apis import APIS
from router.protocol.errors import ApiError

EXPLAIN = "/explain"
SERIES_PER_TURN = 500


class Admin:
    def __init__(
        self,
        metrics: Collector,
        state: Callable[[web.BaseRequest], dict[str, Any]],
        explain: Callable[[web.BaseRequest, str], Awaitable[dict[str, Any]]],
        names: Collection[str] = (),
    ) -> None:
        self._names = names
        self._registry = CollectorRegistry()
        self._registry.register(metrics)
        ProcessCollector(registry=self._registry)
        self._state = state
        self._explain = explain
        self._page, self._page_headers = status_page()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Raises ApiError."""
        refuse_other_sites(request, self._names)
        method, path = request.method, request.path
        if method == "POST" and path.startswith(EXPLAIN) and path.removeprefix(EXPLAIN) in APIS:
            return web.json_response(await self._explain(request, path.removeprefix(EXPLAIN)))
        if method == "GET" and path == "/":
            return web.Response(body=self._page, headers=self._page_headers)
        if method == "GET" and path == "/state":
            return web.json_response(self._state(request))
        if method == "GET" and path == "/metrics":
            return await self._metrics()
        routes = "GET /, GET /metrics, GET /state and POST /explain/<inference path>"
        raise ApiError(404, "no_route", f"The admin port has {routes}.")

    async def _metrics(self) -> web.Response:
        """A large fleet has thousands of series, so requests get turns in between.

        But only a few: a saturated router's turns are long, and a scrape would time out.
        """
        page, series = [], 0
        for family in list(self._registry.collect()):
            page.append(generate_latest(_OneFamily(family)))
            series += len(family.samples)
            if series >= SERIES_PER_TURN:
                series = 0
                await asyncio.sleep(0)
        return web.Response(body=b"".join(page), headers={"Content-Type": CONTENT_TYPE_LATEST})


class _OneFamily(Collector):
    def __init__(self, family: Metric) -> None:
        self._family = family

    def collect(self) -> list[Metric]:
        return [self._family]
