"""One request's predicted hit, from its dispatch until it is checked against the reply."""

from collections.abc import Iterable
from typing import NamedTuple

from router.cache.backend import BackendCache
from router.cache.changes import ForgottenError
from router.cache.claims import Claim, storing
from router.cache.hits import Hit, readable_blocks, with_pull
from router.cache.in_flight import EVENT_TRAIL_S, MAX_IN_FLIGHT
from router.cache.index import CacheIndex, known_path
from router.cache.keys import Geometry, layout_key
from router.cache.orphans import KEEP_ORPHANS_S
from router.cache.pull import Pull
from router.cache.tree import INFERRED, Holding, Path
from router.protocol.prompt import TOKEN_BYTES, Layout, Prompt
from router.protocol.replies import Usage

CAUSES = (
    "estimate",  # the layout was not, or not wholly, known
    "parallel",  # several prompts or samples, which hit each other's blocks
    "layout",  # the renderer and the engine made different tokens
    "history",  # the backend publishes no usable events
    "in_flight",  # a prompt that was counted as held had not been computed yet
    "evicted",  # blocks were removed between dispatch and reply
    "concurrent",  # blocks were stored or adopted between dispatch and reply
    "pull",  # the source's blocks did not arrive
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
        self._index = index
        self._cache = cache
        self._pull = Pull(source) if source else None
        self._generation = cache.generation
        self._version = cache.table.version
        self._was_complete = cache.is_complete
        self._was_in_doubt = cache.cpu.is_in_doubt or cache.storage.is_in_doubt
        # A hit with a pull may have been worked out for another engine with an equal hit.
        self._predict(prompt, index.match(prompt, [cache], now)[0] if source else hit, 0)
        self._moment = 0 if prompt.exact else index.clock.mark()
        self._until_s = now + KEEP_ORPHANS_S  # when its events will be in
        self._state = "sent"
        self._others: tuple[Forecast, ...] = ()  # of the same request: see `also_as`
        cache.in_flight.expire(now)
        self._earlier = tuple(cache.in_flight.claims)
        self._heard_until_s = cache.in_flight.heard_until_s
        self._claim = claim = Claim(prompt, now)
        self._claim_new_blocks(hit)
        self._later = cache.in_flight.add(claim) if claim.stakes or not prompt.exact else []
        if hit.pending_tokens:
            self._races_earlier()

    def _predict(self, prompt: Prompt, alone: Hit, moment: int) -> None:
        """With the engine's own hit, now or at a moment. Raises ForgottenError."""
        cache, hit, pull = self._cache, alone, self._pull
        table, size = cache.table, cache.geometry.block_tokens
        path = known_path(prompt, cache) if moment else alone.path
        if pull:
            hit = with_pull(prompt, alone, pull.source, alone.path, moment)
            pull.rely_on(path, alone, hit, is_fresh=not moment)
        self.prediction = Prediction(prompt, hit)
        self._holdings = table.touch(path)
        self._doubted = [0, 0]  # by tier, the oldest epoch that the hit relies on
        self._is_sure = not (moment and self._was_in_doubt) and (not pull or pull.looks_exact)
        if not (pull or cache.cpu.is_seen or cache.storage.is_seen):
            return
        first, stop = (hit.gpu_tokens + hit.pending_tokens) // size, hit.tokens // size
        for tier in cache.tiers:
            self._doubted[tier.number] = tier.doubted_epoch(table, path, first, stop)
            own_stop = alone.tokens // size if first == alone.tokens // size else stop
            self._is_sure &= not tier.may_differ(table, path, first, own_stop)
        # Which chunks a draft model leaves out of a load, no event says.
        self._is_sure &= not any(self._doubted) and not (cache.speculates and first < stop)
        # A prompt's last block counts only from a tier, which may be storing it just now. And
        # events with tokens do not tell whether theirs is a connector that loads it.
        if hit.tokens + size == prompt.total_tokens and not (cache.side_groups or cache.is_radix):
            is_in_tier = any(table.marks_along(path, stop, cache.cpu.number))
            self._is_sure &= not is_in_tier and not cache.holds(prompt.layout, stop + 1)

    @property
    def _was_cleared(self) -> bool:
        return self._generation != self._cache.generation

    def also_as(self, prompt: Prompt, cache: BackendCache, now: float) -> None:
        """Claims another layout of the request, such as by content, which stays if it is served."""
        if self._state != "failed":
            (hit,) = self._index.match(prompt, [cache], now)
            self._others += (other := Forecast(self._index, cache, prompt, hit, now),)
            if self._state == "served":
                other.close(True, now)

    def note_computed(self, now: float) -> None:
        """The engine is past the prompt."""
        self._claim.is_computed = True
        for other in self._others:
            other.note_computed(now)
        self._cache.in_flight.note_done(self._claim, now)

    def close(self, served: bool, now: float) -> None:
        """`served` says that the engine computed the prompt. Only the first call counts."""
        if self._state != "sent":
            return
        claim, cache = self._claim, self._cache
        self._state = "served" if served else "failed"
        for other in self._others:
            other.close(served, now)
        self._until_s = now + EVENT_TRAIL_S
        claim.is_computed |= served
        cache.in_flight.note_done(claim, now)
        if self._was_cleared or claim.is_announced:
            return
        # Its own events may be the first to show that some were lost.
        if cache.expects_orphans or (served and claim.stakes):
            cache.match_orphans(claim, self._until_s)
        if served and claim.stakes and cache.follows_events:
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
        if hits is None:
            return None
        try:
            self._predict(whole, hits[0], self._moment)
        except ForgottenError:
            return None
        self._races_earlier()
        return max(self.prediction.hit.tokens, *[hit.tokens for hit in hits])

    def learn(self, layout: Layout, now: float) -> None:
        """For a layout that was rendered after the dispatch, and perhaps after the reply."""
        claim, cache = self._claim, self._cache
        claim.prompt, claim.key = Prompt.whole(layout), b""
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
            cache.in_flight.note_announced(claim)
            return
        self._claim_new_blocks(self._index.match(claim.prompt, [cache], now)[0])
        if served and claim.stakes:  # its events may still be on their way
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
            cache.stake(self._claim, blocks, held)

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
        return self.prediction.prompt.exact and self._was_complete and self._is_sure

    def stayed_exact(self) -> bool:
        """Whether nothing since could have changed the hit. The reply has no say in that."""
        if not self.looks_exact or not self._cache.is_complete or self._was_cleared:
            return False
        prompt, hit = self.prediction
        blocks = hit.tokens // self._cache.geometry.block_tokens
        is_loaded = hit.tokens > hit.gpu_tokens + hit.pending_tokens
        for one in self._holdings:
            if one.removed_at > self._version and one.run.depth + one.removed_from < blocks:
                return False
            if one.unmarked_at > self._version and is_loaded and one.run.depth < blocks:
                return False
        if self._pull and not self._pull.stayed_exact(prompt):
            return False
        return not (self._claim.is_raced or self._races_earlier() or self._races_later())

    def _races_earlier(self) -> bool:
        """Whether a request that was sent before it, and not announced, may change its hit."""
        if not self._earlier:
            return False
        claim, hit, heard_until_s = self._claim, self.prediction.hit, self._heard_until_s
        others, rivals = [one for one in self._earlier if one.done_s > heard_until_s], []
        if hit.pending_tokens:
            went_first = [one for one in others if one.is_computed and one.done_s <= claim.sent_s]
            if block := self._next_block(hit.tokens - hit.pending_tokens):
                rivals = storing(set(others).difference(went_first), *block)
            others = went_first
        if others and (block := self._next_block(hit.tokens)):
            rivals += storing(others, *block)
        for other in rivals:
            if other.prompt.exact:  # else its layout may yet come, and show otherwise
                claim.is_raced = True
                other.is_raced |= other.done_s > claim.sent_s
        return bool(rivals) or len(self._earlier) == MAX_IN_FLIGHT  # there may have been more

    def _races_later(self) -> bool:
        """Whether a request that was sent after it may have got in first, and added to its hit."""
        others = self._later
        if not (others and (block := self._next_block(self.prediction.hit.tokens))):
            return False
        return len(others) == MAX_IN_FLIGHT or bool(storing(others, *block))

    def _next_block(self, tokens: int) -> tuple[memoryview, int, Geometry] | None:
        """The key up to the block after `tokens`, if storing that would add to the hit."""
        prompt, geometry = self.prediction.prompt, self._cache.geometry
        blocks = tokens // geometry.block_tokens + 1
        is_loadable = self._cache.cpu.loads_last_block or self._pull is not None
        if blocks > readable_blocks(prompt, geometry) + is_loadable:
            return None
        if is_loadable and blocks > geometry.full_blocks(prompt.known_tokens):
            return None
        key = memoryview(layout_key(prompt.layout, geometry))
        return key[: blocks * geometry.block_tokens * TOKEN_BYTES], blocks, geometry

    def check(self, usage: Usage, parallel: bool, may_be_stale: bool = False) -> str | None:
        """Returns the likely cause of a mismatch, and mends the index if that was at fault.

        A layout that `may_be_stale` is doubted before the index is.
        """
        actual, (prompt, hit) = usage.cached_tokens, self.prediction
        if actual is None:
            return None
        is_its_own = prompt.exact and not parallel and usage.prompt_tokens == prompt.total_tokens
        cause = (
            None if actual == hit.tokens else self._explain(usage, actual, parallel, may_be_stale)
        )
        if is_its_own and cause != "layout" and not self._was_cleared:
            self._learn_of_tiers(actual)
        return cause

    def _learn_of_tiers(self, actual: int) -> None:
        cache, (prompt, hit) = self._cache, self.prediction
        if actual == hit.tokens and not self._claim.is_raced:
            if self._pull:
                self._pull.note_done()
            elif any(self._doubted):
                for tier, epoch in zip(cache.tiers, self._doubted, strict=True):
                    if epoch:
                        tier.note_kept(epoch)
        if cache.cpu.is_complete:
            return
        # An engine offers its tier the whole of a prompt, or the rest after what it has loaded.
        # No event names the blocks that were there already.
        table, size = cache.table, cache.geometry.block_tokens
        stored = table.marks_along(self._path(), 0, cache.cpu.number).rstrip(b"\0")
        blocks = cache.geometry.full_blocks(min(actual, prompt.known_tokens))
        path, first = cache.path_of(prompt.layout, max(blocks, len(stored))), 0
        if actual != hit.gpu_tokens:  # what it loads, it announces
            first = max(hit.gpu_tokens // size, table.states_along(path).rfind(INFERRED) + 1)
        cache.cpu.infer(table, path, first, self._version)

    def _explain(self, usage: Usage, actual: int, parallel: bool, may_be_stale: bool) -> str:
        prompt, hit = self.prediction
        if parallel or prompt.layout.sibling_tokens:
            return "parallel"
        if not prompt.exact:
            return "estimate"
        if usage.prompt_tokens != prompt.total_tokens:
            return "layout"
        if self._was_cleared:
            return "evicted"
        if self._pull and self._pull.alone.tokens <= actual:
            return self._explain_pull(self._pull, actual, may_be_stale)
        if self._follows_engine_rule(actual):
            return "engine_rule"
        cause = (self._too_high if actual < hit.tokens else self._too_low)(actual, may_be_stale)
        if self._cache.follows_events or cause == "layout":
            return cause
        if self._state == "served":
            self._remember()  # whatever the engine lacked then, it has computed since
        return "history"

    def _explain_pull(self, pull: Pull, actual: int, may_be_stale: bool) -> str:
        """The engine's own credit has held, so it stays."""
        hit, size = self.prediction.hit, self._cache.geometry.block_tokens
        if 0 < actual - hit.tokens < size:
            return "engine_rule"
        if actual > hit.tokens:
            return "concurrent" if pull.source.is_complete else "missing"
        if self._cache.speculates and pull.alone.tokens < actual == hit.tokens - size:
            return "engine_rule"
        # Past the first pulled block, the hit may have gone on in the engine's own tier.
        has_lost = any(one.unmarked_at > self._version for one in self._holdings)
        if actual > pull.alone.tokens and (has_lost or any(self._doubted)):
            return "evicted"
        return "layout" if may_be_stale else pull.explain_failure(self._path(), actual // size)

    def _follows_engine_rule(self, actual: int) -> bool:
        cache, (prompt, hit) = self._cache, self.prediction
        block_tokens = cache.geometry.block_tokens
        if actual % block_tokens:
            return actual - actual % block_tokens == hit.tokens
        if cache.cpu.is_seen and actual == prompt.total_tokens == hit.tokens + block_tokens:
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
        cache, hit = self._cache, self._pull.alone if self._pull else self.prediction.hit
        if hit.pending_tokens and actual >= hit.gpu_tokens:
            return "in_flight"
        if any(self._doubted) and actual >= hit.gpu_tokens and not may_be_stale:
            for tier, epoch in zip(cache.tiers, self._doubted, strict=True):
                if epoch:
                    tier.note_lost(cache.table, epoch)
            return "evicted"
        if cache.follows_events and self._shrunk(self._holdings):
            return "evicted"
        if may_be_stale:
            return "layout"
        size = cache.geometry.block_tokens
        cache.revoke(self._path(), actual // size, hit.gpu_tokens // size, self._version)
        return "phantom"

    def _too_low(self, actual: int, may_be_stale: bool) -> str:
        cache, layout = self._cache, self.prediction.prompt.layout
        blocks = actual // cache.geometry.block_tokens
        if not layout.reads_cache or blocks > cache.geometry.full_blocks(len(layout)):
            return "layout"
        if cache.holds(layout, blocks):  # perhaps by a load of what a tier had all along
            return "concurrent" if cache.cpu.is_complete else "missing"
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
        since = self._version
        return [one for one in holdings if one.removed_at > since or one.unmarked_at > since]
