"""When to copy a shared prefix: once its users have lost as much by staying as a copy costs.

No single request would pay for a copy that mostly benefits later ones. So what each loses by going
to a holder is added up as the prefix's credit, which is taken off the cost of the other targets.
A prefix is known by where the longest hit ends. That is further on at each turn of a conversation,
which therefore gathers no credit and stays where it is.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

from router.cache.keys import layout_key
from router.policy.costs import Cost
from router.policy.estimates import prefill_work
from router.protocol.prompt import TOKEN_BYTES

# Seconds of credit for each that a request loses, since its later turns will lose as well.
LOSS_WEIGHT = 2.5
# A round is one request for each target: seconds would mean different things on CPUs and GPUs.
HALF_LIFE_ROUNDS = 50.0  # else chance differences in load would in the end copy every prefix
UNUSED_ROUNDS = 8  # chance leaves a target out for this long once in 3,000 times
MAX_PREFIXES = 8192  # a few MB


class CopyCredits:
    """Takes the costs of one group of targets. Those with `eviction_s` would make a copy."""

    def __init__(self) -> None:
        # By prefix: its credit in seconds, the round of its last use, and a hash of that prompt.
        self._credits: OrderedDict[int, tuple[float, float, int]] = OrderedDict()
        self._round = 0.0

    def apply(self, costs: Sequence[Cost]) -> None:
        if not (copies := [cost for cost in costs if cost.eviction_s]):
            return
        holder = next(cost for cost in costs if not cost.eviction_s)
        credit_s = self._credit_s(_hash(holder, holder.hit.tokens))
        # Credit goes to the cheapest copy, which is never that of a target that lacks even the
        # system prompt. So one that goes unused is not charged for what all the others hold.
        limit = UNUSED_ROUNDS * len(costs)
        used = [cost.hit.tokens for cost in costs if cost.target.passed_over < limit]
        common = min(used) if len(used) > 1 and min(used) < holder.hit.tokens else 0
        for cost in copies if credit_s or len(used) < len(costs) else ():
            copy_work = prefill_work(cost.hit.tokens, holder.hit.tokens)
            share, own_s = copy_work / cost.prefill_work, cost.prefill_s + cost.encode_s
            paid = credit_s / (share * own_s)
            paid += max(0.0, prefill_work(cost.hit.tokens, common)) / copy_work
            cost.credit_s = min(1, paid) * (share * (own_s + cost.others_s) + cost.eviction_s)
            cost.total_s -= cost.credit_s

    def record(self, costs: Sequence[Cost], chosen: Cost) -> None:
        self._round += 1 / len(costs)
        if not (copies := [cost for cost in costs if cost.eviction_s]):
            return
        holder = next(cost for cost in costs if not cost.eviction_s)
        key, credit_s = _hash(holder, holder.hit.tokens), 0.0
        if not chosen.eviction_s:
            # Against the mean, since the target that is idlest just now will not stay so.
            mean_s = sum([cost.decode_s for cost in costs]) / len(costs)
            credit_s = self._credit_s(key) + LOSS_WEIGHT * (chosen.decode_s - mean_s)
        identity = holder.prompt.request_key or _hash(holder, holder.prompt.total_tokens)
        is_repeat = identity == self._credits.pop(key, (0.0, 0.0, 0))[2]
        if not is_repeat and not all(cost.target.in_flight for cost in copies):
            # An idle target's cache is going to waste: new tokens pay for as many copied ones.
            credit_s += holder.prefill_s
        self._credits[key] = max(0.0, credit_s), self._round, identity
        if len(self._credits) > MAX_PREFIXES:
            self._credits.popitem(last=False)

    def _credit_s(self, key: int) -> float:
        credit_s, used_at, _ = self._credits.get(key, (0.0, 0.0, 0))
        # A prefix that comes every round is a whole target's share, and keeps all its credit.
        return credit_s * math.pow(0.5, max(0.0, self._round - used_at - 1) / HALF_LIFE_ROUNDS)


def _hash(cost: Cost, tokens: int) -> int:
    key = layout_key(cost.prompt.layout, cost.target.cache.geometry)
    return xxh3_64_intdigest(memoryview(key)[: tokens * TOKEN_BYTES])
