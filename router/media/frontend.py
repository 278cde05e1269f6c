"""Frontend decoding: names a request's images by content, and fetches its other media.

Checking a URL and passing it on would leave the engine to its redirects and to another DNS answer.
"""

import asyncio
import base64
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator

from cachetools import LRUCache, TTLCache

from router.garbage import drop_tracebacks
from router.log import Warnings
from router.media.store import Image, MediaError, MediaStore
from router.protocol.draft import Draft, MediaPart, Pieces, cut
from router.protocol.errors import ApiError
from router.protocol.jsontext import to_json

PIXEL_ROUTE = "/media/"
MAX_REMEMBERED = 200_000
# Repeats count, since an engine decodes each. A small body can name one huge image many times.
MAX_REQUEST_PIXEL_BYTES = 1 << 30
# How long a server that could not reach the media URL gets its pixels inline.
INLINE_FOR_S = 600.0
# As many as one request may load at once, so that none takes all the store's workers.
LOADS_AT_ONCE = 8
# vLLM tells a format by the bytes. It reads the type only to spot video/jpeg, a list of frames.
_TYPES = {"image": b"image/png", "audio": b"audio/wav", "video": b"video/mp4"}


class FrontendDecoder:
    def __init__(self, store: MediaStore, media_url: str | None) -> None:
        self.store = store
        self.forms: Counter[str] = Counter()
        self.warnings = Warnings("The media URL")
        # What each server's processor cache should hold. A miss says otherwise.
        self.sent: LRUCache[tuple[str, str], bool] = LRUCache(MAX_REMEMBERED)
        self._media_url = media_url
        self._tokens: LRUCache[object, str] = LRUCache(MAX_REMEMBERED)  # by a client's own uuid
        self._cannot_pull: TTLCache[str, bool] = TTLCache(MAX_REMEMBERED, INLINE_FOR_S)

    async def inline_files(
        self, draft: Draft, body: Pieces, reserve: Callable[[int], None], but_images: bool
    ) -> dict[int, Pieces]:
        """Each part that has a URL, by position, with a data URL in its place. Raises ApiError."""
        inlined: dict[int, Pieces] = {}

        async def inline(position: int, part: MediaPart) -> None:
            kind = _TYPES.get(part.modality, b"application/octet-stream")
            pieces = [*cut(body, (part.span[0], part.url_span[0])), b'"data:%s;base64,' % kind]
            async with self.store.download(part.url or "") as file:
                for text in _in_base64(file):
                    reserve(len(text))
                    pieces.append(text)
                    await asyncio.sleep(0)
            inlined[position] = [*pieces, b'"', *cut(body, (part.url_span[1], part.span[1]))]

        for part in draft.media:
            if part.may_hide_url:
                raise _refusal(part, part.problem or "")
        left_out = "image" if but_images else None
        parts = enumerate(draft.media)
        await _load_all(
            inline, {at: one for at, one in parts if one.url and one.modality != left_out}
        )
        return inlined

    async def load_images(
        self, draft: Draft, body: Pieces, namespace: str, images: dict[int, Image]
    ) -> None:
        """Fills `images` by position. The caller releases them, also if this raises ApiError."""
        salt, room_bytes = to_json([namespace, draft.salt]), MAX_REQUEST_PIXEL_BYTES

        def add(position: int, image: Image) -> None:
            nonlocal room_bytes
            images[position] = image
            room_bytes -= len(image.pixels)
            if room_bytes < 0:
                limit = f"{MAX_REQUEST_PIXEL_BYTES // 3:,} pixels"
                raise _refusal(draft.media[position], f"takes the request past its {limit}")

        async def acquire(position: int, part: MediaPart) -> None:
            source = cut(body, part.base64) if part.base64 else part.url or ""
            add(position, await self.store.acquire(source, salt))

        parts = {at: part for at, part in enumerate(draft.media) if part.modality == "image"}
        for part in parts.values():
            if part.problem:
                raise _refusal(part, part.problem)
        with_data = {at: part for at, part in parts.items() if part.url or part.base64}
        if with_data and draft.has_image_options:
            message = (
                "This router decodes images itself, so it cannot apply `media_io_kwargs.image`."
            )
            raise ApiError(400, "refused_field", message, "media_io_kwargs")
        await _load_all(acquire, with_data)
        # A client that has named an image may go on to send the name alone.
        named: dict[str, Image] = {}
        for at, part in with_data.items():
            if part.uuid and named.setdefault(part.uuid, images[at]).uuid != images[at].uuid:
                raise _refusal(part, "has the uuid of another image in this request")
        self._tokens.update({(salt, uuid): image.token for uuid, image in named.items()})
        for at in parts.keys() - with_data.keys():
            if known := self.store.take(self._tokens.get((salt, parts[at].uuid), "")):
                add(at, known)

    def release(self, images: dict[int, Image]) -> None:
        for image in images.values():
            self.store.release(image)

    def pixel_form(self, server: str) -> str:
        """How a server gets an image that it lacks."""
        return "url" if self._media_url and _host_of(server) not in self._cannot_pull else "inline"

    def note_pull(self, server: str, has_failed: bool) -> None:
        host = _host_of(server)
        if has_failed:
            self._cannot_pull[host] = True
        self.warnings.warn(
            host,
            f"{self._media_url} does not lead {host} to this replica, so pixels go to it inline. "
            "Check --media-url, and the engine's --allowed-media-domains.",
            has_failed,
        )

    async def descriptor(self, image: Image, form: str, part: MediaPart) -> list[bytes]:
        """The content part that stands for an image, as a "uuid", by "url" or "inline"."""
        self.forms[form] += 1
        opening = name_alone(image, part).removesuffix(b"null}")
        if form == "uuid":
            return [opening + b"null}"]
        if form == "url":
            return [
                opening + to_json({"url": f"{self._media_url}{PIXEL_ROUTE}{image.token}"}) + b"}"
            ]
        data_url = b'{"url":"data:image/x-portable-pixmap;base64,'
        return [opening + data_url, *await image.base64_pieces(), b'"}}']

    def pixels(self, token: str) -> bytes:
        """The token is the only credential, since an engine sends no key. Raises ApiError."""
        image = self.store.by_token(token) if self._media_url else None
        if image is None:
            raise ApiError(404, "no_route", "There is no such image.")
        image.pulls += 1
        return image.pixels


async def _load_all(
    load: Callable[[int, MediaPart], Awaitable[None]], parts: dict[int, MediaPart]
) -> None:
    turns = asyncio.Semaphore(LOADS_AT_ONCE)

    async def load_in_turn(position: int, part: MediaPart) -> None:
        try:
            async with turns:
                await load(position, part)
        except MediaError as error:
            drop_tracebacks(error)
            raise _refusal(part, error.problem, error.status) from None

    try:
        async with asyncio.TaskGroup() as group:
            for position, part in parts.items():
                group.create_task(load_in_turn(position, part))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def _in_base64(file: Pieces) -> Iterator[bytes]:
    rest = b""
    for piece in file:
        rest += piece
        whole = len(rest) - len(rest) % 3
        yield base64.b64encode(rest[:whole])
        rest = rest[whole:]
    yield base64.b64encode(rest)


def name_alone(image: Image, part: MediaPart) -> bytes:
    named = to_json(image.uuid) + part.template_fields
    return b'{"type":"image_url","uuid":%s,"image_url":null}' % named


def _host_of(server: str) -> str:
    """An engine's render route has caches of its own, but not a network."""
    return server.removesuffix("/render")


def _refusal(part: MediaPart, problem: str, status: int = 400) -> ApiError:
    kind = "item" if part.modality == "other" else part.modality
    error = ApiError(status, "bad_media", f"The {kind} at {part.name} {problem}.", part.name)
    return error.with_header("Retry-After", 1) if status == 429 else error
