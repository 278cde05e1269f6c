"""The main port's routes. Whatever is not named here cannot reach an engine."""

import re
import time
from collections.abc import Callable
from typing import Any

from aiohttp import web

from router.protocol.apis import APIS, FORM_PASS_THROUGH, JSON_PASS_THROUGH
from router.protocol.errors import ApiError
from router.protocol.request import Request
from router.proxy.body import Body
from router.proxy.call import Call
from router.proxy.callers import Tenant
from router.proxy.exchange import Exchange
from router.proxy.explain import explain
from router.proxy.models import list_models
from router.proxy.owners import RESPONSE_ID
from router.proxy.parts import Parts
from router.render.job import Job

_WITH_BODY = frozenset({*APIS, *JSON_PASS_THROUGH, *FORM_PASS_THROUGH})
_STORED_RESPONSE = re.compile(rf"/v1/responses/({RESPONSE_ID})(/cancel)?").fullmatch


class App:
    def __init__(self, parts: Parts, is_draining: Callable[[], bool]) -> None:
        self._parts = parts
        self._is_draining = is_draining

    async def handle(self, client: web.BaseRequest) -> web.StreamResponse:
        """Raises ApiError."""
        parts, path = self._parts, client.rel_url.raw_path
        if path in _WITH_BODY:
            _expect(client, "POST")
            return await self._forward(client, path, None)
        if stored := _STORED_RESPONSE(path):
            _expect(client, "POST" if stored[2] else "GET")
            return await self._forward(client, path, stored[1])
        if path == "/health":
            _expect(client, "GET")
            return web.Response()
        if path == "/ready":
            _expect(client, "GET")
            return self._readiness()
        if path == "/v1/models":
            _expect(client, "GET")
            parts.callers.admit(client)
            headers = parts.callers.onward_headers(client)
            return web.json_response(await list_models(parts.fleet, parts.session, headers))
        raise ApiError(404, "no_route", f"This router does not serve {path[:200]}.")

    def _readiness(self) -> web.Response:
        if self._is_draining():
            return web.Response(status=503, text="draining\n")
        if not self._parts.fleet.any_model.targets:
            return web.Response(status=503, text="no backend is available\n")
        return web.Response()

    async def _forward(
        self, client: web.BaseRequest, path: str, response_id: str | None
    ) -> web.StreamResponse:
        parts = self._parts
        tenant = parts.callers.admit(client)
        body = Body(parts.settings.limits, parts.stats)
        parts.stats.open_requests += 1
        try:
            call = await self._receive(client, path, tenant, body)
            owner = None
            if response_id := response_id or call.request.previous_response_id:
                owner = await parts.owners.find(tenant.caller.scope, response_id, call.headers)
            return await Exchange(parts, call, owner).run()
        finally:
            parts.stats.open_requests -= 1
            body.release()

    async def explain(self, client: web.BaseRequest, path: str) -> dict[str, Any]:
        """For the admin port, which asks for no key."""
        parts = self._parts
        body = Body(parts.settings.limits, parts.stats)
        try:
            return await explain(
                parts, await self._receive(client, path, parts.callers.for_admin(client), body)
            )
        finally:
            body.release()

    async def _receive(
        self, client: web.BaseRequest, path: str, tenant: Tenant, body: Body
    ) -> Call:
        parts = self._parts
        await body.receive(client)
        received_at = time.monotonic()
        if path in _WITH_BODY:
            request = await parts.reader.read(path, body, tenant.caller)
        else:
            request = Request(path, {}, tenant.caller.scope, None)
        api, headers = APIS.get(path), parts.callers.onward_headers(client)
        job = Job(api, request, body.pieces, headers) if api else None
        return Call(client, tenant, body, request, headers, job, api, received_at)


def _expect(client: web.BaseRequest, method: str) -> None:
    if client.method != method and (client.method, method) != ("HEAD", "GET"):
        error = ApiError(405, "no_route", f"This route takes {method}.")
        raise error.with_header("Allow", method)
