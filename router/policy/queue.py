"""The requests that the router holds, and the order in which they may go.

Lower priorities go first. Within one, tenants take turns so that each gets the same prefill time.
Within a tenant, a request is due at its arrival plus a multiple of its own prefill time: cheap ones
overtake dear ones, but only those that came shortly before them.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from router.policy.demand import Demand
from router.policy.target import Target

DEFAULT_MAX_HELD = 1024  # requests, each of which keeps its body and connection
PATIENCE = 4.0  # times its own prefill: for how long a request lets cheaper ones overtake it


class Held(NamedTuple):
    due: float
    number: int
    since: float
    prefill_s: float
    demand: Demand
    candidates: frozenset[Target]


class HeldQueue:
    def __init__(self, limit: int) -> None:
        self.targets: Counter[Target] = Counter()  # how many held requests each could serve
        self.prefill_s = 0.0
        self._limit = limit
        self._numbers = itertools.count()
        self._by_age: dict[Demand, Held] = {}
        self._lanes: dict[tuple[int, str], list[Held]] = {}
        self._counts: Counter[str] = Counter()
        self._served_s: dict[str, float] = {}  # of the tenants that have requests here

    def __len__(self) -> int:
        return len(self._by_age)

    def oldest(self) -> Held | None:
        return next(iter(self._by_age.values()), None)

    def has_room_for(self, tenant: str) -> bool:
        """A tenant keeps its share of the room even if another has filled the queue."""
        if len(self) < self._limit:
            return True
        tenants = len(self._counts) + (tenant not in self._counts)
        return self._counts[tenant] < self._limit / tenants and len(self) < 2 * self._limit

    def add(self, demand: Demand, prefill_s: float, now: float) -> None:
        due, candidates = now + PATIENCE * prefill_s, frozenset(demand.candidates)
        held = Held(due, next(self._numbers), now, prefill_s, demand, candidates)
        self._by_age[demand] = held
        bisect.insort(self._lanes.setdefault((demand.priority, demand.tenant), []), held)
        if demand.tenant not in self._served_s:
            # Having been away earns no credit.
            self._served_s[demand.tenant] = min(self._served_s.values(), default=0.0)
        self._counts[demand.tenant] += 1
        self.targets.update(candidates)
        self.prefill_s += prefill_s

    def remove(self, demand: Demand, served: bool) -> None:
        held = self._by_age.pop(demand, None)
        if held is None:
            return
        tenant = demand.tenant
        lane = self._lanes[demand.priority, tenant]
        del lane[bisect.bisect_left(lane, held)]
        if not lane:
            del self._lanes[demand.priority, tenant]
        if served:
            self._served_s[tenant] += held.prefill_s
        self._counts[tenant] -= 1
        if not self._counts[tenant]:
            del self._counts[tenant], self._served_s[tenant]
        for target in held.candidates:
            self.targets[target] -= 1
            if not self.targets[target]:
                del self.targets[target]
        self.prefill_s = self.prefill_s - held.prefill_s if self._by_age else 0.0

    def in_order(self) -> Iterator[Held]:
        """The request that was just given may be removed before the next is asked for."""
        passed_over: Counter[tuple[int, str]] = Counter()
        while heads := [
            (priority, self._served_s[tenant], lane[passed_over[priority, tenant]])
            for (priority, tenant), lane in self._lanes.items()
            if passed_over[priority, tenant] < len(lane)
        ]:
            held = min(heads)[2]
            yield held
            if held.demand in self._by_age:
                passed_over[held.demand.priority, held.demand.tenant] += 1
