"""Marks along a request's prompt, by which one that extends it is recognised without a render.

A mark is a digest of everything before it. There is one after each message, content part and media
item, and more inside long texts, at places that depend only on what precedes them.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec
import xxhash

from router.protocol.errors import ApiError
from router.protocol.fields import Fields, is_set, opens_with, split_list, split_object

MEDIA_KEYS = frozenset(
    {
        "image_url",
        "video_url",
        "audio_url",
        "input_audio",
        "image_embeds",
        "video_embeds",
        "audio_embeds",
    }
)
PART_LIST_KEYS = ("content", "output")
_MAY_BE_MEDIA = MEDIA_KEYS | {"source"}  # the latter of an image in Messages

_MIN_STEP_BYTES = 128
_STEPS_PER_TEXT = 32
_MAX_MARKS = 4096
_MAX_PART_DEPTH = 4
_SCHEME_WITHIN_BYTES = 4096
_REMOTE = re.compile(rb'"\s*(?:https?|file):', re.IGNORECASE)
# Claude Code changes this system block with every request, and vLLM drops it.
_BILLING = b'"x-anthropic-billing-header'
_IMAGE = msgspec.Raw(b'"image"')
_SPLIT_AT_ONCE_BYTES = 1 << 15

_split_parts = msgspec.json.Decoder(list[Fields | str]).decode
_OPENS_PARTS = re.compile(rb'\[\s*["{]').match


@dataclass(slots=True)
class Outline:
    digests: list[int] = field(default_factory=list)
    positions: list[tuple[int, int]] = field(default_factory=list)  # text bytes, media items
    text_bytes: int = 0
    media_at: list[int] = field(default_factory=list)  # the text bytes before each item
    media_urls: list[int] = field(default_factory=list)  # digests of those that a server fetches

    @property
    def has_remote_media(self) -> bool:
        return bool(self.media_urls)


def outline_of(values: list[msgspec.Raw], seed: int, leading_bytes: int) -> Outline:
    """`seed` and `leading_bytes` stand for what a template puts first, such as tools."""
    tracer = _Tracer(seed, leading_bytes)
    if leading_bytes >= _MIN_STEP_BYTES:
        tracer.mark()
    for value in values:
        tracer.add(value, 0)
        tracer.mark()
    return tracer.outline


def _parts_of(value: msgspec.Raw) -> Iterable[Fields | str | msgspec.Raw]:
    """A long list's are split one at a time. Raises ApiError or ValueError."""
    if len(value) <= _SPLIT_AT_ONCE_BYTES:
        return _split_parts(value)
    items = split_list(value)
    return (split_object(one) if opens_with(one, b"{") else one for one in items)


def _is_media(part: Fields) -> bool:
    """A client that dumps its models sends every key, with null in those that it does not use."""
    if "source" in part and "type" in part and part["type"] == _IMAGE:
        return True
    keys = MEDIA_KEYS.intersection(part)
    return any(is_set(part, key) or is_set(part, "uuid") for key in keys)


class _Tracer:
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
            for part in _parts_of(value):
                if not isinstance(part, dict):
                    self._add_text(memoryview(part.encode() if isinstance(part, str) else part))
                elif not _MAY_BE_MEDIA.isdisjoint(part) and _is_media(part):
                    self._add_media(part)
                elif "text" not in part or memoryview(part["text"])[: len(_BILLING)] != _BILLING:
                    self._add_part(part, depth)
                self.mark()
        except (ApiError, ValueError, RecursionError):  # it costs affinity, not the answer
            self._add_text(memoryview(value))

    def _add_part(self, part: Fields, depth: int) -> None:
        for key, value in part.items():
            if key in PART_LIST_KEYS:
                self.add(value, depth + 1)
            elif key != "cache_control":  # clients move it to the latest turn
                self._add_text(memoryview(value))

    def _add_media(self, part: Fields) -> None:
        outline = self.outline
        outline.media_at.append(outline.text_bytes)
        for key, value in part.items():
            if key != "cache_control":
                self._hash.update(memoryview(value))
            if key in _MAY_BE_MEDIA and _REMOTE.search(memoryview(value)[:_SCHEME_WITHIN_BYTES]):
                outline.media_urls.append(xxhash.xxh3_64_intdigest(memoryview(value)))

    def _add_text(self, text: memoryview) -> None:
        outline = self.outline
        while len(text) > (step := max(_MIN_STEP_BYTES, outline.text_bytes // _STEPS_PER_TEXT)):
            self._hash.update(text[:step])
            outline.text_bytes += step
            self.mark()
            text = text[step:]
        self._hash.update(text)
        outline.text_bytes += len(text)
