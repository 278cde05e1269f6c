"""Which media the vision encoder need not see again. No I/O."""

from collections import Counter, OrderedDict

from router.tools.engine.prompt import Media


class EncoderCache:
    """Sized in tokens. Idle entries go in order of release, and only when room is needed."""

    def __init__(self, capacity: int) -> None:
        self._blank = capacity
        self._unheld = capacity
        self._users: Counter[Media] = Counter()
        self._idle: OrderedDict[Media, None] = OrderedDict()

    def __contains__(self, item: Media) -> bool:
        return item in self._users or item in self._idle

    def has_room_for(self, item: Media) -> bool:
        return item.length <= self._unheld

    def hold(self, item: Media) -> list[Media]:
        """Returns what was evicted to make room."""
        evicted = []
        if item not in self:
            while self._blank < item.length:
                evicted.append(self._idle.popitem(last=False)[0])
                self._blank += evicted[-1].length
            self._blank -= item.length
        if item not in self._users:
            self._idle.pop(item, None)
            self._unheld -= item.length
        self._users[item] += 1
        return evicted

    def release(self, item: Media) -> None:
        self._users[item] -= 1
        if not self._users[item]:
            del self._users[item]
            self._idle[item] = None
            self._unheld += item.length
