"""Cache groups that are known by hash alone.

Window and Mamba events leave out the blocks that were not kept, so they give no positions. The
hash at a token boundary is the same everywhere, though: the full-attention group says which hashes
a prompt has, and each of these groups says which it holds.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from router.cache.hashes import UNKNOWN, Hashes, HashValues

FULL_KINDS = frozenset({"full_attention", "mla_attention", "sink_full_attention"})
_WINDOW_KINDS = frozenset({"sliding_window", "sliding_window_mla"})
_ANY = b"\0" + b"\1" * 255


@dataclass(slots=True)
class SideGroup:
    """A cache group besides the one that gives positions."""

    number: int
    kind: str | None
    window_tokens: int | None
    on_gpu: HashValues  # copies
    block_tokens: int = 0

    def has_exact_rule(self, lead_block_tokens: int) -> bool:
        if self.kind in _WINDOW_KINDS:
            return bool(self.window_tokens) and self.block_tokens % lead_block_tokens == 0
        return self.kind == "mamba" or self.kind in FULL_KINDS

    def stride(self, lead_block_tokens: int) -> int:
        return max(1, self.block_tokens // lead_block_tokens)

    def needed(self, hashes: Hashes, lead_block_tokens: int) -> Hashes:
        """Of a prefix's hashes, those that this group must hold to resume after it."""
        stride = self.stride(lead_block_tokens)
        own = hashes[stride - 1 :: stride] if stride > 1 else hashes
        return own[-self._blocks_needed(len(own), stride * lead_block_tokens, 1) :]

    def _blocks_needed(self, blocks: int, block_tokens: int, computed_tokens: int) -> int:
        """The window includes the token that is computed, which only the GPU's rule leaves out."""
        if self.kind in FULL_KINDS:
            return blocks
        if self.kind in _WINDOW_KINDS and self.window_tokens:
            return max(1, -(-(self.window_tokens - computed_tokens) // block_tokens))
        return 1  # Mamba needs the one state at the hit

    def presence(self, hashes: Hashes, lead_block_tokens: int, moment: int) -> bytes:
        """A 1 for each of this group's blocks that is on the GPU."""
        stride = self.stride(lead_block_tokens)
        own = hashes[stride - 1 :: stride]
        held = bytearray(self.on_gpu.read(own, moment).translate(_ANY))
        if 1 in held and UNKNOWN in own:
            # An adopted block has no hash, and stands or falls with the named one after it.
            for position in reversed(range(held.rindex(1))):
                if own[position] == UNKNOWN:
                    held[position] = held[position + 1]
        return bytes(held)

    def longest_run(self, held: bytes, block_tokens: int, computed_tokens: int) -> int:
        """The last place with enough blocks in a row before it, or else the run from the first."""
        needed = min(len(held), self._blocks_needed(len(held), block_tokens, computed_tokens))
        start = held.rfind(b"\1" * needed)
        return start + needed if start >= 0 else held.index(0)


def agreed_hit(
    groups: Sequence[SideGroup], hashes: Hashes, lead_block_tokens: int, moment: int = 0
) -> int:
    """The longest prefix of `hashes` that every group accepts on the GPU."""
    strides = [group.stride(lead_block_tokens) for group in groups]
    alignment = math.lcm(*strides)
    blocks = len(hashes) - len(hashes) % alignment
    hashes = hashes[:blocks]
    needed = (one.on_gpu.read(one.needed(hashes, lead_block_tokens), moment) for one in groups)
    if not any(0 in copies for copies in needed):
        return blocks
    held = [group.presence(hashes, lead_block_tokens, moment) for group in groups]
    while True:
        accepted = min(
            stride * group.longest_run(has[: blocks // stride], stride * lead_block_tokens, 1)
            for group, has, stride in zip(groups, held, strides, strict=True)
        )
        if accepted == blocks:
            return blocks
        blocks = accepted - accepted % alignment


def agreed_load(
    groups: Sequence[SideGroup],
    in_tiers: Callable[[int, Hashes], bytes],
    hashes: Hashes,
    span: range,
    lead_block_tokens: int,
    chunk_blocks: int,
) -> int:
    """Where a load of these tokens ends, as vLLM's OffloadingConnector has it.

    Every group must find its part in the tiers, whatever it has on the GPU past the span's start.
    `in_tiers` gives a 1 for each of a group's hashes that is there.
    """
    end = span.stop
    while True:
        before = end
        for group in groups:
            step = group.stride(lead_block_tokens) * chunk_blocks
            size = step * lead_block_tokens
            if group.kind == "mamba":
                end -= end % size
            first = span.start // size
            held = in_tiers(group.number, hashes[step - 1 :: step][first : -(-end // size)])
            end = min(end, (first + group.longest_run(held, size, 0)) * size)
            if end - span.start < size:
                return span.start
        if end == before:
            return end
