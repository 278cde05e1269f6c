"""The data path on one core, against vllm-router. bench/README.md has the method."""

import asyncio
import os
import resource
import shutil
import statistics
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import click
import uvloop

from bench.rig import load
from bench.rig.report import percentile, print_table, progress
from bench.rig.servers import Peer, Program, Warmroute, log_folder
from bench.rig.stub import Stub

OURS, THEIRS = ROUTERS = ("warmroute", "vllm-router")
Measure = Callable[[Program, Sequence[Stub], float], Awaitable[load.Rate]]
RATES: dict[str, tuple[str, Measure]] = {
    "2kB": ("Repeated, 2 kB", partial(load.requests, "repeated", 2_000)),
    "32kB": ("Repeated, 32 kB", partial(load.requests, "repeated", 32_000)),
    "400kB": ("Repeated, 400 kB", partial(load.requests, "repeated", 400_000)),
    "growing": ("Growing, 1 to 34 kB", partial(load.requests, "growing", 1_000)),
    "streams": ("Chunks of 500 streams", load.chunks),
}
CASES = (*RATES, "health")


@asynccontextmanager
async def _fleet(name: str, core: int, logs: Path) -> AsyncIterator[tuple[Program, list[Stub]]]:
    """A new router and backends, so that no measurement inherits anything."""
    async with Stub() as first, Stub() as second:
        urls = [first.url, second.url]
        router = (
            Warmroute(urls, logs, core=core)
            if name == OURS
            else Peer(urls, logs, "--policy=cache_aware", core=core)
        )
        router.start()
        try:
            await asyncio.to_thread(router.wait_ready, 60)
            progress(f"{name} has pid {router.pid}")
            yield router, [first, second]
            if isinstance(router, Warmroute):
                layouts = router.layouts().items()
                progress("  layouts: " + ", ".join(f"{n:,.0f} {by}" for by, n in layouts if n))
        finally:
            router.kill()


class Results:
    def __init__(self) -> None:
        self.rates: defaultdict[str, dict[str, list[load.Rate]]] = defaultdict(dict)
        self.health_s: dict[str, list[float]] = {}

    async def measure(self, case: str, name: str, core: int, seconds: float, logs: Path) -> None:
        async with _fleet(name, core, logs) as (router, backends):
            if case == "health":
                times, rate = await load.health(router, backends, seconds)
                self.health_s.setdefault(name, []).extend(times)
            else:
                rate = await RATES[case][1](router, backends, seconds)
            self.rates[case].setdefault(name, []).append(rate)
            progress(f"  {case}: {rate.per_s:,.0f}/s, core {rate.busy:.0%} busy")

    def median(self, case: str, figure: str) -> dict[str, float]:
        return {
            name: statistics.median(getattr(rate, figure) for rate in rates)
            for name, rates in self.rates[case].items()
        }

    def print(self, routers: Sequence[str]) -> None:
        rows = []
        for case in filter(self.rates.__contains__, RATES):
            per_s, busy = self.median(case, "per_s"), self.median(case, "busy")
            row = [RATES[case][0], *(f"{per_s[name]:,.0f} ({busy[name]:.0%})" for name in routers)]
            if len(routers) > 1:
                per_cpu_s = self.median(case, "per_cpu_s")
                row += [f"{rate[OURS] / rate[THEIRS]:.2f}x" for rate in (per_s, per_cpu_s)]
            rows.append(row)
        ratios = ["Ratio", "Ratio per CPU-second"] if len(routers) > 1 else []
        if rows:
            print_table(
                ["Load", *(f"{name}, per s (core busy)" for name in routers), *ratios], rows
            )
        if self.health_s:
            bodies = self.median("health", "per_s")
            print_table(
                ["`/health` of", "p50", "p99", "Slowest", "32 MB bodies a second"],
                [
                    [
                        name,
                        *(f"{1000 * percentile(times, share):.1f} ms" for share in (0.5, 0.99, 1)),
                        f"{bodies[name]:.1f}",
                    ]
                    for name, times in self.health_s.items()
                ],
            )


@click.command(context_settings={"show_default": True})
@click.option("--case", "cases", multiple=True, type=click.Choice(CASES), default=CASES)
@click.option("--router", "routers", multiple=True, type=click.Choice(ROUTERS), default=ROUTERS)
@click.option("--seconds", default=3.0, type=click.FloatRange(0.1), help="Of one measurement.")
@click.option("--rounds", default=3, type=click.IntRange(1), help="The median is reported.")
def main(cases: Sequence[str], routers: Sequence[str], seconds: float, rounds: int) -> None:
    """Measure the data path."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2 or not shutil.which("wrk"):
        raise click.UsageError("this needs two cores, and wrk (apt install wrk)")
    os.sched_setaffinity(0, {cores[0]})
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    routers, results = [name for name in ROUTERS if name in routers], Results()
    with log_folder() as logs:
        for number in range(rounds):
            for case in cases:
                for name in reversed(routers) if number % 2 else routers:
                    uvloop.run(results.measure(case, name, cores[-1], seconds, logs))
    results.print(routers)


if __name__ == "__main__":
    main()
