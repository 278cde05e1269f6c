"""Former values, so that the index can tell what it held when a recent request was sent."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec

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


class _Change(msgspec.Struct, gc=False):
    moment: int
    former: Any
    earlier: int  # the number of the change before it to the same key, or 0


class _Generation:
    def __init__(self) -> None:
        self.changes: dict[int, _Change] = {}  # the garbage collector would walk a list
        self.latest: dict[Hashable, int] = {}


class ChangeLog(Generic[V]):
    """Holds at most `size` changes. The older half is given up when the newer is full."""

    def __init__(self, clock: Clock, size: int) -> None:
        self.clock = clock
        self._size = size
        self._older, self._newer = _Generation(), _Generation()
        self._stale = _Generation()  # freed by one change at a time
        self._turned = self._forgotten = 0
        self.changed_at = 0

    def note(self, key: Hashable, former: V) -> None:
        if not (moment := self.clock.moment):
            return
        self.changed_at, newer = moment, self._newer
        number = len(newer.changes) + 1
        newer.changes[number] = _Change(moment, former, newer.latest.get(key, 0))
        newer.latest[key] = number
        if (stale := self._stale).changes:
            stale.changes.popitem()
            if stale.latest:
                stale.latest.popitem()
        if 2 * number >= self._size:
            self._stale, self._older, self._newer = self._older, newer, _Generation()
            self._forgotten, self._turned = self._turned, moment

    def since(self, moment: int, key: Hashable) -> list[V]:
        """The values that changes since then have replaced, newest first. Raises ForgottenError."""
        if moment <= self._forgotten:
            raise ForgottenError
        formers = []
        for generation in (self._newer, self._older):
            number = generation.latest.get(key, 0)
            while number and (change := generation.changes[number]).moment >= moment:
                formers.append(change.former)
                number = change.earlier
        return formers
