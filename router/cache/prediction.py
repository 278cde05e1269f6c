"""The hit that was expected of one request, and what a reply that differs says of the index."""

from router.cache.backend import BackendCache
from router.cache.index import Hit
from router.cache.keys import layout_key
from router.cache.tree import Holding, Path
from router.protocol.prompt import Prompt
from router.protocol.replies import Usage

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


class Prediction:
    __slots__ = ("_cache", "_clock", "_generation", "_holdings", "hit", "prompt")

    def __init__(self, cache: BackendCache, prompt: Prompt, hit: Hit) -> None:
        self._cache = cache
        self._clock = cache.table.clock
        self._generation = cache.generation
        self.restate(prompt, hit)

    def restate(self, prompt: Prompt, hit: Hit) -> None:
        """`hit` must be fresh from the index."""
        self.prompt = prompt
        self.hit = hit
        self._holdings = self._cache.table.touch(hit.path)

    @property
    def is_undercut(self) -> bool:
        """Whether events since the dispatch took away any of the hit."""
        blocks = self.hit.tokens // self._cache.geometry.block_tokens
        return self._generation != self._cache.generation or any(
            one.removed_at > self._clock and one.run.depth + one.removed_from < blocks
            for one in self._holdings
        )

    def check(self, usage: Usage, parallel: bool, may_be_stale: bool = False) -> str | None:
        """Returns the likely cause of a mismatch, and mends the index if that was at fault.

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
