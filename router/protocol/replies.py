"""Tells an answer from a failure in what an engine sends under status 200.

Generated text cannot imitate these patterns, since JSON escapes its quotes and line ends.
"""

import re
from collections.abc import Iterator

from router.protocol.apis import MESSAGES, RESPONSES, Api

NO_ANSWER = 0  # in place of a status: the reply is empty, or the engine gave the request up

_EVENT_END = re.compile(rb"\r?\n\r?\n")
# What a stream may open or close with, though no token has been generated.
_NO_CONTENT = re.compile(
    rb"\s*\Z|:|data: ?\[DONE\]"
    rb"|event: ?(?:message_st|content_block_st|ping|response\.(?:created|queued|in_progress))"
    rb'|data:.*?"(?:choices": ?\[\]|delta": ?\{"role": ?"assistant", ?"content": ?""\}'
    rb'(?!.*"finish_reason": ?"))'
).match
_ERROR = re.compile(rb'^(?:data: ?\{"error"|event: ?(?:error|response\.failed))', re.MULTILINE)
_CODE = re.compile(rb'"code": ?([45]\d\d)\b')
_CLIENTS_FAULT = re.compile(rb'"type": ?"(?:invalid_request_error|BadRequestError)"')
_ABORTED = re.compile(rb'"finish_reason": ?"abort"')
# Messages has no word for an abort, and leaves the reason out.
_MESSAGE_ABORTED = re.compile(rb'"delta": ?\{"stop_reason": ?null|\],"usage":\{"input_tokens"')
_NO_OUTPUT = re.compile(rb'"output_tokens": ?0\b')
_OUTPUT = re.compile(rb'"(?:output|completion)_tokens": ?[1-9]')
# aiohttp's words for a media URL's server that fails. A timeout has none.
_FETCH_FAILED = re.compile(
    rb'"message": ?"(?:"|\d+, message=|Cannot connect to host|Server disconnected|Response payload'
    rb"|\[Errno|Timeout on reading|Connection timeout)"
)
# The request reached no scheduler.
_TURNED_AWAY = re.compile(rb"after shutdown|[Oo]verloaded_error")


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
            is_last = event.startswith((b"event: message_delta", b"event: response.completed"))
            is_empty = is_last and _NO_OUTPUT.search(event)
            return NO_ANSWER if is_empty or aborted_at(api, event) is not None else 200
    return None


def keep_alives(events: bytes) -> bytes:
    """The comments among them, which an engine sends so that proxies do not give up."""
    return b"".join(event + b"\n\n" for event in _events(events) if event.startswith(b":"))


def whole_status(api: Api, body: bytes) -> int:
    """Of a reply that is not streamed."""
    ending = body[-4096:]
    if api is MESSAGES or api is RESPONSES:
        gave_up = _NO_OUTPUT.search(ending) or (api is MESSAGES and _MESSAGE_ABORTED.search(ending))
    else:
        gave_up = _ABORTED.search(ending)
    return NO_ANSWER if gave_up or not body.strip() else 200


def aborted_at(api: Api, events: bytes) -> int | None:
    """Where the event starts by which the engine gives a request up, as if it were complete."""
    if api is MESSAGES:
        found = _MESSAGE_ABORTED.search(events) if b"stop_reason" in events else None
    else:
        found = _ABORTED.search(events) if b'"abort"' in events else None
    return whole_events(events[: found.start()]) if found else None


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


def is_fetch_failure(status: int, reply: bytes) -> bool:
    """vLLM answers 500 when the server of a client's media URL fails."""
    return status == 500 and bool(_FETCH_FAILED.search(reply))


def is_turned_away(status: int, reply: bytes) -> bool:
    """The engine is full, paused or shutting down, and has not run the request."""
    if status == NO_ANSWER:
        return not _OUTPUT.search(reply)
    return status == 503 or (status == 500 and bool(_TURNED_AWAY.search(reply)))
