"""What the backends of one index have in common."""

from collections.abc import Callable
from weakref import WeakValueDictionary

from router.cache.changes import Clock
from router.cache.keys import Geometry
from router.cache.tree import PrefixTree

MAX_TIER_BLOCKS = 10_000_000  # about 2 GB

Step = Callable[[], bool]  # returns whether it is due again


class Shared:
    def __init__(self, max_tier_blocks: int = MAX_TIER_BLOCKS) -> None:
        self.clock = Clock()
        self.steps: dict[Step, None] = {}  # of work that would hold up the event loop in one go
        self._trees: WeakValueDictionary[Geometry, PrefixTree] = WeakValueDictionary()
        self._max_tier_blocks = max_tier_blocks
        self._tier_blocks = self._backends_with_tiers = 0

    def tree_for(self, geometry: Geometry) -> PrefixTree:
        tree = self._trees.get(geometry)
        if tree is None:
            tree = self._trees[geometry] = PrefixTree(geometry, self.clock)
        return tree

    def begin(self, step: Step) -> None:
        if step not in self.steps and step():
            self.steps[step] = None

    def take_step(self) -> bool:
        """Returns whether more are due."""
        if self.steps:
            del self.steps[step := next(iter(self.steps))]
            self.begin(step)
        return bool(self.steps)

    def tier_allowance(self, before: int, blocks: int) -> int:
        """Notes a backend's new count. It may keep an equal share, and what others leave."""
        self._tier_blocks += blocks - before
        self._backends_with_tiers += bool(blocks) - bool(before)
        share = self._max_tier_blocks // max(1, self._backends_with_tiers)
        return max(share, blocks + self._max_tier_blocks - self._tier_blocks)
