"""The rule by which an engine's GPU cache, its tiers and a source make up a hit."""

import math
from array import array
from collections.abc import Sequence

import msgspec

from router.cache.backend import BackendCache
from router.cache.blocks import BlockTable
from router.cache.groups import FULL_KINDS, agreed_hit, agreed_load
from router.cache.hashes import Hashes
from router.cache.keys import Geometry
from router.cache.tiers import CPU, Tier
from router.cache.tree import Path, TreeMatch
from router.protocol.prompt import Prompt

_PULLED = 2  # beside CPU and STORAGE


class Hit(msgspec.Struct, frozen=True, gc=False):
    """`tokens` is the prediction. The others are the parts of it that are not on the GPU yet."""

    tokens: int
    path: Path  # of the whole prompt; good until the index next changes
    pending_tokens: int = 0  # dispatched, but not announced
    cpu_tokens: int = 0
    storage_tokens: int = 0
    pulled_tokens: int = 0  # from another engine's CPU tier
    cache: BackendCache | None = None

    @property
    def gpu_tokens(self) -> int:
        elsewhere = self.cpu_tokens + self.storage_tokens + self.pulled_tokens
        return self.tokens - self.pending_tokens - elsewhere


MISS = Hit(0, [])

# A tier, the table that has its marks, and which of those count.
_Holder = tuple[Tier, BlockTable, bytes]


def readable_blocks(prompt: Prompt, geometry: Geometry) -> int:
    """An engine computes at least the last token, since it needs that one's logits."""
    size, lookahead = geometry
    tokens = min(prompt.known_tokens - lookahead, prompt.total_tokens - 1)
    return tokens // size if tokens > 0 else 0


def full_hit(cache: BackendCache, prompt: Prompt, found: TreeMatch, moment: int = 0) -> Hit:
    """For any backend. `found` is a match now, or at the moment. Raises ForgottenError."""
    if not cache.enabled:
        return MISS
    table, size, path = cache.table, cache.geometry.block_tokens, found.path
    on_gpu = held = found.held.get(table.owner, 0)
    claimed = found.claimed.get(table.owner, 0)
    if groups := cache.active_groups:
        on_gpu = held and agreed_hit(groups, table.hashes_along(path, held), size, moment)
        # These groups keep only what resuming at a prompt's end takes.
        claimed = found.claimed_whole.get(table.owner, 0)
    local = max(on_gpu, claimed)
    cpu = storage = 0
    if groups or cache.has_chunks or cache.storage.entries:
        holders = [(tier, table, tier.held) for tier in cache.tiers if tier.entries]
        if holders and (table.owner in found.goes_on or on_gpu < held or cache.has_chunks):
            cpu, storage, _ = _load(cache, prompt, path, local, holders, moment)
    elif cache.cpu.entries:  # the usual case, in a third of the time
        end = table.marked_until(path, local, CPU, cache.cpu.held)
        if not cache.cpu.loads_last_block:
            end = min(end, readable_blocks(prompt, cache.geometry))
        cpu = max(0, end - local) * size
    pending, tokens = (local - on_gpu) * size, local * size + cpu + storage
    if cache.drops_last_block:
        tokens = max(0, tokens - size)
        pending = min(pending, max(0, tokens - on_gpu * size))
        loaded = max(0, tokens - local * size)
        storage = min(storage, loaded)
        cpu = loaded - storage
    return Hit(tokens, path, pending, cpu, storage, 0, cache)


def with_pull(prompt: Prompt, hit: Hit, source: BackendCache, path: Path, moment: int = 0) -> Hit:
    """The engine asks the source for each chunk that its own tiers lack, in one prefix."""
    cache, size = hit.cache or source, source.geometry.block_tokens
    if cache.geometry != source.geometry or not source.cpu.entries:
        return hit
    own = hit.cache.tiers if hit.cache else ()
    holders = [(tier, cache.table, tier.held) for tier in own if tier.entries]
    holders.append((source.cpu, source.table, source.cpu.offered))
    local = hit.tokens - hit.cpu_tokens - hit.storage_tokens
    # A puller that has stored nothing has yet to show its groups, which are the source's.
    model = cache if cache.side_groups else source
    cpu, storage, pulled = _load(model, prompt, path, local // size, holders, moment, True)
    if cache.drops_last_block:
        pulled -= min(pulled, size)
    tokens = local + cpu + storage + pulled
    if tokens <= hit.tokens:
        return hit
    if not pulled:  # it takes only a window or a state from the source
        cpu, storage, pulled = hit.cpu_tokens, hit.storage_tokens, tokens - hit.tokens
    return Hit(tokens, hit.path, hit.pending_tokens, cpu, storage, pulled, hit.cache)


def _load(
    cache: BackendCache,
    prompt: Prompt,
    path: Path,
    local: int,
    holders: Sequence[_Holder],
    moment: int,
    pulls: bool = False,
) -> list[int]:
    """The tokens past `local` blocks that come from the CPU tier, from storage and by a pull."""
    geometry, size = cache.geometry, cache.geometry.block_tokens
    chunk = math.gcd(*[tier.chunk_blocks for tier, _, _ in holders]) or 1
    limit = geometry.full_blocks(prompt.known_tokens)
    if not pulls and not any(tier.loads_last_block for tier, _, _ in holders):
        limit = readable_blocks(prompt, geometry)
    start, held = local - local % chunk, []
    for tier, table, counted in holders:
        marks = table.marks_along(path, start, tier.number)
        held.append(marks[chunk - 1 : limit - start : chunk].translate(counted))
    turns = _take_turns(held)
    first, end = local * size, (start + chunk * turns[-1][1]) * size if turns else 0
    tokens = [0, 0, 0]
    if end - first < chunk * size:  # an engine loads no less than a chunk
        return tokens
    if groups := cache.active_groups:
        hashes = _known_hashes(holders, path, end // size)
        if any(group.kind not in FULL_KINDS for group in groups):
            end = min(end, prompt.total_tokens - 1)

        def in_tiers(group: int, own: Hashes) -> bytes:
            found = 0
            for tier, _, counted in holders:
                found |= int.from_bytes(tier.read_side(group, own, moment).translate(counted))
            return found.to_bytes(len(own))

        end = agreed_load(groups, in_tiers, hashes, range(first, end), size, chunk)
    for holder, chunks in turns:
        stop = min(end, (start + chunk * chunks) * size)
        part = _PULLED if pulls and holder == len(holders) - 1 else holders[holder][0].number
        tokens[part] += stop - first
        first = stop
    return tokens


def _take_turns(held: Sequence[bytes]) -> list[tuple[int, int]]:
    """Each chunk comes from the first that has it. Returns whose turn it is, and until where."""
    turns, at = [], 0
    while True:
        for holder, has in enumerate(held):
            if has.startswith(b"\1", at):
                stop = has.find(0, at) % (len(has) + 1)
                for faster in held[:holder]:
                    if (found := faster.find(1, at, stop)) >= 0:
                        stop = found
                turns.append((holder, at := stop))
                break
        else:
            return turns


def _known_hashes(holders: Sequence[_Holder], path: Path, blocks: int) -> Hashes:
    """Engines that pull from each other give a block the same hash."""
    own, sources = holders[0][1], holders[-1][1]
    hashes = sources.hashes_along(path, blocks)
    if own is sources or all(hashes):
        return hashes
    others = own.hashes_along(path, blocks)
    return array("Q", [one or other for one, other in zip(hashes, others, strict=True)])
