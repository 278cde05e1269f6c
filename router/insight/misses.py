"""Finds the prompts that would have hit, but for a small early change or for their salt.

Both tables have a fixed size. A digest has one slot, and stays until another takes it.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from router.protocol.sketch import PROBE_AT, WINDOW_BYTES, Part, Sketch

MIN_RESUMED_BYTES = 256
MAX_CHANGED_SHARE = 1 / 3  # of the stretch from a change to the end of what is known after it
ISOLATIONS = ("tenant", "adapter", "salt")
_PIECE_SLOTS, _MARK_SLOTS = 1 << 20, 1 << 19
_TAG_BITS = 12
_OWNER_BITS = _TAG_BITS * len(ISOLATIONS)


class Scope(NamedTuple):
    """Requests of two scopes share nothing in an engine's cache."""

    key: int
    owner: int  # a short tag for each of ISOLATIONS
    realm: int  # only scopes with the same one are compared

    @classmethod
    def of(
        cls, cache_group: str | None, adapter: str | None, salt: str | None, is_apart: bool = False
    ) -> "Scope":
        """A cache group that `is_apart` is compared with no other."""
        key = owner = 0
        for name in (cache_group, adapter, salt):
            own = xxh3_64_intdigest(name.encode(errors="replace")) if name else 0
            key = xxh3_64_intdigest(own.to_bytes(8), key)
            owner = owner << _TAG_BITS | own % (1 << _TAG_BITS)
        return cls(key, owner, cls.of(cache_group, None, None).key if is_apart else 0)


class Isolation:
    """The scope that last had each mark."""

    def __init__(self) -> None:
        self._slots = array("Q", [0]) * _MARK_SLOTS

    def note(self, marks: list[int], first: int, scope: Scope) -> tuple[int, int, str]:
        """For the marks from `first` on, which the history lacks.

        Returns how many this scope had all the same, how many another had, and how that differs.
        """
        slots, owner, own, stop, difference = self._slots, scope.owner, first, 0, 0
        for number, mark in enumerate(marks[first:], first + 1):
            mark ^= scope.realm
            entry = mark >> _OWNER_BITS << _OWNER_BITS | owner
            if not (unlike := slots[mark % _MARK_SLOTS] ^ entry):
                own = number
            elif unlike < 1 << _OWNER_BITS:
                stop, difference = number, unlike
            slots[mark % _MARK_SLOTS] = entry
        kind = ISOLATIONS[(_OWNER_BITS - max(1, difference.bit_length())) // _TAG_BITS]
        return own, stop, kind


class Changes:
    """The pieces of recent prompts, wherever in a prompt they stood. A scope sees only its own."""

    def __init__(self) -> None:
        self._slots = array("I", [0]) * _PIECE_SLOTS

    def note(self, sketch: Sketch, scope: Scope) -> None:
        pieces = sketch.probes.copy()
        for part in sketch.parts:
            pieces += part.digest, part.chain
            if part.endings:
                pieces += [digest for _, digest in part.endings]
        slots, key = self._slots, scope.key
        for piece in pieces:
            piece ^= key
            slots[piece % _PIECE_SLOTS] = piece >> 32

    def find(self, sketch: Sketch, fork: int, scope: Scope) -> tuple[Part, int] | None:
        """For a prompt that is new from `fork`: the part that changed, and how far it is known."""
        parts, key = sketch.parts, scope.key
        first = len(parts)
        while first and not self._has(parts[first - 1].chain ^ key):
            first -= 1
        if first == len(parts):
            return None
        at = fork = max(fork, parts[first].start)
        # The stretch ends where known bytes are furthest ahead of unknown ones.
        lead = best = stop = 0
        resumed = None
        for end, is_known in self._stretches(sketch, parts[first:], fork, key):
            if end <= at:
                continue
            if is_known and resumed is None:
                resumed = at
            if resumed is not None:
                lead += end - at if is_known else at - end
            if lead > best:
                best, stop = lead, end
            at = end
        if resumed is None or best < MIN_RESUMED_BYTES:
            return None
        return (parts[first], stop) if resumed - fork <= MAX_CHANGED_SHARE * (stop - fork) else None

    def _has(self, piece: int) -> bool:
        return self._slots[piece % _PIECE_SLOTS] == piece >> 32

    def _stretches(
        self, sketch: Sketch, parts: list[Part], fork: int, key: int
    ) -> Iterator[tuple[int, bool]]:
        """The end of each, and whether it is known."""
        has = self._has
        for part in parts:
            if has(part.digest ^ key):
                yield part.stop, True
                continue
            ending = next((length for length, one in part.endings if has(one ^ key)), 0)
            stop, is_known = part.stop - ending, False
            # A probe in the step of the fork may lie before the change.
            first = bisect_left(PROBE_AT, max(part.start, fork + 1))
            for number in range(first, bisect_left(PROBE_AT, stop - WINDOW_BYTES)):
                is_known = has(sketch.probes[number] ^ key)
                yield min(stop, (PROBE_AT[number] + PROBE_AT[number + 1]) // 2), is_known
            yield stop, is_known and ending > 0
            yield part.stop, True
