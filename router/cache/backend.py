"""One engine's cache, as its events describe it."""

import math
from collections import ChainMap, Counter, OrderedDict
from collections.abc import Callable, Iterable

import xxhash

from router.cache.blocks import BlockTable
from router.cache.events import AllBlocksCleared, BlockRemoved, BlockStored, EngineHash, Event
from router.cache.groups import FULL_KINDS, HashCounts, SideGroup, Tier, agreed_hit
from router.cache.orphans import Orphan, Orphans
from router.cache.radix import RadixTable
from router.cache.tree import (
    ABSENT,
    Claim,
    Clock,
    Geometry,
    Path,
    PrefixTree,
    event_key,
    first_block_media,
    layout_key,
)
from router.protocol.prompt import Layout

DEFAULT_BLOCK_TOKENS = 16
DEFAULT_CAPACITY_BLOCKS = 250_000
MAX_BLOCK_TOKENS = 1 << 16
MAX_GROUPS = 64
MAX_TIER_BLOCKS = 1_000_000
MAX_IN_FLIGHT = 64  # requests that are watched for races, and prompts that await orphans
MAX_ADOPTION_TRIES = 2048  # pairs of an orphan and a prompt, in one batch
# Events leave the engine from another thread, and may trail the reply that they belong to.
EVENT_TRAIL_S = 1.0
SKIP_REASONS = ("corrupt", "unknown_type", "malformed", "partial_block", "unknown_parent")

_GPU = ("GPU", None, "gpu")


class BackendCache:
    def __init__(self, tree_for: Callable[[Geometry], PrefixTree], clock: Clock) -> None:
        self._tree_for = tree_for
        self._clock = clock
        self.enabled = True
        self.has_events = False
        self.speculates = False
        self.is_radix = False  # the engine's own cache is such a tree; it counts from a `reset`
        self.capacity_blocks = DEFAULT_CAPACITY_BLOCKS
        self.skipped: Counter[str] = Counter()
        self.adoptions = 0
        self.remembered_blocks = 0  # ever credited without an event
        self.history_share = 1.0  # of the capacity, while there are no events: see turnover.py
        self.generation = 0  # grows whenever the credit is dropped
        self.claims: set[Claim] = set()  # those that count as held
        self._use_geometry(Geometry(DEFAULT_BLOCK_TOKENS))
        self.reset()

    def _use_geometry(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.cpu, self.storage = Tier(HashCounts(self._clock)), Tier(HashCounts(self._clock))
        self.offloaded = ChainMap(self.cpu.hashes, self.storage.hashes)
        table = RadixTable if self.is_radix else BlockTable
        self.table = table(self._tree_for(geometry), self.offloaded, self._clock)
        self.orphans = Orphans(geometry)
        # Requests whose blocks the events have yet to show, each with those that may overtake it.
        self.in_flight: OrderedDict[Claim, list[Claim]] = OrderedDict()
        self.heard_until_s = -math.inf  # the events of what was done by then are in
        self.drops_last_block = False
        self._lead_group: int | None = None
        self._new_orphans: list[Orphan] = []

    def _change_geometry(self, geometry: Geometry) -> None:
        self.cpu.hashes.clear()
        self.storage.hashes.clear()
        self._clear_table()
        self._use_geometry(geometry)

    def reset(self) -> None:
        """For an engine that may be another than before."""
        self._change_geometry(self.geometry)
        self.side_groups: dict[int | None, SideGroup] = {}
        self.tier_capacity_blocks: int | None = None  # of the CPU tier, once it has evicted
        self.missed_events = False
        self._evicted_since_loss = math.inf  # in blocks
        self._awaited: dict[Layout, float] = {}  # prompts whose stores may arrive, and until when

    def clear_gpu(self) -> None:
        self._clear_table()
        for group in self.side_groups.values():
            group.on_gpu.clear()

    def _clear_table(self) -> None:
        self.generation += 1
        for claim in list(self.claims):
            self.release(claim)
        self.table.clear()
        self.orphans = Orphans(self.geometry)

    def suggest_block_size(self, block_tokens: int) -> None:
        """Events have the last word, as metrics give only the smallest group's size."""
        if self._lead_group is None and block_tokens != self.geometry.block_tokens:
            self._change_geometry(Geometry(block_tokens))

    @property
    def follows_events(self) -> bool:
        """Without a full-attention group, events give no positions."""
        return self.has_events and (self._lead_group is not None or not self.side_groups)

    @property
    def active_groups(self) -> list[SideGroup]:
        return list(self.side_groups.values()) if self.follows_events else []

    @property
    def is_plain(self) -> bool:
        """The hit is simply the leading blocks held."""
        return self.enabled and not (
            self.side_groups or self.drops_last_block or self.cpu.hashes or self.storage.hashes
        )

    @property
    def is_exact(self) -> bool:
        size, groups = self.geometry.block_tokens, self.side_groups.values()
        return self.follows_events and all(group.has_exact_rule(size) for group in groups)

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
        self.table.version += 1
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
                self._store(event, now)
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
        self.enforce_bounds()

    def enforce_bounds(self) -> None:
        table = self.table
        table.trim()
        # Events know better than our idea of the eviction order, so they get some slack.
        limit = int(self.capacity_blocks * (1.25 if self.follows_events else self.history_share))
        if table.blocks > limit:
            table.shrink_to(limit)
        most_places = 2 * (self.capacity_blocks if self.follows_events else limit)
        if table.places > most_places:
            table.drop_fragments(most_places)

    def expire(self, now: float) -> None:
        self.orphans.expire(now)
        self._awaited = {layout: until for layout, until in self._awaited.items() if until >= now}
        self.expire_in_flight(now)

    def _store(self, event: BlockStored, now: float) -> None:
        group = event.group_idx or 0
        if event.medium not in _GPU:
            self._store_offloaded(event)
        elif not 0 < event.block_size <= MAX_BLOCK_TOKENS or not 0 <= group < MAX_GROUPS:
            self.skipped["malformed"] += 1
        elif group == self._lead_group or (self._lead_group is None and _can_lead(event)):
            self._store_lead(event, group, now)
        elif event.kv_cache_spec_kind or event.group_idx is not None:
            if not (side := self.side_groups.get(group)):
                kind, window = event.kv_cache_spec_kind, event.kv_cache_spec_sliding_window
                side = SideGroup(kind, window, HashCounts(self._clock), HashCounts(self._clock))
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
        key = event_key(event, geometry)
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

    def _place(self, parent: EngineHash | None, hashes: list[EngineHash], key: bytes) -> bool:
        path = self.table.append(parent, hashes, key) or self.table.store(parent, hashes, key)
        for run, _, end in path if self.claims else ():
            for claim in list(run.claims):
                if claim in self.claims and run is claim.runs[-1] and run.claims[claim] <= end:
                    claim.is_announced = True
                    self._awaited.pop(claim.prompt.layout, None)
                    self.note_announced(claim)
                    self.release(claim)
        return bool(path)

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
        if side := self.side_groups.get(event.group_idx):
            side.offloaded.add(hashes, MAX_TIER_BLOCKS)
            return
        if self._is_of_unseen_group(event.group_idx):
            return
        # Only some connectors describe the blocks that were never seen on the GPU.
        is_unseen = hashes and not self.table.locate(hashes[-1])
        if is_unseen and (key := event_key(event, self.geometry)):
            self.table.store(event.parent_block_hash, hashes, key, ABSENT)
        tier = self._tier(event.medium)
        tier.loads_last_block |= not event.block_size
        if self.is_radix:
            tier.chunk_blocks = 1
        for block_hash in hashes:
            if place := self.table.locate(block_hash):
                tier.chunk_blocks = math.gcd(tier.chunk_blocks, place[0].run.depth + place[1] + 1)
        for forgotten in tier.hashes.add(hashes, MAX_TIER_BLOCKS):
            self._note_loss(forgotten)

    def _evict(self, hashes: list[EngineHash]) -> None:
        """Empties the list."""
        self._evicted_since_loss += len(hashes)
        table = self.table
        for chain in table.chains(hashes):
            while chain:
                if not table.remove_last(chain) and not self.orphans.note_removal(chain.pop()):
                    table.remove_adopted()
        hashes.clear()

    def _remove_elsewhere(self, event: BlockRemoved) -> None:
        if side := self.side_groups.get(event.group_idx):
            counts = side.on_gpu if event.medium in _GPU else side.offloaded
        elif event.medium in _GPU or self._is_of_unseen_group(event.group_idx):
            return
        else:
            counts = self._tier(event.medium).hashes
            if counts is self.cpu.hashes and counts:
                held = len(counts) * (self.cpu.chunk_blocks or 1)
                self.tier_capacity_blocks = max(held, self.tier_capacity_blocks or 0)
        for block_hash in event.block_hashes:
            counts.discard(block_hash)
            self._note_loss(block_hash)

    def _tier(self, medium: str | None) -> Tier:
        return self.cpu if (medium or "").upper().startswith("CPU") else self.storage

    def _is_of_unseen_group(self, group_idx: int | None) -> bool:
        return self._lead_group is not None and group_idx not in (None, self._lead_group)

    def _note_loss(self, block_hash: EngineHash | None) -> None:
        if block_hash is not None and (place := self.table.locate(block_hash)):
            self.table.note_removal(*place)
            self.table.trim_later(place[0])

    def release(self, claim: Claim) -> None:
        self.claims.discard(claim)
        self.table.release(claim)

    def add_in_flight(self, claim: Claim) -> list[Claim]:
        """Returns a list that gains the later ones which may overtake it, up to MAX_IN_FLIGHT."""
        for other, later in self.in_flight.items():
            if other.done_s == math.inf and len(later) < MAX_IN_FLIGHT:
                later.append(claim)
        later = self.in_flight[claim] = []
        if len(self.in_flight) > MAX_IN_FLIGHT:
            oldest, _ = self.in_flight.popitem(last=False)
            oldest.is_raced |= oldest.done_s == math.inf
        return later

    def note_announced(self, claim: Claim) -> None:
        """Events come in order, so those of what was done before it was sent are in too."""
        self.in_flight.pop(claim, None)
        self.heard_until_s = max(self.heard_until_s, claim.sent_s)

    def expire_in_flight(self, now: float) -> None:
        self.heard_until_s = max(self.heard_until_s, now - EVENT_TRAIL_S)
        while self.in_flight and next(iter(self.in_flight)).done_s <= self.heard_until_s:
            self.in_flight.popitem(last=False)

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
        if len(awaited) > MAX_IN_FLIGHT:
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
        return self.table.tree.walk(layout_key(layout, self.geometry), blocks)

    def is_announced(self, layout: Layout, blocks: int) -> bool:
        return self.table.is_announced(layout_key(layout, self.geometry), blocks)

    def holds(self, layout: Layout, blocks: int) -> bool:
        """Whether a hit could end after exactly these leading blocks."""
        found = self.table.tree.match(layout_key(layout, self.geometry), blocks)
        if found.held.get(self.table, 0) < blocks:
            return False
        groups = self.active_groups
        hashes = self.table.hashes_along(found.path) if groups else []
        return not groups or agreed_hit(groups, hashes, self.geometry[0], False) == blocks

    def vouch(self, layout: Layout, blocks: int, last_hash: EngineHash | None = None) -> None:
        """Credits leading blocks that the engine is known to have, though no event said so."""
        key, groups = layout_key(layout, self.geometry), self.active_groups
        before = self.table.blocks
        holding, position = place = self.table.infer(key, blocks)
        self.remembered_blocks += self.table.blocks - before
        former = holding.hashes[position]
        if last_hash is None and groups and former is None:
            last_hash = _DummyHash(xxhash.xxh3_128_digest(key[: blocks * self.table.tree.width]))
        if last_hash is not None:
            self.table.name(place, last_hash)
        hashes = self.table.hashes_along(self.path_of(layout, blocks)) if groups else []
        for group in groups:
            if last_hash is not None and isinstance(former, _DummyHash):
                group.on_gpu.pop(former, None)
            needed = group.needed(hashes, self.geometry.block_tokens)
            missing = [one for one in needed if one is not None and one not in group.on_gpu]
            group.on_gpu.add(missing, 2 * self.capacity_blocks)

    def remember(self, layout: Layout) -> None:
        """For a history: the engine has computed this."""
        if self.enabled and (blocks := self.geometry.full_blocks(len(layout))):
            self.vouch(layout, blocks)
            self.enforce_bounds()

    def revoke(self, path: Path, first: int, gpu_stop: int, stop: int, since: int) -> None:
        """Takes back the credit for blocks that no tier of the engine had at `since`."""
        self.table.version += 1  # so that other replies to the same mistake leave it at this
        if self.offloaded:
            for block_hash in self.table.hashes_along(path)[first:stop]:
                self.cpu.hashes.pop(block_hash, None)
                self.storage.hashes.pop(block_hash, None)
                self._note_loss(block_hash)
        self.table.revoke(path, first, gpu_stop, since)


class _DummyHash(bytes):
    """Names an inferred block until its hash is known, since side groups go by hash alone."""


def _can_lead(event: BlockStored) -> bool:
    if event.kv_cache_spec_kind is None:  # an older engine, so go by the look of it
        return len(event.token_ids) == len(event.block_hashes) * event.block_size
    return event.kv_cache_spec_kind in FULL_KINDS
