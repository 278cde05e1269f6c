"""What the core reports: counts, and a record of each request. None of it holds a prompt.

Counts are plain numbers that a scrape reads, since a request touches a dozen of them.
"""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Mapping, MutableMapping, Set
from functools import partial
from typing import Protocol

import msgspec

from router.histogram import Histogram

DELAY_BUCKETS_S = [tenths / 10**digits for digits in (5, 4, 3, 2, 1) for tenths in (10, 25, 50)]
WAIT_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)
RECENT_CHECKS, RECENT_REQUESTS = 32, 50
DEPARTED = ""  # stands for all backends that have left, so that the totals never fall

# A `Counter` takes three times as long to add to. But reading one of these adds a zero.
Counts = defaultdict[str, int]


class Decision(msgspec.Struct, gc=False):
    """One request's stay on one backend."""

    started_at: float  # monotonic
    ended_at: float
    backend: str
    outcome: str
    basis: str
    layout: str  # its source, or why the render failed
    candidates: int
    prompt_tokens: int
    best_tokens: int
    predicted_tokens: int
    actual_tokens: int | None
    is_predicted: bool  # else nothing of its tokens was known, and those hits mean nothing
    source: str | None = None  # the backend that it pulled from

    def fields(self) -> dict[str, str | int | None]:
        names: tuple[str, ...] = ("backend", "source", "outcome", "reason", "basis", "layout")
        names += tuple(f"{kind}_tokens" for kind in ("prompt", "predicted", "actual"))
        return {name: getattr(self, name) for name in names}

    @property
    def reason(self) -> str:
        if self.source:
            return f"pulls from {self.source}"
        if self.candidates == 1:
            return "the only candidate"
        if not self.is_predicted:
            return "by load, with no layout"
        if self.predicted_tokens < self.best_tokens:
            return f"by load, though another holds {self.best_tokens:,} tokens"
        return "holds the longest prefix" if self.best_tokens else "by load, with nothing cached"


class Trace(msgspec.Struct):
    """One request, for the log, the status page and spans."""

    id: str
    route: str  # one of a fixed few
    started_at: float = 0.0
    received_at: float = 0.0
    laid_out_at: float = 0.0
    tenant: str = ""
    decisions: list[Decision] = []
    status: int | None = None  # None if the client left before the end
    error: str | None = None
    span: object = None

    def fields(self) -> dict[str, object]:
        seconds = round(time.monotonic() - self.started_at, 4)
        fields: dict[str, object] = {"status": self.status, "seconds": seconds, "error": self.error}
        if self.decisions:
            *earlier, last = self.decisions
            tried = ",".join(f"{one.backend}:{one.outcome}" for one in earlier)
            fields |= {**last.fields(), "earlier": tried or None}
        return {name: value for name, value in fields.items() if value is not None}


class Tracer(Protocol):
    def begin(self, trace: Trace, headers: Mapping[str, str]) -> None: ...
    def pass_on(self, trace: Trace, headers: MutableMapping[str, str]) -> None: ...
    def finish(self, trace: Trace) -> None: ...


class BackendStats:
    def __init__(self) -> None:
        self.outcomes: Counts = defaultdict(int)
        # Served requests and their tokens, by whether they reported a hit.
        self.verified: Counts = defaultdict(int)
        self.unverified: Counts = defaultdict(int)
        self.checked: Counts = defaultdict(int)  # by basis
        self.matched: Counts = defaultdict(int)
        self.mismatches: Counts = defaultdict(int)  # by cause
        self.recent_causes: deque[str | None] = deque(maxlen=RECENT_CHECKS)

    @property
    def served(self) -> Counter[str]:
        return Counter(self.verified) + Counter(self.unverified)

    @classmethod
    def sum_of(cls, every: Collection["BackendStats"]) -> "BackendStats":
        total = cls()
        for name in ("verified", "unverified", "checked", "matched", "mismatches"):
            sums = getattr(total, name)
            for one in every:
                for key, count in getattr(one, name).items():
                    sums[key] += count
        return total


class Stats:
    def __init__(self) -> None:
        self.backends: defaultdict[str, BackendStats] = defaultdict(BackendStats)
        self.recent: deque[Trace] = deque(maxlen=RECENT_REQUESTS)
        self.requests: defaultdict[tuple[str, str], int] = defaultdict(int)  # by API and basis
        self.refusals: Counter[str] = Counter()
        self.retries: Counter[str] = Counter()
        self.stages: Counter[tuple[str, str]] = Counter()  # by stage and outcome
        self.pulls: Counter[str] = Counter()  # by outcome, and their "tokens"
        self.warmed_tokens: Counter[str] = Counter()
        self.open_requests = 0
        self.first_token_s = defaultdict[str, Histogram](partial(Histogram, WAIT_BUCKETS_S))
        self.delay_s, self.held_s = Histogram(DELAY_BUCKETS_S), Histogram(WAIT_BUCKETS_S)
        self.render_s = {kind: Histogram(DELAY_BUCKETS_S) for kind in ("text", "media")}

    def keep(self, urls: Set[str]) -> None:
        for url in self.backends.keys() - urls - {DEPARTED}:
            self.backends[DEPARTED] = BackendStats.sum_of(
                [self.backends[DEPARTED], self.backends.pop(url)]
            )
        for url in self.first_token_s.keys() - urls:
            del self.first_token_s[url]
