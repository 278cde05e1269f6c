"""Former values, so that the index can tell what it held when a recent request was sent."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

# Of one table. A busy engine changes its blocks about a thousand times a second.
MAX_CHANGES = 8192

V = TypeVar("V")


@dataclass(slots=True)
class Clock:
    moment: int = 0

    def mark(self) -> int:
        """Every change from now on comes after the moment that this returns."""
        self.moment += 1
        return self.moment


class ForgottenError(Exception):
    """The moment is too far back."""


class Changes(Generic[V]):
    """In two generations, of which the older is dropped when the newer is full."""

    __slots__ = ("_count", "_forgotten", "_newer", "_older", "_turned", "clock")

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self._older: dict[Hashable, list[tuple[int, V]]] = {}
        self._newer: dict[Hashable, list[tuple[int, V]]] = {}
        self._count = self._turned = self._forgotten = 0

    def note(self, key: Hashable, former: V) -> None:
        if not (moment := self.clock.moment):
            return
        self._newer.setdefault(key, []).append((moment, former))
        self._count += 1
        if 2 * self._count >= MAX_CHANGES:
            self._older, self._newer, self._count = self._newer, {}, 0
            self._forgotten, self._turned = self._turned, moment

    def value_at(self, moment: int, key: Hashable, present: V) -> V:
        """Raises ForgottenError."""
        if moment <= self._forgotten:
            raise ForgottenError
        for generation in (self._older, self._newer):
            for changed_at, former in generation.get(key, ()):
                if changed_at >= moment:
                    return former
        return present
