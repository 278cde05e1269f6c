"""A report in one HTML file, with its plots inline. Needs the `plots` extra."""

import io
from collections.abc import Callable, Sequence
from html import escape
from statistics import fmean

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import NullLocator

from router.tools.loadtest.results import Results, Step
from router.tools.loadtest.tables import Table, notes, tables

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "os^Dv"

_Measure = Callable[[Step], float | None]
# A panel's title, its measure, and the factor from the measure's unit to the title's.
_Panel = tuple[str, _Measure, float]
_ERRORS: _Panel = ("Errors", lambda step: step.failed, 1)
_PANELS: list[_Panel] = [
    ("Throughput (req/s)", lambda step: step.requests_per_s, 1),
    ("Goodput (req/s within the SLO)", lambda step: step.goodput_per_s, 1),
    ("Cache hit rate (% of prompt tokens)", lambda step: step.hit_rate, 100),
    ("TTFT p50 (ms)", lambda step: step.ttft_s.p50 if step.ttft_s else None, 1000),
    ("TTFT p99 (ms)", lambda step: step.ttft_s.p99 if step.ttft_s else None, 1000),
    ("Latency p99 (ms)", lambda step: step.latency_s.p99 if step.latency_s else None, 1000),
    ("Inter-token time p99 (ms)", lambda s: s.inter_token_s.p99 if s.inter_token_s else None, 1000),
    ("Backend /health p99 (ms)", lambda step: step.health_p99_s, 1000),
    _ERRORS,
]

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff;
       max-width: 1100px; margin: 2rem auto; padding: 0 1rem }
svg { width: 100%; height: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; text-align: right; border-bottom: 1px solid #d8dee4 }
th { white-space: pre-line; vertical-align: bottom }
th:first-child, td:first-child { text-align: left }
dl { display: grid; grid-template-columns: max-content auto; gap: .1rem 1.5rem }
dt { color: #57606a } dd { margin: 0 }
"""


def html_report(results: Results) -> str:
    title = escape(f"warmroute bench: {results.settings['workload']}")
    svg = io.StringIO()
    plot(results.steps).savefig(svg, format="svg", metadata={"Date": None})
    image = svg.getvalue()
    remarks = "".join(f"<li>{escape(note)}</li>" for note in notes(results.steps))
    models = ", ".join(dict.fromkeys(step.model for step in results.steps))
    settings = "".join(
        f"<dt>{name}</dt><dd>{escape(_setting(value))}</dd>"
        for name, value in ({"model": models} | results.settings).items()
        if value is not None
    )
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
            image[image.index("<svg") :],
            *map(_html_table, tables(results.steps)),
            f"<h2>Notes</h2><ul>{remarks}</ul>" if remarks else "",
            f"<h2>Settings</h2><dl>{settings}</dl></html>\n",
        ]
    )


def plot(steps: Sequence[Step]) -> Figure:
    """A panel for each measure that has data: lines over a sweep, or bars for a single load."""
    panels = [panel for panel in _PANELS if any(panel[1](step) is not None for step in steps)]
    if not any(step.failed for step in steps):
        panels.remove(_ERRORS)
    rows = (len(panels) + 2) // 3
    figure = Figure(figsize=(12, 3.2 * rows), layout=ConstrainedLayoutEngine(hspace=0.1))
    targets = list(dict.fromkeys(step.target for step in steps))
    loads = sorted({step.load for step in steps})
    handles = {}
    for position, (title, measure, factor) in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, 3, position)
        for number, target in enumerate(targets):
            points = sorted(
                (step.load, value * factor)
                for step in steps
                if step.target == target and (value := measure(step)) is not None
            )
            if points:
                handles[target] = _draw(axes, number, points, sweep=len(loads) > 1)
        _label(axes, title, loads, steps[0].load_unit)
    # A dollar sign would start a formula.
    labels = [target.replace("$", r"\$") for target in handles]
    figure.legend(handles.values(), labels, loc="outside upper center", ncols=4, frameon=False)
    return figure


def _draw(axes: Axes, number: int, points: list[tuple[float, float]], sweep: bool) -> Artist:
    colour = _COLOURS[number % len(_COLOURS)]
    loads, values = zip(*points, strict=True)
    if sweep:
        marker = _MARKERS[number % len(_MARKERS)]
        return axes.plot(loads, values, color=colour, marker=marker, clip_on=False)[0]
    bars = axes.bar(number, fmean(values), color=colour, width=0.6)
    axes.bar_label(bars, fmt=lambda value: f"{value:.0f}" if value >= 100 else f"{value:.3g}")
    return bars.patches[0]


def _label(axes: Axes, title: str, loads: list[float], unit: str) -> None:
    axes.set_title(title, loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.set_axisbelow(True)
    axes.set_ylim(0, max(axes.dataLim.ymax * 1.12, 0) or 1)
    if len(loads) == 1:
        axes.set_xticks([])
        axes.set_xlabel(f"at {loads[0]:g} {unit}")
        return
    if loads[-1] >= 8 * loads[0]:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xticks(loads, [f"{load:g}" for load in loads])
    axes.set_xlabel(f"load ({unit})")


def _html_table(table: Table) -> str:
    def row(tag: str, cells: list[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "\n".join(row("td", cells) for cells in table.rows)
    return f"<h2>{table.title}</h2><table>{row('th', table.headers)}\n{body}</table>"


def _setting(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} = {url}" for name, url in value.items())
    return str(value)
