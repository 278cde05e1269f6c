"""One backend's full-attention blocks: where each engine hash sits in the tree, and its state."""

import sys
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator
from itertools import repeat
from typing import Any

from router.cache.events import EngineHash, Hashes
from router.cache.tree import (
    ABSENT,
    ANNOUNCED,
    INFERRED,
    ChangeLog,
    Claim,
    Clock,
    Holding,
    Path,
    PrefixTree,
    Run,
    TreeMatch,
)

_ANNOUNCED = bytes([ANNOUNCED])
_INFER = bytes.maketrans(bytes([ABSENT]), bytes([INFERRED]))
# A removed block keeps its hash for a while, since another tier may announce it by hash alone.
_MIN_REMEMBERED_BLOCKS = 256
# Under churn a dict grows to as much as 120 bytes an entry, and a copy of it takes half.
_MAX_ENTRY_BYTES = 80
_LARGE_TABLE_ENTRIES = 1 << 16

Place = tuple[Holding, int]


class BlockTable:
    _UNNAMED: int | None = None  # in place of the hash of an inferred block

    def __init__(
        self, tree: PrefixTree, offloaded: Collection[EngineHash | None], clock: Clock
    ) -> None:
        self.tree = tree
        self.blocks = 0
        self.places = 0  # blocks, and the removed ones that are still on record
        self.version = 0  # orders changes against dispatches
        self._offloaded = offloaded  # hashes that other tiers hold, whose places must be kept
        # To numbers of holdings, since the garbage collector skips a dict of plain values.
        self._by_hash: dict[EngineHash | None, int] = {}
        self._last_number = 0
        # Engines do not deduplicate: copies beyond the first, and when the last was stored.
        self._spares: dict[EngineHash | None, tuple[int, int]] = {}
        self._by_use: OrderedDict[int, Holding] = OrderedDict()  # by number, oldest first
        self._untrimmed: OrderedDict[Holding, int] = OrderedDict()
        self._untrimmed_blocks = 0
        self._last_removed: Place | None = None
        self._former_counts = ChangeLog[int](clock)  # by run
        self._former_claims = ChangeLog[tuple[tuple[int, int], ...]](clock)

    def match_at(self, path: Path, moment: int) -> TreeMatch:
        """This table's part of a match, as it was. Raises ForgottenError."""
        found, held = TreeMatch(path, {}, {}, {}), 0
        for run, _, end in path:
            if held == run.depth:
                present = run.holdings[self].count if self in run.holdings else 0
                held += min(end, self._former_counts.value_at(moment, run, present))
            for stop, prompt_end in self._former_claims.value_at(moment, run, self._claims_on(run)):
                found.add_claim(self, run.depth + min(end, stop), prompt_end)
        found.held[self] = held
        return found

    def _claims_on(self, run: Run) -> tuple[tuple[int, int], ...]:
        return tuple(
            {(end, one.prompt_end) for one, end in run.claims.items() if one.owner is self}
        )

    def _note_change(self, holding: Holding) -> None:
        if holding.noted_at != (moment := self._former_counts.clock.moment):
            holding.noted_at = moment
            self._former_counts.note(holding.run, holding.count)

    def claim(self, claim: Claim, key: bytes, blocks: int, held: int) -> None:
        """Marks only the runs beyond `held`, so that hot prefixes collect no claims."""
        prompt = claim.prompt
        is_whole = prompt.known_tokens + prompt.layout.sibling_tokens == prompt.total_tokens
        claim.prompt_end = blocks if is_whole else 0
        for run, _, end in self.tree.walk(key, blocks, grow=True):
            if run.depth + end > held:
                self._former_claims.note(run, self._claims_on(run))
                run.claims[claim] = end
                claim.runs.append(run)

    def release(self, claim: Claim) -> None:
        while claim.runs:
            run = claim.runs.pop()
            self._former_claims.note(run, self._claims_on(run))
            del run.claims[claim]
            self.tree.prune(run)

    def locate(self, block_hash: EngineHash) -> Place | None:
        holding = self._by_use.get(self._by_hash.get(block_hash, 0))
        if holding is None:
            return None
        hashes = holding.hashes
        if hashes and hashes[-1] == block_hash:
            return holding, len(hashes) - 1
        try:
            return holding, hashes.index(block_hash)
        except ValueError:
            return None  # a faulty engine gave one hash to two blocks

    def _locate_parent(self, parent: EngineHash) -> Place | None:
        return self.locate(parent)

    def hashes_along(self, path: Path) -> list[EngineHash | None]:
        hashes: list[EngineHash | None] = []
        for run, _, end in path:
            if holding := run.holdings.get(self):
                hashes += holding.hashes[:end]
            hashes += repeat(None, run.depth + end - len(hashes))
        return hashes

    def holdings_along(self, path: Path) -> list[Holding]:
        return [holding for run, _, _ in path if (holding := run.holdings.get(self))]

    def is_announced(self, key: bytes, blocks: int) -> bool:
        """Whether a prompt's leading `blocks` are all held, and an event stored the last."""
        states = bytearray()
        for run, _, end in self.tree.walk(key, blocks):
            if holding := run.holdings.get(self):
                states += holding.states[:end]
        return len(states) == blocks and ANNOUNCED in states[-1:] and ABSENT not in states

    def touch(self, path: Path) -> list[Holding]:
        """Notes a use, the head last, as engines do."""
        holdings = self.holdings_along(path)
        for holding in reversed(holdings):
            self._by_use.move_to_end(holding.number)
        return holdings

    def append(self, parent: EngineHash | None, hashes: list[EngineHash], key: bytes) -> Path:
        """The shortcut for most stores, which add to the end of a run. Empty for any other."""
        holding = self._by_use.get(self._by_hash.get(parent, 0))
        if holding is None or holding.hashes[-1:] != (parent,):
            return []
        run, begin = holding.run, len(holding.hashes)
        if not self.tree.extend(run, begin, key):
            return []
        count, number, by_hash = len(hashes), holding.number, self._by_hash
        self._note_change(holding)
        holding.hashes += tuple(hashes)
        holding.states += _ANNOUNCED * count
        for block_hash in hashes:
            by_hash[block_hash] = number
        self._by_use.move_to_end(number)
        self.blocks += count
        self.places += count
        return [(run, begin, begin + count)]

    def store(
        self, parent: EngineHash | None, hashes: Hashes, key: bytes, state: int = ANNOUNCED
    ) -> Path:
        """Empty if the parent is unknown. ABSENT records the hashes' places without credit."""
        if parent is None:
            path = self.tree.walk(key, len(hashes), grow=True)
        elif place := self._locate_parent(parent):
            path = self.tree.walk(key, len(hashes), place[0].run, place[1] + 1, grow=True)
        else:
            return []
        done = 0
        for run, begin, end in path:
            holding = self._holding(run)
            known = min(end, len(holding.hashes)) - begin
            if known:
                self._store_again(holding, begin, hashes[done : done + known], state)
            new = hashes[done + known : done + end - begin]
            self._extend(holding, new)
            holding.states += bytes((state,)) * len(new)
            self.places += len(new)
            if state:
                self.blocks += len(new)
            else:
                self.trim_later(holding)
            done += end - begin
        return path

    def _extend(self, holding: Holding, hashes: Hashes) -> None:
        holding.hashes += tuple(hashes)
        if hashes and hashes[-1] is not None:
            self._by_hash.update(zip(hashes, repeat(holding.number)))

    def _store_again(self, holding: Holding, begin: int, hashes: Hashes, state: int) -> None:
        states = holding.states
        span = slice(begin, begin + len(hashes))
        if state and holding.hashes[span] == tuple(hashes) and not any(states[span]):
            states[span] = bytes((state,)) * len(hashes)
            self.blocks += len(hashes)
            return
        if state and INFERRED in states[span]:
            self.note_removal(holding, begin)  # the engine had to compute what we inferred
        if holding.hashes[span].count(None) == len(hashes):  # quicker than naming each
            holding.hashes = (*holding.hashes[:begin], *hashes, *holding.hashes[span.stop :])
            self._by_hash.update(zip(hashes, repeat(holding.number)))
        for position, block_hash in enumerate(hashes, begin):
            if holding.hashes[position] != block_hash:
                # A tier's event may leave out a salt or an image, so it overrules no other.
                if state or holding.hashes[position] is None:
                    self.name((holding, position), block_hash)
            elif state and states[position] == ANNOUNCED:
                copies, _ = self._spares.get(block_hash, (0, 0))
                self._spares[block_hash] = copies + 1, self.version
            if state:
                self.blocks += not states[position]
                states[position] = state

    def name(self, place: Place, block_hash: EngineHash | None) -> None:
        holding, position = place
        hashes = holding.hashes
        self._unname(hashes[position : position + 1])
        holding.hashes = (*hashes[:position], block_hash, *hashes[position + 1 :])
        self._by_hash[block_hash] = holding.number

    def chains(self, evicted: list[EngineHash]) -> Iterator[list[EngineHash]]:
        """An engine's removals as lists for `remove_last`. It evicts a chain from the tail."""
        yield evicted[::-1]

    def remove_last(self, hashes: list[EngineHash]) -> bool:
        """Takes the last hash off the list and removes one copy. False if the hash is unknown.

        Where the hashes before it are the blocks before it, they go in the same step.
        """
        last = hashes[-1]
        holding = self._by_use.get(self._by_hash.get(last, 0))
        if holding is None:
            return False
        stop = len(holding.states.rstrip(b"\0"))  # engines evict from the tail
        if not stop or holding.hashes[stop - 1] != last:
            place = self.locate(last)
            if place is None:
                return False
            stop = place[1] + 1
        count = min(stop, len(hashes))
        while count > 1 and not self._are_single(holding, stop, hashes, count):
            count //= 2
        del hashes[-count:]
        if last in self._spares:
            copies, stored_at = self._spares.pop(last)
            if copies > 1:
                self._spares[last] = copies - 1, stored_at
        else:
            self._vacate(holding, stop - count, count)
        return True

    def _are_single(
        self, holding: Holding, stop: int, hashes: list[EngineHash], count: int
    ) -> bool:
        """Whether the last `count` hashes are the blocks before `stop`, and have no spares."""
        if holding.hashes[stop - count] != hashes[-count]:
            return False
        chain = tuple(hashes[-count:])
        if holding.hashes[stop - count : stop] != chain:
            return False
        return not self._spares or self._spares.keys().isdisjoint(chain)

    def remove_adopted(self) -> bool:
        """Takes the removal of an unknown hash for that of an adopted block.

        Adopted blocks have no hashes, but a chain is evicted from its tail in one go: the unknown
        hashes that follow the removal of a known block are its ancestors, up to a fork in use.
        """
        if self._last_removed is None:
            return False
        (holding, position), self._last_removed = self._last_removed, None
        run = holding.run
        if not position and run.parent and self in run.parent.holdings:
            holding, position = run.parent.holdings[self], run.depth - run.parent.depth
        states = holding.states
        if not 0 < position <= len(states) or any(states[position : position + 1]):
            return False
        if states[position - 1] != INFERRED or holding.hashes[position - 1] != self._UNNAMED:
            return False
        for branch in holding.run.branches.get(position, {}).values():
            if self in branch.holdings and branch.holdings[self].states[0]:
                return False
        self._vacate(holding, position - 1)
        return True

    def note_removal(self, holding: Holding, first: int) -> None:
        """Before the states change."""
        self._note_change(holding)
        if holding.run.intact:
            holding.run.intact.discard(self)
        if holding.removed_at != self.version or first < holding.removed_from:
            holding.removed_at, holding.removed_from = self.version, first

    def _vacate(self, holding: Holding, first: int, count: int = 1) -> None:
        if held := count - holding.states.count(ABSENT, first, first + count):
            self.note_removal(holding, first)
            holding.states[first : first + count] = bytes(count)
            self.blocks -= held
            self._last_removed = holding, first
            self.trim_later(holding, held)

    def infer(self, key: bytes, blocks: int) -> Place:
        """Credits a prompt's leading blocks without events. Returns the place of the last."""
        path = self.tree.walk(key, blocks, grow=True)
        for run, _, end in reversed(path):
            holding = self._holding(run)
            missing = max(0, end - len(holding.states))
            self._extend(holding, (self._UNNAMED,) * missing)
            holding.states += bytes(missing)
            self.places += missing
            self.blocks += holding.states.count(ABSENT, 0, end)
            holding.states[:end] = holding.states[:end].translate(_INFER)
        run, _, end = path[-1]
        return run.holdings[self], end - 1

    def revoke(self, path: Path, first: int, stop: int, since: int) -> None:
        """The engine lacked these blocks at `since`; only a copy stored after that is real."""
        for run, _, end in path:
            if holding := run.holdings.get(self):
                last = min(end, len(holding.states), stop - run.depth)
                for position in range(max(0, first - run.depth), last):
                    self.note_removal(holding, position)
                    _, stored_at = self._spares.pop(holding.hashes[position], (0, 0))
                    if stored_at <= since:
                        self._vacate(holding, position)
        self._last_removed = None

    def shrink_to(self, blocks: int) -> None:
        """Forgets the least recently used blocks. Lost removals would else pile up."""
        while self.blocks > blocks:
            holding = next(iter(self._by_use.values()))
            held = len(holding.states.rstrip(b"\0"))
            self._forget(holding, max(0, held - (self.blocks - blocks)))
            if holding.states and not any(holding.states):
                self._by_use.move_to_end(holding.number)  # only other tiers keep it

    def drop_fragments(self, places: int) -> None:
        """One block whose removal was lost keeps all the removed ones before it on record."""
        while self.places - self._untrimmed_blocks > places and not self._offloaded:
            self._forget(next(iter(self._by_use.values())), 0)

    def clear(self) -> None:
        if not self._offloaded:
            self._by_hash = {}  # quicker than one by one
        for holding in list(self._by_use.values()):
            self._forget(holding, 0)

    def _forget(self, holding: Holding, first: int) -> None:
        count = len(holding.states) - first
        self.blocks -= count - holding.states.count(ABSENT, first)
        self.note_removal(holding, first)
        holding.states[first:] = bytes(count)
        if self._spares:
            _pop_all(self._spares, holding.hashes[first:])
        self._trim(holding)

    def trim_later(self, holding: Holding, blocks: int = 1) -> None:
        self._untrimmed[holding] = self._untrimmed.get(holding, 0) + blocks
        self._untrimmed_blocks += blocks

    def trim(self) -> None:
        """Frees the blocks that were removed longest ago."""
        while self._untrimmed_blocks > max(_MIN_REMEMBERED_BLOCKS, self.blocks // 16):
            self._trim(next(iter(self._untrimmed)))

    def _trim(self, holding: Holding) -> None:
        self._untrimmed_blocks -= self._untrimmed.pop(holding, 0)
        keep = len(holding.states.rstrip(b"\0"))
        if self._offloaded:
            kept = bytes(block_hash in self._offloaded for block_hash in holding.hashes[keep:])
            keep += len(kept.rstrip(b"\0"))
        self._unname(holding.hashes[keep:])
        self.places -= len(holding.states) - keep
        holding.hashes = holding.hashes[:keep]
        del holding.states[keep:]
        if not keep:
            del self._by_use[holding.number], holding.run.holdings[self]
            if self._last_removed and self._last_removed[0] is holding:
                self._last_removed = None
        self.tree.prune(holding.run)
        # A tight table is soon rebuilt again, and rebuilding a large one holds up the event loop.
        entries = len(self._by_hash)
        slack = 1 if entries < _LARGE_TABLE_ENTRIES else 3
        if sys.getsizeof(self._by_hash) > slack * _MAX_ENTRY_BYTES * entries:
            self._by_hash = dict(self._by_hash)

    def _unname(self, hashes: Hashes) -> None:
        _pop_all(self._by_hash, hashes)
        if self._spares:
            _pop_all(self._spares, hashes)

    def _holding(self, run: Run) -> Holding:
        """For a change."""
        holding = run.holdings.get(self)
        if holding is None:
            self._last_number += 1
            holding = Holding(run, self._last_number)
            run.holdings[self] = self._by_use[holding.number] = holding
        else:
            self._by_use.move_to_end(holding.number)
        self._note_change(holding)
        return holding


def _pop_all(mapping: dict[EngineHash | None, Any], keys: Iterable[EngineHash | None]) -> None:
    deque(map(mapping.pop, keys, repeat(None)), maxlen=0)  # a loop that runs in C
