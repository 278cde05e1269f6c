"""Which runs make up the comparison, and a file that remembers the finished ones."""

import gc
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, TypeVar

import msgspec

from bench.simulator.agents import LONG_PAUSES, AgentTraffic
from bench.simulator.runs import OURS, SHIPPING, VARIANTS, Figures, simulate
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
    "quick-agents": (1.25, 1.25),
    "pausing-agents": (1.0, 1.0),
    "conversation_trace": (1.12, 1.6),
    "synthetic_trace": (1.4, 2.8),
}
# At its own size, chat needs more requests to fill a fleet than there is time to simulate.
SCALES = {"chat": 2.0}
LARGE_FLEET = 32
# Requests for each backend, in small and in large fleets.
WARM_UP, MEASURED = (200, 100), (250, 40)
AGENTS_WARM_UP, AGENTS_MEASURED = (50, 20), (300, 50)  # whose caches start full
SLO_SHARE = 0.9
STEP = 1.1  # the most by which the two rates differ between which a capacity is interpolated
_RANGE = 30  # how far from its guess a capacity is sought
_FEWEST_LATE = 0.005  # a smaller share says nothing of how far off the limit is
FINALISTS = 2
UNDISTURBED = "no rollout"
# Of the best shipping peer's figure.
FAR_BEHIND = 1.15

T = TypeVar("T")


class Row(NamedTuple):
    workload: str
    backends: int
    rate: float  # for each backend
    tier_gb: float = 0
    measured: int = 0  # requests for each backend, if not the default
    rollout: bool = False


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
        self._traffic: tuple[tuple[str, int, int, int], Traffic] | None = None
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
                rate, options = row.rate * row.backends, (row.tier_gb, row.rollout)
                figures = simulate(router, traffic, row.backends, rate, seed, *options)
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

    def rollouts(
        self, rows: Sequence[Row], seeds: int, routers: Sequence[str]
    ) -> dict[Row, dict[str, list[Figures]]]:
        """By row and router, runs in which all engines are replaced; and ours in which none is."""
        found = {}
        for row in rows:
            rolled = row._replace(rollout=True)
            runs = self._race([rolled], seeds, routers, self.run, lambda one: one.p99_ttft_s)
            found[row] = {UNDISTURBED: [self.run(row, seed, OURS) for seed in range(seeds)]}
            found[row] |= runs[rolled]
        return found

    def capacities(
        self, highs: Sequence[Row], seeds: int, routers: Sequence[str]
    ) -> dict[Row, dict[str, list[float]]]:
        """By fleet and router, each seed's highest rate that keeps the SLO.

        Unless `exhaustive`, only the peers that do best in one run near our capacity are searched.
        """
        return {high: self._capacities(high, seeds, routers) for high in highs}

    def _capacities(self, high: Row, seeds: int, routers: Sequence[str]) -> dict[str, list[float]]:
        ours = [self._capacity(high, 0, OURS)]
        trial = high._replace(rate=round((ours[0] or high.rate) / STEP, 3))
        peers = [one for one in routers if one in SHIPPING and not self._exhaustive]
        peers.sort(key=lambda one: -self.run(trial, 0, one).within_slo)
        found: dict[str, list[float]] = {x: [] for x in routers if x not in peers[FINALISTS:]}
        for seed in range(seeds):
            if seed:
                ours.append(
                    self._capacity(high._replace(rate=fmean(ours) or high.rate), seed, OURS)
                )
            for router, rates in found.items():
                share = fmean(rates) / fmean(ours[:-1]) if any(rates) and any(ours[:-1]) else 1
                guess = high._replace(rate=share * ours[-1] or high.rate)
                rates.append(ours[-1] if router == OURS else self._capacity(guess, seed, router))
        return found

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
                is_ours = router == OURS or router in VARIANTS
                if self._exhaustive or is_ours or firsts[router] <= FAR_BEHIND * best:
                    results[row][router].append(measure(row, seed, router))
        # The first seed's leader may have been lucky. Whoever looks better than it now runs too.
        for row, runs in results.items():
            while baselines := [one for one in routers if one != OURS and one not in VARIANTS]:
                means = {one: fmean(map(cost, runs[one])) for one in baselines}
                leader = min(means, key=means.__getitem__)
                if len(runs[leader]) == seeds:
                    break
                runs[leader] += [measure(row, seed, leader) for seed in range(1, seeds)]
        return results

    def _capacity(self, guess: Row, seed: int, router: str) -> float:
        """Brackets it within a step, and interpolates. 0 if no rate keeps the SLO."""
        excess: dict[float, float] = {}  # by rate: the log of its late requests over those allowed
        rate = guess.rate / math.sqrt(STEP)
        while 1 / _RANGE < rate / guess.rate < _RANGE:
            late = 1 - self.run(guess._replace(rate=round(rate, 3)), seed, router).within_slo
            excess[rate] = math.log(max(late, _FEWEST_LATE) / (1 - SLO_SHARE))
            kept = max((one for one in excess if excess[one] <= 0), default=0.0)
            broken = min((one for one in excess if excess[one] > 0), default=math.inf)
            if broken <= 1.001 * STEP * kept:
                share = excess[kept] / (excess[kept] - excess[broken])
                return float(kept * (broken / kept) ** share)
            is_near = _FEWEST_LATE < late < 0.5 and len(excess) < 8
            step = STEP ** (1 if is_near else min(len(excess), 4))
            if kept and broken < math.inf:
                rate = math.sqrt(kept * broken)
            else:
                rate = rate * step if kept else rate / step
        return kept

    def _traffic_for(self, row: Row, seed: int) -> Traffic:
        name, backends, large = row.workload, row.backends, row.backends >= LARGE_FLEET
        key = name, backends, row.measured, seed
        if self._traffic is None or self._traffic[0] != key:
            traffic: Traffic
            if name in self._traces:
                traffic = TraceTraffic(self._traces[name], seed)
            elif name in LONG_PAUSES:
                warm_up, measured = AGENTS_WARM_UP[large], row.measured or AGENTS_MEASURED[large]
                traffic = AgentTraffic(
                    name, backends, seed, warm_up * backends, measured * backends
                )
            else:
                # Every backend brings the workload's default working set with it.
                working_set = Synthetic(name).size * backends
                workload = Synthetic(name, working_set, SCALES.get(name, 1.0), seed)
                warm_up, measured = WARM_UP[large], row.measured or MEASURED[large]
                traffic = SessionTraffic(workload, warm_up * backends, measured * backends)
            self._traffic = key, traffic
        return self._traffic[1]
