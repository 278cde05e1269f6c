"""Cache groups and tiers that are known by hash alone.

Window and Mamba events leave out the blocks that were not kept, and offload events may carry no
tokens, so none of them gives positions. The hash at a token boundary is the same everywhere,
though: the full-attention group says which hashes a prompt has, and these sets say who has them.
"""

import math
from collections import OrderedDict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from operator import or_

from router.cache.events import EngineHash, Hashes
from router.cache.tree import ChangeLog, Clock

FULL_KINDS = frozenset({"full_attention", "mla_attention", "sink_full_attention"})
_WINDOW_KINDS = frozenset({"sliding_window", "sliding_window_mla"})


class HashCounts(OrderedDict[EngineHash | None, int]):
    """Copies of each hash, oldest first."""

    def __init__(self, clock: Clock) -> None:
        self._was_held = ChangeLog[bool](clock)

    def at(self, moment: int, hashes: Hashes) -> "HashCounts":
        """Those of `hashes` that it had then. Raises ForgottenError."""
        former = HashCounts(Clock())
        former.update(
            {one: 1 for one in hashes if self._was_held.value_at(moment, one, one in self)}
        )
        return former

    def add(self, hashes: Hashes, limit: int) -> Hashes:
        """Returns the hashes that were forgotten to stay within `limit`."""
        for block_hash in hashes:
            if block_hash not in self:
                self._was_held.note(block_hash, False)
            self[block_hash] = self.pop(block_hash, 0) + 1
        return [self.popitem(last=False)[0] for _ in range(len(self) - limit)]

    def discard(self, block_hash: EngineHash) -> None:
        if self.get(block_hash, 0) > 1:
            self[block_hash] -= 1
        elif self.pop(block_hash, None):
            self._was_held.note(block_hash, True)


@dataclass(slots=True)
class SideGroup:
    """A cache group besides the one that gives positions."""

    kind: str | None
    window_tokens: int | None
    on_gpu: HashCounts
    offloaded: HashCounts
    block_tokens: int = 0

    def at(self, moment: int, hashes: Hashes) -> "SideGroup":
        on_gpu, offloaded = self.on_gpu.at(moment, hashes), self.offloaded.at(moment, hashes)
        return replace(self, on_gpu=on_gpu, offloaded=offloaded)

    def has_exact_rule(self, lead_block_tokens: int) -> bool:
        if self.kind in _WINDOW_KINDS:
            return bool(self.window_tokens) and self.block_tokens % lead_block_tokens == 0
        return self.kind == "mamba" or self.kind in FULL_KINDS

    def stride(self, lead_block_tokens: int) -> int:
        return max(1, self.block_tokens // lead_block_tokens)

    def needed(self, hashes: Hashes, lead_block_tokens: int) -> Hashes:
        """Of a prefix's hashes, those that this group must hold to resume after it."""
        stride = self.stride(lead_block_tokens)
        own = hashes[stride - 1 :: stride]
        return own[-self._blocks_needed(len(own), stride * lead_block_tokens) :]

    def _blocks_needed(self, blocks: int, block_tokens: int) -> int:
        if self.kind in FULL_KINDS:
            return blocks
        if self.kind in _WINDOW_KINDS and self.window_tokens:
            return max(1, -(-(self.window_tokens - 1) // block_tokens))
        return 1  # Mamba needs the one state at the hit

    def can_resume(self, hashes: Hashes, lead_block_tokens: int) -> bool:
        return all(map(self.on_gpu.__contains__, self.needed(hashes, lead_block_tokens)))

    def presence(self, hashes: Hashes, lead_block_tokens: int, any_tier: bool) -> bytes:
        """A 1 for each of this group's blocks that is there."""
        stride = self.stride(lead_block_tokens)
        own = hashes[stride - 1 :: stride]
        held = bytearray(map(self.on_gpu.__contains__, own))
        if any_tier and self.offloaded:
            held = bytearray(map(or_, held, map(self.offloaded.__contains__, own)))
        if 1 in held and None in own:
            # An adopted block has no hash, and stands or falls with the named one after it.
            for position in reversed(range(held.rindex(1))):
                if own[position] is None:
                    held[position] = held[position + 1]
        return bytes(held)

    def longest_hit(self, presence: bytes, blocks: int, lead_block_tokens: int) -> int:
        """The last place with enough blocks in a row before it, or else the run from block 0."""
        stride = self.stride(lead_block_tokens)
        own = blocks // stride
        needed = min(own, self._blocks_needed(own, stride * lead_block_tokens))
        start = presence.rfind(b"\1" * needed, 0, own)
        return stride * (start + needed if start >= 0 else presence.index(0))


def agreed_hit(
    groups: Sequence[SideGroup], hashes: Hashes, lead_block_tokens: int, any_tier: bool
) -> int:
    """The longest prefix of `hashes` that every group accepts."""
    alignment = math.lcm(*(group.stride(lead_block_tokens) for group in groups))
    blocks = len(hashes) - len(hashes) % alignment
    hashes = hashes[:blocks]
    if all(group.can_resume(hashes, lead_block_tokens) for group in groups):
        return blocks
    held = [(group, group.presence(hashes, lead_block_tokens, any_tier)) for group in groups]
    while True:
        accepted = min(group.longest_hit(has, blocks, lead_block_tokens) for group, has in held)
        if accepted == blocks:
            return blocks
        blocks = accepted - accepted % alignment


@dataclass(slots=True)
class Tier:
    """The full-attention blocks that were offloaded to one medium."""

    hashes: HashCounts
    # A tier may store chunks of several blocks, and name each by its last. No event gives the
    # size, but every chunk ends at a multiple of it.
    chunk_blocks: int = 0
    # OffloadingConnector reports even a whole prompt as a hit. Its events have no block size.
    loads_last_block: bool = False

    def at(self, moment: int, hashes: Hashes) -> "Tier":
        return replace(self, hashes=self.hashes.at(moment, hashes))

    def reach(
        self, hashes: Hashes, blocks: int, readable: int, faster: Container[EngineHash | None]
    ) -> int:
        """Where a hit of `blocks` ends with this tier's chunks, or a `faster` tier takes over."""
        chunk = self.chunk_blocks or 1
        limit = len(hashes) if self.loads_last_block else min(readable, len(hashes))
        for last in range(blocks - blocks % chunk + chunk - 1, limit, chunk):
            if hashes[last] not in self.hashes or (faster and hashes[last] in faster):
                break
            blocks = last + 1
        return blocks


def tier_hit(
    cpu: Tier, storage: Tier, hashes: Hashes, blocks: int, readable: int
) -> tuple[int, int]:
    """How far the tiers continue a hit of `blocks`, and how many blocks come from storage."""
    from_storage = 0
    while True:
        blocks = cpu.reach(hashes, blocks, readable, ())
        reach = storage.reach(hashes, blocks, readable, cpu.hashes)
        if reach == blocks:
            return blocks, from_storage
        from_storage += reach - blocks
        blocks = reach
