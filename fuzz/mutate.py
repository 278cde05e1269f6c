"""Changes a document's values and keeps it well formed, as changed bytes seldom pass a decoder."""

import copy
import random
from collections.abc import Callable
from types import ModuleType
from typing import Any

import msgspec

_ODD_VALUES = [
    *(None, True, 0, 1, -1, 2, 3, 4, 16, 2**31, 2**32, 2**63, 2**64 - 1, 0.5),
    *("", "\0", "é", "CPU", "STORAGE", "mamba", "sliding_window", [], {}, [[]], [None], [{}]),
]

Mutator = Callable[[bytes, int, int], bytes]


def mutator(codec: ModuleType | None, mutate_bytes: Callable[[bytes, int], bytes]) -> Mutator:
    def mutate(data: bytes, max_size: int, seed: int) -> bytes:
        rng = random.Random(seed)
        if codec and rng.random() < 0.7:
            try:
                document = [codec.decode(data)]
                for _ in range(rng.randint(1, 3)):
                    _change(document, rng)
                return bytes(codec.encode(document[0])[:max_size])
            except (msgspec.MsgspecError, ValueError, TypeError, IndexError, RecursionError):
                pass
        return mutate_bytes(data, max_size)

    return mutate


def _change(document: list[Any], rng: random.Random) -> None:
    holder, key = _pick(document, rng)
    other, other_key = _pick(document, rng)
    roll = rng.random()
    if roll < 0.4:
        holder[key] = copy.deepcopy(rng.choice(_ODD_VALUES))
    elif roll < 0.6:
        holder[key] = copy.deepcopy(other[other_key])
    elif roll < 0.8 and isinstance(holder, list):
        holder.insert(rng.randrange(len(holder) + 1), copy.deepcopy(holder[key]))
    else:
        del holder[key]


def _pick(holder: Any, rng: random.Random) -> tuple[Any, Any]:
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        value = holder[key]
        if not value or not isinstance(value, dict | list) or rng.random() < 0.15:
            return holder, key
        holder = value
