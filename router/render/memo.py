"""Recent layouts: whole for a repeated request, and in part for one that extends it."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from router.protocol.layout import Layout, Prompt
from router.protocol.outline import Outline

MAX_MEMO_BYTES = 128 << 20
_ENTRY_BYTES, _MARK_BYTES, _MEDIA_BYTES = 1024, 100, 256
# A dict whose keys turn over is rebuilt again and again. With all marks in one, that stops the loop
# for tens of milliseconds, and malloc keeps the old 20 MiB table beside the new one.
_SHARDS = 251


@dataclass(slots=True, eq=False)
class Entry:
    prompt: Prompt
    expires_at: float  # after which it is only an estimate
    digests: list[int]
    text_bytes: int
    media_at: list[int]
    size_bytes: int

    def tokens_before(self, text_bytes: int, items: int) -> int:
        """Interpolates between the places that are known: both ends, and each media item."""
        layout = self.prompt.layout
        media = layout.media
        start, stop = (0, 0), (self.text_bytes, len(layout))
        if len(media) == len(self.media_at):
            if items:
                start = self.media_at[items - 1], media[items - 1].offset + media[items - 1].length
            if items < len(media):
                stop = self.media_at[items], media[items].offset
        elif media and items < len(self.media_at):  # such as a video that became several items
            stop = self.media_at[0], media[0].offset
        share = min(1.0, (text_bytes - start[0]) / max(1, stop[0] - start[0]))
        return start[1] + int(share * (stop[1] - start[1]))


@dataclass(frozen=True, slots=True)
class Overlap:
    """The start that a request shares with a known one."""

    layout: Layout
    tokens: int
    text_bytes: int
    items: int
    is_whole: bool  # of the known request


class Memo:
    def __init__(self, max_bytes: int = MAX_MEMO_BYTES) -> None:
        self.size_bytes = 0
        self._max_bytes = max_bytes
        self._entries: OrderedDict[tuple[Hashable, int], Entry] = OrderedDict()
        # By group, shard and digest. The latest entry wins.
        self._marks: dict[Hashable, list[dict[int, Entry]]] = {}

    def get(self, group: Hashable, key: int, now: float) -> Prompt | None:
        entry = self._entries.get((group, key))
        if entry is None or entry.expires_at <= now:
            return None
        self._entries.move_to_end((group, key))
        return entry.prompt

    def overlap(self, group: Hashable, outline: Outline) -> Overlap | None:
        shards, digests = self._marks.get(group), outline.digests
        if shards is None:
            return None
        for mark in reversed(range(len(digests))):
            digest = digests[mark]
            if entry := shards[digest % _SHARDS].get(digest):
                layout = entry.prompt.layout
                text_bytes, items = outline.positions[mark]
                is_whole = mark + 1 == len(entry.digests)
                tokens = len(layout) if is_whole else entry.tokens_before(text_bytes, items)
                return Overlap(layout, tokens, text_bytes, items, is_whole)
        return None

    def put(
        self, group: Hashable, key: int, outline: Outline, layout: Layout, expires_at: float
    ) -> None:
        self.forget(group, key)
        # A batch's outline runs through all its prompts, while its layout is only one of them.
        digests = [] if layout.sibling_tokens else outline.digests
        # The index keeps its own spelling of the tokens with the layout.
        size = 2 * len(layout.tokens) + _ENTRY_BYTES
        size += _MARK_BYTES * len(digests) + _MEDIA_BYTES * len(outline.media_at)
        entry = Entry(
            Prompt.whole(layout), expires_at, digests, outline.text_bytes, outline.media_at, size
        )
        self._entries[group, key] = entry
        if group not in self._marks:
            self._marks[group] = [{} for _ in range(_SHARDS)]
        shards = self._marks[group]
        for digest in digests:
            shards[digest % _SHARDS][digest] = entry
        self.size_bytes += size
        while self.size_bytes > self._max_bytes:
            self.forget(*next(iter(self._entries)))

    def forget(self, group: Hashable, key: int) -> None:
        if entry := self._entries.pop((group, key), None):
            self.size_bytes -= entry.size_bytes
            shards = self._marks[group]
            for digest in entry.digests:
                marks = shards[digest % _SHARDS]
                if marks.get(digest) is entry:
                    del marks[digest]
                    if not marks:
                        marks.clear()  # frees the table, since its group may have left for good
