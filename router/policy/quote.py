"""What pricing a request comes to."""

import msgspec

from router.cache.index import Hit
from router.policy.speeds import ENCODE_TOKEN_S
from router.policy.target import Target
from router.protocol.prompt import Prompt

Terms = dict[str, float]
PrefixKey = int


class Quote(msgspec.Struct, gc=False):
    """One target's cost, with the parts that are needed again."""

    cost: float
    target: Target
    hit: Hit
    prefill: float = 0.0  # in prior seconds
    encode: float = 0.0  # likewise
    balance_s: float = 0.0
    decode_s: float = 0.0
    queue_s: float = 0.0
    weight: float = 1.0  # the requests that a second of its prefill delays, with itself


class Rent(msgspec.Struct, gc=False):
    prefix: PrefixKey
    paid_s: float
    at_round: float
    shared_tokens: int  # the shortest hit among the payers: the rest is not theirs in common
    last_ending: int | None  # tells an exact repeat from a new use


class Choice(msgspec.Struct, gc=False):
    quote: Quote
    prompt: Prompt
    best_tokens: int
    crowd: int = 0  # requests without a first token, on all the targets
    rent: Rent | None = None  # to be recorded if the choice is booked


def encode_work(target: Target, prompt: Prompt, start: int, stop: int) -> float:
    """For the items between two positions that the target's encoder has not kept."""
    tokens = 0
    for item in prompt.layout.media:
        if start - item.length < item.offset < stop and item.identifier not in target.encoder:
            tokens += item.length
    return tokens * ENCODE_TOKEN_S
