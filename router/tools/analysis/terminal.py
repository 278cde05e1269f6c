"""The report, in a terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from router.insight.advice import Advice
from router.insight.forecast import CacheReport
from router.insight.report import Report
from router.tools.analysis.replay import Analysis

BAR_CELLS, MAX_SIZES = 24, 12
_AGES = {"10s": "under 10 s", "1m": "10 to 60 s", "10m": "1 to 10 min", "1h": "10 to 60 min"}


def print_analysis(analysis: Analysis) -> None:
    console, report = Console(markup=False, highlight=False, emoji=False), analysis.report
    console.print(
        f"{_plain(analysis.name)}: {analysis.requests:,} requests, {report.prompt_tokens:,} prompt "
        f"tokens, hit rate {report.hit_rate:.1%}",
        style="bold",
    )
    console.print("\nWhat would save the most", style="bold")
    print_advice(console, report.advice)
    tables = [_causes(report), *map(_sizes, report.caches)]
    tables += [_changes(report)] if report.prompt_changes else []
    tables += [_models(report)] if report.by_tenant[1:] else []
    for table in tables:
        console.print(table)
    console.print()
    for note in analysis.notes:
        console.print(_plain(note), style="dim")


def print_advice(console: Console, advice: Sequence[Advice]) -> None:
    for number, one in enumerate(advice, 1):
        gain = f"+{100 * one.hit_rate_gain:.1f} points"
        console.print(Text.assemble(f"{number}. ", (one.title, "bold"), ": ", (gain, "green")))
        owners = "".join(f", {_plain(name)}" for name in (one.model, one.tenant) if name)
        saving = f"Saves {one.tokens:,} tokens and {_seconds(one.gpu_seconds)} GPU seconds{owners}."
        console.print(Text(f"   {one.change}", "cyan"), soft_wrap=True)
        console.print(Padding(f"{one.detail} {saving}", (0, 0, 0, 3), expand=False))
    if not advice:
        console.print("Nothing was found that would save much.")


def _plain(text: str) -> str:
    """A file's text must not reach the terminal as a command."""
    return "".join(one if one.isprintable() else "?" for one in text)


def _seconds(seconds: float) -> str:
    return f"{seconds:,.{0 if seconds >= 100 else 2}f}"


def _bar(share: float) -> ProgressBar:
    return ProgressBar(1, share, BAR_CELLS, complete_style="dark_orange")


def new_table(title: str, *headings: str) -> Table:
    """A heading that starts with `>` is that of a column of numbers."""
    table = Table(
        title=f"\n{title}",
        title_justify="left",
        title_style="bold",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=(0, 1, 0, 0),
    )
    for heading in headings:
        if heading.startswith(">"):
            table.add_column(heading[1:], justify="right", no_wrap=True)
        else:
            table.add_column(heading, overflow="fold")
    return table


def _causes(report: Report) -> Table:
    table = new_table("Why tokens were recomputed", "cause", ">tokens", ">share", ">GPU s")
    for one in report.causes:
        share = one.tokens / max(1, report.recomputed_tokens)
        table.add_row(one.meaning, f"{one.tokens:,}", f"{share:.1%}", _seconds(one.gpu_seconds))
        for age, tokens in report.evicted_ago.items() if one.cause == "evicted" else ():
            if tokens:
                table.add_row(f"  {_AGES.get(age, 'over 1 h')} ago", f"{tokens:,}", style="dim")
    return table


def _sizes(cache: CacheReport) -> Table:
    table = new_table("What more cache would buy", ">cache, tokens", ">hit rate", "", "")
    labels = {cache.cache_tokens: ["today"]}
    for one in cache.forecasts:
        labels.setdefault(one.tokens, []).append(one.label)
    points = cache.hit_rate_by_cache_size
    shown = points[:: -(1 + len(points) // MAX_SIZES)]
    for point in points:
        if point in shown or point.tokens in labels:
            label = ", or ".join(labels.get(point.tokens, ()))
            cells = f"{point.tokens:,}", f"{point.hit_rate:.1%}", _bar(point.hit_rate), label
            table.add_row(*cells, style="bold" if label else None)
    return table


def _changes(report: Report) -> Table:
    headings = "model", "field", ">near token", ">tokens", ">GPU s"
    table = new_table("Prompts that break their own cache", *headings)
    for one in report.prompt_changes:
        figures = f"{one.token:,}", f"{one.tokens:,}", _seconds(one.gpu_seconds)
        table.add_row(_plain(one.model), one.field, *figures)
    return table


def _models(report: Report) -> Table:
    table = new_table("By model", "model", ">prompt tokens", ">recomputed", ">GPU s", "mostly")
    for row in report.by_tenant:
        costs = row.causes.values()
        table.add_row(
            _plain(row.model),
            f"{row.prompt_tokens:,}",
            f"{sum(one.tokens for one in costs):,}",
            _seconds(sum(one.gpu_seconds for one in costs)),
            max(row.causes.items(), key=lambda pair: pair[1].tokens)[0],
        )
    return table
