"""What one backend keeps outside its GPU: in host memory, or in storage.

A tier's events may give only hashes. They become marks on the places that GPU events have named,
so a match reads a tier by position, as it does the GPU.

An engine sends one and the same event when it clears its GPU cache alone, and when it clears the
tier too. So each clear begins an epoch, a block's mark is the epoch in which it was stored, and
older blocks are in doubt until something shows whether they survived.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice

from router.cache.blocks import STEP_HOLDINGS, BlockTable, hashes_of
from router.cache.changes import Clock
from router.cache.hashes import Hashes, HashValues
from router.cache.tree import MAX_RUN_BLOCKS, Holding, Path, path_from

CPU, STORAGE = 0, 1
LAST_EPOCH = 255
# After a pull, the tier's events come before the GPU's, which alone say where the hashes belong.
MAX_UNPLACED = 65_536
_ALL_EPOCHS = bytes(range(256))
_GAPS = re.compile(b"\0+").finditer


def _from_epoch(first: int) -> bytes:
    """For `translate`: 1 for the marks from this epoch on, and 0 for others."""
    return bytes(first) + b"\1" * (256 - first)


class Tier:
    def __init__(self, number: int, clock: Clock) -> None:
        self.number = number
        self._clock = clock
        self.is_seen = False
        self.entries = 0  # of the full-attention group
        # A tier may store chunks of several blocks, and name each by its last. No event gives the
        # size, but every chunk ends at a multiple of it.
        self.chunk_blocks = 0
        self.names_chunks = False  # its events have hashes alone, and one for each chunk
        # OffloadingConnector is offered every prompt, and reports even a whole one as a hit.
        self.loads_last_block = False
        self.capacity_blocks: int | None = None  # once it has evicted
        self.side_groups: dict[int, HashValues] = {}  # their epochs
        self.unplaced: dict[int, int] = {}  # the epochs of hashes that have no place

        self.epoch = 1
        self._entries_of: Counter[int] = Counter()  # by epoch
        self._clears: list[int] = []  # the epochs that began with a clear whose reach is unknown
        self._evicted_since_clear = 0
        self.held = self.offered = _from_epoch(1)  # the second for other engines to pull
        self._unswept: list[Holding] = []  # may have marks of lost epochs

        self._has_missed = self._is_measured = self._has_inferred = False
        self._evicted_since_loss = math.inf

    @property
    def blocks(self) -> int:
        return self.entries * (max(1, self.chunk_blocks) if self.names_chunks else 1)

    @property
    def is_complete(self) -> bool:
        """It has turned over since it last had a block that the index did not know of."""
        return not self.is_seen or self._evicted_since_loss > self.entries

    @property
    def is_in_doubt(self) -> bool:
        return bool(self._clears)

    def note_missed_events(self) -> None:
        self._has_missed, self._evicted_since_loss = True, 0

    def note_first_batch(self) -> None:
        self._has_missed, self._evicted_since_loss = False, math.inf

    def note_offloading_connector(self) -> None:
        self.is_seen = self.loads_last_block = True

    def store(self, table: BlockTable, hashes: Hashes, is_described: bool) -> None:
        """A described store is one chunk."""
        self.is_seen = True
        if not is_described:
            self.names_chunks = self.loads_last_block = True
        elif self.chunk_blocks != 1 and (place := table.locate(hashes[-1])):
            self.chunk_blocks = math.gcd(self.chunk_blocks, place[0].run.depth + place[1] + 1)
        unknown = set(hashes)
        for holding, begin, end in table.spans(unknown):
            if not is_described:
                self._note_chunk_ends(holding, begin, end)
            former = self._mark(table, holding, begin, end, self.epoch)
            # No block is stored twice, though described chunks may share their first ones.
            if former and (not is_described or self.chunk_blocks == 1):
                self.note_lost(table, max(former))
        for block_hash in unknown:
            self._count(self.unplaced.pop(block_hash, 0), -1)
            self.unplaced[block_hash] = self.epoch
        self._count(self.epoch, len(unknown))
        if (excess := len(self.unplaced) - MAX_UNPLACED) > 0:
            for block_hash in list(islice(self.unplaced, excess + MAX_UNPLACED // 64)):
                self._count(self.unplaced.pop(block_hash), -1)
            self.note_missed_events()
        if self.capacity_blocks is not None:
            self._measure()

    def place(self, table: BlockTable, hashes: Iterable[int]) -> None:
        """For hashes that have just got their places."""
        for holding, begin, end in table.spans(self.unplaced.keys() & hashes):
            epochs = Counter(map(self.unplaced.pop, hashes_of(holding, begin, end), [0] * end))
            for epoch, entries in epochs.items():
                self._count(epoch, -entries)
            if live := [epoch for epoch in epochs if self.held[epoch]]:
                self._note_chunk_ends(holding, begin, end)
                self._mark(table, holding, begin, end, min(live))

    def remove(self, table: BlockTable, hashes: Hashes) -> None:
        self.is_seen = True
        before, blocks_before = self.entries, self.blocks
        epochs: set[int] = set()
        unknown = set(hashes)
        wanted = len(unknown)
        for holding, begin, end in table.spans(unknown):
            epochs.update(self._mark(table, holding, begin, end, 0))
        for block_hash in unknown:
            if self.held[epoch := self.unplaced.pop(block_hash, 0)]:
                self._count(epoch, -1)
                epochs.add(epoch)
        self._evicted_since_loss += before - self.entries
        if before - self.entries < wanted and (self.names_chunks or self.chunk_blocks <= 1):
            self.note_missed_events()
        if not epochs:
            return
        if self._clears:
            self.note_kept(min(epochs))
        self._measure(blocks_before)
        self._evicted_since_clear += wanted
        # Had older blocks survived, they would have gone by now.
        if self._clears and self._evicted_since_clear > max(self.entries, MAX_RUN_BLOCKS):
            self.note_lost(table, self._clears[-1] - 1)

    def _measure(self, blocks: int = 0) -> None:
        """A tier evicts only when it is full. After a loss, its count is off."""
        if not self._clears and not (self._has_missed and self._is_measured):
            self.capacity_blocks = max(self.capacity_blocks or 0, blocks or self.blocks)
            self._is_measured = not self._has_missed

    def store_side(self, group: int, hashes: Hashes) -> None:
        self.is_seen = True
        if (epochs := self.side_groups.get(group)) is None:
            epochs = self.side_groups[group] = HashValues(self._clock)
        for block_hash in hashes:
            epochs.put(block_hash, self.epoch)
        if epochs.shrink_to(2 * self.entries + MAX_UNPLACED):
            self.note_missed_events()

    def remove_side(self, table: BlockTable, group: int, hashes: Hashes) -> None:
        if epochs := self.side_groups.get(group):
            for block_hash in hashes:
                epochs.put(block_hash, 0)
            for holding, _, _ in table.spans(set(hashes)):
                holding.unmarked_at = table.version

    def read_side(self, group: int, hashes: Sequence[int], moment: int) -> bytes:
        epochs = self.side_groups.get(group)
        return bytes(len(hashes)) if epochs is None else epochs.read(hashes, moment)

    def _note_chunk_ends(self, holding: Holding, begin: int, end: int) -> None:
        depth = holding.run.depth
        self.chunk_blocks = math.gcd(self.chunk_blocks, depth + begin + 1, end - begin > 1)

    def _mark(
        self, table: BlockTable, holding: Holding, begin: int, end: int, epoch: int
    ) -> list[int]:
        """Epoch 0 removes the marks. Returns the epochs of the held blocks that it replaced."""
        marks = holding.marks[self.number]
        former = marks[begin:end]
        marks = marks[:begin].ljust(begin, b"\0") + bytes((epoch,)) * (end - begin) + marks[end:]
        self._set(table, holding, marks)
        epochs = [one for one in set(former) if self.held[one]]
        for one in epochs:
            self._count(one, -former.count(one))
        if epoch:
            self._count(epoch, end - begin)
            holding.marked_at = table.version
        elif former:
            table.note_unmarked(holding, begin, len(former))
        return epochs

    def _set(self, table: BlockTable, holding: Holding, marks: bytes) -> None:
        marks, (cpu, storage) = marks.rstrip(b"\0"), holding.marks
        table.set_marks(holding, (marks, storage) if self.number == CPU else (cpu, marks))

    def _count(self, epoch: int, entries: int) -> None:
        if self.held[epoch]:
            self._entries_of[epoch] += entries
            self.entries += entries

    def note_clear(self) -> None:
        self._evicted_since_clear = 0
        if self._entries_of[self.epoch]:
            self.epoch += 1
            self._clears.append(self.epoch)
        elif self.entries and self.epoch not in self._clears:
            self._clears.append(self.epoch)

    def doubted_epoch(self, table: BlockTable, path: Path, first: int, stop: int) -> int:
        """The oldest among these blocks, if the tier may have lost them in a clear. Else 0."""
        if not self._clears or first >= stop:
            return 0
        marks = table.marks_along(path, first, self.number)[: stop - first]
        epochs = [one for one in set(marks) if self.held[one] and one < self._clears[-1]]
        return min(epochs, default=0)

    def note_kept(self, epoch: int) -> None:
        """A block of this epoch has survived until now."""
        self._clears = [one for one in self._clears if one <= epoch]
        if not self._clears:
            self.offered = self.held

    def note_lost(self, table: BlockTable, epoch: int) -> None:
        """A block of this epoch is gone, and no event removed it."""
        first = next((one for one in self._clears if one > epoch), 0)
        if not first:
            return
        self._clears = [one for one in self._clears if one > first]
        self.held = self.offered = _from_epoch(first)
        self._entries_of = Counter({k: n for k, n in self._entries_of.items() if k >= first})
        self.entries = self._entries_of.total()
        self.unplaced = {one: at for one, at in self.unplaced.items() if at >= first}
        self._unswept = table.all_holdings()

    def withhold_doubted(self) -> None:
        """A pull of them failed. That may be the link's fault, so its own credit stays."""
        if self._clears:
            self.offered = _from_epoch(self._clears[-1])

    def infer(self, table: BlockTable, path: Path, first: int, since: int) -> None:
        """Credits the GPU's blocks from `first` on, except where the tier has evicted since."""
        if self.is_complete or not self.loads_last_block:
            return
        for run, _, end in path_from(path, first):
            if (holding := run.holdings.get(table.owner)) and holding.unmarked_at <= since:
                end = min(end, holding.count)
                held = holding.marks[self.number][:end].translate(self.held).ljust(end, b"\0")
                for gap in _GAPS(held, max(0, first - run.depth)):
                    begin, end = gap.span()
                    if self.names_chunks and (chunk := self.chunk_blocks) > 1:
                        for at in range(begin + (-run.depth - begin - 1) % chunk, end, chunk):
                            self._mark(table, holding, at, at + 1, self.epoch)
                    else:
                        self._mark(table, holding, begin, end, self.epoch)
                    self._has_inferred = True

    def may_differ(self, table: BlockTable, path: Path, first: int, stop: int) -> bool:
        """Whether a hit that takes these blocks from here may be wrong, though no event is lost."""
        # No event will tell when a block whose hash is unknown goes.
        if self._has_inferred and first < stop and not all(table.hashes_along(path, stop)[first:]):
            return True
        if not self.unplaced:
            return False
        # It may have the next from a pull that was given up. Another backend knows that hash.
        block = stop + max(1, self.chunk_blocks) - 1
        for run, _, _ in path_from(path, block)[:1]:
            for holding in run.holdings.values():
                at = block - run.depth
                if not self.unplaced.keys().isdisjoint(hashes_of(holding, at, at + 1)):
                    return True
        return False

    def revoke(self, table: BlockTable, path: Path, block: int, since: int) -> None:
        """The engine lacked this block's chunk at `since`. Of later ones that says nothing."""
        chunk = max(1, self.chunk_blocks)
        block += chunk - 1 - block % chunk
        for run, _, _ in path_from(path, block)[:1]:
            if (holding := run.holdings.get(table.owner)) and holding.marked_at <= since:
                at = block - run.depth
                if at < len(holding.marks[self.number]):
                    self._mark(table, holding, at, at + 1, 0)

    def shrink(self, table: BlockTable, blocks: int) -> bool:
        """One step of forgetting the oldest, and what a clear took. As `BlockTable.shrink`."""
        if self._is_measured and self.capacity_blocks and not self._clears:
            blocks = min(blocks, self.capacity_blocks * 5 // 4)  # lost removals would pile up
        for _ in range(STEP_HOLDINGS):
            if self._unswept:
                self._sweep(table, self._unswept.pop())
            elif self.blocks > blocks and (holding := self._oldest(table)):
                self.forget(table, holding)
            else:
                return False
        return True

    def _oldest(self, table: BlockTable) -> Holding | None:
        oldest = islice(table.offloaded, STEP_HOLDINGS)
        return next((holding for holding in oldest if holding.marks[self.number]), None)

    def forget(self, table: BlockTable, holding: Holding) -> None:
        if marks := holding.marks[self.number]:
            self._mark(table, holding, 0, len(marks), 0)
            self.note_missed_events()
        table.trim_now(holding)

    def _sweep(self, table: BlockTable, holding: Holding) -> None:
        if marks := holding.marks[self.number]:
            lost = self.held.index(1)
            if (kept := marks.translate(bytes(lost) + _ALL_EPOCHS[lost:])) != marks:
                self._set(table, holding, kept)
                table.trim_now(holding)
