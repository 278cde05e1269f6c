"""Frontend decoding: names a request's images by content, and knows who has been sent which."""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

from aiohttp import web

from router.fleet.notices import Notices
from router.media.store import Image, MediaError, MediaStore
from router.protocol.draft import Draft, MediaPart, Pieces, cut, spell
from router.protocol.errors import ApiError

PIXEL_ROUTE = "/media/"
MAX_REMEMBERED = 200_000
# Repeats count, since an engine decodes each. A small body can name one huge image many times.
MAX_REQUEST_PIXEL_BYTES = 1 << 30
# How long a server that could not reach the media URL gets its pixels inline.
INLINE_SPELL_S = 600.0
# As many as one request may load at once, so that none takes all the store's workers.
LOADS_AT_ONCE = 8

Value = TypeVar("Value")


class Recent(OrderedDict[Hashable, Value], Generic[Value]):
    """A mapping that forgets its oldest keys."""

    def put(self, key: Hashable, value: Value) -> None:
        self[key] = value
        self.move_to_end(key)
        if len(self) > MAX_REMEMBERED:
            self.popitem(last=False)


class Gallery:
    def __init__(self, store: MediaStore, media_url: str | None, forms: Counter[str]) -> None:
        self.store = store
        self.forms = forms
        # What each server's processor cache should hold. A miss says otherwise.
        self.sent: Recent[None] = Recent()
        self._media_url = media_url
        self._tokens: Recent[str] = Recent()  # by salt and a client's own uuid
        self._inline_until: Recent[float] = Recent()  # by server
        self._notices = Notices("The media URL")

    async def load(self, draft: Draft, body: Pieces, namespace: str) -> dict[int, Image]:
        """By position in the draft's media. The caller releases them. Raises ApiError."""
        salt = spell([namespace, draft.salt])
        wanted = _to_load(draft)
        images: dict[int, Image] = {}
        turns = asyncio.Semaphore(LOADS_AT_ONCE)
        room_bytes = MAX_REQUEST_PIXEL_BYTES

        def add(position: int, image: Image) -> None:
            nonlocal room_bytes
            images[position] = image
            room_bytes -= len(image.pixels)
            if room_bytes < 0:
                limit = f"{MAX_REQUEST_PIXEL_BYTES // 3:,} pixels"
                raise media_refusal(draft.media[position], f"takes the request past its {limit}")

        async def acquire(position: int, part: MediaPart) -> None:
            try:
                async with turns:
                    source = cut(body, part.base64) if part.base64 else part.url or ""
                    add(position, await self.store.acquire(source, salt))
            except MediaError as error:
                raise media_refusal(part, error.problem, error.status) from None

        try:
            async with asyncio.TaskGroup() as group:
                for position, part in wanted:
                    group.create_task(acquire(position, part))
            self._note_own_uuids(draft.media, images, salt)
            for position, part in enumerate(draft.media):
                if part.modality == "image" and position not in images:
                    token = self._tokens.get((salt, part.uuid), "")
                    if known := self.store.take(token):
                        add(position, known)
        except BaseException as error:
            self.release(images)
            raise error.exceptions[0] if isinstance(error, ExceptionGroup) else error from None
        return images

    def _note_own_uuids(
        self, media: Sequence[MediaPart], images: dict[int, Image], salt: bytes
    ) -> None:
        """A client that has named an image may go on to send the name alone."""
        named: dict[str, Image] = {}
        for position in sorted(images):
            part, image = media[position], images[position]
            if part.uuid and named.setdefault(part.uuid, image).uuid != image.uuid:
                raise media_refusal(part, "has the uuid of another image in this request")
        for uuid, image in named.items():
            self._tokens.put((salt, uuid), image.token)

    def release(self, images: dict[int, Image]) -> None:
        for image in images.values():
            self.store.release(image)

    def pixel_form(self, server: str) -> str:
        """How a server gets an image that it lacks."""
        can_pull = self._inline_until.get(_host_of(server), 0.0) <= time.monotonic()
        return "url" if self._media_url and can_pull else "inline"

    def note_cannot_pull(self, server: str) -> None:
        self._inline_until.put(_host_of(server), time.monotonic() + INLINE_SPELL_S)
        self._notices.warn(
            _host_of(server),
            f"{self._media_url} does not lead {_host_of(server)} to this replica, so pixels go to "
            "it inline. Check --media-url, and the engine's --allowed-media-domains.",
        )

    async def descriptor(self, image: Image, form: str, part: MediaPart) -> list[bytes]:
        """The content part that stands for an image, as a "uuid", by "url" or "inline"."""
        self.forms[form] += 1
        opening = name_alone(image, part).removesuffix(b"null}")
        if form == "uuid":
            return [opening + b"null}"]
        if form == "url":
            return [opening + spell({"url": f"{self._media_url}{PIXEL_ROUTE}{image.token}"}) + b"}"]
        data_url = b'{"url":"data:image/x-portable-pixmap;base64,'
        return [opening + data_url, *await image.base64_pieces(), b'"}}']

    def pixels(self, token: str) -> web.Response:
        """The token is the only credential, since an engine sends no key."""
        image = self.store.by_token(token) if self._media_url else None
        if image is None:
            raise ApiError(404, "no_route", "There is no such image.")
        image.pulls += 1
        headers = {"Content-Type": "image/x-portable-pixmap", "Cache-Control": "no-store"}
        return web.Response(body=image.pixels, headers=headers)


def _to_load(draft: Draft) -> list[tuple[int, MediaPart]]:
    """The images that come with data, by position. Raises ApiError."""
    for part in draft.media:
        if part.modality == "image" and part.problem:
            raise media_refusal(part, part.problem)
    wanted = [
        (position, part)
        for position, part in enumerate(draft.media)
        if part.modality == "image" and (part.url or part.base64)
    ]
    if wanted and draft.has_image_options:
        message = "This router decodes images itself, so it cannot apply `media_io_kwargs.image`."
        raise ApiError(400, "refused_field", message, "media_io_kwargs")
    return wanted


def name_alone(image: Image, part: MediaPart) -> bytes:
    named = spell(image.uuid) + part.template_fields
    return b'{"type":"image_url","uuid":%s,"image_url":null}' % named


def _host_of(server: str) -> str:
    """An engine's render route has caches of its own, but not a network."""
    return server.removesuffix("/render")


def media_refusal(part: MediaPart, problem: str, status: int = 400) -> ApiError:
    kind = "item" if part.modality == "other" else part.modality
    error = ApiError(status, "bad_media", f"The {kind} at {part.name} {problem}.", part.name)
    return error.with_header("Retry-After", 1) if status == 429 else error
