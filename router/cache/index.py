"""Predicts each backend's `cached_tokens` for a prompt."""

from collections import deque
from collections.abc import Iterable

from router.cache.backend import BackendCache
from router.cache.changes import ForgottenError
from router.cache.claims import Claim
from router.cache.hits import MISS, Hit, full_hit, readable_blocks, with_pull
from router.cache.in_flight import EVENT_TRAIL_S
from router.cache.shared import MAX_TIER_BLOCKS, Shared
from router.cache.tree import Path, PrefixTree, TreeMatch, match
from router.protocol.prompt import Prompt

__all__ = ["MISS", "CacheIndex", "Hit"]


class CacheIndex:
    def __init__(self, max_tier_blocks: int = MAX_TIER_BLOCKS) -> None:
        self._shared = Shared(max_tier_blocks)
        self.clock = self._shared.clock
        self._trailing: deque[tuple[float, BackendCache, Claim]] = deque()

    def add_backend(self) -> BackendCache:
        """To remove one, `reset` it and let go of it."""
        return BackendCache(self._shared)

    def match(self, prompt: Prompt, caches: Iterable[BackendCache], now: float) -> list[Hit]:
        if self._trailing and self._trailing[0][0] <= now:
            self.expire(now)
        return self._hits(prompt, caches, 0)

    def match_at(
        self, moment: int, prompt: Prompt, caches: Iterable[BackendCache]
    ) -> list[Hit] | None:
        """As `match` would have been at a moment of `clock`. None if that is too far back."""
        try:
            return self._hits(prompt, caches, moment)
        except ForgottenError:
            return None

    def _hits(self, prompt: Prompt, caches: Iterable[BackendCache], moment: int) -> list[Hit]:
        if not prompt.known_tokens or not prompt.layout.reads_cache:
            return [MISS for _ in caches]
        hits: list[Hit] = []
        matches: dict[PrefixTree, TreeMatch] = {}
        tree = None
        for cache in caches:
            table = cache.table
            if table.tree is not tree:
                tree = table.tree
                if tree not in matches:
                    path = known_path(prompt, cache)
                    path = tree.as_it_was(path, moment) if moment else path
                    matches[tree] = match(path, readable_blocks(prompt, cache.geometry))
                found, size = matches[tree], cache.geometry.block_tokens
                path, held, goes_on = found.path, found.held.get, found.goes_on
            if table.owner not in goes_on and cache.is_plain:
                hits.append(Hit(held(table.owner, 0) * size, path, 0, 0, 0, 0, cache))
            else:
                hits.append(full_hit(cache, prompt, found, moment))
        return hits

    def with_pull(self, prompt: Prompt, hit: Hit, source: BackendCache) -> Hit:
        """An engine's fresh `hit`, as far as the source's CPU tier continues it."""
        if not prompt.layout.reads_cache:
            return hit
        return with_pull(prompt, hit, source, hit.path if hit.cache else known_path(prompt, source))

    def release_later(self, cache: BackendCache, claim: Claim, now: float) -> None:
        self._trailing.append((now + EVENT_TRAIL_S, cache, claim))

    def expire(self, now: float) -> None:
        while self._trailing and self._trailing[0][0] <= now:
            _, cache, claim = self._trailing.popleft()
            cache.release(claim)

    def tidy(self) -> bool:
        """A few milliseconds of freeing what backends have let go of. Returns if more is due."""
        return self._shared.take_step()


def known_path(prompt: Prompt, cache: BackendCache) -> Path:
    return cache.path_of(prompt.layout, cache.geometry.full_blocks(prompt.known_tokens))
