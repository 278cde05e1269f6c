"""What the proxy counts. Plain numbers, since a request touches a dozen of them."""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

BASES = ("exact", "estimated", "none")
OUTCOMES = ("ok", "client_error", "backend_error", "cut", "aborted")
RETRY_REASONS = (
    "unreachable",
    "disconnected",
    "status",
    "no_answer",
    "stalled",
    "model_gone",
    "media_cache",
    "stage",
)
IMAGE_FORMS = ("uuid", "url", "inline", "embedding")
STAGES = ("encode", "prefill")
STAGE_OUTCOMES = ("done", "skipped", "failed")
REFUSALS = (
    "unauthorized",
    "no_route",
    "bad_http",
    "not_json",
    "bad_field",
    "refused_field",
    "bad_media",
    "too_deep",
    "too_many_values",
    "reader_failed",
    "too_large",
    "memory_full",
    "too_many_connections",
    "slow_client",
    "unknown_model",
    "unknown_response",
    "no_backend",
    "queue_full",
    "backend_failed",
    "backend_silent",
    "internal",
)

DELAY_BUCKETS_S = (
    0.0001,
    0.00025,
    0.0005,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
)
WAIT_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)
RECENT_CHECKS = 32
DEPARTED = ""  # stands for all backends that have left, so that the totals never fall


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


@dataclass(slots=True)
class Tokens:
    """Sums over one set of requests."""

    requests: int = 0
    predictions: int = 0  # the requests of which any tokens were known
    prompt: int = 0
    best: int = 0
    predicted: int = 0

    def add(self, other: "Tokens") -> None:
        self.requests += other.requests
        self.predictions += other.predictions
        self.prompt += other.prompt
        self.best += other.best
        self.predicted += other.predicted


@dataclass(slots=True)
class BackendStats:
    outcomes: Counter[str] = field(default_factory=Counter)
    routed: Tokens = field(default_factory=Tokens)
    verified: Tokens = field(default_factory=Tokens)  # the replies that reported cached tokens
    actual_tokens: int = 0
    checked: Counter[str] = field(default_factory=Counter)  # by basis
    matched: Counter[str] = field(default_factory=Counter)
    mismatches: Counter[str] = field(default_factory=Counter)
    recent_causes: deque[str | None] = field(default_factory=lambda: deque(maxlen=RECENT_CHECKS))
    first_token_s: Histogram = field(default_factory=lambda: Histogram(WAIT_BUCKETS_S))


@dataclass(slots=True)
class Stats:
    backends: defaultdict[str, BackendStats] = field(
        default_factory=lambda: defaultdict(BackendStats)
    )
    requests: Counter[tuple[str, str]] = field(default_factory=Counter)  # by API and basis
    refusals: Counter[str] = field(default_factory=Counter)
    retries: Counter[str] = field(default_factory=Counter)
    delay_s: Histogram = field(default_factory=lambda: Histogram(DELAY_BUCKETS_S))
    held_s: Histogram = field(default_factory=lambda: Histogram(WAIT_BUCKETS_S))
    text_render_s: Histogram = field(default_factory=lambda: Histogram(DELAY_BUCKETS_S))
    media_render_s: Histogram = field(default_factory=lambda: Histogram(DELAY_BUCKETS_S))
    images_sent: Counter[str] = field(default_factory=Counter)
    stages: Counter[tuple[str, str]] = field(default_factory=Counter)
    body_bytes: int = 0
    uploads: set[Any] = field(default_factory=set)  # the bodies that are still arriving
    open_requests: int = 0

    def keep(self, urls: Set[str]) -> None:
        for url in self.backends.keys() - urls - {DEPARTED}:
            gone, rest = self.backends.pop(url), self.backends[DEPARTED]
            rest.routed.add(gone.routed)
            rest.verified.add(gone.verified)
            rest.actual_tokens += gone.actual_tokens
            rest.checked.update(gone.checked)
            rest.matched.update(gone.matched)
            rest.mismatches.update(gone.mismatches)

    def note_render(self, has_media: bool, seconds: float) -> None:
        (self.media_render_s if has_media else self.text_render_s).observe(seconds)
