"""A dispatched prompt counts as held until its events arrive."""

import math
from dataclasses import dataclass, field

from router.cache.keys import Geometry, layout_key
from router.cache.tree import Stake
from router.protocol.prompt import TOKEN_BYTES, Prompt


@dataclass(slots=True, eq=False)
class Claim:
    prompt: Prompt
    sent_s: float
    done_s: float = math.inf  # with its prompt, or for good
    stakes: list[Stake] = field(default_factory=list)  # where it counts as held
    is_computed: bool = False
    is_announced: bool = False
    is_raced: bool = False  # its hit hangs on the order in which the engine takes requests

    def may_store(self, start: memoryview, blocks: int, geometry: Geometry) -> bool:
        """Whether its prompt has, or may have, the key `start` of so many leading blocks."""
        prompt = self.prompt
        if prompt.exact:
            key = prompt.layout.keys.get(geometry) or layout_key(prompt.layout, geometry)
            return key.startswith(start) and geometry.full_blocks(prompt.known_tokens) >= blocks
        # Where an estimate leaves its borrowed layout is interpolated, and may be too far on.
        known = min(blocks, geometry.full_blocks(prompt.known_tokens // 2))
        start = start[: known * geometry.block_tokens * TOKEN_BYTES]
        return not known or layout_key(prompt.layout, geometry).startswith(start)
