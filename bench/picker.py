"""The endpoint picker behind Envoy: its delay before the first token, and its picks on one core.

The picker has one core. Envoy, the client and two stub backends share another.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import click
import uvloop
from yarl import URL

from bench.rig.report import percentile, print_table, progress
from bench.rig.servers import BenchmarkError, Warmroute, log_folder
from bench.rig.stub import MODEL, NAME_BYTES, Stub
from tests.vllm.harness.envoy import Envoy
from tests.vllm.harness.process import free_port

SIZES = {"2kB": 2_000, "32kB": 32_000, "400kB": 400_000}
# The prompts must fit one stub's cache, or the rate would be that of reading KV events.
PROMPTS = 8
CONNECTIONS, WARMUP_REQUESTS, WARMUP_S = 32, 50, 1.0


class Client:
    """One conversation on one connection. It repeats its request, so the layout is remembered."""

    def __init__(self, url: str, number: int, size: int, stream: bool) -> None:
        self.replies = 0
        self.port = URL(url).port
        self._name = b"%0*d" % (NAME_BYTES, number)
        text, flag = (self._name + b" word" * size)[:size], b'"stream":true,' * stream
        body = b'{"model":"%b",%b"messages":[{"role":"user","content":"%b"}]}'
        body %= MODEL.encode(), flag, text
        head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: gateway\r\nContent-Length: %d\r\n"
        self._request = head % len(body) + b"Content-Type: application/json\r\n\r\n" + body

    async def __aenter__(self) -> "Client":
        self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self.port)
        return self

    async def __aexit__(self, *error: object) -> None:
        self._writer.transport.abort()

    async def _send(self, is_picked: bool) -> None:
        self._writer.write(self._request)
        head = await self._reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200") or (b"x-warmroute-backend" in head) != is_picked:
            raise BenchmarkError(f"a request failed: {head!r}")

    async def first_token_s(self, backends: Sequence[Stub], is_picked: bool) -> float:
        began = time.perf_counter()
        await self._send(is_picked)
        await self._reader.readuntil(b"}\n\n")
        seconds = time.perf_counter() - began
        (source,) = (one for one in backends if self._name in one.streams)
        transport, ending = source.streams.pop(self._name)
        transport.write(ending)
        await self._reader.readuntil(b"\r\n0\r\n\r\n")
        return seconds

    async def ask_forever(self) -> None:
        while True:
            await self._send(True)
            await self._reader.readuntil(b"\r\n0\r\n\r\n")
            self.replies += 1


@contextlib.asynccontextmanager
async def _fleet(
    core: int, tls: bool, logs: Path
) -> AsyncIterator[tuple[Warmroute, Envoy, Envoy, list[Stub]]]:
    """The picker, an Envoy that asks it and one that does not, and their backends."""
    async with Stub() as first, Stub() as second, contextlib.AsyncExitStack() as stack:
        backends, port = [first, second], free_port()
        flags = (f"--picker-port={port}", "--picker-tls" if tls else "--no-picker-tls")
        picker = Warmroute([one.url for one in backends], logs, *flags, core=core)
        asking = Envoy(backends, port, logs / "asking.log", tls=tls, checks_health=False)
        plain = Envoy(backends, None, logs / "plain.log")
        for server in (picker, asking, plain):
            stack.callback(server.kill)
            server.start()
            await asyncio.to_thread(server.wait_ready, 60)
        progress(f"the picker has pid {picker.pid}")
        yield picker, asking, plain, backends


async def _delays(
    asking: Envoy, plain: Envoy, backends: list[Stub], size: int, count: int
) -> list[str]:
    """One request at a time, through each Envoy in turn."""
    without, with_picker = [], []
    async with (
        Client(plain.url, size, size, True) as a,
        Client(asking.url, size + 1, size, True) as b,
    ):
        for _ in range(WARMUP_REQUESTS + count):
            without.append(await a.first_token_s(backends, False))
            with_picker.append(await b.first_token_s(backends, True))
            await asyncio.sleep(0.002)  # until the stream's end has been dealt with
    medians, tails = (
        [percentile(times[WARMUP_REQUESTS:], share) for times in (without, with_picker)]
        for share in (0.5, 0.99)
    )
    figures = (*medians, medians[1] - medians[0], tails[1] - tails[0])
    return [f"{1000 * seconds:.2f} ms" for seconds in figures]


async def _rate(picker: Warmroute, url: str, size: int, seconds: float) -> list[str]:
    def now() -> tuple[float, float, float]:
        return sum(one.replies for one in clients), time.monotonic(), picker.cpu_seconds()

    async with contextlib.AsyncExitStack() as stack:
        clients = [
            await stack.enter_async_context(Client(url, size + 2 + number % PROMPTS, size, False))
            for number in range(CONNECTIONS)
        ]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(client.ask_forever()) for client in clients]
            await asyncio.sleep(WARMUP_S)
            before = now()
            await asyncio.sleep(seconds)
            picks, wall_s, cpu_s = (last - first for first, last in zip(before, now(), strict=True))
            for task in tasks:
                task.cancel()
    return [f"{picks / wall_s:,.0f} ({cpu_s / wall_s:.0%})", f"{1000 * cpu_s / picks:.2f} ms"]


async def _measure(
    case: str, core: int, tls: bool, count: int, seconds: float, logs: Path
) -> list[str]:
    async with _fleet(core, tls, logs) as (picker, asking, plain, backends):
        delays = await _delays(asking, plain, backends, SIZES[case], count)
        return [case, *delays, *await _rate(picker, asking.url, SIZES[case], seconds)]


@click.command(context_settings={"show_default": True})
@click.option(
    "--case", "cases", multiple=True, type=click.Choice(tuple(SIZES)), default=tuple(SIZES)
)
@click.option("--requests", default=1000, type=click.IntRange(1), help="For the delay.")
@click.option("--seconds", default=5.0, type=click.FloatRange(0.1), help="For the rate.")
@click.option("--tls/--no-tls", default=True)
def main(cases: Sequence[str], requests: int, seconds: float, tls: bool) -> None:
    """Measure the endpoint picker."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise click.UsageError("this needs two cores")
    os.sched_setaffinity(0, {cores[0]})
    with log_folder() as logs:
        rows = [uvloop.run(_measure(x, cores[-1], tls, requests, seconds, logs)) for x in cases]
    delays = ["First token, Envoy alone", "With the picker", "Added, p50", "Added, p99"]
    print_table(["Body", *delays, "Picks a second (core busy)", "CPU for each"], rows)


if __name__ == "__main__":
    main()
