"""A prediction from dispatch to reply: it claims the prompt, is checked, and mends the index."""

from router.cache.backend import BackendCache
from router.cache.index import EVENT_TRAIL_S, CacheIndex, Hit, readable_blocks
from router.cache.keys import layout_key
from router.cache.orphans import KEEP_ORPHANS_S
from router.cache.tree import Claim, Holding, Path
from router.protocol.layout import Layout, Prompt
from router.protocol.usage import Usage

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


class Forecast:
    __slots__ = (
        "_cache",
        "_claim",
        "_clock",
        "_generation",
        "_holdings",
        "_index",
        "_late_layout",
        "_sent_s",
        "_state",
        "_until_s",
        "hit",
        "prompt",
    )

    def __init__(
        self, index: CacheIndex, cache: BackendCache, prompt: Prompt, hit: Hit, now: float
    ) -> None:
        """`hit` must be fresh from the index."""
        self.prompt = prompt
        self.hit = hit
        self._index = index
        self._cache = cache
        self._sent_s = now
        self._clock = cache.table.clock
        self._generation = cache.generation
        self._holdings = cache.table.touch(hit.path)
        self._late_layout: Layout | None = None
        self._until_s = now + KEEP_ORPHANS_S  # when its events will be in
        self._state = "sent"
        self._claim = self._stake(prompt, hit)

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
        return cache.claim(prompt.layout, blocks, held)

    def learn(self, layout: Layout, now: float) -> None:
        """For a layout that was rendered after the dispatch, and perhaps after the reply."""
        if self._state == "failed" or self._generation != self._cache.generation:
            return
        self._late_layout = layout
        served = self._state == "served"
        if served and (now >= self._until_s or not self._cache.follows_events):
            self._offer()
            self._remember()
            return
        self._drop_claim()
        whole = Prompt.whole(layout)
        self._claim = self._stake(whole, self._index.match(whole, [self._cache], now)[0])
        if served and self._claim:  # its events may still be on their way
            self._offer()
            self._index.release_later(self._cache, self._claim, now)

    def close(self, served: bool, now: float) -> None:
        """`served` says that the engine computed the prompt. Only the first call counts."""
        if self._state != "sent":
            return
        self._state = "served" if served else "failed"
        self._until_s = now + EVENT_TRAIL_S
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
            cache.note_sent(self._late_layout or prompt.layout, self._sent_s, self._until_s)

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

    def check(self, usage: Usage, parallel: bool, may_be_stale: bool = False) -> str | None:
        """Returns the likely cause of a mismatch. Call it before `close`.

        A layout that `may_be_stale` is doubted before the index is.
        """
        actual, prompt = usage.cached_tokens, self.prompt
        if actual is None or actual == self.hit.tokens:
            return None
        if parallel or prompt.layout.sibling_tokens:
            return "parallel"
        if not prompt.exact:
            return "estimate"
        if usage.prompt_tokens != prompt.total_tokens:
            return "layout"
        if self._generation != self._cache.generation:
            return "evicted"
        if self._follows_engine_rule(actual):
            return "engine_rule"
        explain = self._too_high if actual < self.hit.tokens else self._too_low
        cause = explain(actual, may_be_stale)
        return cause if self._cache.follows_events or cause == "layout" else "history"

    def _follows_engine_rule(self, actual: int) -> bool:
        cache = self._cache
        block_tokens = cache.geometry.block_tokens
        if actual % block_tokens:
            return actual - actual % block_tokens == self.hit.tokens
        if cache.tiers and actual == self.prompt.total_tokens == self.hit.tokens + block_tokens:
            cache.tiers.cpu.loads_last_block = True  # self-describing events do not give it away
            return True
        # Some draft models make an engine without lookahead drop a block, and no event says so.
        surprise = block_tokens if cache.drops_last_block else -block_tokens
        if not cache.speculates or cache.geometry.lookahead_tokens or self.hit.pending_tokens:
            return False
        if actual - self.hit.tokens != surprise or self._lost_blocks(self._holdings):
            return False
        cache.drops_last_block = not cache.drops_last_block
        return True

    def _too_high(self, actual: int, may_be_stale: bool) -> str:
        cache, hit = self._cache, self.hit
        if actual >= hit.tokens - hit.pending_tokens:
            return "in_flight"
        if cache.follows_events and self._lost_blocks(self._holdings):
            return "evicted"
        if may_be_stale:
            return "layout"
        first, gpu_stop, stop = (
            tokens // cache.geometry.block_tokens for tokens in (actual, hit.gpu_tokens, hit.tokens)
        )
        cache.revoke(self._path(), first, gpu_stop, stop, self._clock)
        return "phantom"

    def _too_low(self, actual: int, may_be_stale: bool) -> str:
        cache, prompt = self._cache, self.prompt
        blocks = actual // cache.geometry.block_tokens
        if not prompt.layout.reads_cache or blocks > cache.geometry.full_blocks(
            prompt.known_tokens
        ):
            return "layout"
        if cache.holds(prompt.layout, blocks):
            return "concurrent"
        holdings = [held for run, _, _ in self._path() if (held := run.holdings.get(cache.table))]
        if self._lost_blocks(holdings):
            return "evicted"
        if may_be_stale:
            return "layout"
        if blocks and cache.enabled:
            cache.vouch(prompt.layout, blocks)
            cache.enforce_bounds()
        return "missing"

    def _lost_blocks(self, holdings: list[Holding]) -> bool:
        return any(holding.removed_at > self._clock for holding in holdings)

    def _path(self) -> Path:
        geometry, layout = self._cache.geometry, self.prompt.layout
        key = layout_key(layout, geometry)
        return self._cache.table.tree.walk(key, geometry.full_blocks(len(layout)))
