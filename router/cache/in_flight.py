"""The requests on one engine whose blocks its events have yet to show, since they may race."""

import math

from router.cache.claims import Claim

MAX_IN_FLIGHT = 64  # that are watched
# Events leave the engine from another thread, and may trail the reply that they belong to.
EVENT_TRAIL_S = 1.0


class InFlight:
    def __init__(self) -> None:
        self.claims: dict[Claim, None] = {}  # oldest first
        self.heard_until_s = -math.inf  # the events of what was done by then are in
        self._undone: dict[Claim, list[Claim]] = {}  # each with those that may overtake it

    def add(self, claim: Claim) -> list[Claim]:
        """Returns a list that gains the later ones which may overtake it, up to MAX_IN_FLIGHT."""
        for later in self._undone.values():
            if len(later) < MAX_IN_FLIGHT:
                later.append(claim)
        self.claims[claim] = None
        later = self._undone[claim] = []
        if len(self.claims) > MAX_IN_FLIGHT:
            del self.claims[oldest := next(iter(self.claims))]
            oldest.is_raced |= self._undone.pop(oldest, None) is not None
        return later

    def note_done(self, claim: Claim, now: float) -> None:
        claim.done_s = min(now, claim.done_s)
        self._undone.pop(claim, None)

    def note_announced(self, claim: Claim) -> None:
        """Events come in order, so those of what was done before it was sent are in too."""
        self.claims.pop(claim, None)
        self._undone.pop(claim, None)
        self.heard_until_s = max(self.heard_until_s, claim.sent_s)

    def expire(self, now: float) -> None:
        self.heard_until_s = max(self.heard_until_s, now - EVENT_TRAIL_S)
        claims = self.claims
        while claims and (oldest := next(iter(claims))).done_s <= self.heard_until_s:
            del claims[oldest]
