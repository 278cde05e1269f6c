"""Makes each server's copy of an edited body."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import xxhash

from router.media.store import Image
from router.protocol.draft import Draft, Pieces, coalesce, cut, spell
from router.proxy.gallery import Gallery

_CACHE_MISS = b"Cache miss for "
# A wrong host answered, the engine refuses the host, or nobody answered.
_FETCH_FAILURES = (b"Failed to fetch media", b"allowed domains", b"InternalServerError")
_MEDIA_SETTINGS = ("mm_processor_kwargs", "media_io_kwargs")


@dataclass(slots=True)
class _Parcel:
    """How one image last went to one server."""

    form: str = ""
    pulls: int = 0  # the image's count at that time
    was_lost: bool = False
    was_not_pulled: bool = False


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
        self._parcels: defaultdict[tuple[str, int], _Parcel] = defaultdict(_Parcel)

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
                self._parcels[server, position].form = "embedding"
                part = {"type": "image_embeds", "image_embeds": grids[position], "uuid": image.uuid}
                parts[position] = [
                    spell(part)[:-1],
                    self.draft.media[position].template_fields,
                    b"}",
                ]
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
        image, parcel = self.images[position], self._parcels[server, position]
        if parcel.was_not_pulled:
            parcel.form = "inline"
        elif parcel.was_lost or (server, self.name_of(position)) not in self._gallery.sent:
            parcel.form = self._gallery.pixel_form(server)
        else:
            parcel.form = "uuid"
        parcel.pulls = image.pulls
        return await self._gallery.descriptor(image, parcel.form, self.draft.media[position])

    def _parcels_of(self, server: str, positions: Collection[int] | None) -> dict[int, _Parcel]:
        chosen = self.images.keys() & (positions or self.images.keys())
        return {position: self._parcels[server, position] for position in chosen}

    def note_delivered(self, server: str, positions: Collection[int] | None = None) -> None:
        if not self._gallery:
            return
        for position, parcel in self._parcels_of(server, positions).items():
            self._gallery.sent.put((server, self.name_of(position)), None)
            if parcel.was_not_pulled:  # only now is it clear that the URL was to blame
                self._gallery.note_cannot_pull(server)

    def note_refusal(
        self, server: str, reply: bytes, positions: Collection[int] | None = None
    ) -> bool:
        """True if the server may have lacked pixels, which its next copy will then bring."""
        if not self._gallery:
            return False
        parcels = self._parcels_of(server, positions)
        forms = {parcel.form for parcel in parcels.values()}
        if "uuid" in forms and _CACHE_MISS in reply:
            for position, parcel in parcels.items():
                parcel.was_lost = True
                self._gallery.sent.pop((server, self.name_of(position)), None)
            return True
        if any(sign in reply for sign in _FETCH_FAILURES) and any(
            parcel.form == "url" and parcel.pulls == self.images[position].pulls
            for position, parcel in parcels.items()
        ):
            for parcel in parcels.values():
                parcel.was_not_pulled = True
            return True
        return False
