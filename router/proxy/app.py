"""The main port's routes. Whatever is not named here cannot reach an engine."""

import re
from collections.abc import Callable
from typing import Any

from aiohttp import web

from router.admin.journal import Story
from router.protocol.apis import WITH_BODY
from router.protocol.errors import ApiError
from router.protocol.isolation import owned_id
from router.proxy.body import Body
from router.proxy.delivery import REQUEST_ID_HEADER
from router.proxy.exchange import Exchange
from router.proxy.explain import explain
from router.proxy.gallery import PIXEL_ROUTE
from router.proxy.intake import receive
from router.proxy.models import fleet_models
from router.proxy.owners import RESPONSE_ID
from router.proxy.parts import Parts

_STORED_RESPONSE = re.compile(rf"/v1/responses/({RESPONSE_ID})(/cancel)?").fullmatch


class App:
    def __init__(self, parts: Parts, is_draining: Callable[[], bool]) -> None:
        self._parts = parts
        self._is_draining = is_draining

    async def handle(self, client: web.BaseRequest) -> web.StreamResponse:
        """Raises ApiError."""
        parts, path = self._parts, client.rel_url.raw_path
        if path in WITH_BODY:
            _expect(client, "POST")
            return await self._forward(client, path, None)
        if stored := _STORED_RESPONSE(path):
            _expect(client, "POST" if stored[2] else "GET")
            return await self._forward(client, path, stored[1])
        if path == "/health":
            _expect(client, "GET")
            is_own_probe = client.headers.get("Via", "").startswith(parts.fleet.via)
            return web.Response(status=508 if is_own_probe else 200)
        if path == "/ready":
            _expect(client, "GET")
            return self._readiness()
        if path == "/v1/models":
            _expect(client, "GET")
            parts.callers.admit(client)
            headers = parts.callers.onward_headers(client)
            return web.json_response(body=await fleet_models(parts.fleet, parts.upstream, headers))
        if parts.gallery and path.startswith(PIXEL_ROUTE):
            _expect(client, "GET")
            return parts.gallery.pixels(path.removeprefix(PIXEL_ROUTE))
        raise ApiError(404, "no_route", f"This router does not serve {path[:200]}.")

    def _readiness(self) -> web.Response:
        if self._is_draining():
            return web.Response(status=503, text="draining\n")
        if not self._parts.roster.lineup(None).route.targets:
            return web.Response(status=503, text="no backend is available\n")
        return web.Response()

    async def _forward(
        self, client: web.BaseRequest, path: str, response_id: str | None
    ) -> web.StreamResponse:
        parts = self._parts
        story = parts.journal.begin("/v1/responses/{id}" if response_id else path, client.headers)
        body = Body(parts.settings.limits, parts.stats)
        call = status = refusal = None
        parts.stats.open_requests += 1
        try:
            tenant = parts.callers.admit(client)
            if response_id and tenant.caller.owner:
                response_id = owned_id(response_id, tenant.caller.owner)
                client = _asking_for(client, response_id)
            call = await receive(parts, client, path, tenant, body, story)
            owner = None
            if response_id := response_id or call.request.previous_response_id:
                owner = await parts.owners.find(tenant.caller.scope, response_id, call.headers)
            reply = await Exchange(parts, call, owner).run()
            status = reply.status
            return reply
        except ApiError as error:
            status, refusal = error.status, error.reason
            if parts.settings.reply_headers:
                error.with_header(REQUEST_ID_HEADER, story.id)
            raise
        finally:
            parts.stats.open_requests -= 1
            call.let_go_of_body() if call else body.release()
            parts.journal.finish(story, status, refusal)

    async def explain(self, client: web.BaseRequest, path: str) -> dict[str, Any]:
        """For the admin port. It takes the same key as the request that it explains."""
        parts = self._parts
        body, call = Body(parts.settings.limits, parts.stats), None
        try:
            tenant = parts.callers.admit(client)
            call = await receive(parts, client, path, tenant, body, Story("", path))
            return await explain(parts, call)
        finally:
            call.let_go_of_body() if call else body.release()


def _asking_for(client: web.BaseRequest, response_id: str) -> web.BaseRequest:
    segments = client.rel_url.raw_path.split("/")
    segments[3] = response_id
    url = client.rel_url.with_path("/".join(segments), encoded=True, keep_query=True)
    return client.clone(rel_url=url)


def _expect(client: web.BaseRequest, method: str) -> None:
    if client.method != method and (client.method, method) != ("HEAD", "GET"):
        error = ApiError(405, "no_route", f"This route takes {method}.")
        raise error.with_header("Allow", method)
