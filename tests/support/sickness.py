"""What vLLM 0.32 sends when it cannot generate, as observed on real engines."""

import json

from aiohttp import web

from tests.support.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.support.replies import answer, stream


def _compact(data):
    return json.dumps(data, separators=(",", ":")).encode()


def event(data):
    name = b"event: %s\n" % data["type"].encode() if "type" in data else b""
    return b"%sdata: %s\n\n" % (name, _compact(data))


def _chunk(**choice):
    return event({"id": "sick", "choices": [{"index": 0, "finish_reason": None, **choice}]})


_RESPONSE = {"id": "resp_sick", "object": "response", "output": [], "usage": None}
OPENING = {
    CHAT: _chunk(delta={"role": "assistant", "content": ""}),
    COMPLETIONS: b"",
    MESSAGES: event({"type": "message_start", "message": {"id": "sick", "stop_reason": None}}),
    RESPONSES: b"".join(
        event({"type": f"response.{name}", "response": _RESPONSE, "sequence_number": number})
        for number, name in enumerate(("created", "in_progress"))
    ),
}
TOKEN = {
    CHAT: _chunk(delta={"content": "abort"}),
    COMPLETIONS: _chunk(text="abort"),
    MESSAGES: event({"type": "content_block_delta", "delta": {"type": "text_delta", "text": "a"}}),
    RESPONSES: event({"type": "response.output_text.delta", "delta": "a", "sequence_number": 2}),
}


def abort_events(path, tokens=0):
    usage = {"input_tokens": 9, "output_tokens": tokens}
    if path == MESSAGES:
        delta = {"type": "message_delta", "delta": {"stop_reason": None}, "usage": usage}
        return event(delta) + event({"type": "message_stop"})
    if path == RESPONSES:
        return event({"type": "response.completed", "response": {**_RESPONSE, "usage": usage}})
    empty = {"delta": {"content": ""}} if path == CHAT else {"text": ""}
    return _chunk(**empty, finish_reason="abort") + b"data: [DONE]\n\n"


def aborted(tokens=0):
    """Status 200, and a reply that ends as if it were complete."""

    async def handler(seen):
        path = seen.request.path
        if seen.json.get("stream"):
            return await stream(OPENING[path], abort_events(path, tokens))(seen)
        if path in (MESSAGES, RESPONSES):
            whole = {"content": [], "usage": {"input_tokens": 9, "output_tokens": tokens}}
        else:
            usage = {"prompt_tokens": 9, "completion_tokens": tokens}
            whole = {"choices": [{"finish_reason": "abort"}], "usage": usage}
        return web.json_response(body=_compact(whole))

    return handler


async def opens_and_closes(seen):
    if seen.json.get("stream"):
        return await stream(OPENING[seen.request.path])(seen)
    return web.json_response(body=b"")


def failure(status, message):
    return answer(status, {"error": {"message": message, "code": status}})


shutting_down = failure(500, "cannot schedule new futures after shutdown")
full = failure(503, "The engine is currently busy and cannot accept new requests.")
