"""A soak under faults: `python -m bench.soak`. docs/failures.md has the method."""

import asyncio
import itertools
import json
import math
import os
import random
import resource
import signal
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import click
import uvloop

from bench.rig.servers import Program, Warmroute, log_folder, urls
from bench.soak_engine import stream_for
from router.cache.forecast import CAUSES
from tests.support.prompts import API_PATHS, CHAT, COMPLETIONS, body_for, words
from tests.support.router import JSON
from tests.vllm.harness.process import fetch, free_port, running, wait_until

ABORTED_SHARE, WHOLE_SHARE = 0.05, 0.05
# Some clients are always between streams, or waiting for a whole reply.
CLIENTS_PER_STREAM = 1.25
PATIENCE_S = 120.0
KILLS, DOWN_S = 8, 2.0
# In shares of the run.
RENDERER_HANGS, RENDERER_IS_DEAD = (0.15, 0.25), (0.55, 0.7)
LEVEL_GROWTH = 0.05
MIB = 1 << 20
DIGITS = b"0123456789"
COUNTS = ("open_requests", "in_flight", "queued_requests", "queued_tokens", "body_bytes")
SYSTEM_PROMPTS = [words(300, f"rule{number}x") for number in range(20)]


class Sample(NamedTuple):
    progress: float
    streams: int
    resident_mib: float
    memo_mib: float


class Traffic:
    """Closed-loop clients that hold conversations, and check every reply."""

    def __init__(self, url: str, requests: int, stream_s: float) -> None:
        self.requests = requests
        self.sent = 0
        self.streams = 0  # that have had their first byte, and not their last
        self.outcomes: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        self.killed_at: defaultdict[str, list[float]] = defaultdict(list)
        self._url = url
        self._stream_s = stream_s

    async def run(self, clients: int) -> None:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
        ) as http:
            await asyncio.gather(*(self._converse(http, number) for number in range(clients)))

    async def _converse(self, http: aiohttp.ClientSession, number: int) -> None:
        chance = random.Random(number)
        await asyncio.sleep(chance.uniform(0, self._stream_s))
        while True:
            path, text = chance.choice(API_PATHS), chance.choice(SYSTEM_PROMPTS)
            for _ in range(chance.randint(1, 4)):
                if self.sent == self.requests:
                    return
                self.sent += 1
                text += " " + words(chance.randint(50, 250), f"r{self.sent}x")
                body = body_for(path, text, request_id=f"soak_{self.sent}")
                body["stream"] = chance.random() > WHOLE_SHARE
                body["metadata"] = {"seconds": self._stream_s * chance.uniform(0.5, 1.5)}
                if path in (CHAT, COMPLETIONS) and body["stream"]:
                    body["stream_options"] = {"include_usage": True}
                self.outcomes[await self._ask(http, path, body, chance)] += 1

    async def _ask(
        self, http: aiohttp.ClientSession, path: str, body: dict[str, Any], chance: random.Random
    ) -> str:
        leaves = chance.random() < ABORTED_SHARE
        data = json.dumps(body).encode()
        # From a millisecond to seconds, so that clients leave in every phase.
        patience_s = 10 ** chance.uniform(-3, 0.4) if leaves else PATIENCE_S
        upload = _stalling(data) if leaves and chance.random() < 0.1 else data
        try:
            async with asyncio.timeout(patience_s):
                sent_at = time.monotonic()
                async with http.post(self._url + path, data=upload, headers=JSON) as reply:
                    return await self._judge(reply, path, body, sent_at)
        except TimeoutError:
            return "aborted" if leaves else self._fail("no answer")
        except aiohttp.ClientError as error:
            return self._fail(type(error).__name__)

    async def _judge(
        self, reply: aiohttp.ClientResponse, path: str, body: dict[str, Any], sent_at: float
    ) -> str:
        if reply.status != 200:
            return self._fail(f"{reply.status} {(await reply.text())[:200]}")
        self.streams += body["stream"]
        try:
            content = await reply.read()
        except aiohttp.ClientPayloadError:
            kills = self.killed_at[reply.headers["x-warmroute-backend"]]
            was_killed = body["stream"] and any(at > sent_at for at in kills)
            return "cut by a kill" if was_killed else self._fail("cut without a kill")
        finally:
            self.streams -= body["stream"]
        name = body["request_id"]
        if body["stream"]:
            # The usage figures are the engine's to choose.
            expected = b"".join(stream_for(path, name, 0, 0)).translate(None, DIGITS)
            is_right = content.translate(None, DIGITS) == expected
        else:
            is_right = "usage" in json.loads(content)
        return "complete" if is_right and f'"{name}"'.encode() in content else self._fail("wrong")

    def _fail(self, cause: str) -> str:
        self.failures[cause] += 1
        return "failed"

    async def reach(self, progress: float) -> None:
        while self.sent < progress * self.requests:
            await asyncio.sleep(0.05)


async def _stalling(data: bytes) -> AsyncIterator[bytes]:
    yield data[:100]
    await asyncio.Event().wait()


def engine(logs: Path, *flags: str) -> Program:
    ports = [str(free_port()) for _ in range(3)]
    return Program([sys.executable, "-m", "bench.soak_engine", *ports, *flags], int(ports[0]), logs)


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
                memo = (await reply.text()).partition("\nwarmroute_memo_bytes ")[2].split()[0]
            last = Sample(
                progress, streams, pages * resource.getpagesize() / MIB, float(memo) / MIB
            )
            samples.append(last)
            if len(samples) % 20 == 0:
                line = (
                    f"{traffic.sent:,} sent, {streams:,} streams, {traffic.failures.total()} failed"
                )
                click.echo(
                    f"{line}, {last.resident_mib:.0f} MiB, memo {last.memo_mib:.0f}", err=True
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


def by_fifth(samples: Sequence[Sample], name: str) -> list[float]:
    """The median in each fifth of the run."""
    return [
        statistics.median(
            [getattr(one, name) for one in samples if int(one.progress * 5) == fifth] or [math.nan]
        )
        for fifth in range(5)
    ]


def findings(
    traffic: Traffic,
    samples: Sequence[Sample],
    streams: int,
    router: Warmroute,
    backends: Sequence[Program],
) -> list[tuple[str, str, bool]]:
    """Each with its value, and whether that is as it must be. Each fault must have happened."""
    left = counts_left(router, backends)
    open_streams = statistics.median(sample.streams for sample in samples)
    resident, memo = (by_fifth(samples, name) for name in ("resident_mib", "memo_mib"))
    # The memo grows to a bound of its own, and how soon depends on the time left for renders.
    growth_mib = max(resident[at] - resident[2] - (memo[at] - memo[2]) for at in (3, 4))
    counted = {
        "Aborted by the client": traffic.outcomes["aborted"],
        "Streams cut by a kill": traffic.outcomes["cut by a kill"],
        "Retries": router.metric("warmroute_retries_total"),
        "Renders that failed": router.metric("warmroute_render_fallbacks_total")
        + router.metric("warmroute_background_renders_total", outcome="failed"),
        "Event gaps": router.metric("warmroute_event_gaps_total"),
        "Event batches lost for good": router.metric("warmroute_event_batches_lost_total"),
        "Exact predictions checked": router.metric(
            "warmroute_predictions_checked_total", basis="exact"
        ),
    }
    exact = router.metric("warmroute_exact_prediction_ratio")
    mismatches = {
        cause: round(count)
        for cause in CAUSES
        if (count := router.metric("warmroute_prediction_mismatches_total", cause=cause))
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
        ("Of those, right", f"{exact:.1%}", True),
        ("Mismatches of any basis", str(mismatches), True),
        ("Counts not at zero", str(left or "none"), not left),
        ("Errors in the log", str(errors[:3] or 0), not errors),
        (
            "Resident MiB, by fifth",
            ", ".join(f"{mib:.0f}" for mib in resident),
            growth_mib <= LEVEL_GROWTH * resident[2],
        ),
        ("Layout memo, MiB", ", ".join(f"{mib:.0f}" for mib in memo), True),
    ]


@click.command()
@click.option("--requests", default=100_000, show_default=True, type=click.IntRange(min=1000))
@click.option("--streams", default=2000, show_default=True, type=click.IntRange(min=1))
@click.option("--stream-seconds", default=6.0, show_default=True, type=click.FloatRange(min=0.1))
def main(requests: int, streams: int, stream_seconds: float) -> None:
    """Soak the router in faults, and exit with 1 unless it holds. Linux only.

    Memory levels off once the engines' caches are full, so a short run fails that check.
    """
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
            traffic = Traffic(router.url, requests, stream_seconds)
            samples = uvloop.run(drive(traffic, clients, router, backends, renderer))
            rows = findings(traffic, samples, streams, router, backends)
        for name, value, is_good in rows:
            click.echo(f"{name:30}{value}{'' if is_good else '    <- FAILED'}")
        if not all(is_good for _, _, is_good in rows):
            raise click.ClickException(f"The soak failed. The servers' logs are in {logs}")


if __name__ == "__main__":
    main()
