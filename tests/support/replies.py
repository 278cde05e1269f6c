"""What a mock backend can answer. A handler takes a `Seen` and returns a response."""

import asyncio
import json
import socket
import struct

from aiohttp import web

from tests.support.prompts import CHAT, MESSAGES, RESPONSES

SSE = {"Content-Type": "text/event-stream"}


def answer(status=200, body=None, headers=None):
    """`body` is bytes or JSON. By default it is an error in vLLM's shape."""

    async def handler(seen):
        if isinstance(body, bytes):
            return web.Response(status=status, body=body, headers=headers)
        error = {"error": {"message": f"the mock answers {status}", "code": status}}
        return web.json_response(error if body is None else body, status=status, headers=headers)

    return handler


def stream(*steps, status=200, headers=SSE):
    """Sends each step that is bytes, waits for each that is an event, and runs any other."""

    async def handler(seen):
        reply = web.StreamResponse(status=status, headers=headers)
        await reply.prepare(seen.request)
        for step in steps:
            if isinstance(step, bytes):
                await reply.write(step)
            elif isinstance(step, asyncio.Event):
                await step.wait()
            else:
                await step(seen)
        return reply

    return handler


async def hang(seen):
    await asyncio.Event().wait()


async def reset(seen):
    transport = seen.request.transport
    no_linger = struct.pack("ii", 1, 0)
    transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
    transport.abort()
    await hang(seen)


def generation(path, reply_id, text, prompt_tokens, cached):
    """One answer in that API's shape: whole, and as the events of a stream."""
    if path == MESSAGES:
        usage = {"input_tokens": prompt_tokens - (cached or 0), "output_tokens": 1}
        if cached is not None:
            usage["cache_read_input_tokens"] = cached
        whole = {"id": reply_id, "type": "message", "role": "assistant", "usage": usage}
        events = [
            {"type": "message_start", "message": {**whole, "content": []}},
            {
                "type": "content_block_start",
                "index": 0,
                "content_block": {"type": "text", "text": ""},
            },
            {
                "type": "content_block_delta",
                "index": 0,
                "delta": {"type": "text_delta", "text": text},
            },
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
            {"type": "message_stop"},
        ]
        return {**whole, "content": [{"type": "text", "text": text}]}, list(map(_event, events))
    details = None if cached is None else {"cached_tokens": cached}
    if path == RESPONSES:
        usage = {"input_tokens": prompt_tokens, "input_tokens_details": details, "output_tokens": 1}
        output = [{"type": "message", "content": [{"type": "output_text", "text": text}]}]
        whole = {"id": reply_id, "object": "response", "output": output, "usage": usage}
        events = [
            {"type": "response.created", "response": {"id": reply_id, "output": []}},
            {"type": "response.output_text.delta", "delta": text},
            {"type": "response.completed", "response": whole},
        ]
        return whole, list(map(_event, events))
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": 1,
        "prompt_tokens_details": details,
    }
    message = {"role": "assistant", "content": text}
    choice, delta = (
        ({"message": message}, {"delta": message}) if path == CHAT else [{"text": text}] * 2
    )
    chunks = [{"id": reply_id, "choices": [delta]}, {"id": reply_id, "choices": [], "usage": usage}]
    events = [*map(_event, chunks), b"data: [DONE]\n\n"]
    return {"id": reply_id, "choices": [choice], "usage": usage}, events


def _event(data):
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n".encode()
