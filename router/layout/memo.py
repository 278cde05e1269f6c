"""Recent layouts: whole for a repeated request, and in part for one that extends it.

What they do not cover is estimated from the averages of earlier renders.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import compress, count, repeat
from operator import contains, mod, setitem

import msgspec

from router.protocol.prompt import TOKEN_BYTES, Layout, Outline, Prompt

# Bytes: about 16 million tokens, or the caches of some forty GPUs.
MAX_MEMO_BYTES = 128 << 20
MAX_UNRENDERED = 1 << 17  # requests: about a minute of a saturated router's, in 12 MB
# What the objects of an entry, a mark and a media item take beside the tokens.
_ENTRY_BYTES, _MARK_BYTES, _MEDIA_BYTES = 1024, 100, 256
# A dict whose keys turn over is rebuilt again and again. With all marks in one, that stops the loop
# for tens of milliseconds, and malloc keeps the old 20 MiB table beside the new one.
_SHARDS = 251
# The weight of each render in an average, so that it follows about the last ten.
_RATE = 0.1
# The same for a gain. Missing a hit costs a whole prefill, so one is believed at once.
_GAIN_RISE, _GAIN_FALL = 0.3, 0.03
# A text render's time is a fixed part, and as much again for this many bytes.
_TEXT_BYTES_PER_UNIT = 8192
# Bytes of text below which a prompt is mostly template, and says nothing of the text's density.
_MIN_TYPICAL_BYTES = 256


class Entry(msgspec.Struct, eq=False):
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


class Overlap(msgspec.Struct, frozen=True):
    """The start that a request shares with a known one."""

    layout: Layout
    tokens: int
    text_bytes: int
    items: int
    marks: int
    is_whole: bool  # of the known request


class Memo:
    def __init__(self, max_bytes: int = MAX_MEMO_BYTES) -> None:
        self.size_bytes = 0
        self._max_bytes = max_bytes
        self._entries: OrderedDict[tuple[Hashable, int], Entry] = OrderedDict()
        # By group, shard and digest. The latest entry wins.
        self._marks: dict[Hashable, list[dict[int, Entry]]] = {}
        self._makers: dict[Hashable, frozenset[str]] = {}

    def expect(self, group: Hashable, fingerprints: frozenset[str]) -> None:
        """Forgets a group's layouts once any fingerprint of their renderers is no longer in use."""
        if fingerprints:
            if not self._makers.get(group, fingerprints) <= fingerprints:
                for name in [name for name in self._entries if name[0] == group]:
                    self.forget(*name)
            self._makers[group] = fingerprints

    def get(self, group: Hashable, key: int, now: float) -> Prompt | None:
        entry = self._entries.get((group, key))
        if entry is None or entry.expires_at <= now:
            return None
        self._entries.move_to_end((group, key))
        return entry.prompt

    def overlap(self, group: Hashable, outline: Outline) -> Overlap | None:
        if group not in self._marks:
            return None
        digests, backwards = outline.digests, outline.digests[::-1]
        are_known = map(contains, self._shards(group, backwards), backwards)
        if (mark := next(compress(count(len(digests) - 1, -1), are_known), None)) is None:
            return None
        entry = self._marks[group][digests[mark] % _SHARDS][digests[mark]]
        layout, (text_bytes, items) = entry.prompt.layout, outline.positions[mark]
        is_whole = mark + 1 == len(entry.digests)
        tokens = len(layout) if is_whole else entry.tokens_before(text_bytes, items)
        return Overlap(layout, tokens, text_bytes, items, mark + 1, is_whole)

    def put(
        self, group: Hashable, key: int, outline: Outline, layout: Layout, expires_at: float
    ) -> None:
        self.forget(group, key)
        # A batch's outline runs through all its prompts, while its layout is only one of them.
        digests = [] if layout.sibling_tokens else outline.digests
        size = _MARK_BYTES * len(digests) + _MEDIA_BYTES * len(outline.media_at)
        for one in (layout, *layout.siblings):
            size += 2 * len(one.tokens) + _ENTRY_BYTES  # the index keeps its own spelling there
        entry = Entry(
            Prompt.whole(layout), expires_at, digests, outline.text_bytes, outline.media_at, size
        )
        self._entries[group, key] = entry
        if group not in self._marks:
            self._marks[group] = [{} for _ in range(_SHARDS)]
        shards = self._shards(group, digests)
        deque(map(setitem, shards, digests, repeat(entry)), maxlen=0)  # a loop that runs in C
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

    def _shards(self, group: Hashable, digests: list[int]) -> Iterator[dict[int, Entry]]:
        return map(self._marks[group].__getitem__, map(mod, digests, repeat(_SHARDS)))


class Unrendered:
    """Recent requests that went without a render, each by a mark halfway through its new part."""

    def __init__(self) -> None:
        self._older: set[int] = set()
        self._newer: set[int] = set()

    def add(self, outline: Outline, overlap: Overlap | None) -> None:
        middle = (len(outline.digests) + (overlap.marks if overlap else 0)) // 2
        self._newer.update(outline.digests[middle : middle + 1])
        if 2 * len(self._newer) >= MAX_UNRENDERED:
            self._older, self._newer = self._newer, set()

    def is_followed(self, outline: Outline, overlap: Overlap | None) -> bool:
        """Whether a request has such a mark, beyond what is known of it."""
        digests = outline.digests[overlap.marks :] if overlap else outline.digests
        return not (self._newer.isdisjoint(digests) and self._older.isdisjoint(digests))


@dataclass(slots=True)
class Averages:
    """Of one group's traffic."""

    tokens_per_byte: float = 0.25
    tokens_per_item: float = 1000.0
    # The share of a prompt's unknown part that a render finds in some cache, by source. That of an
    # extension rises when conversations behind a known system prompt come here midway: from
    # another replica, or after a restart.
    gains: dict[str, float] = field(default_factory=lambda: {"skipped": 1.0, "extension": 0.0})
    unit_s: dict[bool, float] = field(default_factory=dict)  # by whether a render has media

    def guess(self, outline: Outline, overlap: Overlap | None, request_key: int = 0) -> Prompt:
        text_bytes, items = outline.text_bytes, len(outline.media_at)
        if overlap:
            text_bytes, items = text_bytes - overlap.text_bytes, items - overlap.items
        rest = max(1, int(text_bytes * self.tokens_per_byte + items * self.tokens_per_item))
        if not overlap:
            return Prompt.unknown(rest)
        return Prompt(overlap.layout, overlap.tokens, overlap.tokens + rest, False, request_key)

    def render_seconds(self, outline: Outline) -> float:
        """0 until it has been measured, so that it gets measured."""
        return self.unit_s.get(bool(outline.media_at), 0.0) * _units(outline)

    def learn(self, outline: Outline, layout: Layout, seconds: float) -> None:
        items, unit_s = len(outline.media_at), seconds / _units(outline)
        # It falls by halves, since a cold server is slow, and rises slowly, since bursts queue.
        usual_s = self.unit_s.get(items > 0, unit_s)
        self.unit_s[items > 0] = usual_s + (unit_s - usual_s) * (_RATE if unit_s > usual_s else 0.5)
        media_tokens = sum(item.length for item in layout.media) if layout.media else 0
        if items:
            self.tokens_per_item += _RATE * (media_tokens / items - self.tokens_per_item)
        if outline.text_bytes >= _MIN_TYPICAL_BYTES:
            density = (len(layout) + layout.sibling_tokens - media_tokens) / outline.text_bytes
            self.tokens_per_byte += _RATE * (density - self.tokens_per_byte)

    def learn_gain(self, source: str, share: float) -> None:
        change = share - self.gains[source]
        self.gains[source] += change * (_GAIN_RISE if change > 0 else _GAIN_FALL)


def _units(outline: Outline) -> float:
    return len(outline.media_at) or 1 + outline.text_bytes / _TEXT_BYTES_PER_UNIT


def shared_tokens(first: Layout, second: Layout) -> int:
    same, differs = 0, min(len(first), len(second)) + 1
    while differs - same > 1:
        middle = (same + differs) // 2
        start = same * TOKEN_BYTES
        if second.tokens.startswith(first.tokens[start : middle * TOKEN_BYTES], start):
            same = middle
        else:
            differs = middle
    return same
