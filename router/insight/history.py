"""Which earlier request last used each stretch of a prompt, and how much has been used since.

A request is a *visit*. It owns the marks of its prompt until later ones take them over, which they
do from the start. So it holds one stretch of tokens, and visits in order make an LRU stack.

Memory is fixed. Recent visits are all kept. Of those that outgrow a level, one in THINNING goes on
to the next, where it stands for the others: so reuse is exact nearby, and a sample far away.
"""

from array import array
from collections import OrderedDict
from itertools import count, groupby
from random import Random
from typing import Generic, TypeVar

import msgspec

from router.insight.stack import Stack

MAX_MARKS = 320_000  # about 100 bytes each
LEVEL_SHARES = (1 / 2, 1 / 6, 1 / 6, 1 / 12, 1 / 12)
THINNING = 4
_VISIT_MARKS = 6  # what a visit takes beside its marks
_MAX_THINNED = 8  # visits in one step, so that a lowered limit is reached gradually
_SHARDS = 256  # one dict would stop the loop for tens of milliseconds whenever it is rebuilt

Note = TypeVar("Note")


class Visit(msgspec.Struct, Generic[Note], gc=False, eq=False):
    serial: int
    marks: "array[int]"  # those that are still its own
    start: int  # in tokens, as far as later visits have taken it over
    stop: int  # with its reply
    note: Note
    level: int = 0

    @property
    def weight(self) -> int:
        return int(THINNING**self.level)


class History(Generic[Note]):
    def __init__(self, max_marks: int = MAX_MARKS) -> None:
        self.max_marks = max_marks
        self._owners: list[dict[int, Visit[Note]]] = [{} for _ in range(_SHARDS)]
        self._levels: list[OrderedDict[int, Visit[Note]]] = [OrderedDict() for _ in LEVEL_SHARES]
        self._used = [0] * len(LEVEL_SHARES)  # in marks
        self._stack = Stack()
        self._serials = count()
        self._random = Random(0)

    def find(self, marks: list[int]) -> list[tuple[Visit[Note], int, int]]:
        """The visits that own some of these marks, each with the range of them, in order."""
        shards, found, first = self._owners, [], 0
        for visit, run in groupby([shards[mark % _SHARDS].get(mark) for mark in marks]):
            stop = first + len(list(run))
            if visit is not None:
                found.append((visit, first, stop))
            first = stop
        return found

    def distance(self, visit: Visit[Note]) -> int:
        """The distinct tokens used since. An LRU cache of no more than that has lost it all."""
        return self._stack.above(visit.serial)

    def take_over(self, visit: Visit[Note], marks: int, stop: int) -> None:
        """For the visit that is about to be added: that many of the marks, and tokens to `stop`."""
        self._drop_marks(visit, marks)
        visit.start = max(visit.start, min(stop, visit.stop))
        if visit.start == visit.stop and not visit.marks:
            self._forget(visit)
        else:
            self._stack.resize(visit.serial, visit.weight * (visit.stop - visit.start))

    def add(self, marks: list[int], tokens: int, note: Note) -> None:
        visit, shards = Visit(next(self._serials), array("Q", marks), 0, tokens, note), self._owners
        for mark in marks:
            shards[mark % _SHARDS][mark] = visit
        self._stack.push(visit.serial, tokens)
        self._enter(visit)
        for level, share in enumerate(LEVEL_SHARES):
            for _ in range(_MAX_THINNED):
                if self._used[level] <= share * self.max_marks:
                    break
                self._thin(next(iter(self._levels[level].values())))

    def _enter(self, visit: Visit[Note]) -> None:
        self._levels[visit.level][visit.serial] = visit
        self._used[visit.level] += len(visit.marks) + _VISIT_MARKS

    def _leave(self, visit: Visit[Note]) -> None:
        del self._levels[visit.level][visit.serial]
        self._used[visit.level] -= len(visit.marks) + _VISIT_MARKS

    def _thin(self, visit: Visit[Note]) -> None:
        if visit.level + 1 == len(LEVEL_SHARES) or self._random.random() >= 1 / THINNING:
            self._forget(visit)
            return
        self._leave(visit)
        visit.level += 1
        self._enter(visit)
        self._stack.resize(visit.serial, visit.weight * (visit.stop - visit.start))

    def _forget(self, visit: Visit[Note]) -> None:
        self._drop_marks(visit, len(visit.marks))
        self._leave(visit)
        self._stack.remove(visit.serial)

    def _drop_marks(self, visit: Visit[Note], leading: int) -> None:
        shards, marks = self._owners, visit.marks
        for mark in marks[:leading]:
            shards[mark % _SHARDS].pop(mark, None)
        self._used[visit.level] -= min(leading, len(marks))
        visit.marks = marks[leading:]
