"""An endless supply of distinct JPEGs, and the server from which engines fetch them.

Encoding a 1080p picture for each request would make the tester the bottleneck. But the stretches
between a JPEG's restart markers decode independently. So a few pictures are encoded once, and an
image takes each stretch from one of them: new bytes and new pixels for the price of a copy.
"""

import contextlib
import hashlib
import io
import math
import re
from collections.abc import AsyncIterator
from random import Random

from aiohttp import web
from PIL import Image
from yarl import URL

from router.tools.loadtest.errors import BenchError

_PICTURES = 4
_STRETCHES = 64
_BLOCK_PIXELS = 16
_BEFORE_RESTART_MARKER = re.compile(rb"(?=\xff[\xd0-\xd7])")


class ImageMaker:
    def __init__(self, width: int, height: int) -> None:
        pictures = [_encode_picture(width, height, Random(seed)) for seed in range(_PICTURES)]
        self._stretches = list(zip(*map(_BEFORE_RESTART_MARKER.split, pictures), strict=True))

    def jpeg(self, key: str) -> bytes:
        picks = hashlib.shake_128(key.encode()).digest(len(self._stretches))
        return b"".join(
            choices[pick % _PICTURES] for choices, pick in zip(self._stretches, picks, strict=True)
        )


def _encode_picture(width: int, height: int, random: Random) -> bytes:
    """Broad colour with fine grain, which compresses about as well as a photograph."""

    def noise(grain: int) -> Image.Image:
        size = (width // grain + 1, height // grain + 1)
        small = Image.frombytes("RGB", size, random.randbytes(3 * size[0] * size[1]))
        return small.resize((width, height), Image.Resampling.BILINEAR)

    blocks = math.ceil(width / _BLOCK_PIXELS) * math.ceil(height / _BLOCK_PIXELS)
    encoded = io.BytesIO()
    Image.blend(noise(120), noise(2), 0.15).save(
        encoded, "JPEG", quality=85, restart_marker_blocks=max(1, blocks // _STRETCHES)
    )
    return encoded.getvalue()


@contextlib.asynccontextmanager
async def serve_images(maker: ImageMaker, media_url: str | None = None) -> AsyncIterator[str]:
    """Yields the URL under which `<key>.jpg` is served: `media_url`, or a free loopback port."""

    async def image(request: web.Request) -> web.Response:
        return web.Response(body=maker.jpeg(request.match_info["key"]), content_type="image/jpeg")

    url = URL(media_url or "http://127.0.0.1:0")
    # Any other name may be a NAT's or a container's name for this host, which cannot be bound.
    host = url.host if url.host in ("127.0.0.1", "localhost", "::1") else None
    app = web.Application()
    app.router.add_get(f"{url.path.rstrip('/')}/{{key}}.jpg", image)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, url.explicit_port).start()
        except OSError as error:
            raise BenchError(f"cannot serve images on port {url.port}: {error.strerror}") from error
        yield str(url.with_port(runner.addresses[0][1])).rstrip("/")
    finally:
        await runner.cleanup()
