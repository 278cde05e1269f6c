"""What it costs, in seconds, to send a request to each target. The cheapest gets it.

    queue      the prefill that is ahead of it
    prefill    its uncached tokens, and the loading of those in a slower tier
    encode     its media that neither the prefix cache nor the encoder cache holds
    memory     the KV blocks that it takes, which are dearer the fewer are left
    decode     the steps that it shares with running requests, which slow it and are slowed by it
    others     the delay that its prefill causes requests that are there, or will come
    eviction   what a second copy of tokens that another target holds pushes out
    balance    what its new tokens push out, which is more where more came in lately
    rent       a credit toward copying a popular prefix: see rent.py

docs/policy.md has the formulas.
"""

import math
from collections.abc import Container, Sequence
from operator import attrgetter

from router.cache.index import Hit
from router.policy.habits import Habits
from router.policy.quote import Choice, Quote, Terms, encode_work
from router.policy.rent import Rents, common_tokens
from router.policy.speeds import PREFILL_TOKEN_S, STEP_CONTEXT_TOKEN_S, prefill_work
from router.policy.target import Target
from router.protocol.prompt import Prompt

# Loading a token from a slower tier, as a share of computing it.
CPU_TIER_COST, STORAGE_TIER_COST = 0.15, 0.5
# Later arrivals that a second of prefill delays: in a quiet fleet, and for each one in the crowd.
LATER, LATER_PER_CROWD = 0.25, 4.0
MAX_CROWD = 3  # on one target: a hot spot does not make the whole fleet crowded
# A second's delay in mid-reply, against one before a first token: this reply's, and another's.
OWN_REPLY_WEIGHT, OTHER_REPLY_WEIGHT = 0.05, 0.02
# A request waits out half of a running step, and then its own.
STEPS_TO_FIRST_TOKEN = 1.5
# A request that does not fit blocks all behind it, so overfilling has a steep price of its own.
MEMORY_WEIGHT, MEMORY_FULL, OVERFILL_WEIGHT = 2.0, 0.98, 8.0
# Recomputations that an eviction leads to: at least, and more if all computing is recomputing.
EVICTION, EVICTION_PER_SCARCITY = 0.3, 6.0
# Balance fades as the crowd grows, since the load terms then spread the requests.
BALANCE, BALANCE_FADE, MAX_INTAKE_SHARE = 0.5, 30.0, 2.0
# Intake beyond that share still counts a little, or the first of such targets would get every tie.
TIE_BREAK = 1e-6
# An encoder hit that saves this share of a request's work outweighs balance.
ENCODER_HIT_SHARE = 0.1

_tokens = attrgetter("tokens")


class Pricer:
    def __init__(self, habits: Habits) -> None:
        self.rents = Rents(habits)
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
        is_prefilled: bool = False,
    ) -> Choice:
        """Changes nothing. A held request has `waited_s` for the `busy` targets in vain."""
        habits, total, has_media = self._habits, prompt.total_tokens, prompt.layout.media
        fleet = habits.speed
        best_tokens = max(map(_tokens, hits))
        new_work = 0.0 if is_prefilled else prefill_work(best_tokens, total)
        base_weight = 1 + LATER + LATER_PER_CROWD * habits.crowd
        evictions = EVICTION + EVICTION_PER_SCARCITY * habits.scarcity
        eviction_pace = fleet.prefill * base_weight * evictions
        # At least one token's, so that requests without any take turns.
        balance = BALANCE * fleet.prefill * (new_work or PREFILL_TOKEN_S)
        balance /= mean_intake * mean_intake * (1 + BALANCE_FADE * habits.crowd)
        follows_encoder = has_media and _has_encoder_hit(targets, prompt, best_tokens, new_work)
        balance = 0.0 if follows_encoder else balance
        common = common_tokens(targets, hits, best_tokens, mean_intake)
        most_intake = MAX_INTAKE_SHARE * mean_intake
        token_read_s = STEP_CONTEXT_TOKEN_S * fleet.decode
        per_context_s = (STEPS_TO_FIRST_TOKEN + OWN_REPLY_WEIGHT * output_tokens) * token_read_s
        per_running_s = OTHER_REPLY_WEIGHT * output_tokens * total * token_read_s

        # The cheapest of the targets with the longest hit, and the cheapest of their rivals.
        leaders: list[Quote | None] = [None, None]
        lowest = [math.inf, math.inf]
        crowd, last_hit, encode, all_decode_s = 0, None, 0.0, 0.0
        # This runs for every target of every request, so it leaves each as early as it can.
        for target, hit in zip(targets, hits, strict=True):
            if hit != last_hit:
                last_hit, is_rival = hit, hit.tokens < best_tokens
                computed = prefill_work(hit.tokens, total) if is_rival else new_work
                loaded = hit.cpu_tokens * CPU_TIER_COST + hit.storage_tokens * STORAGE_TIER_COST
                prefill = computed + loaded * PREFILL_TOKEN_S
                eviction_s = (computed - new_work) * eviction_pace
            speed = target.speed
            own_s = prefill_s = prefill * fleet.prefill * speed.prefill
            if has_media:
                encode = encode_work(target, prompt, hit.tokens, prompt.known_tokens)
                own_s += encode * fleet.encode * speed.encode
            intake = target.intake
            if intake > most_intake:
                intake = most_intake + TIE_BREAK * (intake - most_intake)
            balance_s = balance * intake * intake
            running = target.in_flight + target.foreign
            weight = base_weight + OTHER_REPLY_WEIGHT * running
            context = target.context_tokens + target.unbooked_tokens
            decode_s = (per_context_s * context + per_running_s * running) * speed.decode
            if is_prefilled:
                # Only the steps are left to choose by: all requests wait while all KV is read.
                reads = OTHER_REPLY_WEIGHT * output_tokens * (running + 1) * (context + total)
                decode_s = reads * token_read_s * speed.decode
            cost = own_s * weight + eviction_s + balance_s + decode_s
            all_decode_s += decode_s
            lent_s = 0.0
            if hit.tokens < common:
                copy_pace = fleet.prefill * speed.prefill * weight + eviction_pace
                lent_s = prefill_work(hit.tokens, common) * copy_pace
                cost -= lent_s
            crowd += target.starting if target.starting < MAX_CROWD else MAX_CROWD
            if cost >= lowest[is_rival] and terms is None:
                continue
            queue_s = memory_s = mates_s = 0.0
            if running:
                queue_s, memory_s, mates_s = self._waits(target, hit, total, own_s, now)
                queue_s += waited_s if target in busy else 0.0
                cost += queue_s + memory_s + mates_s
            if cost < lowest[is_rival]:
                lowest[is_rival] = cost
                leaders[is_rival] = Quote(
                    cost, target, hit, prefill, encode, balance_s, decode_s, queue_s, weight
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
                    "rent": 0.0 - lent_s,
                }
        holder, rival = leaders
        assert holder is not None
        choice = Choice(holder, prompt, best_tokens, crowd)
        if rival is not None:
            start, mean_decode_s = max(rival.hit.tokens, common), all_decode_s / len(targets)
            self.rents.weigh_copy(choice, rival, start, mean_decode_s, eviction_pace, terms)
        return choice

    def _waits(
        self, target: Target, hit: Hit, total_tokens: int, own_s: float, now: float
    ) -> tuple[float, float, float]:
        """For the queue, for memory, and what the requests in its step wait for it."""
        habits = self._habits
        pace = habits.speed.prefill * target.speed.prefill
        queue_s = max(0.0, target.prefilled_at - now)
        if hit.pending_tokens:
            # A copy that is under way has been paid for, and would be in vain if nobody followed.
            copy_s = prefill_work(hit.tokens - hit.pending_tokens, hit.tokens) * pace
            queue_s = max(0.0, queue_s - copy_s)
        queue_s += target.foreign_waiting * habits.prefill_work * pace

        taken = total_tokens / target.kv_capacity
        usage = taken + (target.context_tokens + target.kv_correction) / target.kv_capacity
        if usage > MEMORY_FULL:
            lifetimes = MEMORY_WEIGHT * taken + OVERFILL_WEIGHT * (usage - MEMORY_FULL)
        else:
            lifetimes = MEMORY_WEIGHT * taken * usage * usage * usage if usage > 0 else 0.0

        # First tokens come at a step's end, so joining a step delays those that are in it.
        mates_s = 0.0
        if now < target.prefilled_at:
            step_s = target.batch_tokens * PREFILL_TOKEN_S * pace
            mates_s = min(target.starting, MAX_CROWD) * min(own_s, step_s)
        return queue_s, lifetimes * habits.decode_s, mates_s


def _has_encoder_hit(targets: Sequence[Target], prompt: Prompt, start: int, work: float) -> bool:
    encodes = [encode_work(target, prompt, start, prompt.known_tokens) for target in targets]
    return max(encodes) - min(encodes) > ENCODER_HIT_SHARE * work
