"""One run of one router, and its figures."""

import statistics
from random import Random

import msgspec

from bench.simulator import peers, product
from bench.simulator.engine import Call
from bench.simulator.fleet import Fleet, Router
from bench.simulator.tier import Tier
from bench.simulator.traffic import Traffic
from router.tools.engine.scheduler import Limits
from router.tools.engine.timing import KV_BYTES_PER_TOKEN, KV_TOKENS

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
WITHOUT_PULLS, POOLED, REPLICAS = "warmroute without pulls", "one pooled cache", "three replicas"
VARIANTS: dict[str, type[Router]] = {
    WITHOUT_PULLS: product.WithoutPulls,
    POOLED: product.Pooled,
    REPLICAS: product.Replicas,
}
# Nobody ships another router's rule on warmroute's index.
SHIPPING = [name for name, kind in ROUTERS.items() if not issubclass(kind, product.Indexed)]
# The defaults of `warmroute bench`.
SLO_TTFT_S, SLO_INTER_TOKEN_S = 2.0, 0.1
WAVES = 8  # of a rollout, each of which replaces an equal share of the engines


class Figures(msgspec.Struct, frozen=True):
    mean_ttft_s: float
    p99_ttft_s: float
    inter_token_s: float  # the mean, over requests, of each one's mean
    hit_rate: float
    within_slo: float
    pulled_share: float = 0.0  # of prompt tokens


def simulate(
    router: str,
    traffic: Traffic,
    backends: int,
    rate: float,
    seed: int,
    tier_gb: float = 0,
    rollout: bool = False,
) -> Figures:
    """`rate` is the whole fleet's, in requests a second. A rollout spans the measured requests."""
    size = traffic.block_tokens
    tier_blocks = int(tier_gb * 1e9 / KV_BYTES_PER_TOKEN / size)
    rule = (ROUTERS | VARIANTS)[router](backends, Limits(KV_TOKENS // size, size), Random(seed))
    if router == POOLED and tier_blocks:
        rule.pool = Tier(backends * tier_blocks, is_pooled=True)
    replay = traffic.replay(rate)
    first_s, *_, last_s = replay.arrivals_s[replay.measured]
    waves = min(WAVES, backends)
    replacements = [
        (first_s + (last_s - first_s) * (backend % waves) / waves, backend)
        for backend in range(backends if rollout else 0)
    ]
    calls = Fleet(rule, replay, (), tier_blocks, replacements).run()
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
    tokens = sum(call.job.prompt_tokens for call in calls)
    return Figures(
        statistics.fmean(ttfts_s),
        sorted(ttfts_s)[int(0.99 * len(ttfts_s))],
        statistics.fmean(gaps_s or [0]),
        sum(call.cached_tokens for call in calls) / tokens,
        good / len(calls),
        sum(call.pulled_tokens for call in calls) / tokens,
    )
