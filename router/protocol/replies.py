"""Reads what the router needs from a reply of any of the four APIs: its usage, and whether a
status of 200 holds an answer.

Generated text cannot imitate these patterns, since JSON escapes its quotes and line ends. A tool
call or an echoed field can, so a sign of an abort is confirmed by parsing.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from router.protocol.apis import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Api

NO_ANSWER = 0  # in place of a status: the reply is empty, or the engine gave the request up

_EVENT_END = re.compile(rb"\r?\n\r?\n")
# What a stream may open or close with, though no token has been generated.
_NO_CONTENT = re.compile(
    rb"\s*\Z|:|data: ?\[DONE\]"
    rb"|event: ?(?:message_st|content_block_st|ping|response\.(?:created|queued|in_progress))"
    rb'|data:.*?"(?:choices": ?\[\]|delta": ?\{(?:"reasoning_content":null,)?'
    rb'"role": ?"assistant", ?"content": ?""\}(?!.*"finish_reason": ?"))'
).match
_ERROR = re.compile(rb'^(?:data: ?\{"error"|event: ?(?:error|response\.failed))', re.MULTILINE)
_CODE = re.compile(rb'"code": ?([45]\d\d)\b')
_CLIENTS_FAULT = re.compile(rb'"type": ?"(?:invalid_request_error|BadRequestError)"')
# Messages has no word for an abort and leaves the reason out. Responses only shows no output.
_ABORT_SIGNS = {
    MESSAGES: re.compile(
        rb'"stop_reason": ?null|\], ?"usage": ?\{"input_t|"output_tokens": ?0'
    ).search,
    RESPONSES: re.compile(rb'"output_tokens": ?0').search,
    **dict.fromkeys((CHAT, COMPLETIONS), re.compile(rb'"abort"').search),
}
_IN_API_FORM = re.compile(rb'^event:|"choices"', re.MULTILINE).search
_LAST = re.compile(
    rb'^data: ?(?:\[DONE\]|\{"error")|"finish_reason": ?"'
    rb"|^event: ?(?:error|message_stop|response\.(?:completed|incomplete|failed|cancelled))",
    re.MULTILINE,
).search
_OUTPUT = re.compile(rb'"(?:output|completion)_tokens": ?[1-9]')
_USAGE = b'"usage"'
_USAGE_OPENS = re.compile(rb'"usage"\s*:\s*(?=\{)')
_MAX_USAGE_BYTES = 4096
_SCAN_BYTES = 16384
# A stream may say `"usage": null` in every chunk, but its figures come in one of the last.
_MAX_CANDIDATES = 8
_decode_prefix = json.JSONDecoder().raw_decode


class _Ending(msgspec.Struct):
    """A reply, an event or a part of either: the fields that say how it ended."""

    type: str = ""
    choices: list["_Ending"] = []
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    output_tokens: int | None = None
    delta: "_Ending | str | None" = None
    response: "_Ending | None" = None
    usage: "_Ending | None" = None


class Usage(msgspec.Struct, frozen=True, gc=False):
    prompt_tokens: int
    cached_tokens: int | None
    output_tokens: int | None


class UsageScanner:
    """Takes a reply in pieces, cut anywhere, and parses nothing but its last usage object."""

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
            start = text.rfind(_USAGE, 0, start)
            if start < 0:
                break
            if usage := _usage_at(text, start):
                self._usage = usage
                break
        return self._usage


def _usage_at(text: bytes, start: int) -> Usage | None:
    opening = _USAGE_OPENS.match(text, start)
    if not opening:
        return None
    try:
        fields, _ = _decode_prefix(text[opening.end() : start + _MAX_USAGE_BYTES].decode("latin-1"))
    except (ValueError, RecursionError):
        return None
    return _read_usage(fields)


def _read_usage(fields: dict[str, Any]) -> Usage | None:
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


def whole_events(data: bytes | bytearray, start: int = 0) -> int:
    """Where the last event ends, or 0 if none ends after `start`."""
    ends = [
        found + len(end) for end in (b"\n\n", b"\n\r\n") if (found := data.rfind(end, start)) >= 0
    ]
    return max(ends, default=0)


def _events(data: bytes) -> Iterator[bytes]:
    start = 0
    for end in _EVENT_END.finditer(data):
        yield data[start : end.start()]
        start = end.end()
    yield data[start:]


def opening_status(api: Api, events: bytes) -> int | None:
    """200 if the first event that says anything is content. None while there is no such event."""
    for event in _events(events):
        if _ERROR.match(event):
            return streamed_status(event)
        if not _NO_CONTENT(event):
            return 200 if aborted_at(api, event) is None else NO_ANSWER
    return None


def keep_alives(events: bytes) -> bytes:
    """The comments among them, which an engine sends so that proxies do not give up."""
    return b"".join(event + b"\n\n" for event in _events(events) if event.startswith(b":"))


def whole_status(api: Api, body: bytes) -> int:
    """Of a reply that is not streamed."""
    is_aborted = _ABORT_SIGNS[api](body, max(0, len(body) - 4096)) and _is_abort(api, body)
    return NO_ANSWER if is_aborted or not body.strip() else 200


def abort_sign(api: Api | None) -> Callable[[bytes], object]:
    """A quick search, which finds something in all events that `aborted_at` would."""
    return _ABORT_SIGNS[api or CHAT]


def aborted_at(api: Api, events: bytes) -> int | None:
    """Where the event starts by which the engine gives a request up, as if it were complete."""
    if _ABORT_SIGNS[api](events):
        for event in _events(events):
            if _is_abort(api, event.partition(b"data:")[2]):
                return events.rfind(event)
    return None


def _is_abort(api: Api, text: bytes) -> bool:
    try:
        said = msgspec.json.decode(text, type=_Ending)
    except (ValueError, RecursionError):
        return False
    if api is not MESSAGES and api is not RESPONSES:
        return any(choice.finish_reason == "abort" for choice in said.choices)
    if said.type not in ("", "message", "message_delta", "response.completed"):
        return False
    said, ending = said.response or said, said.delta if isinstance(said.delta, _Ending) else said
    is_empty = bool(said.usage and said.usage.output_tokens == 0)
    return is_empty or (api is MESSAGES and ending.stop_reason is None)


def is_cut_short(last_events: bytes) -> bool:
    """Whether a stream that ends with these lacks its API's last event."""
    return bool(_IN_API_FORM(last_events)) and not _LAST(last_events)


def streamed_status(events: bytes) -> int:
    """The status that an error among these events stands for, or 200.

    vLLM 0.32 calls every error in a Messages stream `internal_error`, the client's too. So one
    that does not say whose it is gets a try on another engine.
    """
    if not (error := _ERROR.search(events)):
        return 200
    if code := _CODE.search(events, error.start()):
        return int(code[1])
    return 400 if _CLIENTS_FAULT.search(events, error.start()) else 500


def has_output(reply: bytes) -> bool:
    return bool(_OUTPUT.search(reply))
