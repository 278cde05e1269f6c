"""Which runs make up the comparison, and a file that remembers the finished ones."""

import gc
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, TypeVar

import msgspec

from bench.simulator.runs import OURS, SHIPPING, Figures, simulate
from bench.simulator.traffic import SessionTraffic, TraceTraffic, Traffic
from router.tools.loadtest.files import Trace
from router.tools.loadtest.workloads import Synthetic

LOADS = {"light": 0.4, "medium": 0.75, "high": 1.0}
# Requests a second for each backend at high load, in fleets of 8 and of 64: about where the best
# baseline's latency turns upward. A trace goes by its file's stem.
HIGH_RATES = {
    "chat": (10.0, 10.0),
    "agents": (12.0, 12.0),
    "tenants": (21.0, 18.0),
    "images": (13.0, 8.0),
    "conversation_trace": (1.12, 1.6),
    "synthetic_trace": (1.4, 2.8),
}
# At its own size, chat needs more requests to fill a fleet than there is time to simulate.
SCALES = {"chat": 2.0}
LARGE_FLEET = 32
# Requests for each backend, in small and in large fleets.
WARM_UP, MEASURED = (200, 100), (250, 40)
SLO_SHARE = 0.9
# The shares of the high rate that bracket a capacity, which bisection then finds to within 4%.
_LADDER = (0.05, 0.1, 0.2, 0.3, *LOADS.values(), 1.35, 1.8, 2.4, 3.2, 6, 12)
_PRECISION = 1.04
# Of the best shipping peer's figure.
FAR_BEHIND = 1.15

T = TypeVar("T")


class Row(NamedTuple):
    workload: str
    backends: int
    rate: float  # for each backend


class Result(msgspec.Struct, frozen=True):
    row: Row
    seed: int
    router: str
    figures: Figures


def rows_of(workload: str, backends: int, high_rate: float | None = None) -> dict[str, Row]:
    high_rate = high_rate or HIGH_RATES[workload][backends >= LARGE_FLEET]
    return {
        load: Row(workload, backends, round(high_rate * share, 3)) for load, share in LOADS.items()
    }


class Grid:
    def __init__(
        self,
        traces: Mapping[str, Trace],
        path: Path | None,
        after_run: Callable[[Result], None],
        exhaustive: bool = False,
    ) -> None:
        self._exhaustive = exhaustive
        self._traces = traces
        self._path = path
        self._after_run = after_run
        self._traffic: tuple[tuple[str, int, int], Traffic] | None = None
        known = path.read_bytes() if path and path.exists() else b""
        self._figures = {
            (result.row, result.seed, result.router): result.figures
            for result in msgspec.json.Decoder(Result).decode_lines(known)
        }

    def run(self, row: Row, seed: int, router: str) -> Figures:
        """Runs of one workload, fleet size and seed are cheapest one after another."""
        if (row, seed, router) not in self._figures:
            traffic = self._traffic_for(row, seed)
            gc.disable()  # it would take a third of the time
            try:
                figures = simulate(router, traffic, row.backends, row.rate * row.backends, seed)
            finally:
                gc.enable()
            result = Result(row, seed, router, figures)
            self._figures[row, seed, router] = figures
            if self._path:
                with self._path.open("ab") as file:
                    file.write(msgspec.json.encode(result) + b"\n")
            self._after_run(result)
        return self._figures[row, seed, router]

    def figures(
        self, rows: Sequence[Row], seeds: int, routers: Sequence[str]
    ) -> dict[Row, dict[str, list[Figures]]]:
        """By row and router, a run for each seed."""
        return self._race(rows, seeds, routers, self.run, lambda one: one.mean_ttft_s)

    def capacities(
        self, highs: Sequence[Row], seeds: int, routers: Sequence[str]
    ) -> dict[Row, dict[str, list[float]]]:
        """By fleet and router, each seed's highest rate that keeps the SLO."""
        return self._race(
            highs, seeds, routers, self._capacity, lambda rate: 1 / rate if rate else math.inf
        )

    def _race(
        self,
        rows: Sequence[Row],
        seeds: int,
        routers: Sequence[str],
        measure: Callable[[Row, int, str], T],
        cost: Callable[[T], float],
    ) -> dict[Row, dict[str, list[T]]]:
        """Unless `exhaustive`, a baseline that is far behind at the first seed runs no other."""
        results = {row: {one: [measure(row, 0, one)] for one in routers} for row in rows}
        for seed, row in itertools.product(range(1, seeds), rows):
            firsts = {router: cost(some[0]) for router, some in results[row].items()}
            best = min((firsts[one] for one in routers if one in SHIPPING), default=math.inf)
            for router in routers:
                if self._exhaustive or router == OURS or firsts[router] <= FAR_BEHIND * best:
                    results[row][router].append(measure(row, seed, router))
        # The first seed's leader may have been lucky. Whoever looks better than it now runs too.
        for row, runs in results.items():
            while len(runs) > 1:
                means = {one: fmean(map(cost, runs[one])) for one in routers if one != OURS}
                leader = min(means, key=means.__getitem__)
                if len(runs[leader]) == seeds:
                    break
                runs[leader] += [measure(row, seed, leader) for seed in range(1, seeds)]
        return results

    def _capacity(self, high: Row, seed: int, router: str) -> float:
        """0 if no rate keeps the SLO. It starts from the grid's own rates, which may be known."""

        def keeps_slo(rate: float) -> bool:
            return self.run(high._replace(rate=rate), seed, router).within_slo >= SLO_SHARE

        ladder = [round(high.rate * share, 3) for share in _LADDER]
        rung = _LADDER.index(1)
        while not keeps_slo(ladder[rung]):
            if not rung:
                return 0.0
            rung -= 1
        while rung + 1 < len(ladder) and keeps_slo(ladder[rung + 1]):
            rung += 1
        kept, broken = ladder[rung], ladder[min(rung + 1, len(ladder) - 1)]
        while broken > _PRECISION * kept:
            rate = math.sqrt(kept * broken)
            kept, broken = (rate, broken) if keeps_slo(rate) else (kept, rate)
        return kept

    def _traffic_for(self, row: Row, seed: int) -> Traffic:
        name, backends, _ = row
        if self._traffic is None or self._traffic[0] != (name, backends, seed):
            traffic: Traffic
            if name in self._traces:
                traffic = TraceTraffic(self._traces[name], seed)
            else:
                # Every backend brings the workload's default working set with it.
                working_set, large = Synthetic(name).size * backends, backends >= LARGE_FLEET
                workload = Synthetic(name, working_set, SCALES.get(name, 1.0), seed)
                traffic = SessionTraffic(
                    workload, WARM_UP[large] * backends, MEASURED[large] * backends
                )
            self._traffic = (name, backends, seed), traffic
        return self._traffic[1]
