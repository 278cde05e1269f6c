"""The radix tree of block contents, shared by all backends with one block geometry.

A node is a run of blocks, so a match costs one comparison of bytes per run. Runs are never split:
a prompt that diverges in the middle of one branches off at that position. A block therefore keeps
its place for life, and whatever points at it stays right.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from router.cache.events import EngineHash
from router.cache.keys import Geometry, layout_key
from router.protocol.prompt import TOKEN_BYTES, Prompt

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
                    added = key[offset : min(stop, offset + (MAX_RUN_BLOCKS - end) * width)]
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
        if size + len(key) > MAX_RUN_BLOCKS * self.width:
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
