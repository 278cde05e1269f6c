"""Which backends get traffic."""

import asyncio

import pytest

from tests.support.prompts import chat, words
from tests.support.replies import answer, hang, reset, stream
from tests.support.waiting import eventually, in_background, more_probes

P = chat(words(400))


async def probe(backend, *statuses):
    """Answers the next probes so, and holds the one after. Returns the gate that lets it go."""
    gate, reached = asyncio.Event(), asyncio.Event()

    async def held(seen):
        reached.set()
        await gate.wait()
        return await backend.as_usual(seen)

    backend.script("health", *(answer(status) for status in statuses), held)
    await reached.wait()
    return gate


async def test_two_failed_probes_cost_neither_traffic_nor_credit(start_backend, start_router):
    a, b = await start_backend(), await start_backend()
    a.store(P)
    router = await start_router(a, b)
    await probe(a, 500, 500, 200, 500, 500)
    reply = await router.post(P)
    assert (reply.backend, reply.predicted) == (a.url, 384)


async def test_a_slow_probe_does_not_take_a_busy_backend_out(
    start_backend, start_router, monkeypatch, caplog
):
    backend = await start_backend()
    router = await start_router(backend)
    monkeypatch.setattr("router.fleet.monitor.PROBE_TIMEOUT_S", 0.2)
    hung = backend.count("health")
    backend.script("health", hang)
    await eventually(lambda: backend.count("health") > hung)
    await probe(backend)
    assert (await router.get("/ready")).status == 200
    assert "gets no traffic" not in caplog.text


async def test_three_failed_probes_stop_new_traffic_and_two_good_ones_restore_it(
    start_backend, start_router
):
    a, b = await start_backend(), await start_backend()
    a.store(P)
    router = await start_router(a, b)
    finish = asyncio.Event()
    a.script("generate", stream(b"data: 1\n\n", finish, b"data: 2\n\n"))

    async with router.open({**P, "stream": True}) as open_stream:
        second_good_probe = await probe(a, 500, 500, 500, 200)
        assert not await router.state(a, "healthy")
        assert {(await router.post(chat(f"q{n}"))).backend for n in range(4)} == {b.url}
        finish.set()
        assert await open_stream.read() == b"data: 1\n\ndata: 2\n\n"

    second_good_probe.set()
    await eventually(lambda: router.credit(a, P), 384)
    assert await router.state(a, "warnings") == []


async def test_readiness_follows_the_last_backend(start_backend, start_router):
    async def readiness():
        return (await router.get("/ready")).status

    a, b = await start_backend(), await start_backend()
    router = await start_router(a, b)
    await a.stop()
    await eventually(lambda: router.state(a, "healthy"), False)
    assert await readiness() == 200
    await b.stop()
    await eventually(readiness, 503)
    await a.start()
    await eventually(readiness, 200)
    assert (await router.post(P)).backend == a.url


@pytest.mark.parametrize("seen_down", [True, False])
async def test_another_model_at_an_old_address_answers_nothing_for_the_old_one(
    start_backend, start_router, seen_down
):
    a, b = await start_backend(events=False), await start_backend(events=False)
    router = await start_router(a, b, policy="round-robin")
    await a.stop()
    if seen_down:
        await eventually(lambda: router.state(a, "healthy"), False)
    a.model = "other"
    await a.start()

    replies = [await router.post(P) for _ in range(6)]

    assert {(reply.status, reply.backend) for reply in replies} == {(200, b.url)}
    assert a.count() <= (0 if seen_down else 1)
    await eventually(lambda: router.credit(a, chat(model="other")), 0)


async def test_a_model_whose_backends_are_down_is_unavailable_and_not_unknown(
    start_backend, start_router
):
    a, b = await start_backend(), await start_backend(model="other")
    router = await start_router(a, b)
    await a.stop()
    await eventually(lambda: router.state(a, "healthy"), False)
    reply = await router.post(P)
    assert (reply.status, reply.error) == (503, "No backend that serves `mock` is available.")


@pytest.mark.parametrize("fault", [answer(500), reset], ids=["500", "reset"])
@pytest.mark.parametrize("kind", ["metrics", "sources", "version"])
async def test_a_failing_status_route_costs_neither_traffic_nor_credit(
    start_backend, start_router, caplog, kind, fault
):
    backend = await start_backend()
    backend.store(P)
    router = await start_router(backend)
    backend.always[kind] = fault
    before = backend.count("models")
    await eventually(lambda: backend.count("models") > before + 1)
    await more_probes(backend)
    assert await router.credit(backend, P) == 384
    assert await router.state(backend, "version") == "0.35.0"
    assert "gets no traffic" not in caplog.text


@pytest.mark.parametrize(
    "fault",
    [answer(404), answer(200, b"\xff<html>"), answer(200, {"data": [7], "0": {"endpoint": 1}})],
    ids=["missing", "not JSON", "wrong shape"],
)
async def test_a_server_that_tells_nothing_of_itself_still_serves(
    start_backend, start_router, fault
):
    backend = await start_backend(events=False)
    backend.always = dict.fromkeys(("models", "version", "sources", "metrics"), fault)
    router = await start_router(backend)
    assert (await router.post(P)).status == 200


async def test_a_request_outlives_the_removal_of_a_backend_that_it_was_asking(
    start_backend, start_router
):
    a, b = await start_backend(), await start_backend()
    router = await start_router(a, b)
    a.hold("models")
    b.adapters.append("tuned")
    (reply,) = in_background([router.get("/v1/models")])
    await eventually(lambda: a.open("models"))
    await router.keep(b)
    assert len((await reply).json["data"]) == 2


async def test_a_router_that_lists_itself_says_so_and_routes_past_it(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    await router.keep(backend, router)

    warnings = await eventually(lambda: router.state(router, "warnings"))

    assert "is this router itself" in " ".join(warnings)
    assert {(await router.post(chat(f"q{n}"))).backend for n in range(4)} == {backend.url}
    assert await router.metric("requests_total") == 4


@pytest.mark.parametrize(
    ("key", "advice"), [(None, "set backend_api_key"), ("wrong", "refuses the backend_api_key")]
)
async def test_a_missing_key_is_told_from_a_wrong_one(start_backend, start_router, key, advice):
    backend = await start_backend(api_key="right")
    router = await start_router(backend, backend_api_key=key)
    (warning,) = await router.state(backend, "warnings")
    assert advice in warning
