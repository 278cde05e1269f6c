"""Predicts each backend's `cached_tokens` for a prompt, and checks that against the reply."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec

from router.cache.backend import EVENT_TRAIL_S, MAX_IN_FLIGHT, BackendCache
from router.cache.groups import agreed_hit, tier_hit
from router.cache.orphans import KEEP_ORPHANS_S
from router.cache.tree import (
    Claim,
    Clock,
    ForgottenError,
    Geometry,
    Holding,
    Path,
    PrefixTree,
    TreeMatch,
    layout_key,
)
from router.protocol.prompt import Layout, Prompt
from router.protocol.replies import Usage


class Hit(msgspec.Struct, frozen=True, gc=False):
    """`tokens` is the prediction. The others are the parts of it that are not on the GPU yet."""

    tokens: int
    path: Path  # good until the index next changes
    pending_tokens: int = 0  # dispatched, but not announced
    cpu_tokens: int = 0
    storage_tokens: int = 0
    pulled_tokens: int = 0  # from another engine's CPU tier

    @property
    def gpu_tokens(self) -> int:
        elsewhere = self.cpu_tokens + self.storage_tokens + self.pulled_tokens
        return self.tokens - self.pending_tokens - elsewhere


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

    def with_pull(self, prompt: Prompt, hit: Hit, source: BackendCache) -> Hit:
        """An engine's fresh `hit`, as far as the source's CPU tier continues it."""
        geometry = source.geometry
        path = source.path_of(prompt.layout, geometry.full_blocks(prompt.known_tokens))
        hashes, held = source.table.hashes_along(path), hit.tokens // geometry.block_tokens
        reach = source.cpu.reach(hashes, held, readable_blocks(prompt, geometry), ())
        pulled = (reach - held) * geometry.block_tokens
        return msgspec.structs.replace(hit, tokens=hit.tokens + pulled, pulled_tokens=pulled)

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


CAUSES = (
    "estimate",  # the layout was not, or not wholly, known
    "parallel",  # several prompts or samples, which hit each other's blocks
    "layout",  # the renderer and the engine made different tokens
    "history",  # the backend publishes no usable events
    "in_flight",  # a prompt that was counted as held had not been computed yet
    "evicted",  # blocks were removed between dispatch and reply
    "concurrent",  # blocks were stored or adopted between dispatch and reply
    "engine_rule",  # speculative decoding dropped a block, or a hit ended inside one
    "phantom",  # the index had blocks that the engine lacked
    "missing",  # the engine had blocks that the index lacked
)


class Prediction(NamedTuple):
    prompt: Prompt
    hit: Hit


class Forecast:
    def __init__(
        self,
        index: CacheIndex,
        cache: BackendCache,
        prompt: Prompt,
        hit: Hit,
        now: float,
        source: BackendCache | None = None,  # of the hit's pulled tokens
    ) -> None:
        """`hit` must be fresh from the index. `prompt` and `hit` stay as they were at dispatch."""
        self.prompt = prompt
        self.hit = hit
        self.prediction = Prediction(prompt, hit)
        self._index = index
        self._cache = cache
        self._source = source
        self._generation = cache.generation
        self._version = cache.table.version
        self._holdings = cache.table.touch(hit.path)
        self._was_complete = cache.is_complete
        self._moment = 0 if prompt.exact else index.clock.mark()
        self._until_s = now + KEEP_ORPHANS_S  # when its events will be in
        self._state = "sent"
        cache.expire_in_flight(now)
        self._earlier = tuple(cache.in_flight)
        self._heard_until_s = cache.heard_until_s
        self._claim = claim = Claim(cache.table, prompt, now)
        self._claim_new_blocks(hit)
        self._later = cache.add_in_flight(claim) if claim.runs or not prompt.exact else []
        if hit.pending_tokens:
            self._races_earlier()

    @property
    def _was_cleared(self) -> bool:
        return self._generation != self._cache.generation

    @property
    def is_announced(self) -> bool:
        """The engine's events show that it has the prompt."""
        return self._claim.is_announced

    def note_computed(self, now: float) -> None:
        """The engine is past the prompt."""
        self._claim.is_computed = True
        self._claim.done_s = min(now, self._claim.done_s)

    def close(self, served: bool, now: float) -> None:
        """`served` says that the engine computed the prompt. Only the first call counts."""
        if self._state != "sent":
            return
        claim, cache = self._claim, self._cache
        self._state = "served" if served else "failed"
        self._until_s = now + EVENT_TRAIL_S
        claim.is_computed |= served
        claim.done_s = min(now, claim.done_s)
        if self._was_cleared or claim.is_announced:
            return
        # Its own events may be the first to show that some were lost.
        if cache.expects_orphans or (served and claim.runs):
            cache.match_orphans(claim, self._until_s)
        if served and claim.runs and cache.follows_events:
            self._index.release_later(cache, claim, now)
            return
        if served:
            self._remember()
        cache.release(claim)

    def settle(self, layout: Layout, candidates: Iterable[BackendCache]) -> int | None:
        """Predicts again for the whole layout, by what the index held at dispatch.

        Returns the longest hit among the candidates then, or None if there is nothing to settle by.
        """
        if not self._moment or self._was_cleared:
            return None
        whole = Prompt.whole(layout)
        hits = self._index.match_at(self._moment, whole, [self._cache, *candidates])
        if hits[0] is None:
            return None
        self.prediction = Prediction(whole, hits[0])
        self._holdings = self._cache.table.touch(hits[0].path)
        self._races_earlier()
        return max(hit.tokens for hit in hits if hit)

    def learn(self, layout: Layout, now: float) -> None:
        """For a layout that was rendered after the dispatch, and perhaps after the reply."""
        claim, cache = self._claim, self._cache
        claim.prompt = Prompt.whole(layout)
        if self._state == "failed" or self._was_cleared:
            return
        served = self._state == "served"
        if served and (now >= self._until_s or not cache.follows_events):
            cache.match_orphans(claim, self._until_s)
            self._remember()
            return
        cache.release(claim)
        claim.is_announced = False
        # Once its events are in, they alone say where a hit can end.
        if cache.is_announced(layout, cache.geometry.full_blocks(len(layout))):
            cache.note_announced(claim)
            return
        self._claim_new_blocks(self._index.match(claim.prompt, [cache], now)[0])
        if served and claim.runs:  # its events may still be on their way
            cache.match_orphans(claim, self._until_s)
            self._index.release_later(cache, claim, now)

    def _claim_new_blocks(self, hit: Hit) -> None:
        cache, prompt, geometry = self._cache, self._claim.prompt, self._cache.geometry
        if not prompt.known_tokens or not cache.enabled:
            return
        if cache.expects_orphans:
            cache.match_orphans(self._claim, self._until_s)
        blocks = geometry.full_blocks(prompt.known_tokens)
        if blocks * geometry.block_tokens <= hit.gpu_tokens + hit.pending_tokens:
            return
        held = hit.gpu_tokens // geometry.block_tokens
        # Even the longest hit may stop short of the last block. Repeats must not pile up claims.
        longest = readable_blocks(prompt, geometry) - cache.drops_last_block
        if held != longest or not cache.holds(prompt.layout, blocks):
            cache.claims.add(self._claim)
            cache.table.claim(self._claim, layout_key(prompt.layout, geometry), blocks, held)

    def _remember(self) -> None:
        """Without events, what was served is all that there is to go by."""
        cache, prompt = self._cache, self._claim.prompt
        if not cache.follows_events and not self._was_cleared:
            self._credit(prompt.layout, cache.geometry.full_blocks(prompt.known_tokens))

    def _credit(self, layout: Layout, blocks: int) -> None:
        if blocks and self._cache.enabled:
            self._cache.vouch(layout, blocks)
            self._cache.enforce_bounds()

    @property
    def looks_exact(self) -> bool:
        """Whether it comes from a whole layout and from all the events."""
        return self.prediction.prompt.exact and self._was_complete

    def stayed_exact(self) -> bool:
        """Whether nothing since could have changed the hit. The reply has no say in that."""
        if not self.looks_exact or not self._cache.is_complete or self._was_cleared:
            return False
        blocks = self.prediction.hit.tokens // self._cache.geometry.block_tokens
        if any(one.run.depth + one.removed_from < blocks for one in self._shrunk(self._holdings)):
            return False
        return not (self._claim.is_raced or self._races_earlier() or self._races_later())

    def _races_earlier(self) -> bool:
        """Whether a request that was sent before it, and not announced, may change its hit."""
        claim, hit = self._claim, self.prediction.hit
        found = len(self._earlier) == MAX_IN_FLIGHT  # so there may have been more
        for other in self._earlier:
            went_first = other.is_computed and other.done_s <= claim.sent_s
            sure_tokens = hit.tokens if went_first else hit.tokens - hit.pending_tokens
            if other.done_s > self._heard_until_s and self._may_extend([other], sure_tokens):
                found = True
                if other.prompt.exact:  # else its layout may yet come, and show otherwise
                    claim.is_raced = True
                    other.is_raced |= other.done_s > claim.sent_s
        return found

    def _races_later(self) -> bool:
        """Whether a request that was sent after it may have got in first, and added to its hit."""
        return bool(self._later) and self._may_extend(self._later, self.prediction.hit.tokens)

    def _may_extend(self, others: list[Claim], tokens: int) -> bool:
        """Whether any of the others may store this prompt's next block after `tokens`."""
        prompt, geometry = self.prediction.prompt, self._cache.geometry
        blocks = tokens // geometry.block_tokens + 1
        if blocks > readable_blocks(prompt, geometry):
            return False
        key = layout_key(prompt.layout, geometry)
        is_cut_short = len(others) == MAX_IN_FLIGHT
        return is_cut_short or any(other.may_store(key, blocks, geometry) for other in others)

    def check(self, usage: Usage, parallel: bool, may_be_stale: bool = False) -> str | None:
        """Returns the likely cause of a mismatch, and mends the index if that was at fault.

        A layout that `may_be_stale` is doubted before the index is.
        """
        actual, (prompt, hit) = usage.cached_tokens, self.prediction
        if actual is None or actual == hit.tokens:
            return None
        if parallel or prompt.layout.sibling_tokens:
            return "parallel"
        if not prompt.exact:
            return "estimate"
        if usage.prompt_tokens != prompt.total_tokens:
            return "layout"
        if self._was_cleared:
            return "evicted"
        if self._follows_engine_rule(actual):
            return "engine_rule"
        cause = (self._too_high if actual < hit.tokens else self._too_low)(actual, may_be_stale)
        if self._cache.follows_events or cause == "layout":
            return cause
        if self._state == "served":
            self._remember()  # whatever the engine lacked then, it has computed since
        return "history"

    def _follows_engine_rule(self, actual: int) -> bool:
        cache, (prompt, hit) = self._cache, self.prediction
        block_tokens = cache.geometry.block_tokens
        if actual % block_tokens:
            return actual - actual % block_tokens == hit.tokens
        if cache.offloaded and actual == prompt.total_tokens == hit.tokens + block_tokens:
            cache.cpu.loads_last_block = True  # self-describing events do not give it away
            return True
        # Some draft models make an engine without lookahead drop a block, and no event says so.
        surprise = block_tokens if cache.drops_last_block else -block_tokens
        if not cache.speculates or cache.geometry.lookahead_tokens or hit.pending_tokens:
            return False
        if actual - hit.tokens != surprise or self._shrunk(self._holdings):
            return False
        cache.drops_last_block = not cache.drops_last_block
        return True

    def _too_high(self, actual: int, may_be_stale: bool) -> str:
        cache, hit = self._cache, self.prediction.hit
        if actual >= hit.tokens - hit.pending_tokens:
            return "in_flight"
        if cache.follows_events and self._shrunk(self._holdings):
            return "evicted"
        if may_be_stale:
            return "layout"
        first, gpu_stop, stop = (
            tokens // cache.geometry.block_tokens for tokens in (actual, hit.gpu_tokens, hit.tokens)
        )
        cache.revoke(self._path(), first, gpu_stop, stop, self._version)
        return "phantom"

    def _too_low(self, actual: int, may_be_stale: bool) -> str:
        cache, layout = self._cache, self.prediction.prompt.layout
        blocks = actual // cache.geometry.block_tokens
        if not layout.reads_cache or blocks > cache.geometry.full_blocks(len(layout)):
            return "layout"
        if cache.holds(layout, blocks):
            return "concurrent"
        if self._shrunk(cache.table.holdings_along(self._path())):
            return "evicted"
        if may_be_stale:
            return "layout"
        self._credit(layout, blocks)
        return "missing"

    def _path(self) -> Path:
        layout = self.prediction.prompt.layout
        return self._cache.path_of(layout, self._cache.geometry.full_blocks(len(layout)))

    def _shrunk(self, holdings: list[Holding]) -> list[Holding]:
        """Those that have lost blocks since the dispatch."""
        return [holding for holding in holdings if holding.removed_at > self._version]
