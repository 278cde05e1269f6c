"""Finds the media parts of a request, in every spelling of every route."""

import re
from dataclasses import dataclass

from msgspec import Raw

from router.protocol.jsontext import (
    Fields,
    Text,
    is_set,
    object_of,
    opens_with,
    split_list,
    split_object,
    to_json,
    too_many,
    value_of,
)
from router.protocol.prompt import PART_LIST_KEYS

MAX_MEDIA = 4096  # vLLM's default is 999 of each kind

# In the order in which vLLM looks for them.
_MODALITIES = {
    "image_url": "image",
    "image_pil": "other",
    "image_embeds": "other",
    "audio_embeds": "other",
    "video_embeds": "other",
    "audio_url": "audio",
    "input_audio": "audio",
    "video_url": "video",
    "file_url": "file",
}
_KEY_OF_TYPE = {
    "input_image": "image_url",
    "input_file": "file_url",
    **{key: key for key in _MODALITIES},
}
_READ_BY_VLLM = frozenset({"type", "uuid", "detail", "file_id", *_MODALITIES})
# The deepest that vLLM reads is an image in a tool result, at 5.
_MAX_DEPTH = 8
_MAX_KEPT_KEYS = 32
_HAS_OBJECT = re.compile(rb"\{").search


@dataclass(slots=True)
class Found:
    """A media part of a request."""

    name: str
    part: Fields
    key: str  # the one that holds its data
    is_bare: bool = False  # the request has only that key's value

    @property
    def modality(self) -> str:
        return _MODALITIES.get(self.key, "image")

    @property
    def is_ambiguous(self) -> bool:
        """Routes differ in which key they read, so what was checked might not be what is used."""
        others = {*_MODALITIES, "source"} - {self.key}
        return any(is_set(self.part, key) for key in others) or any(
            key in self.part and _HAS_OBJECT(self.part[key]) for key in PART_LIST_KEYS
        )

    @property
    def template_fields(self) -> bytes:
        """vLLM hands the chat template whatever it does not know, such as an image's language."""
        names = [] if self.key == "source" else [x for x in self.part if x not in _READ_BY_VLLM]
        return b"".join(b",%s:%s" % (to_json(name), bytes(self.part[name])) for name in names)

    def source(self) -> tuple[Fields, str]:
        """The object that has its URL or, under the name `data`, its bare base64; and the name."""
        inner = object_of(self.part, self.key)
        _check_size(inner)
        if not inner:
            return self.part, self.key
        return inner, "data" if self.key == "source" and value_of(inner, "type") != "url" else "url"


Piece = Text | Found


class MediaFinder:
    """Only a content part can be media, whatever keys a message or a schema has."""

    def __init__(self) -> None:
        self.found: list[Found] = []  # in order

    def split(self, name: str, value: Raw, depth: int = 0, is_part: bool = False) -> list[Piece]:
        """The value's text, with a `Found` for each media part. Raises ApiError or ValueError."""
        before = len(self.found)
        pieces: list[Piece] = []
        if (
            depth == _MAX_DEPTH
            or opens_with(value, b'"')
            or not _HAS_OBJECT(value, 0 if is_part else 1)
        ):
            return [value]
        if opens_with(value, b"{"):
            pieces = self._split_object(name, split_object(value), depth, is_part)
        elif opens_with(value, b"["):
            for at, item in enumerate(split_list(value)):
                pieces.append(b"," if at else b"[")
                pieces += self.split(f"{name}[{at}]", item, depth + 1, is_part)
            pieces.append(b"]")
        return pieces if len(self.found) > before else [value]

    def split_urls(self, name: str, value: Raw, key: str) -> list[Piece]:
        """For a list of bare URLs, each of which a part would hold under `key`."""
        if not opens_with(value, b"[") or not (urls := split_list(value)):
            return [value]
        pieces: list[Piece] = []
        for at, url in enumerate(urls):
            pieces.append(b"," if at else b"[")
            is_text = opens_with(url, b'"')
            pieces.append(
                self._add(Found(f"{name}[{at}]", {key: url}, key, True)) if is_text else url
            )
        return [*pieces, b"]"]

    def _add(self, found: Found) -> Found:
        if len(self.found) == MAX_MEDIA:
            raise too_many(f"{MAX_MEDIA:,} media items")
        self.found.append(found)
        return found

    def _split_object(self, name: str, fields: Fields, depth: int, is_part: bool) -> list[Piece]:
        if is_part and (key := _media_key(fields)):
            _check_size(fields)
            return [self._add(Found(name[-200:], fields, key))]
        before = len(self.found)
        inner = {
            key: self.split(f"{name}.{key}", value, depth + 1, True)
            for key, value in fields.items()
            if key in PART_LIST_KEYS
        }
        if len(self.found) == before:
            return []
        _check_size(fields)
        pieces: list[Piece] = []
        for key, value in fields.items():
            pieces.append(b"%s%s:" % (b"," if pieces else b"{", to_json(key)))
            pieces += inner.get(key, [value])
        return [*pieces, b"}"]


def _check_size(fields: Fields) -> None:
    """These stay in memory until the body is put together again."""
    if len(fields) > _MAX_KEPT_KEYS:
        raise too_many(f"{_MAX_KEPT_KEYS} fields in a media part, or in its message")


def _media_key(part: Fields) -> str | None:
    """The type says what a part is, unless it has none or has a `uuid`: then its keys do."""
    kind = value_of(part, "type")
    typed = _KEY_OF_TYPE.get(kind) if isinstance(kind, str) else None
    if kind == "image" and "source" in part and opens_with(part["source"], b"{"):
        typed = "source"
    if kind is None or is_set(part, "uuid"):
        return next((key for key in _MODALITIES if key in part), typed)
    return typed
