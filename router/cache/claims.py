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

    def may_store(self, key: bytes, blocks: int, geometry: Geometry) -> bool:
        """Whether its prompt has, or may have, the leading `blocks` of `key`."""
        prompt = self.prompt
        # Where an estimate leaves its borrowed layout is interpolated, and may be too far on.
        sure_tokens = prompt.known_tokens if prompt.exact else prompt.known_tokens // 2
        known = min(blocks, geometry.full_blocks(sure_tokens))
        if known < blocks and prompt.exact:
            return False
        start = memoryview(key)[: known * geometry.block_tokens * TOKEN_BYTES]
        return not known or layout_key(prompt.layout, geometry).startswith(start)
