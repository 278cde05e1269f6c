"""What the proxy and the endpoint picker have in common."""

import functools
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from multidict import CIMultiDict

from router.engines.identity import merge_listings
from router.fleet.fleet import Fleet
from router.fleet.health import Waiter
from router.protocol.apis import APIS, FORM_PASS_THROUGH, JSON_PASS_THROUGH, STORED_RESPONSE
from router.protocol.errors import ApiError
from router.routing.intake import Body, Intake
from router.routing.job import Job
from router.routing.plan import Plan
from router.routing.retries import Retries
from router.routing.router import Router
from router.routing.stats import Trace
from router.routing.tenants import Tenants

REQUEST_ID_HEADER = "x-warmroute-request-id"
MODELS, STORED = "/v1/models", "/v1/responses/{id}"
# The routes that lead to an engine, each with its method.
FORWARDED = {
    **dict.fromkeys((*APIS, *JSON_PASS_THROUGH, *FORM_PASS_THROUGH, f"{STORED}/cancel"), "POST"),
    STORED: "GET",
}


class CorsPolicy(Protocol):
    async def reply_headers(self, origin: str) -> dict[str, str]: ...


@dataclass(slots=True, kw_only=True)
class FrontDoor:
    tenants: Tenants
    intake: Intake
    router: Router
    retries: Retries
    fleet: Fleet
    cors: CorsPolicy
    refresh_models: Callable[[], Awaitable[None]]
    is_ready: Callable[[], bool]  # apart from a drain
    silence_s: float | None
    reply_headers: bool

    async def receive(
        self,
        path: str,
        headers: CIMultiDict[str],
        body: Body,
        upload: Callable[[Body], Awaitable[None]],
        trace: Trace,
    ) -> Job:
        """Reads no body of a caller who is refused. Takes over `headers`. Raises ApiError."""
        sender = await self.tenants.admit(path, headers)
        await upload(body)
        return await self.intake.read(path, body, sender, trace)

    def guard(self, plan: Plan) -> AbstractAsyncContextManager[Waiter]:
        """Around a request's stay on an engine. Raises StalledError."""
        gives_up = functools.partial(self.retries.gives_up, plan)
        return plan.rank.health.guard(plan.booking.forecast, gives_up)

    def added_headers(self, plan: Plan) -> dict[str, str]:
        """For its reply, as far as they are `shown_headers`."""
        if not self.reply_headers:
            return {}
        return {
            "x-warmroute-backend": plan.backend.url,
            "x-warmroute-cached-tokens": str(plan.predicted_tokens),
            "x-warmroute-basis": plan.basis,
            REQUEST_ID_HEADER: plan.job.trace.id,
        }

    def note_error(self, trace: Trace, error: ApiError) -> None:
        trace.status, trace.error = error.status, error.reason
        if self.reply_headers:
            error.with_header(REQUEST_ID_HEADER, trace.id)

    async def list_models(self, headers: CIMultiDict[str]) -> bytes:
        """Those of all backends that take the caller's key. Raises ApiError."""
        sender = await self.tenants.admit(MODELS, headers)
        await self.refresh_models()
        if not any(one.usable for one in self.fleet.backends.values()):
            raise ApiError(503, "no_backend", "No backend is available.")
        backends = [one for one in await self.tenants.accepting(sender) if one.usable]
        return merge_listings([(one.listing, one.identity.cards.keys()) for one in backends])


def shown_headers(added: dict[str, str], status: int) -> dict[str, str]:
    """A prediction tells of others' prompts, so a caller whom the engine refuses gets none."""
    return (
        {REQUEST_ID_HEADER: added[REQUEST_ID_HEADER]} if added and status in (401, 403) else added
    )


def route_of(path: str) -> str:
    """The path, or the pattern that it matches. A pattern itself is no path, and gives ""."""
    if path not in APIS and (stored := STORED_RESPONSE.fullmatch(path)):
        return STORED + (stored[2] or "")
    return "" if "{" in path else path


def check_method(method: str, path: str, wanted: str | None) -> None:
    """`wanted` is None for a route that is not served. Raises ApiError."""
    if wanted is None:
        raise ApiError(404, "no_route", f"This router does not serve {path[:200]}.")
    if method != wanted and (method, wanted) != ("HEAD", "GET"):
        raise ApiError(405, "no_route", f"This route takes {wanted}.").with_header("Allow", wanted)
