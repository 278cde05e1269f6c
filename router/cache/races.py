"""Requests whose blocks the events have yet to show, and which may so change each other's hit."""

import math
from collections import OrderedDict
from dataclasses import dataclass

from router.cache.keys import Geometry, layout_key
from router.protocol.prompt import TOKEN_BYTES, Prompt

# Events leave the engine from another thread, and may trail the reply that they belong to.
EVENT_TRAIL_S = 1.0
MAX_WRITERS = 64


@dataclass(slots=True, eq=False)
class Writer:
    """A request that may store blocks."""

    prompt: Prompt
    sent_s: float
    done_s: float = math.inf  # with its prompt, or for good
    is_computed: bool = False
    is_raced: bool = False  # its hit hangs on the order in which the engine takes requests

    def may_store(self, key: bytes, blocks: int, geometry: Geometry) -> bool:
        """Whether its prompt has, or may have, the leading `blocks` of `key`."""
        prompt = self.prompt
        # Where an estimate leaves its borrowed layout is interpolated, and may be too far on.
        sure_tokens = prompt.known_tokens if prompt.exact else prompt.known_tokens // 2
        known = min(blocks, geometry.full_blocks(sure_tokens))
        if known < blocks and prompt.exact:
            return False
        start = memoryview(key)[: known * geometry.block_tokens * TOKEN_BYTES]
        return not known or layout_key(prompt.layout, geometry).startswith(start)


class Writers:
    """One engine's, oldest first."""

    def __init__(self) -> None:
        self.heard_until_s = -math.inf  # the events of what was done by then are in
        self._open: OrderedDict[Writer, list[Writer]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._open)

    def current(self, now: float) -> tuple[Writer, ...]:
        self.expire(now)
        return tuple(self._open)

    def add(self, writer: Writer) -> list[Writer]:
        """Returns a list that gains the later ones which may overtake it, up to MAX_WRITERS."""
        for other, later in self._open.items():
            if other.done_s == math.inf and len(later) < MAX_WRITERS:
                later.append(writer)
        later = self._open[writer] = []
        if len(self._open) > MAX_WRITERS:
            oldest, _ = self._open.popitem(last=False)
            oldest.is_raced |= oldest.done_s == math.inf
        return later

    def note_announced(self, writer: Writer) -> None:
        """Events come in order, so those of what was done before it was sent are in too."""
        self._open.pop(writer, None)
        self.heard_until_s = max(self.heard_until_s, writer.sent_s)

    def expire(self, now: float) -> None:
        self.heard_until_s = max(self.heard_until_s, now - EVENT_TRAIL_S)
        while self._open and next(iter(self._open)).done_s <= self.heard_until_s:
            self._open.popitem(last=False)
