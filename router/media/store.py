"""From a URL or base64 text to pixels with a name, doing as little as it can.

    URL ------- while HTTP's rules allow -------+
     | fetch                                    v
    file bytes ------- by digest ------------> uuid -> image
     ^ decode                                   ^
    base64 text ------ by digest ---------------+

A uuid comes only from decoded pixels, never from a URL. Every key includes the salt.
Loads pin nothing. Only a caller that gets its image does, so cancelling leaves nothing behind.
"""

import asyncio
import contextlib
import math
import time
import warnings
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from yarl import URL

from router.media import codec
from router.media.cache import Image, ImageCache, LruTable
from router.media.concurrency import SharedLoads, Workers, slot
from router.media.errors import TOO_BUSY, MediaError, check_file_size
from router.media.fetch import FETCH_TIMEOUT_S, Fetcher, read_url
from router.media.freshness import Freshness
from router.media.hosts import HostRules

__all__ = ["COUNTS", "Image", "MediaError", "MediaStore"]

MAX_PIXELS = 8192 * 8192
MAX_REDIRECTS = 5
MAX_DOWNLOADS = 32  # each counts until its file is decoded, which bounds the files in memory
MAX_INLINE_FILES = 8
MAX_CALLERS = 4096
MAX_IMAGES = 16_384
MAX_URLS = 16_384
MAX_DIGESTS = 65_536
MAX_KEPT_LOCATION_CHARACTERS = 2048
DECODE_THREADS = 2
HASH_THREADS = 2  # apart from those, so that a known image never waits behind a decode

COUNTS = (
    "fetched",  # files downloaded
    "revalidated",  # downloads saved by a 304
    "fresh",  # downloads saved without asking the host
    "decoded",  # files decoded
    "reused",  # decodes saved because the bytes were known
    "refused",  # fetches that the address guard stopped
    "failed",  # calls that ended in a MediaError, for any reason
)
_TOO_MANY_REDIRECTS = f"could not be fetched: it redirects more than {MAX_REDIRECTS} times"
_Decode = Callable[[Sequence[bytes], bytes], Awaitable[Image]]


class MediaStore:
    def __init__(self, allowed_hosts: Sequence[str], max_bytes: int) -> None:
        self.counts: Counter[str] = Counter(dict.fromkeys(COUNTS, 0))
        self._fetcher = Fetcher(HostRules(allowed_hosts), self.counts)
        # An image that could never fit is too large, which no retry would cure.
        self._max_pixels = min(MAX_PIXELS, (max_bytes - len(b"P6\n65535 65535\n255\n")) // 3)
        self._images = ImageCache(max_bytes, MAX_IMAGES)
        # What each URL last gave: an image's uuid, or a redirect.
        self._replies: LruTable[tuple[str | URL, Freshness]] = LruTable(MAX_URLS)
        self._uuids: LruTable[str] = LruTable(MAX_DIGESTS)
        self._loads: SharedLoads[Image] = SharedLoads()
        self._callers = 0
        self._downloads = asyncio.Semaphore(MAX_DOWNLOADS)
        self._inline_files = asyncio.Semaphore(MAX_INLINE_FILES)
        self._decoders = Workers(DECODE_THREADS, "media-decode")
        self._hashers = Workers(HASH_THREADS, "media-hash")
        # Pillow warns about odd files, and Python would print and remember each distinct text.
        warnings.filterwarnings("ignore", module=r"PIL\.")

    async def close(self) -> None:
        await self._loads.close()
        await self._fetcher.close()
        await self._decoders.close()
        await self._hashers.close()

    @property
    def size_bytes(self) -> int:
        return self._images.size_bytes

    def by_token(self, token: str) -> Image | None:
        return self._images.by_token.get(token)

    def take(self, token: str) -> Image | None:
        """The image, pinned until `release`, if it is still here."""
        image = self.by_token(token)
        return self._images.pin(image) if image else None

    def release(self, image: Image) -> None:
        """Once for each `acquire` that returned."""
        self._images.unpin(image)

    async def acquire(self, source: str | Sequence[bytes], salt: bytes) -> Image:
        """The image at a URL, or in base64 text that is cut anywhere, pinned until `release`."""
        self._callers += 1
        try:
            if self._callers > MAX_CALLERS:
                raise MediaError(TOO_BUSY, 429)
            if isinstance(source, str):
                url = read_url(source)
                image = await self._loads.run(_url_key(url, salt), lambda: self._fetch(url, salt))
            else:
                check_file_size(math.ceil(sum(map(len, source)) / 4) * 3 - 2)  # less its padding
                image = await self._load_once(b"base64", self._decode_base64, source, salt)
            return self._images.pin(image)
        except MediaError:
            self.counts["failed"] += 1
            raise
        finally:
            self._callers -= 1

    @contextlib.asynccontextmanager
    async def download(self, source: str) -> AsyncIterator[list[bytes]]:
        """The file at a URL, neither decoded nor kept. Raises MediaError."""
        try:
            url = read_url(source)
            async with slot(self._downloads):
                deadline = time.monotonic() + FETCH_TIMEOUT_S
                for _hop in range(MAX_REDIRECTS + 1):
                    content, _ = await self._fetcher.get(url, deadline)
                    if not isinstance(content, URL):
                        self.counts["fetched"] += 1
                        yield content or []
                        return
                    url = content
            raise MediaError(_TOO_MANY_REDIRECTS)
        except MediaError:
            self.counts["failed"] += 1
            raise

    async def _load_once(
        self, kind: bytes, decode: _Decode, data: Sequence[bytes], salt: bytes
    ) -> Image:
        """Decodes the data unless its image is here already, or on its way."""
        key = await self._hashers.run(codec.digest, kind, salt, data)
        if known := self._images.by_uuid.get(self._uuids.get(key) or ""):
            self.counts["reused"] += 1
            return known

        async def load() -> Image:
            image = await decode(data, salt)
            self._uuids.put(key, image.uuid)
            return image

        return await self._loads.run(key, load)

    async def _decode_base64(self, text: Sequence[bytes], salt: bytes) -> Image:
        async with slot(self._inline_files):
            file = await self._hashers.run(codec.from_base64, text)
            check_file_size(sum(map(len, file)))
            return await self._load_once(b"file", self._decode_file, file, salt)

    async def _decode_file(self, file: Sequence[bytes], salt: bytes) -> Image:
        if not any(file):
            raise MediaError("is empty")
        uuid, pixels = await self._decoders.run(codec.decode, file, salt, self._max_pixels)
        self.counts["decoded"] += 1
        return self._images.add(Image(uuid, pixels, self._hashers))

    async def _fetch(self, url: URL, salt: bytes) -> Image:
        """Each hop is cached on its own terms, so a redirect can move while its target stays."""
        load_key = _url_key(url, salt)
        deadline = None
        async with contextlib.AsyncExitStack() as stack:
            for _ in range(MAX_REDIRECTS + 1):
                found = self._recall_fresh(url, salt)
                if found is None:
                    if deadline is None:
                        await stack.enter_async_context(slot(self._downloads))
                        deadline = time.monotonic() + FETCH_TIMEOUT_S
                    found = await self._ask(url, salt, deadline, load_key)
                if isinstance(found, Image):
                    return found
                url = found
        raise MediaError(_TOO_MANY_REDIRECTS)

    def _recall_fresh(self, url: URL, salt: bytes) -> Image | URL | None:
        target, freshness = self._replies.get(_url_key(url, salt)) or ("", None)
        if not _is_fresh(freshness):
            return None
        if isinstance(target, URL):
            return target
        if image := self._images.by_uuid.get(target):
            self.counts["fresh"] += 1
        return image

    async def _ask(self, url: URL, salt: bytes, deadline: float, load_key: bytes) -> Image | URL:
        key = _url_key(url, salt)
        held, freshness = self._replies.get(key) or ("", None)
        images = self._images.by_uuid
        content, freshness = await self._fetcher.get(
            url, deadline, freshness if held in images else None
        )
        if content is None and held not in images:  # evicted while its host was asked
            content, freshness = await self._fetcher.get(url, deadline)
        self._replies.forget(key)
        if not _is_fresh(freshness):  # too old for a caller that comes from now on
            self._loads.stop_sharing(load_key, asyncio.current_task())
        if isinstance(content, URL):
            if freshness and len(str(content)) <= MAX_KEPT_LOCATION_CHARACTERS:
                self._replies.put(key, (content, freshness))
            return content
        self.counts["revalidated" if content is None else "fetched"] += 1
        if content is None:
            image = images[str(held)]
        else:
            image = await self._load_once(b"file", self._decode_file, content, salt)
        if freshness:
            self._replies.put(key, (image.uuid, freshness))
        return image


def _is_fresh(freshness: Freshness | None) -> bool:
    return freshness is not None and time.monotonic() < freshness.until


def _url_key(url: URL, salt: bytes) -> bytes:
    return codec.digest(b"url", salt, [str(url).encode()])
