"""What a router with no CPU time to spare renders, and what it still has to find."""

import math

import pytest

from router.layout import memo, resolver
from tests.layout.test_levels import places_of_conversations
from tests.support.prompts import chat, words
from tests.support.replies import hang
from tests.support.waiting import abandon, eventually, in_background

LONG = words(400)


@pytest.fixture
def no_time_to_spare(monkeypatch):
    for name in ("LEAST_SHARE", "IDLE_SHARE", "BURST_S"):
        monkeypatch.setattr(resolver, name, 0)
    monkeypatch.setattr(resolver, "SAMPLE_EVERY", math.inf)
    monkeypatch.setattr(memo, "_GAIN_FALL", 1)


def set_time_to_spare(budget, has_time):
    budget.credit_s = budget._burst_s = 1000 if has_time else 0


@pytest.fixture
def start_saturated(start_backend, start_router, no_time_to_spare):
    """Gives a router that has found that new prompts gain nothing, its renderer and its engines."""

    async def start():
        renderer = await start_backend(events=False)
        backends = [await start_backend() for _ in range(2)]
        router = await start_router(*backends, renderers=[renderer])
        await router.post(chat(words(100, "first")))
        await eventually(lambda: router.metric("render_seconds_count", kind="text"), 1)
        return router, renderer, backends

    return start


async def test_it_renders_no_new_prompt(start_saturated):
    router, renderer, _ = await start_saturated()
    for number in range(5):
        await router.post(chat(words(100, f"new{number}-")))
    assert await router.metric("background_renders_total", outcome="skipped") == 5
    assert renderer.count("render") == 1
    await eventually(lambda: len(router.inside.metrics.resolver.skipped), 0)


async def test_it_still_renders_a_sample(start_saturated, monkeypatch):
    router, renderer, _ = await start_saturated()
    monkeypatch.setattr(resolver, "SAMPLE_EVERY", 1)
    await router.post(chat(LONG))
    await eventually(lambda: renderer.count("render"), 2)


@pytest.mark.parametrize(
    "texts",
    [(LONG, "ok", "who?"), (LONG, "ok", "who?", "I", "so?"), (LONG, "why?")],
    ids=["repeat", "next turn", "another question"],
)
async def test_what_follows_an_unrendered_request_finds_its_cache(start_saturated, texts):
    router, renderer, _ = await start_saturated()
    first = await router.post(chat(LONG, "ok", "who?"))
    await eventually(lambda: router.metric("event_batches_total"), 2)
    second = await router.post(chat(*texts))
    assert (second.backend, second.predicted) == (first.backend, 400)
    # That gain was foreseen, so it makes no new prompt wait.
    await router.post(chat(words(100, "new")))
    assert renderer.count("render") == 2


async def test_it_renders_every_other_turn(start_saturated):
    router, renderer, _ = await start_saturated()
    texts, backends = [], set()
    for turn in range(12):
        texts.append(words(100, f"q{turn:02}-"))
        backends.add((await router.post(chat(*texts))).backend)
        await eventually(lambda: router.metric("event_batches_total"), turn + 2)
        texts.append("yes")
    assert len(backends) == 1
    assert renderer.count("render") == 1 + 6


async def test_a_repeat_joins_one_that_is_still_in_prefill(start_saturated):
    router, _, backends = await start_saturated()
    sent = []
    for backend in backends:
        backend.always["generate"] = hang
    for count in (1, 2):
        sent += in_background([router.post(chat(words(4000)))])
        await eventually(lambda: sum(one.open() for one in backends), count)
    assert sorted(one.open() for one in backends) == [0, 2]
    await abandon(sent)


@pytest.fixture
async def without_events(start_backend, start_router, no_time_to_spare):
    renderer = await start_backend(events=False)
    backends = [await start_backend(events=False) for _ in range(3)]
    return await start_router(*backends, renderers=[renderer]), renderer


async def test_without_events_conversations_stay_put_with_no_render(without_events):
    router, renderer = without_events
    places = await places_of_conversations(router)
    assert [len(set(own)) for own in places.values()] == [1] * 7
    assert len({own[0] for own in places.values()}) > 1
    assert renderer.count("render") == 0
    assert await router.metric("background_renders_total", outcome="skipped") == 28


@pytest.mark.parametrize("media", [False, True])
@pytest.mark.parametrize("has_time", ["0011", "1100", "0101", "1010"])
async def test_they_do_as_the_time_for_renders_comes_and_goes(without_events, has_time, media):
    router, _ = without_events
    inside, places = router.inside.metrics.resolver, []
    for number, is_spare in enumerate(has_time):
        set_time_to_spare(inside.budget, is_spare == "1")
        places.append(await places_of_conversations(router, media=media, turns=[number]))
        await eventually(lambda: len(inside.renderers.tasks), 0)
    assert [len({turn[user][0] for turn in places}) for user in range(7)] == [1] * 7


async def test_with_time_again_a_conversation_goes_by_its_tokens(without_events):
    router, _ = without_events
    first = await router.post(chat(LONG))
    set_time_to_spare(router.inside.metrics.resolver.budget, True)
    await router.post(chat(LONG, "yes", words(96)))
    await eventually(lambda: router.metric("background_renders_total", outcome="done"), 1)
    third = await router.post(chat(LONG, "yes", words(96), "yes", words(50)))
    assert (third.backend, third.predicted) == (first.backend, 496)
    assert await router.metric("layouts_total", source="extension") == 1


async def test_an_engine_without_events_among_others_has_its_prompts_rendered(
    start_backend, start_router, no_time_to_spare
):
    plain = await start_backend(events=False)
    router = await start_router(plain, await start_backend())
    for number in range(8):
        await router.post(chat(words(100, f"new{number}-")))
    assert plain.count() > 1
    for seen in plain.seen():
        await eventually(lambda body=seen.json: router.credit(plain, body), 96)
