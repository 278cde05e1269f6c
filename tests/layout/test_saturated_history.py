"""What a busy router makes of matching by content, before engines with no KV events."""

import pytest

from tests.layout.test_saturated import LONG, no_time_to_spare, set_time_to_spare  # noqa: F401
from tests.support.prompts import chat, words
from tests.support.replies import answer
from tests.support.waiting import eventually


@pytest.fixture
def start_plain(start_backend, start_router, no_time_to_spare):  # noqa: F811
    async def start(lengths=(None, None)):
        renderer = await start_backend(events=False)
        backends = [await start_backend(events=False, max_model_len=one) for one in lengths]
        return await start_router(*backends, renderers=[renderer]), renderer, backends

    return start


def set_time(router, has_time):
    set_time_to_spare(router.inside.metrics.resolver.budget, has_time)


async def renders_ended(router):
    await eventually(lambda: len(router.inside.metrics.resolver.renderers.tasks), 0)


def fail_once(backends):
    """The first engine that gets a request fails it. Gives a list that gains that engine."""
    failed = []
    for backend in backends:

        async def handler(seen, backend=backend):
            if failed:
                return await backend.as_usual(seen)
            failed.append(backend)
            return await answer(503)(seen)

        backend.always["generate"] = handler
    return failed


async def test_a_render_behind_credits_no_engine_that_failed_the_request(start_plain):
    router, _, backends = await start_plain()
    await router.post(chat(LONG))
    set_time(router, True)
    failed, body = fail_once(backends), chat(LONG, "yes", words(400, "more"))
    assert (await router.post(body)).backend != failed[0].url
    await renders_ended(router)
    assert await router.credit(failed[0], body) <= 400


async def test_a_retry_with_no_render_is_followed_to_the_engine_that_served(start_plain):
    router, _, backends = await start_plain()
    set_time(router, True)
    await router.post(chat(LONG))
    await renders_ended(router)
    set_time(router, False)
    failed, texts = fail_once(backends), (LONG, "yes", words(4000, "more"))
    second = await router.post(chat(*texts))
    assert second.backend != failed[0].url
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
    holder = next(one for one in backends if one.url == first.backend)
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
