"""The admin port."""

import asyncio
import contextlib
import copy
from collections.abc import Awaitable, Callable, Collection, Mapping

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.registry import Collector

from router.admin.drain import DrainRoute
from router.admin.origin import refuse_other_sites
from router.admin.page import status_page
from router.admin.state import State, describe_choice
from router.client import Client, Response, json_response
from router.protocol.apis import APIS
from router.protocol.errors import ApiError
from router.routing.intake import Body, BodyMemory
from router.routing.job import Tenant
from router.routing.router import Explanation
from router.settings import LimitSettings

EXPLAIN = "/explain"
SERIES_PER_TURN = 500
_SMALL_BODY = LimitSettings(body_bytes=1 << 16, upload_s=10.0)
ROUTES = {
    "GET /": "The status page.",
    "GET /metrics": "Prometheus metrics.",
    "GET /state": "The fleet and the latest decisions, as JSON.",
    "GET /insight": "Why tokens were recomputed and what would fix it, as JSON.",
    f"POST {EXPLAIN}/<inference path>": "Where a request would go, and why.",
    "POST /drain": 'Drains the backend `{"url": ...}`, and answers when it may be stopped.',
    "DELETE /drain": "With the same body, puts it back in service.",
}


class Admin:
    def __init__(
        self,
        metrics: Collector,
        state: State,
        explain: Callable[[Client, str], Awaitable[Explanation]],
        drain: DrainRoute,
        identify: Callable[[Mapping[str, str]], Tenant] | None,  # if there are tenants
        names: Collection[str],
    ) -> None:
        self._collectors = metrics, ProcessCollector(registry=None)
        self._state = state
        self._explain = explain
        self._drain = drain
        self._identify = identify
        self._names = names
        self._page, self._page_headers = status_page()

    async def handle(self, request: Client) -> Response:
        """Raises ApiError."""
        refuse_other_sites(request, self._names)
        method, path = request.method, request.path
        if method == "POST" and path.startswith(EXPLAIN) and path.removeprefix(EXPLAIN) in APIS:
            explanation = await self._explain(request, path.removeprefix(EXPLAIN))
            return json_response(describe_choice(*explanation))
        if method in ("POST", "DELETE") and path == "/drain":
            body, key = await _small_body(request), request.headers.get("Authorization", "")
            return json_response(await self._drain.answer(method, body, request.remote, key))
        if method == "GET" and path == "/":
            return Response(body=self._page, headers=self._page_headers)
        if method == "GET" and path == "/state":
            return json_response(await self._state.describe(self._tenant(request)))
        if method == "GET" and path == "/insight":
            return json_response(self._state.insight(self._tenant(request)))
        if method == "GET" and path == "/metrics":
            return await self._metrics()
        raise ApiError(404, "no_route", f"The admin port has {', '.join(ROUTES)}.")

    def _tenant(self, request: Client) -> str | None:
        """Probes ask with no key, so the lack of one only hides the decisions."""
        with contextlib.suppress(ApiError):
            return self._identify(request.headers).name if self._identify else None
        return ""

    async def _metrics(self) -> Response:
        """A large fleet has thousands of series, so requests get turns in between.

        But only a few: a saturated router's turns are long, and a scrape would time out.
        """
        page, series = [], 0
        for family in (family for one in self._collectors for family in one.collect()):
            for start in range(0, len(family.samples) or 1, SERIES_PER_TURN):
                part = copy.copy(family)
                part.samples = family.samples[start : start + SERIES_PER_TURN]
                series += len(part.samples)
                if series > SERIES_PER_TURN:  # first, since a large family has just been built
                    series = len(part.samples)
                    await asyncio.sleep(0)
                text = generate_latest(_OneFamily(part))
                page.append(text.split(b"\n", 2)[2] if start else text)  # HELP and TYPE come once
        return Response(body=b"".join(page), headers={"Content-Type": CONTENT_TYPE_LATEST})


async def _small_body(request: Client) -> bytes:
    """Raises ApiError."""
    body = Body(BodyMemory(_SMALL_BODY))
    await request.upload(body)
    return b"".join(body.pieces)


class _OneFamily(Collector):
    def __init__(self, family: Metric) -> None:
        self._family = family

    def collect(self) -> list[Metric]:
        return [self._family]
