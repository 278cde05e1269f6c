"""One run of one router, and its figures."""

import statistics
from random import Random

import msgspec

from bench.simulator import peers, product
from bench.simulator.engine import Call
from bench.simulator.fleet import Fleet, Router
from bench.simulator.traffic import Traffic
from router.tools.engine.scheduler import Limits
from router.tools.engine.timing import KV_TOKENS

OURS = "warmroute"
ROUTERS: dict[str, type[Router]] = {
    OURS: product.Warmroute,
    "round-robin": peers.RoundRobin,
    "llm-d": peers.LlmD,
    "llm-d precise": peers.LlmDPrecise,
    "llm-d token load": peers.LlmDTokenLoad,
    "Dynamo": peers.Dynamo,
    "LMetric": peers.LMetric,
    "kv_aware": peers.KvAware,
    "cache_aware": peers.CacheAware,
    "SMG": peers.Smg,
    "LMetric + index": product.IndexedLMetric,
}
# Nobody ships another router's rule on warmroute's index.
SHIPPING = [name for name, kind in ROUTERS.items() if not issubclass(kind, product.Indexed)]
# The defaults of `warmroute bench`.
SLO_TTFT_S, SLO_INTER_TOKEN_S = 2.0, 0.1


class Figures(msgspec.Struct, frozen=True):
    mean_ttft_s: float
    p99_ttft_s: float
    inter_token_s: float  # the mean, over requests, of each one's mean
    hit_rate: float
    within_slo: float


def simulate(router: str, traffic: Traffic, backends: int, rate: float, seed: int) -> Figures:
    """`rate` is the whole fleet's, in requests a second."""
    limits = Limits(KV_TOKENS // traffic.block_tokens, traffic.block_tokens)
    replay = traffic.replay(rate)
    calls = Fleet(ROUTERS[router](backends, limits, Random(seed)), replay).run()
    return figures_of(calls[replay.measured])


def figures_of(calls: list[Call]) -> Figures:
    ttfts_s, gaps_s, good = [], [], 0
    for call in calls:
        assert call.first_token_at is not None and call.finished_at is not None
        ttfts_s.append(call.first_token_at - call.sent_at)
        gap_s = 0.0
        if call.output_tokens > 1:
            gap_s = (call.finished_at - call.first_token_at) / (call.output_tokens - 1)
            gaps_s.append(gap_s)
        good += ttfts_s[-1] <= SLO_TTFT_S and gap_s <= SLO_INTER_TOKEN_S
    return Figures(
        statistics.fmean(ttfts_s),
        sorted(ttfts_s)[int(0.99 * len(ttfts_s))],
        statistics.fmean(gaps_s or [0]),
        sum(call.cached_tokens for call in calls) / sum(call.job.prompt_tokens for call in calls),
        good / len(calls),
    )
