"""Sizes a routing history so that it forgets at the pace of its engine.

Both drop what was used least recently. But the engine also stores replies and other routers'
prompts, and a history's tokens may be only estimates. So a history gets the share of the engine's
capacity that it has of the engine's writes. That mends itself: a history that is too large expects
hits where the engine writes, and one that is too small writes where the engine hits.
"""

import math

from router.cache.backend import BackendCache

# Of a capacity: both sums start at this, so that a few requests cannot move the share far.
PRIOR = 0.25
MIN_SHARE, MAX_SHARE = 1 / 16, 4.0


class Turnover:
    def __init__(self, history: BackendCache) -> None:
        self._history = history
        self._counted_blocks = history.remembered_blocks
        self._own = self._engines = 0.0  # in capacities, over about the engine's last two

    def note(self, written_tokens: float) -> None:
        """With what the engine has written since the last call."""
        history = self._history
        own_blocks = history.remembered_blocks - self._counted_blocks
        self._counted_blocks = history.remembered_blocks
        written = written_tokens / (history.capacity_blocks * history.geometry.block_tokens)
        kept = math.exp(-written / 2)
        self._own = kept * self._own + own_blocks / history.capacity_blocks
        self._engines = kept * self._engines + written
        share = (self._own + PRIOR) / (self._engines + PRIOR)
        history.history_share = min(max(share, MIN_SHARE), MAX_SHARE)
        if history.table.blocks and not history.follows_events:
            history.enforce_bounds()
