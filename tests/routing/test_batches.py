"""A request with several prompts or samples is placed by all of them."""

import time

import pytest
from aiohttp import web

from tests.support.prompts import CHAT, COMPLETIONS, MODEL, body_for, chat, render, words
from tests.support.replies import hang
from tests.support.waiting import abandon, eventually, in_background

TEXTS = [words(200, f"p{number}-") for number in range(32)]
HEAVY = {
    "samples": (CHAT, chat(words(200), n=32)),
    "beams": (CHAT, chat(words(200), n=32, use_beam_search=True)),
    "prompts": (COMPLETIONS, body_for(COMPLETIONS, TEXTS)),
    "conversations": (f"{CHAT}/batch", {"messages": [chat(one)["messages"] for one in TEXTS]}),
}


async def render_each(seen):
    prompts = seen.json["prompt"]
    return web.json_response([render({"prompt": one}).reply() for one in prompts])


@pytest.mark.parametrize("name", HEAVY)
async def test_later_requests_keep_clear_of_it(start_backend, start_router, name):
    backends = [await start_backend() for _ in range(2)]
    for backend in backends:
        backend.always["generate"] = backend.always["other"] = hang

    def loads():
        return sorted(backend.open() + backend.open("other") for backend in backends)

    router, (path, body) = await start_router(*backends), HEAVY[name]
    ranks = router.inside.proxy.fleet.ranks
    clients = in_background([router.post(body, path)])
    await eventually(loads, [0, 1])
    for number in range(8):
        # Else a quick machine would find a prefill queue, which is a good reason to go elsewhere.
        await eventually(lambda: all(rank.prefilled_at < time.monotonic() for rank in ranks))
        clients += in_background([router.post(chat(words(200, f"later{number}-")))])
        await eventually(lambda: sum(loads()), number + 2)
    assert loads() == [1, 8]
    await abandon(clients)
    await router.drained()
    assert not any(rank.sequences or rank.reread_tokens for rank in ranks)


async def test_its_sequences_are_not_taken_for_another_routers(start_backend, start_router):
    backend = await start_backend()
    router, backend.always["generate"] = await start_router(backend), hang
    clients = in_background([router.post(chat(n=32))])
    await eventually(backend.open)
    backend.other_requests = 31
    (rank,) = router.inside.proxy.fleet.ranks
    await eventually(lambda: rank.report.running, 32)
    assert rank.foreign == 0
    await abandon(clients)


async def test_it_goes_where_most_of_it_is_cached(start_backend, start_router):
    has_longest, has_others = await start_backend(), await start_backend()
    longest = words(400, "long")
    has_longest.store({"prompt": longest})
    for text in TEXTS:
        has_others.store({"prompt": text})
    has_longest.always["render"] = has_others.always["render"] = render_each
    router = await start_router(has_longest, has_others, mode="always")
    reply = await router.post(body_for(COMPLETIONS, [longest, *TEXTS]), COMPLETIONS)
    assert reply.backend == has_others.url


async def test_a_batch_of_texts_to_embed_weighs_all_its_tokens(start_backend, start_router):
    backend = await start_backend()
    router, backend.always["other"] = await start_router(backend), hang
    body = {"model": MODEL, "input": ["four" * 1000] * 100}
    clients = in_background([router.post(body, "/v1/embeddings")])
    await eventually(lambda: backend.open("other"))
    assert await router.metric("queued_tokens") == pytest.approx(100_000, rel=0.01)
    await abandon(clients)
