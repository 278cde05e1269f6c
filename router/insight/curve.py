"""The hits that one LRU cache would have had, for every size, from the distances of reuse."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from operator import sub

PER_DOUBLING = 16
SIZES = [
    round(2 ** (step / PER_DOUBLING)) for step in range(8 * PER_DOUBLING, 38 * PER_DOUBLING + 1)
]


class Curve:
    """A stretch of n tokens at distance d gives a cache of size C min(max(C - d, 0), n) hits.

    That is a ramp that starts at d, less one that starts at d + n. Sums of the ramps' slopes and
    offsets give the exact figure at each of SIZES.
    """

    def __init__(self) -> None:
        self.prompt_tokens = 0
        self._slopes = [0] * (len(SIZES) + 1)
        self._offsets = [0] * (len(SIZES) + 1)

    def add(self, distance: int, tokens: int, weight: int) -> None:
        for start, slope in ((distance, weight), (distance + tokens, -weight)):
            at = bisect_right(SIZES, start)
            self._slopes[at] += slope
            self._offsets[at] += slope * start

    def minus(self, earlier: "Curve") -> "Curve":
        rest = Curve()
        rest.prompt_tokens = self.prompt_tokens - earlier.prompt_tokens
        rest._slopes = list(map(sub, self._slopes, earlier._slopes))
        rest._offsets = list(map(sub, self._offsets, earlier._offsets))
        return rest

    def hit_rates(self) -> list[float]:
        """At each of SIZES."""
        sums = zip(SIZES, accumulate(self._slopes), accumulate(self._offsets), strict=False)
        whole = max(1, self.prompt_tokens)
        return [min(1.0, (size * slope - offset) / whole) for size, slope, offset in sums]


def rate_at(rates: Sequence[float], tokens: float) -> float:
    above = bisect_right(SIZES, tokens)
    if above == len(SIZES):
        return rates[-1]
    size, rate = (SIZES[above - 1], rates[above - 1]) if above else (0, 0.0)
    return rate + (rates[above] - rate) * (tokens - size) / (SIZES[above] - size)
