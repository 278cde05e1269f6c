import asyncio

import pytest
from aiohttp.test_utils import make_mocked_request
from prometheus_client import CollectorRegistry, Gauge

from router.admin.server import Admin
from tests.support.prompts import COMPLETIONS, body_for, chat, words
from tests.support.replies import answer, reset
from tests.support.waiting import eventually, in_background

P = chat(words(400))
PROMISED = {
    *("requests_total", "replies_total", "errors_total", "retries_total", "ttft_seconds_count"),
    *("router_delay_seconds_count", "render_seconds_count", "render_fallbacks_total"),
    *("backend_up", "in_flight", "queued_tokens", "open_requests", "body_bytes", "index_blocks"),
    *("prompt_tokens_total", "best_cached_tokens_total", "predicted_cached_tokens_total"),
    *("verified_predicted_cached_tokens_total", "verified_actual_cached_tokens_total"),
    *("exact_prediction_ratio", "verified_ratio", "prediction_mismatches_total"),
    *("event_gaps_total", "event_batches_lost_total", "events_skipped_total", "adoptions_total"),
}


async def series(router):
    return {(sample.name, *sorted(sample.labels.items())) for sample in await router.samples()}


async def test_a_page_in_slices_equals_one_made_at_once(start_backend, start_router, monkeypatch):
    async def names():
        lines = (await router.admin("/metrics")).body.splitlines()
        return [line if line.startswith(b"#") else line.rpartition(b" ")[0] for line in lines]

    router = await start_router(await start_backend())
    whole = await names()
    monkeypatch.setattr("router.admin.server.SERIES_PER_TURN", 3)
    assert await names() == whole


async def test_every_series_is_there_from_the_start_and_no_request_adds_one(
    start_backend, start_router
):
    a, b, down = [await start_backend() for _ in range(3)]
    await down.stop()
    router = await start_router(a, b, down, mode="always")
    at_start = await series(router)

    a.script("generate", reset, answer(400), answer(503))
    a.script("render", answer(500))
    for body in (P, P, {**P, "stream": True}, chat(model="typo"), b"{", chat(), chat()):
        await router.post(body)
    await router.post(P, "/v1/embeddings")
    await router.get("/nowhere")

    assert {f"warmroute_{name}" for name in PROMISED} <= {name for name, *_ in at_start}
    assert await series(router) == at_start


async def test_tokens_are_compared_over_the_replies_that_report_them(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend, mode="always")
    for body in (P, P, P, {**P, "stream": True}):  # the stream reports no usage
        await router.post(body)
    expected = {
        "prompt_tokens_total": 4 * 400,
        "best_cached_tokens_total": 3 * 384,
        "predicted_cached_tokens_total": 3 * 384,
        "verified_prompt_tokens_total": 3 * 400,
        "verified_predicted_cached_tokens_total": 2 * 384,
        "verified_actual_cached_tokens_total": 2 * 384,
        "verified_ratio": 3 / 4,
        "exact_prediction_ratio": 1,
        "ttft_seconds_count": 1,
        "router_delay_seconds_count": 4,
        "render_seconds_count": 4,
        "index_blocks": 25,
    }
    await router.applied(backend)
    assert {name: await router.metric(name) for name in expected} == expected
    assert await router.metric("requests_total", api="chat", basis="exact") == 4
    assert await router.metric("replies_total", outcome="ok") == 4


async def test_the_best_available_hit_shows_what_a_choice_gave_up(start_backend, start_router):
    a, b = await start_backend(), await start_backend()
    a.store(P)
    router = await start_router(a, b, mode="always", policy="round-robin")
    for _ in range(2):
        await router.post(P)
    assert await router.metric("best_cached_tokens_total") == 2 * 384
    assert await router.metric("predicted_cached_tokens_total") == 384


async def test_a_wrong_prediction_lowers_the_exact_share(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend, mode="always")
    await router.post(chat())
    backend.store(P, announce=False)
    await router.post(P)
    assert await router.metric("exact_prediction_ratio") == 0.5


async def test_layouts_are_counted_by_source(start_backend, start_router):
    router = await start_router(await start_backend(), await start_backend())
    await router.post(P)
    await router.post(P)
    await router.post(body_for(COMPLETIONS, [1, 2, 3]), COMPLETIONS)
    sources = ("rendered", "memo", "token_ids")
    assert [await router.metric("layouts_total", source=one) for one in sources] == [1, 1, 1]


async def test_a_failed_render_is_counted_and_the_request_goes_by_content(
    start_backend, start_router
):
    backend = await start_backend()
    router = await start_router(backend, mode="always")
    backend.script("render", answer(500))
    reply = await router.post(P)
    assert (reply.status, reply.basis) == (200, "estimated")
    assert await router.metric("render_fallbacks_total", reason="error") == 1


async def test_a_router_with_only_an_encoder_is_not_ready(start_backend, start_router):
    combined, encoder = await start_backend(), await start_backend()
    encoder.settings = {"role": "encode"}
    router = await start_router(combined, encoder)
    assert await router.metric("ready") == 1
    await combined.stop()
    await eventually(lambda: router.metric("ready"), 0)
    assert await router.metric("backend_up") == 1


@pytest.mark.parametrize(("series_each", "turns"), [(4, 0), (100, 14)])
async def test_a_scrape_gives_way_by_its_size_and_not_for_every_family(series_each, turns):
    registry = CollectorRegistry()
    for number in range(70):
        gauge = Gauge(f"family_{number}", "text", ["backend"], registry=registry)
        for backend in range(series_each):
            gauge.labels(backend).set(1)
    admin = Admin(registry, None, None, None, None, ())
    (scrape,) = in_background([admin.handle(make_mocked_request("GET", "/metrics"))])
    await asyncio.sleep(0)
    given = 0
    while not scrape.done():
        given += 1
        await asyncio.sleep(0)
    assert given == turns
    assert scrape.result().body.count(b"\nfamily_") == 70 * series_each
