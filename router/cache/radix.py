"""The blocks of an engine whose own cache is a radix tree, as SGLang's is.

Its block is by default a single token, so most hashes get no entry in the directory. That is
enough because such an engine holds a block once, and evicts whole leaves: an eviction ends at the
last held block of a run, and only those hashes, and parents, are looked up.
"""

from collections.abc import Iterator
from itertools import chain

from router.cache.blocks import BlockTable, Place, hashes_of
from router.cache.hashes import Hashes, position_of
from router.cache.tree import ABSENT, INFERRED, Holding, Path


class RadixTable(BlockTable):
    def chains(self, evicted: Hashes) -> Iterator[Hashes]:
        """It lists leaves first, and each from its head. A parent ends a run only once they go."""
        start, find = 0, self._directory.get
        for stop, block_hash in enumerate(evicted, 1):
            if find(block_hash) or stop == len(evicted):
                yield evicted[start:stop]
                start = stop

    def _locate_parent(self, parent: int) -> Place | None:
        """A new fork takes a search. It is most often in the hit of a prompt that was just sent."""
        if place := self.locate(parent):
            return place
        for holding in chain(reversed(self._by_use), reversed(self.offloaded)):
            if (position := position_of(parent, holding.hashes)) >= 0:
                self._directory.add(holding, [parent])
                return holding, position
        return None

    def append(self, parent: int | None, hashes: Hashes, key: bytes) -> Path:
        return []  # stores are few and long, so they need no shortcut

    def _index(self, holding: Holding, hashes: Hashes) -> None:
        self._directory.add(holding, filter(None, hashes[-1:]))

    def _store_again(self, holding: Holding, begin: int, hashes: Hashes, state: int) -> None:
        states, span = holding.states, slice(begin, begin + len(hashes))
        if state:
            if INFERRED in states[span]:
                self.note_removal(holding, begin)  # the engine had to compute what we inferred
            self.blocks += states[span].count(ABSENT)
            states[span] = bytes((state,)) * len(hashes)
        if (former := hashes_of(holding, begin, span.stop)) == hashes:
            self._index(holding, hashes)
        elif state or not any(former):
            self.name(holding, begin, hashes)

    def note_removal(self, holding: Holding, first: int) -> None:
        super().note_removal(holding, first)
        if first and any(holding.states[first - 1 : first]):
            self._index(holding, hashes_of(holding, first - 1, first))

    def note_unmarked(self, holding: Holding, first: int, blocks: int) -> None:
        super().note_unmarked(holding, first, blocks)
        if first:
            self._index(holding, hashes_of(holding, first - 1, first))

    def _remembered(self) -> int:
        """No tier announces a block by its hash alone, so a removed one is of no more use."""
        return 0
