"""An engine whose /health passes is judged by what happens to its requests."""

import asyncio
import dataclasses
import errno
import json

import pytest

from tests.conftest import QUICK
from tests.support import sickness
from tests.support.prompts import (
    API_PATHS,
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    body_for,
    chat,
    words,
)
from tests.support.replies import answer, hang, reset, stream
from tests.support.sickness import OPENING, TOKEN
from tests.support.waiting import eventually, in_background, more_probes

TEXT = words(400)
P = chat(TEXT)
OTHER = words(400, "other")
IMPATIENT = dataclasses.replace(QUICK, stall_s=0.4)


@pytest.fixture
def start_pair(start_backend, start_router):
    """TEXT and OTHER go to the first backend."""

    async def start(intervals=QUICK, key=None):
        sick, well = await start_backend(api_key=key), await start_backend(api_key=key)
        for path in API_PATHS:
            sick.store(body_for(path, TEXT))
        sick.store(chat(OTHER))
        return sick, well, await start_router(sick, well, mode="always", intervals=intervals)

    return start


async def opens_and_hangs(seen):
    if seen.json.get("stream"):
        return await stream(OPENING[seen.request.path], hang)(seen)
    return await hang(seen)


async def warnings(router, backend):
    return " ".join(await router.state(backend, "warnings"))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("path", API_PATHS)
@pytest.mark.parametrize(
    "illness",
    [sickness.aborted(), sickness.opens_and_closes, sickness.shutting_down, opens_and_hangs],
    ids=["aborts", "sends nothing", "drains", "is paused"],
)
async def test_a_request_with_no_content_moves_unseen(start_pair, illness, path, streamed):
    sick, well, router = await start_pair(IMPATIENT)
    await router.post(body_for(path, f"{OTHER} {words(200)}"), path)  # shows the engine's pace
    sick.always["generate"] = illness
    reply = await router.post(body_for(path, TEXT, stream=streamed), path)
    assert (reply.status, reply.backend, sick.count()) == (200, well.url, 2)
    assert well.url.encode() in reply.body
    assert b"sick" not in reply.body
    await router.drained()


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, MESSAGES])
async def test_a_whole_reply_that_was_aborted_midway_moves_too(start_pair, path):
    sick, well, router = await start_pair()
    sick.always["generate"] = sickness.aborted(tokens=40)
    assert (await router.post(body_for(path, TEXT), path)).backend == well.url


async def test_an_empty_reply_from_the_last_engine_is_an_error(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    backend.always["generate"] = sickness.aborted()
    reply = await router.post(chat(stream=True))
    assert (reply.status, reply.error) == (502, "The backend failed: it gave the request up.")


def last_event(body):
    name, _, data = body.strip().rpartition(b"\n\n")[2].rpartition(b"data: ")
    return name.strip().decode(), json.loads(data)


@pytest.mark.parametrize("path", API_PATHS)
@pytest.mark.parametrize("ending", ["reset", "abort", "stall"])
async def test_a_stream_with_content_ends_with_its_apis_error_event(start_pair, path, ending):
    if (path, ending) == (RESPONSES, "abort"):
        pytest.skip("vLLM reports an aborted response as completed")
    sick, well, router = await start_pair(IMPATIENT)
    sent, got_it = OPENING[path] + TOKEN[path], asyncio.Event()
    last = {"reset": reset, "abort": sickness.abort_events(path, 1), "stall": hang}[ending]
    sick.script("generate", stream(sent, got_it, last))
    sick.always["generate"] = hang
    async with router.open(body_for(path, TEXT, stream=True), path) as reply:
        assert await reply.content.readexactly(len(sent)) == sent
        got_it.set()
        rest = await reply.read()
    name, data = last_event(rest)
    assert rest.count(b"data: ") == 1
    assert name == ("event: error" if path in (MESSAGES, RESPONSES) else "")
    assert data["error"]["message"].startswith("The backend failed")
    assert data.get("sequence_number") == (3 if path == RESPONSES else None)
    assert (well.count(), await router.metric("replies_total", outcome="cut")) == (0, 1)
    await router.drained()


async def test_keep_alives_pass_and_the_stream_can_still_move(start_pair):
    sick, well, router = await start_pair()
    got_it = asyncio.Event()
    sick.script("generate", stream(OPENING[RESPONSES], b": ping\n\n", got_it))
    async with router.open(body_for(RESPONSES, TEXT, stream=True), RESPONSES) as reply:
        assert await reply.content.readexactly(8) == b": ping\n\n"
        got_it.set()
        rest = await reply.read()
    assert well.url.encode() in rest
    assert rest.count(b"event: response.created") == 1


async def test_once_headers_have_gone_a_refusal_becomes_an_event(start_pair, monkeypatch):
    monkeypatch.setattr("router.proxy.relay.HOLD_HEADERS_S", 0.01)
    sick, well, router = await start_pair()
    got_it = asyncio.Event()
    sick.script("generate", stream(got_it, reset))
    well.script("generate", answer(400))
    async with router.open({**P, "stream": True}) as reply:
        got_it.set()
        _, data = last_event(await reply.read())
    assert data["error"]["code"] == 400
    assert "the mock answers 400" in data["error"]["message"]


@pytest.mark.parametrize("refusal", [sickness.full, sickness.shutting_down, sickness.aborted()])
async def test_engines_that_turn_a_request_away_use_up_no_tries(
    start_backend, start_router, refusal
):
    backends = [await start_backend() for _ in range(6)]
    for holder in backends[:4]:
        holder.store(P)
        holder.always["generate"] = refusal
    router = await start_router(*backends, mode="always")
    assert (await router.post(P)).status == 200
    assert [one.count() for one in backends[:4]] == [1] * 4


async def test_a_retry_passes_over_engines_whose_last_request_failed(start_backend, start_router):
    backends = [await start_backend() for _ in range(4)]
    for holder in backends[:3]:
        holder.store(P)
        holder.always["generate"] = answer(500)
    router = await start_router(*backends, mode="always")
    assert [(await router.post(P)).status for _ in range(3)] == [500, 200, 200]


async def test_a_500_that_is_not_about_a_media_url_moves(start_pair):
    sick, well, router = await start_pair()
    image = {"type": "image_url", "image_url": {"url": f"{sick.url}/fine.png"}}
    sick.always["generate"] = well.always["generate"] = answer(500)
    await router.post(chat([image]))
    assert (sick.count(), well.count()) == (1, 1)


@pytest.mark.parametrize("illness", [hang, answer(500)], ids=["hung", "failing"])
async def test_it_loses_its_traffic_and_returns_by_itself(start_pair, illness):
    sick, well, router = await start_pair(IMPATIENT)
    sick.always["generate"] = illness
    while await router.state(sick, "healthy"):
        well.held[0].clear()
        body = chat(words(400))
        sick.store(body)
        await router.applied(sick)
        assert (await router.post(body)).backend == well.url
    assert "until it recovers" in await warnings(router, sick)
    assert await router.metric("backend_up", backend=sick.url) == 0
    tried, canaries = sick.count(), sick.count("canary")
    await eventually(lambda: sick.count("canary") > canaries + 1)
    assert (await router.post(P)).backend == well.url
    assert sick.count() == tried

    del sick.always["generate"]

    await eventually(lambda: router.state(sick, "healthy"))
    assert await warnings(router, sick) == ""


async def test_a_frozen_engine_gives_up_all_its_requests(start_pair):
    sick, well, router = await start_pair(IMPATIENT)
    for kind in ("generate", "health", "metrics", "models", "version"):
        sick.hold(kind)
    replies = in_background(router.post({**P, "stream": bool(n % 2)}) for n in range(4))
    assert {(await reply).backend for reply in replies} == {well.url}
    assert await router.metric("retries_total", reason="stalled") == sick.count() > 0


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_long_wait_on_an_engine_that_makes_progress_is_never_cut(start_pair, streamed):
    busy, well, router = await start_pair(IMPATIENT)
    gate = busy.hold("generate")  # a canary would wait too
    (reply,) = in_background([router.post({**P, "stream": streamed})])
    for _ in range(50):  # three times the patience
        busy.generated_tokens += 1
        await more_probes(busy, 1)
    gate.set()
    assert ((await reply).backend, well.count()) == (busy.url, 0)


@pytest.mark.parametrize("key", [None, "secret"])
async def test_a_request_that_waits_outside_an_idle_engine_harms_nobody(start_pair, key):
    idle, well, router = await start_pair(IMPATIENT, key)
    headers, downloaded = {"Authorization": f"Bearer {key}"}, asyncio.Event()

    async def download(seen):
        await downloaded.wait()
        return await idle.as_usual(seen)

    await router.post(P, headers=headers)
    idle.script("generate", download)
    (reply,) = in_background([router.post(P, headers=headers)])
    await eventually(lambda: idle.count("canary") > 4)
    assert await router.state(idle, "healthy")
    downloaded.set()
    assert ((await reply).backend, well.count()) == (idle.url, 0)


async def test_a_step_may_take_as_long_as_its_tokens_need(start_pair):
    """Nothing shows of a step until it ends, and on a CPU that takes many seconds."""
    a, b, router = await start_pair(IMPATIENT)
    gates = a.hold("generate"), b.hold("generate")
    (reply,) = in_background([router.post(chat(words(2000)))])
    await more_probes(a, 40)
    for gate in gates:
        gate.set()
    assert ((await reply).status, a.count() + b.count()) == (200, 1)


async def test_without_gauges_a_full_engine_is_not_taken_for_a_hung_one(start_pair):
    busy, well, router = await start_pair(IMPATIENT)
    busy.always["metrics"] = answer(404)
    await more_probes(busy)
    gate = busy.hold("generate")
    (reply,) = in_background([router.post(P)])
    await eventually(lambda: busy.count("canary") > 3)
    gate.set()
    assert ((await reply).backend, well.count()) == (busy.url, 0)


async def test_with_nowhere_to_go_a_request_waits_for_the_engine(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend, intervals=IMPATIENT)
    resume = backend.hold("generate")
    (reply,) = in_background([router.post(chat())])
    await eventually(lambda: backend.count("canary") > 5)
    assert not await router.state(backend, "healthy")
    resume.set()
    assert ((await reply).status, backend.count()) == (200, 1)


@pytest.mark.parametrize(
    "fault", [reset, answer(500), sickness.aborted()], ids=["reset", "500", "abort"]
)
async def test_a_request_with_a_side_effect_never_runs_twice(start_pair, fault):
    sick, well, router = await start_pair()
    sick.always["generate"] = fault
    reply = await router.post(body_for(RESPONSES, TEXT, background=True), RESPONSES)
    assert reply.status in (500, 502)
    assert (sick.count(), well.count()) == (1, 0)


async def test_a_side_effect_that_was_turned_away_moves(start_pair):
    sick, well, router = await start_pair()
    sick.always["generate"] = sickness.full
    reply = await router.post(body_for(RESPONSES, TEXT, background=True), RESPONSES)
    assert (reply.status, reply.backend) == (200, well.url)


async def test_a_keyed_engine_whose_metrics_come_late_serves(start_backend, start_router):
    backend = await start_backend(api_key="k")
    backend.always["metrics"] = answer(500)
    router = await start_router(backend)
    for _ in range(8):
        assert (await router.post(P, headers={"Authorization": "Bearer k"})).status == 200
        backend.always.clear()
        await more_probes(backend, 1)
    await router.drained()


async def test_the_routers_own_shortage_is_not_blamed_on_a_backend(
    start_backend, start_router, monkeypatch, caplog
):
    backend = await start_backend()
    router = await start_router(backend)
    assert (await router.get("/ready")).status == 200  # the client keeps this connection
    refused = []

    async def no_descriptor(*_, **__):
        refused.append(1)
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr("router.upstream.KEEP_ALIVE_S", 0)
        patch.setattr(asyncio.get_running_loop(), "create_connection", no_descriptor)
        await eventually(lambda: len(refused) > 10)
        reply = await router.post(P)
    assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
    assert (await router.post(P)).status == 200
    assert backend.url not in caplog.text


async def test_a_tool_call_is_not_taken_for_an_abort(start_backend, start_router):
    fleet = [await start_backend() for _ in range(3)]
    call = {"type": "tool_use", "id": "t", "name": "log", "input": {"output_tokens": 0}}
    whole = {"id": "m", "content": [call], "stop_reason": "tool_use"}
    whole["usage"] = {"input_tokens": 0, "cache_read_input_tokens": 400, "output_tokens": 12}
    for one in fleet:
        one.always["generate"] = answer(200, whole)
    fleet[0].store(body_for(MESSAGES, TEXT))
    router = await start_router(*fleet, mode="always")
    for _ in range(3):
        assert (await router.post(body_for(MESSAGES, TEXT), MESSAGES)).status == 200
    warned = [await router.state(one, "warnings") for one in fleet]
    assert (sum(one.count() for one in fleet), warned) == (3, [[], [], []])


async def test_an_echoed_field_is_not_taken_for_an_abort(start_pair):
    backend, other, router = await start_pair()
    echo = {"metadata": {"finish_reason": "abort"}, "tools": [{"output_tokens": 0}]}
    last = {"type": "response.completed", "response": {**echo, "usage": {"output_tokens": 1}}}
    sent = OPENING[RESPONSES] + TOKEN[RESPONSES] + sickness.event(last)
    backend.script("generate", stream(sent))
    assert (await router.post(body_for(RESPONSES, TEXT, stream=True), RESPONSES)).body == sent
    assert other.count() == 0


@pytest.mark.parametrize("illness", [sickness.opens_and_closes, sickness.aborted()])
@pytest.mark.parametrize("fields", [{"request_id": "mine"}, {"background": True}])
async def test_an_engine_that_fails_only_side_effects_says_so_and_is_ejected(
    start_pair, illness, fields
):
    sick, well, router = await start_pair(IMPATIENT)
    sick.always["generate"] = illness
    body = body_for(RESPONSES, TEXT, stream=True, **fields)
    assert b"The backend failed" in (await router.post(body, RESPONSES)).body
    await eventually(lambda: router.state(sick, "healthy"), False)
    assert (await router.post(body, RESPONSES)).backend == well.url


async def test_an_engine_that_fails_nothing_but_canaries_returns(start_pair, monkeypatch):
    monkeypatch.setattr("router.fleet.health.FIRST_PAUSE_S", 0.01)
    sick, _, router = await start_pair(dataclasses.replace(QUICK, stall_s=0.1))
    sick.always["generate"] = answer(500)
    while await router.state(sick, "healthy"):
        await router.post(P)
    sick.script("generate", sick.as_usual)
    await eventually(lambda: router.state(sick, "healthy"))
    assert sick.count("canary") > 1


@pytest.mark.parametrize("path", API_PATHS)
async def test_a_stream_that_just_ends_gets_an_error(start_backend, start_router, path):
    backend = await start_backend()
    router = await start_router(backend)
    backend.script("generate", stream(OPENING[path] + TOKEN[path]))
    assert b'"error"' in (await router.post(body_for(path, stream=True), path)).body


async def test_an_unpredicted_hit_does_not_pass_for_speed(start_pair):
    slow, other, router = await start_pair(IMPATIENT)
    cached = chat(f"{OTHER} {words(2000, 'c')}")
    slow.store(cached, announce=False)
    assert (await router.post(cached)).backend == slow.url
    gate = slow.hold("generate")
    (reply,) = in_background([router.post(chat(f"{TEXT} {words(2000, 'n')}"))])
    await more_probes(slow, 40)
    gate.set()
    assert ((await reply).backend, other.count()) == (slow.url, 0)


async def test_the_pace_of_an_engine_that_reports_no_hits_comes_from_its_counters(start_pair):
    """Else a hang behind a long prompt would pass for one of a CPU's steps, of half a minute."""
    sick, well, router = await start_pair(IMPATIENT)
    sick.reports_cached_tokens = False
    assert (await router.post(chat(f"{OTHER} {words(8000, 'a')}"))).backend == sick.url
    await more_probes(sick, 6)
    sick.always["generate"] = hang
    assert (await router.post(chat(f"{TEXT} {words(8000, 'b')}"))).backend == well.url
    assert sick.count() == 2
