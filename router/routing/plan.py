"""Where a request goes and what is predicted there. Its front door reports back what happens."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Any, cast

from multidict import CIMultiDict

from router.fleet.backend import Rank, Timed
from router.fleet.health import Waiter
from router.layout.follow_up import FollowUp
from router.layout.renderers import with_fields
from router.layout.resolver import Lookup
from router.policy.dispatcher import Booking
from router.protocol.apis import RESPONSES
from router.protocol.errors import ApiError
from router.protocol.replies import Usage, UsageScanner, opening_status, streamed_status
from router.routing.job import Fault, Job
from router.routing.stats import Decision, Stats

BASES = ("exact", "estimated", "none")
OUTCOMES = ("ok", "client_error", "backend_error", "cut", "aborted")
LASTING_MISMATCHES = 8  # of a backend's recent checks
_CURABLE = ("layout", "missing", "phantom", "url")


class Observer:
    """Hears of what concerns more than one request."""

    def made_room(self) -> None:
        """A held request may be able to go."""

    def began(self, plan: "Plan", piece: bytes) -> None:
        """With the first piece of a reply that has the status 200."""

    def served(self, plan: "Plan", usage: Usage | None, decision: Decision) -> None:
        """Once for each request, by the engine that computed its prompt."""

    def contradicted(self, plan: "Plan") -> None:
        """The reply shows that the request's layout may be wrong."""

    def measured(self, plan: "Plan", prompt_tokens: int) -> None:
        """With the true length of a prompt that was known only by its content."""


class Plan:
    __slots__ = (  # more than Python keeps without a dict for each
        *("__weakref__", "_adapter", "_clock", "_has_begun", "_hit_counter", "_is_decoder"),
        *("_is_served", "_observer", "_sees_events", "_started_at", "_stats", "_url_source"),
        *("backend", "basis", "booking", "candidates", "fields", "follow_up", "grids"),
        *("interruption", "is_checked", "is_open", "is_own_hit", "job", "lookup", "mismatch"),
        *("outcome", "predicted_tokens", "prefill", "prompt_tokens", "rank", "scanner", "source"),
        *("status", "waiter"),
    )

    def __init__(
        self,
        job: Job,
        booking: Booking,
        candidates: list[Rank],
        stats: Stats,
        clock: Callable[[], float],
        observer: Observer,
        adapter: str | None,
    ) -> None:
        self.job = job
        self.booking = booking
        self.candidates = candidates
        self.rank = rank = cast(Rank, booking.target)
        self.backend = rank.backend
        self.source = cast("Rank | None", booking.source)  # that it pulls KV from
        self.lookup = job.lookups.get(rank.group) or Lookup(booking.forecast.prompt, "failed")
        self.predicted_tokens = booking.forecast.hit.tokens
        self.prompt_tokens = booking.forecast.prompt.total_tokens
        # What earlier stages add to the body: fields, and shapes in place of all its images.
        self.fields: dict[str, Any] = {}
        self.grids: dict[int, Any] = {}
        self.is_checked = job.api is not None  # else the reply's hit is not this engine's
        self.is_own_hit = not job.request.parallel  # else a mismatch teaches nothing
        self.follow_up: FollowUp | None = None
        # A prefiller's request that runs beside this one, and how that failed.
        self.prefill: asyncio.Task[None] | None = None
        self.interruption: Fault | ApiError | None = None
        self.waiter: Waiter | None = None
        self.status = 0  # of the reply, once it is the one that the client gets
        self.outcome = "aborted"
        self.mismatch: str | None = None  # the cause, if the reply's hit is not the predicted one
        self.scanner = UsageScanner()
        self._stats = stats
        self._clock = clock
        self._observer = observer
        self._started_at, self._hit_counter = clock(), rank.figures.hit
        self._adapter = adapter
        self._is_decoder = False
        if adapter:
            rank.slots.enter(adapter, self._started_at)
        self.is_open, self._has_begun, self._is_served = True, False, False
        if (content := self.lookup.content) and content is not self.lookup.prompt:
            booking.forecast.also_as(content, rank.content_cache, self._started_at)
        self._url_source = _url_source(job, self.lookup)
        self._sees_events = rank.stream.state == "live"
        if not rank.obeys(job.api):
            self._sees_events = self.is_own_hit = False
        if self._sees_events and booking.forecast.looks_exact:
            self.basis = "exact"
        else:
            is_blind = self.lookup.source == "failed" and not self.lookup.prompt.known_tokens
            self.basis = "none" if is_blind else "estimated"

    def take_over(self, prefill: "Plan", fields: dict[str, Any]) -> None:
        """For a decoder, which reports the prefiller's hit."""
        self._is_decoder = True
        self.basis, self.predicted_tokens = prefill.basis, prefill.predicted_tokens
        self.fields, self.grids, self.is_checked = fields, prefill.grids, False
        if (prompt := prefill.lookup.prompt).exact:
            self.booking.forecast.learn(prompt.layout, self._clock())

    def interrupt(self, cause: Fault | ApiError) -> None:
        """Its engine would wait for long for a cache that will not come."""
        if self.job.gateway:  # which cannot send it again, so a late answer is better than none
            return
        if self.waiter and not self.status and not self.waiter.is_called_back:
            self.interruption = cause
            self.waiter.call_back()

    @property
    def is_settled_by_a_token(self) -> bool:
        """Nothing interrupts it, and its client's next request needs nothing from its reply."""
        job = self.job
        return not (self.source or self.prefill or job.is_unlisted or job.api is RESPONSES)

    def headers(self) -> CIMultiDict[str]:
        return headers_for(self.job, self.rank)

    async def body(self) -> list[bytes]:
        job, backend, pieces = self.job, self.backend, self.job.body.pieces
        if job.rewriter:
            inline = bool(job.gateway)
            pieces = await job.rewriter.body(backend.url, self.fields, self.grids, inline)
        if self.source and self.source.kv_source:
            return with_fields(pieces, backend.engine.pull_fields(*self.source.kv_source))
        return pieces

    def suits(self, rank: Rank) -> bool:
        """Whether another rank of its group could be sent this very body."""
        return not self.fields and (not self.source or self.source in rank.sources)

    def begin(self, status: int) -> None:
        """From here on the request cannot move."""
        self.status = status
        if (
            self.job.rewriter
            and status == 200
            and not self.grids
            and self.backend.engine.KEEPS_MEDIA
        ):
            self.job.rewriter.note_delivered(self.backend.url)

    def feed(self, piece: bytes) -> None:
        """With each piece of the reply; of a stream, whole events."""
        self.scanner.feed(piece)
        if self._is_served:
            self.rank.health.has_progressed |= not piece.startswith(b":")  # a keep-alive comment
        elif self.status == 200:
            if not self._has_begun:
                self._has_begun = True
                self._observer.began(self, piece)
            api = self.job.api
            if not (api and self.job.request.streamed) or opening_status(api, piece) == 200:
                self.first_token()

    def first_token(self) -> None:
        job, now, self._is_served = self.job, self._clock(), True
        if job.api and self.waiter:  # the other routes may do without the engine's core
            self.rank.health.note_served(self.waiter)
        for rank, failed_at in job.suspects:
            if rank.backend is not self.backend:
                rank.health.blame(failed_at)
        if job.api and job.request.streamed:
            self._stats.first_token_s[self.backend.url].observe(now - job.trace.received_at)
            self.booking.first_token(now)
            self._observer.made_room()
        self.booking.forecast.note_computed(now)
        if self.follow_up:
            self.follow_up.keep_body(self._is_body_in_the_way, self._release_body)
        else:
            self._release_body()

    def note_computed(self) -> None:
        """For a prefill stage, whose request still needs its body."""
        self._is_served = True
        self.booking.forecast.note_computed(self._clock())
        if self.follow_up:
            self.follow_up.look()

    def _is_body_in_the_way(self) -> bool:
        return self.job.request.streamed and self.job.body.is_in_the_way

    def _release_body(self) -> None:
        """A stream may last for minutes after its body was last needed."""
        self.job.body.release()
        self.job.request.drop_body()
        self.job.render = self.job.rewriter = None

    def finish(self) -> None:
        """The reply is complete."""
        status = self.status
        if status == 200 and self.job.request.streamed:
            status = streamed_status(self.scanner.ending)
        self.outcome = "ok" if status < 400 else "client_error" if status < 500 else "backend_error"

    def close(self, usage: Usage | None = None) -> None:
        """Call it whatever happens. Only the first call counts."""
        if not self.is_open:
            return
        job, render, self.is_open = self.job, self.lookup.render, False
        waiter, self.waiter = self.waiter, None  # which refers to this
        if self.prefill and not self._is_served:
            self.prefill.cancel()
        self.prefill = None  # which refers to this too
        if self.status:
            self._stats.requests[job.api.name if job.api else "other", self.basis] += 1
        if job.api and self.status == 200:
            usage = self.scanner.usage()
        if waiter and self.is_checked and not job.request.parallel:
            self._learn_pace(waiter, usage)
        served, decision = self._is_served or usage is not None, self._decision(usage)
        try:
            if served and self.is_checked:
                if render and not self.booking.forecast.prediction.prompt.exact:
                    render.when_done(lambda _: self._verify(usage, decision))
                else:
                    self._verify(usage, decision)
        finally:
            if self._adapter:
                self.rank.slots.leave(self._adapter, served, self._clock())
            self.booking.close(served, usage if self.is_checked else None, self._clock())
            self._observer.made_room()
        self._stats.backends[self.backend.url].outcomes[self.outcome] += 1
        job.trace.decisions.append(decision)
        if served and not self._is_decoder:
            self._observer.served(self, usage, decision)
        if render and self.outcome == "ok":
            render.blame_if_rejected()
        if self.follow_up:
            self.follow_up.close(served)

    def _learn_pace(self, waiter: Waiter, usage: Usage | None) -> None:
        prompt = self.booking.forecast.prediction.prompt
        tokens = usage.prompt_tokens if usage else prompt.total_tokens * prompt.exact
        if usage and usage.cached_tokens is not None:
            self.rank.health.learn_pace(waiter.served_s, tokens - usage.cached_tokens)
        elif tokens > self.predicted_tokens and self.rank.figures.queried is not None:
            self.rank.timed = self.rank.timed or Timed(waiter.served_s, tokens, self._hit_counter)

    def _decision(self, usage: Usage | None) -> Decision:
        forecast, lookup = self.booking.forecast, self.lookup
        return Decision(
            self._started_at,
            self._clock(),
            self.backend.url,
            self.outcome,
            self.basis,
            lookup.failure or lookup.source if self.job.api else "none",
            len(self.candidates),
            usage.prompt_tokens if usage else forecast.prompt.total_tokens,
            self.booking.best_tokens,
            forecast.hit.tokens,
            usage.cached_tokens if usage and self.is_checked else None,
            forecast.prompt.known_tokens > 0,
            self.source.backend.url if self.source else None,
        )

    def _verify(self, usage: Usage | None, decision: Decision) -> None:
        """Once the reply is in, and the render that settles its prediction, if there is one."""
        forecast, backend = self.booking.forecast, self.backend
        prompt, actual = forecast.prediction.prompt, usage.cached_tokens if usage else None
        sees_events = self._sees_events and self.rank.stream.state == "live"
        if sees_events and not self.job.request.parallel and forecast.stayed_exact():
            decision.basis = "exact"
        elif prompt.known_tokens:
            decision.basis = "estimated"
        decision.is_predicted = prompt.known_tokens > 0
        decision.best_tokens = self.booking.best_tokens
        decision.predicted_tokens = forecast.prediction.hit.tokens
        decision.prompt_tokens = usage.prompt_tokens if usage else prompt.total_tokens
        if usage and prompt.layout.is_content:
            scale = usage.prompt_tokens / prompt.total_tokens
            decision.best_tokens = int(scale * decision.best_tokens)
            decision.predicted_tokens = int(scale * decision.predicted_tokens)
            self._observer.measured(self, usage.prompt_tokens)
        stats = self._stats.backends[backend.url]
        sums = stats.unverified if actual is None else stats.verified
        sums["requests"] += 1
        sums["predicted_requests"] += decision.is_predicted
        sums["prompt_tokens"] += decision.prompt_tokens
        # A hit that the index did not know of was available all the same.
        sums["best_cached_tokens"] += max(decision.best_tokens, actual or 0)
        sums["predicted_cached_tokens"] += decision.predicted_tokens
        if usage:
            self._check(usage, decision)

    def _check(self, usage: Usage, decision: Decision) -> None:
        forecast, rank, actual = self.booking.forecast, self.rank, usage.cached_tokens
        prompt, stats = forecast.prediction.prompt, self._stats.backends[self.backend.url]
        # Responses has the figure whatever the engine's flags, and a miss may come without it.
        if self.job.api is not RESPONSES and (actual is not None or decision.predicted_tokens):
            totals = "none" if rank.figures.queried is None else "counters"
            if (level := totals if actual is None else "replies") != self.backend.levels["checks"]:
                self.backend.set_level("checks", level)
        cause = forecast.check(usage, not self.is_own_hit, may_be_stale=bool(self._url_source))
        self.mismatch = cause
        if actual is not None:
            stats.verified["actual_cached_tokens"] += actual
            stats.checked[decision.basis] += 1
            (stats.mismatches if cause else stats.matched)[cause or decision.basis] += 1
            if rank.figures.queried is None:
                rank.note_written(max(0, usage.prompt_tokens - actual) + (usage.output_tokens or 0))
        if prompt.exact and self.is_own_hit:
            # Two layouts that differ will agree on a miss, and so hide that no hit is ever seen.
            is_wrong = usage.prompt_tokens != prompt.total_tokens
            self._note_cause("layout" if is_wrong else cause)

    def _note_cause(self, cause: str | None) -> None:
        if cause in _CURABLE:
            self._observer.contradicted(self)
        if cause == "layout" and self._url_source:
            if self._url_source == "later":
                return  # a URL that was used up, which no setting cures
            cause = "url"
        recent, warnings = (
            self._stats.backends[self.backend.url].recent_causes,
            self.backend.warnings,
        )
        recent.append(cause if cause in _CURABLE else None)
        if recent[-1] or "disagrees" in warnings:
            causes = Counter(filter(None, recent))
            if not causes:
                del warnings["disagrees"]
            elif causes.total() >= LASTING_MISMATCHES:
                warnings.warn("disagrees", self.backend.engine.ADVICE[causes.most_common(1)[0][0]])


def _url_source(job: Job, lookup: Lookup) -> str | None:
    """Where its media URLs were read, unless that was just before the engine read them."""
    prompt = lookup.prompt
    if not job.api or lookup.source == "rendered" or (prompt.exact and not prompt.layout.media):
        return None
    return ("memo" if prompt.exact else "later") if job.request.outline().media_urls else None


def headers_for(job: Job, rank: Rank) -> CIMultiDict[str]:
    headers = job.sender.headers
    if rank.pin:
        headers = headers.copy()
        headers[rank.backend.engine.RANK_HEADER] = rank.pin
    return headers
