"""A request's stay on one backend, from its booking to the account of how it went."""

import asyncio
import time

from router.admin.journal import Decision
from router.admin.stats import BackendStats
from router.policy.booking import Booking
from router.policy.target import Target
from router.protocol.apis import RESPONSES
from router.protocol.usage import Usage
from router.proxy.audit import audit
from router.proxy.call import Call
from router.proxy.parts import Parts
from router.proxy.roster import Lineup, Place
from router.render.follow_up import FollowUp
from router.render.planner import Finding

# Earlier engines ignore the rank header on Responses.
_PINS_RESPONSES = (0, 35)
LOOK_EVERY_S = 1.0


class Leg:
    __slots__ = (
        "_call",
        "_candidates",
        "_finding",
        "_follow_up",
        "_is_open",
        "_layout",
        "_letting_go",
        "_parts",
        "_sees_events",
        "_started_at",
        "_url_source",
        "basis",
        "booking",
        "is_checked",
        "may_repair",
        "place",
    )

    def __init__(
        self,
        parts: Parts,
        call: Call,
        booking: Booking,
        place: Place,
        finding: Finding,
        candidates: list[Target],
    ) -> None:
        self.booking = booking
        self.place = place
        self.is_checked = call.api is not None
        self.may_repair = not call.request.parallel
        self._parts = parts
        self._call = call
        self._finding = finding
        self._follow_up: FollowUp | None = None
        self._letting_go: asyncio.TimerHandle | None = None
        self._is_open = True
        self._started_at = time.monotonic()
        self._candidates = candidates
        self._layout = finding.failure or finding.source if call.api else "none"
        self._url_source = _url_source(call, finding)
        is_adrift = bool(place.rank.pin) and call.api is RESPONSES and _is_older(place)
        self.may_repair &= not is_adrift
        self._sees_events = place.rank.events == "live" and not is_adrift
        if self._sees_events and booking.forecast.looks_exact:
            self.basis = "exact"
        else:
            is_blind = finding.source == "failed" and not finding.prompt.known_tokens
            self.basis = "none" if is_blind else "estimated"

    def render_behind(self, lineup: Lineup, finding: Finding) -> None:
        if (job := self._call.job) and (finding.may_render or finding.flight):
            part, backend = lineup.part_of(self.place), self.place.backend
            self._follow_up = FollowUp(
                self._parts.planner, job, part, finding, self.booking, backend, self._candidates
            )

    def note_computed(self) -> None:
        """The engine is past the prompt."""
        self.booking.forecast.note_computed(time.monotonic())
        if self._follow_up:
            self._follow_up.look()

    def let_go_of_body(self, waited_s: float = 0.0) -> None:
        """At once, unless the request's events may yet call for a render and memory is plenty."""
        call, follow_up = self._call, self._follow_up
        must_yield = call.request.streamed and call.body.is_in_the_way
        if follow_up and not must_yield and follow_up.awaits_events(self.place.rank, waited_s):
            loop = asyncio.get_running_loop()
            self._letting_go = loop.call_later(LOOK_EVERY_S, self._look_again, waited_s)
        else:
            self._follow_up = self._letting_go = None
            call.let_go_of_body()

    def _look_again(self, waited_s: float) -> None:
        self.note_computed()
        self.let_go_of_body(waited_s + LOOK_EVERY_S)

    def close(self, outcome: str, served: bool = False, usage: Usage | None = None) -> None:
        """Only the first call counts."""
        if not self._is_open:
            return
        self._is_open = False
        if self._letting_go:
            self._letting_go.cancel()
        parts, backend = self._parts, self.place.backend
        stats = parts.stats.backends[backend.url]
        decision, flight = self._decision(outcome, usage), self._finding.flight
        try:
            if served and self.is_checked:
                if flight and not self.booking.forecast.prediction.prompt.exact:
                    flight.when_done(lambda _: self._audit(usage, decision, stats))
                else:
                    self._audit(usage, decision, stats)
        finally:
            self.booking.close(served, usage if self.is_checked else None, time.monotonic())
            parts.binder.look_again()
        stats.outcomes[outcome] += 1
        self._call.story.decisions.append(decision)
        if outcome == "ok" and flight:
            flight.note_served()
        if self._follow_up and served:
            self._follow_up.on_served()

    def _audit(self, usage: Usage | None, decision: Decision, stats: BackendStats) -> None:
        """Once the reply is in, and the render that settles its prediction, if there is one."""
        forecast, request, place = self.booking.forecast, self._call.request, self.place
        prompt = forecast.prediction.prompt
        sees_events = self._sees_events and place.rank.events == "live"
        if sees_events and not request.parallel and forecast.stayed_exact():
            decision.basis = "exact"
        elif prompt.known_tokens:
            decision.basis = "estimated"
        decision.is_predicted = prompt.known_tokens > 0
        decision.best_tokens = self.booking.best_tokens
        decision.predicted_tokens = forecast.prediction.hit.tokens
        if not usage:
            decision.prompt_tokens = prompt.total_tokens
        notices = place.backend.notices
        if audit(forecast, decision, usage, not self.may_repair, self._url_source, stats, notices):
            self._parts.planner.memo.forget(place.group, request.key)
        if usage and usage.cached_tokens is None and decision.predicted_tokens:
            notices.warn(
                "usage",
                "reports no cached tokens, so predictions go unchecked. "
                "Start it with --enable-prompt-tokens-details.",
            )
        # Responses has the figure even without that flag.
        elif usage and usage.cached_tokens is not None and self._call.api is not RESPONSES:
            notices.clear("usage")

    def _decision(self, outcome: str, usage: Usage | None) -> Decision:
        forecast = self.booking.forecast
        return Decision(
            self._started_at,
            time.monotonic(),
            self.place.backend.url,
            outcome,
            self.basis,
            self._layout,
            len(self._candidates),
            usage.prompt_tokens if usage else forecast.prompt.total_tokens,
            self.booking.best_tokens,
            forecast.hit.tokens,
            usage.cached_tokens if usage and self.is_checked else None,
            forecast.prompt.known_tokens > 0,
        )


def _url_source(call: Call, finding: Finding) -> str | None:
    """Where its media URLs were read, unless that was just before the engine read them."""
    prompt = finding.prompt
    if not call.job or finding.source == "rendered" or (prompt.exact and not prompt.layout.media):
        return None
    if not call.request.outline().has_remote_media:
        return None
    return "memo" if prompt.exact else "later"


def _is_older(place: Place) -> bool:
    numbers = (place.group.version or "").split(".")[:2]
    return all(map(str.isdecimal, numbers)) and tuple(map(int, numbers)) < _PINS_RESPONSES
