"""What an autoscaler needs: how many engines the load requires, and which to remove first."""

import time
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from router.fleet.backend import Rank
from router.fleet.fleet import Fleet
from router.policy.dispatcher import Dispatcher


class Pool(NamedTuple):
    """The engines in service that have one model and role."""

    model: str
    role: str
    engines_needed: float
    loss_s: dict[str, float]  # by URL: the prefill that it would take to make up for its cache


def pools(fleet: Fleet, dispatcher: Dispatcher) -> list[Pool]:
    members: defaultdict[tuple[str, str], defaultdict[Hashable, list[Rank]]]
    members, now, found = defaultdict(lambda: defaultdict(list)), time.monotonic(), []
    for rank in fleet.ranks:
        if rank.available:
            backend = rank.backend
            members[next(iter(backend.model_names), ""), backend.role][rank.group].append(rank)
    for (model, role), groups in members.items():
        needed, loss_s = 0.0, defaultdict[str, float](float)
        for ranks in groups.values():  # more than one during an upgrade
            engines = len({rank.backend for rank in ranks})
            needed += dispatcher.engines_needed(ranks, now) * engines / len(ranks)
            for rank in ranks:
                loss_s[rank.backend.url] += dispatcher.loss_s(rank, now)
        found.append(Pool(model, role, needed, loss_s))
    return found
