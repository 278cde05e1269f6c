"""What it costs, in seconds, to send a request to a target. The cheapest gets it.

cost = queue + prefill + encode + memory + decode + others + eviction - credit

queue     the prefill that is ahead of it
prefill   its uncached tokens, and the loading of those in a slower tier
encode    its media that neither the prefix cache nor the encoder cache holds
memory    the KV blocks that it takes, which cost more the fewer are left
decode    what the running requests' KV adds to its steps, and its KV to theirs
others    the delay that its prefill and encoding cause other requests
eviction  what a second copy of tokens that another target holds pushes out
credit    what earlier requests have put toward that copy: see replication.py
"""

from collections.abc import Sequence

import msgspec

from router.cache.index import Hit
from router.policy.demand import Demand
from router.policy.estimates import (
    ENCODE_TOKEN_S,
    PREFILL_TOKEN_S,
    STEP_CONTEXT_TOKEN_S,
    STEP_S,
    Estimates,
    prefill_work,
)
from router.policy.target import Target
from router.protocol.prompt import Prompt

# Loading a token, as a share of computing it: over PCIe, and from a disk or the network.
CPU_TIER_COST, STORAGE_TIER_COST = 0.15, 0.5
# A second's delay in mid-reply, as a share of one before a first token, which users mind more:
# for this reply, and for each running one, which is partly done already.
OWN_REPLY_WEIGHT, OTHER_REPLY_WEIGHT = 0.05, 0.02
# Seconds lost for each second of copying, as what the copy evicts is computed again while others
# wait. The value is from the simulator.
EVICTION = 8.0
# The share of the KV cache beyond which growing replies soon make requests wait.
MEMORY_FULL = 0.98
# Replies' durations lost for each whole cache that is taken. Beyond full, a request blocks all
# behind it. Below, it only risks that: the cube of the usage stands for the chance.
OVERFILL_REPLIES, FILL_REPLIES = 8.0, 2.0


class Cost(msgspec.Struct, gc=False):
    target: Target
    prompt: Prompt
    hit: Hit
    prefill_work: float
    encode_work: float
    total_s: float
    queue_s: float
    prefill_s: float
    encode_s: float
    memory_s: float
    decode_s: float
    others_s: float
    eviction_s: float
    credit_s: float = 0.0

    @property
    def terms(self) -> dict[str, float]:
        """By the names that /explain gives them."""
        names = "queue", "prefill", "encode", "memory", "decode", "others", "eviction"
        return {name: getattr(self, f"{name}_s") for name in names} | {"rent": 0.0 - self.credit_s}


def price(
    demand: Demand,
    prompt: Prompt,
    targets: Sequence[Target],
    hits: Sequence[Hit],
    estimates: Estimates,
    now: float,
) -> list[Cost]:
    prefill_pace, encode_pace, decode_pace, _ = estimates.pace
    tokens, best_tokens = prompt.total_tokens, max([hit.tokens for hit in hits])
    output_tokens = estimates.output_tokens if demand.generates else 1
    if demand.max_output_tokens and 0 < demand.max_output_tokens < output_tokens:
        output_tokens = demand.max_output_tokens
    own_steps = 1 + OWN_REPLY_WEIGHT * output_tokens
    own_reads_s = OTHER_REPLY_WEIGHT * output_tokens * tokens * STEP_CONTEXT_TOKEN_S
    costs, last_hit, prefill, encode, copied = [], None, 0.0, 0.0, 0.0
    for target, hit in zip(targets, hits, strict=True):
        if hit != last_hit and not demand.is_prefilled:
            loaded = hit.cpu_tokens * CPU_TIER_COST + hit.storage_tokens * STORAGE_TIER_COST
            last_hit, prefill = hit, prefill_work(hit.tokens, tokens) + loaded * PREFILL_TOKEN_S
            copied = prefill_work(hit.tokens, best_tokens)
        if prompt.layout.media and not demand.is_prefilled:
            encode = sum(item.length for item in target.unencoded(prompt, hit)) * ENCODE_TOKEN_S
        slowdown = target.slowdown.at(now)
        pace = prefill_pace * slowdown
        prefill_s, encode_s = prefill * pace, encode * encode_pace * slowdown
        queue_s = memory_s = decode_s = others_s = 0.0
        if running := target.in_flight + target.foreign:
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
            usage = (target.context_tokens + target.kv_correction + tokens) / target.kv_capacity
            chance = usage * usage * usage if 0 < usage < 1 else usage >= 1
            replies = FILL_REPLIES * chance * tokens / target.kv_capacity
            if usage > MEMORY_FULL:
                replies += OVERFILL_REPLIES * (usage - MEMORY_FULL)
            reply_s = estimates.output_tokens * (STEP_S + read_s) * decode_pace * slowdown
            memory_s = replies * reply_s
        terms = queue_s, prefill_s, encode_s, memory_s, decode_s, others_s, EVICTION * copied * pace
        costs.append(Cost(target, prompt, hit, prefill, encode, sum(terms), *terms))
    return costs
