"""One engine's cache, as its events describe it."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable

import xxhash

from router.cache.blocks import STEP_HOLDINGS, BlockTable, hashes_of
from router.cache.claims import Claim
from router.cache.events import AllBlocksCleared, BlockRemoved, BlockStored, EngineHash, Event
from router.cache.groups import FULL_KINDS, SideGroup, agreed_hit
from router.cache.hashes import Hashes, HashValues, short_hash, short_hashes
from router.cache.in_flight import InFlight
from router.cache.keys import Geometry, event_key, first_block_media, layout_key
from router.cache.offloads import MAX_GROUPS, Offloads
from router.cache.orphans import KEEP_ORPHANS_S, STEP_ORPHANS, Orphan, Orphans
from router.cache.radix import RadixTable
from router.cache.shared import Shared
from router.cache.tree import Path, Stake, match
from router.protocol.prompt import Layout

DEFAULT_BLOCK_TOKENS = 16
DEFAULT_CAPACITY_BLOCKS = 250_000
MAX_BLOCK_TOKENS = 1 << 16
MAX_AWAITED = 64  # prompts that await orphans
MAX_ADOPTION_TRIES = 2048  # pairs of an orphan and a prompt, in one batch
SKIP_REASONS = ("corrupt", "unknown_type", "malformed", "partial_block", "unknown_parent")

_GPU = ("GPU", None, "gpu")


class BackendCache:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self.enabled = True
        self.has_events = False
        self.speculates = False
        self._has_tier = False
        self.is_radix = False  # the engine's own cache is such a tree; it counts from a `reset`
        self.capacity_blocks = DEFAULT_CAPACITY_BLOCKS
        self.skipped: Counter[str] = Counter()
        self.adoptions = 0
        self.evicted_blocks = 0  # ever, by its events
        self.remembered_blocks = 0  # ever credited without an event
        self.history_share = 1.0  # of the capacity, while there are no events: see turnover.py
        self.generation = 0  # grows whenever the credit is dropped
        self.claims: dict[Stake, Claim] = {}  # those that count as held, by their last stakes
        self.geometry = Geometry(DEFAULT_BLOCK_TOKENS)
        self.table = BlockTable(shared.tree_for(self.geometry))
        self._offloads = Offloads(shared)
        self.reset()

    def reset(self) -> None:
        """For an engine that may be another than before."""
        self.side_groups: dict[int | None, SideGroup] = {}
        self.missed_events = False
        self._evicted_since_loss = math.inf  # in blocks
        self._awaited: dict[Layout, float] = {}  # prompts whose stores may arrive, and until when
        self._offloads.waiting = {}
        self._use_geometry(self.geometry)

    def _use_geometry(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self._end_claims()
        self._replace_table()
        self._forget_tiers(self.missed_events)
        self.in_flight = InFlight()
        self.drops_last_block = False
        self._lead_group: int | None = None
        self._new_orphans: list[Orphan] = []

    def clear_gpu(self) -> None:
        """The tiers may have been cleared with it: see tiers.py."""
        self._offloads.flush(self.table, self._lead_group or 0)
        self._end_claims()
        for group in self.side_groups.values():
            group.on_gpu.clear()
        if not self._offloads.is_seen:
            self._replace_table()
        elif self._offloads.note_clear():
            self.table.vacate_all()
            self.enforce_bounds()
        else:
            self._replace_table()
            self._forget_tiers(True)

    def _end_claims(self) -> None:
        self.generation += 1
        for claim in list(self.claims.values()):
            self.release(claim)
        self.orphans = Orphans(self.geometry)

    def _replace_table(self) -> None:
        kind = RadixTable if self.is_radix else BlockTable
        old, self.table = self.table, kind(self._shared.tree_for(self.geometry))
        if old.places > STEP_HOLDINGS * 16:  # many backends may go at once
            self._shared.steps[old.dismantle] = None
        else:
            self._shared.begin(old.dismantle)

    def _forget_tiers(self, may_hold_some: bool) -> None:
        self._offloads.start_over()
        self.tiers = self.cpu, self.storage = self._offloads.tiers
        self.has_chunks = False
        for tier in self.tiers if may_hold_some else ():
            tier.note_missed_events()
        self.expect_tier(self._has_tier)

    def expect_tier(self, has_tier: bool) -> None:
        """By the engine's metrics. A late router may see only loads, which send no tier event."""
        self._has_tier = has_tier
        if has_tier:
            self._offloads.is_seen = True
            self.cpu.note_offloading_connector()

    @property
    def tier_capacity_blocks(self) -> int | None:
        """Of the CPU tier, once it has been seen to evict."""
        return self.cpu.capacity_blocks

    def suggest_block_size(self, block_tokens: int) -> None:
        """Events have the last word, as metrics give only the smallest group's size."""
        if self._lead_group is None and block_tokens != self.geometry.block_tokens:
            self._use_geometry(Geometry(block_tokens))

    @property
    def follows_events(self) -> bool:
        """Without a full-attention group, events give no positions."""
        return self.has_events and (self._lead_group is not None or not self.side_groups)

    @property
    def active_groups(self) -> list[SideGroup]:
        return list(self.side_groups.values()) if self.follows_events else []

    @property
    def is_plain(self) -> bool:
        """The hit is the leading blocks held, unless a claim or a tier has the next."""
        return self.enabled and not (self.side_groups or self.drops_last_block or self.has_chunks)

    @property
    def is_exact(self) -> bool:
        if not self.side_groups:
            return self.has_events
        size, groups = self.geometry.block_tokens, self.side_groups.values()
        return self.follows_events and all(group.has_exact_rule(size) for group in groups)

    @property
    def is_complete(self) -> bool:
        """Whether every hit follows from the events that were seen."""
        is_gpu_complete = self._evicted_since_loss >= self.capacity_blocks and self.is_exact
        return is_gpu_complete and self.cpu.is_complete and self.storage.is_complete

    def note_missed_events(self) -> None:
        """What they stored or removed is in doubt until the engine has turned its cache over."""
        self.missed_events = True
        self._evicted_since_loss = 0
        for tier in self.tiers:
            tier.note_missed_events()

    def note_first_batch(self) -> None:
        self.missed_events, self._evicted_since_loss = False, math.inf
        for tier in self.tiers:
            tier.note_first_batch()

    def apply(self, events: Iterable[Event], now: float) -> None:
        self.table.version += 1
        offloads = self._offloads
        evicted: list[EngineHash] = []  # engines send an event for each, but evict whole chains
        for event in events:
            if type(event) is BlockRemoved:
                group = event.group_idx
                if (group == self._lead_group or group is None) and event.medium in _GPU:
                    evicted += event.block_hashes
                else:
                    self._remove_elsewhere(event)
                continue
            if evicted:
                self._evict(evicted)
            if type(event) is BlockStored:
                if event.medium in _GPU or event.block_size:
                    self._store(event, now)
                else:
                    offloads.note_hashes(event)
            elif type(event) is AllBlocksCleared:
                self.clear_gpu()
                self.table.version += 1
                self._evicted_since_loss = math.inf
            else:
                self.skipped[getattr(event, "reason", "corrupt")] += 1
        if evicted:
            self._evict(evicted)
        if self._new_orphans:
            self._adopt_new_orphans(now)
        # An engine's first request may pull, and only its GPU events say which group leads.
        if offloads.waiting and (self._lead_group is not None or not offloads.may_wait()):
            offloads.flush(self.table, self._lead_group or 0)
        if self._shared.steps:
            self._shared.take_step()
        self.enforce_bounds()

    def enforce_bounds(self) -> None:
        if self._shrink():
            self._shared.steps[self._shrink] = None

    def _shrink(self) -> bool:
        table, offloads, capacity = self.table, self._offloads, self.capacity_blocks
        # Events know better than our idea of the eviction order, so they get some slack.
        if self.follows_events:
            blocks, places = capacity * 5 // 4, 2 * capacity
        else:
            blocks = int(capacity * self.history_share)
            places = 2 * blocks
        is_due = table.trim()
        if offloads.has_changed:
            self.has_chunks = self.cpu.chunk_blocks > 1 or self.storage.chunk_blocks > 1
            is_due |= offloads.shrink(table)
        return table.shrink(blocks, places + offloads.spare_places) or is_due

    def expire(self, now: float) -> None:
        if self.orphans:
            self.orphans.keep_from_s = now - KEEP_ORPHANS_S
            self._shared.steps[self.orphans.expire] = None
        self._awaited = {layout: until for layout, until in self._awaited.items() if until >= now}
        self.in_flight.expire(now)

    def _store(self, event: BlockStored, now: float) -> None:
        group = event.group_idx or 0
        if event.medium not in _GPU:
            lead = self._lead_group or 0
            self._offloads.store_described(self.table, lead, event, self.geometry, self.is_radix)
        elif not 0 < event.block_size <= MAX_BLOCK_TOKENS or not 0 <= group < MAX_GROUPS:
            self.skipped["malformed"] += 1
        elif group == self._lead_group or (self._lead_group is None and _can_lead(event)):
            self._store_lead(event, group, now)
        elif event.kv_cache_spec_kind or event.group_idx is not None:
            if not (side := self.side_groups.get(group)):
                kind, window = event.kv_cache_spec_kind, event.kv_cache_spec_sliding_window
                side = SideGroup(group, kind, window, HashValues(self._shared.clock))
                self.side_groups[group] = side
            side.block_tokens = max(side.block_tokens, event.block_size)
            side.on_gpu.count_up(short_hashes(event.block_hashes), 2 * self.capacity_blocks)
        else:
            self.skipped["malformed"] += 1

    def _store_lead(self, event: BlockStored, group: int, now: float) -> None:
        hashes, parent = short_hashes(event.block_hashes), event.parent_block_hash
        if not hashes:
            return
        if parent is not None:
            parent = short_hash(parent)
        geometry = self.geometry
        if event.block_size != geometry.block_tokens or self._lead_group is None:
            if self._lead_group is not None and event.block_size < geometry.block_tokens:
                self.skipped["partial_block"] += 1
                return
            lookahead = event.lookahead_token_ids
            geometry = Geometry(event.block_size, len(lookahead[-1]) if lookahead else 0)
        key = event_key(event, geometry)
        if not key or event.parent_block_hash in event.block_hashes:
            self.skipped["malformed"] += 1
            return
        if geometry != self.geometry:
            self._use_geometry(geometry)
        self._lead_group = group
        if self._place(parent, hashes, key):
            if self.orphans:
                self._place_children(hashes)
        elif parent is not None:
            self.skipped["unknown_parent"] += 1
            media = first_block_media(event)
            orphan = Orphan(parent, hashes.tobytes(), key, event.lora_name, media, now)
            self.orphans.add(orphan)
            self._new_orphans.append(orphan)
            for tier in self.tiers:  # which may keep these blocks long after the GPU
                tier.note_missed_events()

    def _place(self, parent: int | None, hashes: Hashes, key: bytes) -> bool:
        path = self.table.append(parent, hashes, key) or self.table.store(parent, hashes, key)
        if self._offloads.is_seen:
            self._place_in_tiers(hashes)
        for run, _, end in path if self.claims else ():
            for stake in tuple(run.stakes):
                if stake.end <= end and (claim := self.claims.get(stake)):
                    claim.is_announced = True
                    self._awaited.pop(claim.prompt.layout, None)
                    self.in_flight.note_announced(claim)
                    self.release(claim)
        return bool(path)

    def _place_in_tiers(self, hashes: Iterable[int]) -> None:
        for tier in self.tiers:
            if tier.unplaced:
                tier.place(self.table, hashes)
                self._offloads.has_changed = True

    def _place_children(self, parents: Iterable[int]) -> None:
        self.orphans.note_placed(parents)
        if self.orphans.ready:
            self._shared.begin(self._place_orphans)

    def _place_orphans(self) -> bool:
        orphans = self.orphans
        for _ in range(STEP_ORPHANS):
            if not (orphan := orphans.take_ready()):
                break
            self._place(orphan.parent, hashes := orphan.hashes, orphan.key)
            orphans.note_placed(hashes)
        else:
            return True
        self._evict(orphans.removed[-4 * STEP_ORPHANS :])
        del orphans.removed[-4 * STEP_ORPHANS :]
        return bool(orphans.removed)

    def _evict(self, hashes: list[EngineHash]) -> None:
        """Empties the list."""
        self._evicted_since_loss += len(hashes)
        self.evicted_blocks += len(hashes)
        table = self.table
        for chain in table.chains(short_hashes(hashes)):
            while chain:
                if not table.remove_last(chain) and not self.orphans.note_removal(chain.pop()):
                    table.remove_adopted()
        hashes.clear()

    def _remove_elsewhere(self, event: BlockRemoved) -> None:
        if event.medium not in _GPU:
            self._offloads.remove(self.table, self._lead_group or 0, event)
        elif side := self.side_groups.get(event.group_idx):
            for block_hash in map(short_hash, event.block_hashes):
                side.on_gpu.put(block_hash, max(0, side.on_gpu.get(block_hash) - 1))
                if place := self.table.locate(block_hash):
                    self.table.note_removal(*place)

    def stake(self, claim: Claim, blocks: int, held: int) -> None:
        """Counts a prompt's leading blocks as held, of which the first `held` are."""
        prompt, tree = claim.prompt, self.table.tree
        is_whole = prompt.known_tokens + prompt.layout.sibling_tokens == prompt.total_tokens
        path = tree.path_of(layout_key(prompt.layout, self.geometry), blocks, grow=True)
        claim.stakes = tree.stake(path, self.table.owner, held, blocks if is_whole else 0)
        self.claims[claim.stakes[-1]] = claim

    def release(self, claim: Claim) -> None:
        if claim.stakes:
            del self.claims[claim.stakes[-1]]
            self.table.tree.release(claim.stakes)

    @property
    def expects_orphans(self) -> bool:
        return self.missed_events or bool(self.orphans)

    def match_orphans(self, claim: Claim, until_s: float) -> None:
        """Tries a whole prompt on the orphans that arrive between its dispatch and `until_s`."""
        layout, awaited = claim.prompt.layout, self._awaited
        if not self.has_events or not 0 < claim.prompt.known_tokens == len(layout):
            return
        if self.is_announced(layout, self.geometry.full_blocks(len(layout))):
            awaited.pop(layout, None)
            return
        awaited[layout] = until_s
        if len(awaited) > MAX_AWAITED:
            del awaited[min(awaited, key=awaited.__getitem__)]
        if self.orphans:
            stored = self.orphans.stored_between(claim.sent_s, until_s)
            self._adopt([(layout, orphan) for orphan in stored])

    def _adopt_new_orphans(self, now: float) -> None:
        new, self._new_orphans = self._new_orphans, []
        self.expire(now)
        # A step's prefills follow its decodes, and are the better evidence.
        for orphan in new[-MAX_ADOPTION_TRIES // max(1, len(self._awaited)) :]:
            self._adopt([(layout, orphan) for layout in self._awaited])

    def _adopt(self, pairs: list[tuple[Layout, Orphan]]) -> None:
        if link := self.orphans.best_link(pairs, self.is_announced):
            self._awaited.pop(link.layout, None)
            self.adoptions += 1
            self.vouch(*link)
            self._place_children([link.parent])

    def path_of(self, layout: Layout, blocks: int) -> Path:
        return self.table.tree.path_of(layout_key(layout, self.geometry), blocks)

    def is_announced(self, layout: Layout, blocks: int) -> bool:
        return self.table.is_announced(layout_key(layout, self.geometry), blocks)

    def holds(self, layout: Layout, blocks: int) -> bool:
        """Whether a hit could end after exactly these leading blocks."""
        path = self.path_of(layout, blocks)
        if match(path, blocks).held.get(self.table.owner, 0) < blocks:
            return False
        if not (groups := self.active_groups):
            return True
        return agreed_hit(groups, self.table.hashes_along(path, blocks), self.geometry[0]) == blocks

    def vouch(self, layout: Layout, blocks: int, last_hash: int | None = None) -> None:
        """Credits leading blocks that the engine is known to have, though no event said so."""
        key, groups, table = layout_key(layout, self.geometry), self.active_groups, self.table
        before = table.blocks
        holding, position = table.infer(key, blocks)
        self.remembered_blocks += table.blocks - before
        if groups:
            # These go by hash alone, so an inferred block needs one until its own is known.
            stand_in = xxhash.xxh3_64_intdigest(memoryview(key)[: blocks * table.tree.width])
            if last_hash is not None:
                for group in groups:
                    group.on_gpu.put(stand_in, 0)
            elif not any(hashes_of(holding, position, position + 1)):
                last_hash = stand_in
        if last_hash is not None:
            table.name(holding, position, array("Q", [last_hash]))
            self._place_in_tiers([last_hash])
        for group in groups:
            hashes = table.hashes_along(self.path_of(layout, blocks), blocks)
            needed = group.needed(hashes, self.geometry.block_tokens)
            missing = [one for one in needed if one and not group.on_gpu.get(one)]
            group.on_gpu.count_up(missing, 2 * self.capacity_blocks)

    def revoke(self, path: Path, first: int, gpu_stop: int, since: int) -> None:
        """Takes back the credit from a block on, which no tier of the engine had at `since`."""
        self.table.version += 1  # so that other replies to the same mistake leave it at this
        for tier in self.tiers:
            tier.revoke(self.table, path, first, since)
        self.table.revoke(path, first, gpu_stop, since)


def _can_lead(event: BlockStored) -> bool:
    if event.kv_cache_spec_kind is None:  # an older engine, so go by the look of it
        return len(event.token_ids) == len(event.block_hashes) * event.block_size
    return event.kv_cache_spec_kind in FULL_KINDS
