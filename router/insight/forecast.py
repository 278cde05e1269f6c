"""What a model's hit rate would be with more cache.

The curve is that of one pooled LRU cache. A fleet holds less than its capacity, because engines
keep copies of one prefix and running requests take room. So a forecast starts from the size at
which the curve misses what the fleet was seen to evict, and adds the curve's rise from there to
the hit rate that the fleet had.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from router.insight.curve import PER_DOUBLING, SIZES, Curve, rate_at
from router.insight.tally import Sums

DEFAULT_TOKEN_BYTES = 128 << 10  # Llama 3 8B, in 16 bits
TIER_FACTORS = (2, 4, 8)  # of today's cache
MULTIPLES = (0.5, 1, 2, 4, 8, 16)
GOOD_ENOUGH = 0.9  # of the largest gain
_NOISE = 0.01  # of a hit rate
_POINTS_PER_DOUBLING = 4


@dataclass(frozen=True, slots=True)
class Setup:
    """The engines of one model, as they are today."""

    model: str | None  # None if they stand for every model
    cache_tokens: int | None  # of all together, with their CPU tiers
    engines: int
    flags: Mapping[str, str]  # an engine's, for "fp8", "tier" and "caching"
    token_bytes: int | None = None
    is_fp8: bool = False
    has_tier: bool = False
    follows_caches: bool = True  # the routing policy does
    has_pulls: bool = False

    @property
    def assumed_token_bytes(self) -> int:
        return self.token_bytes or DEFAULT_TOKEN_BYTES // (2 if self.is_fp8 else 1)


class Point(msgspec.Struct):
    tokens: int
    hit_rate: float


class Forecast(Point):
    change: str  # "replicas", "fp8" or "tier"
    label: str
    gb: float | None = None  # of a tier, on each engine


class CacheReport(msgspec.Struct):
    model: str | None
    cache_tokens: int | None
    hit_rate: float
    best_hit_rate: float  # of a cache without end
    forecasts: list[Forecast]
    hit_rate_by_multiple: dict[str, float]  # of today's cache
    hit_rate_by_cache_size: list[Point]


def forecast(setup: Setup, curve: Curve, sums: Sums) -> CacheReport:
    rates, today = curve.hit_rates(), setup.cache_tokens
    now = max(0.0, 1 - sum(sums.tokens.values()) / sums.prompt_tokens)
    evicted = sums.of("evicted")[0] / sums.prompt_tokens
    below = bisect_right(rates, rates[-1] - evicted + _NOISE)
    held = min(today or math.inf, SIZES[max(0, below - 1)]) if evicted > _NOISE else today

    def times(factor: float) -> float:
        gain = rate_at(rates, factor * held) - rate_at(rates, held) if held else 0.0
        return max(0.0, now + min(gain, evicted))

    forecasts = []
    if today:
        forecasts.append(Forecast(2 * today, times(2), "replicas", "twice the replicas"))
        if not setup.is_fp8:
            forecasts.append(Forecast(2 * today, times(2), "fp8", "an fp8 cache"))
        # A tier also holds what the GPU does, so its size is the size of the cache.
        enough = now + GOOD_ENOUGH * (times(TIER_FACTORS[-1]) - now)
        factor = next(one for one in TIER_FACTORS if times(one) >= enough - 1e-9)
        gb = factor * today / setup.engines * setup.assumed_token_bytes / 1e9
        gb = math.ceil(gb) if gb >= 10 else math.ceil(10 * gb) / 10
        label = f"a CPU tier of {gb:,g} GB"
        forecasts.append(Forecast(factor * today, times(factor), "tier", label, gb))
    multiples = {f"{factor:g}": times(factor) for factor in MULTIPLES if today}
    points = _points(rates, [today, *(one.tokens for one in forecasts)] if today else [])
    return CacheReport(setup.model, today, now, rates[-1], forecasts, multiples, points)


def _points(rates: list[float], marked: list[int]) -> list[Point]:
    """From well below the marked sizes to where the curve is flat, and those sizes themselves."""
    flat = SIZES[bisect_left(rates, rates[-1] - 1e-4)]
    least = min([flat / 64, *(size / 8 for size in marked)])
    most = 1.5 * max(flat, *marked, 16 * SIZES[0])
    steps = SIZES[:: PER_DOUBLING // _POINTS_PER_DOUBLING]
    sizes = sorted({*marked, *(size for size in steps if least <= size <= most)})
    return [Point(size, round(rate_at(rates, size), 5)) for size in sizes]
