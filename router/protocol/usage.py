"""Finds the usage figures in a reply of any of the four APIs, streamed or not."""

import json
import re
from typing import Any

import msgspec

_KEY = b'"usage"'
_OPENING = re.compile(rb'"usage"\s*:\s*(?=\{)')
_MAX_USAGE_BYTES = 4096
_SCAN_BYTES = 16384
# A stream may say `"usage": null` in every chunk, but its figures come in one of the last.
_MAX_CANDIDATES = 8
_decode_prefix = json.JSONDecoder().raw_decode


class Usage(msgspec.Struct, frozen=True, gc=False):
    prompt_tokens: int
    cached_tokens: int | None
    output_tokens: int | None


class UsageScanner:
    """Takes a reply in pieces, cut anywhere, and parses nothing but its last usage object.

    Generated text cannot imitate the key, since a quote inside a JSON string is escaped.
    """

    __slots__ = ("_pieces", "_size", "_usage")

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._size = 0
        self._usage: Usage | None = None

    def feed(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._size += len(piece)
        if self._size > _SCAN_BYTES:
            self.usage()

    @property
    def ending(self) -> bytes:
        """At least the last 4 KiB."""
        return b"".join(self._pieces)

    def usage(self) -> Usage | None:
        """The last usage so far."""
        text = b"".join(self._pieces)
        self._pieces = [text[-_MAX_USAGE_BYTES:]]
        self._size = 0
        start = len(text)
        for _ in range(_MAX_CANDIDATES):
            start = text.rfind(_KEY, 0, start)
            if start < 0:
                break
            if usage := _usage_at(text, start):
                self._usage = usage
                break
        return self._usage


def _usage_at(text: bytes, start: int) -> Usage | None:
    opening = _OPENING.match(text, start)
    if not opening:
        return None
    try:
        fields, _ = _decode_prefix(text[opening.end() : start + _MAX_USAGE_BYTES].decode("latin-1"))
    except (ValueError, RecursionError):
        return None
    return _read(fields)


def _read(fields: dict[str, Any]) -> Usage | None:
    if (prompt := _count(fields, "prompt_tokens")) is not None:
        cached = _count(fields.get("prompt_tokens_details"), "cached_tokens")
        return Usage(prompt, cached, _count(fields, "completion_tokens"))
    if (prompt := _count(fields, "input_tokens")) is None:
        return None
    output = _count(fields, "output_tokens")
    if (cached := _count(fields, "cache_read_input_tokens")) is not None:
        # Messages leaves both the tokens read and those written out of `input_tokens`.
        written = _count(fields, "cache_creation_input_tokens") or 0
        return Usage(prompt + cached + written, cached, output)
    return Usage(prompt, _count(fields.get("input_tokens_details"), "cached_tokens"), output)


def _count(fields: Any, name: str) -> int | None:
    value = fields.get(name) if isinstance(fields, dict) else None
    return value if type(value) is int and 0 <= value < 2**31 else None
