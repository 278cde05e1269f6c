"""python -m bench.simulator"""

from pathlib import Path

import click

from bench.simulator import report
from bench.simulator.agents import LONG_PAUSES
from bench.simulator.grid import HIGH_RATES, Grid, Result, rows_of
from bench.simulator.runs import OURS, POOLED, ROUTERS, SHIPPING, VARIANTS, WITHOUT_PULLS
from router.tools.engine.timing import KV_TOKENS
from router.tools.loadtest.errors import BenchError
from router.tools.loadtest.files import TRACE_BLOCK_TOKENS, Trace, read_trace
from router.tools.loadtest.workloads import NAMES

_FILE = click.Path(dir_okay=False, path_type=Path)
MIN_TRACE_REQUESTS = 20


@click.command()
@click.option(
    "--workload",
    "workloads",
    type=click.Choice([*NAMES, *LONG_PAUSES]),
    multiple=True,
    help="A built-in workload. Without this and --trace, the load tester's four.",
)
@click.option("--trace", "paths", type=_FILE, multiple=True, help="A trace in Mooncake's format.")
@click.option(
    "--backends", "sizes", type=click.IntRange(1), multiple=True, default=(8, 64), show_default=True
)
@click.option(
    "--high-rate",
    type=click.FloatRange(0.01),
    help="Requests a second for each backend at high load. Needed for a trace of your own.",
)
@click.option(
    "--tier-gb",
    type=click.FloatRange(0),
    default=0,
    help="Each engine's CPU tier. warmroute then also pulls.",
)
@click.option("--requests", type=click.IntRange(10), help="To measure, for each backend.")
@click.option("--seeds", type=click.IntRange(1), default=5, show_default=True)
@click.option(
    "--baseline",
    "baselines",
    type=click.Choice([router for router in ROUTERS | VARIANTS if router != OURS]),
    multiple=True,
    help="By default, every other router.",
)
@click.option("--exhaustive", is_flag=True, help="Also repeat the baselines that are far behind.")
@click.option("--capacity", is_flag=True, help="Find the highest rates within the SLO instead.")
@click.option("--rollout", is_flag=True, help="Replace every engine at medium load instead.")
@click.option(
    "--results",
    type=_FILE,
    help="Keeps finished runs, which are then not repeated. Delete it when the code changes.",
)
@click.option("--plot", type=_FILE, help="Where to write a plot of mean TTFT.")
def main(
    workloads: tuple[str, ...],
    paths: tuple[Path, ...],
    sizes: tuple[int, ...],
    high_rate: float | None,
    tier_gb: float,
    requests: int | None,
    seeds: int,
    baselines: tuple[str, ...],
    exhaustive: bool,
    capacity: bool,
    rollout: bool,
    results: Path | None,
    plot: Path | None,
) -> None:
    """Compares warmroute's policy with other routers' on a simulated fleet of H100s."""
    if capacity and rollout:
        raise click.UsageError("--capacity and --rollout are separate runs: give one of them")
    traces = {path.stem: _read(path, high_rate) for path in paths}
    names = [*(workloads or (() if traces else NAMES)), *traces]
    routers = list(ROUTERS)
    if baselines:
        routers = [OURS, *dict.fromkeys(baselines)]
    elif capacity or rollout:
        variants = [WITHOUT_PULLS, POOLED] if capacity else [WITHOUT_PULLS]
        routers = [OURS, *(variants if tier_gb else []), *SHIPPING]
    grid = Grid(traces, results, _show_progress, exhaustive)
    fleets = [
        {
            load: row._replace(tier_gb=tier_gb, measured=requests or 0)
            for load, row in rows_of(name, size, high_rate).items()
        }
        for name in names
        for size in sizes
    ]
    if rollout:
        rollouts = grid.rollouts([rows["medium"] for rows in fleets], seeds, routers)
        click.echo(f"Simulated.\n\n{report.rollout_table(rollouts)}")
        return
    if capacity:
        capacities = grid.capacities([rows["high"] for rows in fleets], seeds, routers)
        click.echo(f"Simulated.\n\n{report.capacity_table(capacities)}")
        return
    runs = grid.figures([row for rows in fleets for row in rows.values()], seeds, routers)
    compared = [
        report.Comparison(row, load, runs[row]) for rows in fleets for load, row in rows.items()
    ]
    click.echo(f"Simulated.\n\n{report.summary_table(compared)}\n\n{report.rows_table(compared)}")
    if plot:
        report.plot(compared, plot)


def _read(path: Path, high_rate: float | None) -> Trace:
    try:
        trace = read_trace(path)
    except BenchError as error:
        raise click.ClickException(str(error)) from error
    if path.stem not in HIGH_RATES and high_rate is None:
        raise click.UsageError(f"{path} needs --high-rate")
    if len(trace.turns) < MIN_TRACE_REQUESTS:
        raise click.ClickException(f"{path} needs at least {MIN_TRACE_REQUESTS} requests")
    longest = max(
        turn.output_tokens + sum(getattr(part, "tokens", 0) for part in turn.prompt)
        for turn in trace.turns
    )
    if longest > KV_TOKENS - 2 * TRACE_BLOCK_TOKENS:
        raise click.ClickException(f"{path} has a request of {longest} tokens: no engine fits it")
    return trace


def _show_progress(result: Result) -> None:
    workload, backends, rate = result.row[:3]
    click.echo(
        f"{workload}, {backends} backends at {rate:g} req/s, seed {result.seed}, {result.router}: "
        f"{1000 * result.figures.mean_ttft_s:.0f} ms",
        err=True,
    )


if __name__ == "__main__":
    main()
