"""What a large fleet costs the router when idle, and for requests that concern every backend."""

import argparse
import asyncio
import time
from contextlib import AsyncExitStack

import aiohttp
import msgspec

from bench.rig.report import print_table
from bench.rig.servers import BenchmarkError, Warmroute, log_folder
from bench.rig.stub import MODEL, Stub
from router.protocol.apis import CHAT
from tests.vllm.harness.process import running

ROUNDS = 50


class WithAdapters(Stub):
    def __init__(self, adapters: int) -> None:
        super().__init__()
        cards = [{"id": f"adapter-{n}", "root": f"/{n}", "parent": MODEL} for n in range(adapters)]
        listing = {"object": "list", "data": [{"id": MODEL, "root": MODEL}, *cards]}
        self._pages[b"/v1/models"] = msgspec.json.encode(listing)

    def reply(self, path: bytes, body: bytes, transport: asyncio.Transport) -> bytes:
        """Every request here names a model that it lacks."""
        return super().reply(b"" if body else path, b"", transport)


async def measure(router: Warmroute, idle_s: float) -> list[list[str]]:
    def cpu_s_since(start: tuple[float, float]) -> tuple[float, float]:
        return router.cpu_seconds() - start[0], time.monotonic() - start[1]

    start = router.cpu_seconds(), time.monotonic()
    await asyncio.sleep(idle_s)
    used_s, passed_s = cpu_s_since(start)
    idle_share = used_s / passed_s
    rows = [["Idle", f"{idle_share:.1%} of a core"]]
    async with aiohttp.ClientSession() as http:
        for name, method, path, body, status in (
            ("A misspelt model", "POST", CHAT.path, {"model": "typo", "messages": []}, 404),
            ("`GET /v1/models`", "GET", "/v1/models", None, 200),
        ):
            start = router.cpu_seconds(), time.monotonic()
            for _ in range(ROUNDS):
                async with http.request(method, router.url + path, json=body) as reply:
                    await reply.read()
                    if reply.status != status:
                        raise BenchmarkError(f"{name} got {reply.status}")
            used_s, passed_s = cpu_s_since(start)
            each_ms = 1000 * (used_s - idle_share * passed_s) / ROUNDS
            rows.append([name, f"{each_ms:.1f} ms of CPU, in {1000 * passed_s / ROUNDS:.0f} ms"])
    return rows


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", type=int, default=80)
    parser.add_argument("--adapters", type=int, default=100)
    parser.add_argument("--idle-seconds", type=float, default=20)
    options = parser.parse_args()
    async with AsyncExitStack() as stack:
        stubs = [WithAdapters(options.adapters) for _ in range(options.backends)]
        urls = [(await stack.enter_async_context(stub)).url for stub in stubs]
        router = Warmroute(urls, stack.enter_context(log_folder()))
        await asyncio.to_thread(stack.enter_context, running(router))
        rows = await measure(router, options.idle_seconds)
    print_table([f"{options.backends} backends, {options.adapters} adapters each", "Cost"], rows)


if __name__ == "__main__":
    asyncio.run(main())
