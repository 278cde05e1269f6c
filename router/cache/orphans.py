"""Stores whose parent is unknown, kept until a prompt shows where they belong.

An engine never announces a block twice, so a router that joins late sees only the children of hot
prefixes. When such a store continues a prompt that was sent to the same engine, its parent is that
prompt's block before it, and the engine holds every block up to there.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from router.cache.keys import Geometry, layout_key
from router.protocol.events import EngineHash
from router.protocol.layout import TOKEN_BYTES, Layout

KEEP_ORPHANS_S = 120.0
MAX_ORPHAN_BYTES = 4 << 20
_OVERHEAD_BYTES = 512


@dataclass(slots=True, eq=False)
class Orphan:
    parent: EngineHash
    hashes: list[EngineHash]
    key: bytes
    adapter: str | None
    first_media: tuple[str, int] | None
    arrived_s: float
    removed: list[EngineHash] = field(default_factory=list)


class Orphanage:
    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        self._width = geometry.block_tokens * TOKEN_BYTES
        self._bytes = 0
        self._by_age: OrderedDict[Orphan, None] = OrderedDict()
        self._by_parent: dict[EngineHash, dict[Orphan, None]] = {}
        self._by_first_block: dict[bytes, dict[Orphan, None]] = {}
        self._by_hash: dict[EngineHash, Orphan] = {}

    def __len__(self) -> int:
        return len(self._by_age)

    def add(self, orphan: Orphan) -> None:
        self._by_age[orphan] = None
        self._by_parent.setdefault(orphan.parent, {})[orphan] = None
        self._by_first_block.setdefault(orphan.key[: self._width], {})[orphan] = None
        self._by_hash.update(dict.fromkeys(orphan.hashes, orphan))
        self._bytes += len(orphan.key) + _OVERHEAD_BYTES
        while self._bytes > MAX_ORPHAN_BYTES:
            self._discard(next(iter(self._by_age)))

    def expire(self, now: float) -> None:
        while (
            self._by_age and (oldest := next(iter(self._by_age))).arrived_s < now - KEEP_ORPHANS_S
        ):
            self._discard(oldest)

    def note_removal(self, block_hash: EngineHash) -> bool:
        orphan = self._by_hash.get(block_hash)
        if orphan is None:
            return False
        orphan.removed.append(block_hash)
        if len(orphan.removed) >= len(orphan.hashes):
            self._discard(orphan)
        return True

    def take_children(self, parents: Iterable[EngineHash]) -> list[Orphan]:
        children = [child for parent in parents for child in self._by_parent.get(parent, ())]
        for child in children:
            self._discard(child)
        return children

    def find_parent(
        self, layout: Layout, sent_s: float, known: Sequence[EngineHash | None]
    ) -> tuple[int, EngineHash] | None:
        """A number of leading blocks of `layout`, and the hash that the last of them must have.

        `known` are the hashes that the index has for the prompt. A block with one is no candidate.
        """
        key, width = layout_key(layout, self._geometry), self._width
        blocks = len(key) // width
        candidates = [
            (position, orphan)
            for position in range(1, blocks)
            for orphan in self._by_first_block.get(
                key[position * width : (position + 1) * width], ()
            )
        ]
        # Repetitive text fits in several places. Most often a store ends with the prompt.
        candidates.sort(key=lambda found: found[0] + len(found[1].hashes) != blocks)
        if blocks and len(key) % width:
            # A few tokens before the generated ones are weak evidence, so timing has to agree too.
            for orphan in reversed(self._by_age):
                if orphan.arrived_s < sent_s:
                    break
                candidates.append((blocks, orphan))
        for position, orphan in candidates:
            unnamed = position > len(known) or known[position - 1] is None
            if unnamed and self._continues(orphan, layout, key, position):
                return position, orphan.parent
        return None

    def _continues(self, orphan: Orphan, layout: Layout, key: bytes, position: int) -> bool:
        if orphan.parent in self._by_hash or orphan.adapter != layout.adapter:
            return False  # the child of another orphan follows that one
        if orphan.first_media:
            # Placeholder tokens are alike in every image, and all through one.
            identifier, offset = orphan.first_media
            offset += position * self._geometry.block_tokens
            if not any(
                (item.identifier, item.offset) == (identifier, offset) for item in layout.media
            ):
                return False
        start = position * self._width
        return orphan.key.startswith(key[start : start + len(orphan.key)])

    def _discard(self, orphan: Orphan) -> None:
        if orphan not in self._by_age:
            return
        del self._by_age[orphan]
        self._bytes -= len(orphan.key) + _OVERHEAD_BYTES
        del self._by_parent[orphan.parent][orphan]
        if not self._by_parent[orphan.parent]:
            del self._by_parent[orphan.parent]
        first_block = orphan.key[: self._width]
        del self._by_first_block[first_block][orphan]
        if not self._by_first_block[first_block]:
            del self._by_first_block[first_block]
        for block_hash in orphan.hashes:
            if self._by_hash.get(block_hash) is orphan:
                del self._by_hash[block_hash]
