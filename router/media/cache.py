"""Decoded images within a budget. The longest unused go first, and pinned ones never."""

import secrets
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from router.media import codec
from router.media.concurrency import Workers
from router.media.errors import MediaError

Value = TypeVar("Value")


@dataclass(slots=True, eq=False, repr=False)
class Image:
    uuid: str
    pixels: bytes  # a whole binary PPM file
    _workers: Workers
    token: str = field(default_factory=lambda: secrets.token_urlsafe(24))
    pins: int = 0
    pulls: int = 0  # how often an engine has come for the pixels
    base64: list[bytes] | None = None

    async def base64_pieces(self) -> list[bytes]:
        """Shared while the image is pinned. Keeping them longer would double the store's size."""
        made = self.base64 or await self._workers.run(codec.to_base64, self.pixels)
        if self.pins:
            self.base64 = self.base64 or made
        return self.base64 or made


class ImageCache:
    def __init__(self, max_bytes: int, max_images: int) -> None:
        self.size_bytes = 0
        self.by_token: dict[str, Image] = {}
        self.by_uuid: OrderedDict[str, Image] = OrderedDict()  # the longest unused first
        self._max_bytes = max_bytes
        self._max_images = max_images

    def add(self, image: Image) -> Image:
        """The image that is held for these pixels, which may be an earlier one."""
        if image.uuid not in self.by_uuid:
            self._make_room(len(image.pixels))
            self.by_uuid[image.uuid] = self.by_token[image.token] = image
            self.size_bytes += len(image.pixels)
        return self.by_uuid[image.uuid]

    def pin(self, image: Image) -> Image:
        """Adds it again if it was evicted on its way from the load to the caller."""
        image = self.add(image)
        image.pins += 1
        return image

    def unpin(self, image: Image) -> None:
        if image.pins == 1:
            image.base64 = None
            self.by_uuid.move_to_end(image.uuid)
        image.pins = max(0, image.pins - 1)

    def _make_room(self, size_bytes: int) -> None:
        """Evicts nothing unless that makes enough room."""
        unpinned = (image for image in self.by_uuid.values() if not image.pins)
        evicted: list[Image] = []
        kept_bytes = self.size_bytes
        is_full = len(self.by_uuid) >= self._max_images
        while kept_bytes + size_bytes > self._max_bytes or (is_full and not evicted):
            if (oldest := next(unpinned, None)) is None:
                raise MediaError("does not fit now: the image store is full of images in use", 429)
            evicted.append(oldest)
            kept_bytes -= len(oldest.pixels)
        for image in evicted:
            del self.by_uuid[image.uuid], self.by_token[image.token]
        self.size_bytes = kept_bytes


class LruTable(Generic[Value]):
    """Values by digest, which forgets the longest unused."""

    def __init__(self, max_entries: int) -> None:
        self._max_entries = max_entries
        self._entries: OrderedDict[bytes, Value] = OrderedDict()

    def get(self, key: bytes) -> Value | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: bytes, value: Value) -> None:
        self._entries[key] = value
        self._entries.move_to_end(key)
        if len(self._entries) > self._max_entries:
            self._entries.popitem(last=False)

    def forget(self, key: bytes) -> None:
        self._entries.pop(key, None)
