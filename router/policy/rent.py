"""When to copy a prefix: once its users have paid as much for staying as a copy would cost.

One request would never pay for a copy that mostly benefits later ones. So what each loses by going
to the prefix's holder is added up as the prefix's rent, which then counts toward the copy.
"""

from typing import NamedTuple

from router.cache.index import Hit

# A round is one request for each target. Seconds would mean different things on CPUs and GPUs.
HALF_LIFE_ROUNDS = 200.0
MAX_PREFIXES = 4096

PrefixKey = tuple[int, int]


class Rent(NamedTuple):
    paid_s: float
    at_round: float
    shared_tokens: int  # the shortest hit among the payers: the rest is not theirs in common
    last_ending: int | None  # tells an exact repeat from a new use


def prefix_key(longer: Hit, shorter: Hit, block_tokens: int) -> PrefixKey:
    """Names the first block that one hit has and the other lacks."""
    for run, _, end in longer.path:
        if (run.depth + end) * block_tokens > shorter.tokens:
            return id(run), shorter.tokens
    return 0, shorter.tokens


class Rents:
    def __init__(self) -> None:
        self._recent: dict[PrefixKey, Rent] = {}
        self._earlier: dict[PrefixKey, Rent] = {}

    def get(self, key: PrefixKey) -> Rent | None:
        return self._recent.get(key) or self._earlier.get(key)

    def put(self, key: PrefixKey, rent: Rent) -> None:
        if len(self._recent) >= MAX_PREFIXES:
            self._earlier, self._recent = self._recent, {}
        self._recent[key] = rent
