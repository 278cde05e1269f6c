"""From a URL or base64 text to pixels with a name, doing as little as it can.

    URL ------- while HTTP's rules allow -------+
     | fetch                                    v
    file bytes ------- by digest ------------> uuid -> image
     ^ decode                                   ^
    base64 text ------ by digest ---------------+

A uuid comes only from decoded pixels, never from a URL. Every key includes the salt.
"""

import asyncio
import contextlib
import time
import warnings
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from yarl import URL

from router.media import codec
from router.media.errors import MediaError, file_too_large, too_busy
from router.media.fetch import Fetcher, Reply, read_url
from router.media.freshness import Terms, confirms, read_terms
from router.media.hosts import HostRules
from router.media.loads import Loads
from router.media.shelf import Image, Shelf, Table
from router.media.workers import Workers

__all__ = ["COUNTS", "Image", "MediaError", "MediaStore"]

MAX_FILE_BYTES = 32 * 2**20
MAX_PIXELS = 8192 * 8192
MAX_REDIRECTS = 5
FETCH_TIMEOUT_S = 15.0  # for all hops together
MAX_DOWNLOADS = 32  # each counts until its file is decoded, which bounds the files in memory
MAX_INLINE_FILES = 8
MAX_CALLERS = 4096
QUEUE_TIMEOUT_S = 15.0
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


@dataclass(frozen=True, slots=True)
class _Answer:
    """What a URL last gave: an image or a redirect."""

    terms: Terms
    fresh_until: float
    uuid: str | None = None
    location: URL | None = None


class MediaStore:
    def __init__(self, allowed_hosts: Sequence[str], max_bytes: int) -> None:
        self.counts: Counter[str] = Counter(dict.fromkeys(COUNTS, 0))
        self._fetcher = Fetcher(HostRules(allowed_hosts), self.counts)
        # An image that could never fit is too large, which no retry would cure.
        self._max_pixels = min(MAX_PIXELS, (max_bytes - len(b"P6\n65535 65535\n255\n")) // 3)
        self._shelf = Shelf(max_bytes, MAX_IMAGES)
        self._answers: Table[_Answer] = Table(MAX_URLS)
        self._uuids: Table[str] = Table(MAX_DIGESTS)
        self._loads = Loads(self._shelf)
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
        return self._shelf.size_bytes

    def by_token(self, token: str) -> Image | None:
        return self._shelf.by_token.get(token)

    def take(self, token: str) -> Image | None:
        """The image, pinned until `release`, if it is still here."""
        image = self.by_token(token)
        return self._shelf.take(image.uuid) if image else None

    def release(self, image: Image) -> None:
        """Once for each `acquire` that returned."""
        self._shelf.unpin(image)

    async def acquire(self, source: str | Sequence[bytes], salt: bytes) -> Image:
        """The image at a URL, or in base64 text that is cut anywhere, pinned until `release`."""
        self._callers += 1
        try:
            if self._callers > MAX_CALLERS:
                raise too_busy()
            if not isinstance(source, str):
                return await self._from_base64(source, salt)
            url = read_url(source)
            return await self._loads.share(_url_key(url, salt), lambda: self._from_url(url, salt))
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
            async with _turn(self._downloads):
                deadline = time.monotonic() + FETCH_TIMEOUT_S
                for _ in range(MAX_REDIRECTS + 1):
                    reply = await self._get(url, {}, deadline)
                    if reply.location is None:
                        self.counts["fetched"] += 1
                        yield reply.body or []
                        return
                    url = reply.location
            raise _too_many_redirects()
        except MediaError:
            self.counts["failed"] += 1
            raise

    async def _from_base64(self, text: Sequence[bytes], salt: bytes) -> Image:
        if sum(map(len, text)) > (MAX_FILE_BYTES + 2) // 3 * 4:
            raise file_too_large(MAX_FILE_BYTES)
        key = await self._hashers.run(codec.digest, b"base64", salt, text)

        async def load() -> Image:
            async with _turn(self._inline_files):
                file = await self._hashers.run(codec.from_base64, text)
                image = await self._from_file(file, salt)
                self._uuids.put(key, image.uuid)
                return image

        return self._take_known(key) or await self._loads.share(key, load)

    async def _from_file(self, file: Sequence[bytes], salt: bytes) -> Image:
        if not any(file):
            raise MediaError("is empty")
        if sum(map(len, file)) > MAX_FILE_BYTES:
            raise file_too_large(MAX_FILE_BYTES)
        key = await self._hashers.run(codec.digest, b"file", salt, file)

        async def load() -> Image:
            uuid, pixels = await self._decoders.run(codec.decode, file, salt, self._max_pixels)
            self.counts["decoded"] += 1
            image = self._shelf.take(uuid) or self._shelf.add(Image(uuid, pixels, self._hashers))
            self._uuids.put(key, uuid)
            return image

        return self._take_known(key) or await self._loads.share(key, load)

    def _take_known(self, key: bytes) -> Image | None:
        image = self._shelf.take(self._uuids.get(key))
        if image is not None:
            self.counts["reused"] += 1
        return image

    async def _from_url(self, url: URL, salt: bytes) -> Image:
        """Each hop is cached on its own terms, so a redirect can move while its target stays."""
        load_key = _url_key(url, salt)
        deadline = None
        async with contextlib.AsyncExitStack() as stack:
            for _ in range(MAX_REDIRECTS + 1):
                found = self._take_fresh(url, salt)
                if found is None:
                    if deadline is None:
                        await stack.enter_async_context(_turn(self._downloads))
                        deadline = time.monotonic() + FETCH_TIMEOUT_S
                    found = await self._visit(url, salt, deadline, load_key)
                if isinstance(found, Image):
                    return found
                url = found
        raise _too_many_redirects()

    def _take_fresh(self, url: URL, salt: bytes) -> Image | URL | None:
        answer = self._answers.get(_url_key(url, salt))
        if answer is None or time.monotonic() >= answer.fresh_until:
            return None
        image = self._shelf.take(answer.uuid)
        if image is None:
            return answer.location
        self.counts["fresh"] += 1
        return image

    async def _visit(self, url: URL, salt: bytes, deadline: float, load_key: bytes) -> Image | URL:
        key = _url_key(url, salt)
        reply, confirmed = await self._ask(url, self._answers.get(key), deadline)
        self._answers.forget(key)
        terms = read_terms(reply.headers, reply.arrived_at, reply.answered_at - reply.sent_at)
        fresh_until = reply.answered_at + (terms.fresh_for_s if terms else 0)
        if fresh_until <= time.monotonic():
            self._loads.stop_sharing(load_key)
        if reply.location is not None:
            if terms and len(str(reply.location)) <= MAX_KEPT_LOCATION_CHARACTERS:
                self._answers.put(key, _Answer(terms, fresh_until, location=reply.location))
            return reply.location
        self.counts["revalidated" if confirmed else "fetched"] += 1
        image = confirmed or await self._from_file(reply.body or [], salt)
        if terms:
            self._answers.put(key, _Answer(terms, fresh_until, uuid=image.uuid))
        return image

    async def _ask(
        self, url: URL, last: _Answer | None, deadline: float
    ) -> tuple[Reply, Image | None]:
        """The host's reply, with the image that is held, pinned, if the reply confirms it."""
        held = self._shelf.take(last.uuid) if last else None
        if last is None or held is None:
            return await self._get(url, {}, deadline), None
        try:
            reply = await self._get(url, last.terms.conditions, deadline)
            if reply.body is not None or reply.location is not None:
                return reply, None
            if not confirms(last.terms, reply.headers):
                return await self._get(url, {}, deadline), None
            reply.headers.update(last.terms.kept | reply.headers)
            self._shelf.pin(held)
            return reply, held
        finally:
            self._shelf.unpin(held)

    async def _get(self, url: URL, conditions: dict[str, str], deadline: float) -> Reply:
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                return await self._fetcher.get(url, conditions, MAX_FILE_BYTES)
        except TimeoutError:
            raise MediaError(f"could not be fetched within {FETCH_TIMEOUT_S:g} seconds") from None


def _too_many_redirects() -> MediaError:
    return MediaError(f"could not be fetched: it redirects more than {MAX_REDIRECTS} times")


def _url_key(url: URL, salt: bytes) -> bytes:
    return codec.digest(b"url", salt, [str(url).encode()])


@contextlib.asynccontextmanager
async def _turn(places: asyncio.Semaphore) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(QUEUE_TIMEOUT_S):
            await places.acquire()
    except TimeoutError:
        raise too_busy() from None
    try:
        yield
    finally:
        places.release()
