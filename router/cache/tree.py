"""The radix tree of block contents, shared by all backends with one block geometry.

A node is a run of blocks, so a match costs one comparison of bytes per run. Runs are never split:
a prompt that diverges in the middle of one branches off at that position. A block therefore keeps
its place for life, and whatever points at it stays right.

Prompts and events are spelled as the same bytes, called a key.

A key is the packed tokens, in which a block that has more to its identity than tokens is replaced
by a digest of the same width. vLLM repeats the adapter in every block and a media item in every
block that it covers. A block is only reached through its ancestors, so here each is named once,
in the block where it starts.

With a lookahead of L, a block's identity includes the next L tokens. Shifting the key by L tokens
says the same: block i then holds tokens [iB + L, (i + 1)B + L), and the first L are an extra.
"""

import math
import re
import secrets
import struct
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import xxhash

from router.cache.events import BlockStored, EngineHash
from router.protocol.prompt import TOKEN_BYTES, Layout, Prompt, pack_tokens

# In a block of one token a digest has 32 bits: too few to let a client search for a collision.
_SEED = secrets.randbits(64)
_ADAPTER_DIGEST = re.compile(r"[0-9a-f]{64}:")

Extras = dict[int, list[object]]  # by block


class Geometry(NamedTuple):
    block_tokens: int
    lookahead_tokens: int = 0

    def full_blocks(self, tokens: int) -> int:
        return max(0, tokens - self.lookahead_tokens) // self.block_tokens


def layout_key(layout: Layout, geometry: Geometry) -> bytes:
    """Ends with the tokens of the last, unfinished block."""
    key = layout.keys.get(geometry)
    if key is None:
        extras: Extras = {}
        if layout.adapter:
            extras[0] = [("adapter", layout.adapter)]
        for item in layout.media:
            block = geometry.full_blocks(item.offset)
            offset = item.offset - block * geometry.block_tokens
            extras.setdefault(block, []).append((item.identifier, offset))
        if layout.salt:
            extras.setdefault(0, []).append(layout.salt)
        key = layout.keys[geometry] = _spell(layout.tokens, geometry, extras, starts_prompt=True)
    return key


def event_key(event: BlockStored, geometry: Geometry) -> bytes:
    """Empty if the event's parts do not line up."""
    try:
        tokens = pack_tokens(event.token_ids)
        if event.lookahead_token_ids:
            tokens += pack_tokens(event.lookahead_token_ids[-1])
    except struct.error:
        return b""
    block_tokens, lookahead = geometry
    if len(tokens) != (len(event.block_hashes) * block_tokens + lookahead) * TOKEN_BYTES:
        return b""
    starts_prompt = event.parent_block_hash is None
    extras: Extras = {}
    # Before events carried the name, an id was all that kept an adapter's blocks apart.
    if starts_prompt and (adapter := event.lora_name or event.lora_id):
        extras[0] = [("adapter", adapter)]
    if event.extra_keys and any(event.extra_keys):
        for block, keys in enumerate(event.extra_keys):
            earliest = 0 if starts_prompt and not block else lookahead
            if keys and (new := _new_extras(keys, event.lora_name, earliest)):
                extras.setdefault(block, []).extend(new)
    return _spell(tokens, geometry, extras, starts_prompt) if extras or lookahead else tokens


def first_block_media(event: BlockStored) -> tuple[str, int] | None:
    """The first media item that the event's first block overlaps, and its offset from there."""
    for key in (event.extra_keys and event.extra_keys[0]) or ():
        match key:
            case [str(identifier), int(offset)]:
                return _without_adapter(identifier, event.lora_name), offset
    return None


def _new_extras(keys: list[Any], adapter: str | None, earliest_offset: int) -> list[object]:
    extras: list[object] = []
    for key in keys[1:] if adapter and keys[0] == adapter else keys:
        if type(key) is list and len(key) == 2 and type(key[1]) is int:
            if key[1] >= earliest_offset:
                extras.append((_without_adapter(str(key[0]), adapter), key[1]))
        else:
            extras.append(key)  # the salt, or something that no layout will equal
    return extras


def _without_adapter(identifier: str, adapter: str | None) -> str:
    """An adapter on the vision tower prefixes identifiers, but render's `mm_hashes` lack that."""
    if not adapter:
        return identifier
    if digest := _ADAPTER_DIGEST.match(identifier):
        return identifier[digest.end() :]
    return identifier.removeprefix(f"{adapter}:")


def _spell(tokens: bytes, geometry: Geometry, extras: Extras, starts_prompt: bool) -> bytes:
    shift = geometry.lookahead_tokens * TOKEN_BYTES
    if shift and starts_prompt:
        extras.setdefault(0, []).append(tokens[:shift])
    if not extras:
        return tokens[shift:]
    width = geometry.block_tokens * TOKEN_BYTES
    key = bytearray(tokens[shift:])
    for block, values in extras.items():
        span = slice(block * width, (block + 1) * width)
        if span.stop <= len(key):
            digest = xxhash.xxh3_128_digest(key[span] + ascii(values).encode(), _SEED)
            key[span] = digest.ljust(width, b"\xff")[:width]
    return bytes(key)


# Bounds the search for a hash within a run, and the cost of resizing one.
MAX_RUN_BLOCKS = 256
_FEW_FORKS = 4
_FEW_OWNERS = 4
# Of one log. A busy engine changes its blocks about a thousand times a second.
MAX_CHANGES = 8192

# The states of a block. An inferred one is known to be there, but no event has announced it.
ABSENT, ANNOUNCED, INFERRED = 0, 1, 2

V = TypeVar("V")


@dataclass(slots=True, eq=False)
class Holding:
    """One backend's record of the leading blocks of a run."""

    run: "Run"
    number: int
    hashes: tuple[EngineHash | None, ...] = ()  # the garbage collector would walk a list
    states: bytearray = field(default_factory=bytearray)
    removed_at: int = 0
    removed_from: int = 0  # the position at which that removal began
    noted_at: int = 0  # the moment at which its count was last put on record

    @property
    def count(self) -> int:
        """Of the leading blocks that are held."""
        return self.states.index(ABSENT) if ABSENT in self.states else len(self.states)


@dataclass(slots=True, eq=False)
class Claim:
    """A dispatched prompt, which counts as held until its events arrive."""

    owner: Hashable
    prompt: Prompt
    sent_s: float
    done_s: float = math.inf  # with its prompt, or for good
    prompt_end: int = 0  # in blocks; 0 if it is only the known part of a prompt
    runs: list["Run"] = field(default_factory=list)  # where it counts as held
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


@dataclass(slots=True, eq=False, repr=False)
class Run:
    parent: "Run | None"
    depth: int  # blocks before this run's first
    content: bytearray
    branches: dict[int, dict[bytes, "Run"]] = field(default_factory=dict)  # by position, then block
    holdings: dict[Hashable, Holding] = field(default_factory=dict)
    claims: dict[Claim, int] = field(default_factory=dict)
    # Of a popular run, the owners that a match found to hold its first `intact_blocks`.
    intact: set[Hashable] | None = None
    intact_blocks: int = 0


# The blocks [begin, end) of a run.
Path = list[tuple[Run, int, int]]


@dataclass(slots=True)
class TreeMatch:
    """By owner, how many of a prompt's leading blocks are held, and how many claimed."""

    path: Path
    held: dict[Hashable, int]
    claimed: dict[Hashable, int]
    claimed_whole: dict[Hashable, int]  # the longest claimed prompt that this one covers

    def add_claim(self, owner: Hashable, covered: int, prompt_end: int) -> None:
        self.claimed[owner] = max(covered, self.claimed.get(owner, 0))
        if covered == prompt_end:
            self.claimed_whole[owner] = max(covered, self.claimed_whole.get(owner, 0))


class PrefixTree:
    def __init__(self, geometry: Geometry) -> None:
        self.width = geometry.block_tokens * TOKEN_BYTES
        # A run's own objects would be much of the memory of so few tokens.
        self._run_blocks = MAX_RUN_BLOCKS * (16 if geometry.block_tokens == 1 else 1)
        self.root = Run(None, 0, bytearray())

    def match(self, key: bytes, blocks: int) -> TreeMatch:
        found = TreeMatch(self.walk(key, blocks), {}, {}, {})
        held = found.held
        unbroken = set(found.path[0][0].holdings) if found.path else set()
        reach = 0
        for run, _, end in found.path:
            depth, reach = run.depth, run.depth + end
            if end > run.intact_blocks and len(run.holdings) > _FEW_OWNERS:
                run.intact, run.intact_blocks = set(), end
            intact = run.intact if end <= run.intact_blocks else None
            for owner in unbroken - intact if intact else list(unbroken):
                states = run.holdings[owner].states if owner in run.holdings else b""
                count = states.index(ABSENT) if ABSENT in states else len(states)
                if count < end:
                    unbroken.remove(owner)
                    held[owner] = depth + count
                elif intact is not None and count >= run.intact_blocks:
                    intact.add(owner)
            for claim, claim_end in run.claims.items():
                found.add_claim(claim.owner, depth + min(end, claim_end), claim.prompt_end)
        held.update(dict.fromkeys(unbroken, reach))
        return found

    def walk(
        self, key: bytes, blocks: int, run: Run | None = None, begin: int = 0, grow: bool = False
    ) -> Path:
        """Follows `key` from a position, by default the root. `grow` adds what is missing."""
        width = self.width
        run = run or self.root
        path: Path = []
        offset, stop = 0, blocks * width
        while True:
            end = begin + self._shared_blocks(run, begin, key, offset, stop)
            offset += (end - begin) * width
            child = None
            if offset < stop:
                if siblings := run.branches.get(end):
                    child = siblings.get(key[offset : offset + width])
                if child is None and grow and end * width == len(run.content) and run.parent:
                    added = key[offset : min(stop, offset + (self._run_blocks - end) * width)]
                    run.content += added
                    offset += len(added)
                    end += len(added) // width
            if end > begin:
                path.append((run, begin, end))
            if child is None:
                if offset == stop or not grow:
                    return path
                first = key[offset : offset + width]
                child = Run(run, run.depth + end, bytearray(first))
                run.branches.setdefault(end, {})[first] = child
            run, begin = child, 0

    def extend(self, run: Run, begin: int, key: bytes) -> bool:
        """Adds `key` at `begin`, if that is the run's end and nothing else continues there."""
        size = begin * self.width
        if size != len(run.content) or begin in run.branches:
            return False
        if size + len(key) > self._run_blocks * self.width:
            return False
        run.content += key
        return True

    def _shared_blocks(self, run: Run, begin: int, key: bytes, offset: int, stop: int) -> int:
        width, content = self.width, run.content
        start = begin * width
        most = min(len(content) - start, stop - offset) // width
        if not most or key.startswith(content[start : start + most * width], offset):
            return most
        if len(run.branches) <= _FEW_FORKS:  # then it pays to try them before a search
            for fork, siblings in run.branches.items():
                at = offset + (fork - begin) * width
                if (
                    fork >= begin
                    and key[at : at + width] in siblings
                    and key.startswith(content[start : fork * width], offset)
                ):
                    return fork - begin
        same, differs = 0, most
        while differs - same > 1:
            middle = (same + differs) // 2
            part = content[start + same * width : start + middle * width]
            if key.startswith(part, offset + same * width):
                same = middle
            else:
                differs = middle
        return same

    def prune(self, run: Run) -> None:
        """Drops the content that no holding, claim or branch needs."""
        while (parent := run.parent) is not None:
            needed = max(
                [
                    0,
                    *run.branches,
                    *run.claims.values(),
                    *[len(holding.states) for holding in run.holdings.values()],
                ]
            )
            if needed:
                del run.content[needed * self.width :]
                return
            position = run.depth - parent.depth
            siblings = parent.branches[position]
            del siblings[bytes(run.content[: self.width])]
            run.parent = None
            run.content.clear()  # the record of changes may keep the run for a while
            if siblings:
                return
            del parent.branches[position]
            run = parent


@dataclass(slots=True)
class Clock:
    moment: int = 0

    def mark(self) -> int:
        """Every change from now on comes after the moment that this returns."""
        self.moment += 1
        return self.moment


class ForgottenError(Exception):
    """The moment is too far back."""


class ChangeLog(Generic[V]):
    """Former values, so that the index can tell what it held when a recent request was sent."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        # The older generation is dropped when the newer is full.
        self._older: dict[Hashable, list[tuple[int, V]]] = {}
        self._newer: dict[Hashable, list[tuple[int, V]]] = {}
        self._count = self._turned = self._forgotten = 0

    def note(self, key: Hashable, former: V) -> None:
        if not (moment := self.clock.moment):
            return
        self._newer.setdefault(key, []).append((moment, former))
        self._count += 1
        if 2 * self._count >= MAX_CHANGES:
            self._older, self._newer, self._count = self._newer, {}, 0
            self._forgotten, self._turned = self._turned, moment

    def value_at(self, moment: int, key: Hashable, present: V) -> V:
        """Raises ForgottenError."""
        if moment <= self._forgotten:
            raise ForgottenError
        for generation in (self._older, self._newer):
            for changed_at, former in generation.get(key, ()):
                if changed_at >= moment:
                    return former
        return present
