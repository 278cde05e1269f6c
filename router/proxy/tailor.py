"""Makes each server's copy of an edited body."""

from collections.abc import Collection, Mapping
from typing import Any

import xxhash

from router.media.store import Image
from router.protocol.draft import Draft, Pieces, coalesce, cut, spell
from router.proxy.gallery import Gallery

_CACHE_MISS = b"Cache miss for "
_MEDIA_SETTINGS = ("mm_processor_kwargs", "media_io_kwargs")


class Tailor:
    def __init__(
        self, draft: Draft, body: Pieces, gallery: Gallery | None, images: Mapping[int, Image]
    ) -> None:
        self.draft = draft
        self.images = images  # by position in the draft's media
        self._body = body
        self._gallery = gallery
        # An engine caches an image once for each way of processing it.
        self._variant = xxhash.xxh3_64_intdigest(b"".join(self._settings()))
        self._missed: set[str] = set()

    def _settings(self) -> list[bytes]:
        spans = [self.draft.fields[name] for name in _MEDIA_SETTINGS if name in self.draft.fields]
        return [piece for span in spans for piece in (b",", *cut(self._body, span))]

    def name_of(self, position: int) -> str:
        """Equal for items that an engine would make the same of."""
        image = self.images.get(position)
        return f"{image.uuid if image else self.draft.media[position].digest}:{self._variant}"

    async def body(
        self,
        server: str,
        changes: Mapping[str, Any] | None = None,
        grids: Mapping[int, Any] | None = None,
    ) -> list[bytes]:
        """`grids` give the shapes of images whose embeddings the server can get from an encoder."""
        parts: dict[int, Pieces] = {}
        for position, image in self.images.items():
            if grids and self._gallery:
                self._gallery.forms["embedding"] += 1
                part = {"type": "image_embeds", "image_embeds": grids[position], "uuid": image.uuid}
                parts[position] = [spell(part)]
            else:
                parts[position] = await self._descriptor(server, position)
        return self.draft.assemble(self._body, parts, changes or {})

    async def item_body(self, server: str, position: int, model: str | None) -> list[bytes]:
        """A chat request that has an encoder work on one item."""
        opening = b'{"model":%s,"max_tokens":1,"messages":[{"role":"user","content":[' % spell(
            model
        )
        item = self.draft.media[position]
        if position in self.images:
            part = await self._descriptor(server, position)
        elif item.modality != "image" or item.uuid:  # only chat has these
            part = cut(self._body, item.span)
        elif item.base64:
            data_url = b'{"type":"image_url","image_url":{"url":"data:image/png;base64,'
            part = [data_url, *cut(self._body, item.base64), b'"}}']  # the type is not read
        else:
            part = [spell({"type": "image_url", "image_url": {"url": item.url}})]
        return coalesce([opening, *part, b"]}]", *self._settings(), b"}"])

    async def _descriptor(self, server: str, position: int) -> list[bytes]:
        assert self._gallery
        is_there = (server, self.name_of(position)) in self._gallery.sent
        with_pixels = not is_there or server in self._missed
        return await self._gallery.descriptor(self.images[position], with_pixels)

    def note_delivered(self, server: str, positions: Collection[int] | None = None) -> None:
        if self._gallery:
            for position in self.images.keys() & (positions or self.images.keys()):
                self._gallery.sent.put((server, self.name_of(position)), None)

    def note_refusal(self, server: str, reply: bytes) -> bool:
        """True if the server had lost an image, so that its next copy will have the pixels."""
        if not self._gallery or not self.images or server in self._missed:
            return False
        if _CACHE_MISS not in reply:
            return False
        self._missed.add(server)
        for position in self.images:
            self._gallery.sent.pop((server, self.name_of(position)), None)
        return True
