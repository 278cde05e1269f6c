"""One engine, or one data-parallel rank of it, as the policy sees it."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from router.cache.backend import BackendCache
from router.cache.encoder import EncoderCache
from router.cache.index import Hit
from router.policy.estimates import PREFILL_TOKEN_S, STEP_CONTEXT_TOKEN_S, STEP_S, Slowdown
from router.protocol.prompt import MediaItem, Prompt

REPORT_INTERVAL_S = 0.25  # between readings of a working engine's metrics: about one full step
REPORT_LIFE_S = 2.5  # an older report still counts as load, but no request is held on its word
DEFAULT_BATCH_TOKENS = 8192  # vLLM's default on an H100, and more than its default elsewhere
LINGER_S = 4 * REPORT_INTERVAL_S  # a few reports: see `busy_until`


@dataclass(frozen=True, slots=True)
class EngineReport:
    """From the engine's metrics, which also show other routers' traffic."""

    running: int
    waiting: int
    kv_usage: float


@dataclass(slots=True, eq=False)
class Target:
    cache: BackendCache
    group: Hashable = None  # targets of one group make the same layout of a request
    available: bool = True
    in_flight: int = 0
    queued_tokens: int = 0  # uncached tokens of the requests that have no first token yet
    report: EngineReport | None = None
    batch_tokens: int = DEFAULT_BATCH_TOKENS  # the engine's `max_num_batched_tokens`
    encoder: EncoderCache = field(default_factory=EncoderCache)
    slowdown: Slowdown = field(default_factory=Slowdown)

    # The ledger, which bookings keep.
    context_tokens: int = 0  # whole prompts, of all requests in flight
    starting: int = 0  # streams that have no first token yet
    starting_tokens: int = 0  # their whole prompts
    # By request, in the order of sending: its prefill's seconds, and when that should be done.
    prefills: dict[Hashable, tuple[float, float]] = field(default_factory=dict)
    prefilled_at: float = -math.inf  # when all that was sent should have a first token
    booked_work: float = 0.0  # all prefill and encoding ever sent
    peak_in_flight: int = 0  # since the last report
    passed_over: int = 0  # requests that it could have served since its last one

    # What the last report added to the ledger.
    foreign: int = 0  # requests from elsewhere
    foreign_waiting: int = 0
    kv_correction: float = 0.0  # shared prefixes make it negative, and replies positive
    kv_capacity: float = math.inf
    seats: float = math.inf  # how many requests fill it, if it is not prefill that they wait for
    waiting_seen_at: float = -math.inf
    blocked_at: float = -math.inf  # when requests last waited for something other than prefill

    @property
    def read_tokens(self) -> float:
        """The KV that a step reads. A shared prefix is read for each request."""
        return self.context_tokens + (self.kv_correction if self.kv_correction > 0 else 0.0)

    def step_work(self) -> float:
        return STEP_S + self.read_tokens * STEP_CONTEXT_TOKEN_S

    def needed_media(self, prompt: Prompt, hit: Hit) -> list[MediaItem]:
        media = prompt.layout.media
        return [one for one in media if hit.tokens - one.length < one.offset < prompt.known_tokens]

    def unencoded(self, prompt: Prompt, hit: Hit) -> list[MediaItem]:
        return [one for one in self.needed_media(prompt, hit) if one.identifier not in self.encoder]

    def end_prefill(self, request: Hashable, served: bool, now: float) -> float:
        """Returns the seconds of prefill that are left.

        An engine prefills in order. So an earlier request that is overdue when this one has been
        served is done too, or waits outside the scheduler, as for an image: it delays nobody.
        """
        for earlier, (_, due_at) in list(self.prefills.items()) if served else ():
            if earlier is request:
                break
            if due_at <= now:
                del self.prefills[earlier]
        del self.prefills[request]
        return sum(seconds for seconds, _ in self.prefills.values())

    def take_report(self, report: EngineReport, now: float) -> None:
        self.report = report
        # The gauges were read a moment ago, and may count requests that have ended since.
        self.foreign = max(0, report.running + report.waiting - self.peak_in_flight)
        self.peak_in_flight = self.in_flight
        self.foreign_waiting = min(self.foreign, report.waiting)

        self.kv_capacity = self.cache.capacity_blocks * self.cache.geometry.block_tokens
        admitted = float(self.context_tokens)
        if self.starting:
            admitted -= self.starting_tokens * min(1, report.waiting / self.starting)
        in_use = self.in_flight or self.foreign
        self.kv_correction = report.kv_usage * self.kv_capacity - admitted if in_use else 0.0

        self.seats = math.inf
        if report.waiting:
            self.waiting_seen_at = now
            if self.context_tokens + self.kv_correction > self.kv_capacity:
                self.blocked_at = now
            elif self.foreign_waiting or now > self.prefilled_at + REPORT_INTERVAL_S:
                self.blocked_at = now
                # The spare ones take the seats that come free before the router can react.
                self.seats = report.running + max(1, report.running // 8)

    def busy_until(self, now: float, holding: bool, fleet_pace: float) -> float:
        """Until when one more request would only wait in the engine: at most `now` if it is free.

        Holding empties an engine's queue, which is no reason to flood it again at once. So while
        the router is `holding`, waiting requests are remembered for a few reports.
        """
        if self.report is None:
            return now
        if self.report.waiting:
            trusted_until = self.waiting_seen_at + REPORT_LIFE_S
        else:
            trusted_until = self.waiting_seen_at + LINGER_S if holding else now
        if trusted_until <= now:
            return now
        if self.in_flight + self.foreign >= self.seats:
            return trusted_until
        if self.starting and self.context_tokens + self.kv_correction > self.kv_capacity:
            return trusted_until
        # One batch is being computed, and the next must be full when that one ends.
        fed_tokens = 2 * self.batch_tokens
        if self.queued_tokens < fed_tokens:
            return now
        fed_s = fed_tokens * PREFILL_TOKEN_S * fleet_pace * self.slowdown.at(now)
        return min(trusted_until, self.prefilled_at - fed_s)
