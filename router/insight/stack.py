"""An LRU stack of sizes, which tells how much has been used since an entry was."""

from bisect import bisect_left, bisect_right

PAGE_ENTRIES = 128


class Stack:
    """Entries have rising serial numbers. Pages keep every step short, however many there are."""

    def __init__(self) -> None:
        self._firsts: list[int] = []  # of each page: no serial in it is lower
        self._serials: list[list[int]] = []
        self._sizes: list[list[int]] = []
        self._totals: list[int] = []

    def push(self, serial: int, size: int) -> None:
        if not self._firsts or len(self._serials[-1]) >= PAGE_ENTRIES:
            self._firsts.append(serial)
            self._serials.append([])
            self._sizes.append([])
            self._totals.append(0)
        self._serials[-1].append(serial)
        self._sizes[-1].append(size)
        self._totals[-1] += size

    def above(self, serial: int) -> int:
        page, at = self._find(serial)
        return sum(self._sizes[page][at + 1 :]) + sum(self._totals[page + 1 :])

    def resize(self, serial: int, size: int) -> None:
        page, at = self._find(serial)
        self._totals[page] += size - self._sizes[page][at]
        self._sizes[page][at] = size

    def remove(self, serial: int) -> None:
        page, at = self._find(serial)
        serials, sizes, totals = self._serials, self._sizes, self._totals
        del serials[page][at]
        totals[page] -= sizes[page].pop(at)
        for first in (page, page - 1):
            is_pair = 0 <= first < len(totals) - 1
            if is_pair and len(serials[first]) + len(serials[first + 1]) <= PAGE_ENTRIES:
                serials[first].extend(serials.pop(first + 1))
                sizes[first].extend(sizes.pop(first + 1))
                totals[first] += totals.pop(first + 1)
                del self._firsts[first + 1]

    def _find(self, serial: int) -> tuple[int, int]:
        page = bisect_right(self._firsts, serial) - 1
        return page, bisect_left(self._serials[page], serial)
