"""Stores whose parent is unknown, kept until a prompt shows where they belong.

An engine never announces a block twice, so a router that joins late sees only the children of hot
prefixes. When such a store continues a prompt that was sent to the same engine, its parent is that
prompt's block before it, and the engine holds every block up to there.

Equal tokens are not enough, since another prefix or salt may lead to the same ones: the store must
arrive while the request runs, and reach the prompt's end. Older stores follow by their hashes.
"""

import math
from collections.abc import Callable, Iterable
from itertools import islice, takewhile
from typing import NamedTuple

import msgspec

from router.cache.events import EngineHash
from router.cache.hashes import HASH_BYTES, Hashes, pack_hash, unpack
from router.cache.keys import Geometry, layout_key
from router.protocol.prompt import TOKEN_BYTES, Layout

KEEP_ORPHANS_S = 120.0
STEP_ORPHANS = 64
MAX_ORPHAN_BYTES = 8 << 20
_ORPHAN_BYTES, _HASH_BYTES = 1024, 128
# How many stores are tried for one prompt, and how far one may run on into generated tokens.
_MAX_CANDIDATES = 512
_MAX_OUTPUT_BLOCKS = 64


class Orphan(msgspec.Struct, gc=False, eq=False):
    parent: int
    packed_hashes: bytes
    key: bytes
    adapter: str | None
    first_media: tuple[str, int] | None
    arrived_s: float
    removed: bytearray = msgspec.field(default_factory=bytearray)  # packed hashes

    @property
    def hashes(self) -> Hashes:
        return unpack(self.packed_hashes)

    @property
    def blocks(self) -> int:
        return len(self.packed_hashes) // HASH_BYTES

    @property
    def size_bytes(self) -> int:
        return _ORPHAN_BYTES + len(self.key) + _HASH_BYTES * self.blocks


class _ByHash:
    """Most hashes have one orphan, and a container for each would burden the garbage collector."""

    def __init__(self) -> None:
        self.first: dict[int, Orphan] = {}
        self._others: dict[int, dict[Orphan, None]] = {}

    def __len__(self) -> int:
        return len(self.first)

    def all(self, block_hash: int) -> list[Orphan]:
        first = self.first.get(block_hash)
        return [first, *self._others.get(block_hash, ())] if first else []

    def add(self, block_hash: int, orphan: Orphan) -> None:
        if self.first.setdefault(block_hash, orphan) is not orphan:
            self._others.setdefault(block_hash, {})[orphan] = None

    def discard(self, block_hash: int, orphan: Orphan) -> None:
        others = self._others.get(block_hash)
        if self.first.get(block_hash) is orphan:
            del self.first[block_hash]
            if others:
                orphan = self.first[block_hash] = next(iter(others))
        if others:
            others.pop(orphan, None)
            if not others:
                del self._others[block_hash]


class Link(NamedTuple):
    """The hash that the last of a prompt's leading `blocks` must have."""

    layout: Layout
    blocks: int
    parent: int


class Orphans:
    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        self._width = geometry.block_tokens * TOKEN_BYTES
        self._bytes = 0
        self._all: dict[Orphan, None] = {}  # oldest first
        self._by_parent, self._by_hash = _ByHash(), _ByHash()
        # One prefix may have thousands below it, so they are placed in steps.
        self.ready: list[Orphan] = []
        self.removed: list[EngineHash] = []  # of those placed, to be evicted once all are
        self.keep_from_s = -math.inf

    def __len__(self) -> int:
        return len(self._all)

    def add(self, orphan: Orphan) -> None:
        self._all[orphan] = None
        self._by_parent.add(orphan.parent, orphan)
        for block_hash in orphan.hashes:
            self._by_hash.add(block_hash, orphan)
        self._bytes += orphan.size_bytes
        while self._bytes > MAX_ORPHAN_BYTES:
            self._discard(next(iter(self._all)))

    def expire(self) -> bool:
        """One step. Returns whether more are due."""
        expired = takewhile(lambda orphan: orphan.arrived_s < self.keep_from_s, self._all)
        batch = list(islice(expired, STEP_ORPHANS))
        for orphan in batch:
            self._discard(orphan)
        return len(batch) == STEP_ORPHANS

    def note_removal(self, block_hash: int) -> bool:
        if not (copies := self._by_hash.all(block_hash)):
            return False
        orphan = copies[-1]
        self._by_hash.discard(block_hash, orphan)
        orphan.removed += pack_hash(block_hash)
        if len(orphan.removed) >= len(orphan.packed_hashes):
            self._discard(orphan)
        return True

    def note_placed(self, parents: Iterable[int]) -> None:
        for parent in filter(self._by_parent.first.__contains__, parents):
            self.ready += self._by_parent.all(parent)

    def take_ready(self) -> Orphan | None:
        while self.ready:
            if (orphan := self.ready.pop()) in self._all:
                self._discard(orphan)
                self.removed += unpack(orphan.removed)
                return orphan
        return None

    def stored_between(self, start_s: float, end_s: float) -> list[Orphan]:
        """The first few, oldest first."""
        recent = takewhile(lambda orphan: orphan.arrived_s >= start_s, reversed(self._all))
        first = list(recent)[: -_MAX_CANDIDATES - 1 : -1]
        return [orphan for orphan in first if orphan.arrived_s <= end_s]

    def best_link(
        self, pairs: list[tuple[Layout, Orphan]], is_announced: Callable[[Layout, int], bool]
    ) -> Link | None:
        """Engines serve in order, so the first that fits wins. A weak link must have no rival."""
        weak: set[Link] = set()
        for layout, orphan in pairs:
            if not (link := self.link_at_end(orphan, layout)):
                continue
            # Then only the few tokens after the prompt's last full block speak for it.
            is_weak = link.blocks == self._geometry.full_blocks(len(layout))
            # A hash that an event gave is final. An adopted one yields to later evidence.
            if (is_weak and len(weak) > 1) or is_announced(layout, link.blocks):
                continue
            if not is_weak:
                return link
            weak.add(link)
        return weak.pop() if len(weak) == 1 else None

    def link_at_end(self, orphan: Orphan, layout: Layout) -> Link | None:
        """Takes `orphan` for the store that finished the prompt, or for the first one after it."""
        key, width = layout_key(layout, self._geometry), self._width
        blocks, own = len(key) // width, orphan.blocks
        if not blocks or orphan not in self._all or orphan.adapter != layout.adapter:
            return None
        last_block = key[(blocks - 1) * width : blocks * width]
        found = orphan.key.rfind(last_block, max(0, own - _MAX_OUTPUT_BLOCKS) * width)
        if found >= 0 and not found % width:
            position = blocks - 1 - found // width
        elif len(key) % width:
            position = blocks
        else:
            return None
        start = max(0, position) * width
        if not orphan.key.startswith(memoryview(key)[start : start + len(orphan.key)]):
            return None
        return self._climb(orphan, layout, position)

    def _climb(self, orphan: Orphan, layout: Layout, position: int) -> Link | None:
        """Goes up to the first unknown parent. The orphans on the way must fit the prompt too."""
        key, width = layout_key(layout, self._geometry), self._width
        while position > 0 and self._suits(orphan, layout, position):
            if not (above := self._by_hash.first.get(orphan.parent)):
                return Link(layout, position, orphan.parent)
            blocks = above.hashes.index(orphan.parent) + 1
            orphan, position = above, position - blocks
            if not key.startswith(orphan.key[: blocks * width], max(0, position) * width):
                break
        return None

    def _suits(self, orphan: Orphan, layout: Layout, position: int) -> bool:
        if orphan.adapter != layout.adapter:
            return False
        if not orphan.first_media:
            return True
        # Placeholder tokens are alike in every image, and all through one.
        identifier, offset = orphan.first_media
        offset += position * self._geometry.block_tokens
        return any((item.identifier, item.offset) == (identifier, offset) for item in layout.media)

    def _discard(self, orphan: Orphan) -> None:
        if self._all.pop(orphan, True):
            return
        self._bytes -= orphan.size_bytes
        self._by_parent.discard(orphan.parent, orphan)
        for block_hash in orphan.hashes:
            self._by_hash.discard(block_hash, orphan)
