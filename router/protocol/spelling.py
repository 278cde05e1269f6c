"""Work on JSON text that builds no values, so that its memory stays in step with its size."""

import io
import json
import re
from collections.abc import Iterator, Mapping

import msgspec

Text = bytes | msgspec.Raw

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


def as_utf8(body: bytes) -> bytes:
    """vLLM also takes a byte order mark, UTF-16 and UTF-32. Raises ValueError."""
    encoding = json.detect_encoding(body)
    if encoding == "utf-8-sig":
        return body[3:]
    return body if encoding == "utf-8" else body.decode(encoding).encode()


def as_strict(body: bytes) -> bytes:
    """Respells what only Python's parser takes: NaN, Infinity, and half a surrogate pair."""
    return _respell(body, {b"NaN": _NAN + b" ", b"Infinity": b"1e999 "})


def restore_nan(body: bytes) -> bytes:
    """Undoes that part of `as_strict`, and moves no other byte."""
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
