"""Predicts what each backend would report as `cached_tokens` for a prompt."""

from collections import deque
from collections.abc import Iterable
from weakref import WeakValueDictionary

import msgspec

from router.cache.backend import EVENT_TRAIL_S, BackendCache
from router.cache.groups import agreed_hit, tier_hit
from router.cache.keys import Geometry, layout_key
from router.cache.tree import Claim, Clock, ForgottenError, Path, PrefixTree, TreeMatch
from router.protocol.prompt import Prompt


class Hit(msgspec.Struct, frozen=True, gc=False):
    """`tokens` is the prediction. The others are the parts of it that are not on the GPU yet."""

    tokens: int
    path: Path  # good until the index next changes
    pending_tokens: int = 0  # dispatched, but not announced
    cpu_tokens: int = 0
    storage_tokens: int = 0

    @property
    def gpu_tokens(self) -> int:
        return self.tokens - self.pending_tokens - self.cpu_tokens - self.storage_tokens


MISS = Hit(0, [])


class CacheIndex:
    def __init__(self) -> None:
        self.clock = Clock()
        self._trees: WeakValueDictionary[Geometry, PrefixTree] = WeakValueDictionary()
        self._trailing: deque[tuple[float, BackendCache, Claim]] = deque()

    def add_backend(self) -> BackendCache:
        """To remove one, `reset` it and let go of it."""
        return BackendCache(self._tree_for, self.clock)

    def _tree_for(self, geometry: Geometry) -> PrefixTree:
        return self._trees.setdefault(geometry, PrefixTree(geometry))

    def match(self, prompt: Prompt, caches: Iterable[BackendCache], now: float) -> list[Hit]:
        if self._trailing:
            self.expire(now)
        if not prompt.known_tokens or not prompt.layout.reads_cache:
            return [MISS for _ in caches]
        hits: list[Hit] = []
        matches: dict[PrefixTree, TreeMatch] = {}
        for cache in caches:
            table = cache.table
            found = matches.get(table.tree)
            if found is None:
                key = layout_key(prompt.layout, cache.geometry)
                found = table.tree.match(key, readable_blocks(prompt, cache.geometry))
                matches[table.tree] = found
            if cache.is_plain and not (found.claimed and table in found.claimed):
                hits.append(Hit(found.held.get(table, 0) * cache.geometry[0], found.path))
            else:
                hits.append(_full_hit(cache, prompt, found))
        return hits

    def match_at(
        self, moment: int, prompt: Prompt, caches: Iterable[BackendCache]
    ) -> list[Hit | None]:
        """As `match` would have been at a moment of `clock`. None where that is too far back."""
        hits: list[Hit | None] = []
        paths: dict[PrefixTree, Path] = {}
        for cache in caches:
            tree, geometry = cache.table.tree, cache.geometry
            if tree not in paths:
                paths[tree] = cache.path_of(prompt.layout, readable_blocks(prompt, geometry))
            try:
                hit = _full_hit(cache, prompt, cache.table.match_at(paths[tree], moment), moment)
                hits.append(hit if prompt.layout.reads_cache else MISS)
            except ForgottenError:
                hits.append(None)
        return hits

    def release_later(self, cache: BackendCache, claim: Claim, now: float) -> None:
        self._trailing.append((now + EVENT_TRAIL_S, cache, claim))

    def expire(self, now: float) -> None:
        while self._trailing and self._trailing[0][0] <= now:
            _, cache, claim = self._trailing.popleft()
            cache.release(claim)


def readable_blocks(prompt: Prompt, geometry: Geometry) -> int:
    """An engine computes at least the last token, since it needs that one's logits."""
    before_last = max(0, prompt.total_tokens - 1) // geometry.block_tokens
    return min(geometry.full_blocks(prompt.known_tokens), before_last)


def _full_hit(cache: BackendCache, prompt: Prompt, found: TreeMatch, moment: int = 0) -> Hit:
    if not cache.enabled:
        return MISS
    table, block_tokens = cache.table, cache.geometry.block_tokens
    on_gpu = stored = found.held.get(table, 0)
    claimed = found.claimed.get(table, 0)
    from_storage = 0
    groups, has_tiers = cache.active_groups, bool(cache.offloaded)
    if groups or has_tiers:
        path, readable = found.path, readable_blocks(prompt, cache.geometry)
        if not groups and (whole := cache.geometry.full_blocks(prompt.known_tokens)) > readable:
            path = cache.path_of(prompt.layout, whole)
        hashes, cpu, storage = table.hashes_along(path), cache.cpu, cache.storage
        if moment:
            groups = [group.at(moment, hashes) for group in groups]
        if moment and has_tiers:
            cpu, storage = cpu.at(moment, hashes), storage.at(moment, hashes)
        if groups:
            on_gpu = agreed_hit(groups, hashes[:stored], block_tokens, any_tier=False)
            # These groups keep only what resuming at a prompt's end takes.
            claimed = found.claimed_whole.get(table, 0)
        if has_tiers:
            stored, from_storage = tier_hit(cpu, storage, hashes, stored, readable)
        if groups and (has_tiers or any(group.offloaded for group in groups)):
            stored = agreed_hit(groups, hashes[:stored], block_tokens, any_tier=True)
        elif groups:
            stored = on_gpu
    blocks = max(stored, claimed)
    if cache.drops_last_block:
        blocks = max(0, blocks - 1)
    beyond_gpu = max(0, blocks - on_gpu)
    pending = min(beyond_gpu, max(0, claimed - on_gpu))
    from_storage = min(from_storage, beyond_gpu - pending)
    return Hit(
        blocks * block_tokens,
        found.path,
        pending * block_tokens,
        (beyond_gpu - pending - from_storage) * block_tokens,
        from_storage * block_tokens,
    )
