"""What it costs, in seconds, to send a request to a target. The cheapest gets it.

cost = queue + transfer + prefill + encode + memory + decode + others + eviction + rent

queue     the prefill that is ahead of it
transfer  loading its tokens from a slower tier, and pulling them from another target
prefill   its uncached tokens
encode    its media that neither the prefix cache nor the encoder cache holds
memory    the KV blocks that it takes, which cost more the fewer are left; see also turnover.py
decode    what the running requests' KV adds to its steps, and its KV to theirs
others    the delay that its prefill and encoding cause other requests
eviction  what a second copy of tokens that another target holds pushes out
rent      zero or negative: what earlier requests have put toward that copy

No single request would pay for a copy that mostly benefits later ones. So what each loses by going
to a holder is added up as the prefix's credit, which is taken off the others' cost as their rent.
A prefix is known by where the longest hit ends. That is further on at each turn of a conversation,
which therefore gathers no credit and stays where it is.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import filterfalse
from operator import attrgetter

import msgspec
from xxhash import xxh3_64_intdigest

from router.cache.index import Hit
from router.cache.keys import layout_key
from router.policy.demand import Demand
from router.policy.pulls import NO_PULL, Pull, transfer_work
from router.policy.target import (
    ENCODE_TOKEN_S,
    STEP_CONTEXT_TOKEN_S,
    STEP_S,
    Estimates,
    Target,
    prefill_work,
)
from router.protocol.prompt import TOKEN_BYTES, Prompt

# A second's delay in mid-reply, as a share of one before a first token, which users mind more:
# for this reply, and for each running one, which is partly done already.
OWN_REPLY_WEIGHT, OTHER_REPLY_WEIGHT = 0.05, 0.02
# Seconds lost for each second of copying, as what the copy evicts is computed again while others
# wait. The value is from the simulator.
EVICTION = 8.0
# The same for a copy by pull, as a share of computing it. It pushes out only a tier's oldest
# blocks, few of which would be used again, or only the GPU's while the tier has room.
PULL_EVICTION, ROOMY_PULL_EVICTION = 1.5, 0.3
# The share of the KV cache beyond which growing replies soon make requests wait.
MEMORY_FULL = 0.98
# Beyond full, a request waits for the next reply to end, and for a reply's duration more for each
# whole cache that is lacking. Below, it only risks a wait: this many replies' durations for each
# cache that it takes, times the cube of the usage.
FILL_REPLIES = 0.25
# Others wait too: this many behind it for each running request, and its own later turns as far as
# it is new to the target. The limit is from the simulator.
BLOCKED_SHARE, MAX_WAITS = 0.1, 8.0

# Seconds of credit for each that a request loses, since its later turns will lose as well.
LOSS_WEIGHT = 2.5
# A round is one request for each target: seconds would mean different things on CPUs and GPUs.
HALF_LIFE_ROUNDS = 50.0  # else chance differences in load would in the end copy every prefix
UNUSED_ROUNDS = 8  # chance leaves a target out for this long once in 3,000 times
MAX_PREFIXES = 8192  # a few MB

TERMS = "queue", "transfer", "prefill", "encode", "memory", "decode", "others", "eviction", "rent"
_EVICTION_S, _DECODE_S = attrgetter("eviction_s"), attrgetter("decode_s")
_TOKENS = attrgetter("tokens")


class Cost(msgspec.Struct, gc=False):
    target: Target
    prompt: Prompt
    hit: Hit
    held_tokens: int  # the hit without its pull
    pull: Pull
    prefill_work: float
    encode_work: float
    total_s: float
    queue_s: float
    transfer_s: float
    prefill_s: float
    encode_s: float
    memory_s: float
    decode_s: float
    others_s: float
    eviction_s: float
    rent_s: float = 0.0
    turnover_s: float = 0.0  # a part of `memory_s`

    @property
    def terms(self) -> dict[str, float]:
        """By the names that /explain gives them."""
        return {name: getattr(self, f"{name}_s") for name in TERMS}


def batch_work(
    prompt: Prompt, count: int, hits: Sequence[Hit], sampled: Sequence[Sequence[Hit]]
) -> list[float]:
    """The prefill of a batch, by target. `sampled` has the hits of the layout's siblings."""
    layout = prompt.layout
    if not sampled:  # its prompts are known only as one text
        each = prompt.total_tokens // count
        return [count * prefill_work(hit.tokens // count, each) for hit in hits]
    scale = layout.sibling_tokens / sum(map(len, layout.siblings))
    works = [prefill_work(hit.tokens, len(layout)) for hit in hits]
    for sibling, its_hits in zip(layout.siblings, sampled, strict=True):
        for at, hit in enumerate(its_hits):
            works[at] += scale * prefill_work(hit.tokens, len(sibling))
    return works


def price(
    demand: Demand,
    prompt: Prompt,
    targets: Sequence[Target],
    hits: Sequence[Hit],
    pulls: Sequence[Pull] | None,
    batch: Sequence[float] | None,  # from `batch_work`
    estimates: Estimates,
    now: float,
) -> list[Cost]:
    prefill_pace, encode_pace, decode_pace = estimates.pace[:3]
    tokens, best_tokens = prompt.total_tokens, max(map(_TOKENS, hits))
    output_tokens = estimates.output_tokens if demand.generates else 1
    if demand.max_output_tokens and 0 < demand.max_output_tokens < output_tokens:
        output_tokens = demand.max_output_tokens
    sequences = demand.sequences
    own_steps = 1 + OWN_REPLY_WEIGHT * output_tokens * sequences
    own_reads_s = (
        OTHER_REPLY_WEIGHT * output_tokens * tokens * demand.samples * STEP_CONTEXT_TOKEN_S
    )
    taken = tokens + (sequences - 1) * output_tokens  # MEMORY_FULL leaves room for one reply
    costs: list[Cost] = []
    has_media = bool(prompt.layout.media) and not demand.is_prefilled
    last, prefill, encode, copied, transfer_s = None, 0.0, 0.0, 0.0, 0.0
    for target, hit in zip(targets, hits, strict=True):
        pull, held = pulls[len(costs)] if pulls else NO_PULL, hit.tokens
        hit = pull.hit or hit
        alike = held, hit.cpu_tokens, hit.storage_tokens, pull
        if batch:  # which no later request continues, so a copy is no loss
            prefill = batch[len(costs)]
        elif alike != last and not demand.is_prefilled:
            last, prefill = alike, prefill_work(hit.tokens, tokens)
            copied, transfer_s = prefill_work(held, best_tokens), pull.wait_s
            if hit.cpu_tokens or hit.storage_tokens or hit.pulled_tokens:
                transfer_s += estimates.seconds(transfer_work(hit))
        if has_media:
            encode = sum(item.length for item in target.unencoded(prompt, hit)) * ENCODE_TOKEN_S
        slowdown = target.slowdown.at(now)
        pace = prefill_pace * slowdown
        prefill_s, encode_s = prefill * pace, encode * encode_pace * slowdown
        queue_s = memory_s = decode_s = others_s = 0.0
        if running := target.sequences + target.foreign:
            queue_s = target.foreign_waiting * estimates.prefill_work * pace
            others_s = OTHER_REPLY_WEIGHT * running * (prefill_s + encode_s)
            if now < target.prefilled_at:
                ahead_s = target.prefilled_at - now
                if hit.pending_tokens:
                    # A copy under way has been paid for, and would be in vain if nobody followed.
                    pending = prefill_work(hit.tokens - hit.pending_tokens, hit.tokens)
                    ahead_s = max(0.0, ahead_s - pending * pace)
                queue_s += ahead_s
                # First tokens come at a step's end, so joining a step delays those that are in it.
                others_s += target.starting * (prefill_s + encode_s)
            # A decoder has no prefill queue to grow in a burst, so all its requests' steps count.
            steps = own_steps * (running + 1) if demand.is_prefilled else own_steps
            read_s = target.read_tokens * STEP_CONTEXT_TOKEN_S
            decode_s = (steps * read_s + running * own_reads_s) * decode_pace * slowdown
            usage = (target.context_tokens + target.kv_correction + taken) / target.kv_capacity
            chance = usage * usage * usage if 0 < usage < 1 else usage >= 1
            replies = FILL_REPLIES * chance * taken / target.kv_capacity
            if usage > MEMORY_FULL:
                replies += usage - MEMORY_FULL + (usage > 1) / (running + 1)
            reply_s = estimates.output_tokens * (STEP_S + read_s) * decode_pace * slowdown
            waits = 1 + running * BLOCKED_SHARE + MAX_WAITS * (1 - held / (tokens or 1))
            memory_s = replies * reply_s * min(MAX_WAITS, waits)
        eviction_s = copied * pace * EVICTION
        if pull.source:
            is_full = target.cache.tier_capacity_blocks is not None
            eviction_s = copied * pace * (PULL_EVICTION if is_full else ROOMY_PULL_EVICTION)
        terms = queue_s, transfer_s, prefill_s, encode_s, memory_s, decode_s, others_s, eviction_s
        own = hit.tokens - hit.pulled_tokens
        costs.append(Cost(target, prompt, hit, own, pull, prefill, encode, sum(terms), *terms))
    return costs


class CopyCredits:
    """Takes the costs of one group of targets. Those with `eviction_s` would make a copy."""

    def __init__(self) -> None:
        # By prefix: its credit in seconds, the round of its last use, and a hash of that prompt.
        self._credits: OrderedDict[int, tuple[float, float, int]] = OrderedDict()
        self._round = 0.0

    def apply(self, costs: Sequence[Cost]) -> None:
        if not (copies := list(filter(_EVICTION_S, costs))):
            return
        holder = next(filterfalse(_EVICTION_S, costs))
        held = holder.held_tokens
        credit_s = self._credit_s(_hash(holder, held))
        # Credit goes to the cheapest copy, which is never that of a target that lacks even the
        # system prompt. So one that goes unused is not charged for what all the others hold.
        limit = UNUSED_ROUNDS * len(costs)
        used = [cost.held_tokens for cost in costs if cost.target.passed_over < limit]
        if not credit_s and len(used) == len(costs):
            return
        common = min(used) if len(used) > 1 and min(used) < held else 0
        for cost in copies:
            own, reach = cost.held_tokens, cost.hit.tokens
            share = prefill_work(reach, held) / cost.prefill_work if reach < held else 0.0
            copy_s = share * (cost.prefill_s + cost.encode_s + cost.turnover_s)
            if reach > own:
                copy_s += cost.transfer_s
            paid = credit_s / copy_s
            if common > own:
                paid += prefill_work(own, common) / prefill_work(own, held)
            cost.rent_s -= min(1, paid) * (copy_s + share * cost.others_s + cost.eviction_s)
            cost.total_s += cost.rent_s

    def record(self, costs: Sequence[Cost], chosen: Cost) -> None:
        self._round += 1 / len(costs)
        if not (copies := list(filter(_EVICTION_S, costs))):
            return
        holder = next(filterfalse(_EVICTION_S, costs))
        key, credit_s = _hash(holder, holder.held_tokens), 0.0
        if not chosen.eviction_s:
            # Against the mean, since the target that is idlest just now will not stay so.
            mean_s = sum(map(_DECODE_S, costs)) / len(costs)
            credit_s = self._credit_s(key) + LOSS_WEIGHT * (chosen.decode_s - mean_s)
        identity = holder.prompt.request_key or _hash(holder, holder.prompt.total_tokens)
        is_repeat = identity == self._credits.pop(key, (0.0, 0.0, 0))[2]
        if not is_repeat and not all(x.target.in_flight or x.target.foreign for x in copies):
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
