"""What frontend decoding saves a repeated request. bench/README.md has the method."""

import asyncio
import io
import itertools
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from statistics import median, quantiles

import aiohttp
import click
import msgspec
import uvloop
from aiohttp import web
from PIL import Image

from bench.rig.report import print_table, progress
from bench.rig.servers import BenchmarkError, Warmroute, log_folder
from router.protocol.apis import CHAT
from router.tools.loadtest.client import Sample, open_session, send
from router.tools.loadtest.images import ImageMaker
from tests.vllm.harness.engines import Engine
from tests.vllm.harness.models import VISION
from tests.vllm.harness.process import running

FORMATS = ("PNG", "JPEG")
IMAGES = 4
ENGINE_FLAGS = ("--max-model-len=16384", "--kv-cache-memory-bytes=256M")
WARM_UPS = 2
# Lets what follows one reply end before the next request is timed.
PAUSE_S = 0.05


def _files() -> dict[str, bytes]:
    """No two have the same pixels, since the router would take them for one."""
    maker, files = ImageMaker(1920, 1080), {}
    for number in range(IMAGES):
        files[f"{number}.JPEG"] = maker.jpeg(f"{number}.JPEG")
        png = io.BytesIO()
        Image.open(io.BytesIO(maker.jpeg(f"{number}.PNG"))).save(png, "PNG", compress_level=3)
        files[f"{number}.PNG"] = png.getvalue()
    return files


@asynccontextmanager
async def _hosted(files: dict[str, bytes], fetches: Counter[str]) -> AsyncIterator[str]:
    async def image(request: web.Request) -> web.Response:
        name = request.match_info["name"]
        fetches[name] += 1
        return web.Response(body=files[name], headers={"Cache-Control": "max-age=3600"})

    app = web.Application()
    app.router.add_get("/{name}", image)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def _body(urls: list[str]) -> bytes:
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    question = {"type": "text", "text": "How do these differ?"}
    messages = [{"role": "user", "content": [*content, question]}]
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    request = {"model": VISION.name, "messages": messages, "max_tokens": 1, "temperature": 0}
    return msgspec.json.encode(request | streamed)


async def _ask(session: aiohttp.ClientSession, url: str, body: bytes) -> Sample:
    await asyncio.sleep(PAUSE_S)
    sample = await send(session, url + CHAT.path, body, 120)
    if sample.error:
        raise BenchmarkError(f"{url}: {sample.error}: {sample.detail}")
    return sample


def _spread(seconds: list[float]) -> str:
    low, middle, high = (1000 * value for value in quantiles(seconds))
    return f"{middle:.0f} ms ({low:.0f} to {high:.0f})"


async def _compare(
    session: aiohttp.ClientSession, ways: dict[str, str], body: bytes, fetches: Counter, pairs: int
) -> list[str]:
    for url in [*ways.values()] * WARM_UPS:
        await _ask(session, url, body)
    ttft_s: dict[str, list[float]] = {way: [] for way in ways}
    fetched: Counter[str] = Counter()
    tokens = set()
    for order in itertools.islice(itertools.cycle(itertools.permutations(ways)), pairs):
        for way in order:
            fetches.clear()
            sample = await _ask(session, ways[way], body)
            ttft_s[way].append(sample.ttft_s)
            fetched[way] += fetches.total()
            tokens.add((sample.prompt_tokens, sample.cached_tokens))
    progress(f"  prompt and cached tokens: {tokens}")
    if len(tokens) > 1 or not all(cached for _, cached in tokens):
        raise BenchmarkError("the requests were not all equally warm")
    return [
        *(_spread(ttft_s[way]) for way in ways),
        f"{median(ttft_s['router']) / median(ttft_s['direct']):.2f}",
        " → ".join(f"{fetched[way] / pairs:g}" for way in ways),
    ]


async def measure(engine_url: str, router_url: str, pairs: int) -> None:
    files, rows = _files(), []
    fetches: Counter[str] = Counter()
    ways = {"direct": engine_url, "router": router_url}
    async with open_session(None) as session, _hosted(files, fetches) as host:
        for file_format in FORMATS:
            progress(file_format)
            names = [name for name in files if name.endswith(file_format)]
            body = _body([f"{host}/{name}" for name in names])
            size = f"{sum(len(files[name]) for name in names) / IMAGES / 1e6:.1f} MB"
            rows.append([file_format, size, *await _compare(session, ways, body, fetches, pairs)])
    header = ["Images", "Each", "Direct, p50 (quartiles)", "Through the router", "Ratio"]
    print_table([*header, "Fetches a request"], rows)


@click.command(context_settings={"show_default": True})
@click.option("--pairs", default=30, type=click.IntRange(2), help="Timed, for each file format.")
def main(pairs: int) -> None:
    """Time a repeated request with four 1080p images, direct and through the router."""
    with log_folder() as logs:
        engine = Engine(VISION, logs / "vllm.log", *ENGINE_FLAGS)
        router = Warmroute(
            [engine.url], logs, "--frontend-decoding", "--allow-media-host=127.0.0.1"
        )
        with running(engine), running(router):
            uvloop.run(measure(engine.url, router.url, pairs))


if __name__ == "__main__":
    main()
