"""Notices ranks whose event sources lead to one socket, which can speak for only one of them.

One socket has many addresses, so ranks that get the same batch count too: a batch has its time in
it. Nothing in a batch names its engine, so none of these ranks may use the events.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import xxhash

from router.engines.base import EventSource
from router.fleet.backend import Rank

RECENT_BATCHES = 256  # by how many one subscriber may lead another


@dataclass(slots=True, eq=False)
class _Claim:
    rank: Rank
    source: EventSource
    unsubscribe: Callable[[], None]
    has_lapsed: bool = False
    sharers: set["_Claim"] = field(default_factory=set)
    recent: deque[int] = field(default_factory=deque)  # digests of batches


class Publishers:
    def __init__(self) -> None:
        self._claims: dict[Rank, _Claim] = {}
        self._last_to_get: dict[int, _Claim] = {}  # by a batch's digest

    def claim(self, rank: Rank, source: EventSource, unsubscribe: Callable[[], None]) -> None:
        """`unsubscribe` is called when the source proves to be shared."""
        known = self._claims.get(rank)
        if known and known.source == source and not known.has_lapsed:
            return
        self.release(rank)
        claim = _Claim(rank, source, unsubscribe)
        for other in self._claims.values():
            if _have_an_address_in_common(source, other.source):
                _link(claim, other)
        self._claims[rank] = claim

    def lapse(self, rank: Rank) -> None:
        """Its process has ended. Until it claims again, it keeps no other from a socket."""
        if claim := self._claims.get(rank):
            claim.has_lapsed = True

    def release(self, rank: Rank) -> None:
        if claim := self._claims.pop(rank, None):
            for other in claim.sharers:
                other.sharers.remove(claim)
            while claim.recent:
                self._forget_oldest(claim)

    def sharers(self, rank: Rank) -> list[Rank]:
        claim = self._claims.get(rank)
        return [one.rank for one in claim.sharers if not one.has_lapsed] if claim else []

    def note_batch(self, rank: Rank, payload: bytes) -> None:
        if not (claim := self._claims.get(rank)):
            return
        digest = xxhash.xxh3_64_intdigest(payload)
        other = self._last_to_get.get(digest, claim)
        if other is not claim and other not in claim.sharers:
            _link(claim, other)
        if len(claim.recent) == RECENT_BATCHES:
            self._forget_oldest(claim)
        self._last_to_get[digest] = claim
        claim.recent.append(digest)

    def _forget_oldest(self, claim: _Claim) -> None:
        if self._last_to_get.get(digest := claim.recent.popleft()) is claim:
            del self._last_to_get[digest]


def _have_an_address_in_common(one: EventSource, other: EventSource) -> bool:
    """Topics keep streams apart, as behind a proxy. A replay has no such filter."""
    if one.replay_endpoint and one.replay_endpoint == other.replay_endpoint:
        return True
    return (one.endpoint, one.topic) == (other.endpoint, other.topic)


def _link(first: _Claim, second: _Claim) -> None:
    for one, other in (first, second), (second, first):
        one.sharers.add(other)
        if not other.has_lapsed:
            one.unsubscribe()
