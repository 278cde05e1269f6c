"""The render behind a request leaves a media URL to the engine, and may fail without harm."""

import asyncio

import pytest

from tests.support.prompts import chat, media_part, text_part, words
from tests.support.replies import answer, hang, stream
from tests.support.waiting import eventually, more_probes

TOKEN = b"data: {}\n\n"


@pytest.fixture
def first_is_sampled(monkeypatch):
    monkeypatch.setattr("router.layout.resolver.SAMPLE_EVERY", 1)


def with_url(backend, number, **fields):
    picture = {"type": "image_url", "image_url": {"url": f"{backend.url}/{number}.png"}}
    return chat([picture, text_part(words(100))], **fields)


async def test_a_url_is_rendered_only_after_the_first_token(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend, mode="always")
    begin, finish = asyncio.Event(), asyncio.Event()
    backend.script("generate", stream(begin, TOKEN, finish, TOKEN))

    reply = asyncio.ensure_future(router.post(with_url(backend, 0, stream=True)))
    await eventually(backend.count, 1)
    await more_probes(backend)
    assert backend.count("render") == 0

    begin.set()
    await eventually(lambda: backend.count("render"), 1)
    finish.set()
    assert (await reply).body == TOKEN * 2


async def test_a_url_that_the_engine_refused_is_not_rendered(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend, mode="always")
    backend.script("generate", answer(422))

    assert (await router.post(with_url(backend, 0))).status == 422

    await more_probes(backend)
    assert backend.count("render") == 0


@pytest.mark.parametrize(
    "failure", [answer(422), answer(500), answer(502), hang], ids=["422", "500", "502", "hang"]
)
async def test_renders_of_used_up_urls_blame_no_renderer(start_backend, start_router, failure):
    backend = await start_backend()
    router = await start_router(backend, mode="always", render={"timeout_s": 0.05})
    backend.always["render"] = failure

    for number in range(1, 9):
        assert (await router.post(with_url(backend, number))).status == 200
        await eventually(
            lambda: router.metric("background_renders_total", outcome="url_failed"), number
        )

    assert await router.state(backend, "warnings") == []
    assert await router.metric("memo_bytes") == 0


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_render_after_the_reply_settles_its_prediction(
    start_backend, start_router, first_is_sampled, streamed
):
    backend = await start_backend()
    router = await start_router(backend)
    backend.store(chat([media_part("AAAA"), text_part(words(100))]))
    await router.applied(backend)
    body = chat([media_part("AAAA"), text_part(words(200))], stream=streamed)
    gate = backend.hold("render")

    reply = await router.post(body | {"stream_options": {"include_usage": True}})
    await router.applied(backend)
    gate.set()

    assert (reply.basis, reply.predicted) == ("estimated", 0)
    await eventually(lambda: router.metric("predictions_matched_total", basis="exact"), 1)
    state = (await router.admin("/state")).json
    (decision,), sums = state["decisions"], state["totals"]["verified"]
    hit = decision["actual_tokens"]
    assert 100 < hit < decision["prompt_tokens"] - 64
    assert (decision["basis"], decision["predicted_tokens"]) == ("exact", hit)
    assert {sums[f"{name}_cached_tokens"] for name in ("best", "predicted", "actual")} == {hit}


async def test_without_its_render_an_estimate_is_still_counted(
    start_backend, start_router, first_is_sampled
):
    backend = await start_backend()
    router = await start_router(backend)
    backend.always["render"] = answer(500)
    backend.store(chat(words(100)))

    await router.post(chat(words(100)))

    await eventually(lambda: router.metric("prediction_mismatches_total", cause="estimate"), 1)
    sums = (await router.admin("/state")).json["totals"]["verified"]
    assert [sums[f"{name}_cached_tokens"] for name in ("best", "predicted", "actual")] == [
        96,
        0,
        96,
    ]


async def test_the_warning_about_cached_tokens_clears_when_they_come(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend, mode="always")
    backend.reports_cached_tokens = False
    for _ in range(2):
        await router.post(chat(words(100)))
    await eventually(lambda: router.state(backend, "warnings"))

    backend.reports_cached_tokens = True
    await router.post(chat(words(100)))

    await eventually(lambda: router.state(backend, "warnings"), [])
