"""Markdown tables and a plot of the grid's results."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from bench.simulator.grid import LOADS, Row
from bench.simulator.runs import OURS, SHIPPING, Figures

# How far above the best baseline a row may be.
MEAN_LIMIT, TAIL_LIMIT = 1.03, 1.05


class Comparison(NamedTuple):
    """A row's runs, by router and seed."""

    row: Row
    load: str
    runs: Mapping[str, Sequence[Figures]]

    @property
    def best(self) -> str:
        """Of the baselines that ran every seed, the one with the lowest mean TTFT."""
        seeds = len(self.runs[OURS])
        baselines = [one for one, runs in self.runs.items() if one != OURS and len(runs) == seeds]
        return min(baselines, key=lambda router: self.mean(router).mean_ttft_s)

    def mean(self, router: str, seeds: int | None = None) -> Figures:
        columns = zip(*map(msgspec.structs.astuple, self.runs[router][:seeds]), strict=True)
        return Figures(*map(statistics.fmean, columns))

    def ratios(self, baseline: str) -> tuple[float, float, float]:
        """Ours over its, on the seeds that it ran: mean TTFT, p99 TTFT and inter-token time."""
        ours, theirs = self.mean(OURS, len(self.runs[baseline])), self.mean(baseline)
        return (
            ours.mean_ttft_s / theirs.mean_ttft_s,
            ours.p99_ttft_s / theirs.p99_ttft_s,
            ours.inter_token_s / theirs.inter_token_s if theirs.inter_token_s else 1.0,
        )


def rows_table(comparisons: Sequence[Comparison]) -> str:
    """A ratio over its limit is in bold."""
    lines = []
    for one in comparisons:
        ours, best = one.mean(OURS), one.mean(one.best)
        limits = MEAN_LIMIT, TAIL_LIMIT, TAIL_LIMIT
        ratios = [
            f"**{ratio:.3f}**" if ratio > limit else f"{ratio:.2f}"
            for ratio, limit in zip(one.ratios(one.best), limits, strict=True)
        ]
        lines.append(
            [
                one.row.workload,
                str(one.row.backends),
                f"{one.load}, {one.row.rate:g}",
                f"{1000 * ours.mean_ttft_s:,.0f}",
                one.best,
                *ratios,
                f"{ours.hit_rate:.0%} / {best.hit_rate:.0%}",
            ]
        )
    head = ["Workload", "Backends", "Load, req/s each", "Mean TTFT, ms", "Best baseline"]
    return _table([*head, "Mean TTFT", "p99 TTFT", "Inter-token", "Hits, ours / its"], lines)


def summary_table(comparisons: Sequence[Comparison]) -> str:
    """Geometric means of our ratios to each baseline, and to each row's best."""
    lines = []
    for baseline in [None, *(router for router in comparisons[0].runs if router != OURS)]:
        ratios = {
            load: [one.ratios(baseline or one.best) for one in comparisons if one.load == load]
            for load in LOADS
        }
        columns = [(load, 0) for load in LOADS] + [("high", 1), ("high", 2)]
        means = [
            statistics.geometric_mean(three[column] for three in ratios[load])
            for load, column in columns
        ]
        lines.append([baseline or "The best of each row", *(f"{mean:.3f}" for mean in means)])
    head = ["warmroute over", *(f"Mean TTFT, {load}" for load in LOADS)]
    return _table([*head, "p99 TTFT, high", "Inter-token, high"], lines)


def capacity_table(capacities: Mapping[Row, Mapping[str, Sequence[float]]]) -> str:
    """Requests a second for each backend, and ours over each of the others'."""
    lines, ratios = [], defaultdict(list)
    for row, rates in capacities.items():
        ours = statistics.fmean(rates[OURS])
        peers = [router for router in rates if router in SHIPPING]
        best = max(peers, key=lambda router: statistics.fmean(rates[router]), default=None)
        for router, some in rates.items():
            mean = statistics.fmean(some)
            ratio = f"{ours / mean:.2f}x" if mean and router != OURS else ""
            spread = f"{min(some):.3g} to {max(some):.3g}"
            lines.append([row.workload, str(row.backends), router, f"{mean:.3g}", spread, ratio])
            if ours and ratio and (router == best or router not in peers):
                ratios["the best peer" if router == best else router].append(ours / mean)
    for name, some in ratios.items():
        lines.append(
            ["Geometric mean", "", name, "", "", f"{statistics.geometric_mean(some):.2f}x"]
        )
    return _table(["Workload", "Backends", "Router", "Rate", "By seed", "warmroute over it"], lines)


def rollout_table(rollouts: Mapping[Row, Mapping[str, Sequence[Figures]]]) -> str:
    """Means over the seeds, of the routers that ran them all."""
    lines = []
    for row, runs in rollouts.items():
        compared = Comparison(row, "", runs)
        for router in [one for one in runs if len(runs[one]) == len(runs[OURS])]:
            mean = compared.mean(router)
            ratio = compared.mean(OURS).p99_ttft_s / mean.p99_ttft_s
            figures = f"{mean.hit_rate:.1%}", f"{1000 * mean.p99_ttft_s:,.0f}", f"{ratio:.2f}x"
            lines.append([row.workload, str(row.backends), f"{row.rate:g}", router, *figures])
    head = ["Workload", "Backends", "Req/s each", "Router", "Hit rate", "p99 TTFT, ms"]
    return _table([*head, "warmroute over it"], lines)


def _table(head: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [head, ["---"] * len(head), *lines])


def plot(comparisons: Sequence[Comparison], path: Path) -> None:
    """Mean TTFT against load, a panel for each workload and fleet size."""
    from matplotlib.figure import Figure  # an extra, which the tables do without

    panels: dict[tuple[str, int], list[Comparison]] = {}
    for one in comparisons:
        panels.setdefault((one.row.workload, one.row.backends), []).append(one)
    columns = min(4, len(panels))
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(3.2 * max(3, columns), 2.7 * rows + 1), layout="constrained")
    for number, ((workload, backends), points) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, number)
        rates = [one.row.rate for one in points]
        for router in points[0].runs:
            times_ms = [1000 * one.mean(router).mean_ttft_s for one in points]
            if router == OURS:
                axes.plot(rates, times_ms, "ko-", label=router, linewidth=2, zorder=3)
            else:
                axes.plot(rates, times_ms, ".-", label=router, linewidth=1)
        # Overloaded routers leave the panel, so that the others can be told apart.
        top_s = 2.5 * points[-1].mean(points[-1].best).mean_ttft_s
        axes.set(title=f"{workload}, {backends} backends", ylim=(0, 1000 * top_s))
    figure.suptitle("Simulated mean TTFT in ms, by requests a second for each backend")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.savefig(path, dpi=90)
