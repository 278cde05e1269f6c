"""When to copy a prefix: once its users have lost as much by staying as a copy would cost.

One request would never pay for a copy that mostly benefits later ones. So what each loses by going
to the prefix's holder is added up as the prefix's rent, which then counts toward the copy.
"""

from collections.abc import Sequence
from operator import attrgetter

from xxhash import xxh3_64_intdigest

from router.cache.index import Hit
from router.cache.keys import Geometry, layout_key
from router.policy.habits import Habits
from router.policy.quote import Choice, PrefixKey, Quote, Rent, Terms, encode_work
from router.policy.speeds import prefill_work
from router.policy.target import Target
from router.protocol.prompt import TOKEN_BYTES, Layout

# A round is one request for each target. Seconds would mean different things on CPUs and GPUs.
HALF_LIFE_ROUNDS = 50.0
MAX_PREFIXES = 4096
# A queue is often one long prompt, soon gone: it pays at most this share of a copy at a time.
MAX_QUEUE_SHARE = 0.3
# A prefix that comes more than once a round, to a holder with this many times its rival's
# requests and this many more, is making a hot spot. Each use then pays this share of a copy.
HOT_RATIO, HOT_MARGIN, HOT_SHARE = 4, 6, 0.34
# A target that lately took less than this share of the mean intake is unused.
UNUSED_SHARE = 0.1
_ENDING_BYTES = 256

_intake = attrgetter("intake")


class Rents:
    def __init__(self, habits: Habits) -> None:
        self._habits = habits
        self._recent: dict[PrefixKey, Rent] = {}
        self._earlier: dict[PrefixKey, Rent] = {}

    def __len__(self) -> int:
        return len(self._recent) + len(self._earlier)

    def record(self, rent: Rent) -> None:
        if len(self._recent) >= MAX_PREFIXES:
            self._earlier, self._recent = self._recent, {}
        self._recent[rent.prefix] = rent

    def weigh_copy(
        self,
        choice: Choice,
        rival: Quote,
        start: int,
        mean_decode_s: float,
        eviction_pace: float,
        terms: dict[Target, Terms] | None,
    ) -> None:
        """Gives the choice to the rival if that is cheaper, and else charges the prefix rent.

        The copy would begin at token `start`.
        """
        holder, prompt, target = choice.quote, choice.prompt, rival.target
        fleet, rounds = self._habits.speed, self._habits.rounds
        key = _prefix_key(prompt.layout, holder.target.cache.geometry, start)
        paid_s, shared, age, last_ending = 0.0, holder.hit.tokens, 0.0, None
        if rent := self._recent.get(key) or self._earlier.get(key):
            age, last_ending = rounds - rent.at_round, rent.last_ending
            # A prefix that comes every round is a whole target's share, and keeps all its rent.
            paid_s = rent.paid_s * 0.5 ** (max(0.0, age - 1) / HALF_LIFE_ROUNDS)
            if rent.shared_tokens < shared:
                shared = rent.shared_tokens
        copy_s = prefill_work(start, shared) * (
            fleet.prefill * target.speed.prefill * rival.weight + eviction_pace
        )
        if rival.encode:
            encode = encode_work(target, prompt, start, shared)
            copy_s += encode * fleet.encode * target.speed.encode * rival.weight

        # Balance alone never takes a request from what only its own conversation has cached.
        imbalance_s = max(0.0, holder.balance_s - rival.balance_s)
        credit_s = min(paid_s, copy_s + (imbalance_s if shared == holder.hit.tokens else 0.0))
        rival.cost += imbalance_s - credit_s
        ending = prompt.request_key or (
            hash(prompt.layout.tokens[-_ENDING_BYTES:]) + prompt.total_tokens
        )
        if rival.cost < holder.cost:
            choice.quote, paid_s = rival, 0.0
        else:
            if holder.decode_s or rival.decode_s:
                paid_s = max(0.0, paid_s + _loss_to_load(holder, rival, mean_decode_s, copy_s, age))
            if ending != last_ending:
                paid_s += imbalance_s
        choice.rent = Rent(key, paid_s, rounds, shared, ending)
        if terms is not None:
            terms[target]["rent"] -= credit_s
            for one in terms.values():
                one["balance"] += imbalance_s if one["eviction"] else 0.0


def common_tokens(
    targets: Sequence[Target], hits: Sequence[Hit], best_tokens: int, mean_intake: float
) -> int:
    """What an unused target is lent of a prompt: all that every target in use holds of it.

    Rent goes toward the cheapest rival's copy, and a target that lacks even the fleet's system
    prompt is never the cheapest. Where no target holds more than the others, it is the only rival.
    """
    least = UNUSED_SHARE * mean_intake
    if min(map(_intake, targets)) >= least:
        return 0
    held = [hit.tokens for one, hit in zip(targets, hits, strict=True) if one.intake >= least]
    return min(held) if len(held) > 1 and min(held) < best_tokens else 0


def _loss_to_load(
    holder: Quote, rival: Quote, mean_decode_s: float, copy_s: float, age_rounds: float
) -> float:
    """Negative if the holder is the less loaded, so that mere fluctuation does not add up."""
    most_s = MAX_QUEUE_SHARE * copy_s
    # The rival is the least loaded of many just now, but its copy would meet the usual load.
    loss_s = holder.decode_s - max(rival.decode_s, mean_decode_s)
    loss_s += max(-most_s, min(most_s, holder.queue_s - rival.queue_s))
    rivals_requests = rival.target.in_flight + rival.target.foreign
    if age_rounds < 1 and holder.target.in_flight > HOT_RATIO * rivals_requests + HOT_MARGIN:
        loss_s += HOT_SHARE * copy_s
    return loss_s


def _prefix_key(layout: Layout, geometry: Geometry, start: int) -> PrefixKey:
    """Names the prompt up to the end of the first block of a copy."""
    stop = (start + geometry.block_tokens) * TOKEN_BYTES
    return xxh3_64_intdigest(memoryview(layout_key(layout, geometry))[:stop])
