"""An engine's CPU tier, by the rules of vLLM 0.32's `v1/kv_offload`.

- It keeps prompts, not replies, and evicts by an LRU order of its own, a prompt's tail first.
- A request that loads nothing stores and refreshes its whole prompt, even what it hit on the GPU.
  One that loads does so only from its first loaded block on.
- Pulled blocks are stored in the puller's tier. Being read by another engine refreshes nothing.
"""

from collections import OrderedDict, deque
from collections.abc import Sequence
from itertools import filterfalse, islice, takewhile
from typing import NamedTuple

from router.tools.engine.timing import KV_BYTES_PER_TOKEN

# Assumed: what copies reach over PCIe 5, and between two machines.
LOAD_TOKEN_S = KV_BYTES_PER_TOKEN / 40e9
PULL_TOKEN_S = KV_BYTES_PER_TOKEN / 10e9


class Offloaded(NamedTuple):
    stored: list[int]
    evicted: list[int]


class Tier:
    def __init__(self, capacity_blocks: int, is_pooled: bool = False) -> None:
        self.capacity_blocks = capacity_blocks
        self.is_pooled = is_pooled  # all engines have this one, and load from it in no time
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def reach(self, blocks: Sequence[int], start: int, stop: int) -> int:
        """Where its unbroken run of these blocks ends."""
        return start + len(list(takewhile(self._blocks.__contains__, blocks[start:stop])))

    def refresh(self, blocks: list[int]) -> None:
        held = self._blocks
        deque(map(held.move_to_end, filter(held.__contains__, reversed(blocks))), maxlen=0)

    def store(self, blocks: list[int]) -> Offloaded:
        held = self._blocks
        new = list(filterfalse(held.__contains__, blocks))
        held.update(dict.fromkeys(new))
        self.refresh(blocks)
        evicted = list(islice(held, max(0, len(held) - self.capacity_blocks)))
        for block in evicted:
            del held[block]
        return Offloaded(new, evicted)
