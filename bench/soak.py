"""A soak under faults: `python -m bench.soak`. bench/README.md has the method."""

import asyncio
import itertools
import math
import os
import re
import resource
import signal
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import aiohttp
import click
import uvloop

from bench.rig.servers import BenchmarkError, Program, Warmroute, log_folder, urls
from bench.soak_clients import Traffic
from router.layout.memo import MAX_MEMO_BYTES
from tests.vllm.harness.process import fetch, free_port, running, wait_until

# Some clients are always between streams, or waiting for a whole reply.
CLIENTS_PER_STREAM = 1.25
KILLS, DOWN_S = 8, 2.0
# In shares of the run.
RENDERER_HANGS, RENDERER_IS_DEAD = (0.15, 0.25), (0.55, 0.7)
LEVEL_GROWTH = 0.05
# Few clients and short replies, so that the router has time to render every request.
FILL_CLIENTS, FILL_STREAM_S, FILL_REQUESTS = 48, 0.01, 2000
MIN_EXACT = 3000  # so that one wrong in a thousand is likely to show
MIB = 1 << 20
COUNTS = ("open_requests", "in_flight", "queued_requests", "queued_tokens", "body_bytes")


class Sample(NamedTuple):
    progress: float
    streams: int
    resident_mib: float
    event_lag_s: float


def engine(logs: Path, *flags: str) -> Program:
    ports = [str(free_port()) for _ in range(3)]
    return Program([sys.executable, "-m", "bench.soak_engine", *ports, *flags], int(ports[0]), logs)


def age_memo(router: Warmroute) -> None:
    """As in a router that has run for long. Until then, the memo's growth would hide any other.

    Full is not enough: its hash tables double once more when old entries start to give way.
    """
    sent, size = 0, 0.0
    while size < 0.99 * MAX_MEMO_BYTES:
        sent += send_quickly(router, FILL_REQUESTS)
        before, size = size, router.metric("warmroute_memo_bytes")
        if size <= before:
            raise BenchmarkError("the memo did not fill")
        click.echo(f"{sent:,} sent to fill the memo, {size / MIB:.0f} MiB", err=True)
    click.echo(f"{send_quickly(router, sent):,} sent to turn it over", err=True)


def send_quickly(router: Warmroute, requests: int) -> int:
    traffic = Traffic(router.url, requests, FILL_STREAM_S)
    uvloop.run(traffic.run(FILL_CLIENTS))
    if traffic.failures:
        raise BenchmarkError(f"requests failed before any fault: {dict(traffic.failures)}")
    return traffic.sent


async def kill_backends(traffic: Traffic, backends: Sequence[Program]) -> None:
    for number, backend in zip(range(KILLS), itertools.cycle(backends)):
        await traffic.reach((number + 1) / (KILLS + 2))
        traffic.killed_at[backend.url].append(time.monotonic())
        backend.kill()
        await asyncio.sleep(DOWN_S)
        backend.start()
        await asyncio.to_thread(backend.wait_ready)


async def break_renderer(traffic: Traffic, renderer: Program) -> None:
    for progress, number in zip(RENDERER_HANGS, (signal.SIGSTOP, signal.SIGCONT), strict=True):
        await traffic.reach(progress)
        os.kill(renderer.pid, number)
    for progress, act in zip(RENDERER_IS_DEAD, (renderer.kill, renderer.start), strict=True):
        await traffic.reach(progress)
        act()


async def watch(traffic: Traffic, router: Program) -> list[Sample]:
    samples: list[Sample] = []
    async with aiohttp.ClientSession() as http:
        while traffic.sent < traffic.requests:
            pages = int(Path(f"/proc/{router.pid}/statm").read_text().split()[1])
            progress, streams = traffic.sent / traffic.requests, traffic.streams
            async with http.get(router.metrics_url) as reply:
                lags = re.findall(r"(?m)^warmroute_event_lag_seconds\S+ (\S+)$", await reply.text())
            resident_mib = pages * resource.getpagesize() / MIB
            samples.append(Sample(progress, streams, resident_mib, max(map(float, lags))))
            if len(samples) % 20 == 0:
                click.echo(
                    f"{traffic.sent:,} sent, {streams:,} streams, "
                    f"{traffic.failures.total()} failed, {resident_mib:.0f} MiB",
                    err=True,
                )
            await asyncio.sleep(0.5)
    return samples


async def drive(
    traffic: Traffic, clients: int, router: Program, backends: Sequence[Program], renderer: Program
) -> list[Sample]:
    async with asyncio.TaskGroup() as group:
        group.create_task(traffic.run(clients))
        group.create_task(kill_backends(traffic, backends))
        group.create_task(break_renderer(traffic, renderer))
        return await watch(traffic, router)


def counts_left(router: Warmroute, backends: Sequence[Program]) -> dict[str, float]:
    def read() -> dict[str, float]:
        counts = {name: router.metric(f"warmroute_{name}") for name in COUNTS}
        state = fetch(router.metrics_url.replace("/metrics", "/state")).json()
        counts["renders"] = sum(renderer["in_flight"] for renderer in state["renderers"])
        counts["generations"] = sum(one.metric("vllm:num_requests_running") for one in backends)
        return {name: count for name, count in counts.items() if count}

    try:
        wait_until(lambda: not read(), "the counts to reach zero", timeout_s=10)
    except TimeoutError:
        return read()
    return {}


def resident_by_fifth(samples: Sequence[Sample]) -> list[float]:
    """The median in each fifth of the run."""
    return [
        statistics.median(
            [one.resident_mib for one in samples if int(one.progress * 5) == fifth] or [math.nan]
        )
        for fifth in range(5)
    ]


def counters(router: Warmroute) -> Counter[str]:
    def total(name: str, **labels: str) -> int:
        return round(router.metric(f"warmroute_{name}_total", **labels))

    return Counter(
        {
            "Retries": total("retries"),
            "Renders that failed": total("render_fallbacks")
            + total("background_renders", outcome="failed"),
            "Event gaps": total("event_gaps"),
            "Event batches lost for good": total("event_batches_lost"),
        }
    )


def prediction_findings(metric: Callable[..., float]) -> list[tuple[str, str, bool]]:
    """With the memo's filling, since under the full load few predictions are beyond doubt."""
    checked = metric("warmroute_predictions_checked_total")
    exact = metric("warmroute_predictions_checked_total", basis="exact")
    wrong = exact - metric("warmroute_predictions_matched_total", basis="exact")
    return [
        ("Predictions checked", f"{checked:,.0f}", True),
        ("Of those, exact", f"{exact:,.0f}", exact >= MIN_EXACT),
        ("Of those, wrong", f"{wrong:,.0f}", not wrong),
    ]


def findings(
    traffic: Traffic,
    samples: Sequence[Sample],
    streams: int,
    router: Warmroute,
    backends: Sequence[Program],
    before: Counter[str],
) -> list[tuple[str, str, bool]]:
    """Each with its value, and whether that is as it must be. Each fault must have happened."""
    left = counts_left(router, backends)
    open_streams = statistics.median(sample.streams for sample in samples)
    lag_s = statistics.median(sample.event_lag_s for sample in samples)
    resident = resident_by_fifth(samples)
    # In the first fifth the streams open, and the allocator grows to hold them.
    is_level = all(mib <= (1 + LEVEL_GROWTH) * resident[1] for mib in resident[2:])
    counted = {
        "Aborted by the client": traffic.outcomes["aborted"],
        "Streams cut by a kill": traffic.outcomes["cut by a kill"],
        **{name: count - before[name] for name, count in counters(router).items()},
    }
    errors = [
        line
        for line in router.log.read_text(errors="replace").splitlines()
        if " ERROR " in line or "Traceback" in line
    ]
    return [
        ("Requests", f"{traffic.outcomes.total():,}", traffic.outcomes.total() == traffic.requests),
        ("Complete and correct", f"{traffic.outcomes['complete']:,}", True),
        ("Failed", str(dict(traffic.failures) or 0), not traffic.failures),
        ("Streams open, median", f"{open_streams:,.0f}", open_streams >= streams),
        *((name, f"{count:,.0f}", count > 0) for name, count in counted.items()),
        ("Stored responses not repeated", f"{traffic.outcomes['not repeated']:,}", True),
        *prediction_findings(router.metric),
        ("Event lag, median", f"{lag_s:.2f} s", True),
        ("Counts not at zero", str(left or "none"), not left),
        ("Errors in the log", str(errors[:3] or 0), not errors),
        ("Resident MiB, by fifth", ", ".join(f"{mib:.0f}" for mib in resident), is_level),
    ]


@click.command()
@click.option("--requests", default=100_000, show_default=True, type=click.IntRange(min=1000))
@click.option("--streams", default=2000, show_default=True, type=click.IntRange(min=1))
@click.option("--stream-seconds", default=9.0, show_default=True, type=click.FloatRange(min=0.1))
def main(requests: int, streams: int, stream_seconds: float) -> None:
    """Soak the router in faults, and exit with 1 unless it holds. Linux only."""
    clients = round(streams * CLIENTS_PER_STREAM)
    if requests < 10 * clients:
        raise click.UsageError(f"{streams} streams take at least {10 * clients} requests")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with log_folder() as logs:
        backends = [engine(logs, *flags) for flags in ([], ["--no-replay"], [], ["--no-replay"])]
        renderer = engine(logs)
        router = Warmroute(urls(backends), logs, f"--render={renderer.url}")
        with running(*backends, renderer), running(router):
            age_memo(router)
            before = counters(router)
            traffic = Traffic(router.url, requests, stream_seconds)
            samples = uvloop.run(drive(traffic, clients, router, backends, renderer))
            rows = findings(traffic, samples, streams, router, backends, before)
        for name, value, is_good in rows:
            click.echo(f"{name:30}{value}{'' if is_good else '    <- FAILED'}")
        if not all(is_good for _, _, is_good in rows):
            raise click.ClickException(f"The soak failed. The servers' logs are in {logs}")


if __name__ == "__main__":
    main()
