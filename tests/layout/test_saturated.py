"""What a router with no CPU time to spare renders, and what it still has to find."""

import pytest

from router.layout import resolver
from tests.support.prompts import chat, words
from tests.support.replies import hang
from tests.support.waiting import abandon, eventually, in_background

LONG = words(400)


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
