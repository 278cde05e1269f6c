"""Where a LoRA adapter can run without waiting for one of an engine's `--max-loras` slots.

An engine skips a request for as long as other adapters fill its slots, which may be forever. So an
adapter stays where it is loaded, and takes more slots only if they are spare or it needs them.
"""

import math
from collections import Counter
from collections.abc import Sequence, Set
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from router.fleet.backend import Rank

KEEP_S = 20.0  # for how long a slot is kept for an adapter with no request: between two turns
CROWDED_REQUESTS = 16


class AdapterSlots:
    """Of one rank."""

    def __init__(self) -> None:
        self.limit = math.inf
        self.foreign: Set[str] = frozenset()  # in use while it has others' requests
        self.used_since = -math.inf  # with no pause of KEEP_S
        self._requests: Counter[str] = Counter()
        self._used_at: dict[str, float] = {}  # the latest last

    @property
    def active(self) -> Set[str]:
        return self._requests.keys() | self.foreign

    def loaded(self, now: float) -> set[str]:
        """The active adapters, and the recent ones that they leave room for."""
        names = set(self.active)
        for name, used_at in reversed(self._used_at.items()):
            if len(names) < self.limit and now - used_at < KEEP_S:
                names.add(name)
        return names

    def enter(self, adapter: str, now: float) -> None:
        if not self.loaded(now):
            self.used_since = now
        self._requests[adapter] += 1

    def leave(self, adapter: str, served: bool, now: float) -> None:
        self._requests -= Counter([adapter])
        if served and self.limit < math.inf:
            self._used_at.pop(adapter, None)
            self._used_at[adapter] = now
            while len(self._used_at) > self.limit:
                del self._used_at[next(iter(self._used_at))]


def with_a_slot(adapter: str, ranks: Sequence["Rank"], now: float) -> list["Rank"]:
    """The ranks that the policy may choose among; never none."""
    loaded = {rank: rank.slots.loaded(now) for rank in ranks}
    free = [rank for rank in ranks if len(rank.slots.active | {adapter}) <= rank.slots.limit]
    homes = [rank for rank in free if adapter in loaded[rank]]
    spare = [rank for rank in free if len(loaded[rank] | {adapter}) <= rank.slots.limit]
    if homes:
        if all(map(_is_crowded, homes)):
            return free
        return spare if _has_slots_over(loaded, now) else homes
    if spare:
        return spare
    if not free and (waiting := [rank for rank in ranks if adapter in rank.slots.active]):
        return waiting
    # Another adapter must give way: best one that is loaded elsewhere too, where new requests go.
    copies = Counter(name for names in loaded.values() for name in names)
    harm = {
        rank: (len(loaded[rank]) - rank.slots.limit, all(copies[x] == 1 for x in loaded[rank]))
        for rank in free or ranks
    }
    least = min(harm.values())
    return [rank for rank in harm if harm[rank] == least]


def _is_crowded(rank: "Rank") -> bool:
    has_backlog = rank.report and rank.report.waiting and rank.queued_tokens >= rank.batch_tokens
    return bool(has_backlog) or rank.sequences + rank.foreign >= CROWDED_REQUESTS


def _has_slots_over(loaded: dict["Rank", set[str]], now: float) -> bool:
    """When traffic has just begun, each listed adapter may be about to need a slot."""
    if any(names and now - rank.slots.used_since >= KEEP_S for rank, names in loaded.items()):
        return True
    empty = sum(max(0, rank.slots.limit - len(names)) for rank, names in loaded.items())
    listed = max(len(rank.backend.adapters) for rank in loaded)
    return empty > listed - len(set().union(*loaded.values()))
