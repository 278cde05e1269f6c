"""Agents and SDKs keep their engine, and wait for no render after their first turn.

The bodies have the shapes that these sent, with other text: Claude Code 2.1.358, Codex 0.177.4,
and the Python packages openai 3.76.1 and anthropic 2.25.0.
"""

import asyncio
import json
import random
from itertools import pairwise

import anthropic
import pytest

from router.protocol.request import Caller, read_request
from tests.support.prompts import CHAT, MESSAGES, MODEL, RESPONSES, chat, text_part, words
from tests.support.replies import answer
from tests.support.waiting import eventually

TURNS = 5
IMAGE_TURN, TOOL_SEARCH_TURN = 2, 3
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
RULES = words(200, "rule")


def said(user, turn, what):
    return words(120 if turn else 600, f"{what}{user}.{turn}-")


def tool(name, **fields):
    return {"name": name, "description": words(150, name), "input_schema": SCHEMA, **fields}


def function(name):
    return {"type": "function", "name": name, "description": words(150, name), "parameters": SCHEMA}


def messages_steps(user, turns, text_extras, call_extras):
    for turn in range(1, turns + 1):
        call_id, result = f"toolu_{user}_{turn}", said(user, turn, "file")
        if turn == IMAGE_TURN:
            source = {"type": "base64", "data": f"AAA{user}", "media_type": "image/png"}
            result = [{"type": "image", "source": source}]
        elif turn == TOOL_SEARCH_TURN:
            result = [{"type": "tool_reference", "tool_name": "Loaded"}]
        call = {"type": "tool_use", "id": call_id, "name": "Read", "input": {"path": str(turn)}}
        thought = {"type": "thinking", "thinking": said(user, turn, "why"), "signature": call_id}
        reply = [thought, text_part(said(user, turn, "say")) | text_extras, call | call_extras]
        yield {"role": "assistant", "content": reply}
        results = [{"tool_use_id": call_id, "type": "tool_result", "content": result}]
        yield {"role": "user", "content": results}


def claude_code(user, turn):
    """Only the last block is marked for caching, and a lone text without the mark is a string."""
    messages = [
        {"role": "user", "content": [text_part(words(30)), text_part(said(user, 0, "ask"))]},
        {"role": "system", "content": words(200, "env")},
        *messages_steps(user, turn, {}, {}),
    ]
    if turn > TOOL_SEARCH_TURN:  # as on a change to plan mode
        messages.append({"role": "system", "content": words(50, "mode")})
    last = messages[-1]
    *blocks, block = [text_part(last["content"])] if last["role"] == "system" else last["content"]
    last["content"] = [*blocks, block | EPHEMERAL]
    loaded = [tool("Loaded", defer_loading=True)] if turn >= TOOL_SEARCH_TURN else []
    billing = text_part(f"x-anthropic-billing-header: cc_version=2.1.358.{user}{turn};")
    return {
        "model": MODEL,
        "messages": messages,
        "system": [billing, text_part("Help.") | EPHEMERAL, text_part(RULES) | EPHEMERAL],
        "tools": [tool("Edit"), *loaded, tool("Read"), tool("Later", defer_loading=True)],
        "metadata": {"user_id": json.dumps({"session_id": user})},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "stream": True,
    } | ({"safeguards": [{"type": "dangerous_tool_use"}]} if turn > TOOL_SEARCH_TURN else {})


def anthropic_sdk(user, turn):
    steps = messages_steps(user, turn, {"citations": None}, {"caller": None, "toolset_name": None})
    messages = [{"role": "user", "content": said(user, 0, "ask")}, *steps]
    return {"max_tokens": 9, "messages": messages, "model": MODEL, "tools": [tool("Read")]}


def responses_steps(user, turns, unset):
    for turn in range(1, turns + 1):
        name, output = f"{user}_{turn}", said(user, turn, "file")
        if turn == IMAGE_TURN:
            url = f"data:image/png;base64,AAA{user}"
            output = [{"type": "input_image", "image_url": url, "detail": "high"}]
        thought = [{"type": "reasoning_text", "text": said(user, turn, "why")}]
        text = [{"type": "output_text", "text": said(user, turn, "say"), "annotations": []}]
        call = {"name": "read", "arguments": '{"path": "a"}', "call_id": f"call_{name}"}
        for item in (
            {"type": "reasoning", "summary": [], "content": thought, "encrypted_content": None},
            {"type": "message", "status": "completed", "role": "assistant", "content": text},
            {"type": "function_call", "status": "completed", **call},
        ):
            yield {"id": f"{item['type']}_{name}", **item, **dict.fromkeys(unset)}
        yield {"type": "function_call_output", "call_id": f"call_{name}", "output": output}


def codex(user, turn):
    """Even the messages that all sessions share have ids of their own."""
    opening = [
        {
            "type": "message",
            "id": f"msg_{user}_{role}",
            "role": role,
            "content": [{"type": "input_text", "text": text}],
        }
        for role, text in (("developer", RULES), ("user", said(user, 0, "ask")))
    ]
    return {
        "model": MODEL,
        "stream": True,
        "input": [*opening, *responses_steps(user, turn, ())],
        "tools": [
            function("read"),
            {"type": "namespace", "name": "goals", "tools": [function("set")]},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": f"session{user}",
        "client_metadata": {"session_id": f"session{user}", "turn_id": f"turn{user}.{turn}"},
    }


def openai_responses(user, turn):
    steps = responses_steps(user, turn, ("phase", "caller", "namespace"))
    items = [{"role": "user", "content": said(user, 0, "ask")}, *steps]
    return {"model": MODEL, "input": items, "tools": [function("read")]}


def openai_chat(user, turn):
    body = chat(said(user, 0, "ask"), tools=[{"type": "function", "function": {"name": "read"}}])
    for step in range(1, turn + 1):
        called = {"arguments": '{"path": "a"}', "name": "read", "parsed_arguments": {"path": "a"}}
        call = {"id": f"call_{user}_{step}", "function": called, "type": "function"}
        reply = {"content": said(user, step, "say"), "role": "assistant", "tool_calls": [call]}
        reply |= dict.fromkeys(("refusal", "annotations", "audio", "function_call", "parsed"))
        body["messages"] += [
            reply | {"reasoning": said(user, step, "why")},
            {"role": "tool", "tool_call_id": call["id"], "content": said(user, step, "file")},
        ]
    return body


PATHS = {
    claude_code: f"{MESSAGES}?beta=true",
    anthropic_sdk: MESSAGES,
    codex: RESPONSES,
    openai_responses: RESPONSES,
    openai_chat: CHAT,
}


def read(body, path=MESSAGES):
    return read_request(path.partition("?")[0], json.dumps(body).encode(), Caller(0))


@pytest.mark.parametrize("client", PATHS)
def test_each_turn_extends_the_one_before(client):
    outlines = [read(client(0, turn), PATHS[client]).outline() for turn in range(TURNS)]
    for before, after in pairwise(outlines):
        assert after.digests[: len(before.digests)] == before.digests != after.digests
        assert after.positions[: len(before.positions)] == before.positions


@pytest.mark.parametrize("level", ["render", "tokenize", "content"])
@pytest.mark.parametrize("client", PATHS)
async def test_later_turns_keep_their_engine_and_do_not_wait(
    start_backend, start_router, client, level
):
    backends = [await start_backend(events=level != "content") for _ in range(3)]
    for backend in backends:
        backend.layout_routes = {level} - {"content"}
        backend.always["other"] = answer(404)
    router = await start_router(*backends)
    path, order = PATHS[client], random.Random(0)

    async def waits():
        await eventually(lambda: all(x.outcome for one in backends for x in one.seen("render")))
        sources = ("rendered", "awaited", "failed")
        return [await router.metric("layouts_total", source=one) for one in sources]

    # Load spreads the first turns, so that the shared system prompt alone finds no one's engine.
    gates, opening = [backend.hold("generate") for backend in backends], []
    for user in range(5):
        opening.append(asyncio.ensure_future(router.post(client(user, 0), path)))
        await eventually(lambda: sum(backend.count() for backend in backends), user + 1)
    for gate in gates:
        gate.set()
    homes = [reply.backend for reply in await asyncio.gather(*opening)]
    assert len(set(homes)) > 1
    first_waits = await waits()

    for turn in range(1, TURNS):
        for user in order.sample(range(5), 5):
            reply = await router.post(client(user, turn), path)
            assert (reply.status, reply.backend) == (200, homes[user]), (user, turn)
        assert await waits() == first_waits
    assert {seen.path for backend in backends for seen in backend.seen()} == {path}


def test_a_deferred_tool_counts_in_the_key_since_a_template_may_show_it():
    body = claude_code(0, 0)
    more = body | {"tools": [*body["tools"], tool("More", defer_loading=True)]}
    assert read(more).outline() == read(body).outline()
    assert read(more).key != read(body).key


@pytest.mark.parametrize("fields", [{}, {"defer_loading": False}, {"defer_loading": None}])
def test_a_tool_that_is_not_deferred_changes_the_whole_outline(fields):
    body = claude_code(0, 0)
    more = body | {"tools": [*body["tools"], tool("More", **fields)]}
    assert set(read(more).outline().digests).isdisjoint(read(body).outline().digests)


@pytest.mark.parametrize("tools", [[1, None, "a", []], {"defer_loading": True}, "all"])
def test_tools_of_any_shape_are_left_for_the_engine_to_refuse(tools):
    assert read(chat(tools=tools)).outline().digests != read(chat()).outline().digests


async def test_anthropics_tool_runner_sends_the_engine_its_history(start_backend, start_router):
    """It takes the server to hold the history until it is told otherwise."""
    backend = await start_backend()
    router = await start_router(backend)
    call = {"type": "tool_use", "id": "toolu_1", "name": "look", "input": {}}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": MODEL}
    message |= {"usage": {"input_tokens": 1, "output_tokens": 1}}
    backend.script(
        "generate",
        answer(200, message | {"content": [call], "stop_reason": "tool_use"}),
        answer(200, message | {"content": [text_part("done")], "stop_reason": "end_turn"}),
    )

    @anthropic.beta_async_tool
    async def look() -> str:
        """Looks."""
        return "seen"

    async with anthropic.AsyncAnthropic(base_url=router.url, api_key="none") as client:
        runner = client.beta.messages.tool_runner(max_tokens=9, tools=[look], **chat())
        await runner.until_done()

    first, second = (seen.json for seen in backend.seen())
    assert [one["role"] for one in second["messages"]] == ["user", "assistant", "user"]
    assert second["tools"] == first["tools"]


async def test_only_a_thread_that_continues_is_refused(start_backend, start_router):
    router = await start_router(await start_backend())
    thread = {"type": "continue", "previous_message_id": "msg_1"}

    refused = await router.post(chat(thread=thread), MESSAGES)

    assert (refused.status, "`thread`" in refused.error) == (400, True)
    assert refused.json["error"]["details"]["error_code"] == "thread_unsupported_request"
    for other in ({"type": "create"}, None, "text"):
        assert (await router.post(chat(thread=other), MESSAGES)).status == 200
