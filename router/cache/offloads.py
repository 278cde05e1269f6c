"""Sorts one backend's events of other media than the GPU into its tiers."""

from router.cache.blocks import BlockTable
from router.cache.events import BlockRemoved, BlockStored, EngineHash
from router.cache.hashes import Hashes, short_hash, short_hashes
from router.cache.keys import Geometry, event_key
from router.cache.shared import Shared
from router.cache.tiers import CPU, LAST_EPOCH, MAX_UNPLACED, STORAGE, Tier
from router.cache.tree import ABSENT, MAX_RUN_BLOCKS

MAX_GROUPS = 64


class Offloads:
    """`lead` is the number of the full-attention group."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._counted_blocks = 0
        # Stores of a hash each, by tier and group, which cost far less together.
        self.waiting: dict[tuple[int, int | None], list[EngineHash]] = {}
        self.start_over()

    def start_over(self) -> None:
        self.tiers = Tier(CPU, self._shared.clock), Tier(STORAGE, self._shared.clock)
        self.is_seen = self.has_changed = False
        self._allowance()

    def note_hashes(self, event: BlockStored) -> None:
        key = _tier_number(event.medium), event.group_idx
        if key in self.waiting:
            self.waiting[key] += event.block_hashes
        elif 0 <= (event.group_idx or 0) < MAX_GROUPS:
            self.waiting[key] = list(event.block_hashes)

    def may_wait(self) -> bool:
        return sum(map(len, self.waiting.values())) < MAX_UNPLACED // 4

    def flush(self, table: BlockTable, lead: int) -> None:
        waiting, self.waiting = self.waiting, {}
        for (number, group), hashes in waiting.items():
            self._store(self.tiers[number], table, group, lead, short_hashes(hashes), False)

    def store_described(
        self, table: BlockTable, lead: int, event: BlockStored, geometry: Geometry, is_radix: bool
    ) -> None:
        hashes, group = short_hashes(event.block_hashes), event.group_idx
        if not hashes or not 0 <= (group or 0) < MAX_GROUPS:
            return
        # Only some connectors describe the blocks that were never seen on the GPU.
        is_unseen = group in (None, lead) and not table.locate(hashes[-1])
        if is_unseen and (key := event_key(event, geometry)):
            parent = event.parent_block_hash
            table.store(None if parent is None else short_hash(parent), hashes, key, ABSENT)
        tier = self.tiers[_tier_number(event.medium)]
        if is_radix:
            tier.chunk_blocks = 1
        self._store(tier, table, group, lead, hashes, True)

    def _store(
        self,
        tier: Tier,
        table: BlockTable,
        group: int | None,
        lead: int,
        hashes: Hashes,
        is_described: bool,
    ) -> None:
        self.is_seen = self.has_changed = True
        if group is None or group == lead:
            tier.store(table, hashes, is_described)
        else:
            tier.store_side(group, hashes)

    def remove(self, table: BlockTable, lead: int, event: BlockRemoved) -> None:
        self.flush(table, lead)
        self.is_seen = self.has_changed = True
        tier, hashes = self.tiers[_tier_number(event.medium)], short_hashes(event.block_hashes)
        if event.group_idx is None or event.group_idx == lead:
            tier.remove(table, hashes)
        else:
            tier.remove_side(table, event.group_idx, hashes)

    def note_clear(self) -> bool:
        """False if the tiers have run out of epochs, and must start over."""
        if any(tier.epoch == LAST_EPOCH for tier in self.tiers):
            return False
        for tier in self.tiers:
            tier.note_clear()
        return True

    def shrink(self, table: BlockTable) -> bool:
        """As `BlockTable.shrink`. The CPU tier is worth more than storage, so it goes last."""
        cpu, storage = self.tiers
        allowance = self._allowance()
        is_due = storage.shrink(table, max(0, allowance - cpu.blocks))
        is_due |= cpu.shrink(table, allowance)
        # A block whose removal was lost keeps the removed ones before it on record.
        if table.offloaded_places - table.untrimmed_blocks > self.spare_places + self.blocks:
            oldest, is_due = next(iter(table.offloaded)), True
            for tier in self.tiers:
                if oldest in table.offloaded:
                    tier.forget(table, oldest)
        self.has_changed = is_due
        return is_due

    def _allowance(self) -> int:
        before, self._counted_blocks = self._counted_blocks, self.blocks
        # A tier may keep just the end of a run.
        self.spare_places = self._counted_blocks + 64 * MAX_RUN_BLOCKS * self.is_seen
        return self._shared.tier_allowance(before, self._counted_blocks)

    @property
    def blocks(self) -> int:
        return self.tiers[CPU].blocks + self.tiers[STORAGE].blocks


def _tier_number(medium: str | None) -> int:
    return CPU if medium == "CPU" or (medium or "").upper().startswith("CPU") else STORAGE
