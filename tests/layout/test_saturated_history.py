"""What a busy router makes of matching by content, before engines with no KV events."""

import pytest

from tests.layout.test_levels import places_of_conversations
from tests.support.prompts import chat, words
from tests.support.replies import answer
from tests.support.waiting import eventually

LONG = words(400)


@pytest.fixture
def start_plain(start_backend, start_router, no_time_to_spare):
    async def start(lengths=(None, None)):
        renderer = await start_backend(events=False)
        backends = [await start_backend(events=False, max_model_len=one) for one in lengths]
        return await start_router(*backends, renderers=[renderer]), renderer, backends

    return start


def set_time(router, has_time):
    budget = router.inside.metrics.resolver.budget
    budget.credit_s = budget._burst_s = 1000 if has_time else 0


def holder_of(reply, backends):
    return next(one for one in backends if one.url == reply.backend)


async def renders_ended(router):
    await eventually(lambda: len(router.inside.metrics.resolver.renderers.tasks), 0)


async def test_conversations_stay_put_with_no_render(start_plain):
    router, renderer, _ = await start_plain([None] * 3)
    places = await places_of_conversations(router)
    assert [len(set(own)) for own in places.values()] == [1] * 7
    assert len({own[0] for own in places.values()}) > 1
    assert renderer.count("render") == 0
    assert await router.metric("background_renders_total", outcome="skipped") == 28


@pytest.mark.parametrize("media", [False, True])
@pytest.mark.parametrize("has_time", ["0011", "1100", "0101", "1010"])
async def test_they_do_as_the_time_for_renders_comes_and_goes(start_plain, has_time, media):
    router, _, _ = await start_plain([None] * 3)
    places = []
    for number, is_spare in enumerate(has_time):
        set_time(router, is_spare == "1")
        places.append(await places_of_conversations(router, media=media, turns=[number]))
        await renders_ended(router)
    assert [len({turn[user][0] for turn in places}) for user in range(7)] == [1] * 7


async def test_with_time_again_a_conversation_goes_by_its_tokens(start_plain):
    router, _, _ = await start_plain([None] * 3)
    first = await router.post(chat(LONG))
    set_time(router, True)
    await router.post(chat(LONG, "yes", words(96)))
    await eventually(lambda: router.metric("background_renders_total", outcome="done"), 1)
    third = await router.post(chat(LONG, "yes", words(96), "yes", words(50)))
    assert (third.backend, third.predicted) == (first.backend, 496)
    assert await router.metric("layouts_total", source="extension") == 1


async def test_a_render_behind_credits_no_engine_that_failed_the_request(start_plain):
    router, _, backends = await start_plain()
    first, body = await router.post(chat(LONG)), chat(LONG, "yes", words(400, "more"))
    set_time(router, True)
    holder = holder_of(first, backends)
    before = await router.credit(holder, body)
    holder.script("generate", answer(503))
    assert (await router.post(body)).backend != holder.url
    await renders_ended(router)
    assert await router.credit(holder, body) == before


async def test_a_retry_with_no_render_is_followed_to_the_engine_that_served(start_plain):
    router, _, backends = await start_plain()
    set_time(router, True)
    first, texts = await router.post(chat(LONG)), (LONG, "yes", words(4000, "more"))
    await renders_ended(router)
    set_time(router, False)
    holder_of(first, backends).script("generate", answer(503))
    second = await router.post(chat(*texts))
    assert second.backend != first.backend
    assert (await router.post(chat(*texts, "yes", "so?"))).backend == second.backend


@pytest.mark.parametrize("has_time", [True, False])
async def test_dense_text_keeps_away_from_a_context_that_is_too_short(start_plain, has_time):
    router, _, (short, _) = await start_plain([4096, 32768])
    set_time(router, True)
    for number in range(30):  # from which it learns that a token has two bytes
        await router.post(chat(f"l{number}" + " a" * 300))
        await renders_ended(router)
    set_time(router, has_time)
    before = short.count()
    for number in range(6):
        await router.post(chat(f"n{number}" + " a" * 3800, max_tokens=1000))
    assert short.count() == before


async def test_an_explanation_finds_what_the_request_would(start_plain):
    router, _, backends = await start_plain()
    first, body = await router.post(chat(LONG)), chat(LONG, "yes", "so?")
    holder = holder_of(first, backends)
    explained = await router.credit(holder, body)
    assert (await router.post(body)).predicted > 0
    assert explained > 0


async def test_conversations_stay_put_when_an_engine_with_events_joins(start_plain, start_backend):
    router, _, backends = await start_plain()
    texts = [words(400, f"u{user}-") for user in range(6)]
    before = [(await router.post(chat(text))).backend for text in texts]
    await router.keep(*backends, await start_backend())
    await eventually(lambda: any(x.cache.has_events for x in router.inside.proxy.fleet.ranks))
    assert [(await router.post(chat(text, "yes", "so?"))).backend for text in texts] == before


async def test_they_do_where_only_some_engines_have_events(
    start_backend, start_router, no_time_to_spare
):
    backends = [await start_backend(events=events) for events in (False, True, False)]
    places = await places_of_conversations(await start_router(*backends))
    assert [len(set(own)) for own in places.values()] == [1] * 7
    assert len({own[0] for own in places.values()}) > 1


async def test_an_explanation_goes_by_tokens_where_every_request_does(start_backend, start_router):
    backends = [await start_backend(events=False) for _ in range(2)]
    router = await start_router(*backends, mode="always")
    for backend in backends:
        backend.always["render"] = backend.always["tokenize"] = answer(400)
    holder = holder_of(await router.post(chat(LONG)), backends)
    for backend in backends:
        backend.always.clear()
    await router.post(chat("hello"))
    body = chat(LONG, "yes", "so?")
    explained = await router.credit(holder, body)
    assert explained == (await router.post(body)).predicted
