"""The data path on one core, against vllm-router. bench/README.md has the method."""

import asyncio
import operator
import os
import resource
import statistics
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import click
import uvloop

from bench.rig import load, prompts
from bench.rig.report import percentile, print_table, progress
from bench.rig.servers import BenchmarkError, Peer, Program, Warmroute, log_folder
from bench.rig.stub import BLOCK_TOKENS, MODEL, Stub

OURS = "warmroute"
ALWAYS = "warmroute-always"
NO_FLAGS = "warmroute-no-flags"
FLAGLESS = (NO_FLAGS, "cache_aware-no-flags", "cache_aware-no-render")  # whose engines have none
ROUTERS = (OURS, ALWAYS, "kv_aware", "cache_aware", *FLAGLESS)
LONGEST_WARMUP_S = 6.0

Load = load.Requests | load.Chunks
OpenLoad = Callable[[int, Sequence[Stub]], AbstractAsyncContextManager[Load]]


def _requests(kind: Callable[..., object], *arguments: object) -> OpenLoad:
    return partial(load.requests, partial(kind, *arguments))  # type: ignore[arg-type]


ROWS: dict[str, tuple[str, OpenLoad]] = {
    "new-2kB": ("New prompts, 2 kB", _requests(prompts.new, 2_000)),
    "new-32kB": ("New prompts, 32 kB", _requests(prompts.new, 32_000)),
    "new-400kB": ("New prompts, 400 kB", _requests(prompts.new, 400_000)),
    "growing": ("Conversations growing to 34 kB", _requests(prompts.growing, 1_000)),
    "chunks": (f"A chunk of {load.STREAMS:,} open streams", load.chunks),
    "repeated": ("Repeated bodies, 2 kB", _requests(prompts.repeated, 2_000)),
}
CASES = (*ROWS, "health")


def _has_flags(name: str) -> bool:
    return name not in FLAGLESS


@asynccontextmanager
async def fleet(
    name: str, logs: Path, core: int | None, *flags: str, module: str = "router"
) -> AsyncIterator[tuple[Program, list[Stub]]]:
    """A new router and backends, so that no measurement inherits anything."""
    policy, _, variant = name.partition("-")
    has_flags, renders = _has_flags(name), variant != "no-render"
    async with Stub(has_flags, renders) as first, Stub(has_flags, renders) as second:
        backends, urls = [first, second], [first.url, second.url]
        if policy == "kv_aware":
            flags += (f"--kv-event-model={MODEL}", f"--kv-event-block-size={BLOCK_TOKENS}")
            flags += tuple(f"--kv-event-source={one.url}={one.endpoint}" for one in backends)
        variables = {"WARMROUTE_RENDER_MODE": "always"} if variant == "always" else {}
        router = (
            Warmroute(
                urls,
                logs,
                *flags,
                core=core,
                variables=variables,
                has_events=has_flags,
                module=module,
            )
            if policy == OURS
            else Peer(urls, logs, f"--policy={policy}", *flags, core=core)
        )
        router.start()
        try:
            await asyncio.to_thread(router.wait_ready, 60)
            progress(f"{name} has pid {router.pid}")
            yield router, backends
        finally:
            router.kill()


async def warm_up(traffic: Load, backends: Sequence[Stub]) -> None:
    """Until the caches evict, if this load fills them, since evictions are events too."""
    ends_at = time.monotonic() + LONGEST_WARMUP_S
    while time.monotonic() < ends_at:
        before = sum(one.stored_blocks for one in backends)
        await traffic.saturate(0.5)
        is_growing = sum(one.stored_blocks for one in backends) > before + 1000
        if not is_growing or all(one.is_full for one in backends):
            return


async def settled(router: Program) -> float:
    """Its CPU seconds, once it has caught up with events and renders."""
    used_s = router.cpu_seconds()
    while True:
        await asyncio.sleep(0.05)
        before_s, used_s = used_s, router.cpu_seconds()
        if used_s - before_s < 0.005:
            return used_s


@dataclass
class Figures:
    cpu_s: list[float] = field(default_factory=list)  # of one request or chunk, by round
    per_s: list[float] = field(default_factory=list)
    renders: list[float] = field(default_factory=list)
    hit_rates: list[float] = field(default_factory=list)
    added_s: tuple[float, float] | None = None

    async def add_round(
        self, router: Program, backends: Sequence[Stub], traffic: Load, seconds: float
    ) -> None:
        used_s, began = await settled(router), time.monotonic()
        before = _totals(backends)
        count = await traffic.saturate(seconds)
        self.per_s.append(count / (time.monotonic() - began))
        self.cpu_s.append((await settled(router) - used_s) / count)
        rendered, queried, hit = map(operator.sub, _totals(backends), before)
        self.renders.append(rendered / count)
        self.hit_rates.append(hit / max(1, queried))


def _totals(backends: Sequence[Stub]) -> list[int]:
    counts = [(one.rendered, one.queried_tokens, one.hit_tokens) for one in backends]
    return [sum(each) for each in zip(*counts, strict=True)]


async def measure(
    case: str, names: Sequence[str], logs: Path, core: int, seconds: float, rounds: int, paces: bool
) -> dict[str, Figures]:
    """The routers take turns, so that a change in the machine's speed reaches them all."""
    if case == "chunks":  # which renders do not change, and each router takes 4,000 descriptors
        names = [name for name in names if "-" not in name] or names
    figures, open_load = {name: Figures() for name in names}, ROWS[case][1]
    async with AsyncExitStack() as stack:
        rigs = {}
        for name in names:
            router, backends = await stack.enter_async_context(fleet(name, logs, core))
            traffic = await stack.enter_async_context(open_load(router.port, backends))
            await warm_up(traffic, backends)
            rigs[name] = router, backends, traffic
            await settled(router)
        for number in range(rounds):
            for name in reversed(names) if number % 2 else names:
                await figures[name].add_round(*rigs[name], seconds)
        for name, one in figures.items():
            progress(f"  {case}, {name}: " + ", ".join(f"{1e6 * x:,.1f} µs" for x in one.cpu_s))
        if "kv_aware" in rigs and case == "growing":
            await asyncio.to_thread(_check_index, rigs["kv_aware"][0])
        if not paces:
            return figures
        half, paced = min(statistics.median(one.per_s) for one in figures.values()) / 2, {}
        for name, (router, _, traffic) in rigs.items():
            paced[name] = await traffic.pace(half, 2 * seconds)
            await settled(router)
    # Only now, since each load of streams takes thousands of descriptors.
    plain = {
        x: await _direct_times(open_load, x, half, 2 * seconds) for x in {*map(_has_flags, names)}
    }
    for name, times in paced.items():
        alone = plain[_has_flags(name)]
        p50, p99 = (percentile(times, x) - percentile(alone, x) for x in (0.5, 0.99))
        figures[name].added_s = p50, p99
    return figures


async def _direct_times(
    open_load: OpenLoad, has_flags: bool, per_s: float, seconds: float
) -> list[float]:
    async with Stub(has_flags) as alone, open_load(alone.port, [alone]) as direct:
        await warm_up(direct, [alone])
        return await direct.pace(per_s, seconds)


def _check_index(router: Program) -> None:
    if not router.metric("vllm_router_kv_placement_lookups_total", result="hit"):
        raise BenchmarkError("vllm-router's kv_aware did not use its index")


async def measure_health(name: str, logs: Path, core: int, seconds: float) -> list[str]:
    async with fleet(name, logs, core) as (router, backends):
        times, per_s = await load.health(router.port, backends, seconds)
    return [
        name,
        *(f"{1000 * percentile(times, x):.1f} ms" for x in (0.5, 0.99, 1)),
        f"{per_s:.1f}",
    ]


def print_rows(results: dict[str, dict[str, Figures]], names: Sequence[str]) -> None:
    def table(title: str, cell: Callable[[Figures, Figures], str]) -> None:
        """A cell gets a router's figures, and warmroute's before engines with the same flags."""
        lines = []
        for case, row in results.items():
            lines.append([ROWS[case][0]])
            for name in names:
                ours = OURS if _has_flags(name) else NO_FLAGS
                lines[-1].append(cell(row[name], row.get(ours, row[name])) if name in row else "")
        print_table([title, *names], lines)

    def cpu(one: Figures, ours: Figures) -> str:
        used_s = statistics.median(one.cpu_s)
        ratio = "" if one is ours else f" ({used_s / statistics.median(ours.cpu_s):.2f}x)"
        return f"{1e6 * used_s:,.{int(used_s < 1e-4)}f} µs{ratio}"

    table("CPU time for each", cpu)
    table("Renders for each", lambda one, _: f"{statistics.median(one.renders):.2f}")
    table("Hit rate", lambda one, _: f"{statistics.median(one.hit_rates):.1%}")
    table("Per second", lambda one, _: f"{statistics.median(one.per_s):,.0f}")
    if all(one.added_s for row in results.values() for one in row.values()):
        title = "Added delay at half load, p50 / p99"
        table(
            title, lambda one, _: " / ".join(f"{1000 * x:.2f}" for x in one.added_s or ()) + " ms"
        )


def allow_many_files() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


@click.command(context_settings={"show_default": True})
@click.option("--case", "cases", multiple=True, type=click.Choice(CASES), default=CASES)
@click.option("--router", "routers", multiple=True, type=click.Choice(ROUTERS), default=ROUTERS)
@click.option("--seconds", default=1.5, type=click.FloatRange(0.1), help="Of one round.")
@click.option("--rounds", default=3, type=click.IntRange(1), help="The median is reported.")
@click.option("--delay/--no-delay", default=True, help="Also measure the delay at half load.")
def main(
    cases: Sequence[str], routers: Sequence[str], seconds: float, rounds: int, delay: bool
) -> None:
    """Measure the data path."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise click.UsageError("this needs two cores")
    os.sched_setaffinity(0, {cores[0]})
    allow_many_files()
    names, core = [name for name in ROUTERS if name in routers], cores[-1]
    with log_folder() as logs:
        results = {
            case: uvloop.run(measure(case, names, logs, core, seconds, rounds, delay))
            for case in ROWS
            if case in cases
        }
        if results:
            print_rows(results, names)
        if "health" in cases:
            rows = [uvloop.run(measure_health(x, logs, core, 2 * rounds * seconds)) for x in names]
            print_table(["`/health` of", "p50", "p99", "Slowest", "32 MB bodies a second"], rows)


if __name__ == "__main__":
    main()
