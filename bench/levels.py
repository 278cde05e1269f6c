"""Hit rates on real vLLM with no flags, with all, and with renders that fail.

The hit rate is by the engines' own counters, since an engine with no flags reports none in replies.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import click

from bench.rig.report import print_table, progress
from bench.rig.servers import Peer, Warmroute, log_folder, real_engines, urls
from bench.rig.traffic import Traffic
from router.tools.loadtest.plan import Rate
from router.tools.loadtest.workloads import Synthetic
from tests.vllm.harness.engines import Engine
from tests.vllm.harness.models import VISION
from tests.vllm.harness.process import Server, free_port, running

CACHE_TOKENS = 16_384
TRAFFIC = (
    Traffic(Synthetic("chat", 12), Rate(4), 4, warmup_s=0, duration_s=40),
    Traffic(Synthetic("agents", 8, scale=0.15), Rate(3), 4, warmup_s=0, duration_s=40),
    Traffic(Synthetic("images", 12, scale=0.25), Rate(1.5), 4, warmup_s=0, duration_s=40),
)
FLAGGED, FAILING = "warmroute, all flags", "warmroute, every render fails"
PLAIN, PEER = "warmroute, no flags", "vllm-router `cache_aware`"


@contextmanager
def _router(name: str, engines: Sequence[Engine], logs: Path) -> Iterator[Server]:
    # A render server at which nothing listens.
    flags = [f"--render=http://127.0.0.1:{free_port()}"] if name == FAILING else []
    if name == PEER:
        router: Server = Peer(urls(engines), logs, "--policy=cache_aware")
    else:
        router = Warmroute(urls(engines), logs, *flags, has_events=name != PLAIN)
    with running(router):
        yield router


def _counters(engines: Sequence[Engine]) -> list[float]:
    names = ("vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total")
    return [sum(engine.metric(name) for engine in engines) for name in names]


def _run(
    name: str, traffic: Traffic, engines: Sequence[Engine], logs: Path, scale: float
) -> list[float]:
    """The tokens that hit, and all."""
    for engine in engines:
        engine.reset_prefix_cache()
    before = _counters(engines)
    with _router(name, engines, logs) as router:
        traffic.step(name, router.url, VISION.name, scale)
    hits, tokens = (after - at for after, at in zip(_counters(engines), before, strict=True))
    progress(f"{traffic.workload.name}, {name}: {hits / tokens:.1%} of {tokens:,.0f} tokens")
    return [hits, tokens]


@click.command(context_settings={"show_default": True})
@click.option("--seeds", default=2)
@click.option("--time-scale", default=1.0, help="Multiplies the length of each step.")
@click.option("--workload", "workloads", multiple=True, help="By default, all three.")
def main(seeds: int, time_scale: float, workloads: Sequence[str]) -> None:
    """Compare the levels, and vllm-router, on two real engines."""
    chosen = [one for one in TRAFFIC if not workloads or one.workload.name in workloads]
    rates: dict[str, dict[str, str]] = {one.workload.name: {} for one in chosen}
    for names in ((FLAGGED, FAILING), (PLAIN, PEER)):
        with ExitStack() as stack:
            logs = stack.enter_context(log_folder())
            engines = stack.enter_context(real_engines(CACHE_TOKENS, logs, plain=PLAIN in names))
            for traffic in chosen:
                for engine in engines:  # its first requests are slow
                    traffic.step("warm-up", engine.url, VISION.name, 0.05)
                seeded = [
                    replace(traffic, workload=replace(traffic.workload, seed=n))
                    for n in range(seeds)
                ]
                for name in names:
                    runs = [_run(name, one, engines, logs, time_scale) for one in seeded]
                    hits, tokens = map(sum, zip(*runs, strict=True))
                    rates[traffic.workload.name][name] = f"{hits / tokens:.1%}"
    header = ["Workload", FLAGGED, FAILING, PLAIN, PEER]
    print_table(header, ([name, *row.values()] for name, row in rates.items()))


if __name__ == "__main__":
    main()
