"""Frontend decoding: names a request's images by content, and knows who has been sent which."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

from aiohttp import web

from router.media.store import Image, MediaError, MediaStore
from router.protocol.draft import Draft, MediaPart, Pieces, cut, spell
from router.protocol.errors import ApiError

PIXEL_ROUTE = "/media/"
MAX_REMEMBERED = 200_000
# As many as one request may load at once, so that none takes all the store's workers.
_LOADS_AT_ONCE = 8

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

    async def load(self, draft: Draft, body: Pieces, tenant: str) -> dict[int, Image]:
        """By position in the draft's media. The caller releases them. Raises ApiError."""
        salt = spell([tenant, draft.salt])
        for part in draft.media:
            if part.modality == "image" and part.problem:
                raise _refusal(part, part.problem)
        wanted = [
            (position, part)
            for position, part in enumerate(draft.media)
            if part.modality == "image" and (part.url or part.base64)
        ]
        if wanted and draft.has_image_options:
            message = (
                "This router decodes images itself, so it cannot apply `media_io_kwargs.image`."
            )
            raise ApiError(400, "refused_field", message, "media_io_kwargs")
        images: dict[int, Image] = {}
        turns = asyncio.Semaphore(_LOADS_AT_ONCE)

        async def acquire(position: int, part: MediaPart) -> None:
            try:
                async with turns:
                    source = cut(body, part.base64) if part.base64 else part.url or ""
                    images[position] = await self.store.acquire(source, salt)
            except MediaError as error:
                raise _refusal(part, error.problem, error.status) from None

        try:
            async with asyncio.TaskGroup() as group:
                for position, part in wanted:
                    group.create_task(acquire(position, part))
            self._follow_own_uuids(draft.media, images, salt)
        except BaseException as error:
            self.release(images)
            raise error.exceptions[0] if isinstance(error, ExceptionGroup) else error from None
        return images

    def _follow_own_uuids(
        self, media: Sequence[MediaPart], images: dict[int, Image], salt: bytes
    ) -> None:
        """A client that has named an image may go on to send the name alone."""
        named: dict[str, Image] = {}
        for position, image in images.items():
            part = media[position]
            if part.uuid and named.setdefault(part.uuid, image).uuid != image.uuid:
                raise _refusal(part, "has the uuid of another image in this request")
        for uuid, image in named.items():
            self._tokens.put((salt, uuid), image.token)
        for position, part in enumerate(media):
            is_name_alone = part.modality == "image" and position not in images
            if is_name_alone and (
                known := self.store.take(self._tokens.get((salt, part.uuid), ""))
            ):
                images[position] = known

    def release(self, images: dict[int, Image]) -> None:
        for image in images.values():
            self.store.release(image)

    async def descriptor(self, image: Image, with_pixels: bool) -> list[bytes]:
        """The content part that stands for an image."""
        opening = b'{"type":"image_url","uuid":"%s","image_url":' % image.uuid.encode()
        if not with_pixels:
            self.forms["uuid"] += 1
            return [opening + b"null}"]
        if self._media_url:
            self.forms["url"] += 1
            return [opening + spell({"url": self._media_url + PIXEL_ROUTE + image.token}) + b"}"]
        self.forms["inline"] += 1
        data_url = b'{"url":"data:image/x-portable-pixmap;base64,'
        return [opening + data_url, *await image.base64_pieces(), b'"}}']

    def pixels(self, token: str) -> web.Response:
        """The token is the only credential, since an engine sends no key."""
        image = self.store.by_token(token) if self._media_url else None
        if image is None:
            raise ApiError(404, "no_route", "There is no such image.")
        headers = {"Content-Type": "image/x-portable-pixmap", "Cache-Control": "no-store"}
        return web.Response(body=image.pixels, headers=headers)


def _refusal(part: MediaPart, problem: str, status: int = 400) -> ApiError:
    error = ApiError(status, "bad_media", f"The image at {part.name} {problem}.", part.name)
    return error.with_header("Retry-After", 1) if status == 429 else error
