"""A histogram of plain numbers, which a scrape reads. The library's locks at each observation."""

from bisect import bisect_left
from collections.abc import Sequence


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds  # each is the most that its bucket takes
        self.counts = [0] * (len(bounds) + 1)  # the last is of all that is larger
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value
