"""One try at having one backend answer a request."""

import functools
import time
from collections.abc import Awaitable, Callable

import aiohttp
from aiohttp import web
from yarl import URL

from router.fleet.backend import Backend
from router.fleet.client import CONNECT_ERRORS, NETWORK_ERRORS, as_payload, describe
from router.fleet.fleet import GroupRoute
from router.fleet.rank import Rank
from router.policy.booking import Booking
from router.protocol.apis import RESPONSES
from router.protocol.errors import ApiError
from router.protocol.usage import Usage
from router.proxy.audit import audit
from router.proxy.call import Call
from router.proxy.callers import RANK_HEADER
from router.proxy.parts import Parts
from router.proxy.relay import Relay
from router.render.follow_up import FollowUp
from router.render.planner import Finding

_STREAMED_ERRORS = (b'data: {"error"', b"event: error")
# Earlier engines ignore the rank header on Responses.
_PINS_RESPONSES = (0, 35)


class BackendFaultError(Exception):
    """Raised before the client has been sent anything."""

    def __init__(self, reason: str, problem: str) -> None:
        super().__init__(reason, problem)
        self.reason = reason
        self.problem = problem


class Delivery:
    def __init__(
        self,
        parts: Parts,
        call: Call,
        booking: Booking,
        backend: Backend,
        rank: Rank,
        finding: Finding,
    ) -> None:
        self.basis = "none"
        self.status: int | None = None
        self._parts = parts
        self._call = call
        self._booking = booking
        self._backend = backend
        self._rank = rank
        self._finding = finding
        self._group = rank.target.group
        self._stats = parts.stats.backends[backend.url]
        self._follow_up: FollowUp | None = None
        self._has_begun = False
        self._served = False
        self._ignores_rank = bool(rank.pin) and call.api is RESPONSES and _is_older(backend)
        prompt = finding.prompt
        if prompt.exact and rank.events == "live" and not self._ignores_rank:
            self.basis = "exact" if rank.target.cache.is_exact else "estimated"
        elif prompt.known_tokens or finding.source != "failed":
            self.basis = "estimated"

    async def run(
        self, part: GroupRoute | None, vet: Callable[[Backend, int], Awaitable[None]]
    ) -> web.StreamResponse:
        """Closes the booking, come what may. `vet` may refuse a status with BackendFaultError."""
        upstream = relay = None
        outcome = "aborted"
        try:
            call, finding = self._call, self._finding
            if call.job and part and (finding.may_render or finding.flight):
                self._follow_up = FollowUp(
                    self._parts.planner, call.job, part, finding, self._booking, self._backend
                )
            try:
                upstream = await self._send()
                if upstream.status >= 400:
                    await vet(self._backend, upstream.status)
                relay = Relay(upstream)
                await relay.begin()
            except NETWORK_ERRORS as error:
                raise self._fault(error) from None
            self.status = upstream.status
            return await relay.run(call.client, self._reply_headers(), self._watch)
        except (BackendFaultError, ApiError):
            outcome = "backend_error"
            raise
        finally:
            if upstream is not None:
                upstream.release()  # this closes an unfinished one, which aborts the generation
            self._settle(relay, outcome)

    def _send(self) -> Awaitable[aiohttp.ClientResponse]:
        call, headers = self._call, self._call.headers
        if self._rank.pin:
            headers = headers.copy()
            headers[RANK_HEADER] = self._rank.pin
        return self._parts.session.request(
            call.client.method,
            _url(self._backend.url, call.client.rel_url.raw_path_qs),
            data=as_payload(call.body.pieces) if call.body.size else None,
            headers=headers,
            timeout=self._parts.reply_timeout,
            allow_redirects=False,
        )

    def _fault(self, error: Exception) -> Exception:
        if isinstance(error, CONNECT_ERRORS):
            self._backend.note_unreachable()
            return BackendFaultError("unreachable", describe(error))
        if isinstance(error, aiohttp.SocketTimeoutError):
            limit = f"{self._parts.reply_timeout.sock_read:g} s"
            return ApiError(504, "backend_silent", f"The backend sent nothing for {limit}.")
        return BackendFaultError("disconnected", "it broke off the connection")

    def _reply_headers(self) -> dict[str, str]:
        if not self._parts.settings.reply_headers:
            return {}
        return {
            "x-warmroute-backend": self._backend.url,
            "x-warmroute-cached-tokens": str(self._booking.forecast.hit.tokens),
            "x-warmroute-basis": self.basis,
        }

    def _watch(self, piece: bytes) -> bool:
        """Looks for the first token, and returns False once there is no more to look for."""
        call = self._call
        if self.status != 200 or piece.startswith(_STREAMED_ERRORS):
            return False
        if piece.startswith(b":") and piece.count(b"\n") <= 2:  # a keep-alive comment
            return True
        if call.api is RESPONSES:
            if not self._has_begun:
                self._parts.owners.note(call.request.scope, piece, self._backend.url)
            self._has_begun = True
            # Its stream opens before the prompt is computed.
            if call.request.streamed and b"response.output" not in piece and b".delta" not in piece:
                return True
        self._served = True
        if call.request.streamed:
            now = time.monotonic()
            self._stats.first_token_s.observe(now - call.received_at)
            self._booking.first_token(now)
            self._parts.binder.look_again()
        follow_up = self._follow_up
        if follow_up:
            follow_up.on_first_byte()
        if not (follow_up and follow_up.needs_body):
            self._follow_up = None
            call.let_go_of_body()
        return False

    def _settle(self, relay: Relay | None, outcome: str) -> None:
        call, backend, usage = self._call, self._backend, None
        try:
            if relay and self.status:
                outcome = _outcome(relay.outcome, self.status)
                self._parts.stats.requests[call.api.name if call.api else "other", self.basis] += 1
            if relay and call.api and self.status == 200:
                usage = relay.scanner.usage()
                self._served |= usage is not None
            if self._served and call.api:
                self._audit(usage, outcome)
        finally:
            self._booking.close(self._served, usage, time.monotonic())
            self._parts.binder.look_again()
        self._stats.outcomes[outcome] += 1
        if outcome == "ok":
            backend.note_success()
        if self._follow_up and self._served:
            self._follow_up.on_served()

    def _audit(self, usage: Usage | None, outcome: str) -> None:
        request, notices = self._call.request, self._backend.notices
        parallel = request.parallel or self._ignores_rank
        if audit(self._booking, self.basis, usage, parallel, self._stats, notices):
            self._parts.planner.memo.forget(self._group, request.key)
        if (
            usage
            and usage.cached_tokens is None
            and outcome == "ok"
            and self._booking.forecast.hit.tokens
        ):
            notices.warn(
                "usage",
                "reports no cached tokens, so predictions go unchecked. "
                "Start it with --enable-prompt-tokens-details.",
            )


def _outcome(relayed: str, status: int) -> str:
    if relayed != "whole":
        return relayed
    return "ok" if status < 400 else "client_error" if status < 500 else "backend_error"


def _is_older(backend: Backend) -> bool:
    numbers = (backend.identity.version or "").split(".")[:2]
    return all(map(str.isdecimal, numbers)) and tuple(map(int, numbers)) < _PINS_RESPONSES


@functools.lru_cache(maxsize=1024)
def _url(backend: str, path_and_query: str) -> URL:
    return URL(backend + path_and_query, encoded=True)
