"""Which other target's CPU tier each candidate would pull a prompt's next tokens from."""

from collections.abc import Sequence
from typing import NamedTuple

from router.cache.index import CacheIndex, Hit
from router.policy.demand import Demand
from router.policy.target import (
    LOAD_TOKEN_S,
    PULL_TOKEN_S,
    STEP_S,
    STORAGE_TOKEN_S,
    Estimates,
    Target,
    Work,
    prefill_work,
)
from router.protocol.prompt import Prompt

# Each engine answers the other between its steps: this many of each go by in a pull.
PULL_STEPS = 3
# A pull leaves the GPU to other requests, so it may take this many times as long as computing.
PULL_PREFERENCE = 2.0
# Bounds on the work for a request: the holders that are looked at, those that one candidate tries,
# and the candidates whose sources are searched for holders that are not candidates themselves.
MAX_HOLDERS, MAX_TRIES, MAX_SEARCHED = 16, 2, 4


class Pull(NamedTuple):
    source: Target | None
    hit: Hit | None  # with the pulled tokens
    wait_s: float  # for the engines' steps, and for the source's earlier pulls


NO_PULL = Pull(None, None, 0.0)


def transfer_work(hit: Hit) -> Work:
    """Pulled tokens arrive in the CPU tier, and are loaded from there."""
    return Work(
        load=(hit.cpu_tokens + hit.pulled_tokens) * LOAD_TOKEN_S,
        storage=hit.storage_tokens * STORAGE_TOKEN_S,
        pull=hit.pulled_tokens * PULL_TOKEN_S,
    )


def plan_pulls(
    index: CacheIndex,
    demand: Demand,
    prompt: Prompt,
    targets: Sequence[Target],
    hits: Sequence[Hit],
    estimates: Estimates,
    now: float,
) -> list[Pull] | None:
    """By target, or None if no target would pull."""
    pullers = [target for target in targets if target.sources]
    if not pullers or prompt.layout.is_content or not prompt.known_tokens or demand.is_prefilled:
        return None
    searched = pullers[:: -(-len(pullers) // MAX_SEARCHED)]
    others = list(set[Target]().union(*[one.sources for one in searched]).difference(targets))
    their_hits = index.match(prompt, [one.cache for one in others], now) if others else []
    least = min([hit.tokens for hit in hits])
    holders = [
        (hit.tokens, one)
        for one, hit in zip([*targets, *others], [*hits, *their_hits], strict=True)
        if hit.tokens > least and (one.available or one.is_draining)
    ]
    if not holders:
        return None
    holders.sort(key=lambda one: (-one[0], one[1].is_draining, one[1].sent_at, one[1].prefilled_at))
    del holders[MAX_HOLDERS:]
    known: dict[tuple[Target, int, int, int, int], Pull] = {}  # most targets have equal hits
    pulls = []
    for target, hit in zip(targets, hits, strict=True):
        pull, tries = NO_PULL, 0
        for tokens, source in holders:
            if tokens <= hit.tokens or pull.source or tries == MAX_TRIES:
                break
            if source in target.sources:
                tries += 1
                key = source, hit.tokens, hit.pending_tokens, hit.cpu_tokens, hit.storage_tokens
                if key not in known:
                    longer = index.with_pull(prompt, hit, source.cache)
                    known[key] = _if_it_pays(demand, source, longer, estimates, now)
                pull = known[key]
        pulls.append(pull)
    return pulls


def _if_it_pays(demand: Demand, source: Target, hit: Hit, estimates: Estimates, now: float) -> Pull:
    """Nobody waits for a warming request, so for that any pull does."""
    if not hit.pulled_tokens:
        return NO_PULL
    pace = estimates.pace
    batches_s = PULL_STEPS * prefill_work(0, source.batch_tokens) * pace.prefill
    wait_s = PULL_STEPS * (source.step_work() + STEP_S) * pace.decode
    wait_s += max(0.0, source.sent_at - now, min(batches_s, source.prefilled_at - now))
    pull_s = wait_s + hit.pulled_tokens * (PULL_TOKEN_S * pace.pull + LOAD_TOKEN_S * pace.load)
    saved_s = prefill_work(hit.tokens - hit.pulled_tokens, hit.tokens) * pace.prefill
    pays = demand.is_warming or pull_s < PULL_PREFERENCE * saved_s
    return Pull(source, hit, wait_s) if pays else NO_PULL
