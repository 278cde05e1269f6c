"""What a prompt's new tokens cost by pushing cached ones out. It is part of the term `memory`.

Requests in flight say little of how many conversations a target keeps, and a replica sees only its
own. The engines' counters show every router how fast each cache turns over.

A token that is pushed out would have been hit as often as the fleet's tokens are. The chance that
it is missed is the share of its cache that is refilled between two of its uses.
"""

import math
from collections.abc import Sequence
from operator import attrgetter

from router.policy.costs import EVICTION, Cost
from router.policy.target import REPORT_LIFE_S, Target, prefill_work

# The values are from the simulator.
REUSE_GAP_S, MAX_REUSE = 1.0, 20.0
# As a multiple of the prefill. Smaller differences are noise, so that equal targets take turns.
STEP = 0.125
_REFILLS_PER_S = attrgetter("refills_per_s")


def add_turnover(costs: Sequence[Cost], now: float) -> None:
    """Takes the costs of one group of targets."""
    if not (factors := _factors([cost.target for cost in costs], now)):
        return
    # A holder is charged less than any copy, so that this alone moves no conversation.
    best = max(cost.held_tokens for cost in costs)
    lesser = [cost.held_tokens for cost in costs if cost.held_tokens < best]
    most_work = EVICTION * prefill_work(max(lesser), best) if lesser else math.inf
    for cost, factor in zip(costs, factors, strict=True):
        if cost.held_tokens == best and factor * cost.prefill_work > most_work:
            factor = most_work / cost.prefill_work
        cost.turnover_s = factor * cost.prefill_s
        cost.memory_s += cost.turnover_s
        cost.total_s += cost.turnover_s


def _factors(targets: Sequence[Target], now: float) -> list[float]:
    """By target, or none if all are 0. One whose counters tell nothing counts as the mean."""
    if not any(map(_REFILLS_PER_S, targets)):  # as with tiers
        return []
    since = now - REPORT_LIFE_S
    known = [one for one in targets if one.misses.counted_at >= since]
    hits = sum([one.hits.per_s for one in known])
    misses = sum([one.misses.per_s for one in known])
    scale = min(MAX_REUSE, hits / (1 + misses)) * REUSE_GAP_S
    rates = {one: one.refills_per_s for one in known}
    if scale * max(rates.values(), default=0) < STEP:
        return []
    mean = sum(rates.values()) / len(rates)
    return [min(EVICTION, scale * rates.get(one, mean) // STEP * STEP) for one in targets]
