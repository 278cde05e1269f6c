"""The causes of misses, through a running router."""

import json

import pytest

from router import cpu
from router.insight.tally import CAUSES
from router.routing import reader, recorder
from tests.support.prompts import COMPLETIONS, MODEL, body_for, chat, words
from tests.support.replies import answer
from tests.support.waiting import eventually

P = chat(words(400))
TENANTS = {name: {"api_key": f"key-{name}"} for name in ("ours", "theirs")}


@pytest.fixture(autouse=True)
def time_to_analyze(monkeypatch):
    """However slow the machine is, and though clients and engines share the router's process."""
    for name in ("BURST_S", "MAX_BACKLOG_S"):
        monkeypatch.setattr(recorder, name, 60)


def stamped(number):
    return chat(f"time {number:04} {words(398, 'rule')}")


async def causes(router, total, **labels):
    """Once they add up to that."""
    await eventually(lambda: router.metric("recomputed_tokens_total", **labels), total)
    found = {x: await router.metric("recomputed_tokens_total", cause=x, **labels) for x in CAUSES}
    return {cause: tokens for cause, tokens in found.items() if tokens}


def computed(*backends):
    return sum(one.queried_tokens - one.hit_tokens for one in backends)


async def insight(router, tenant=None):
    headers = {"x-api-key": f"key-{tenant}"} if tenant else {}
    return (await router.admin("/insight", headers=headers)).json


@pytest.mark.parametrize("renders", [True, False], ids=["render", "no render"])
@pytest.mark.parametrize("usage", ["hit", "length", "none"])
@pytest.mark.parametrize("events", [True, False], ids=["events", "no events"])
async def test_a_mix_adds_up_to_the_engines_counters_on_every_level(
    start_backend, start_router, events, usage, renders
):
    backend = await start_backend(events=events)
    backend.reports_cached_tokens = usage == "hit"
    backend.layout_routes = {"render"} if renders else set()
    router = await start_router(backend, mode="always" if renders else "auto")
    plain = chat(words(400, "text"))  # with as many bytes to a token as the others
    for body in (plain, plain, plain | {"cache_salt": "a"}, *map(stamped, range(3))):
        await router.post(body | {"stream": usage == "none"})

    found = await causes(router, computed(backend))

    expected = {"new": 2 * 400 + 4 * 16, "isolated": 384, "prompt_changed": 2 * 384}
    # Without tokens the shares are estimates, and depend on where the counters' readings fall.
    error = 150 if usage == "none" and not renders else 0
    nothing = dict.fromkeys(CAUSES, 0)
    assert nothing | found == pytest.approx(nothing | expected, abs=error)
    assert await router.metric("recomputed_gpu_seconds_total", cause="isolated", model=MODEL) > 0


@pytest.mark.parametrize("body", [P, body_for(COMPLETIONS, list(range(1000, 1400)))])
async def test_an_announced_eviction(start_backend, start_router, body):
    backend, path = (
        await start_backend(),
        COMPLETIONS if "prompt" in body else "/v1/chat/completions",
    )
    router = await start_router(backend)
    await router.post(body, path)
    await causes(router, 400)
    backend.held[0].clear()
    backend.publisher.publish(backend.chain(body).removed())
    await router.applied(backend)
    await router.post(body, path)
    assert await causes(router, 800) == {"new": 416, "evicted": 384}
    assert await router.metric("evicted_tokens_total") == 384


@pytest.mark.parametrize("events", [True, False])
async def test_a_restart(start_backend, start_router, events):
    backend = await start_backend(events=events)
    router = await start_router(backend, mode="always")
    await router.post(P)
    await backend.stop()
    await eventually(lambda: router.state(backend, "healthy"), False)
    await backend.start()
    await eventually(lambda: router.state(backend, "healthy"))
    await router.post(P)
    assert await causes(router, 800) == {"new": 416, "restart": 384}
    assert (await insight(router))["advice"][0]["change"] == "POST /drain"


@pytest.mark.parametrize("mode", ["always", "auto"])
async def test_a_prompt_that_another_engine_holds(start_backend, start_router, mode):
    backends = await start_backend(), await start_backend()
    router = await start_router(*backends, mode=mode, policy="round-robin")
    for _ in range(2):
        await router.post(P)
    assert await causes(router, 800) == {"new": 416, "elsewhere": 384}
    assert (await insight(router))["advice"][0]["change"] == "--policy cache-aware"


async def test_an_engine_that_caches_nothing_is_named_with_its_flag(start_backend, start_router):
    backend = await start_backend()
    backend.caches = False
    router = await start_router(backend)
    for _ in range(2):
        await router.post(P)
    assert await causes(router, 800) == {"new": 416, "unknown": 384}
    assert (await insight(router))["advice"][0]["change"] == "--no-enable-prefix-caching"


async def test_a_small_cache_is_forecast_with_its_cures(start_engine, start_router):
    engine = await start_engine(num_gpu_blocks=200)
    router = await start_router(engine, models={MODEL: {"kv_bytes_per_token": 10**7}})
    larger = await start_engine(num_gpu_blocks=400)
    prompt_tokens = cached_tokens = 0
    for number in [*range(8)] * 4:
        body = chat(words(600, f"d{number}x"), max_tokens=1)
        await router.post(body)
        async with router.http.post(f"{larger.url}/v1/chat/completions", json=body) as reply:
            usage = (await reply.json())["usage"]
        prompt_tokens += usage["prompt_tokens"]
        cached_tokens += usage["prompt_tokens_details"]["cached_tokens"]
    await causes(router, prompt_tokens)
    report = await insight(router)

    doubled = pytest.approx(cached_tokens / prompt_tokens, abs=0.01)
    assert await router.metric("forecast_hit_ratio", multiple="2") == doubled
    fp8, tier, replicas = report["advice"]
    assert (fp8["change"], fp8["hit_rate_gain"]) == ("--kv-cache-dtype fp8", doubled)
    config = json.loads(tier["change"].removeprefix("--kv-transfer-config ").strip("'"))
    assert config["kv_connector_extra_config"] == {"cpu_bytes_to_use": 6400 * 10**7}
    assert replicas["title"] == "Double the replicas"


async def test_only_a_tenants_key_shows_its_fields_and_nothing_of_others(
    start_backend, start_router
):
    router = await start_router(await start_backend(), tenants=TENANTS)
    for name, body in (("theirs", stamped(0)), ("theirs", stamped(1)), ("ours", stamped(1))):
        await router.post(body, headers={"x-api-key": f"key-{name}"})
    assert await causes(router, 400, tenant="ours") == {"new": 16, "isolated": 384}

    whole, own = await insight(router), await insight(router, "ours")

    assert {(one["tenant"], one["change"]) for one in whole["advice"]} == {
        ("theirs", "first_message"),
        ("ours", "tenants.<name>.cache_group"),
    }
    assert {one["cause"]: one["tokens"] for one in own["causes"] if one["tokens"]} == {"new": 400}
    assert (own["advice"], own["caches"], own["prompt_changes"]) == ([], [], [])
    assert "theirs" not in json.dumps(own)

    theirs = await insight(router, "theirs")
    assert [one["field"] for one in theirs["prompt_changes"]] == ["messages[0] (user)"]
    assert theirs["advice"][0]["change"] == "messages[0] (user)"
    assert "rule" not in json.dumps(theirs)
    for keyless in (whole, await insight(router, "nobody")):
        assert keyless["prompt_changes"] == []
        assert "messages[" not in json.dumps(keyless) and "near token" not in json.dumps(keyless)


async def test_tenants_are_not_compared_if_they_might_reach_the_admin_port(
    start_backend, start_router, monkeypatch
):
    monkeypatch.setattr(recorder, "_LOOPBACK", ())
    router = await start_router(await start_backend(), tenants=TENANTS)
    for name, body in (("theirs", P), ("ours", P), ("ours", P | {"cache_salt": "own"})):
        await router.post(body, headers={"x-api-key": f"key-{name}"})
    assert await causes(router, 800, tenant="ours") == {"new": 416, "isolated": 384}


async def test_many_idle_tenants_get_no_series(start_backend, start_router):
    tenants = TENANTS | {f"idle{n}": {"api_key": f"key-{n}"} for n in range(200)}
    router = await start_router(await start_backend(), tenants=tenants)
    await router.post(P, headers={"x-api-key": "key-ours"})

    async def series():
        return (await router.admin("/metrics")).body.count(b"warmroute_recomputed_tokens_total{")

    await eventually(series, len(CAUSES))


@pytest.mark.parametrize(("workers", "padding"), [(1, reader.WHOLE_BODY_BYTES), (2, 10_000)])
async def test_a_body_that_another_process_reads_is_analyzed(
    start_backend, start_router, workers, padding
):
    router = await start_router(await start_backend(), workers=workers)
    for number in range(2):
        await router.post(stamped(number) | {"user": "x" * padding})
    assert await causes(router, 800) == {"new": 416, "prompt_changed": 384}


async def test_with_no_time_left_requests_are_only_counted(
    start_backend, start_router, monkeypatch
):
    monkeypatch.setattr(recorder, "LEAST_SHARE", 0)
    monkeypatch.setattr(recorder, "IDLE_SHARE", 0)
    router = await start_router(await start_backend())
    budget = router.inside.metrics.recorder.budget
    budget.credit_s = 0
    await router.post(P)
    assert await causes(router, 400) == {"unknown": 400}
    assert await router.metric("unanalyzed_prompt_tokens_total") == 400

    budget.credit_s = 60

    async def is_analyzed():
        await router.post(chat(words(40, str(await router.metric("requests_total")))))
        skipped = await router.metric("unanalyzed_prompt_tokens_total")
        return await router.metric("recomputed_tokens_total") > skipped

    await eventually(is_analyzed)
    # Any prompt may be one of those that were skipped.
    assert await router.metric("recomputed_tokens_total", cause="new") == 0


async def test_a_saturated_router_forfeits_its_burst(start_backend, start_router, monkeypatch):
    monkeypatch.setattr(recorder, "LEAST_SHARE", 0)
    router = await start_router(await start_backend())
    monkeypatch.setattr(cpu, "SATURATED", 0)

    async def skipped():
        await router.post(P)
        return await router.metric("unanalyzed_prompt_tokens_total")

    await eventually(skipped)


async def test_the_report_forgets_and_the_metrics_do_not(start_backend, start_router, monkeypatch):
    monkeypatch.setattr(recorder, "TIDY_S", 0)
    monkeypatch.setattr(recorder, "POLL_S", 0.005)
    backend = await start_backend()
    router = await start_router(backend)
    backend.script("generate", answer(400))
    for number in range(3):
        await router.post(stamped(number))
    await causes(router, 800)
    assert (await insight(router))["advice"]

    monkeypatch.setattr(recorder, "WINDOW_S", 0)

    async def advice():
        return (await insight(router))["advice"]

    await eventually(advice, [])
    assert await causes(router, 800) == {"new": 416, "prompt_changed": 384}
