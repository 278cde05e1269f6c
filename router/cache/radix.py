"""The blocks of an engine whose own cache is a radix tree, as SGLang's is.

Its block is by default a single token, so a hash gets 8 bytes in an array and no entry in a dict.
That is enough because such an engine holds a block once, and evicts whole leaves: an eviction ends
at the last held block of a run, and only those hashes, and parents, are looked up by dict.
"""

from array import array
from collections.abc import Iterator
from typing import Any, cast

from router.cache.blocks import BlockTable, Place
from router.cache.events import EngineHash, Hashes
from router.cache.tree import ABSENT, INFERRED, Holding, Path

_HASH_BYTES = 8


class RadixTable(BlockTable):
    """Hashes are signed 64-bit numbers."""

    _UNNAMED = 0

    def chains(self, evicted: list[EngineHash]) -> Iterator[list[EngineHash]]:
        """It lists leaves first, and each from its head. A parent ends a run only once they go."""
        start = 0
        for stop, block_hash in enumerate(evicted, 1):
            if block_hash in self._by_hash or stop == len(evicted):
                yield evicted[start:stop]
                start = stop

    def locate(self, block_hash: EngineHash) -> Place | None:
        holding = self._by_use.get(self._by_hash.get(block_hash, 0))
        return _find(holding, _packed([block_hash]).tobytes()) if holding else None

    def _locate_parent(self, parent: EngineHash) -> Place | None:
        """A new fork takes a search. It is most often in the hit of a prompt that was just sent."""
        if place := self.locate(parent):
            return place
        wanted = _packed([parent]).tobytes()
        for holding in reversed(self._by_use.values()):
            if place := _find(holding, wanted):
                self._by_hash[parent] = holding.number
                return place
        return None

    def append(self, parent: EngineHash | None, hashes: list[EngineHash], key: bytes) -> Path:
        return []  # stores are few and long, so they need no shortcut

    def _extend(self, holding: Holding, hashes: Hashes) -> None:
        if hashes:
            holding.hashes = _packed(holding.hashes) + _packed(hashes)
            self._index(holding, len(holding.hashes) - 1)

    def _store_again(self, holding: Holding, begin: int, hashes: Hashes, state: int) -> None:
        states, span = holding.states, slice(begin, begin + len(hashes))
        if state:
            if INFERRED in states[span]:
                self.note_removal(holding, begin)  # the engine had to compute what we inferred
            self.blocks += states[span].count(ABSENT)
            states[span] = bytes((state,)) * len(hashes)
        if state or not any(holding.hashes[span]):
            self._rename(holding, span, hashes)

    def name(self, place: Place, block_hash: EngineHash | None) -> None:
        holding, position = place
        self._rename(holding, slice(position, position + 1), [block_hash])

    def _rename(self, holding: Holding, span: slice, hashes: Hashes) -> None:
        if holding.hashes[span] != (packed := _packed(hashes)):
            self._unname(holding.hashes[span])
            cast(Any, holding.hashes)[span] = packed
        self._index(holding, span.stop - 1)

    def _are_single(
        self, holding: Holding, stop: int, hashes: list[EngineHash], count: int
    ) -> bool:
        own = holding.hashes
        return own[stop - count] == hashes[-count] and (
            own[stop - count : stop] == _packed(hashes[-count:])
        )

    def note_removal(self, holding: Holding, first: int) -> None:
        super().note_removal(holding, first)
        if first and any(holding.states[first - 1 : first]):
            self._index(holding, first - 1)

    def trim(self) -> None:
        """No tier announces a block by its hash alone, so a removed one is of no more use."""
        while self._untrimmed:
            self._trim(next(iter(self._untrimmed)))

    def _index(self, holding: Holding, position: int) -> None:
        if block_hash := holding.hashes[position]:
            self._by_hash[block_hash] = holding.number


def _packed(hashes: Hashes) -> Any:
    return array("q", cast(Any, hashes))


def _find(holding: Holding, wanted: bytes) -> Place | None:
    at = bytes(cast(Any, holding.hashes)).rfind(wanted)
    return None if at < 0 or at % _HASH_BYTES else (holding, at // _HASH_BYTES)
