"""Replicas that differ in `--max-model-len`."""

import pytest

from router.engines.base import Failure
from router.engines.vllm import diagnose
from tests.support.prompts import API_PATHS, MESSAGES, MODEL, body_for, chat, words
from tests.support.replies import answer, stream
from tests.support.waiting import eventually

SMALL, LARGE = 1000, 8000
TOO_LONG = answer(400, {"error": {"message": "This model's maximum context length is 9 tokens."}})


@pytest.fixture
async def small(start_backend):
    return await start_backend(max_model_len=SMALL)


@pytest.fixture
async def large(start_backend):
    return await start_backend(max_model_len=LARGE)


@pytest.mark.parametrize("path", API_PATHS)
async def test_a_long_prompt_is_rendered_and_served_where_it_fits(start_router, small, large, path):
    router = await start_router(small, large, mode="always")
    for seed in "abcd":
        reply = await router.post(body_for(path, words(2000, seed)), path)
        assert (reply.status, reply.backend, reply.basis) == (200, large.url, "exact")
    assert (small.count(), small.count("render")) == (0, 0)


async def test_a_route_with_no_layout_leaves_room_for_the_reply(start_router, small, large):
    router, body = await start_router(small, large), chat("Hi", max_tokens=SMALL)
    replies = [await router.post(body, "/cohere/v2/chat") for _ in range(4)]
    assert {reply.backend for reply in replies} == {large.url}


async def test_short_prompts_use_both(start_router, small, large):
    router = await start_router(small, large, mode="always")
    replies = [await router.post(chat(words(50, seed))) for seed in "abcd"]
    assert {reply.backend for reply in replies} == {small.url, large.url}


@pytest.mark.parametrize(("limit", "fits"), [(100, True), (101, False), (None, False)])
async def test_the_reply_needs_room_too(start_router, small, large, limit, fits):
    body = chat(words(SMALL - 100), max_tokens=limit)
    small.store(body)
    router = await start_router(small, large, mode="always")
    assert (await router.post(body)).backend == (small if fits else large).url


@pytest.mark.parametrize("renders", [True, False])
async def test_a_conversation_that_outgrows_its_engine_moves(start_router, small, large, renders):
    turns = [words(300, seed) for seed in "abcdefg"]
    small.store(chat(turns[0]))
    for backend in () if renders else (small, large):
        backend.always["render"] = answer(403)
    router = await start_router(small, large)
    replies = [await router.post(chat(*turns[:count])) for count in (1, 3, 5, 7)]
    assert [reply.status for reply in replies] == [200] * 4
    assert [reply.backend for reply in replies[2:]] == [large.url] * 2


@pytest.mark.parametrize("path", [*API_PATHS, "/v1/embeddings"])
async def test_a_refusal_moves_the_request_past_all_that_are_as_short(
    start_backend, start_router, large, path
):
    smalls = [await start_backend(max_model_len=SMALL) for _ in range(5)]
    for backend in smalls:
        backend.always["generate"] = backend.always["other"] = TOO_LONG
    router = await start_router(*smalls, large)
    reply = await router.post(body_for(path), path)
    assert (reply.status, reply.backend) == (200, large.url)
    assert sum(one.count() + one.count("other") for one in smalls) == 1
    assert await router.metric("retries_total", reason="too_long") == 1


async def test_a_refusal_inside_a_stream_moves_it_and_blames_nobody(start_router, small, large):
    said = b"The decoder prompt (length 1200) is longer than the maximum model length of 1000."
    event = b'event: error\ndata: {"error":{"type":"internal_error","message":"%s"}}\n\n' % said
    small.always["generate"] = stream(event)
    body = body_for(MESSAGES, words(100), stream=True)
    small.store(body)
    router = await start_router(small, large, mode="always")
    for _ in range(4):
        assert (await router.post(body, MESSAGES)).backend == large.url
    assert small.count()
    assert await router.state(small, "healthy")
    assert await router.metric("retries_total", reason="status") == 0


async def test_a_prompt_that_fits_nowhere_gets_the_longest_engines_error(
    start_router, small, large
):
    router = await start_router(small, large)
    reply = await router.post(chat(words(LARGE)))
    assert (reply.status, reply.error) == (
        400,
        f"This model's maximum context length is {LARGE} tokens.",
    )
    assert (small.count(), large.count()) == (0, 1)


async def test_few_are_tried_of_engines_that_tell_no_length(start_backend, start_router):
    backends = [await start_backend() for _ in range(6)]
    for backend in backends:
        backend.always["generate"] = TOO_LONG
    reply = await (await start_router(*backends)).post(chat())
    assert (reply.status, sum(backend.count() for backend in backends)) == (400, 3)


async def test_the_client_may_try_again_while_the_long_engine_is_down(start_router, small, large):
    router = await start_router(small, large)
    await large.stop()
    await eventually(lambda: router.state(large, "healthy"), False)
    reply = await router.post(chat(words(2000)))
    assert (reply.status, "context length over 1,000" in reply.error) == (503, True)


async def test_engines_that_check_keys_tell_their_length_too(start_backend, start_router):
    small, large = [await start_backend(max_model_len=x, api_key="k") for x in (SMALL, LARGE)]
    router = await start_router(small, large, mode="always")
    for seed in "abcd":
        reply = await router.post(chat(words(2000, seed)), headers={"Authorization": "Bearer k"})
        assert reply.status == 200
    assert small.count() == 0


async def test_each_prompt_of_a_batch_has_its_own_context(start_router, small, large):
    for backend in (small, large):
        backend.max_model_len, listed = None, backend.max_model_len  # the mock would add them up
        backend.always["models"] = answer(200, {"data": [{"id": MODEL, "max_model_len": listed}]})
        backend.always["render"] = answer(403)
    router = await start_router(small, large)
    path = "/v1/completions"
    bodies = [body_for(path, [words(50, f"{x}{n}") for n in range(40)]) for x in "abcd"]
    assert {(await router.post(one, path)).backend for one in bodies} == {small.url, large.url}


@pytest.mark.parametrize(("fields", "refusals"), [({}, 1), ({"truncate_prompt_tokens": -1}, 0)])
async def test_an_engine_renders_what_is_too_long_for_the_render_server(
    start_router, small, large, fields, refusals
):
    router = await start_router(large, renderers=[small], mode="always")
    assert (await router.post(chat(words(2000), **fields))).basis == "exact"
    assert (small.count("render"), large.count("render")) == (refusals, 1)
    assert (await router.post(chat(words(20), **fields))).basis == "exact"
    assert large.count("render") == 1


@pytest.mark.parametrize(
    "said",
    [
        b"This model's maximum context length is 4096 tokens. However, your prompt contains",
        b"Input length (5000) exceeds model's maximum context length (4096).",
        b"max_tokens=5000 cannot be greater than max_model_len=4096.",
        b"The decoder prompt (length 5000) is longer than the maximum model length of 4096.",
        b"The engine prompt length 5000 exceeds the max_model_len 4096.",
    ],
)
def test_vllms_words_for_it_are_known(said):
    assert Failure.TOO_LONG in diagnose(400, said)
    assert Failure.TOO_LONG not in diagnose(0, said)  # a model may write them as well
