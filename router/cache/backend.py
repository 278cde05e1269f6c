"""One engine's cache, as its events describe it."""

import math
import struct
from collections import Counter
from collections.abc import Callable, Iterable

import xxhash

from router.cache.adoption import SentPrompts
from router.cache.blocks import BlockTable
from router.cache.changes import Clock
from router.cache.events import AllBlocksCleared, BlockRemoved, BlockStored, EngineHash, Event
from router.cache.groups import FULL_KINDS, SideGroup, Tiers, agreed_hit
from router.cache.keys import Geometry, event_key, first_block_media, layout_key
from router.cache.orphans import Link, Orphan, Orphanage
from router.cache.races import Writer, Writers
from router.cache.tree import ABSENT, ANNOUNCED, Claim, Path, PrefixTree
from router.protocol.prompt import Layout, pack_tokens

DEFAULT_BLOCK_TOKENS = 16
DEFAULT_CAPACITY_BLOCKS = 250_000
MAX_BLOCK_TOKENS = 1 << 16
MAX_GROUPS = 64
MAX_TIER_BLOCKS = 1_000_000
SKIP_REASONS = ("corrupt", "unknown_type", "malformed", "partial_block", "unknown_parent")

_GPU = ("GPU", None, "gpu")


class BackendCache:
    def __init__(self, tree_for: Callable[[Geometry], PrefixTree], clock: Clock) -> None:
        self._tree_for = tree_for
        self._clock = clock
        self.enabled = True
        self.has_events = False
        self.speculates = False
        self.capacity_blocks = DEFAULT_CAPACITY_BLOCKS
        self.skipped: Counter[str] = Counter()
        self.adoptions = 0
        self.generation = 0  # grows whenever the credit is dropped
        self._start_empty(Geometry(DEFAULT_BLOCK_TOKENS))

    def _start_empty(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.tiers = Tiers(self._clock)
        self.table = BlockTable(self._tree_for(geometry), self.tiers, self._clock)
        self.orphans = Orphanage(geometry)
        self.side_groups: dict[int, SideGroup] = {}
        self.claims: dict[Claim, Writer] = {}
        self.writers = Writers()
        self.missed_events = False
        self._evicted_since_loss = math.inf  # in blocks
        self.drops_last_block = False
        self._lead_group: int | None = None
        self._sent = SentPrompts(self.is_announced)
        self._new_orphans: list[Orphan] = []

    def reset(self, geometry: Geometry | None = None) -> None:
        """For an engine that may be another than before."""
        self.tiers.cpu.hashes.clear()
        self.tiers.storage.hashes.clear()
        self.clear_gpu()
        self._start_empty(geometry or self.geometry)

    def clear_gpu(self) -> None:
        self.generation += 1
        for claim in list(self.claims):
            self.release(claim)
        self.table.clear()
        self.orphans = Orphanage(self.geometry)
        for group in self.side_groups.values():
            group.on_gpu.clear()

    def suggest_block_size(self, block_tokens: int) -> None:
        """Events have the last word, as metrics give only the smallest group's size."""
        if self._lead_group is None and block_tokens != self.geometry.block_tokens:
            self._change_geometry(Geometry(block_tokens))

    def _change_geometry(self, geometry: Geometry) -> None:
        kept = self.side_groups, self.missed_events, self._evicted_since_loss, self._sent
        self.side_groups = {}
        self.reset(geometry)
        self.side_groups, self.missed_events, self._evicted_since_loss, self._sent = kept

    @property
    def follows_events(self) -> bool:
        """Without a full-attention group, events give no positions."""
        return self.has_events and (self._lead_group is not None or not self.side_groups)

    @property
    def is_plain(self) -> bool:
        """The hit is simply the leading blocks held."""
        tiers = self.tiers
        return self.enabled and not (
            self.side_groups or self.drops_last_block or tiers.cpu.hashes or tiers.storage.hashes
        )

    @property
    def is_exact(self) -> bool:
        block_tokens = self.geometry.block_tokens
        return self.follows_events and (
            not self.side_groups
            or all(group.has_exact_rule(block_tokens) for group in self.side_groups.values())
        )

    @property
    def is_complete(self) -> bool:
        """Whether every hit follows from the events that were seen."""
        return self._evicted_since_loss >= self.capacity_blocks and self.is_exact

    def note_missed_events(self) -> None:
        """What they stored or removed is in doubt until the engine has turned its cache over."""
        self.missed_events = True
        self._evicted_since_loss = 0

    def note_first_batch(self) -> None:
        self.missed_events, self._evicted_since_loss = False, math.inf

    def apply(self, events: Iterable[Event], now: float) -> None:
        self.table.clock += 1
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
                if not self._append(event):
                    self._store(event, now)
            elif type(event) is AllBlocksCleared:
                self.clear_gpu()
                self.table.clock += 1
                self._evicted_since_loss = math.inf
            else:
                self.skipped[getattr(event, "reason", "corrupt")] += 1
        if evicted:
            self._evict(evicted)
        if self._new_orphans:
            self._offer_new_orphans(now)
        self.enforce_bounds()

    def enforce_bounds(self) -> None:
        table = self.table
        table.trim()
        if table.blocks > self.capacity_blocks:
            # Events know better than our idea of the eviction order, so they get some slack.
            slack = self.capacity_blocks // 4 if self.follows_events else 0
            table.shrink_to(self.capacity_blocks + slack)
        if table.places > 2 * self.capacity_blocks:
            table.drop_fragments(2 * self.capacity_blocks)

    def expire(self, now: float) -> None:
        self.orphans.expire(now)
        self._sent.expire(now)
        self.writers.expire(now)

    def _append(self, event: BlockStored) -> bool:
        """The shortcut for most stores: plain blocks at the end of a run. False for any other."""
        block_tokens = self.geometry.block_tokens
        hashes, parent = event.block_hashes, event.parent_block_hash
        if (
            (event.group_idx or 0) != self._lead_group
            or event.medium not in _GPU
            or event.block_size != block_tokens
            or len(event.token_ids) != len(hashes) * block_tokens
            or self.geometry.lookahead_tokens
            or any(event.extra_keys or ())
            or parent in hashes
        ):
            return False
        try:
            path = self.table.append(parent, hashes, pack_tokens(event.token_ids))
        except struct.error:
            return False
        if path and self.claims:
            self._confirm_claims(path)
        if path and self.orphans:
            self._place_children(hashes)
        return bool(path)

    def _store(self, event: BlockStored, now: float) -> None:
        if event.medium not in _GPU:
            self._store_offloaded(event)
            return
        group = event.group_idx or 0
        if not 0 < event.block_size <= MAX_BLOCK_TOKENS or not 0 <= group < MAX_GROUPS:
            self.skipped["malformed"] += 1
        elif group == self._lead_group or (self._lead_group is None and _can_lead(event)):
            self._store_lead(event, group, now)
        elif event.kv_cache_spec_kind or event.group_idx is not None:
            side = self.side_groups.get(group) or SideGroup.of(event, self._clock)
            self.side_groups[group] = side
            side.block_tokens = max(side.block_tokens, event.block_size)
            side.on_gpu.add(event.block_hashes, 2 * self.capacity_blocks)
        else:
            self.skipped["malformed"] += 1

    def _store_lead(self, event: BlockStored, group: int, now: float) -> None:
        hashes, parent = event.block_hashes, event.parent_block_hash
        if not hashes:
            return
        geometry = self.geometry
        if event.block_size != geometry.block_tokens or self._lead_group is None:
            if self._lead_group is not None and event.block_size < geometry.block_tokens:
                self.skipped["partial_block"] += 1
                return
            lookahead = event.lookahead_token_ids
            geometry = Geometry(event.block_size, len(lookahead[-1]) if lookahead else 0)
        try:
            key = event_key(event, geometry)
        except (ValueError, struct.error):
            key = b""
        if not key or parent in hashes:
            self.skipped["malformed"] += 1
            return
        if geometry != self.geometry:
            self._change_geometry(geometry)
        self._lead_group = group
        if self._place(parent, hashes, key):
            if self.orphans:
                self._place_children(hashes)
        elif parent is not None:
            self.skipped["unknown_parent"] += 1
            media = first_block_media(event)
            orphan = Orphan(parent, hashes, key, event.lora_name, media, now)
            self.orphans.add(orphan)
            self._new_orphans.append(orphan)

    def _place(
        self,
        parent: EngineHash | None,
        hashes: list[EngineHash],
        key: bytes,
        state: int = ANNOUNCED,
    ) -> bool:
        table = self.table
        if parent is None:
            path = table.tree.walk(key, len(hashes), grow=True)
        elif place := table.locate(parent):
            path = table.tree.walk(key, len(hashes), place[0].run, place[1] + 1, grow=True)
        else:
            return False
        table.store(path, hashes, state)
        if self.claims and state:
            self._confirm_claims(path)
        return True

    def _confirm_claims(self, path: Path) -> None:
        for run, _, end in path:
            for claim in list(run.claims):
                if claim in self.claims and run is claim.runs[-1] and run.claims[claim] <= end:
                    claim.announced = True
                    self._sent.discard(self.claims[claim].prompt.layout)
                    self.writers.note_announced(self.claims[claim])
                    self.release(claim)

    def _place_children(self, parents: list[EngineHash]) -> None:
        waiting = self.orphans.take_children(parents)
        removed: list[EngineHash] = []
        while waiting:
            orphan = waiting.pop()
            self._place(orphan.parent, orphan.hashes, orphan.key)
            waiting += self.orphans.take_children(orphan.hashes)
            removed += orphan.removed
        self._evict(removed)

    def _store_offloaded(self, event: BlockStored) -> None:
        hashes = event.block_hashes
        if side := self._side_group(event.group_idx):
            side.offloaded.add(hashes, MAX_TIER_BLOCKS)
            return
        if self._is_of_unseen_group(event.group_idx):
            return
        if hashes and not self.table.locate(hashes[-1]):
            self._place_offloaded(event)
        tier = self.tiers.of(event.medium or "")
        tier.loads_last_block |= not event.block_size
        for block_hash in hashes:
            if place := self.table.locate(block_hash):
                tier.chunk_blocks = math.gcd(tier.chunk_blocks, place[0].run.depth + place[1] + 1)
        for forgotten in tier.hashes.add(hashes, MAX_TIER_BLOCKS):
            self._note_loss(forgotten)

    def _place_offloaded(self, event: BlockStored) -> None:
        """For blocks that were never seen on the GPU. Only some connectors describe them."""
        try:
            key = event_key(event, self.geometry)
        except (ValueError, struct.error):
            return
        self._place(event.parent_block_hash, event.block_hashes, key, ABSENT)

    def _evict(self, hashes: list[EngineHash]) -> None:
        """Empties the list."""
        self._evicted_since_loss += len(hashes)
        hashes.reverse()
        while hashes:
            if not self.table.remove_last(hashes) and not self.orphans.note_removal(hashes.pop()):
                self.table.erode()

    def _remove_elsewhere(self, event: BlockRemoved) -> None:
        if side := self._side_group(event.group_idx):
            counts = side.on_gpu if event.medium in _GPU else side.offloaded
        elif event.medium in _GPU or self._is_of_unseen_group(event.group_idx):
            return
        else:
            counts = self.tiers.of(event.medium or "").hashes
        for block_hash in event.block_hashes:
            counts.discard(block_hash)
            self._note_loss(block_hash)

    def _side_group(self, group_idx: int | None) -> SideGroup | None:
        return None if group_idx is None else self.side_groups.get(group_idx)

    def _is_of_unseen_group(self, group_idx: int | None) -> bool:
        return self._lead_group is not None and group_idx not in (None, self._lead_group)

    def _note_loss(self, block_hash: EngineHash | None) -> None:
        if block_hash is not None and (place := self.table.locate(block_hash)):
            self.table.note_removal(*place)
            self.table.trim_later(place[0])

    def claim(self, writer: Writer, blocks: int, held_blocks: int) -> Claim:
        prompt = writer.prompt
        key = layout_key(prompt.layout, self.geometry)
        ends_prompt = prompt.known_tokens + prompt.layout.sibling_tokens == prompt.total_tokens
        claim = self.table.claim(key, blocks, held_blocks, ends_prompt)
        self.claims[claim] = writer
        return claim

    def release(self, claim: Claim) -> None:
        if claim in self.claims:
            del self.claims[claim]
            self.table.release(claim)

    @property
    def expects_orphans(self) -> bool:
        return self.missed_events or bool(self.orphans)

    def note_sent(self, layout: Layout, sent_s: float, until_s: float) -> None:
        """Offers a dispatched prompt to the orphans that arrive between the two times."""
        if self.is_announced(layout, self.geometry.full_blocks(len(layout))):
            self._sent.discard(layout)
        elif adoption := self._sent.add(layout, sent_s, until_s, self.orphans):
            self._adopt(*adoption)

    def _offer_new_orphans(self, now: float) -> None:
        new, self._new_orphans = self._new_orphans, []
        self.expire(now)
        for adoption in self._sent.offer(new, self.orphans):
            self._adopt(*adoption)

    def _adopt(self, layout: Layout, link: Link) -> None:
        self._sent.discard(layout)
        self.adoptions += 1
        self.vouch(layout, link.blocks, link.parent)
        self._place_children([link.parent])

    def is_announced(self, layout: Layout, blocks: int) -> bool:
        return self.table.is_announced(layout_key(layout, self.geometry), blocks)

    def holds(self, layout: Layout, blocks: int) -> bool:
        """Whether a hit could end after exactly these leading blocks."""
        found = self.table.tree.match(layout_key(layout, self.geometry), blocks)
        if found.held.get(self.table, 0) < blocks:
            return False
        groups = list(self.side_groups.values()) if self.follows_events else []
        hashes = self.table.hashes_along(found.path) if groups else []
        return not groups or agreed_hit(groups, hashes, self.geometry[0], False) == blocks

    def vouch(self, layout: Layout, blocks: int, last_hash: EngineHash | None = None) -> None:
        """Credits leading blocks that the engine is known to have, though no event said so."""
        key = layout_key(layout, self.geometry)
        holding, position = place = self.table.vouch(key, blocks)
        has_groups = bool(self.side_groups) and self.follows_events
        if last_hash is None and has_groups and holding.hashes[position] is None:
            last_hash = _StandIn(xxhash.xxh3_128_digest(key[: blocks * self.table.tree.width]))
        if last_hash is not None:
            for group in self.side_groups.values() if has_groups else ():
                if isinstance(holding.hashes[position], _StandIn):
                    group.on_gpu.pop(holding.hashes[position], None)
            self.table.name(place, last_hash)
        if has_groups:
            hashes = self.table.hashes_along(self.table.tree.walk(key, blocks))
            for group in self.side_groups.values():
                needed = group.needed(hashes, self.geometry.block_tokens)
                missing = [one for one in needed if one is not None and one not in group.on_gpu]
                group.on_gpu.add(missing, 2 * self.capacity_blocks)

    def revoke(self, path: Path, first: int, gpu_stop: int, stop: int, since: int) -> None:
        """Takes back the credit for blocks that no tier of the engine had at `since`."""
        self.table.clock += 1  # so that other replies to the same mistake leave it at this
        if self.tiers:
            for block_hash in self.table.hashes_along(path)[first:stop]:
                self.tiers.cpu.hashes.pop(block_hash, None)
                self.tiers.storage.hashes.pop(block_hash, None)
                self._note_loss(block_hash)
        self.table.revoke(path, first, gpu_stop, since)


class _StandIn(bytes):
    """Names a vouched block until its hash is known, since side groups go by hash alone."""


def _can_lead(event: BlockStored) -> bool:
    if event.kv_cache_spec_kind is None:  # an older engine, so go by the look of it
        return len(event.token_ids) == len(event.block_hashes) * event.block_size
    return event.kv_cache_spec_kind in FULL_KINDS
