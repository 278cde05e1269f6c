"""Prometheus metrics. Every series is there from the start, and no label comes from a client."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from router.admin.causes import cause_metrics
from router.admin.scaling import pools
from router.cache.backend import SKIP_REASONS
from router.cache.forecast import CAUSES
from router.fleet.backend import Rank
from router.fleet.discovery import KINDS, Discovery
from router.fleet.fleet import Fleet
from router.histogram import Histogram
from router.layout.renderers import FAILURES
from router.layout.resolver import SOURCES, Resolver
from router.media.frontend import FrontendDecoder
from router.media.store import COUNTS
from router.policy.dispatcher import Dispatcher
from router.protocol.apis import APIS
from router.routing import pulls
from router.routing.intake import BodyMemory
from router.routing.job import RETRY_REASONS
from router.routing.plan import BASES, OUTCOMES
from router.routing.recorder import Recorder
from router.routing.stats import BackendStats, Stats
from router.routing.warming import WAYS

REFUSALS = (
    *("bad_http", "not_json", "bad_field", "refused_field", "bad_media"),
    *("unauthorized", "no_route", "unknown_model", "slow_client"),
    *(
        "too_large",
        "too_deep",
        "too_many_values",
        "queue_full",
        "memory_full",
        "too_many_connections",
    ),
    *(
        "internal",
        "backend_failed",
        "no_backend",
        "reader_failed",
        "unknown_response",
        "backend_silent",
    ),
)
_HITS = {"best": "best available", "predicted": "predicted", "actual": "actual"}
_OF_RANKS: dict[str, tuple[Callable[[Rank], float], str]] = {
    "backend_up": (lambda rank: rank.is_up, "1 while it gets traffic."),
    "backend_draining": (lambda rank: bool(rank.backend.drains), "1 while it drains."),
    "pull_sources": (lambda rank: len(rank.sources), "Ranks that it is proven to pull from."),
    "in_flight": (lambda rank: rank.in_flight, "This router's open requests there."),
    "queued_tokens": (lambda rank: rank.queued_tokens, "Their tokens that are yet to be computed."),
    "index_blocks": (
        lambda rank: rank.cache.table.blocks,
        "Blocks that the index credits it with.",
    ),
    "encoder_cache_items": (
        lambda rank: len(rank.encoder),
        "Media items that it is taken to hold.",
    ),
    "events_live": (lambda rank: rank.stream.state == "live", "1 while its KV events have no gap."),
    "event_lag_seconds": (lambda rank: rank.stream.lag_s, "Age of its last batch, by two clocks."),
    "event_batches_total": (lambda rank: rank.stream.batches, "Event batches applied."),
    "event_gaps_total": (lambda rank: rank.stream.gaps, "Gaps in its event stream."),
    "event_batches_lost_total": (lambda rank: rank.stream.lost_batches, "Batches lost for good."),
    "event_restarts_total": (
        lambda rank: rank.stream.restarts,
        "Times that its events began anew.",
    ),
    "adoptions_total": (lambda rank: rank.cache.adoptions, "Prefixes learned after joining late."),
}


@dataclass(eq=False)
class RouterMetrics(Collector):
    stats: Stats
    fleet: Fleet
    resolver: Resolver
    dispatcher: Dispatcher
    memory: BodyMemory
    decoder: FrontendDecoder | None
    discovery: Discovery
    recorder: Recorder

    def collect(self) -> Iterator[Metric]:
        for part in (self._requests, self._predictions, self._backends, self._layouts, self._media):
            yield from part()
        yield from cause_metrics(self.recorder)
        yield from self._transfers()
        yield from self._scaling()

    def _by_backend(self, name: str, text: str, counts: str, **label: Sequence[str]) -> Metric:
        (words,) = label.values()
        every = {url: getattr(self.stats.backends[url], counts) for url in self.fleet.backends}
        rows = (((url, word), one.get(word, 0)) for url, one in every.items() for word in words)
        return _family(name, text, ["backend", *label], rows)

    def _requests(self) -> Iterator[Metric]:
        stats, apis = self.stats, [*(api.name for api in APIS.values()), "other"]
        text = "Requests that got a backend's reply."
        yield _counts("requests_total", text, stats.requests, api=apis, basis=BASES)
        text = "How each try ended. `cut`: the backend broke off. `aborted`: the client left."
        yield self._by_backend("replies_total", text, "outcomes", outcome=OUTCOMES)
        text = "Errors that the router answered itself."
        yield _counts("errors_total", text, stats.refusals, reason=REFUSALS)
        yield _counts("retries_total", "Requests sent again.", stats.retries, reason=RETRY_REASONS)
        text = "From a streamed request's last byte to its first token, with render and queue."
        by_backend = [({"backend": url}, stats.first_token_s[url]) for url in self.fleet.backends]
        yield _histograms("ttft_seconds", text, by_backend)
        text = "From a request's last byte until it is ready to be routed, with render."
        yield _histograms("router_delay_seconds", text, [({}, stats.delay_s)])
        text = "Time held in the router, of the requests that were."
        yield _histograms("queue_wait_seconds", text, [({}, stats.held_s)])
        yield _gauge("queued_requests", "Requests held in the router.", self.dispatcher.held)
        yield _gauge("open_requests", "Requests in any phase.", stats.open_requests)
        yield _gauge("body_bytes", "Request bodies in memory.", self.memory.used_bytes)

    def _predictions(self) -> Iterator[Metric]:
        backends = {(url,): self.stats.backends[url] for url in self.fleet.backends}
        for kind, prefix in (("served", ""), ("verified", "verified_")):
            sums = {f"{hit}_cached_tokens": f"Their {words} hit." for hit, words in _HITS.items()}
            for name, text in (
                {"prompt_tokens": f"Prompt tokens of {kind} requests."} | sums
            ).items():
                if prefix or name != "actual_cached_tokens":
                    rows = [(url, getattr(one, kind)[name]) for url, one in backends.items()]
                    yield _family(f"{prefix}{name}_total", text, ["backend"], rows)
        text = "Verified requests: those whose reply reported its hit."
        yield self._by_backend("predictions_checked_total", text, "checked", basis=BASES)
        text = "Those whose hit was predicted to the token."
        yield self._by_backend("predictions_matched_total", text, "matched", basis=BASES)
        text = "Those whose hit was not."
        yield self._by_backend("prediction_mismatches_total", text, "mismatches", cause=CAUSES)
        total = BackendStats.sum_of(backends.values())
        ratio = total.matched["exact"] / max(1, total.checked["exact"])
        yield _gauge(
            "exact_prediction_ratio", "Matched over checked, for the basis `exact`.", ratio
        )
        ratio = total.verified["requests"] / max(1, total.served["requests"])
        yield _gauge("verified_ratio", "Verified over served requests, since the start.", ratio)

    def _backends(self) -> Iterator[Metric]:
        text = "1 while a backend can serve. Unlike `/ready`, it stays 1 during a drain."
        yield _gauge("ready", text, bool(self.fleet.routes[None].ranks))
        ranks = {(rank.backend.url, str(rank.number)): rank for rank in self.fleet.ranks}
        for name, (read, text) in _OF_RANKS.items():
            rows = [(labels, read(rank)) for labels, rank in ranks.items()]
            yield _family(name, text, ["backend", "rank"], rows)
        text = "Events that could not be applied. `unknown_parent` is normal after joining late."
        pairs = product(ranks.items(), SKIP_REASONS)
        skipped = [((*labels, why), rank.cache.skipped[why]) for (labels, rank), why in pairs]
        yield _family("events_skipped_total", text, ["backend", "rank", "reason"], skipped)
        text = "Backends and render servers that a source last gave."
        yield _counts("discovered_servers", text, self.discovery.found, source=KINDS)
        text = "Failed look-ups, and pods with a bad label or annotation."
        yield _counts("discovery_errors_total", text, self.discovery.errors, source=KINDS)

    def _transfers(self) -> Iterator[Metric]:
        stats = self.stats
        text = "Requests that named a source. After `stalled` or `failed`, they went without."
        yield _counts("pulls_total", text, stats.pulls, outcome=pulls.OUTCOMES)
        text = "Tokens that those which are `done` were to pull."
        yield _gauge("pulled_tokens_total", text, stats.pulls["tokens"])
        text = "Tokens put on new engines, or moved from draining ones, ahead of any request."
        yield _counts("warmed_tokens_total", text, stats.warmed_tokens, by=WAYS)

    def _scaling(self) -> Iterator[Metric]:
        every = pools(self.fleet, self.dispatcher)
        rows = [((pool.model, pool.role), pool.engines_needed) for pool in every]
        yield _family("engines_needed", "Engines that the load requires.", ["model", "role"], rows)
        text = "Prefill that it would take to make up for its cache. Remove the lowest first."
        losses = [((url,), seconds) for pool in every for url, seconds in pool.loss_s.items()]
        yield _family("backend_loss_seconds", text, ["backend"], losses)

    def _layouts(self) -> Iterator[Metric]:
        resolver = self.resolver
        yield _counts("layouts_total", "Where layouts came from.", resolver.sources, source=SOURCES)
        by_kind = [({"kind": kind}, one) for kind, one in self.stats.render_s.items()]
        yield _histograms("render_seconds", "Time of a successful render.", by_kind)
        text = "Requests that wanted a render first, and went without. `rejected` is a 4xx."
        yield _counts("render_fallbacks_total", text, resolver.fallbacks, reason=FAILURES)
        text = "Renders behind a dispatch. `url_failed`: the engine may have used up a media URL. "
        text += "`shed`: the renderers were busy. `skipped`: the router was."
        outcomes = ("done", "failed", "url_failed", "shed", "skipped")
        yield _counts("background_renders_total", text, resolver.behind, outcome=outcomes)
        yield _gauge("memo_bytes", "Size of the layout memo.", resolver.memo.size_bytes)

    def _media(self) -> Iterator[Metric]:
        decoder, nothing = self.decoder, Counter[str]()
        text = (
            "Frontend decoding. `fresh` and `revalidated` saved a download, and `reused` a decode."
        )
        loads = decoder.store.counts if decoder else nothing
        yield _counts("image_loads_total", text, loads, result=COUNTS)
        held_bytes = decoder.store.size_bytes if decoder else 0
        yield _gauge("image_store_bytes", "Decoded pixels held.", held_bytes)
        text = "How decoded images were passed on. `uuid` and `embedding` carry no pixels."
        forms = ("uuid", "url", "inline", "embedding")
        yield _counts("images_sent_total", text, decoder.forms if decoder else nothing, form=forms)
        text = "Items at the encode stage, and requests at the prefill stage."
        stages, outcomes = ("encode", "prefill"), ("done", "skipped", "failed")
        yield _counts("stages_total", text, self.stats.stages, stage=stages, outcome=outcomes)


def _family(
    name: str, text: str, labels: Sequence[str], rows: Iterable[tuple[Sequence[str], float]]
) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"warmroute_{name}", text, labels=labels)
    for values, figure in rows:
        family.add_metric(values, figure)
    return family


def _histograms(name: str, text: str, rows: Sequence[tuple[dict[str, str], Histogram]]) -> Metric:
    """All the rows have the same bounds."""
    family = Metric(f"warmroute_{name}", text, "histogram")
    limits = [*map(str, map(float, rows[0][1].bounds)), "+Inf"] if rows else []
    bucket = f"{family.name}_bucket"
    for labels, one in rows:
        for limit, count in zip(limits, accumulate(one.counts), strict=True):
            family.add_sample(bucket, {**labels, "le": limit}, count)
        family.add_sample(f"{family.name}_count", labels, sum(one.counts))
        family.add_sample(f"{family.name}_sum", labels, one.total)
    return family


def _gauge(name: str, text: str, value: float) -> Metric:
    return _family(name, text, (), [((), value)])


def _counts(name: str, text: str, counts: Mapping[Any, int], **labels: Iterable[str]) -> Metric:
    """A series for each combination of the labels' values."""
    rows = ((one, counts[one if one[1:] else one[0]]) for one in product(*labels.values()))
    return _family(name, text, list(labels), rows)
