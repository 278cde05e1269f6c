"""One backend's full-attention blocks: where each engine hash sits in the tree, and its state."""

from collections.abc import Iterator
from itertools import count, islice, takewhile

from router.cache.hashes import (
    HASH_BYTES,
    UNKNOWN,
    Directory,
    Hashes,
    pack_hash,
    pop_all,
    position_of,
    unpack,
)
from router.cache.tree import (
    ABSENT,
    ANNOUNCED,
    INFERRED,
    NO_MARKS,
    Holding,
    Marks,
    Path,
    PrefixTree,
    Run,
    path_from,
)

_ANNOUNCED = bytes([ANNOUNCED])
_INFER = bytes.maketrans(bytes([ABSENT]), bytes([INFERRED]))
# A removed block keeps its hash for a while, since another tier may announce it by hash alone.
_MIN_REMEMBERED_BLOCKS = 256
# Freeing goes in steps, with requests in between. This many holdings take about a millisecond.
STEP_HOLDINGS = 64

Place = tuple[Holding, int]
_owners = count(1)


def hashes_of(holding: Holding, begin: int, end: int) -> Hashes:
    return unpack(holding.hashes[begin * HASH_BYTES : end * HASH_BYTES])


class BlockTable:
    def __init__(self, tree: PrefixTree) -> None:
        self.tree = tree
        self.owner = next(_owners)
        self.blocks = 0  # on the GPU
        self.places = 0  # blocks in any tier, and the removed ones that are still on record
        self.offloaded_places = 0
        self.version = 0  # orders changes against dispatches
        self._directory = Directory()
        # Engines do not deduplicate: copies beyond the first, and when the last was stored.
        self._spares: dict[int, tuple[int, int]] = {}
        # A holding is in one of these two, oldest first. The second is for those that only other
        # tiers keep, and has their places.
        self._by_use: dict[Holding, None] = {}
        self.offloaded: dict[Holding, int] = {}
        self._untrimmed: dict[Holding, int] = {}
        self.untrimmed_blocks = 0
        self._last_removed: Place | None = None

    def locate(self, block_hash: int) -> Place | None:
        holding = self._directory.get(block_hash)
        if holding is None:
            return None
        position = position_of(block_hash, holding.hashes)
        # A faulty engine may give one hash to two blocks.
        return (holding, position) if position >= 0 else None

    def _locate_parent(self, parent: int) -> Place | None:
        return self.locate(parent)

    def spans(self, hashes: set[int]) -> Iterator[tuple[Holding, int, int]]:
        """Where they are, with neighbours joined. Only the unknown ones stay in the set."""
        has = hashes.__contains__
        for block_hash in list(hashes):
            if has(block_hash) and (place := self.locate(block_hash)):
                holding, at = place
                own = unpack(holding.hashes)
                begin = at - len(list(takewhile(has, reversed(own[:at]))))
                end = at + len(list(takewhile(has, own[at:])))
                hashes.difference_update(own[begin:end])
                yield holding, begin, end

    def hashes_along(self, path: Path, blocks: int) -> Hashes:
        """Of the first `blocks`, or as many as the path has."""
        packed = bytearray()
        for run, _, end in path:
            if run.depth >= blocks:
                break
            end = min(end, blocks - run.depth)
            if holding := run.holdings.get(self.owner):
                packed += holding.hashes[: end * HASH_BYTES]
            packed += bytes((run.depth + end) * HASH_BYTES - len(packed))
        return unpack(packed)

    def marks_along(self, path: Path, first: int, tier: int) -> bytes:
        """One tier's marks from a block on."""
        rest, parts = path_from(path, first), []
        for run, _, end in rest:
            holding = run.holdings.get(self.owner)
            parts.append(holding.marks[tier][:end].ljust(end, b"\0") if holding else bytes(end))
        return b"".join(parts)[first - rest[0][0].depth :] if rest else b""

    def marked_until(self, path: Path, block: int, tier: int, counted: bytes) -> int:
        """The first block from this one on that has no mark which `counted` translates to 1."""
        owner = self.owner
        for run, _, end in path_from(path, block):
            if (holding := run.holdings.get(owner)) is None:
                break
            marks, depth = holding.marks[tier], run.depth
            if not counted[1]:  # else every mark counts
                marks = marks.translate(counted)
            if (gap := marks.find(0, block - depth, end)) >= 0:
                return depth + gap
            if len(marks) < end:
                return max(block, depth + len(marks))
            block = depth + end
        return block

    def states_along(self, path: Path) -> bytearray:
        """Up to the first block that has no place."""
        states = bytearray()
        for run, _, end in path:
            if len(states) < run.depth or not (holding := run.holdings.get(self.owner)):
                break
            states += holding.states[:end]
        return states

    def holdings_along(self, path: Path) -> list[Holding]:
        owner = self.owner
        return [run.holdings[owner] for run, _, _ in path if owner in run.holdings]

    def all_holdings(self) -> list[Holding]:
        return [*self._by_use, *self.offloaded]

    def is_announced(self, key: bytes, blocks: int) -> bool:
        """Whether a prompt's leading `blocks` are all held, and an event stored the last."""
        states = self.states_along(self.tree.path_of(key, blocks))
        return len(states) == blocks and ANNOUNCED in states[-1:] and ABSENT not in states

    def touch(self, path: Path) -> list[Holding]:
        """Notes a use, the head last, as engines do."""
        holdings, by_use = self.holdings_along(path), self._by_use
        for holding in reversed(holdings):
            if holding in by_use:
                by_use[holding] = by_use.pop(holding)
        return holdings

    def append(self, parent: int | None, hashes: Hashes, key: bytes) -> Path:
        """The shortcut for most stores, which add to the end of a run. Empty for any other."""
        holding = None if parent is None else self._directory.get(parent)
        if holding is None or not holding.hashes.endswith(pack_hash(parent)):
            return []
        run, begin, added = holding.run, len(holding.states), len(hashes)
        if not self.tree.extend(run, begin, key):
            return []
        self._use(holding)
        holding.hashes += hashes
        holding.states += _ANNOUNCED * added
        self._directory.add(holding, hashes)
        self.blocks += added
        self.places += added
        return [(run, begin, begin + added)]

    def store(self, parent: int | None, hashes: Hashes, key: bytes, state: int = ANNOUNCED) -> Path:
        """Empty if the parent is unknown. ABSENT records the hashes' places without credit."""
        if parent is None:
            path = self.tree.walk(key, len(hashes), self.tree.root, 0, grow=True)
        elif place := self._locate_parent(parent):
            path = self.tree.walk(key, len(hashes), place[0].run, place[1] + 1, grow=True)
        else:
            return []
        done = 0
        for run, begin, end in path:
            holding = self._holding(run)
            known = min(end, len(holding.states)) - begin
            if known:
                self._store_again(holding, begin, hashes[done : done + known], state)
            new = hashes[done + known : done + end - begin]
            holding.hashes += new
            holding.states += bytes((state,)) * len(new)
            self._index(holding, new)
            self.places += len(new)
            if state:
                self.blocks += len(new)
            else:
                self.trim_later(holding)
            done += end - begin
        return path

    def _index(self, holding: Holding, hashes: Hashes) -> None:
        self._directory.add(holding, hashes)

    def _store_again(self, holding: Holding, begin: int, hashes: Hashes, state: int) -> None:
        states = holding.states
        span = slice(begin, begin + len(hashes))
        former = hashes_of(holding, begin, span.stop)
        if state and former == hashes and states.count(ABSENT, begin, span.stop) == len(hashes):
            states[span] = bytes((state,)) * len(hashes)
            self.blocks += len(hashes)
            return
        if state and INFERRED in states[span]:
            self.note_removal(holding, begin)  # the engine had to compute what we inferred
        if is_unnamed := not any(former):  # quicker than naming each
            self.name(holding, begin, hashes)
        for offset, block_hash in enumerate(hashes):
            position = begin + offset
            if former[offset] != block_hash:
                # A tier's event may leave out a salt or an image, so it overrules no other.
                if not is_unnamed and (state or former[offset] == UNKNOWN):
                    self.name(holding, position, hashes[offset : offset + 1])
            elif state and states[position] == ANNOUNCED:
                copies, _ = self._spares.get(block_hash, (0, 0))
                self._spares[block_hash] = copies + 1, self.version
            if state:
                self.blocks += not states[position]
                states[position] = state

    def name(self, holding: Holding, begin: int, hashes: Hashes) -> None:
        end = begin + len(hashes)
        self._unname(holding, begin, end)
        holding.hashes[begin * HASH_BYTES : end * HASH_BYTES] = hashes.tobytes()
        self._index(holding, hashes)

    def chains(self, evicted: Hashes) -> Iterator[Hashes]:
        """An engine's removals as lists for `remove_last`. It evicts a chain from the tail."""
        yield evicted[::-1]

    def remove_last(self, hashes: Hashes) -> bool:
        """Takes the last hash off the list and removes one copy. False if the hash is unknown.

        Where the hashes before it are the blocks before it, they go in the same step.
        """
        last = hashes[-1]
        holding = self._directory.get(last)
        if holding is None or not (stop := position_of(last, holding.hashes) + 1):
            return False
        chained = min(stop, len(hashes))
        while chained > 1 and not self._are_single(holding, stop, hashes[-chained:]):
            chained //= 2
        del hashes[-chained:]
        if last in self._spares:
            copies, stored_at = self._spares.pop(last)
            if copies > 1:
                self._spares[last] = copies - 1, stored_at
        else:
            self._vacate(holding, stop - chained, chained)
        return True

    def _are_single(self, holding: Holding, stop: int, chain: Hashes) -> bool:
        """Whether these are the blocks before `stop`, and have no spares."""
        if not holding.hashes.endswith(chain, 0, stop * HASH_BYTES):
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
        run, owner = holding.run, self.owner
        if not position and run.parent and owner in run.parent.holdings:
            holding, position = run.parent.holdings[owner], run.depth - run.parent.depth
        states = holding.states
        if not 0 < position <= len(states) or any(states[position : position + 1]):
            return False
        if states[position - 1] != INFERRED or any(hashes_of(holding, position - 1, position)):
            return False
        fork = holding.run.branches.get(position)
        for branch in fork.runs.values() if fork else ():
            if owner in branch.holdings and branch.holdings[owner].states[0]:
                return False
        self._vacate(holding, position - 1)
        return True

    def note_removal(self, holding: Holding, first: int) -> None:
        """Before the states change."""
        self.tree.note_change(self.owner, holding)
        if holding.run.intact:
            holding.run.intact.pop(self.owner, None)
        if holding.removed_at != self.version or first < holding.removed_from:
            holding.removed_at, holding.removed_from = self.version, first

    def set_marks(self, holding: Holding, marks: Marks) -> None:
        self.tree.note_change(self.owner, holding)
        holding.marks = NO_MARKS if marks == NO_MARKS else marks

    def note_unmarked(self, holding: Holding, first: int, blocks: int) -> None:
        holding.unmarked_at = self.version
        self.trim_later(holding, blocks)

    def _vacate(self, holding: Holding, first: int, blocks: int = 1) -> None:
        if held := blocks - holding.states.count(ABSENT, first, first + blocks):
            self.note_removal(holding, first)
            holding.states[first : first + blocks] = bytes(blocks)
            self.blocks -= held
            self._last_removed = holding, first
            self.trim_later(holding, held)

    def vacate_all(self) -> None:
        """Keeps the places, for the sake of other tiers."""
        for holding in self._by_use:
            self._vacate(holding, 0, len(holding.states))
        self._spares, self._last_removed = {}, None

    def infer(self, key: bytes, blocks: int) -> Place:
        """Credits a prompt's leading blocks without events. Returns the place of the last."""
        path = self.tree.path_of(key, blocks, grow=True)
        for run, _, end in reversed(path):
            holding = self._holding(run)
            states = holding.states
            if (missing := end - len(states)) > 0:
                holding.hashes += bytes(missing * HASH_BYTES)
                states += bytes(missing)
                self.places += missing
            if absent := states.count(ABSENT, 0, end):
                self.blocks += absent
                states[:end] = states[:end].translate(_INFER)
        run, _, end = path[-1]
        return run.holdings[self.owner], end - 1

    def revoke(self, path: Path, first: int, stop: int, since: int) -> None:
        """The engine lacked these blocks at `since`; only a copy stored after that is real."""
        for run, _, end in path_from(path, first):
            holding = run.holdings.get(self.owner)
            begin, end = max(0, first - run.depth), min(end, stop - run.depth)
            if not holding or begin >= end or not (hashes := hashes_of(holding, begin, end)):
                continue
            self.note_removal(holding, begin)
            if self._spares.keys().isdisjoint(hashes):
                self._vacate(holding, begin, len(hashes))
                continue
            for position, block_hash in enumerate(hashes, begin):
                if self._spares.pop(block_hash, (0, 0))[1] <= since:
                    self._vacate(holding, position)
        self._last_removed = None

    def shrink(self, blocks: int, places: int) -> bool:
        """One step of forgetting the least recently used. Returns whether more are due.

        Lost removals would else pile up, and each keeps the removed blocks before it on record.
        """
        if self.blocks <= blocks and self.places <= places:
            return False
        for _ in range(STEP_HOLDINGS):
            if self.blocks > blocks:
                holding = next(iter(self._by_use))
                held = len(holding.states.rstrip(b"\0"))
                self.forget(holding, max(0, held - (self.blocks - blocks)))
            elif self.places - self.offloaded_places - self.untrimmed_blocks > places:
                self.forget(next(iter(self._by_use)), 0)
            else:
                return False
        return True

    def forget(self, holding: Holding, first: int) -> None:
        """Its blocks on the GPU from `first` on, and at once the places that no tier needs."""
        blocks = len(holding.states) - first
        self.blocks -= blocks - holding.states.count(ABSENT, first)
        self.note_removal(holding, first)
        holding.states[first:] = bytes(blocks)
        if self._spares:
            pop_all(self._spares, hashes_of(holding, first, first + blocks))
        self.trim_now(holding)

    def dismantle(self) -> bool:
        """One step of taking a table that is no longer used out of the tree. As `shrink`."""
        shards, self._untrimmed, self._last_removed = self._directory.shards, {}, None
        if shards and len(shards.pop()) > STEP_HOLDINGS * 256:
            return True
        for holdings in (self._by_use, self.offloaded):
            for _ in range(min(STEP_HOLDINGS, len(holdings))):
                run = holdings.popitem()[0].run
                del run.holdings[self.owner]
                if run.intact:
                    run.intact.pop(self.owner, None)
                self.tree.prune(run)
        if not (has_more := bool(shards or self._by_use or self.offloaded)):
            self.blocks = self.places = 0
        return has_more

    def trim_later(self, holding: Holding, blocks: int = 1) -> None:
        self._untrimmed[holding] = self._untrimmed.get(holding, 0) + blocks
        self.untrimmed_blocks += blocks

    def trim(self) -> bool:
        """One step of freeing the blocks that were removed longest ago. As `shrink`."""
        if not self.untrimmed_blocks or self.untrimmed_blocks <= (kept := self._remembered()):
            return False
        for holding in list(islice(self._untrimmed, STEP_HOLDINGS)):
            self.trim_now(holding)
            if self.untrimmed_blocks <= kept:
                return False
        return True

    def _remembered(self) -> int:
        return max(_MIN_REMEMBERED_BLOCKS, self.blocks // 16)

    def trim_now(self, holding: Holding) -> None:
        self.untrimmed_blocks -= self._untrimmed.pop(holding, 0)
        on_gpu, places = len(holding.states.rstrip(b"\0")), len(holding.states)
        keep = max(on_gpu, len(holding.marks[0]), len(holding.marks[1]))
        if not on_gpu:
            self._by_use.pop(holding, None)
            self.offloaded_places += keep - self.offloaded.get(holding, 0)
            self.offloaded[holding] = keep
        if keep == places:
            return
        self._unname(holding, keep, places)
        self.places -= places - keep
        del holding.states[keep:], holding.hashes[keep * HASH_BYTES :]
        if not keep:
            del self.offloaded[holding], holding.run.holdings[self.owner]
            if self._last_removed and self._last_removed[0] is holding:
                self._last_removed = None
        self.tree.prune(holding.run)

    def _unname(self, holding: Holding, begin: int, end: int) -> None:
        hashes = hashes_of(holding, begin, end)
        self._directory.remove(holding, hashes)
        if self._spares:
            pop_all(self._spares, hashes)

    def _holding(self, run: Run) -> Holding:
        """For a change."""
        holding = run.holdings.get(self.owner)
        if holding is None:
            shard = self._directory.shard_with_room()
            holding = run.holdings[self.owner] = Holding(run, bytearray(), bytearray(), shard=shard)
        self._use(holding)
        return holding

    def _use(self, holding: Holding) -> None:
        if self._by_use.pop(holding, True):
            self.offloaded_places -= self.offloaded.pop(holding, 0)
        self._by_use[holding] = None
        self.tree.note_change(self.owner, holding)
