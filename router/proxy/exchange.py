"""The way of a request: find its layout, choose, deliver, and choose again if the backend fails."""

import time

from aiohttp import web

from router.fleet.backend import Backend
from router.fleet.fleet import Route
from router.fleet.identity import Group
from router.protocol.errors import ApiError
from router.protocol.layout import Prompt
from router.proxy.call import Call
from router.proxy.delivery import BackendFaultError, Delivery
from router.proxy.parts import Parts
from router.render.planner import Finding

# A request may itself be what kills an engine, so it reaches only this many.
MAX_ENGINES_REACHED = 3
# What a body without a layout weighs: most large ones are audio or images, not tokens.
_BYTES_PER_TOKEN, _MAX_GUESSED_TOKENS = 4, 8192
_OVERLOADED_OR_GONE = (502, 503, 504)


class Exchange:
    def __init__(self, parts: Parts, call: Call, owner: Backend | None) -> None:
        """Only the `owner`, if there is one, can answer."""
        self._parts = parts
        self._call = call
        self._owner = owner
        self._faults: list[tuple[Backend, BackendFaultError]] = []

    async def run(self) -> web.StreamResponse:
        """Raises ApiError."""
        parts, call = self._parts, self._call
        findings: dict[Group, Finding] = {}
        route = await self._route()
        if call.job and not call.request.previous_response_id:
            findings = await parts.planner.find(call.job, route)
        now = time.monotonic()
        parts.stats.delay_s.observe(now - call.received_at)
        while True:
            route = await self._route()  # the fleet may have changed during any wait
            for group in route.groups.keys() - findings.keys():
                tokens = min(call.body.size // _BYTES_PER_TOKEN + 1, _MAX_GUESSED_TOKENS)
                findings[group] = Finding(Prompt.unknown(tokens), "failed")
            targets = route.targets
            if self._faults or self._owner:
                targets = [
                    target for target in targets if self._may_use(route.places[target][0], route)
                ]
            prompts = {group: findings[group].prompt for group in route.groups}
            booking = await parts.binder.bind(call.demand(targets, prompts), time.monotonic())
            if booking is None:
                continue
            backend, rank = route.places[booking.target]
            group = next(key for key, part in route.groups.items() if backend in part.backends)
            delivery = Delivery(parts, call, booking, backend, rank, findings[group])
            try:
                reply = await delivery.run(route.groups[group], self._vet)
            except BackendFaultError as fault:
                self._faults.append((backend, fault))
                parts.stats.retries[fault.reason] += self._can_go_on()
                continue
            if delivery.status == 200:
                self._blame(backend)
            return reply

    async def _route(self) -> Route:
        fleet, model = self._parts.fleet, self._call.request.model
        route = fleet.route(model)
        if not route.targets and (not self._faults or self._faults[-1][1].reason == "model_gone"):
            route = await fleet.find_route(model)
        if (self._faults or self._owner) and not self._can_go_on():
            if not self._faults:
                message = "The backend that holds this response is not available."
                raise ApiError(503, "no_backend", message)
            problem = self._faults[-1][1].problem
            if all(fault.reason == "unreachable" for _, fault in self._faults):
                raise ApiError(
                    503, "no_backend", f"No backend is available; of the last, {problem}."
                )
            raise ApiError(502, "backend_failed", f"The backend failed: {problem}.")
        return route

    def _can_go_on(self) -> bool:
        reached = sum(fault.reason != "unreachable" for _, fault in self._faults)
        route = self._parts.fleet.route(self._call.request.model)
        return reached < MAX_ENGINES_REACHED and any(
            self._may_use(backend, route) for backend, _ in route.places.values()
        )

    def _may_use(self, backend: Backend, route: Route) -> bool:
        if self._owner and backend is not self._owner:
            return False
        reasons = [fault.reason for failed, fault in self._faults if failed is backend]
        if reasons != ["disconnected"]:
            return not reasons
        # It may only have closed an idle connection, so it gets a second try if no other is left.
        tried = {failed for failed, _ in self._faults}
        return bool(self._owner) or all(other in tried for other, _ in route.places.values())

    async def _vet(self, backend: Backend, status: int) -> None:
        """Lets the engine's own error through, unless another backend may do better."""
        request = self._call.request
        if status == 404 and request.model and backend.identity.cards and not self._owner:
            await self._parts.fleet.refresh()
            if request.model not in backend.identity.cards:
                raise BackendFaultError("model_gone", "it no longer serves the model")
        # vLLM also answers 500 when the server of a client's media URL fails.
        if status in _OVERLOADED_OR_GONE or (
            status == 500 and not request.outline().has_remote_media
        ):
            fault = BackendFaultError("status", f"it answered {status}")
            self._faults.append((backend, fault))
            can_go_on = self._can_go_on()
            self._faults.pop()
            if can_go_on:
                raise fault

    def _blame(self, succeeded: Backend) -> None:
        """Only another's success shows that a failure was not the request's own doing."""
        for backend, fault in self._faults:
            if backend is not succeeded and fault.reason in ("status", "disconnected"):
                backend.note_failure()
