"""Hit rate and TTFT against vllm-router. bench/README.md has the method."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from operator import lt
from pathlib import Path
from statistics import fmean

import click

from bench.rig.report import print_table, progress
from bench.rig.servers import (
    REAL_BLOCK_TOKENS,
    SIMULATED_BLOCK_TOKENS,
    BenchmarkError,
    Peer,
    Program,
    Warmroute,
    log_folder,
    real_engines,
    simulated_engines,
    urls,
)
from bench.rig.traffic import Outcome, Traffic
from router.tools.loadtest.plan import Concurrency, Rate
from router.tools.loadtest.workloads import Synthetic
from tests.vllm.harness.models import VISION
from tests.vllm.harness.process import Server, fetch, free_port, running

ROUTERS = ("warmroute", "cache_aware", "kv_aware")

SIMULATED_ENGINES = 4
# Each with the tokens that one engine caches: the working set fits only all of them together.
SIMULATED = (
    (Traffic(Synthetic("images"), Rate(6), 16, warmup_s=15, duration_s=25), 98_304),
    (Traffic(Synthetic("chat"), Rate(50), 16, warmup_s=7, duration_s=15), 65_536),
    (Traffic(Synthetic("agents"), Rate(30), 16, warmup_s=7, duration_s=15), 65_536),
)
REAL_CACHE_TOKENS = 16_384
# Each with its number of seeds. On text the routers are close, so one seed would decide nothing.
REAL = (
    (Traffic(Synthetic("images", 12, scale=0.25), Rate(1.5), 4, warmup_s=15, duration_s=45), 1),
    (Traffic(Synthetic("chat", 12), Rate(4), 4, warmup_s=10, duration_s=35), 5),
)
TENSORS_CACHE_TOKENS = 65_536
TENSORS = Traffic(Synthetic("images", 2), Concurrency(16), 4, warmup_s=20, duration_s=25)

Outcomes = dict[str, dict[str, list[Outcome]]]  # by workload, router and seed


def _kv_aware_flags(engines: Sequence[Server], model: str, block_tokens: int) -> list[str]:
    flags = [f"--kv-event-model={model}", f"--kv-event-block-size={block_tokens}"]
    for engine in engines:
        source = fetch(f"{engine.url}/kv_event_sources").json()["0"]
        flags.append(f"--kv-event-source={engine.url}={source['endpoint']}")
        flags.append(f"--kv-event-replay-source={engine.url}={source['replay_endpoint']}")
    return flags


@contextmanager
def _router(
    name: str, engines: Sequence[Server], model: str, block_tokens: int, logs: Path
) -> Iterator[Program]:
    flags = _kv_aware_flags(engines, model, block_tokens) if name == "kv_aware" else []
    router = (
        Warmroute(urls(engines), logs)
        if name == "warmroute"
        else Peer(urls(engines), logs, f"--policy={name}", *flags)
    )
    with running(router):
        yield router


def _check_index(router: Program, traffic: Traffic, outcome: Outcome) -> None:
    """A kv_aware that gets no events or no tokens routes by load, and reports no error."""
    lookups = "vllm_router_kv_placement_lookups_total"
    hits = router.metric(lookups, result="hit")
    progress(f"  {hits:.0f} of its {router.metric(lookups):.0f} index look-ups found blocks")
    # It does not look up prompts with images.
    if traffic.workload.name != "images" and hits < outcome.requests / 2:
        raise BenchmarkError("vllm-router's kv_aware did not use its index")


def _step(
    name: str, traffic: Traffic, engines: Sequence[Server], is_real: bool, logs: Path, scale: float
) -> Outcome:
    model = VISION.name if is_real else "simulated"
    block_tokens = REAL_BLOCK_TOKENS if is_real else SIMULATED_BLOCK_TOKENS
    with _router(name, engines, model, block_tokens, logs) as router:
        outcome = traffic.send(name, router.url, model, scale)
        if name == "kv_aware":
            _check_index(router, traffic, outcome)
        return outcome


def _turns(number: int) -> Sequence[str]:
    """Routers take turns to go first."""
    first = number % len(ROUTERS)
    return ROUTERS[first:] + ROUTERS[:first]


def _seeded(traffic: Traffic, seed: int) -> Traffic:
    return replace(traffic, workload=replace(traffic.workload, seed=seed))


def on_simulated_engines(logs: Path, scale: float, seed: int) -> None:
    outcomes: Outcomes = {}
    for number, (traffic, cache_tokens) in enumerate(SIMULATED):
        for name in _turns(number):
            with simulated_engines(SIMULATED_ENGINES, cache_tokens, logs) as engines:
                outcome = _step(name, _seeded(traffic, seed), engines, False, logs, scale)
            outcomes.setdefault(traffic.workload.name, {})[name] = [outcome]
    _report(outcomes)


def on_real_engines(logs: Path, scale: float, seed: int) -> None:
    outcomes: Outcomes = {}
    with real_engines(REAL_CACHE_TOKENS, logs) as engines:
        for number, (traffic, seeds) in enumerate(REAL):
            for engine in engines:  # its first requests are slow
                traffic.send("warm-up", engine.url, VISION.name, 0.05)
            by_router = outcomes[traffic.workload.name] = {name: [] for name in ROUTERS}
            for repeat in range(seeds):
                seeded = _seeded(traffic, seed + repeat)
                for name in _turns(number + repeat):
                    for engine in engines:
                        engine.reset_prefix_cache()
                    by_router[name].append(_step(name, seeded, engines, True, logs, scale))
    _report(outcomes)


def _report(outcomes: Outcomes) -> None:
    rows = []
    for workload, by_router in outcomes.items():
        ours = [one.ttft_s.mean for one in by_router["warmroute"]]
        for name in ROUTERS:
            runs = by_router[name]
            hit_rate = fmean(one.hit_rate for one in runs)
            theirs = [one.ttft_s.mean for one in runs]
            times_s = [theirs, [one.ttft_s.p50 for one in runs], [one.ttft_s.p95 for one in runs]]
            times = (f"{1000 * fmean(seconds):,.0f}" for seconds in times_s)
            requests = sum(one.requests for one in runs)
            led = "" if name == "warmroute" else f"{sum(map(lt, ours, theirs))} of {len(runs)}"
            rows.append([workload, name, f"{requests}", f"{hit_rate:.1%}", *times, led])
    head = ["Workload", "Router", "Requests", "Hit rate", "Mean TTFT, ms", "p50", "p95"]
    print_table([*head, "Seeds won by warmroute"], rows)


def with_and_without_tensors(logs: Path, scale: float, seed: int) -> None:
    rows = []
    with real_engines(TENSORS_CACHE_TOKENS, logs) as engines:
        for mode, tensors in (("always", "on"), ("always", "off"), ("auto", "off")):
            for engine in engines:
                engine.reset_prefix_cache()
            shims = [_shim(engine, tensors, logs) for engine in engines]
            # Long enough for a render to wait behind those of all other clients.
            variables = {"WARMROUTE_RENDER_MODE": mode, "WARMROUTE_RENDER_TIMEOUT_S": "60"}
            flags = [f"--render={shim.url}" for shim in shims]
            router = Warmroute(urls(engines), logs, *flags, variables=variables)
            with running(*shims), running(router):
                name = f"{mode}, tensors {tensors}"
                outcome = _seeded(TENSORS, seed).send(name, router.url, VISION.name, scale)
                layouts = router.layouts()
            if mode == "always" and layouts["failed"]:
                raise BenchmarkError(f"not every request was rendered: {layouts}")
            figures = (f"{outcome.hit_rate:.0%}", f"{outcome.ttft_s.p50:.1f} s")
            rows.append([f"`{mode}`", tensors, f"{outcome.requests_per_s:.1f}", *figures])
    print_table(["`render.mode`", "Tensors", "req/s", "Hit rate", "TTFT p50"], rows)


def _shim(engine: Server, tensors: str, logs: Path) -> Program:
    port = free_port()
    command = [sys.executable, "-m", "bench.rig.shim", str(port), engine.url, tensors]
    return Program(command, port, logs)


PARTS = {
    "simulated": on_simulated_engines,
    "real": on_real_engines,
    "tensors": with_and_without_tensors,
}


@click.command(context_settings={"show_default": True})
@click.option("--part", "parts", multiple=True, type=click.Choice(PARTS), default=tuple(PARTS))
@click.option(
    "--time-scale",
    default=1.0,
    type=click.FloatRange(0.1),
    help="Multiplies the length of each step.",
)
@click.option("--seed", default=0, help="Of the lengths and arrival times; the first, if several.")
def main(parts: Sequence[str], time_scale: float, seed: int) -> None:
    """Compare routers on live engines."""
    with log_folder() as logs:
        for part in parts:
            PARTS[part](logs, time_scale, seed)


if __name__ == "__main__":
    main()
