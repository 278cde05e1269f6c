"""The radix tree of block contents, shared by all backends with one block geometry.

A node is a run of blocks, so a match costs one comparison of bytes per run. Runs are never split:
a prompt that diverges in the middle of one branches off at that position. A block therefore keeps
its place for life, and whatever points at it stays right.

A full garbage collection would take a quarter of a second over a large tree. So its parts are
hidden from the collector, refer to nothing that is not, and have their cycles broken by hand.
"""

from bisect import bisect_right

import msgspec

from router.cache.changes import ChangeLog, Clock
from router.cache.keys import Geometry
from router.protocol.prompt import TOKEN_BYTES

# Bounds the search for a hash within a run.
MAX_RUN_BLOCKS = 256
_FEW_FORKS = 4
_FEW_OWNERS = 4
# A few seconds' worth, for as many events as one router can take.
MAX_CHANGES = 65_536

# The states of a block. An inferred one is known to be there, but no event has announced it.
ABSENT, ANNOUNCED, INFERRED = 0, 1, 2

Owner = int  # the number of a backend's table
# Of the CPU tier and of storage: a byte for each block up to the last held, and 0 if it is not.
Marks = tuple[bytes, bytes]
NO_MARKS: Marks = (b"", b"")


class Holding(msgspec.Struct, gc=False, eq=False):
    """One backend's record of the leading blocks of a run."""

    run: "Run"
    states: bytearray  # on the GPU
    hashes: bytearray
    marks: Marks = NO_MARKS
    shard: int = 0
    # Versions of the table.
    removed_at: int = 0
    removed_from: int = 0  # the position at which that removal began
    marked_at: int = 0
    unmarked_at: int = 0
    noted_at: int = 0  # the moment at which it was last put on record

    @property
    def count(self) -> int:
        """Of the leading blocks that are on the GPU."""
        return self.states.index(ABSENT) if ABSENT in self.states else len(self.states)


class _FormerHolding(msgspec.Struct, gc=False):
    owner: Owner
    count: int
    marks: Marks


class Stake(msgspec.Struct, gc=False, eq=False):
    """A claim's part in one run."""

    run: "Run"
    owner: Owner
    end: int
    prompt_end: int  # in blocks; 0 if the claim is only the known part of a prompt


class Fork(msgspec.Struct, gc=False):
    runs: "dict[bytes, Run]"  # by first block


class Run(msgspec.Struct, gc=False, eq=False):
    parent: "Run | None"
    depth: int  # blocks before this run's first
    content: bytearray
    branches: dict[int, Fork] = {}  # by position
    holdings: dict[Owner, Holding] = {}
    stakes: dict[Stake, None] = {}
    # Of a popular run, the owners that a match found to hold its first `intact_blocks`.
    intact: dict[Owner, None] | None = None
    intact_blocks: int = 0

    def __repr__(self) -> str:
        return f"Run(depth={self.depth})"


# The blocks [begin, end) of a run.
Path = list[tuple[Run, int, int]]


def path_from(path: Path, block: int) -> Path:
    """From the run that has this block. Empty if the path ends before it."""
    if not path or block >= path[-1][0].depth + path[-1][2]:
        return []
    if block >= path[-1][0].depth:
        return path[-1:]
    return path[bisect_right(path, block, key=_depth) - 1 :]


def _depth(step: tuple[Run, int, int]) -> int:
    return step[0].depth


class TreeMatch(msgspec.Struct):
    """By owner, how many of a prompt's leading blocks are on the GPU, and how many claimed."""

    path: Path
    held: dict[Owner, int] = {}
    claimed: dict[Owner, int] = {}
    # The longest claimed prompt that this one covers.
    claimed_whole: dict[Owner, int] = {}
    goes_on: set[Owner] = set()  # a claim or a tier may continue their hits

    def add_claims(self, run: Run, end: int) -> None:
        for stake in run.stakes:
            owner, covered = stake.owner, run.depth + min(end, stake.end)
            self.goes_on.add(owner)
            self.claimed[owner] = max(covered, self.claimed.get(owner, 0))
            if covered == stake.prompt_end:
                self.claimed_whole[owner] = max(covered, self.claimed_whole.get(owner, 0))


def match(path: Path, blocks: int) -> TreeMatch:
    """Counts the first `blocks`. The path may have one more, which only a tier can give."""
    found = TreeMatch(path)
    held, reach = found.held, 0
    unbroken = set(path[0][0].holdings if path else ())
    for run, _, end in path:
        depth, holdings = run.depth, run.holdings
        if (reach := depth + end) > blocks:
            found.goes_on.update(one for one in holdings if holdings[one].marks is not NO_MARKS)
            reach, end = blocks, blocks - depth
            if not end:
                break
        if end > run.intact_blocks and len(holdings) > _FEW_OWNERS:
            run.intact, run.intact_blocks = {}, end
        intact = run.intact if end <= run.intact_blocks else None
        for owner in unbroken.difference(intact) if intact else tuple(unbroken):
            if (holding := holdings.get(owner)) is None:
                count = 0
            elif (count := holding.states.find(ABSENT)) < 0:
                count = len(holding.states)
            if count < end:
                unbroken.remove(owner)
                held[owner] = depth + count
                if holding and (count < len(holding.marks[0]) or count < len(holding.marks[1])):
                    found.goes_on.add(owner)
            elif intact is not None and count >= run.intact_blocks:
                intact[owner] = None
        if run.stakes:
            found.add_claims(run, end)
    held.update(dict.fromkeys(unbroken, reach))
    return found


class PrefixTree:
    def __init__(self, geometry: Geometry, clock: Clock) -> None:
        self.width = geometry.block_tokens * TOKEN_BYTES
        # A run's own objects would be much of the memory of so few tokens.
        self._run_blocks = MAX_RUN_BLOCKS * (16 if geometry.block_tokens == 1 else 1)
        self.root = Run(None, 0, bytearray())
        self._clock = clock
        self._log = ChangeLog[_FormerHolding | Stake](clock, MAX_CHANGES)  # by run
        # A request is matched, claimed and matched again in one go.
        self._last_key = b""
        self._last_path: Path = []
        self._last_blocks: int | None = None  # that it was for, until the tree changes

    def __del__(self) -> None:
        runs = [self.root]
        while runs:
            run = runs.pop()
            for fork in run.branches.values():
                runs += fork.runs.values()
            run.parent, run.branches, run.holdings, run.stakes = None, {}, {}, {}

    def path_of(self, key: bytes, blocks: int, grow: bool = False) -> Path:
        """Of a prompt's leading blocks, as far as they go. `grow` adds what is missing."""
        path = self._last_path
        if key is self._last_key and blocks == self._last_blocks and not grow:
            return path
        if key is not self._last_key or not path or not blocks:
            path = self.walk(key, blocks, self.root, 0, grow)
        elif rest := path_from(path, blocks - 1):
            run = rest[0][0]
            return [*path[: len(path) - len(rest)], (run, 0, blocks - run.depth)]
        else:
            run, _, end = path[-1]
            more = self.walk(key, blocks, run, end, grow, done=run.depth + end)
            if more and more[0][0] is run:
                path = [*path[:-1], (run, 0, more[0][2]), *more[1:]]
            elif more:
                path = path + more
        self._last_key, self._last_path, self._last_blocks = key, path, blocks
        return path

    def walk(
        self, key: bytes, blocks: int, run: Run, begin: int, grow: bool, done: int = 0
    ) -> Path:
        """Follows the key's blocks from `done` to `blocks`, starting at a position in a run."""
        if grow:
            self._last_blocks = None
        width = self.width
        path: Path = []
        offset, stop = done * width, blocks * width
        while True:
            content = run.content
            if len(run.branches) == 1 and not begin and run.parent:  # as each turn of a chat has
                [(end, only)] = run.branches.items()
                at = offset + end * width
                child = only.runs.get(key[at : at + width]) if at < stop else None
                if child and key.startswith(content[: end * width], offset):
                    path.append((run, 0, end))
                    run, offset = child, at
                    continue
            if not begin and offset + len(content) <= stop and key.startswith(content, offset):
                end = len(content) // width
            else:
                end = begin + self._shared_blocks(run, begin, key, offset, stop)
            offset += (end - begin) * width
            child = None
            if offset < stop:
                if fork := run.branches.get(end):
                    child = fork.runs.get(key[offset : offset + width])
                if child is None and grow and end * width == len(content) and run.parent:
                    added = key[offset : min(stop, offset + (self._run_blocks - end) * width)]
                    content += added
                    offset += len(added)
                    end += len(added) // width
            if end > begin:
                path.append((run, begin, end))
            if child is None:
                if offset == stop or not grow:
                    return path
                first = key[offset : offset + width]
                child = Run(run, run.depth + end, bytearray(first))
                run.branches.setdefault(end, Fork({})).runs[first] = child
            run, begin = child, 0

    def extend(self, run: Run, begin: int, key: bytes) -> bool:
        """Adds `key` at `begin`, if that is the run's end and nothing else continues there."""
        size = begin * self.width
        if size != len(run.content) or begin in run.branches:
            return False
        if size + len(key) > self._run_blocks * self.width:
            return False
        run.content += key
        self._last_blocks = None
        return True

    def _shared_blocks(self, run: Run, begin: int, key: bytes, offset: int, stop: int) -> int:
        width, content = self.width, run.content
        start = begin * width
        if len(run.branches) <= _FEW_FORKS:  # then it pays to try them before a search
            for position, fork in run.branches.items():
                at = offset + (position - begin) * width
                if (
                    offset <= at < stop
                    and key[at : at + width] in fork.runs
                    and key.startswith(content[start : position * width], offset)
                ):
                    return position - begin
        most = min(len(content) - start, stop - offset) // width
        if not most or key.startswith(content[start : start + most * width], offset):
            return most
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
            needed, blocks = 0, len(run.content) // self.width
            for holding in run.holdings.values():
                if (needed := max(needed, len(holding.states))) == blocks:
                    return
            needed = max([needed, *run.branches, *[stake.end for stake in run.stakes]])
            if needed < blocks:
                self._last_path, self._last_blocks = [], None
            if needed:
                del run.content[needed * self.width :]
                return
            position = run.depth - parent.depth
            siblings = parent.branches[position].runs
            del siblings[bytes(run.content[: self.width])]
            run.parent = None
            run.content.clear()  # the record of changes may keep the run for a while
            if siblings:
                return
            del parent.branches[position]
            run = parent

    def stake(self, path: Path, owner: Owner, held: int, prompt_end: int) -> list[Stake]:
        """Only in the runs beyond `held`, so that hot prefixes collect no claims."""
        stakes = [Stake(run, owner, end, prompt_end) for run, _, end in path_from(path, held)]
        for stake in stakes:
            stake.run.stakes[stake] = None
            self._log.note(stake.run, stake)
        return stakes

    def release(self, stakes: list[Stake]) -> None:
        """Empties the list."""
        while stakes:
            run = (stake := stakes.pop()).run
            self._log.note(run, stake)
            del run.stakes[stake]
            if not run.stakes:
                run.stakes.clear()  # which frees its table
            self.prune(run)

    def note_change(self, owner: Owner, holding: Holding) -> None:
        """Before the holding changes."""
        if holding.noted_at != (moment := self._clock.moment):
            holding.noted_at = moment
            self._log.note(holding.run, _FormerHolding(owner, holding.count, holding.marks))

    def as_it_was(self, path: Path, moment: int) -> Path:
        """With copies, good for matching, of the runs that have changed. Raises ForgottenError."""
        past: Path = []
        for run, begin, end in path:
            if formers := self._log.since(moment, run):
                run = _undone(run, formers)
            past.append((run, begin, end))
        return past


def _undone(run: Run, formers: list[_FormerHolding | Stake]) -> Run:
    holdings, stakes = dict(run.holdings), dict(run.stakes)
    for former in formers:
        if isinstance(former, Stake):  # it was either made or released
            if stakes.pop(former, True):
                stakes[former] = None
        else:
            hashes = holdings[former.owner].hashes if former.owner in holdings else bytearray()
            holdings[former.owner] = Holding(
                run, bytearray(b"\1" * former.count), hashes, former.marks
            )
    return Run(None, run.depth, run.content, {}, holdings, stakes)
