"""Splits JSON one level at a time, and leaves the values unparsed.

A parsed value takes up to 30 times its text, so every split has a bound.
"""

import io
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Raw

from router.protocol.errors import ApiError

Text = bytes | Raw
Fields = dict[str, Raw]

MAX_VALUES = 1 << 22  # four times the token ids of a context of a million
MAX_CONTAINERS = 1 << 18  # objects and lists: about 10 MB of tool schemas
MAX_KEYS = 4096  # of a request, a message or a content part; schemas are never split
MAX_SETTING_BYTES = 16384
# A list is split only if it has few items for its size. Commas bound them, and cost no memory.
_FREE_ITEMS, _BYTES_PER_ITEM, _MAX_ITEMS = 1 << 14, 32, 1 << 19

_NULL = Raw(b"null")
_split_object = msgspec.json.Decoder(Fields).decode
_split_list = msgspec.json.Decoder(list[Raw]).decode
_CHUNK_BYTES = 1 << 16
# A cut before such a byte splits no escape, surrogate pair, number or constant.
_CUT = re.compile(
    rb"[^\w.+-](?<!\\.)(?!(?<=\\u[dD][89abAB]..\\)u[dD][c-fC-F])|(?<=[\w.+-]{12})\w", re.DOTALL
)
_HALF_PAIR = re.compile(
    rb"\\u[dD](?:[89abAB]..(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]..\\u[dD])[c-fC-F]..)"
)
# No encoder writes a zero like this, so it can stand for NaN until the body is passed on.
_NAN = b"-0E-0"


class Respelled(Fields):
    """The fields of a body that was not strict JSON. See `_as_strict`."""


class _Key(str):
    """Makes the decoder call a hook for each key, which can count them."""


def split_fields(body: bytes) -> Fields:
    """Accepts whatever vLLM's parser does, within the bounds. Raises ApiError."""
    try:
        body = _as_utf8(body)
        if has_more_than(body, b"{[", MAX_CONTAINERS):
            raise too_many(f"{MAX_CONTAINERS:,} objects and lists")
        if has_more_than(body, b",", MAX_VALUES):
            raise too_many(f"{MAX_VALUES:,} values")
        try:
            return split_object(body)
        except msgspec.ValidationError:
            raise ApiError(400, "not_json", "The body must be a JSON object.") from None
        except ValueError:
            return Respelled(split_object(_as_strict(body)))
    except RecursionError:
        message = "The JSON is nested too deeply; stay within 900 levels."
        raise ApiError(413, "too_deep", message) from None
    except ValueError as error:
        raise ApiError(400, "not_json", f"The body is not valid JSON: {error}.") from None


def split_object(text: Text) -> Fields:
    """Of two equal keys the later counts, as in vLLM. Raises ApiError or ValueError."""
    if len(text) <= 5 * MAX_KEYS:  # the shortest field is "":0,
        return _split_object(text)
    numbers = itertools.count(1)

    def count(_: type, key: str) -> _Key:
        if next(numbers) > MAX_KEYS:
            raise too_many(f"{MAX_KEYS:,} fields in one request, message or content part")
        if len(key) > MAX_SETTING_BYTES:
            raise too_many(f"{MAX_SETTING_BYTES:,} characters in the name of a field")
        return _Key(key)

    fields = msgspec.json.decode(text, type=dict[_Key, Raw], dec_hook=count)
    return {str(key): value for key, value in fields.items()}


def split_list(text: Raw) -> list[Raw]:
    """Raises ApiError or ValueError."""
    limit = min(_FREE_ITEMS + len(text) // _BYTES_PER_ITEM, _MAX_ITEMS)
    if has_more_than(text, b",", limit):
        raise too_many(f"{limit:,} values in a list of {len(text):,} bytes that can hold media")
    return _split_list(text)


def opens_with(value: Raw, sign: bytes) -> bool:
    return memoryview(value)[0] == sign[0]


def value_of(fields: Fields, name: str) -> Any:
    """None for a field that is missing, null, too long for a setting, or out of range."""
    raw = fields.get(name)
    if raw is None or len(raw) > MAX_SETTING_BYTES:
        return None
    try:
        return msgspec.json.decode(raw)
    except (ValueError, RecursionError):
        return None


def object_of(fields: Fields, name: str) -> Fields:
    """Empty for a field that is no object. Raises ApiError or ValueError."""
    return split_object(fields[name]) if name in fields and opens_with(fields[name], b"{") else {}


def is_set(fields: Fields, name: str) -> bool:
    return name in fields and fields[name] != _NULL


def too_many(limit: str) -> ApiError:
    return ApiError(413, "too_many_values", f"The body holds more than {limit}.")


def to_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _as_utf8(body: bytes) -> bytes:
    """vLLM also takes a byte order mark, UTF-16 and UTF-32. Raises ValueError."""
    if body.startswith(b'{"'):
        return body
    encoding = json.detect_encoding(body)
    if encoding == "utf-8-sig":
        return body[3:]
    return body if encoding == "utf-8" else body.decode(encoding).encode()


def _as_strict(body: bytes) -> bytes:
    """Respells what only Python's parser takes: NaN, Infinity, and half a surrogate pair."""
    return _respell(body, {b"NaN": _NAN + b" ", b"Infinity": b"1e999 "})


def restore_nan(body: bytes) -> bytes:
    """Undoes that part of `_as_strict`, and moves no other byte."""
    return _respell(body, {_NAN: b"NaN".ljust(len(_NAN))}) if _NAN in body else body


def has_more_than(text: Text, signs: bytes, limit: int) -> bool:
    """Whether more than `limit` of the bytes outside strings are among `signs`."""
    if len(text) <= limit or not _exceeds(_chunks(text), signs, limit):
        return False
    outside = (b"".join(parts[first::2]) for parts, first in _between_quotes(text))
    return _exceeds(outside, signs, limit)


def count(text: bytes, signs: bytes) -> int:
    """`replace` finds rare bytes several times as fast as `bytes.count` does."""
    return sum(len(text) - len(text.replace(bytes([sign]), b"")) for sign in signs)


def _exceeds(chunks: Iterator[bytes], signs: bytes, limit: int) -> bool:
    for chunk in chunks:
        limit -= count(chunk, signs)
        if limit < 0:
            return True
    return False


def _respell(body: bytes, constants: Mapping[bytes, bytes]) -> bytes:
    respelled = io.BytesIO()
    for parts, first in _between_quotes(body):
        if outside := b'"'.join(parts[first::2]):
            for old, new in constants.items():
                outside = outside.replace(old, new)
            parts[first::2] = outside.split(b'"')
        chunk = _HALF_PAIR.sub("\ufffd".encode(), b'"'.join(parts))
        respelled.write(chunk.replace(b"\0\0", b"\\\\").replace(b"\1\1", b'\\"'))
    return respelled.getvalue()


def _between_quotes(text: Text) -> Iterator[tuple[list[bytes], int]]:
    """Each chunk split at its quotes, and the index of the first part that is outside a string.

    Escaped backslashes and quotes are masked with bytes that JSON does not allow.
    """
    first = 0
    for chunk in _chunks(text):
        parts = chunk.replace(b"\\\\", b"\0\0").replace(b'\\"', b"\1\1").split(b'"')
        yield parts, first
        first = (first + len(parts) - 1) % 2


def _chunks(text: Text) -> Iterator[bytes]:
    view, start = memoryview(text), 0
    while start < len(view):
        cut = _CUT.search(view, start + _CHUNK_BYTES)
        stop = cut.start() if cut else len(view)
        yield bytes(view[start:stop])
        start = stop
