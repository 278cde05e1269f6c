"""What is known of a prompt: its layout, which takes an engine, and its outline, which does not.

A layout is all that a prefix cache sees: token ids, media, salt and adapter. An outline is a series
of marks along the request's JSON, by which a request that extends it is recognised. A mark is a
digest of everything before it. There is one after each message, content part and media item, and
more inside long texts, at places that depend only on what precedes them. It is the same whatever
the order of keys, and whether a text stands alone or in a part.
"""

import re
import struct
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, repeat
from itertools import count as count_from
from operator import xor
from typing import Any, NamedTuple

import msgspec
import xxhash
from cachetools import LRUCache

from router.protocol.errors import ApiError
from router.protocol.jsontext import Fields, is_set, object_of, opens_with, split_list, split_object

TOKEN_BYTES = 4
MEDIA_KEYS = frozenset(
    {"input_audio"} | {f"{m}_{f}" for m in ("image", "video", "audio") for f in ("url", "embeds")}
)
PART_LIST_KEYS = ("content", "output")
MAY_BE_MEDIA = MEDIA_KEYS | {"source"}  # the latter of an image in Messages

_MIN_STEP_BYTES = 128
_STEPS_PER_TEXT = 32
_EVEN_STEPS_BYTES = _MIN_STEP_BYTES * _STEPS_PER_TEXT
_MAX_MARKS = 4096
_MAX_PART_DEPTH = 4
_SCHEME_WITHIN_BYTES = 4096
_REMOTE = re.compile(rb'"\s*(?:https?|file):', re.IGNORECASE)
# Claude Code puts a hash in this system block, and vLLM drops the block.
BILLING = b'"x-anthropic-billing-header'
_IMAGE = msgspec.Raw(b'"image"')
_SPLIT_AT_ONCE_BYTES = 1 << 15
# Clients add, move or drop these between turns, and no template reads them.
NOT_IN_PROMPT = frozenset({"type", "cache_control", "id", "status", "annotations", "citations"})
NOT_IN_PROMPT |= {"logprobs", "signature"}
_LONG_VALUE_BYTES = 1024
_MAX_SORTED_BYTES = 1 << 18  # parsing takes up to 30 times as much

_split_parts = msgspec.json.Decoder(list[Fields | str]).decode
_unordered: LRUCache[int, int] = LRUCache(4096)  # for long values
_tools: LRUCache[int, tuple[int, int]] = LRUCache(4096)
_OPENS_PARTS = re.compile(rb'\[\s*["{]').match
_OPENS_MESSAGES = re.compile(rb"\[\s*\{").match
_MIN_RESUMED_BYTES, _MIN_RESUMED_MESSAGES = 1024, 3  # less is outlined sooner than it is kept
_MAX_NEW_MESSAGES = 64  # by which a turn may follow the last one that is known
_MAX_KEPT_MARKS = 1 << 18  # at most 30 MB, and far less where turns share them


class _Checkpoint(NamedTuple):
    """An outliner's state after some messages, with what they added to each of its lists."""

    hash: xxhash.xxh3_64
    text_bytes: int
    marked: tuple[int, int]
    added: list[tuple[Any, ...]]  # which the garbage collector soon stops walking


# By a digest of the messages' bytes and of all that came before, which has the caller's secret.
_checkpoints: LRUCache[int, _Checkpoint] = LRUCache(
    _MAX_KEPT_MARKS, lambda one: min(_MAX_KEPT_MARKS, 16 + sum(map(len, one.added)))
)


def pack_tokens(token_ids: Sequence[int]) -> bytes:
    """Raises struct.error for an id that does not fit."""
    if isinstance(token_ids, array) and token_ids.typecode == "I":
        return token_ids.tobytes()
    packed = array("I")
    try:
        # A third faster than struct.pack, or than the constructor.
        packed.fromlist(token_ids if type(token_ids) is list else list(token_ids))
    except (OverflowError, TypeError) as error:
        raise struct.error(error) from None
    return packed.tobytes()


class MediaItem(msgspec.Struct, frozen=True, gc=False):
    identifier: str
    offset: int
    length: int


@dataclass(slots=True, eq=False)
class Layout:
    tokens: bytes
    media: tuple[MediaItem, ...] = ()  # by offset
    salt: str | None = None
    adapter: str | None = None
    reads_cache: bool = True
    # A batch of prompts is represented by its longest; this counts the tokens of the others.
    sibling_tokens: int = 0
    siblings: tuple["Layout", ...] = ()  # a sample of those
    is_content: bool = False  # its tokens only stand for the request's content
    # The index's spelling of this layout, by block geometry. See cache/tree.py.
    keys: dict[tuple[int, int], bytes] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.tokens) // TOKEN_BYTES


class Prompt(msgspec.Struct, frozen=True, gc=False):
    """What is known of a request: it starts with the first `known_tokens` of `layout`."""

    layout: Layout
    known_tokens: int
    total_tokens: int
    exact: bool
    request_key: int = 0  # of an estimate, whose layout is another request's

    @classmethod
    def whole(cls, layout: Layout) -> "Prompt":
        length = len(layout.tokens) // TOKEN_BYTES
        return cls(layout, length, length + layout.sibling_tokens, not layout.sibling_tokens)

    @classmethod
    def unknown(cls, estimated_tokens: int) -> "Prompt":
        return cls(_EMPTY, 0, estimated_tokens, False)


_EMPTY = Layout(b"")


class Outline(msgspec.Struct):
    digests: list[int] = []
    positions: list[tuple[int, int]] = []  # text bytes, media items
    text_bytes: int = 0
    media_at: list[int] = []  # the text bytes before each item
    media_digests: list[int] = []
    media_urls: list[int] = []  # digests of those that a server fetches


def outline_of(values: list[msgspec.Raw], seed: int, leading_bytes: int) -> Outline:
    """`seed` and `leading_bytes` stand for what a template puts first, such as tools."""
    outliner = _Outliner(seed, leading_bytes)
    if leading_bytes >= _MIN_STEP_BYTES:
        outliner.mark()
    for value in values:
        outliner.add(value, 0)
        outliner.mark()
    return outliner.outline


def unordered_digest(value: msgspec.Raw) -> int:
    """Equal for values that differ only in spacing and in the order of keys."""
    digest = xxhash.xxh3_64_intdigest(memoryview(value))
    if len(value) > _MAX_SORTED_BYTES or memoryview(value)[0] not in b"{[":
        return digest
    if len(value) > _LONG_VALUE_BYTES and digest in _unordered:
        return _unordered[digest]
    try:
        found = xxhash.xxh3_64_intdigest(
            msgspec.json.encode(msgspec.json.decode(value), order="sorted")
        )
    except (ValueError, RecursionError):
        return digest
    if len(value) > _LONG_VALUE_BYTES:
        _unordered[digest] = found
    return found


def digest_tools(value: msgspec.Raw) -> tuple[int, int]:
    """An unordered digest and a size, of the tools that are not deferred.

    An agent adds a deferred tool when the model asks for it. A template that knows of deferring
    shows it in that turn, so the conversation before it is still cached.
    """
    digest = xxhash.xxh3_64_intdigest(memoryview(value))
    if len(value) > _MAX_SORTED_BYTES or not opens_with(value, b"["):
        return digest, len(value)
    if found := _tools.get(digest):
        return found
    try:
        tools = msgspec.json.decode(value)
        listed = [one for one in tools if not (type(one) is dict and one.get("defer_loading"))]
        text = msgspec.json.encode(listed, order="sorted")
    except (ValueError, RecursionError):
        return digest, len(value)
    found = _tools[digest] = xxhash.xxh3_64_intdigest(text), len(text)
    return found


def _parts_of(value: msgspec.Raw) -> Iterable[Fields | str | msgspec.Raw]:
    """A long list's are split one at a time. Raises ApiError or ValueError."""
    if len(value) <= _SPLIT_AT_ONCE_BYTES:
        return _split_parts(value)
    items = split_list(value)
    return (split_object(one) if opens_with(one, b"{") else one for one in items)


def is_media(part: Fields) -> bool:
    """A client that dumps its models sends every key, with null in those that it does not use."""
    if "source" in part and "type" in part and part["type"] == _IMAGE:
        return True
    keys = MEDIA_KEYS.intersection(part)
    return any(is_set(part, key) or is_set(part, "uuid") for key in keys)


class _Outliner:
    def __init__(self, seed: int, leading_bytes: int) -> None:
        self.outline = Outline(text_bytes=leading_bytes)
        self._hash = xxhash.xxh3_64(seed=seed)
        self._marked = (0, 0)

    def mark(self) -> None:
        outline = self.outline
        position = outline.text_bytes, len(outline.media_at)
        if position != self._marked and len(outline.digests) < _MAX_MARKS:
            self._marked = position
            outline.digests.append(self._hash.intdigest())
            outline.positions.append(position)

    def add(self, value: msgspec.Raw, depth: int) -> None:
        if depth > _MAX_PART_DEPTH or not _OPENS_PARTS(value):
            self._add_text(memoryview(value))
            return
        try:
            if not depth and len(value) >= _MIN_RESUMED_BYTES and _OPENS_MESSAGES(value):
                self._add_messages(split_list(value))
            else:
                for part in _parts_of(value):
                    self._add_item(part, depth)
        except (ApiError, ValueError, RecursionError):  # it costs affinity, not the answer
            self._add_text(memoryview(value))

    def _add_messages(self, messages: list[msgspec.Raw]) -> None:
        """Resumes after an earlier turn, so that its messages cost only a pass over their bytes."""
        outline, count, done = self.outline, len(messages), 0
        lists: list[list[Any]] = [outline.digests, outline.positions, outline.media_at]
        lists += outline.media_digests, outline.media_urls
        starts, keys = list(map(len, lists)), []
        if count >= _MIN_RESUMED_MESSAGES:
            seed = hash((self._hash.intdigest(), outline.text_bytes, self._marked, *starts))
            # Each has its place as a seed, so that their order counts.
            digests = map(xxhash.xxh3_64_intdigest, messages, count_from(seed % 2**63))
            keys = list(accumulate(digests, xor, initial=0))
            ends = range(count, max(0, count - _MAX_NEW_MESSAGES), -1)
            done = next((end for end in ends if keys[end] in _checkpoints), 0)
        if done:
            state, outline.text_bytes, self._marked, added = _checkpoints[keys[done]]
            self._hash = state.copy()
            for own, its in zip(lists, added, strict=True):
                own += its
        for end, message in enumerate(messages[done:], done + 1):
            self._add_item(split_object(message) if opens_with(message, b"{") else message, 0)
            # Some clients move a mark for caching from the last two messages at each turn.
            if keys and end in (count - 2, count):
                added = [tuple(own[start:]) for own, start in zip(lists, starts, strict=True)]
                state, size = self._hash.copy(), outline.text_bytes
                _checkpoints[keys[end]] = _Checkpoint(state, size, self._marked, added)

    def _add_item(self, part: Fields | str | msgspec.Raw, depth: int) -> None:
        if not isinstance(part, dict):
            self._add_text(memoryview(part.encode() if isinstance(part, str) else part))
        elif not MAY_BE_MEDIA.isdisjoint(part) and is_media(part):
            self._add_media(part)
        elif "text" not in part or memoryview(part["text"])[: len(BILLING)] != BILLING:
            self._add_part(part, depth)
        self.mark()

    def _add_part(self, part: Fields, depth: int) -> None:
        for key in sorted(part.keys() - NOT_IN_PROMPT):
            text = memoryview(value := part[key])
            if key in PART_LIST_KEYS and is_set(part, key):
                self.add(value, depth + 1)
                self.mark()
            elif text[0] in b"{[" and len(text) > 2:
                self._hash.update(unordered_digest(value).to_bytes(8))
                self.outline.text_bytes += len(text)
            elif text[0] not in b"{[n":
                self._add_text(text)

    def _add_media(self, part: Fields) -> None:
        """Its name is its identity, if it has one, since that may later come alone."""
        outline, digest = self.outline, 0
        for key in MAY_BE_MEDIA.intersection(part):
            inner = object_of(part, key)
            for value in [inner[x] for x in ("url", "data") if is_set(inner, x)] or [part[key]]:
                own = xxhash.xxh3_64_intdigest(source := memoryview(value))
                digest ^= own if is_set(part, key) else 0
                if _REMOTE.match(source[:_SCHEME_WITHIN_BYTES]):
                    outline.media_urls.append(own)
        if is_set(part, "uuid"):
            digest = xxhash.xxh3_64_intdigest(memoryview(part["uuid"]))
        outline.media_at.append(outline.text_bytes)
        outline.media_digests.append(digest)
        self._hash.update(digest.to_bytes(8))

    def _add_text(self, text: memoryview) -> None:
        outline, update, start = self.outline, self._hash.update, 0
        if len(text) > _MIN_STEP_BYTES:
            # `mark` is spelled out, as most marks are made here.
            digests, digest, at = outline.digests, self._hash.intdigest, outline.text_bytes
            places = _steps(at, at + len(text))[: _MAX_MARKS - len(digests)]
            for place in places:
                update(text[start : place - at])
                start = place - at
                digests.append(digest())
            outline.positions += zip(places, repeat(len(outline.media_at)))
            self._marked = outline.positions[-1] if places else self._marked
        update(text[start:])
        outline.text_bytes += len(text)


def _steps(at: int, stop: int) -> list[int]:
    """The places for marks between two: evenly spaced at first, and then ever further apart."""
    even = range(at, min(stop, _EVEN_STEPS_BYTES + _MIN_STEP_BYTES + 1), _MIN_STEP_BYTES)[1:]
    places, at = list(even), even[-1] if even else at
    while at > _EVEN_STEPS_BYTES and (at := at + at // _STEPS_PER_TEXT) < stop:
        places.append(at)
    return places
