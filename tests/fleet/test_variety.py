"""Fleets whose backends differ: in model, version, adapters, block size and ranks."""

import asyncio

import pytest

from tests.support.prompts import RESPONSES, body_for, chat, render, words
from tests.support.replies import hang
from tests.support.waiting import abandon, eventually, in_background, more_probes

P = chat(words(400))
RANK = "X-data-parallel-rank"


async def test_a_request_goes_only_to_backends_of_its_model(start_backend, start_router):
    a, b = await start_backend(), await start_backend(model="other")
    a.store(P)
    router = await start_router(a, b)
    replies = [await router.post({**P, "model": "other"}) for _ in range(3)]
    assert {reply.backend for reply in replies} == {b.url}
    assert (replies[0].predicted, a.count(), a.count("render")) == (0, 0, 0)


@pytest.mark.parametrize("difference", [{"version": "0.32.0"}, {"root": "/another/path"}])
@pytest.mark.parametrize("has_renderer", [False, True])
async def test_each_group_is_predicted_from_its_own_layout(
    start_backend, start_router, difference, has_renderer, caplog
):
    usual, odd = await start_backend(), await start_backend(**difference)
    odd.render = lambda body: render({**body, "system": words(16, "template")})
    usual.store(chat(words(100)))
    odd.store(P)
    renderers = [await start_backend()] if has_renderer else []
    router = await start_router(usual, odd, renderers=renderers, mode="always")

    assert (await router.credit(usual, P), await router.credit(odd, P)) == (96, 400)
    reply = await router.post(P)

    assert (reply.backend, reply.predicted, reply.basis) == (odd.url, 400, "exact")
    assert await router.metric("predictions_matched_total") == 1
    assert (usual.count("render") == 0) == has_renderer
    assert caplog.text.count("cannot render for") == has_renderer


async def test_block_sizes_may_differ(start_backend, start_router):
    small, large = await start_backend(), await start_backend(block_size=128)
    body = chat(words(250))
    small.store(body)
    large.store(body)
    router = await start_router(small, large)
    assert (await router.credit(small, body), await router.credit(large, body)) == (240, 128)
    assert await router.state(large, "block_size") == 128


async def test_an_adapter_loaded_just_now_is_served_and_credited_apart_from_its_base(
    start_backend, start_router
):
    a, b, renderer = [await start_backend() for _ in range(3)]
    b.store(P)
    router = await start_router(a, b, renderers=[renderer], mode="always")
    b.adapters.append("tuned")
    replies = [await router.post({**P, "model": "tuned"}) for _ in range(2)]
    assert [(reply.backend, reply.predicted) for reply in replies] == [(b.url, 0), (b.url, 384)]
    assert await router.metric("predictions_matched_total", basis="exact") == 2


async def test_an_adapter_loaded_during_a_round_of_questions_is_found(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    gate = backend.hold("version")
    await eventually(lambda: backend.open("version"))  # its models have been listed already
    backend.adapters.append("tuned")
    (reply,) = in_background([router.post(chat(model="tuned"))])
    await eventually(lambda: reply.done() or router.metric("open_requests"))
    gate.set()
    assert (await reply).status == 200


async def test_an_adapter_unloaded_from_one_backend_is_served_by_another(
    start_backend, start_router
):
    a, b = await start_backend(), await start_backend()
    a.adapters, b.adapters = ["tuned"], ["tuned"]
    body = {**P, "model": "tuned"}
    a.store(body)
    router = await start_router(a, b, renderers=[await start_backend()])
    a.adapters = []
    reply = await router.post(body)
    assert (reply.status, reply.backend) == (200, b.url)


async def test_mistyped_models_do_not_flood_the_engines(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    before = backend.count("models")
    replies = await asyncio.gather(*(router.post(chat(model=f"typo{n}")) for n in range(100)))
    assert {reply.status for reply in replies} == {404}
    assert backend.count("models") - before < 25


@pytest.mark.parametrize("ranks", [(0, 1), (2, 3)], ids=["all ranks", "one node's ranks"])
async def test_each_rank_is_a_target_with_its_own_cache(start_backend, start_router, ranks):
    backend = await start_backend(ranks=ranks)
    backend.store(P, position=1)
    router = await start_router(backend, mode="always")

    reply = await router.post(P, headers={RANK: "0"})

    assert (reply.predicted, reply.basis) == (384, "exact")
    assert backend.seen()[0].headers.getall(RANK) == ["1"]
    offers = (await router.explain(P))["backends"]
    assert {offer["rank"]: offer["cached_tokens"] for offer in offers} == {
        ranks[0]: 0,
        ranks[1]: 384,
    }


@pytest.mark.parametrize("events", [True, False])
async def test_load_is_spread_and_counted_by_rank(start_backend, start_router, events):
    backend = await start_backend(ranks=(0, 1), events=events)
    router = await start_router(backend)
    backend.always["generate"] = hang
    clients = in_background(router.post(chat(words(50, n))) for n in range(4))
    await eventually(backend.open, 4)
    assert sorted(seen.headers[RANK] for seen in backend.seen()) == ["0", "0", "1", "1"]
    assert await router.metric("in_flight", rank="1") == 2
    await abandon(clients)


async def test_responses_on_an_engine_that_ignores_the_rank_are_not_called_exact(
    start_backend, start_router
):
    backend = await start_backend(ranks=(0, 1), version="0.32.0+cpu")
    router = await start_router(backend, mode="always")
    assert (await router.post(body_for(RESPONSES), RESPONSES)).basis == "estimated"
    assert (await router.post(P)).basis == "exact"


async def test_ranks_that_go_away_get_no_more_traffic(start_backend, start_router):
    backend = await start_backend(ranks=(0, 1))
    backend.store(P, position=1)
    router = await start_router(backend, mode="always")
    backend.ranks = [0]
    await eventually(lambda: router.metric("backend_up"), 1)
    await more_probes(backend)
    assert (await router.post(P)).predicted == 0
    assert RANK not in backend.seen()[0].headers
