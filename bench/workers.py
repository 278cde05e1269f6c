"""What `--workers` leaves to the main process, and whether it routes as one process does."""

import statistics
from functools import partial
from pathlib import Path

import click
import uvloop

from bench.live import SIMULATED, SIMULATED_ENGINES
from bench.proxy import allow_many_files, fleet, settled
from bench.rig import load, prompts
from bench.rig.report import print_table
from bench.rig.servers import Warmroute, log_folder, simulated_engines, urls
from tests.vllm.harness.process import running

_FULL = "bench.rig.saturated"
LOADS = {
    "Conversations growing to 34 kB": partial(prompts.growing, 1_000, True),
    "New prompts, 2 kB": partial(prompts.new, 2_000, True),
    "New prompts, 32 kB": partial(prompts.new, 32_000, True),
}


async def shares(name: str, seconds: float, logs: Path) -> list[str]:
    """The main process sees no chunks, so short replies show what it takes when it is busy."""
    async with (
        fleet("warmroute", logs, None, "--workers=2", module=_FULL) as (router, backends),
        load.requests(LOADS[name], router.port, backends) as traffic,
    ):

        async def cpu_s(reply_tokens: int) -> tuple[float, float]:
            all_s, main_s = await settled(router), router.cpu_seconds(with_children=False)
            count = await traffic.saturate(seconds, reply_tokens)
            all_s = await settled(router) - all_s
            main_s = router.cpu_seconds(with_children=False) - main_s
            return main_s / count, (all_s - main_s) / count

        await traffic.saturate(seconds, 2)
        (busy_s, _), (main_s, workers_s) = await cpu_s(2), await cpu_s(load.REPLY_TOKENS)
    times = (f"{1e6 * one:,.0f} µs" for one in (workers_s, main_s, busy_s))
    return [name, *times, f"{workers_s / busy_s:.1f}"]


def choices(time_scale: float, rounds: int, logs: Path) -> list[list[str]]:
    rows = []
    for traffic, cache_tokens in SIMULATED[1:]:
        outcomes: dict[int, list[tuple[float, float]]] = {1: [], 2: []}
        with simulated_engines(SIMULATED_ENGINES, cache_tokens, logs) as engines:
            for number in range(rounds):
                for workers in (2, 1) if number % 2 else (1, 2):
                    with running(router := Warmroute(urls(engines), logs, f"--workers={workers}")):
                        got = traffic.send(
                            f"{workers} workers", router.url, "simulated", time_scale
                        )
                    outcomes[workers].append((got.hit_rate, got.ttft_s.mean))
        means = (map(statistics.mean, zip(*one, strict=True)) for one in outcomes.values())
        rows.append([traffic.workload.name, *(f"{x:.1%}, {1000 * s:.0f} ms" for x, s in means)])
    return rows


@click.command(context_settings={"show_default": True})
@click.option("--part", "parts", multiple=True, type=click.Choice(["cpu", "choices"]))
@click.option("--time-scale", default=1.0, type=click.FloatRange(0.05), help="Of each measurement.")
@click.option("--rounds", default=2, type=click.IntRange(1), help="Of the choices.")
def main(parts: tuple[str, ...], time_scale: float, rounds: int) -> None:
    """Measure a router with two workers."""
    allow_many_files()
    with log_folder() as logs:
        if "cpu" in parts or not parts:
            rows = [uvloop.run(shares(name, 4 * time_scale, logs)) for name in LOADS]
            title = f"CPU time with a reply of {load.REPLY_TOKENS} chunks"
            print_table([title, "Workers", "Main", "Main when busy", "Cores that it feeds"], rows)
        if "choices" in parts or not parts:
            header = ["Hit rate and mean TTFT", "One process", "Two workers"]
            print_table(header, choices(time_scale, rounds, logs))


if __name__ == "__main__":
    main()
