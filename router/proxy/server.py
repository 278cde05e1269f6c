"""The main port's routes, and the way of a request. No other path can reach an engine."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from router.client import Client, Response, json_response, text_response
from router.fleet.health import StalledError
from router.media.frontend import PIXEL_ROUTE, FrontendDecoder
from router.protocol.apis import (
    APIS,
    FORM_PASS_THROUGH,
    JSON_PASS_THROUGH,
    REALTIME,
    Api,
)
from router.protocol.errors import ApiError
from router.proxy.cors import Cors, is_preflight
from router.proxy.realtime import Realtime
from router.proxy.relay import AbortedError, Attempt, Relaying
from router.routing.door import STORED, FrontDoor, check_method, route_of
from router.routing.intake import Body
from router.routing.plan import Plan
from router.routing.router import Explanation
from router.routing.stats import Trace
from router.upstream import UpstreamError

_PIXELS = PIXEL_ROUTE + "{token}"
_OWN_PAGES = ("/v1/models", "/health", "/ready")


@dataclass(slots=True, kw_only=True)
class Proxy(FrontDoor):
    open_relay: Callable[[Any, Api | None], Relaying]  # for the kind of client that the port has
    cors: Cors
    realtime: Realtime
    decoder: FrontendDecoder | None
    is_draining: Callable[[], bool]
    own_via: str  # marks this router's probes, so that it knows one that reaches itself

    async def handle(self, client: Client) -> Response | None:
        """Raises ApiError."""
        if (origin := client.headers.get("Origin")) is None:
            return await self._dispatch(client)
        if is_preflight(client):
            return await self.cors.preflight(client.headers)
        try:
            reply = await self._dispatch(client)
        except ApiError as error:
            error.headers |= await self.cors.reply_headers(origin)
            raise
        if reply and client.path in _OWN_PAGES:
            reply.headers.update(await self.cors.reply_headers(origin))
        return reply

    async def _dispatch(self, client: Client) -> Response | None:
        path = client.path
        route = _PIXELS if self.decoder and path.startswith(PIXEL_ROUTE) else route_of(path)
        check_method(client.method, path, _METHODS.get(route))
        return await ROUTES[route][1](self, client, route)

    async def forward(self, client: Client, route: str) -> None:
        """The way of a request."""
        router, path = self.router, client.path
        trace = router.open(route.removesuffix("/cancel"), client.headers)
        body, relay = Body(self.intake.memory), self.open_relay(client, APIS.get(path))
        try:
            job = await self.receive(path, client.headers.copy(), body, client.upload, trace)
            await router.lay_out(job)  # from the memo, or by a render
            while True:
                plan = await router.plan(job)  # match, choose, and run any earlier stages
                try:
                    if status := await self._relay(client, plan, relay):
                        trace.status = status
                        # The replies of one turn of the loop go out before any is checked.
                        await asyncio.sleep(0)
                        return
                except (UpstreamError, StalledError, AbortedError, TimeoutError) as error:
                    self.retries.after_error(plan, error)
                finally:
                    plan.close()  # verify the prediction, and release the load
        except ApiError as error:
            self.note_error(trace, error)
            if not (status := await relay.fail(error)):
                raise
            trace.status = status  # which went out before the error
        finally:
            body.release()
            router.close(trace)

    async def _relay(self, client: Client, plan: Plan, relay: Relaying) -> int:
        """The status that the client got, or 0 if the request is to be sent again."""
        request, health = plan.job.request, plan.rank.health
        async with self.guard(plan) as plan.waiter:
            try:
                status, first = await relay.begin(
                    Attempt(
                        plan.backend.url,
                        f"{request.path}?{client.query}" if client.query else request.path,
                        plan.headers(),
                        await plan.body(),
                        self.added_headers(plan),
                        self.silence_s,
                        may_reuse=not request.has_side_effect,  # one may be closing just now
                        may_hold=not request.is_background,
                        may_go_ahead=plan.is_settled_by_a_token,
                    )
                )
                if status != 200 and await self.retries.after_reply(plan, status, first):
                    return 0
                if status == 200 and plan.job.is_unlisted:
                    await self.retries.after_unlisted(plan)
                plan.begin(status or 200)
                try:
                    status = await relay.run(first, plan.feed, health)
                except ApiError:
                    plan.outcome = "backend_error"
                    raise
            finally:
                relay.release()
        plan.finish()
        return status

    async def explain(self, client: Client, path: str) -> Explanation:
        """For the admin port. It takes the same key as the request that it explains."""
        body = Body(self.intake.memory)
        try:
            job = await self.receive(
                path, client.headers.copy(), body, client.upload, Trace("", path)
            )
            return await self.router.explain(job)
        finally:
            body.release()

    async def session(self, client: Client, route: str) -> None:
        await self.realtime.relay(client, route)

    async def models(self, client: Client, route: str) -> Response:
        return json_response(await self.list_models(client.headers.copy()))

    async def health(self, client: Client, route: str) -> Response:
        is_own_probe = client.headers.get("Via", "").startswith(self.own_via)
        return Response(508 if is_own_probe else 200)

    async def ready(self, client: Client, route: str) -> Response:
        if self.is_draining():
            return text_response(503, "draining\n")
        if not self.is_ready():
            return text_response(503, "no backend is available\n")
        return Response()

    async def pixels(self, client: Client, route: str) -> Response:
        assert self.decoder
        pixels = self.decoder.pixels(client.path.removeprefix(PIXEL_ROUTE))
        headers = {"Content-Type": "image/x-portable-pixmap", "Cache-Control": "no-store"}
        return Response(200, pixels, headers)


_TO_OWNER = "Sent to the backend that stores the response."
ROUTES: dict[str, tuple[str, Callable[..., Awaitable[Response | None]], str]] = {
    **dict.fromkeys(APIS, ("POST", Proxy.forward, "Routed by cache and load.")),
    STORED: ("GET", Proxy.forward, _TO_OWNER),
    STORED + "/cancel": ("POST", Proxy.forward, _TO_OWNER),
    **dict.fromkeys(
        JSON_PASS_THROUGH + FORM_PASS_THROUGH, ("POST", Proxy.forward, "Routed by load.")
    ),
    REALTIME: ("GET", Proxy.session, "A WebSocket session, on a backend of the model it names."),
    "/v1/models": ("GET", Proxy.models, "The models of all backends."),
    "/health": ("GET", Proxy.health, "200 while the process runs. Needs no key."),
    "/ready": ("GET", Proxy.ready, "503 with no backend, or during a drain. Needs no key."),
    _PIXELS: ("GET", Proxy.pixels, "Decoded pixels for engines, with `media_url`. Needs no key."),
}
_METHODS = {route: method for route, (method, _, _) in ROUTES.items()}
