"""Sends a request to the backend that answers it, and relays the answer."""

import time
from collections.abc import Awaitable, Callable

from aiohttp import web

from router.fleet.health import StalledError
from router.fleet.upstream import ShortageError, UnreachableError, UpstreamError, describe
from router.protocol import replies
from router.protocol.apis import RESPONSES
from router.protocol.errors import ApiError
from router.proxy.call import Call
from router.proxy.faults import BackendFaultError
from router.proxy.leg import Leg
from router.proxy.parts import Parts
from router.proxy.relay import AbortedError, Relay
from router.proxy.stages import Handover

REQUEST_ID_HEADER = "x-warmroute-request-id"

# Gets the status and start of a reply that is no answer, and may raise BackendFaultError.
Vet = Callable[[Leg, Handover | None, int, bytes], Awaitable[None]]


class Delivery:
    def __init__(
        self,
        parts: Parts,
        call: Call,
        leg: Leg,
        handover: Handover | None,
        on_served: Callable[[], None],
    ) -> None:
        self._parts = parts
        self._call = call
        self._leg = leg
        self._handover = handover
        self._on_served = on_served
        self._health = leg.place.rank.health
        self._status: int | None = None
        self._served = self._has_begun = False

    async def run(self, relay: Relay, vet: Vet, can_move: Callable[[], bool]) -> web.StreamResponse:
        """Closes the leg, come what may."""
        call, leg, handover = self._call, self._leg, self._handover
        client, backend = call.client, leg.place.backend
        may_repeat = not call.request.has_side_effect

        def gives_up(is_long: bool) -> bool:
            if relay.has_content:
                return is_long
            return (may_repeat and can_move()) or (is_long and not backend.healthy)

        upstream, outcome = None, "aborted"
        try:
            async with self._health.guard(leg.booking.forecast, gives_up) as self._waiter:
                upstream = await self._parts.upstream.send(
                    backend.url,
                    client.method,
                    client.rel_url.raw_path_qs,
                    call.headers_for(leg.place),
                    await self._tailored() if call.tailor else call.body.pieces,
                    silence_s=self._parts.settings.limits.backend_silence_s,
                    may_reuse=may_repeat,  # a kept connection may be closing just now
                )
                headers = self._reply_headers(upstream.status)
                status, first = await relay.begin(upstream, headers, may_repeat)
                if status != 200:
                    await vet(leg, handover, status, first)
                self._status = status = status or 200
                if call.tailor and status == 200 and not (handover and handover.grids):
                    call.tailor.note_delivered(backend.url)
                reply = await relay.run(first, self._watch)
            if status == 200 and call.request.streamed:
                status = replies.streamed_status(relay.scanner.ending)
            outcome = "ok" if status < 400 else "client_error" if status < 500 else "backend_error"
            return reply
        except (UpstreamError, StalledError, AbortedError, TimeoutError) as error:
            outcome = "cut" if relay.has_content else "backend_error"
            raise self._fault(error, relay.has_content) from None
        except (BackendFaultError, ApiError):
            outcome = "backend_error"
            raise
        finally:
            if upstream is not None:
                upstream.release()
            usage = None
            if self._status:
                self._parts.stats.requests[call.api.name if call.api else "other", leg.basis] += 1
                usage = relay.scanner.usage() if call.api and self._status == 200 else None
            leg.close(outcome, self._served or usage is not None, usage)

    async def _tailored(self) -> list[bytes]:
        assert self._call.tailor
        handover = self._handover or Handover()
        url = self._leg.place.backend.url
        return await self._call.tailor.body(url, handover.changes, handover.grids)

    def _fault(self, error: Exception, has_content: bool) -> Exception:
        place = self._leg.place
        if isinstance(error, ShortageError):
            message = "The router has too many connections. Try again shortly."
            return ApiError(429, "too_many_connections", message).with_header("Retry-After", 1)
        if isinstance(error, TimeoutError):
            limit = f"{self._parts.settings.limits.backend_silence_s:g} s"
            return ApiError(504, "backend_silent", f"The backend sent nothing for {limit}.")
        if isinstance(error, UnreachableError):
            place.backend.note_unreachable()
            return BackendFaultError(place, "unreachable", str(error))
        if isinstance(error, UpstreamError):
            reason, problem = "disconnected", describe(error)
        elif isinstance(error, StalledError):
            reason, problem = "stalled", "it makes no progress"
        else:
            reason, problem = "no_answer", "it gave the request up"
        if has_content or self._call.request.has_side_effect:
            return ApiError(502, "backend_failed", f"The backend failed: {problem}.")
        return BackendFaultError(place, reason, problem, is_counted=True)

    def _reply_headers(self, status: int) -> dict[str, str]:
        if not self._parts.settings.reply_headers:
            return {}
        if status in (401, 403):  # a prediction tells of others' prompts
            return {REQUEST_ID_HEADER: self._call.story.id}
        leg = self._leg
        predicted = self._handover.predicted_tokens if self._handover else None
        return {
            "x-warmroute-backend": leg.place.backend.url,
            "x-warmroute-cached-tokens": str(predicted or leg.booking.forecast.hit.tokens),
            "x-warmroute-basis": leg.basis,
            REQUEST_ID_HEADER: self._call.story.id,
        }

    def _watch(self, piece: bytes) -> None:
        if self._served:
            self._health.has_progressed |= not piece.startswith(b":")  # a keep-alive comment
            return
        call, leg = self._call, self._leg
        if self._status != 200:
            return
        if call.api is RESPONSES and not self._has_begun:
            self._parts.owners.note(call.request.scope, piece, leg.place.backend.url)
        self._has_begun = True
        streamed = call.api and call.request.streamed
        if call.api and streamed and replies.opening_status(call.api, piece) != 200:
            return
        self._served = True
        if call.api:  # the other routes may do without the engine's core
            self._health.note_served(self._waiter)
            if leg.place.backend.identity.needs_key:
                leg.place.backend.authorization = call.headers.get("Authorization")
        self._on_served()
        if streamed:
            now = time.monotonic()
            stats = self._parts.stats.backends[leg.place.backend.url]
            stats.first_token_s.observe(now - call.story.received_at)
            leg.booking.first_token(now)
            self._parts.binder.look_again()
        leg.note_computed()
        leg.let_go_of_body()
