"""Prometheus metrics. Every series is there from the start, and no label comes from a client."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate, product

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from router.admin.stats import (
    BASES,
    IMAGE_FORMS,
    OUTCOMES,
    REFUSALS,
    RETRY_REASONS,
    STAGE_OUTCOMES,
    STAGES,
    BackendStats,
    Histogram,
    Stats,
)
from router.cache.backend import SKIP_REASONS
from router.cache.prediction import CAUSES
from router.fleet.discovery import KINDS, Discovery
from router.fleet.fleet import Fleet
from router.fleet.rank import Rank
from router.media.store import COUNTS, MediaStore
from router.policy.dispatcher import Dispatcher
from router.protocol.apis import APIS
from router.render.planner import SOURCES, Planner
from router.render.renderer import FAILURES

Rows = Iterable[tuple[tuple[str, ...], float]]
Family = type[CounterMetricFamily] | type[GaugeMetricFamily]

API_NAMES = (*(api.name for api in APIS.values()), "other")

_PER_BACKEND: tuple[tuple[str, str, Callable[[BackendStats], int]], ...] = (
    ("prompt_tokens", "Prompt tokens of all served requests.", lambda s: s.routed.prompt),
    ("best_cached_tokens", "Their longest hit on any backend.", lambda s: s.routed.best),
    ("predicted_cached_tokens", "Their hit where they went.", lambda s: s.routed.predicted),
    (
        "verified_prompt_tokens",
        "Prompt tokens of replies that reported a hit.",
        lambda s: s.verified.prompt,
    ),
    ("verified_best_cached_tokens", "Their longest hit on any backend.", lambda s: s.verified.best),
    ("verified_predicted_cached_tokens", "Their predicted hit.", lambda s: s.verified.predicted),
    ("verified_actual_cached_tokens", "The hit that they reported.", lambda s: s.actual_tokens),
)
_RANK_GAUGES: tuple[tuple[str, str, Callable[[Rank], float]], ...] = (
    ("backend_up", "Whether it gets traffic.", lambda rank: rank.is_up),
    ("in_flight", "Requests open on it.", lambda rank: rank.target.in_flight),
    (
        "queued_tokens",
        "Uncached tokens that it has yet to compute.",
        lambda rank: rank.target.queued_tokens,
    ),
    (
        "index_blocks",
        "Blocks that the index credits it with.",
        lambda rank: rank.target.cache.table.blocks,
    ),
    (
        "encoder_cache_items",
        "Media items that its encoder is taken to hold.",
        lambda rank: len(rank.target.encoder),
    ),
    (
        "events_live",
        "Whether its KV events arrive, without a gap.",
        lambda rank: rank.events == "live",
    ),
    (
        "event_lag_seconds",
        "Age of its last event batch on arrival.",
        lambda rank: rank.counts.lag_s,
    ),
)
_RANK_COUNTERS: tuple[tuple[str, str, Callable[[Rank], float]], ...] = (
    ("event_batches", "Event batches applied.", lambda rank: rank.counts.batches),
    ("event_gaps", "Gaps in its event stream.", lambda rank: rank.counts.gaps),
    (
        "event_batches_lost",
        "Batches that no replay recovered.",
        lambda rank: rank.counts.lost_batches,
    ),
    (
        "event_restarts",
        "Times that its event stream began anew.",
        lambda rank: rank.counts.restarts,
    ),
    (
        "adoptions",
        "Prefixes learned from events with an unknown parent.",
        lambda rank: rank.target.cache.adoptions,
    ),
)


class RouterMetrics(Collector):
    def __init__(
        self,
        stats: Stats,
        fleet: Fleet,
        planner: Planner,
        dispatcher: Dispatcher,
        store: MediaStore | None,
        census: Discovery,
        can_serve: Callable[[], bool],
    ) -> None:
        self._stats = stats
        self._fleet = fleet
        self._planner = planner
        self._dispatcher = dispatcher
        self._store = store
        self._census = census
        self._can_serve = can_serve

    def collect(self) -> Iterator[Metric]:
        backends = {url: self._stats.backends[url] for url in self._fleet.backends}
        yield from self._requests(backends)
        yield from self._predictions(backends)
        yield from self._renders()
        yield from self._media()
        yield _gauge("ready", "Whether a backend that generates is up.", self._can_serve())
        yield from self._ranks()
        yield from self._discovery()

    def _requests(self, backends: Mapping[str, BackendStats]) -> Iterator[Metric]:
        stats = self._stats
        routed = [
            ((api, basis), stats.requests[api, basis]) for api in API_NAMES for basis in BASES
        ]
        yield _family(CounterMetricFamily, "requests", "Requests routed.", ("api", "basis"), routed)
        yield _by_backend(
            "replies",
            "How requests ended.",
            "outcome",
            OUTCOMES,
            {url: s.outcomes for url, s in backends.items()},
        )
        yield _by(
            "errors", "Errors that the router answered itself.", "reason", REFUSALS, stats.refusals
        )
        yield _by("retries", "Requests sent again.", "reason", RETRY_REASONS, stats.retries)
        yield _histograms(
            "ttft_seconds",
            "From a streamed request's last byte to its reply's first.",
            ("backend",),
            {(url,): s.first_token_s for url, s in backends.items()},
        )
        yield _histograms(
            "router_delay_seconds",
            "From a request's last byte until it is ready to be routed, with render.",
            (),
            {(): stats.delay_s},
        )
        yield _histograms(
            "queue_wait_seconds", "Time held, of the requests that were.", (), {(): stats.held_s}
        )
        yield _gauge("queued_requests", "Requests held in the router.", self._dispatcher.held)
        yield _gauge("open_requests", "Requests in any phase.", stats.open_requests)
        yield _gauge("body_bytes", "Request bodies in memory.", stats.body_bytes)

    def _predictions(self, backends: Mapping[str, BackendStats]) -> Iterator[Metric]:
        for name, text, read in _PER_BACKEND:
            rows = [((url,), read(stats)) for url, stats in backends.items()]
            yield _family(CounterMetricFamily, name, text, ("backend",), rows)
        yield _by_backend(
            "predictions_checked",
            "Replies that reported a hit.",
            "basis",
            BASES,
            {url: s.checked for url, s in backends.items()},
        )
        yield _by_backend(
            "predictions_matched",
            "Those that equalled the prediction.",
            "basis",
            BASES,
            {url: s.matched for url, s in backends.items()},
        )
        yield _by_backend(
            "prediction_mismatches",
            "Those that did not.",
            "cause",
            CAUSES,
            {url: s.mismatches for url, s in backends.items()},
        )
        every = backends.values()
        matched, checked = (
            sum(s.matched["exact"] for s in every),
            sum(s.checked["exact"] for s in every),
        )
        yield _gauge(
            "exact_prediction_ratio",
            "Share of checked predictions with basis exact that were right.",
            matched / max(1, checked),
        )
        verified, served = (
            sum(s.verified.requests for s in every),
            sum(s.routed.requests for s in every),
        )
        yield _gauge(
            "verified_ratio",
            "Share of served requests whose reply reported a hit.",
            verified / max(1, served),
        )

    def _renders(self) -> Iterator[Metric]:
        planner, stats = self._planner, self._stats
        yield _by(
            "layouts", "Where requests' layouts came from.", "source", SOURCES, planner.sources
        )
        yield _by(
            "render_fallbacks",
            "Renders that a request wanted and did not get.",
            "reason",
            FAILURES,
            planner.fallbacks,
        )
        yield _by(
            "background_renders",
            "Renders behind a dispatch.",
            "outcome",
            ("done", "failed", "url_failed", "shed"),
            planner.behind,
        )
        yield _histograms(
            "render_seconds",
            "Time of a successful render.",
            ("kind",),
            {("text",): stats.text_render_s, ("media",): stats.media_render_s},
        )
        yield _gauge("memo_bytes", "Size of the layout memo.", planner.memo.size_bytes)

    def _media(self) -> Iterator[Metric]:
        stats, store = self._stats, self._store
        loads = store.counts if store else Counter()
        yield _by("image_loads", "What the image store did.", "result", COUNTS, loads)
        yield _gauge("image_store_bytes", "Pixels held.", store.size_bytes if store else 0)
        yield _by(
            "images_sent", "How images were passed on.", "form", IMAGE_FORMS, stats.images_sent
        )
        stages = [(pair, stats.stages[pair]) for pair in product(STAGES, STAGE_OUTCOMES)]
        text = "Items at the encode stage, and requests at the prefill stage."
        yield _family(CounterMetricFamily, "stages", text, ("stage", "outcome"), stages)

    def _discovery(self) -> Iterator[Metric]:
        found = [((kind,), count) for kind, count in self._census.found.items()]
        text = "Backends and render servers that a source last gave."
        yield _family(GaugeMetricFamily, "discovered_servers", text, ("source",), found)
        text = "Failed look-ups, and pods with a bad label or annotation."
        yield _by("discovery_errors", text, "source", KINDS, self._census.errors)

    def _ranks(self) -> Iterator[Metric]:
        ranks = {(backend.url, str(rank.number)): rank for backend, rank in self._fleet.ranks()}
        names = ("backend", "rank")
        tables: tuple[tuple[Family, tuple[tuple[str, str, Callable[[Rank], float]], ...]], ...] = (
            (GaugeMetricFamily, _RANK_GAUGES),
            (CounterMetricFamily, _RANK_COUNTERS),
        )
        for family, table in tables:
            for name, text, read in table:
                yield _family(
                    family,
                    name,
                    text,
                    names,
                    [(labels, read(rank)) for labels, rank in ranks.items()],
                )
        skipped = [
            ((*labels, reason), rank.target.cache.skipped[reason])
            for labels, rank in ranks.items()
            for reason in SKIP_REASONS
        ]
        yield _family(
            CounterMetricFamily,
            "events_skipped",
            "Events that could not be applied.",
            (*names, "reason"),
            skipped,
        )


def _family(kind: Family, name: str, text: str, labels: tuple[str, ...], rows: Rows) -> Metric:
    family = kind(f"warmroute_{name}", text, labels=labels)
    for values, figure in rows:
        family.add_metric(values, figure)
    return family


def _gauge(name: str, text: str, value: float) -> Metric:
    return _family(GaugeMetricFamily, name, text, (), [((), value)])


def _by(
    name: str, text: str, label: str, words: Iterable[str], counts: Mapping[str, int]
) -> Metric:
    return _family(
        CounterMetricFamily, name, text, (label,), [((word,), counts[word]) for word in words]
    )


def _by_backend(
    name: str, text: str, label: str, words: Iterable[str], counts: Mapping[str, Mapping[str, int]]
) -> Metric:
    rows = [((url, word), own[word]) for url, own in counts.items() for word in words]
    return _family(CounterMetricFamily, name, text, ("backend", label), rows)


def _histograms(
    name: str, text: str, labels: tuple[str, ...], histograms: Mapping[tuple[str, ...], Histogram]
) -> Metric:
    family = HistogramMetricFamily(f"warmroute_{name}", text, labels=labels)
    for values, histogram in histograms.items():
        bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
        family.add_metric(
            values, list(zip(bounds, accumulate(histogram.counts), strict=True)), histogram.total
        )
    return family
