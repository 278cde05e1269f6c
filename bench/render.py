"""What render costs, and how much of it requests wait for. bench/README.md has the method."""

import asyncio
import itertools
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import aiohttp
import click
import msgspec
import uvloop

from bench.rig.probe import health_prober
from bench.rig.report import percentile, print_table, progress
from bench.rig.servers import (
    BenchmarkError,
    Warmroute,
    log_folder,
    real_engines,
    simulated_engines,
    urls,
)
from bench.rig.traffic import Traffic
from router.engines.vllm import parse_layout
from router.protocol.apis import CHAT, MESSAGES, RESPONSES, Api
from router.protocol.prompt import Layout
from router.tools.loadtest.client import Sample, open_session, send
from router.tools.loadtest.images import ImageMaker, serve_images
from router.tools.loadtest.plan import Rate
from router.tools.loadtest.words import words
from router.tools.loadtest.workloads import Synthetic
from tests.vllm.harness.models import VISION
from tests.vllm.harness.process import Server, running

Json = dict[str, Any]

MODES = ("auto", "always")
NO_TENSORS = {"return_mm_kwargs": False, "mm_payload": "none"}
REAL_CACHE_TOKENS = 65_536
CONVERSATIONS, TURNS, TURN_WORDS = 4, 8, 40
# Lets a render behind one request end before the next is timed.
PAUSE_S = 0.3
BURST_S, BURSTS = 3.0, 2
SIMULATED_ENGINES, SIMULATED_CACHE_TOKENS = 4, 65_536
MULTI_TURN = (
    Traffic(Synthetic("chat"), Rate(50), 16, warmup_s=5, duration_s=20),
    Traffic(Synthetic("agents"), Rate(30), 16, warmup_s=5, duration_s=20),
)


@asynccontextmanager
async def _media() -> AsyncIterator[tuple[aiohttp.ClientSession, str]]:
    async with open_session(None) as session, serve_images(ImageMaker(1920, 1080)) as media_url:
        yield session, media_url


def _new_words() -> str:
    return words(secrets.token_hex(8), TURN_WORDS)


def _opening(api: Api, media_url: str) -> Json:
    """A request about four new images."""
    images = [f"{media_url}/{secrets.token_hex(8)}.jpg" for _ in range(4)]
    content: list[Json]
    if api is RESPONSES:
        content = [{"type": "input_image", "image_url": url, "detail": "auto"} for url in images]
    elif api is MESSAGES:
        content = [{"type": "image", "source": {"type": "url", "url": url}} for url in images]
    else:
        content = [{"type": "image_url", "image_url": {"url": url}} for url in images]
    content.append({"type": "input_text" if api is RESPONSES else "text", "text": _new_words()})
    limit = "max_output_tokens" if api is RESPONSES else "max_tokens"
    messages = [{"role": "user", "content": content}]
    return {"model": VISION.name, api.prompt_field: messages, limit: 1}


def _next_turn(body: Json) -> Json:
    added = [{"role": role, "content": _new_words()} for role in ("assistant", "user")]
    return body | {"messages": [*body["messages"], *added]}


async def _render(
    session: aiohttp.ClientSession, url: str, api: Api, body: Json
) -> tuple[float, bytes]:
    began = time.perf_counter()
    async with session.post(f"{url}{api.path}/render", json=body, raise_for_status=True) as reply:
        rendered = await reply.read()
    return time.perf_counter() - began, rendered


async def _ask(session: aiohttp.ClientSession, url: str, body: Json) -> Sample:
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    sample = await send(session, url + CHAT.path, msgspec.json.encode(streamed), 120)
    if sample.error:
        raise BenchmarkError(f"{url}: {sample.error}: {sample.detail}")
    return sample


class _Delays:
    """Each request through a router is paired with its like, sent straight to the holder."""

    def __init__(self, session: aiohttp.ClientSession, routers: dict[str, Warmroute]) -> None:
        self._session = session
        self._routers = routers
        self._orders = itertools.cycle(itertools.permutations(("direct", *MODES)))
        self._render_s: list[float] = []
        self._paired_s: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
        self._own_s: defaultdict[tuple[str, str], list[float]] = defaultdict(list)

    async def converse(self, body: Json, turns: int) -> None:
        holder = (await _ask(self._session, self._routers["auto"].url, body)).backend
        assert holder is not None
        await _render(self._session, holder, CHAT, body | NO_TENSORS)
        for _ in range(turns):
            await self._compare("Repeat", holder, dict.fromkeys(("direct", *MODES), body))
            bodies = {way: _next_turn(body) for way in ("direct", *MODES)}
            await self._compare("Follow-up turn", holder, bodies)
            body = bodies["auto"]
            self._render_s.append(
                (await _render(self._session, holder, CHAT, body | NO_TENSORS))[0]
            )

    async def _compare(self, kind: str, holder: str, bodies: dict[str, Json]) -> None:
        ttft_s = {}
        for way in next(self._orders):
            router = self._routers.get(way)
            before_s = router.metric("warmroute_router_delay_seconds_sum") if router else 0
            await asyncio.sleep(PAUSE_S)
            sample = await _ask(self._session, router.url if router else holder, bodies[way])
            ttft_s[way] = sample.ttft_s
            if router:
                delay_s = router.metric("warmroute_router_delay_seconds_sum") - before_s
                self._own_s[kind, way].append(delay_s)
        for mode in MODES:
            self._paired_s[kind, mode].append(ttft_s[mode] - ttft_s["direct"])

    def report(self) -> None:
        render_s, rows = median(self._render_s), []
        for (kind, mode), paired_s in self._paired_s.items():
            low_s, middle_s, high_s = quantiles(paired_s)
            own_s = median(self._own_s[kind, mode])
            paired = f"{1000 * middle_s:.1f} ms ({1000 * low_s:.1f} to {1000 * high_s:.1f})"
            own = f"{1000 * own_s:.2f} ms ({own_s / render_s:.1%})"
            rows.append([kind, f"`{mode}`", paired, f"{middle_s / render_s:.1%}", own])
        print(f"One render: {1000 * render_s:.0f} ms. Pairs a row: {len(self._render_s)}.\n")
        header = ["Request", "`render.mode`", "TTFT added, p50 (quartiles)", "Of one render"]
        print_table([*header, "By the router's own metric"], rows)


def delay(engines: Sequence[Server], logs: Path, scale: float) -> None:
    routers = {
        mode: Warmroute(urls(engines), logs, variables={"WARMROUTE_RENDER_MODE": mode})
        for mode in MODES
    }

    async def measure() -> None:
        async with _media() as (session, media_url):
            delays = _Delays(session, routers)
            for number in range(max(1, round(CONVERSATIONS * scale))):
                progress(f"conversation {number + 1}")
                await delays.converse(_opening(CHAT, media_url), max(2, round(TURNS * scale)))
            delays.report()

    with running(*routers.values()):
        uvloop.run(measure())


def _same(first: Layout, second: Layout) -> bool:
    return len(first.media) == 4 and (first.tokens, first.media) == (second.tokens, second.media)


async def flag(url: str, scale: float) -> None:
    rows = []
    async with _media() as (session, media_url), health_prober(url) as probe:
        for api in (CHAT, MESSAGES, RESPONSES):
            body = _opening(api, media_url)
            bodies = {"with tensors": body, "without": body | NO_TENSORS}
            replies = {way: (await _render(session, url, api, bodies[way]))[1] for way in bodies}
            if not _same(*map(parse_layout, replies.values())):
                raise BenchmarkError(f"{api.path}/render gives another layout without tensors")
            render_s: dict[str, list[float]] = {way: [] for way in bodies}
            health_s: dict[str, list[float]] = {way: [] for way in bodies}
            for way in [*bodies] * BURSTS:
                probes = probe(BURST_S * scale)
                while not probes.done():
                    render_s[way].append((await _render(session, url, api, bodies[way]))[0])
                health_s[way] += await probes
            render_ms = {way: 1000 * median(render_s[way]) for way in bodies}
            cells = (
                [f"{len(replies[way]) / 1e6:.2f}" for way in bodies],
                [f"{render_ms[way]:.0f}" for way in bodies],
                [f"{1000 * percentile(health_s[way], 0.99):.1f}" for way in bodies],
            )
            rows.append([api.name, *map(" → ".join, cells)])
    print_table(["API", "Reply, MB", "Render p50, ms", "Engine's `/health` p99, ms"], rows)


def waits(logs: Path, scale: float) -> None:
    rows = []
    for number, traffic in enumerate(MULTI_TURN):
        name, hit_rates, waited = traffic.workload.name, {}, {}
        for mode in reversed(MODES) if number % 2 else MODES:
            with simulated_engines(SIMULATED_ENGINES, SIMULATED_CACHE_TOKENS, logs) as engines:
                router = Warmroute(urls(engines), logs, variables={"WARMROUTE_RENDER_MODE": mode})
                with running(router):
                    hit_rates[mode] = traffic.send(mode, router.url, "simulated", scale).hit_rate
                    progress(f"  layouts: {router.layouts()}")
                    waited[mode] = router.waited_share()
        rows.append([name, f"{waited['auto']:.1%}", *(f"{hit_rates[m]:.1%}" for m in MODES)])
    print_table(["Workload", "Waited for a render", "Hit rate, `auto`", "Hit rate, `always`"], rows)


PARTS = ("flag", "delay", "waits")


@click.command(context_settings={"show_default": True})
@click.option("--part", "parts", multiple=True, type=click.Choice(PARTS), default=PARTS)
@click.option("--time-scale", default=1.0, type=click.FloatRange(0.1), help="Shortens each part.")
def main(parts: Sequence[str], time_scale: float) -> None:
    """Measure render."""
    with log_folder() as logs:
        if {"flag", "delay"} & set(parts):
            with real_engines(REAL_CACHE_TOKENS, logs) as engines:
                if "flag" in parts:
                    uvloop.run(flag(engines[0].url, time_scale))
                if "delay" in parts:
                    delay(engines, logs, time_scale)
        if "waits" in parts:
            waits(logs, time_scale)


if __name__ == "__main__":
    main()
