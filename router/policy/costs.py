"""What it costs, in seconds, to send a request to each target. The cheapest gets it.

    queue      the prefill that is ahead of it
    prefill    its uncached tokens, and the loading of those in a slower tier
    encode     its media that neither the prefix cache nor the encoder cache holds
    memory     the wait for KV blocks, if it would not fit
    decode     the steps that it shares with running requests, which slow it and are slowed by it
    others     the delay that its prefill causes requests that are there, or will come
    eviction   what a second copy of tokens that another target holds pushes out
    balance    what its new tokens push out, which is more where more came in lately
    rent       a credit toward copying a popular prefix: see rent.py

docs/policy.md has the formulas.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from operator import attrgetter

from router.cache.index import Hit
from router.policy.habits import Habits
from router.policy.rent import HALF_LIFE_ROUNDS, PrefixKey, Rent, Rents, prefix_key
from router.policy.speeds import (
    ENCODE_TOKEN_S,
    PREFILL_TOKEN_S,
    STEP_CONTEXT_TOKEN_S,
    prefill_work,
)
from router.policy.target import Target
from router.protocol.layout import MediaItem, Prompt

# Loading a token from a slower tier, as a share of computing it.
CPU_TIER_COST, STORAGE_TIER_COST = 0.15, 0.5
# A second of delay in the middle of a reply, against one before its first token.
STREAM_WEIGHT = 0.02
DECODE_WEIGHT = 0.03
# A request waits out half of a running step, and then its own.
STEPS_TO_FIRST_TOKEN = 1.5
# Later arrivals that a second of prefill delays: in a quiet fleet, and for each one in the crowd.
LATER, LATER_PER_CROWD = 0.5, 4.0
MAX_CROWD = 3  # on one target: a hot spot does not make the whole fleet crowded
# First tokens come at a step's end, so joining a step delays those that are already in it.
MAX_STEP_MATES = 4
# Replies grow, so memory is tight before it is full. A request that does not fit blocks the queue.
MEMORY_FULL, MEMORY_WEIGHT = 0.9, 8.0
# Recomputations that an eviction leads to: at least, and if all computing is recomputing.
EVICTION, EVICTION_PER_SCARCITY = 0.3, 6.0
BALANCE, MAX_INTAKE_SHARE = 0.5, 2.0
# A holder with this many more requests than twice a rival's pays this share of a copy for each.
HOT_MARGIN, HOT_RENT = 5, 0.25
FADE = 0.3
OVERDUE = 0.5

Terms = dict[str, float]
_tokens = attrgetter("tokens")


def unencoded(target: Target, prompt: Prompt, start: int, stop: int) -> list[MediaItem]:
    """The items between two positions that the target's encoder would have to run on."""
    return [
        item
        for item in prompt.layout.media
        if start - item.length < item.offset < stop and item.identifier not in target.encoder
    ]


def encode_work(target: Target, prompt: Prompt, start: int, stop: int) -> float:
    return ENCODE_TOKEN_S * sum([item.length for item in unencoded(target, prompt, start, stop)])


@dataclass(slots=True)
class Quote:
    """One target's cost, and what a booking needs of its parts. Work is in prior seconds."""

    cost: float
    target: Target
    hit: Hit
    prefill: float = 0.0
    encode: float = 0.0
    balance_s: float = 0.0
    lasting_s: float = 0.0  # the part of the load that a later request would find too
    weight: float = 1.0  # the requests that a second of its prefill delays, with itself


@dataclass(slots=True)
class Choice:
    quote: Quote
    prompt: Prompt
    best_tokens: int
    starting: int = 0  # on all the targets
    rent: tuple[PrefixKey, Rent] | None = None  # to be put, if the choice is booked


class Pricer:
    def __init__(self, habits: Habits) -> None:
        self.rents = Rents()
        self._habits = habits

    def choose(
        self,
        targets: Sequence[Target],
        hits: Sequence[Hit],
        prompt: Prompt,
        output_tokens: float,
        mean_intake: float,
        now: float,
        busy: Container[Target] = (),
        waited_s: float = 0.0,
        terms: dict[Target, Terms] | None = None,
    ) -> Choice:
        """Changes nothing. A held request has `waited_s` for the `busy` targets in vain."""
        habits, fleet, total = self._habits, self._habits.speed, prompt.total_tokens
        best_tokens = max(map(_tokens, hits))
        new_work = prefill_work(best_tokens, total)
        base_weight = 1 + LATER + LATER_PER_CROWD * habits.crowd
        eviction_pace = fleet.prefill * base_weight
        eviction_pace *= EVICTION + EVICTION_PER_SCARCITY * habits.scarcity
        # At least one token's, so that requests without any take turns.
        balance = BALANCE * fleet.prefill * (new_work or PREFILL_TOKEN_S) / mean_intake**2
        balance /= 1 + FADE * habits.crowd * 100
        most_intake = MAX_INTAKE_SHARE * mean_intake
        token_read_s = STEP_CONTEXT_TOKEN_S * fleet.decode
        reply_steps = DECODE_WEIGHT * output_tokens
        has_media = bool(prompt.layout.media)

        # The cheapest of the targets with the longest hit, and the cheapest of the others.
        leaders: list[Quote | None] = [None, None]
        lowest = [math.inf, math.inf]
        starting, last_hit, encode = 0, None, 0.0
        # One loop without calls, since it runs for every target of every request.
        for target, hit in zip(targets, hits, strict=True):
            if hit != last_hit:
                last_hit, is_rival = hit, hit.tokens < best_tokens
                computed = prefill_work(hit.tokens, total)
                loaded = hit.cpu_tokens * CPU_TIER_COST + hit.storage_tokens * STORAGE_TIER_COST
                prefill = computed + loaded * PREFILL_TOKEN_S
                eviction_s = (computed - new_work) * eviction_pace
            speed = target.speed
            own_s = prefill_s = prefill * fleet.prefill * speed.prefill
            if has_media:
                encode = encode_work(target, prompt, hit.tokens, prompt.known_tokens)
                own_s += encode * fleet.encode * speed.encode
            intake = target.intake if target.intake < most_intake else most_intake
            balance_s = balance * intake * intake
            running = target.in_flight + target.foreign
            weight = base_weight + STREAM_WEIGHT * running
            cost = own_s * weight + eviction_s + balance_s
            starting += target.starting if target.starting < MAX_CROWD else MAX_CROWD
            if cost >= lowest[is_rival] and terms is None:
                continue
            queue_s = decode_s = memory_s = mates_s = 0.0
            if running:
                context = target.context_tokens + target.foreign_tokens
                reads = (STEPS_TO_FIRST_TOKEN + reply_steps) * context
                decode_s = (reads + reply_steps * running * total) * token_read_s * speed.decode
                queue_s, memory_s, mates_s = self._waits(target, hit, total, own_s, now)
                queue_s += waited_s if target in busy else 0.0
                cost += queue_s + decode_s + memory_s + mates_s
            if cost < lowest[is_rival]:
                lowest[is_rival] = cost
                leaders[is_rival] = Quote(
                    cost, target, hit, prefill, encode, balance_s, decode_s, weight
                )
            if terms is not None:
                terms[target] = {
                    "queue": queue_s,
                    "prefill": prefill_s,
                    "encode": own_s - prefill_s,
                    "memory": memory_s,
                    "decode": decode_s,
                    "others": own_s * (weight - 1) + mates_s,
                    "eviction": eviction_s,
                    "balance": balance_s,
                    "rent": 0.0,
                }
        holder, rival = leaders
        assert holder is not None
        choice = Choice(holder, prompt, best_tokens, starting)
        if rival is not None:
            self._weigh_copy(choice, rival, eviction_pace, terms)
        return choice

    def _waits(
        self, target: Target, hit: Hit, total_tokens: int, own_s: float, now: float
    ) -> tuple[float, float, float]:
        """For the queue, for memory, and what its step mates wait for it."""
        habits = self._habits
        pace = habits.speed.prefill * target.speed.prefill
        queue_s = target.prefilled_at - now
        if queue_s < 0:
            # The longer that first tokens are overdue, the longer they are likely to take.
            queue_s = -queue_s * OVERDUE if target.starting else 0.0
        elif hit.pending_tokens:
            # A copy that is under way has been paid for, and would be in vain if nobody followed.
            copy_s = prefill_work(hit.tokens - hit.pending_tokens, hit.tokens) * pace
            queue_s = max(0.0, queue_s - copy_s)
        queue_s += target.foreign_waiting * habits.prefill_work * pace
        usage = (target.context_tokens + target.kv_correction + total_tokens) / target.kv_capacity
        memory_s = mates_s = 0.0
        if usage > MEMORY_FULL:
            memory_s = MEMORY_WEIGHT * (usage - MEMORY_FULL) * habits.decode_s
        if target.starting:
            step_s = target.batch_tokens * PREFILL_TOKEN_S * pace
            mates_s = min(target.starting, MAX_STEP_MATES) * min(own_s, step_s)
        return queue_s, memory_s, mates_s

    def _weigh_copy(
        self, choice: Choice, rival: Quote, eviction_pace: float, terms: dict[Target, Terms] | None
    ) -> None:
        """Gives the choice to the rival if that is cheaper, and else charges the prefix rent."""
        holder, prompt, target = choice.quote, choice.prompt, rival.target
        fleet, rounds = self._habits.speed, self._habits.rounds
        key = prefix_key(holder.hit, rival.hit, holder.target.cache.geometry.block_tokens)
        ending = hash((prompt.total_tokens, prompt.layout.tokens[-256:]))
        rent = self.rents.get(key) or Rent(0.0, rounds, holder.hit.tokens, None)
        paid_s = rent.paid_s * 0.5 ** ((rounds - rent.at_round) / HALF_LIFE_ROUNDS)
        shared = min(rent.shared_tokens, holder.hit.tokens)
        copy_s = prefill_work(rival.hit.tokens, shared) * (
            fleet.prefill * target.speed.prefill * rival.weight + eviction_pace
        )
        if rival.encode:
            encode = encode_work(target, prompt, rival.hit.tokens, shared)
            copy_s += encode * fleet.encode * target.speed.encode * rival.weight

        # Balance alone never takes a request from what only its own conversation has cached.
        imbalance_s = max(0.0, holder.balance_s - rival.balance_s)
        credit_s = min(paid_s, copy_s + (imbalance_s if shared == holder.hit.tokens else 0.0))
        rival.cost += imbalance_s - credit_s
        if rival.cost < holder.cost:
            choice.quote, paid_s = rival, 0.0
        else:
            paid_s += max(0.0, holder.lasting_s - rival.lasting_s)
            paid_s += imbalance_s if ending != rent.last_ending else 0.0
            if holder.target.in_flight > 2 * (target.in_flight + target.foreign) + HOT_MARGIN:
                paid_s += HOT_RENT * copy_s
        choice.rent = key, Rent(paid_s, rounds, shared, ending)
        if terms is not None:
            terms[target]["rent"] = -credit_s
            for one in terms.values():
                if one["eviction"]:
                    one["balance"] += imbalance_s
