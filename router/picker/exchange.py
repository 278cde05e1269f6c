"""The way of a request through a gateway, which sends it once and shows us the reply."""

import asyncio
import contextlib
import functools
import random
from collections import Counter
from dataclasses import dataclass, field

from cachetools import LRUCache

from router.fleet.backend import Rank
from router.fleet.health import StalledError
from router.garbage import drop_tracebacks
from router.log import Warnings, log_bug
from router.picker.endpoints import endpoint_of, is_eligible
from router.picker.stream import ClosedError, Stream
from router.protocol import replies
from router.protocol.apis import REALTIME
from router.protocol.errors import ApiError
from router.routing.door import FORWARDED, MODELS, FrontDoor, check_method, route_of, shown_headers
from router.routing.intake import Body
from router.routing.job import last_error
from router.routing.plan import Plan

FALLBACKS = 2
_METHODS = {**FORWARDED, MODELS: "GET", "/health": "GET"}
_JSON = {"Content-Type": "application/json"}
_MAX_EVENT_BYTES = 8 << 20


@dataclass(slots=True, kw_only=True)
class Picker(FrontDoor):
    refusals: Counter[str]
    warnings: Warnings = field(default_factory=lambda: Warnings("A gateway"))
    # By connection, whether its last reply named the endpoint that served.
    _tells_served: LRUCache[str, bool] = field(default_factory=lambda: LRUCache(4096))

    async def handle(self, stream: Stream) -> None:
        """Raises ClosedError."""
        try:
            return await self._dispatch(stream)
        except ClosedError:
            raise
        except ApiError as refusal:
            drop_tracebacks(error := refusal)
        except Exception as bug:
            log_bug(bug)
            error = ApiError(500, "internal", "The router failed.")
        self.refusals[error.reason] += 1
        return await self._answer(stream, error.status, error.headers, error.body(stream.path))

    async def _answer(
        self, stream: Stream, status: int, headers: dict[str, str], body: bytes
    ) -> None:
        if (origin := stream.headers.get("Origin")) is not None:
            headers = headers | await self.cors.reply_headers(origin)
        await stream.answer(status, _JSON | headers, body)

    async def _dispatch(self, stream: Stream) -> None:
        await self._read_head(stream)
        route = route_of(stream.path)
        if route == REALTIME:
            raise ApiError(404, "no_route", f"{REALTIME} cannot work through an endpoint picker.")
        if stream.method == "OPTIONS" and route in _METHODS and stream.is_last:
            return await self._preflight(stream)
        check_method(stream.method, stream.path, _METHODS.get(route))
        if route in FORWARDED:
            return await self._forward(stream, route)
        body = await self.list_models(stream.headers) if route == MODELS else b""
        return await self._answer(stream, 200, {}, body)

    async def _read_head(self, stream: Stream) -> None:
        try:
            async with asyncio.timeout(self.intake.memory.limits.header_s):
                await stream.read_head()
        except TimeoutError:
            raise ApiError(408, "slow_client", "The headers took too long to arrive.") from None
        if cure := stream.mode_problem:
            self.warnings.warn("request", f"sends no whole bodies to the picker. {cure}")
            raise ApiError(500, "internal", f"The gateway sends the picker no whole body. {cure}")
        if not stream.shows_reply:
            self.warnings.warn(
                "reply",
                "hides replies from the picker, so load is misjudged and no prediction is checked. "
                "Set its response_body_mode to FULL_DUPLEX_STREAMED.",
            )

    async def _preflight(self, stream: Stream) -> None:
        """The engines decide which origins may call."""
        backends = [one for one in self.fleet.backends.values() if one.usable]
        if not (backends := [one for one in backends if is_eligible(stream.subset, one)]):
            raise ApiError(503, "no_backend", "No backend is available.")
        endpoint = endpoint_of(random.choice(backends).url)
        await stream.forward([endpoint], stream.path, stream.headers, ())
        await stream.read_reply()
        await stream.pass_reply()

    async def _forward(self, stream: Stream, route: str) -> None:
        router = self.router
        trace = router.open(route.removesuffix("/cancel"), stream.headers)
        body = Body(self.intake.memory)
        try:
            job = await self.receive(stream.path, stream.headers.copy(), body, stream.upload, trace)
            job.gateway = functools.partial(is_eligible, stream.subset)
            await router.lay_out(job)
            plan = await router.plan(job)
            fallbacks: dict[Rank, int] = {}
            is_served = await self._stay(stream, plan, fallbacks)
            if not is_served and (rank := self._serving_rank(stream, plan)):
                moved = router.rebook(job, rank, fallbacks.get(rank, 0))
                is_served = await self._stay(stream, moved, fallbacks)
            trace.status = stream.status
        except ApiError as error:
            self.note_error(trace, error)
            raise
        finally:
            body.release()
            router.close(trace)
        # Only now, so that the client's next request finds the load released.
        await (stream.pass_on() if is_served else stream.pass_reply())

    async def _stay(self, stream: Stream, plan: Plan, fallbacks: dict[Rank, int]) -> bool:
        """Until the reply's last message. False if another backend serves. Raises ApiError."""
        try:
            async with self.guard(plan) as plan.waiter:
                if not stream.is_answered:
                    await self._send(stream, plan, fallbacks)
                if stream.served not in (None, endpoint_of(plan.backend.url)):
                    self.retries.after_fallback(plan)
                    return False
                await self._watch(stream, plan)
        except (StalledError, TimeoutError) as error:
            self.retries.after_error(plan, error)
            raise last_error(plan.job.faults) from None
        finally:
            # A client may leave at this event, and so before the gateway has told of the end.
            if plan.outcome == "aborted" and plan.scanner.ending.endswith(b"data: [DONE]\n\n"):
                plan.finish()
            plan.close()
        return True

    async def _send(self, stream: Stream, plan: Plan, fallbacks: dict[Rank, int]) -> None:
        """Fills `fallbacks`, and returns with the reply's head."""
        peer = stream.peer
        if stream.takes_lists(self._tells_served.get(peer, False)):
            fallbacks |= self.router.fallbacks(plan, FALLBACKS)
        endpoints = [endpoint_of(rank.backend.url) for rank in (plan.rank, *fallbacks)]
        await stream.forward(endpoints, plan.job.request.path, plan.headers(), await plan.body())
        await stream.read_reply(self.silence_s)
        self._tells_served[peer] = stream.served is not None

    def _serving_rank(self, stream: Stream, plan: Plan) -> Rank | None:
        """The gateway may have chosen for itself, even a server that we do not know."""
        ranks = [one for one in self.fleet.ranks if endpoint_of(one.backend.url) == stream.served]
        return min(ranks, key=lambda rank: rank.pin != plan.rank.pin, default=None)

    async def _watch(self, stream: Stream, plan: Plan) -> None:
        if stream.status == 200 and plan.job.is_unlisted:
            await self.retries.after_unlisted(plan)
        stream.added_headers = shown_headers(self.added_headers(plan), stream.status)
        is_plain = stream.status == 200 and "Content-Encoding" not in stream.reply_headers
        kind = stream.reply_headers.get("Content-Type", "") if is_plain else ""
        is_events, unread = kind.startswith("text/event-stream"), bytearray()
        while True:
            unread += stream.piece
            is_whole = stream.is_last or not is_events or len(unread) > _MAX_EVENT_BYTES
            end = len(unread) if is_whole else _ready_events(plan, unread, len(stream.piece))
            if not plan.status and (is_whole or end):
                plan.begin(stream.status)
            if end:
                plan.feed(bytes(unread[:end]))
                del unread[:end]
            if stream.is_last:
                return await self._finish(plan, kind if stream.shows_reply else "")
            await stream.pass_on()
            await stream.read_reply(self.silence_s)

    async def _finish(self, plan: Plan, content_type: str) -> None:
        """A failure cannot be mended for this request, but it may be for the next."""
        api, status, ending = plan.job.api, plan.status, plan.scanner.ending
        if api and content_type.startswith("text/event-stream"):
            is_cut = replies.aborted_at(api, ending) is not None or replies.is_cut_short(ending)
            status = replies.NO_ANSWER if is_cut else replies.streamed_status(ending)
        elif api and content_type.startswith("application/json"):
            status = replies.whole_status(api, ending)
        if status != 200:
            with contextlib.suppress(ApiError):
                await self.retries.after_reply(plan, status, ending)
        plan.finish()
        if status == replies.NO_ANSWER:
            plan.outcome = "cut"


def _ready_events(plan: Plan, unread: bytearray, new_bytes: int) -> int:
    """How much to feed the plan: whole events, and the opening ones only with the first token."""
    end, api = replies.whole_events(unread, max(0, len(unread) - new_bytes - 2)), plan.job.api
    if plan.status or not api or plan.job.request.is_background:
        return end
    return 0 if replies.opening_status(api, bytes(unread[:end])) is None else end
