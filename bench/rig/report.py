"""Markdown tables and bar charts."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

PLOTS = Path(__file__).parents[2] / "docs" / "plots"
_COLOURS = ("#d95f02", "#7570b3", "#1b9e77", "#999999")


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def percentile(values: Iterable[float], share: float) -> float:
    """By nearest rank."""
    ordered = sorted(values)
    return ordered[max(0, math.ceil(share * len(ordered)) - 1)]


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)


@dataclass(frozen=True)
class Panel:
    title: str
    bars: Mapping[str, Mapping[str, float]]  # by group, then by series
    label: str = "{:,.0f}"


def plot(name: str, panels: Sequence[Panel]) -> None:
    from matplotlib.figure import Figure

    height = max(sum(len(bars) + 1 for bars in panel.bars.values()) for panel in panels)
    figure = Figure(figsize=(4.2 * len(panels), 1.2 + 0.2 * height), layout="constrained")
    colours: dict[str, str] = {}
    legend = {}
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        row, ticks = 0, []
        for bars in panel.bars.values():
            ticks.append(row + (len(bars) - 1) / 2)
            for series, value in bars.items():
                colour = colours.setdefault(series, _COLOURS[len(colours) % len(_COLOURS)])
                legend[series] = axes.barh(row, value, 0.9, color=colour)
                axes.bar_label(legend[series], [panel.label.format(value)], padding=3, size=8)
                row += 1
            row += 1
        axes.set_yticks(ticks, list(panel.bars), size=9)
        axes.set_xticks([])
        axes.invert_yaxis()
        axes.margins(x=0.2)
        axes.set_title(panel.title, size=10, loc="left")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(
        list(legend.values()), list(legend), loc="outside lower center", ncols=4, frameon=False
    )
    PLOTS.mkdir(exist_ok=True)
    figure.savefig(PLOTS / f"{name}.png", dpi=110)
