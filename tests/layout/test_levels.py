"""Engines with no flags, and renders that fail, still get cache-aware routing."""

import json
import random

import pytest

from router.layout.content import ContentLayouts
from router.protocol.request import Caller, read_request
from tests.support.prompts import (
    API_PATHS,
    CHAT,
    COMPLETIONS,
    RESPONSES,
    body_for,
    chat,
    media_part,
    text_part,
    words,
)
from tests.support.replies import answer, reset
from tests.support.waiting import eventually

SYSTEM = words(300, "rule")


@pytest.fixture
def start_plain(start_backend, start_router):
    async def start(routes=(), events=False, count=3, **options):
        backends = [await start_backend(events=events, **options) for _ in range(count)]
        for backend in backends:
            backend.layout_routes, backend.reports_cached_tokens = set(routes), False
            backend.always["other"] = answer(404)
        return await start_router(*backends), backends

    return start


def turn(path, user, number, media):
    texts = [words(200, f"u{user}t{n}-") for n in range(2 * number + 1)]
    if path == COMPLETIONS:
        return body_for(path, " ".join([SYSTEM, *texts]))
    texts[0] = [media_part(f"P{user}"), text_part("what")] if media else texts[0]
    messages = [{"role": "system", "content": SYSTEM}, *chat(*texts)["messages"]]
    return body_for(path, messages) if path == RESPONSES else {**chat(), "messages": messages}


async def places_of_conversations(router, path=CHAT, media=False, turns=range(4)):
    places, order = {user: [] for user in range(7)}, random.Random(0)
    for number in turns:
        for user in order.sample(list(places), len(places)):
            places[user].append((await router.post(turn(path, user, number, media), path)).backend)
    return places


@pytest.mark.parametrize("events", [False, True], ids=["history", "events"])
@pytest.mark.parametrize("routes", [(), ("tokenize",)], ids=["content", "tokenize"])
@pytest.mark.parametrize(("path", "media"), [*((path, False) for path in API_PATHS), (CHAT, True)])
async def test_conversations_keep_their_engines(start_plain, routes, events, path, media):
    router, _ = await start_plain(routes, events)
    places = await places_of_conversations(router, path, media)
    assert [len(set(own)) for own in places.values()] == [1] * 7
    assert len({own[0] for own in places.values()}) > 1


@pytest.mark.parametrize("failure", [answer(500), answer(400), answer(200, b"?"), reset])
@pytest.mark.parametrize("from_turn", [0, 1])
async def test_they_do_while_every_render_fails(start_plain, failure, from_turn):
    router, backends = await start_plain(("render",), events=True)
    before = await places_of_conversations(router, turns=range(from_turn))
    await eventually(lambda: router.metric("render_seconds_count"), 7 * from_turn)
    for backend in backends:
        backend.always["render"] = failure
    after = await places_of_conversations(router, turns=range(from_turn, 5))
    assert [len({*before[user], *after[user]}) for user in after] == [1] * 7
    assert (await router.state(backends[0], "levels"))["layouts"] == "content"
    assert "--enable-scale-out" not in str(await router.state(backends[0], "warnings"))


async def test_tokens_and_events_make_an_exact_prediction_under_a_salt(start_plain):
    router, backends = await start_plain(("tokenize",), events=True)
    body = chat(words(100), cache_salt="mine")
    backends[1].store(body)
    await router.applied(backends[1])
    reply = await router.post(body)
    assert (reply.backend, reply.predicted, reply.basis) == (backends[1].url, 96, "exact")


async def test_a_tokenize_route_that_is_wrong_is_given_up(start_plain):
    router, backends = await start_plain(("tokenize",), events=True, count=2)
    for backend in backends:
        backend.always["tokenize"] = answer(200, {"tokens": list(range(1, 50))})
    for number in range(24):
        await router.post(chat(words(100, f"p{number}-")))
    first, again = [await router.post(chat(words(400))) for _ in range(2)]
    assert (again.backend, again.basis) == (first.backend, "estimated")
    assert again.predicted > 300


async def test_each_level_is_named_with_its_cost_and_its_flag(start_plain):
    router, (backend, _) = await start_plain(("tokenize",), count=2)
    while (await router.post(chat(words(100, str(backend.count()))))).backend != backend.url:
        await router.post(chat(words(50, str(random.random()))))
    await router.post(json.loads(backend.seen()[-1].body))
    levels = {"layouts": "tokenize", "cache": "history", "checks": "counters"}
    assert await router.state(backend, "levels") == levels
    said = " ".join(await router.state(backend, "warnings"))
    for flag in ("--enable-scale-out", "--kv-events-config", "--enable-prompt-tokens-details"):
        assert said.count(flag) == 1

    async def counted():
        return (await router.state(backend, "totals"))["engines"]["hit_tokens"]

    await eventually(counted, backend.hit_tokens)


async def test_history_ages_with_all_that_the_engine_writes(start_plain):
    router, (backend,) = await start_plain(count=1, gpu_blocks=100)
    body = chat(words(400))
    await router.post(chat("shows that there is no route"))
    await router.explain(body)
    await router.post(body)
    assert await router.credit(backend, body) > 350
    backend.queried_tokens += 100_000  # another router's prompts
    await eventually(lambda: _is_below(router, backend, body, 150))


async def _is_below(router, backend, body, tokens):
    return await router.credit(backend, body) < tokens


def by_content(body, path=CHAT):
    outline = read_request(path, json.dumps(body).encode(), Caller(0)).outline()
    return ContentLayouts().prompt(None, outline, 0).layout.tokens


def shuffled(value, order):
    if isinstance(value, dict):
        return {key: shuffled(value[key], order) for key in order.sample(list(value), len(value))}
    return [shuffled(item, order) for item in value] if isinstance(value, list) else value


TOOL = {"type": "function", "function": {"name": "f", "description": words(80)}}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
AGENT = chat([media_part("AAAA"), text_part(words(50))], tools=[TOOL])
AGENT["messages"] += [
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": "ok"},
]


@pytest.mark.parametrize("seed", range(5))
def test_content_is_the_same_in_any_order_of_keys(seed):
    assert by_content(shuffled(AGENT, random.Random(seed))) == by_content(AGENT)


def test_content_is_the_same_with_fields_that_reach_no_prompt():
    noisy = json.loads(json.dumps(AGENT)) | {"client_metadata": {"turn_id": "7"}, "unheard_of": 1}
    noisy["messages"][1] |= {"content": None, "refusal": None, "annotations": []}
    noisy["messages"][0]["content"][0]["image_url"]["detail"] = "auto"
    noisy["messages"][2]["content"] = [{**text_part("ok"), "cache_control": {"type": "ephemeral"}}]
    assert by_content(noisy) == by_content(AGENT)


@pytest.mark.parametrize(
    "change",
    [
        {"tools": []},
        {"cache_salt": "s"},
        {"model": "other"},
        chat([media_part("BBBB"), text_part(words(50))]),
    ],
)
def test_content_differs_with_what_does_reach_it(change):
    same, changed = by_content(AGENT), by_content(AGENT | change)
    tools_bytes = len(json.dumps([TOOL])) if "messages" in change else 0
    assert same[tools_bytes:][:64] != changed[tools_bytes:][:64]
