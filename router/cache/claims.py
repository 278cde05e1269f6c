"""A dispatched prompt counts as held until its events arrive."""

import math
from collections.abc import Iterable

import msgspec

from router.cache.keys import Geometry, layout_key
from router.cache.tree import Stake
from router.protocol.prompt import TOKEN_BYTES, Prompt


class Claim(msgspec.Struct, eq=False):
    prompt: Prompt
    sent_s: float
    done_s: float = math.inf  # with its prompt, or for good
    stakes: list[Stake] = []  # where it counts as held
    is_computed: bool = False
    is_announced: bool = False
    is_raced: bool = False  # its hit hangs on the order in which the engine takes requests
    key: bytes = b""  # of an exact prompt, kept since each rival compares its own with it


def storing(
    claims: Iterable[Claim], start: memoryview, blocks: int, geometry: Geometry
) -> list[Claim]:
    """Those whose prompts have, or may have, the key `start` of so many leading blocks."""
    found = []
    for claim in claims:
        if claim.key and not claim.key.startswith(start):
            continue
        prompt = claim.prompt
        if prompt.exact:
            key = claim.key = claim.key or layout_key(prompt.layout, geometry)
            if key.startswith(start) and geometry.full_blocks(prompt.known_tokens) >= blocks:
                found.append(claim)
        elif not prompt.known_tokens or _may_start_with(prompt, start, blocks, geometry):
            found.append(claim)
    return found


def _may_start_with(guess: Prompt, start: memoryview, blocks: int, geometry: Geometry) -> bool:
    """Where an estimate leaves its borrowed layout is interpolated, and may be too far on."""
    known = min(blocks, geometry.full_blocks(guess.known_tokens // 2))
    start = start[: known * geometry.block_tokens * TOKEN_BYTES]
    return not known or layout_key(guess.layout, geometry).startswith(start)
