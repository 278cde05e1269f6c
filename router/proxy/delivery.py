"""Sends a request to the backend that answers it, and relays the answer."""

import time
from collections.abc import Awaitable, Callable

import aiohttp
from aiohttp import web

from router.fleet.client import NETWORK_ERRORS
from router.fleet.upstream import UnreachableError
from router.protocol.apis import RESPONSES
from router.protocol.errors import STREAMED_ERRORS, ApiError, streamed_status
from router.proxy.call import Call
from router.proxy.faults import BackendFaultError
from router.proxy.leg import Leg
from router.proxy.parts import Parts
from router.proxy.relay import Relay
from router.proxy.stages import Handover

REQUEST_ID_HEADER = "x-warmroute-request-id"

# Gets the status and first piece of a reply that is an error, and may raise BackendFaultError.
Vet = Callable[[Leg, Handover | None, int, bytes], Awaitable[None]]


class Delivery:
    __slots__ = ("_call", "_handover", "_has_begun", "_leg", "_parts", "served", "status")

    def __init__(self, parts: Parts, call: Call, leg: Leg, handover: Handover | None) -> None:
        self.status = 0
        self.served = False
        self._parts = parts
        self._call = call
        self._leg = leg
        self._handover = handover
        self._has_begun = False

    async def run(self, vet: Vet) -> web.StreamResponse:
        """Closes the leg, come what may."""
        call, leg, handover = self._call, self._leg, self._handover
        client, url = call.client, leg.place.backend.url
        upstream = relay = None
        outcome = "aborted"
        try:
            try:
                upstream = await self._parts.upstream.send(
                    url,
                    client.method,
                    client.rel_url.raw_path_qs,
                    call.headers_for(leg.place),
                    await self._tailored() if call.tailor else call.body.pieces,
                )
                relay = Relay(upstream)
                held_events = self._held_events()
                await relay.begin(held_events)
            except NETWORK_ERRORS as error:
                raise self._fault(error) from None
            if upstream.status >= 400:
                await vet(leg, handover, upstream.status, relay.first)
            elif relay.first.startswith(STREAMED_ERRORS) or (
                held_events and streamed_status(relay.first) != 200
            ):
                await vet(leg, handover, streamed_status(relay.first), relay.first)
            self.status = upstream.status
            if call.tailor and self.status == 200 and not (handover and handover.grids):
                call.tailor.note_delivered(url)
            return await relay.run(client, self._reply_headers(), self._watch)
        except (BackendFaultError, ApiError):
            outcome = "backend_error"
            raise
        finally:
            if upstream is not None:
                upstream.release()
            usage = None
            if relay and self.status:
                self._parts.stats.requests[call.api.name if call.api else "other", leg.basis] += 1
                usage = relay.scanner.usage() if call.api and self.status == 200 else None
                outcome = self._outcome(relay)
            leg.close(outcome, self.served or usage is not None, usage)

    def _held_events(self) -> int:
        """vLLM reports a media item that it has lost only after a stream's opening events."""
        call, prompt = self._call, self._leg.booking.forecast.prompt
        if not (call.api and call.request.streamed):
            return 0
        if not (prompt.layout.media if prompt.exact else call.request.outline().media_at):
            return 0
        return 2 if call.api is RESPONSES else 1

    async def _tailored(self) -> list[bytes]:
        assert self._call.tailor
        handover = self._handover or Handover()
        url = self._leg.place.backend.url
        return await self._call.tailor.body(url, handover.changes, handover.grids)

    def _fault(self, error: Exception) -> Exception:
        backend = self._leg.place.backend
        if isinstance(error, UnreachableError):
            backend.note_unreachable()
            return BackendFaultError(backend, "unreachable", str(error))
        if isinstance(error, aiohttp.SocketTimeoutError):
            limit = f"{self._parts.upstream.silence_s:g} s"
            return ApiError(504, "backend_silent", f"The backend sent nothing for {limit}.")
        return BackendFaultError(backend, "disconnected", "it broke off the connection")

    def _reply_headers(self) -> dict[str, str]:
        if not self._parts.settings.reply_headers:
            return {}
        leg = self._leg
        predicted = self._handover.predicted_tokens if self._handover else None
        return {
            "x-warmroute-backend": leg.place.backend.url,
            "x-warmroute-cached-tokens": str(predicted or leg.booking.forecast.hit.tokens),
            "x-warmroute-basis": leg.basis,
            REQUEST_ID_HEADER: self._call.story.id,
        }

    def _watch(self, piece: bytes) -> bool:
        """Looks for the first token, and returns False once there is no more to look for."""
        call, leg = self._call, self._leg
        if self.status != 200 or piece.startswith(STREAMED_ERRORS):
            return False
        streamed = call.request.streamed
        if streamed and piece.startswith(b":") and piece.count(b"\n") <= 2:  # a keep-alive comment
            return True
        if call.api is RESPONSES:
            if not self._has_begun:
                self._parts.owners.note(call.request.scope, piece, leg.place.backend.url)
            self._has_begun = True
            # Its stream opens before the prompt is computed.
            if streamed and b"response.output" not in piece and b".delta" not in piece:
                return True
        self.served = True
        if streamed:
            now = time.monotonic()
            stats = self._parts.stats.backends[leg.place.backend.url]
            stats.first_token_s.observe(now - call.story.received_at)
            leg.booking.first_token(now)
            self._parts.binder.look_again()
        leg.note_computed()
        leg.let_go_of_body()
        return False

    def _outcome(self, relay: Relay) -> str:
        if relay.outcome != "whole":
            return relay.outcome
        status = self.status
        if status == 200 and self._call.request.streamed:
            status = streamed_status(relay.scanner.ending)
        return "ok" if status < 400 else "client_error" if status < 500 else "backend_error"
