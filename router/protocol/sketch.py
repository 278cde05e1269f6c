"""Digests of a prompt, from which later prompts can be told to repeat it, wholly or in places.

The prompt is flattened into one text, much as a chat template would. A sketch keeps none of it:

    marks    a digest of everything before each of MARK_AT, and before the end
    parts    for each message or tool: a digest of it, of its ending, and of all up to its end
    probes   a digest of a short window near each of PROBE_AT, which a small shift does not change

It needs no engine, and knows neither caller nor salt.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, count, pairwise
from operator import xor
from random import Random

import msgspec
from msgspec import Raw
from xxhash import xxh3_64_intdigest as digest

from router.protocol.apis import APIS, COMPLETIONS
from router.protocol.errors import ApiError
from router.protocol.jsontext import Fields, is_set, opens_with, split_list, split_object
from router.protocol.prompt import (
    BILLING,
    MAY_BE_MEDIA,
    NOT_IN_PROMPT,
    PART_LIST_KEYS,
    TOKEN_BYTES,
    is_media,
)

BYTES_PER_TOKEN = TOKEN_BYTES  # of token ids, and about that of English
MEDIA_BYTES = 2048  # which stand for an item, whatever its size
WINDOW_BYTES = 64
MAX_BYTES = 1 << 23  # beyond any context
MAX_PARTS = 1024
_MAX_DEPTH = 4
_MAX_LISTED = 4096  # of the parts of one message
_ENDINGS, _MIN_ENDING_BYTES = 3, 256
_SEARCH_BYTES = 256

# In the order of most templates. None is a message, but each can change the start of a prompt.
_OPTIONS = ("chat_template", "chat_template_kwargs", "reasoning_effort")
_SYSTEM_FIELDS = ("system", "instructions")
_ROLES = {
    b'"%s"' % one.encode(): one for one in ("system", "developer", "user", "assistant", "tool")
}
_SKIPPED = NOT_IN_PROMPT | {"role"}
_TEMPLATE = b"\n" * 12  # what a template adds to a message
KINDS = ("options", "system", "tools", "first_message", "history")


def _places(per_doubling: int, least: int, most: int) -> list[int]:
    """Further apart with depth, so that the error is a share of a prefix."""
    places = [least]
    while (last := places[-1]) < MAX_BYTES:
        places.append(last + min(most, max(least, (1 << last.bit_length() - 1) // per_doubling)))
    return places


MARK_AT = _places(16, 16 * BYTES_PER_TOKEN, 512 * BYTES_PER_TOKEN)
PROBE_AT = _places(8, 2 * WINDOW_BYTES, MAX_BYTES)
_STEPS = [slice(*ends) for ends in pairwise([0, *MARK_AT])]


def _anchor(length: int) -> re.Pattern[bytes]:
    """Each byte must be in a random half of all bytes, or be one that fills words and token ids."""
    halves = (Random(seed).sample(range(256), 128) for seed in range(length))
    return re.compile(b"".join(b"[\0 %s]" % re.escape(bytes(half)) for half in halves))


# The first matches at about one place in 50 of prose. The other is for text of few characters.
_find_anchor, _find_any_anchor = _anchor(7).search, _anchor(3).search


class Part(msgspec.Struct, gc=False):
    field: str  # such as `messages[2] (tool)`; never a client's own word
    kind: str  # one of KINDS
    start: int
    stop: int
    digest: int
    chain: int  # a digest of this part and all before it
    endings: tuple[tuple[int, int], ...]  # the length and digest of its longest few, longest first


class Sketch(msgspec.Struct, gc=False):
    """Places are in bytes of the flattened text."""

    size: int
    marks: list[int]
    parts: list[Part]
    probes: list[int]
    media_at: list[int]
    is_tokens: bool  # the text is token ids, so that places are exact

    def tokens_before(self, place: int, prompt_tokens: int) -> int:
        if not self.media_at:
            return place * prompt_tokens // self.size
        items = len(self.media_at)
        text_bytes = max(1, self.size - items * MEDIA_BYTES)
        text_tokens = min(text_bytes / BYTES_PER_TOKEN, 0.9 * prompt_tokens)
        # An item is never shared in part.
        begun = bisect_left(self.media_at, place)
        if begun and place < self.media_at[begun - 1] + MEDIA_BYTES:
            place, begun = self.media_at[begun - 1], begun - 1
        of_text = (place - begun * MEDIA_BYTES) / text_bytes * text_tokens
        return round(of_text + begun / items * (prompt_tokens - text_tokens))

    def mark_place(self, marks: int) -> int:
        """The end of that many leading marks."""
        return self.size if marks >= len(self.marks) else MARK_AT[marks - 1] if marks else 0


def sketch_request(path: str, fields: Fields) -> Sketch | None:
    """None for a prompt that is empty or malformed."""
    text = _Text()
    try:
        text.add_request(path, fields)
    except (ApiError, ValueError, RecursionError):
        return None
    whole = b"".join(text.pieces)
    return _sketch(whole, _parts(whole, text.fields), text.media_at, False) if whole else None


def sketch_tokens(tokens: bytes, of_request: Sketch | None = None) -> Sketch:
    """For packed token ids. The request that they were made of names its parts."""
    if not of_request:
        return _sketch(tokens, _parts(tokens, [("prompt", "first_message", len(tokens))]), [], True)

    def moved(place: int) -> int:
        return TOKEN_BYTES * of_request.tokens_before(place, len(tokens) // TOKEN_BYTES)

    parts = [
        msgspec.structs.replace(
            part,
            start=moved(part.start),
            stop=moved(part.stop),
            endings=tuple((moved(part.stop) - moved(part.stop - n), x) for n, x in part.endings),
        )
        for part in of_request.parts
    ]
    return _sketch(tokens, parts, [], True)


def _sketch(text: bytes, parts: list[Part], media_at: list[int], is_tokens: bool) -> Sketch:
    steps = map(text.__getitem__, _STEPS[: bisect_left(MARK_AT, len(text)) + 1])
    marks = list(accumulate(map(digest, steps, count()), xor))
    probes = []
    for place in PROBE_AT[: bisect_right(PROBE_AT, len(text) - WINDOW_BYTES)]:
        stop = place + _SEARCH_BYTES
        if anchor := _find_anchor(text, place, stop) or _find_any_anchor(text, place, stop):
            place = anchor.start()
        probes.append(digest(text[place : place + WINDOW_BYTES]))
    return Sketch(len(text), marks, parts, probes, media_at, is_tokens)


def _parts(text: bytes, fields: Sequence[tuple[str, str, int]]) -> list[Part]:
    parts, view, start, chain = [], memoryview(text), 0, 0
    for field, kind, stop in fields:
        own = digest(view[start:stop])
        endings: tuple[tuple[int, int], ...] = ()
        if stop - start > _MIN_ENDING_BYTES:
            fitting = bisect_left(PROBE_AT, stop - start)
            lengths = PROBE_AT[max(1, fitting - _ENDINGS) : fitting][::-1]
            endings = tuple([(n, digest(view[stop - n : stop])) for n in lengths])
        chain = digest(own.to_bytes(8), chain)
        parts.append(Part(field, kind, start, stop, own, chain, endings))
        start = stop
    return parts


class _Text:
    """Strings stay as JSON spells them, since decoding them would take longer than all the rest."""

    def __init__(self) -> None:
        self.pieces: list[bytes | memoryview] = []
        self.fields: list[tuple[str, str, int]] = []  # a name, a kind, and where it stops
        self.media_at: list[int] = []
        self._size = 0

    def add_request(self, path: str, fields: Fields) -> None:
        for name in (*_OPTIONS, *_SYSTEM_FIELDS):
            if is_set(fields, name):
                self._add_value(fields[name], 0)
                self._end_part(name, "system" if name in _SYSTEM_FIELDS else "options")
        name, kind = APIS[path].prompt_field, "first_message"
        if not is_set(fields, name):
            return
        if path == COMPLETIONS.path or not opens_with(fields[name], b"["):
            self._add_tools(fields)
            self._add_text(fields[name])
            self._end_part(name, kind)
            return
        for number, item in enumerate(_leading(fields[name])):
            message = split_object(item)
            role = _ROLES.get(bytes(message.get("role", b"")))
            is_system = kind != "history" and role in ("system", "developer")
            if kind != "history" and not is_system:
                self._add_tools(fields)
            self._add(_TEMPLATE + (role or "").encode())
            self._add_object(message, 0)
            field = f"{name}[{number}] ({role})" if role else f"{name}[{number}]"
            self._end_part(field, "system" if is_system else kind)
            kind = kind if is_system else "history"

    def _add_tools(self, fields: Fields) -> None:
        for name in ("tools", "documents"):
            if is_set(fields, name) and opens_with(fields[name], b"["):
                for number, item in enumerate(_leading(fields[name])):
                    self._add(memoryview(item))
                    self._end_part(f"{name}[{number}]", "tools")

    def _end_part(self, field: str, kind: str) -> None:
        if len(self.fields) == MAX_PARTS:  # the last one stands for all the rest
            field, kind, _ = self.fields.pop()
        self.fields.append((field, kind, self._size))

    def _add(self, piece: bytes | memoryview) -> None:
        if self._size + len(piece) > MAX_BYTES:
            piece = piece[: MAX_BYTES - self._size]
        self.pieces.append(piece)
        self._size += len(piece)

    def _add_text(self, value: Raw) -> None:
        text = memoryview(value)
        if opens_with(value, b'"'):
            self._add(text[1:-1])
        elif not opens_with(value, b"n"):  # null
            self._add(text)

    def _add_value(self, value: Raw, depth: int) -> None:
        if depth > _MAX_DEPTH or not opens_with(value, b"["):
            self._add_text(value)
            return
        for item in _leading(value):
            if not opens_with(item, b"{"):
                self._add_text(item)
            elif not MAY_BE_MEDIA.isdisjoint(part := split_object(item)) and is_media(part):
                self._add_media(part)
            elif "text" not in part or memoryview(part["text"])[: len(BILLING)] != BILLING:
                self._add_object(part, depth + 1)

    def _add_object(self, fields: Fields, depth: int) -> None:
        for key in sorted(fields.keys() - _SKIPPED):
            if key in PART_LIST_KEYS:
                self._add_value(fields[key], depth)
            else:
                self._add_text(fields[key])

    def _add_media(self, part: Fields) -> None:
        """Its name is its identity, if it has one, since that may later come alone."""
        keys = ["uuid"] if is_set(part, "uuid") else MAY_BE_MEDIA.intersection(part)
        identity = sum(digest(memoryview(part[key])) for key in keys if is_set(part, key)) % 2**64
        if self._size + MEDIA_BYTES <= MAX_BYTES:
            self.media_at.append(self._size)
            self._add(identity.to_bytes(8) * (MEDIA_BYTES // 8))


def _leading(value: Raw) -> list[Raw]:
    return split_list(value)[:_MAX_LISTED]
