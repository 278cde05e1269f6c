"""Decoded images within a budget. The longest unused go first, and pinned ones never."""

import secrets
from collections import OrderedDict
from typing import Generic, TypeVar

from router.media import codec
from router.media.errors import MediaError
from router.media.workers import Workers

Value = TypeVar("Value")


class Image:
    __slots__ = ("_workers", "base64", "pins", "pixels", "pulls", "token", "uuid")

    def __init__(self, uuid: str, pixels: bytes, workers: Workers) -> None:
        self.uuid = uuid
        self.token = secrets.token_urlsafe(24)
        self.pixels = pixels  # a whole binary PPM file
        self.pins = 0
        self.pulls = 0  # how often an engine has come for the pixels
        self.base64: list[bytes] | None = None
        self._workers = workers

    async def base64_pieces(self) -> list[bytes]:
        """Shared while the image is pinned. Keeping them longer would double the store's size."""
        made = self.base64 or await self._workers.run(codec.to_base64, self.pixels)
        if self.pins:
            self.base64 = self.base64 or made
        return self.base64 or made


class Shelf:
    def __init__(self, max_bytes: int, max_images: int) -> None:
        self.size_bytes = 0
        self.by_token: dict[str, Image] = {}
        self._max_bytes = max_bytes
        self._max_images = max_images
        self._by_uuid: dict[str, Image] = {}
        self._unpinned: OrderedDict[str, Image] = OrderedDict()
        self._unpinned_bytes = 0

    def take(self, uuid: str | None) -> Image | None:
        """The image, pinned, if it is here."""
        image = None if uuid is None else self._by_uuid.get(uuid)
        if image is not None:
            self.pin(image)
        return image

    def add(self, image: Image) -> Image:
        """Pins it too. Evicts nothing unless that makes enough room."""
        size = len(image.pixels)
        pinned_bytes = self.size_bytes - self._unpinned_bytes
        pinned_images = len(self._by_uuid) - len(self._unpinned)
        if pinned_bytes + size > self._max_bytes or pinned_images >= self._max_images:
            raise MediaError("does not fit now: the image store is full of images in use", 429)
        while self.size_bytes + size > self._max_bytes or len(self._by_uuid) >= self._max_images:
            _, oldest = self._unpinned.popitem(last=False)
            del self._by_uuid[oldest.uuid], self.by_token[oldest.token]
            self.size_bytes -= len(oldest.pixels)
            self._unpinned_bytes -= len(oldest.pixels)
        self._by_uuid[image.uuid] = self.by_token[image.token] = image
        self.size_bytes += size
        image.pins = 1
        return image

    def pin(self, image: Image) -> None:
        if image.pins == 0:
            del self._unpinned[image.uuid]
            self._unpinned_bytes -= len(image.pixels)
        image.pins += 1

    def unpin(self, image: Image) -> None:
        if image.pins == 0:
            return
        image.pins -= 1
        if image.pins == 0:
            image.base64 = None
            self._unpinned[image.uuid] = image
            self._unpinned_bytes += len(image.pixels)


class Table(Generic[Value]):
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
