"""What one awkward body costs: memory for its size, and time of the event loop.

Each body goes to a new router. Memory is the rise of the peak resident size of the router and its
workers. The loop's CPU time for the whole request is an upper bound on any one stall, and unlike
the wait for /health it does not depend on what else the machine runs.
"""

import argparse
import asyncio
import io
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import aiohttp

from bench.rig.probe import health_prober
from bench.rig.report import print_table
from bench.rig.servers import BenchmarkError, Warmroute, log_folder
from bench.rig.stub import Stub
from router.protocol.apis import CHAT, COMPLETIONS
from tests.vllm.harness.process import running

MB = 1_000_000
PROBE_S = 1.0
IMAGE = b'{"content":[{"uuid":"u","video_url":"data:video/mp4;base64,%s"}]}'
EDITING = {"WARMROUTE_TENANTS": "{a: {api_key: a}}", "WARMROUTE_FRONTEND_DECODING": "true"}


def listing(item: bytes, field: bytes = b"messages") -> Callable[[int], bytes]:
    return lambda size: b'{"%s":[%s]}' % (field, b",".join([item] * (size // (len(item) + 1))))


def with_keys(size: int) -> bytes:
    return b"{%s}" % b",".join(b'"%x":0' % number for number in range(size // 9))


SHAPES: dict[str, Callable[[int], bytes]] = {
    "empty objects": listing(b"{}"),
    "empty strings": listing(b'""'),
    "short strings": listing(b'"a string of some twenty bytes"'),
    "keys": with_keys,
    "lists 500 deep": listing(b"[" * 500 + b"]" * 500),
    "NaN": listing(b"NaN"),
    "half pairs": lambda size: b'{"messages":"%s"}' % (b"\\ud800" * (size // 6)),
    "token ids": listing(b"3000", b"prompt"),
    "one-digit ids": listing(b"1", b"prompt"),
    "short messages": listing(
        b'{"role":"user","content":"Name an image format, and one use of it."}'
    ),
    "wide text": lambda size: b'{"top_p":NaN,"messages":"\xf0\x9f\x98\x80%s"}' % (b"a" * size),
    "a wide batch": lambda size: b'{"prompt":["\xf0\x9f\x98\x80%s"]}' % (b"a" * size),
    "a video": lambda size: b'{"messages":[%s]}' % (IMAGE % (b"AAA\\/" * (size // 5))),
}


class Sink(Stub):
    """Takes any body, and renders none."""

    def reply(self, path: bytes, body: bytes, transport: asyncio.Transport) -> bytes:
        if not body:
            return super().reply(path, body, transport)
        return super().reply(b"" if path.endswith(b"/render") else b"/health", b"", transport)


def family(pid: int) -> list[Path]:
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [Path(f"/proc/{one}") for one in (pid, *children)]


def peak_bytes(process: Path) -> int:
    return 1024 * int((process / "status").read_text().partition("VmHWM:")[2].split()[0])


def cpu_s(process: Path) -> float:
    return int((process / "schedstat").read_text().split()[0]) / 1e9


async def measure(router: Warmroute, body: bytes) -> list[str]:
    async with (
        aiohttp.ClientSession(router.url, headers={"x-api-key": "a"}) as session,
        health_prober(router.url) as probe,
    ):

        async def post(data: bytes) -> int:
            path = (COMPLETIONS if data.startswith(b'{"prompt"') else CHAT).path
            async with session.post(path, data=io.BytesIO(data)) as reply:
                if reply.status not in (200, 413):
                    raise BenchmarkError(f"{reply.status}: {await reply.text()}")
                return reply.status

        await post(listing(b"{}")(20_000))  # starts a worker, whose own size is no body's doing
        processes = family(router.pid)
        for process in processes:
            (process / "clear_refs").write_text("5")  # resets the peak
        bytes_before = sum(map(peak_bytes, processes))
        cpu_before = list(map(cpu_s, processes))
        status = await post(body)
        loop_s, *workers_s = (cpu_s(one) - s for one, s in zip(processes, cpu_before, strict=True))
        ratio = (sum(map(peak_bytes, processes)) - bytes_before) / len(body)
        waits = probe(PROBE_S)
        while not waits.done():
            await post(body)
        times_s = loop_s, max(await waits), sum(workers_s)
        return [str(status), f"{ratio:.1f}x", *(f"{1000 * one:.0f} ms" for one in times_s)]


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--shape", choices=SHAPES, nargs="+", default=list(SHAPES))
    parser.add_argument("--edits", action="store_true", help="with a tenant and frontend decoding")
    options, rows = parser.parse_args(), []
    async with Sink() as backend:
        for megabytes, name in ((n, name) for n in options.megabytes for name in options.shape):
            with log_folder() as logs, ExitStack() as stack:
                router = Warmroute([backend.url], logs, variables=EDITING if options.edits else {})
                await asyncio.to_thread(stack.enter_context, running(router))
                figures = await measure(router, SHAPES[name](megabytes * MB))
                rows.append([f"{megabytes} MB of {name}", *figures])
    print_table(["Body", "Status", "Memory", "Loop's CPU", "Slowest /health", "Worker's CPU"], rows)


if __name__ == "__main__":
    asyncio.run(main())
