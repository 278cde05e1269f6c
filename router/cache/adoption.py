"""Pairs the prompts that were sent to an engine with its orphans."""

from collections.abc import Callable, Iterator

from router.cache.orphans import Link, Orphan, Orphanage
from router.protocol.prompt import Layout

MAX_SENT_LAYOUTS = 64
# Pairs of an orphan and a sent layout that one batch may try.
MAX_TRIES = 2048

Adoption = tuple[Layout, Link]


class SentPrompts:
    """Those whose stores may still arrive."""

    def __init__(self, is_announced: Callable[[Layout, int], bool]) -> None:
        self._is_announced = is_announced
        self._until_s: dict[Layout, float] = {}

    def __len__(self) -> int:
        return len(self._until_s)

    def add(
        self, layout: Layout, sent_s: float, until_s: float, orphans: Orphanage
    ) -> Adoption | None:
        self._until_s[layout] = until_s
        if len(self._until_s) > MAX_SENT_LAYOUTS:
            del self._until_s[min(self._until_s, key=self._until_s.__getitem__)]
        pairs = [(layout, orphan) for orphan in orphans.stored_between(sent_s, until_s)]
        return self._best(pairs, orphans)

    def discard(self, layout: Layout) -> None:
        self._until_s.pop(layout, None)

    def expire(self, now: float) -> None:
        self._until_s = {layout: at for layout, at in self._until_s.items() if at >= now}

    def offer(self, new: list[Orphan], orphans: Orphanage) -> Iterator[Adoption]:
        # A step's prefills follow its decodes, and are the better evidence.
        for orphan in new[-MAX_TRIES // max(1, len(self)) :]:
            if adoption := self._best([(layout, orphan) for layout in self._until_s], orphans):
                yield adoption

    def _best(self, pairs: list[tuple[Layout, Orphan]], orphans: Orphanage) -> Adoption | None:
        """Engines serve in order, so the first that fits wins. A weak link must have no rival."""
        weak: set[Adoption] = set()
        for layout, orphan in pairs:
            link = orphans.link_at_end(orphan, layout)
            if link is None or (link.weak and len(weak) > 1):
                continue
            # A hash that an event gave is final. An adopted one yields to later evidence.
            if self._is_announced(layout, link.blocks):
                continue
            if not link.weak:
                return layout, link
            weak.add((layout, link))
        return weak.pop() if len(weak) == 1 else None
