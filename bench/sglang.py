"""Hit rates on two real SGLang engines, beside SGLang's own router.

The hit rate is by the engines' own counters, since an engine with no flags reports none in replies.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import click

from bench.rig.report import print_table, progress
from bench.rig.servers import Warmroute, log_folder, urls
from bench.rig.traffic import Traffic
from router.tools.loadtest.plan import Rate
from router.tools.loadtest.workloads import Synthetic
from tests.sglang.harness import Engine, SglangRouter
from tests.vllm.harness.models import TEXT
from tests.vllm.harness.process import Server, fetch, running

CACHE_TOKENS = 16_384
TRAFFIC = (
    Traffic(Synthetic("chat", 12), Rate(4), 4, warmup_s=0, duration_s=30),
    Traffic(Synthetic("agents", 8, scale=0.15), Rate(3), 4, warmup_s=0, duration_s=30),
)
FLAGGED, PLAIN = "warmroute, all flags", "warmroute, no flags"
# No queue here gets long enough for its other thresholds, which only give up hits for balance.
PEERS = {
    **{
        f"sglang-router `cache_aware`, threshold {share}": (
            "--policy=cache_aware",
            f"--cache-threshold={share}",
        )
        for share in (0.3, 0.5, 0.6, 0.7, 0.9)
    },
    "sglang-router `round_robin`": ("--policy=round_robin",),
}


def _router(name: str, engines: Sequence[Engine], logs: Path) -> Server:
    if name not in PEERS:
        return Warmroute(urls(engines), logs, has_events=name == FLAGGED)
    quiet = ("--log-level=error", "--worker-startup-check-interval=1")
    return SglangRouter(engines, logs / "peer.log", *quiet, *PEERS[name])


def _counters(engines: Sequence[Engine]) -> list[int]:
    loads = [fetch(f"{engine.url}/v1/loads").json()["loads"][0] for engine in engines]
    names = ("total_prefill_uncached_tokens", "total_received_tokens")
    return [sum(load[name] for load in loads) for name in names]


def _run(
    name: str, traffic: Traffic, engines: Sequence[Engine], logs: Path, scale: float
) -> list[int]:
    """The tokens that hit, and all."""
    for engine in engines:
        engine.flush_cache()
    with running(router := _router(name, engines, logs)):
        before = _counters(engines)
        traffic.step(name, router.url, TEXT.name, scale)
    for engine in engines:
        engine.flush_cache()  # by then it has counted the last request
    missed, tokens = (after - at for after, at in zip(_counters(engines), before, strict=True))
    progress(f"{traffic.workload.name}, {name}: {1 - missed / tokens:.1%} of {tokens:,} tokens")
    return [tokens - missed, tokens]


@click.command(context_settings={"show_default": True})
@click.option("--seeds", default=2)
@click.option("--time-scale", default=1.0, help="Multiplies the length of each step.")
@click.option("--workload", "workloads", multiple=True, help="By default, both.")
@click.option("--router", "parts", multiple=True, help="Part of a name. By default, all.")
def main(seeds: int, time_scale: float, workloads: Sequence[str], parts: Sequence[str]) -> None:
    """Compare warmroute and sglang-router on two real engines."""
    chosen = [one for one in TRAFFIC if not workloads or one.workload.name in workloads]
    routers = [x for x in (FLAGGED, PLAIN, *PEERS) if not parts or any(one in x for one in parts)]
    rates: dict[str, list[str]] = {name: [] for name in routers}
    flags = (f"--max-total-tokens={CACHE_TOKENS}", f"--context-length={CACHE_TOKENS}")
    for plain, group in groupby(routers, lambda name: name != FLAGGED):
        names = list(group)
        with log_folder() as logs:
            engines = [Engine(logs / f"{one}.log", *flags, plain=plain) for one in "ab"]
            with running(*engines):
                for traffic in chosen:
                    seeded = [
                        replace(traffic, workload=replace(traffic.workload, seed=seed))
                        for seed in range(seeds)
                    ]
                    for name in names:
                        runs = [_run(name, one, engines, logs, time_scale) for one in seeded]
                        hits, tokens = map(sum, zip(*runs, strict=True))
                        rates[name].append(f"{hits / tokens:.1%}")
    header = ["Router", *(traffic.workload.name for traffic in chosen)]
    print_table(header, ([name, *row] for name, row in rates.items()))


if __name__ == "__main__":
    main()
