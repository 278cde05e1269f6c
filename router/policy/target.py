"""One engine, or one data-parallel rank of it, as the policy sees it: its load and its speed.

Speeds are learned from replies. *Work* is the seconds that an 8B model takes on an H100.
A *pace* turns work into real seconds. The fleet has one for each kind of work, and each target
has a *slowdown* that applies to all kinds.
"""

import math
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field, replace
from itertools import compress, count
from operator import itemgetter, mul
from typing import NamedTuple

from router.cache.backend import BackendCache
from router.cache.encoder import EncoderCache
from router.cache.index import Hit
from router.policy.prefixes import Prefix
from router.protocol.prompt import MediaItem, Prompt

PREFILL_TOKEN_S = 26e-6  # at the start of a prompt
ATTENTION_PARITY_TOKENS = 24_000  # the depth at which attention doubles a token's work
ENCODE_TOKEN_S = 18e-6  # in the vision encoder
STEP_S = 0.007  # reading the weights
STEP_CONTEXT_TOKEN_S = 55e-9  # reading one token's KV
LOAD_TOKEN_S = 4e-6  # from the CPU tier to the GPU: 147 kB over PCIe 5
STORAGE_TOKEN_S = 13e-6  # from a disk or a shared store to the GPU
PULL_TOKEN_S = 15e-6  # from another engine's CPU tier to its own, at 10 GB/s
OVERHEAD_S = 0.005  # the hop to the engine, and its frontend

# Averages are over about this many replies, so that one outlier moves them little.
WINDOW_REPLIES = 30
# No GPU is five times an H100, nor any CPU this slow: such times come from something else.
MIN_PACE, MAX_PACE = 0.2, 20_000.0
# Pulls that look slow are avoided, so their pace returns to prefill's over this many replies.
RETRY_REPLIES = 1000
# A smaller ratio between machines is taken for noise, so that equal ones are treated as equal.
MIN_SLOWDOWN = 1.3
# A target that looks slow is avoided, and would otherwise never be seen to have recovered.
SLOWDOWN_LIFE_S = 120.0
# Rates are averaged over about this long. The value is from the simulator.
RATE_S = 1.5

REPORT_INTERVAL_S = 0.25  # between readings of a working engine's metrics: about one full step
REPORT_LIFE_S = 2.5  # an older report still counts as load, but no request is held on its word
DEFAULT_BATCH_TOKENS = 8192  # vLLM's default on an H100, and more than its default elsewhere
LINGER_S = 4 * REPORT_INTERVAL_S  # a few reports: see `busy_until`
_SECONDS: Callable[[tuple[float, float]], float] = itemgetter(0)


class Work(NamedTuple):
    prefill: float = 0.0
    encode: float = 0.0
    decode: float = 0.0
    overhead: float = 0.0
    load: float = 0.0
    storage: float = 0.0
    pull: float = 0.0


def prefill_work(start: int, stop: int) -> float:
    return (stop - start) * PREFILL_TOKEN_S * (1 + (start + stop) / (2 * ATTENTION_PARITY_TOKENS))


@dataclass(slots=True)
class Slowdown:
    """One target's times as a multiple of the fleet's. It is 1 again from `expires_at`."""

    factor: float = 1.0
    expires_at: float = -math.inf
    _log: float = 0.0

    def at(self, now: float) -> float:
        return self.factor if now < self.expires_at else 1.0

    def learn(self, log_ratio: float, now: float) -> None:
        last = self._log if now < self.expires_at else 0.0
        # Clipped, since one slow reply must not make a target look slow.
        self._log = last + max(-1.0, min(1.0, log_ratio - last)) / WINDOW_REPLIES
        self.factor = math.exp(self._log) if abs(self._log) > math.log(MIN_SLOWDOWN) else 1.0
        self.expires_at = now + SLOWDOWN_LIFE_S


@dataclass(slots=True)
class Rate:
    """How fast one of an engine's counters grows, by the traffic of all routers."""

    per_s: float = 0.0
    _total: float = 0.0
    counted_at: float = -math.inf

    def sample(self, total: float, now: float) -> None:
        if (seconds := now - self.counted_at) > 0:
            added = max(0.0, total - self._total)  # it falls when the engine restarts
            self.per_s += -math.expm1(-seconds / RATE_S) * (added / seconds - self.per_s)
            self._total, self.counted_at = total, now


class Estimates:
    def __init__(self) -> None:
        self.pace = Work(*[1.0] * len(Work._fields))
        self.output_tokens = 128.0  # of a typical reply
        self.prefill_work = 0.03  # of a typical request
        self._replies = [0.0] * len(self.pace)  # by kind: its shares of the times so far

    def seconds(self, work: Work) -> float:
        return sum(map(float.__mul__, self.pace, work))

    def learn(self, slowdown: Slowdown, work: Work, seconds: float, now: float) -> None:
        """Each kind of work is blamed for the error by its share of the expected time."""
        parts, replies, paces = list(map(mul, work, self.pace)), self._replies, list(self.pace)
        expected_s = sum(parts)
        ratio = max(seconds, MIN_PACE * sum(work)) / expected_s
        if any(replies):
            slowdown.learn(math.log(ratio), now)
        # The first time also sets the paces of the kinds that it had none of.
        for kind in compress(count(), parts) if all(replies) else range(len(parts)):
            share = parts[kind] / expected_s if replies[kind] else 1.0
            replies[kind] = weight = min(WINDOW_REPLIES, replies[kind] + share)
            corrected = paces[kind] * ratio ** (share / weight)
            paces[kind] = max(MIN_PACE, min(MAX_PACE, corrected))
        if not work.pull and paces[-1] > paces[0]:
            paces[-1] *= (paces[0] / paces[-1]) ** (1 / RETRY_REPLIES)
        self.pace = Work(*paces)


@dataclass(frozen=True, slots=True)
class EngineReport:
    """From the engine's metrics, which also show other routers' traffic."""

    running: int
    waiting: int
    kv_usage: float
    deferred: int = 0  # those of the waiting that only wait for a load or a pull
    hit_tokens: float = 0.0  # of all its prompts so far
    missed_tokens: float | None = None  # if it counts them


@dataclass(slots=True)
class Load:
    """One target's moving averages. See scaling.py."""

    sampled_at: float | None = None
    booked_work: float = 0.0  # by then
    weight: float = 0.0  # of the samples so far, by which the others are to be divided
    prefill: float = 0.0  # the share of its time that our prompts take
    reading: float = 0.0  # the share of a decoding step that reads KV
    memory: float = 0.0  # the share of its KV cache in use
    own: float = 0.0  # requests
    foreign: float = 0.0
    waiting: float = 0.0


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
    content_cache: BackendCache | None = None  # its history of layouts by content
    sources: set["Target"] = field(default_factory=set)  # that it is proven to pull from
    is_draining: bool = False  # it is not available, but still a source
    is_new: bool = False  # it has just become available, and has not been warmed
    awaits_sources: bool = False  # pairs that it is part of are still being probed
    adapters: Container[str] = frozenset()  # that it can serve
    warming_until: float = -math.inf  # till then, other targets come first
    conversations: dict[int, Prefix] = field(default_factory=dict)  # it served last; oldest first
    load: Load = field(default_factory=Load)

    # The ledger, which bookings keep.
    sequences: int = 0  # one for each prompt and sample, as the engine counts its requests
    context_tokens: int = 0  # whole prompts, of all requests in flight
    reread_tokens: int = 0  # those prompts again, for each sample after the first
    starting: int = 0  # streams that have no first token yet
    starting_tokens: int = 0  # their whole prompts
    # By request, in the order of sending: its prefill's seconds, and when that should be done.
    prefills: dict[Hashable, tuple[float, float]] = field(default_factory=dict)
    prefilled_at: float = -math.inf  # when all that was sent should have a first token
    booked_work: float = 0.0  # all prefill and encoding ever sent
    peak_sequences: int = 0  # since the last report
    pulls_served: int = 0  # requests in flight that name it as their source
    sent_at: float = -math.inf  # when it should have sent all that they pull
    passed_over: int = 0  # requests that it could have served since its last one

    # What the last report added to the ledger.
    foreign: int = 0  # requests from elsewhere
    foreign_waiting: int = 0
    kv_correction: float = 0.0  # shared prefixes make it negative, and replies positive
    kv_capacity: float = math.inf
    hits: Rate = field(default_factory=Rate)  # in tokens
    misses: Rate = field(default_factory=Rate)
    refills_per_s: float = 0.0  # of its whole cache, unless a tier keeps what that evicts
    seats: float = math.inf  # how many requests fill it, if it is not prefill that they wait for
    waiting_seen_at: float = -math.inf
    blocked_at: float = -math.inf  # when requests last waited for something other than prefill

    @property
    def read_tokens(self) -> float:
        """The KV that a step reads. A shared prefix is read for each request."""
        correction = self.kv_correction if self.kv_correction > 0 else 0.0
        return self.context_tokens + self.reread_tokens + correction

    @property
    def cache_tokens(self) -> int:
        """What it can hold. A tier also has what is on the GPU."""
        cache = self.cache
        return max(cache.capacity_blocks, cache.cpu.blocks) * cache.geometry.block_tokens

    def step_work(self) -> float:
        return STEP_S + self.read_tokens * STEP_CONTEXT_TOKEN_S

    def needed_media(self, prompt: Prompt, hit: Hit) -> list[MediaItem]:
        media = prompt.layout.media
        return [one for one in media if hit.tokens - one.length < one.offset < prompt.known_tokens]

    def unencoded(self, prompt: Prompt, hit: Hit) -> list[MediaItem]:
        return [one for one in self.needed_media(prompt, hit) if one.identifier not in self.encoder]

    def cache_for(self, prompt: Prompt) -> BackendCache:
        return self.content_cache if prompt.layout.is_content and self.content_cache else self.cache

    def end_prefill(self, request: Hashable, served: bool, now: float) -> float:
        """Returns the seconds of prefill that are left.

        An engine prefills in order. So an earlier request that is overdue when this one has been
        served is done too, or waits outside the scheduler, as for an image: it delays nobody.
        """
        prefills = self.prefills
        for earlier in list(prefills) if served else ():
            if earlier is request:
                break
            if prefills[earlier][1] <= now:
                del prefills[earlier]
        del prefills[request]
        return sum(map(_SECONDS, prefills.values()))

    def take_report(self, report: EngineReport, now: float) -> None:
        if deferred := min(report.deferred, report.waiting):  # which are in nobody's way
            running, waiting = report.running + deferred, report.waiting - deferred
            report = replace(report, running=running, waiting=waiting, deferred=0)
        self.report = report
        # The gauges were read a moment ago, and may count requests that have ended since.
        self.foreign = max(0, report.running + report.waiting - self.peak_sequences)
        self.peak_sequences = self.sequences
        self.foreign_waiting = min(self.foreign, report.waiting)

        self.kv_capacity = self.cache.capacity_blocks * self.cache.geometry.block_tokens
        admitted = float(self.context_tokens)
        if self.starting:
            admitted -= self.starting_tokens * min(1, report.waiting / self.starting)
        in_use = self.in_flight or self.foreign
        self.kv_correction = report.kv_usage * self.kv_capacity - admitted if in_use else 0.0

        if report.missed_tokens is not None and self.cache.enabled:
            self.hits.sample(report.hit_tokens, now)
            self.misses.sample(report.missed_tokens, now)
        self.refills_per_s = 0.0 if self.cache.cpu.is_seen else self.misses.per_s / self.kv_capacity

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
        if self.sequences + self.foreign >= self.seats:
            return trusted_until
        if self.starting and self.context_tokens + self.kv_correction > self.kv_capacity:
            return trusted_until
        # One batch is being computed, and the next must be full when that one ends.
        fed_tokens = 2 * self.batch_tokens
        if self.queued_tokens < fed_tokens:
            return now
        fed_s = fed_tokens * PREFILL_TOKEN_S * fleet_pace * self.slowdown.at(now)
        return min(trusted_until, self.prefilled_at - fed_s)
