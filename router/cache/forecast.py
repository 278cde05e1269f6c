"""A request's part in the index, from dispatch to reply: its claim, and its prediction."""

from collections.abc import Iterable

from router.cache.backend import BackendCache
from router.cache.index import CacheIndex, Hit, readable_blocks
from router.cache.keys import layout_key
from router.cache.orphans import KEEP_ORPHANS_S
from router.cache.prediction import Prediction
from router.cache.races import EVENT_TRAIL_S, MAX_WRITERS, Writer
from router.cache.tree import Claim
from router.protocol.prompt import Layout, Prompt
from router.protocol.replies import Usage


class Forecast:
    __slots__ = (
        "_cache",
        "_claim",
        "_earlier",
        "_generation",
        "_heard_until_s",
        "_index",
        "_late_layout",
        "_later",
        "_moment",
        "_state",
        "_until_s",
        "_was_complete",
        "_writer",
        "hit",
        "prediction",
        "prompt",
    )

    def __init__(
        self, index: CacheIndex, cache: BackendCache, prompt: Prompt, hit: Hit, now: float
    ) -> None:
        """`hit` must be fresh from the index. `prompt` and `hit` stay as they were at dispatch."""
        self.prompt = prompt
        self.hit = hit
        self.prediction = Prediction(cache, prompt, hit)
        self._index = index
        self._cache = cache
        self._generation = cache.generation
        self._was_complete = cache.is_complete
        self._moment = 0 if prompt.exact else index.clock.mark()
        self._late_layout: Layout | None = None
        self._until_s = now + KEEP_ORPHANS_S  # when its events will be in
        self._state = "sent"
        self._writer = Writer(prompt, now)
        self._earlier = cache.writers.current(now)
        self._heard_until_s = cache.writers.heard_until_s
        self._claim = self._stake(prompt, hit)
        self._later = cache.writers.add(self._writer) if self._claim or not prompt.exact else []
        if hit.pending_tokens:
            self._find_races()

    @property
    def looks_exact(self) -> bool:
        """Whether it comes from a whole layout and from all the events."""
        return self.prediction.prompt.exact and self._was_complete

    def stayed_exact(self) -> bool:
        """Whether nothing since could have changed the hit. The reply has no say in that."""
        return (
            self.looks_exact
            and self._cache.is_complete
            and not self.prediction.is_undercut
            and not (self._writer.is_raced or self._find_races() or self._may_be_overtaken())
        )

    def _may_be_overtaken(self) -> bool:
        """Whether a request that was sent after it may have got in first, and added to its hit."""
        prompt, geometry = self.prediction.prompt, self._cache.geometry
        blocks = self.prediction.hit.tokens // geometry.block_tokens + 1
        if not self._later or blocks > readable_blocks(prompt, geometry):
            return False
        key = layout_key(prompt.layout, geometry)
        return len(self._later) == MAX_WRITERS or any(
            other.may_store(key, blocks, geometry) for other in self._later
        )

    def _find_races(self) -> bool:
        """Whether a request that was sent before it, and not announced, may change its hit."""
        prompt, hit, geometry = self.prediction.prompt, self.prediction.hit, self._cache.geometry
        writer, readable = self._writer, readable_blocks(prompt, geometry)
        found = len(self._earlier) == MAX_WRITERS  # so there may have been more
        for other in self._earlier:
            went_first = other.is_computed and other.done_s <= writer.sent_s
            sure_tokens = hit.tokens if went_first else hit.tokens - hit.pending_tokens
            blocks = sure_tokens // geometry.block_tokens + 1
            if blocks > readable or other.done_s <= self._heard_until_s:
                continue
            if other.may_store(layout_key(prompt.layout, geometry), blocks, geometry):
                found = True
                if other.prompt.exact:  # else its layout may yet come, and show otherwise
                    writer.is_raced = True
                    other.is_raced |= other.done_s > writer.sent_s
        return found

    def check(self, usage: Usage, parallel: bool, may_be_stale: bool = False) -> str | None:
        """See `Prediction.check`."""
        cause = self.prediction.check(usage, parallel, may_be_stale)
        if cause == "history" and self._state == "served":
            self._remember()  # whatever the engine lacked then, it has computed since
        return cause

    def settle(self, layout: Layout, candidates: Iterable[BackendCache]) -> int | None:
        """Predicts again for the whole layout, by what the index held at dispatch.

        Returns the longest hit among the candidates then, or None if there is nothing to settle by.
        """
        if not self._moment or self._generation != self._cache.generation:
            return None
        whole = Prompt.whole(layout)
        hits = self._index.match_at(self._moment, whole, [self._cache, *candidates])
        if hits[0] is None:
            return None
        self.prediction.restate(whole, hits[0])
        self._find_races()
        return max(hit.tokens for hit in hits if hit)

    def note_computed(self, now: float) -> None:
        """The engine is past the prompt."""
        self._writer.is_computed = True
        self._writer.done_s = min(now, self._writer.done_s)

    def _stake(self, prompt: Prompt, hit: Hit) -> Claim | None:
        cache = self._cache
        if not prompt.known_tokens or not cache.enabled:
            return None
        if cache.expects_orphans:
            self._offer()
        block_tokens = cache.geometry.block_tokens
        blocks = cache.geometry.full_blocks(prompt.known_tokens)
        if blocks * block_tokens <= hit.gpu_tokens + hit.pending_tokens:
            return None
        held = hit.gpu_tokens // block_tokens
        # Even the longest hit may stop short of the last block. Repeats must not pile up claims.
        longest = readable_blocks(prompt, cache.geometry) - cache.drops_last_block
        if held == longest and cache.holds(prompt.layout, blocks):
            return None
        return cache.claim(self._writer, blocks, held)

    def learn(self, layout: Layout, now: float) -> None:
        """For a layout that was rendered after the dispatch, and perhaps after the reply."""
        cache, whole = self._cache, Prompt.whole(layout)
        self._writer.prompt = whole
        if self._state == "failed" or self._generation != self._cache.generation:
            return
        self._late_layout = layout
        served = self._state == "served"
        if served and (now >= self._until_s or not self._cache.follows_events):
            self._offer()
            self._remember()
            return
        self._drop_claim()
        # Once its events are in, they alone say where a hit can end.
        if cache.is_announced(layout, cache.geometry.full_blocks(len(layout))):
            cache.writers.note_announced(self._writer)
            return
        self._claim = self._stake(whole, self._index.match(whole, [cache], now)[0])
        if served and self._claim:  # its events may still be on their way
            self._offer()
            self._index.release_later(self._cache, self._claim, now)

    def close(self, served: bool, now: float) -> None:
        """`served` says that the engine computed the prompt. Only the first call counts."""
        if self._state != "sent":
            return
        self._state = "served" if served else "failed"
        self._until_s = now + EVENT_TRAIL_S
        self._writer.is_computed |= served
        self._writer.done_s = min(now, self._writer.done_s)
        claim, cache = self._claim, self._cache
        if self._generation != cache.generation or (claim and claim.announced):
            return
        # Its own events may be the first to show that some were lost.
        if cache.expects_orphans or (claim and served):
            self._offer()
        if served and claim and cache.follows_events:
            self._index.release_later(cache, claim, now)
            return
        if served:
            self._remember()
        self._drop_claim()

    def _offer(self) -> None:
        cache, prompt = self._cache, self.prompt
        is_whole = 0 < prompt.known_tokens == len(prompt.layout)
        if cache.has_events and (self._late_layout or is_whole):
            cache.note_sent(self._late_layout or prompt.layout, self._writer.sent_s, self._until_s)

    def _remember(self) -> None:
        """Without events, what was served is all that there is to go by."""
        cache, late = self._cache, self._late_layout
        if cache.follows_events or not cache.enabled or self._generation != cache.generation:
            return
        layout, tokens = (
            (late, len(late)) if late else (self.prompt.layout, self.prompt.known_tokens)
        )
        if blocks := cache.geometry.full_blocks(tokens):
            cache.vouch(layout, blocks)
            cache.enforce_bounds()

    def _drop_claim(self) -> None:
        if self._claim is not None:
            self._cache.release(self._claim)
            self._claim = None
