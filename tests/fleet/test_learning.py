"""What the router learns where events do not tell: history, adoption, and repair from replies."""

import pytest

from tests.support.prompts import COMPLETIONS, body_for, chat, media_part, render, words
from tests.support.replies import answer
from tests.support.waiting import eventually, more_probes

P = chat(words(400))
SYSTEM = words(320, "rule")


@pytest.mark.parametrize("mode", ["auto", "always"])
async def test_without_events_routing_history_stands_in(start_backend, start_router, mode, caplog):
    a, b = await start_backend(events=False), await start_backend(events=False)
    router = await start_router(a, b, mode=mode)
    first, second = await router.post(P), await router.post(P)
    assert (second.backend, second.predicted, second.basis) == (first.backend, 384, "estimated")
    await more_probes(a, 8)
    assert caplog.text.count(f"{a.url} publishes no KV events") == 1
    assert "--kv-events-config" in caplog.text


@pytest.mark.parametrize("has_metrics", [True, False])
async def test_history_is_dropped_when_the_engine_restarts(
    start_backend, start_router, has_metrics
):
    backend = await start_backend(events=False)
    if not has_metrics:
        backend.always["metrics"] = backend.always["sources"] = answer(404)
    router = await start_router(backend, mode="always")
    await router.post(P)
    assert await router.credit(backend, P) == 384
    await backend.stop()
    if not has_metrics:
        await eventually(lambda: router.state(backend, "healthy"), False)
    await backend.start()
    await eventually(lambda: router.credit(backend, P), 0)


@pytest.mark.parametrize("how", ["restart", "publisher restart", "sleep"])
async def test_encoded_images_are_forgotten_with_the_cache(start_backend, start_router, how):
    backend = await start_backend(events=how != "restart")
    router = await start_router(backend, mode="always")
    (rank,) = router.inside.proxy.fleet.ranks
    await router.post(chat([media_part("AAAA")]))
    assert len(rank.encoder) == 1
    if how == "sleep":
        backend.awake = False
    else:
        await (backend if how == "restart" else backend.publisher).restart()
    await eventually(lambda: len(rank.encoder), 0)


async def test_an_engine_that_caches_nothing_gets_no_credit(start_backend, start_router):
    backend = await start_backend(events=False)
    backend.caches = False
    router = await start_router(backend, mode="always")
    assert [(await router.post(P)).predicted for _ in range(2)] == [0, 0]
    assert "--no-enable-prefix-caching" in (await router.state(backend, "warnings"))[0]


async def test_a_router_that_starts_late_replays_what_it_missed(start_engine, start_router):
    engines = [await start_engine(), await start_engine()]
    first = await (await start_router(*engines)).post(chat(words(400), max_tokens=1))
    second = await (await start_router(*engines)).post(chat(words(400), max_tokens=1))
    assert (second.backend, second.predicted, second.basis) == (first.backend, 400, "exact")


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("replay", ["topic", None])
@pytest.mark.parametrize("mode", ["auto", "always"])
async def test_one_request_teaches_a_prefix_whose_events_are_gone(
    start_backend, start_router, mode, replay, streamed
):
    backend = await start_backend(replay=replay)
    backend.reports_cached_tokens = False  # so that only adoption can teach it
    backend.store(chat(SYSTEM))
    backend.publisher.history.clear()
    backend.publisher.publish()
    router = await start_router(backend, mode=mode)
    later = chat(f"{SYSTEM} {words(40, 'later')}")
    assert await router.credit(backend, later) == 0

    await router.post(chat(f"{SYSTEM} {words(40, 'first')}", stream=streamed))

    await eventually(lambda: router.metric("adoptions_total"), 1)
    assert await router.credit(backend, later) == 320


async def test_credit_from_an_inflated_count_goes_once_a_reply_contradicts_it(
    start_backend, start_router
):
    backend = await start_backend()
    chain = backend.chain(P)
    backend.publisher.publish(chain.stored(), chain.stored(), chain.removed())
    router = await start_router(backend, mode="always")
    backend.script("generate", reply_with(400, cached=160))
    assert (await router.post(P)).predicted == 384
    await eventually(lambda: router.credit(backend, P), 160)
    assert await router.metric("prediction_mismatches_total", cause="phantom") == 1


async def test_a_reply_adds_credit_that_no_event_announced(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend, mode="always")
    backend.store(P, announce=False)
    assert (await router.post(P)).predicted == 0
    assert await router.metric("prediction_mismatches_total", cause="missing") == 1
    assert await router.metric("index_blocks") == 24


def reply_with(prompt_tokens, cached):
    usage = {"prompt_tokens": prompt_tokens, "prompt_tokens_details": {"cached_tokens": cached}}
    return answer(200, {"usage": usage})


@pytest.mark.parametrize(
    ("fields", "prompt_tokens", "cause"),
    [
        ({"n": 2}, 400, "parallel"),
        ({"kv_transfer_params": {"do_remote_prefill": True}}, 400, "parallel"),
        ({}, 399, "layout"),
    ],
)
async def test_a_reply_that_proves_nothing_repairs_nothing(
    start_backend, start_router, fields, prompt_tokens, cause
):
    backend = await start_backend()
    backend.store(P)
    router = await start_router(backend, mode="always", allow_engine_fields=True)
    backend.script("generate", reply_with(prompt_tokens, cached=0))
    await router.post({**P, **fields})
    assert await router.metric("prediction_mismatches_total", cause=cause) == 1
    assert await router.credit(backend, P) == 384


async def test_a_batch_of_prompts_repairs_nothing(start_backend, start_router):
    backend = await start_backend()
    backend.store(P)
    router = await start_router(backend, mode="always")
    backend.script("render", answer(200, [render(P).reply(), render(chat()).reply()]))
    backend.script("generate", reply_with(401, cached=0))
    await router.post(body_for(COMPLETIONS, [words(400), "hello"]), COMPLETIONS)
    assert await router.metric("prediction_mismatches_total", cause="parallel") == 1
    assert await router.credit(backend, P) == 384


async def test_an_eviction_after_the_dispatch_explains_a_miss(start_backend, start_router):
    backend = await start_backend()
    backend.store(P)
    router = await start_router(backend, mode="always")

    async def evict_and_compute_again(seen):
        backend.publisher.publish(backend.chain(P).removed(), backend.chain(P).stored())
        await router.applied(backend)
        return await reply_with(400, cached=0)(seen)

    backend.script("generate", evict_and_compute_again)
    await router.post(P)
    assert await router.metric("prediction_mismatches_total", cause="evicted") == 1
    assert await router.credit(backend, P) == 384


async def test_lasting_disagreement_gives_one_warning_with_the_cure(
    start_backend, start_router, caplog
):
    backend, renderer = await start_backend(), await start_backend()
    renderer.render = lambda body: render({**body, "system": "another template"})
    router = await start_router(backend, renderers=[renderer], mode="always")

    for number in range(20):
        await router.post(chat(words(100, number)))

    assert caplog.text.count("makes other tokens than its renderer") == 1
    assert "chat template" in (await router.state(backend, "warnings"))[0]
    renderer.render = render
    for number in range(40):
        await router.post(chat(words(100, f"after{number}x")))
    assert await router.state(backend, "warnings") == []


async def test_an_engine_that_reports_no_hits_is_told_the_flag(start_backend, start_router, caplog):
    backend = await start_backend()
    backend.reports_cached_tokens = False
    router = await start_router(backend, mode="always")
    for _ in range(3):
        await router.post(P)
    assert caplog.text.count("--enable-prompt-tokens-details") == 1
    assert await router.metric("verified_ratio") == 0
