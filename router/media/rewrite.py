"""Makes each server's copy of an edited body, without the images that it has been sent before."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import xxhash

from router.engines.base import Failure
from router.media.frontend import FrontendDecoder
from router.media.store import Image
from router.protocol.draft import Draft, Pieces, coalesce, cut
from router.protocol.jsontext import to_json

_MEDIA_SETTINGS = ("mm_processor_kwargs", "media_io_kwargs")


@dataclass(slots=True)
class _Transfer:
    """How one image last went to one server."""

    form: str = ""
    pulls: int = 0  # the image's count at that time
    was_lost: bool = False
    was_not_pulled: bool = False


class Rewriter:
    def __init__(
        self,
        draft: Draft,
        body: Pieces,
        decoder: FrontendDecoder | None,
        images: Mapping[int, Image],
    ) -> None:
        self.draft = draft
        self.images = images  # by position in the draft's media
        self._body = body
        self._decoder = decoder
        # An engine caches an image once for each way of processing it.
        self._variant = xxhash.xxh3_64_intdigest(b"".join(self._settings()))
        self._transfers: defaultdict[tuple[str, int], _Transfer] = defaultdict(_Transfer)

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
        inline: bool = False,  # all pixels, for a request that gets no second try
    ) -> list[bytes]:
        """`grids` give the shapes of images whose embeddings the server can get from an encoder."""
        parts: dict[int, Pieces] = {}
        for position, image in self.images.items():
            if grids and self._decoder:
                self._decoder.forms["embedding"] += 1
                self._transfers[server, position].form = "embedding"
                part = {"type": "image_embeds", "image_embeds": grids[position], "uuid": image.uuid}
                kept = self.draft.media[position].template_fields
                parts[position] = [to_json(part)[:-1], kept, b"}"]
            else:
                parts[position] = await self._descriptor(server, position, inline)
        return self.draft.assemble(self._body, parts, changes or {})

    async def item_body(self, server: str, position: int, model: str | None) -> list[bytes]:
        """A chat request that has an encoder work on one item."""
        opening = b'{"model":%s,"max_tokens":1,"messages":[{"role":"user","content":['
        item = self.draft.media[position]
        if position in self.images:
            part = await self._descriptor(server, position)
        elif item.modality != "image" or item.uuid:  # only chat has these
            part = cut(self._body, item.span)
        elif item.base64:
            data_url = b'{"type":"image_url","image_url":{"url":"data:image/png;base64,'
            part = [data_url, *cut(self._body, item.base64), b'"}}']  # the type is not read
        else:
            part = [to_json({"type": "image_url", "image_url": {"url": item.url}})]
        return coalesce([opening % to_json(model), *part, b"]}]", *self._settings(), b"}"])

    async def _descriptor(self, server: str, position: int, inline: bool = False) -> list[bytes]:
        assert self._decoder
        image, transfer = self.images[position], self._transfers[server, position]
        if inline or transfer.was_not_pulled:
            transfer.form = "inline"
        elif transfer.was_lost or (server, self.name_of(position)) not in self._decoder.sent:
            transfer.form = self._decoder.pixel_form(server)
        else:
            transfer.form = "uuid"
        transfer.pulls = image.pulls
        return await self._decoder.descriptor(image, transfer.form, self.draft.media[position])

    def _transfers_to(self, server: str, only: int | None) -> dict[int, _Transfer]:
        return {at: self._transfers[server, at] for at in self.images if only in (None, at)}

    def note_delivered(self, server: str, only: int | None = None) -> None:
        for position, transfer in self._transfers_to(server, only).items():
            assert self._decoder
            self._decoder.sent[server, self.name_of(position)] = True
            # Only now is it clear whether the URL was to blame.
            if transfer.was_not_pulled or transfer.form == "url":
                self._decoder.note_pull(server, transfer.was_not_pulled)

    def note_refusal(self, server: str, failure: Failure, only: int | None = None) -> bool:
        """True if the server may have lacked pixels, which its next copy will then bring."""
        transfers = self._transfers_to(server, only)
        was_lost = Failure.UNKNOWN_UUID in failure and any(
            one.form == "uuid" for one in transfers.values()
        )
        was_not_pulled = Failure.NOT_FETCHED in failure and any(
            one.form == "url" and one.pulls == self.images[at].pulls
            for at, one in transfers.items()
        )
        for position, transfer in transfers.items():
            if was_lost and self._decoder:
                transfer.was_lost = True
                self._decoder.sent.pop((server, self.name_of(position)), None)
            else:
                transfer.was_not_pulled |= was_not_pulled
        return was_lost or was_not_pulled
