"""A request is sent again only before its first content, and only for a backend's fault."""

import asyncio
import json

import pytest

from router.fleet.monitor import Intervals
from router.upstream import KEEP_ALIVE_S
from tests.support.prompts import CHAT, MESSAGES, RESPONSES, body_for, chat, media_part, words
from tests.support.replies import answer, hang, reset, stream
from tests.support.sickness import OPENING, failure
from tests.support.waiting import eventually, in_background

P = chat(words(400))
NEVER = Intervals(probe_s=3600, identify_s=3600, busy_report_s=3600)
DEAD_CORE = "EngineCore encountered an issue. See stack trace (above) for the root cause."


def openai_error(code):
    error = {"message": 'about "code": 502', "type": "Error", "param": None, "code": code}
    return f"data: {json.dumps({'error': error})}\n\ndata: [DONE]\n\n".encode()


def messages_error(kind):
    event = {"type": "error", "error": {"type": kind, "message": "text"}}
    return f"event: error\ndata: {json.dumps(event)}\n\n".encode()


@pytest.fixture
async def holder_and_spare(start_backend, start_router):
    """P goes to the first backend, and the router learns of faults only through requests."""
    holder, spare = await start_backend(), await start_backend()
    holder.store(P)
    return holder, spare, await start_router(holder, spare, mode="always", intervals=NEVER)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        *((answer(status), "status") for status in (500, 502, 503, 504)),
        (reset, "disconnected"),
        (stream(reset), "disconnected"),
        *((stream(openai_error(code)), "status") for code in (500, 503)),
        *((stream(messages_error(kind)), "status") for kind in ("api_error", "internal_error")),
    ],
    ids=[
        *("500", "502", "503", "504", "reset", "reset after the headers"),
        *("streamed 500", "streamed 503", "streamed api_error", "streamed internal_error"),
    ],
)
async def test_a_fault_before_the_first_byte_goes_unseen(holder_and_spare, fault, reason):
    holder, spare, router = holder_and_spare
    holder.script("generate", fault)
    reply = await router.post({**P, "stream": True})
    assert (reply.status, reply.backend, reply.predicted) == (200, spare.url, 0)
    assert holder.seen()[0].body == spare.seen()[0].body
    assert await router.metric("retries_total", reason=reason) == 1
    assert await router.metric("requests_total") == 1
    await router.drained()


async def test_a_backend_that_stopped_unannounced_is_passed_over(holder_and_spare):
    holder, spare, router = holder_and_spare
    await holder.stop()
    assert [(await router.post(P)).backend for _ in range(3)] == [spare.url] * 3
    assert not await router.state(holder, "healthy")


async def test_a_backend_killed_while_it_computes_is_replaced(holder_and_spare):
    holder, spare, router = holder_and_spare
    holder.script("generate", hang)
    (reply,) = in_background([router.post(P)])
    await eventually(holder.open)
    await holder.stop()
    assert (await reply).backend == spare.url


@pytest.mark.parametrize("status", [400, 401, 404, 413, 422, 429])
async def test_a_clients_mistake_is_not_retried_and_never_counts_against_health(
    holder_and_spare, status
):
    holder, spare, router = holder_and_spare
    holder.always["generate"] = answer(status)
    for _ in range(5):
        reply = await router.post(P)
        assert (reply.status, reply.error) == (status, f"the mock answers {status}")
    assert (holder.count(), spare.count()) == (5, 0)
    assert await router.state(holder, "healthy")


@pytest.mark.parametrize(
    ("events", "outcome"),
    [
        (openai_error(400), "client_error"),
        (messages_error("invalid_request_error"), "client_error"),
        (b"data: {}\n\n" * 2000 + openai_error(500), "backend_error"),
        (b"data: {}\n\n" + messages_error("api_error"), "backend_error"),
        (b'data: {"text": "\\nevent: error", "error": null}\n\n', "ok"),
    ],
    ids=["400", "invalid", "late 500", "late api_error", "only in the text"],
)
async def test_any_other_error_in_a_stream_is_relayed_and_counted_as_what_it_is(
    holder_and_spare, events, outcome
):
    holder, spare, router = holder_and_spare
    holder.script("generate", stream(events))
    assert (await router.post({**P, "stream": True})).body == events
    assert spare.count() == 0
    assert await router.metric("replies_total", outcome=outcome) == 1


async def test_a_dead_engine_is_not_taken_for_a_broken_media_url(start_backend, start_router):
    a, b = await start_backend(), await start_backend()
    router = await start_router(a, b, policy="round-robin")
    a.always["generate"] = answer(500, {"error": {"message": DEAD_CORE, "code": 500}})
    image = {"type": "image_url", "image_url": {"url": f"{a.url}/fine.png"}}
    assert {(await router.post(chat([image]))).status for _ in range(2)} == {200}
    assert a.count()


async def test_a_500_for_a_media_url_is_the_clients_own(start_backend, start_router):
    a, b = await start_backend(), await start_backend()
    router = await start_router(a, b)
    a.always["generate"] = b.always["generate"] = failure(500, "503, message='Unavailable'")
    image = {"type": "image_url", "image_url": {"url": f"{a.url}/missing.png"}}
    assert (await router.post(chat([image]))).status == 500
    assert a.count() + b.count() == 1


@pytest.mark.parametrize(("fault", "status"), [(answer(500), 500), (reset, 502)])
async def test_a_request_that_fails_everywhere_reaches_three_engines_and_harms_none(
    start_backend, start_router, fault, status
):
    backends = [await start_backend() for _ in range(4)]
    router = await start_router(*backends)
    for backend in backends:
        backend.always["generate"] = fault
    assert [(await router.post(chat())).status for _ in range(8)] == [status] * 8
    assert sum(backend.count() for backend in backends) == 8 * 3
    assert await router.metric("backend_up") == 4
    await router.drained()


async def test_the_last_engines_own_error_is_what_the_client_gets(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    backend.script("generate", answer(503, headers={"Retry-After": "3"}))
    reply = await router.post(chat())
    assert (reply.status, reply.headers["Retry-After"], backend.count()) == (503, "3", 1)


async def test_a_backend_that_fails_what_others_serve_is_rested_and_tried_again(
    start_backend, start_router, monkeypatch
):
    monkeypatch.setattr("router.fleet.health.FIRST_PAUSE_S", 3600)
    broken, working = await start_backend(), await start_backend()
    router = await start_router(broken, working, policy="round-robin")
    broken.always["generate"] = answer(500)
    while broken.count() < 3:
        assert (await router.post(chat())).backend == working.url
    assert "fails requests that others serve" in " ".join(await router.state(broken, "warnings"))
    assert not await router.state(broken, "healthy")

    del broken.always["generate"]
    (rank,) = router.inside.proxy.fleet.backends[broken.url].ranks.values()
    rank.health._breaker.paused_until = 0.0

    async def answered_by():
        return (await router.post(chat())).backend

    await eventually(answered_by, broken.url)
    assert await router.state(broken, "warnings") == []


async def test_a_resting_backend_returns_when_no_other_is_left(
    start_backend, start_router, monkeypatch
):
    monkeypatch.setattr("router.fleet.health.FIRST_PAUSE_S", 3600)
    overloaded, other = await start_backend(), await start_backend()
    unrelated = await start_backend(model="unrelated")
    router = await start_router(overloaded, other, unrelated, policy="round-robin")
    overloaded.script("generate", *[answer(503)] * 3)
    while await router.state(overloaded, "healthy"):
        await router.post(chat())

    await other.stop()

    reply = await router.post(chat())
    assert (reply.status, reply.backend) == (200, overloaded.url)


async def test_what_a_kill_cost_is_not_held_against_the_restarted_backend(
    start_backend, start_router, caplog
):
    killed, spare = await start_backend(), await start_backend()
    router = await start_router(killed, spare, policy="round-robin")
    killed.hold("generate")
    gate = spare.hold("generate")
    replies = in_background(router.post(chat()) for _ in range(8))
    await eventually(killed.open, 4)
    await killed.stop()
    await eventually(spare.open, 8)
    await eventually(lambda: router.state(killed, "healthy"), False)
    await killed.start()
    await eventually(lambda: router.state(killed, "healthy"))

    gate.set()

    assert {(await reply).status for reply in replies} == {200}
    assert await router.state(killed, "healthy")
    assert "fails requests" not in caplog.text


async def test_a_reused_connection_that_is_reset_costs_no_request(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    await router.post(chat())
    backend.script("generate", reset)
    assert (await router.post(chat())).status == 200
    assert [seen.outcome for seen in backend.seen()] == ["answered", "aborted", "answered"]


async def test_requests_as_the_engine_closes_idle_connections_all_succeed_once(
    start_backend, start_router
):
    assert KEEP_ALIVE_S < 4.9  # vLLM closes at 5 s
    backend = await start_backend(keep_alive_s=0.02)
    router = await start_router(backend, intervals=NEVER)
    for pause_ms in range(14, 27):
        await asyncio.sleep(pause_ms / 1000)
        assert (await router.post(chat())).status == 200
    assert sum(seen.outcome == "answered" for seen in backend.seen()) == 13


GARBLED = (
    b'{"type":"internal_error","message":"2 validation errors for ChatCompletionStreamResponse"}'
)


async def next_turns(seen):
    for _ in range(20):
        await asyncio.sleep(0)


@pytest.mark.parametrize(
    ("path", "steps"),
    [
        (CHAT, [next_turns, b'data: {"error": {"message": "Internal server error"}}\n\n']),
        (MESSAGES, [next_turns, b"event: error\ndata: %b\n\n" % GARBLED]),
        (RESPONSES, [next_turns, reset]),
    ],
)
async def test_a_stream_whose_image_the_engine_has_lost_is_sent_again(
    start_backend, start_router, path, steps
):
    backend = await start_backend()
    backend.script("generate", stream(OPENING[path], *steps))
    router = await start_router(backend)
    content = [media_part("AAAA")]
    prompt = [{"role": "user", "content": content}] if path == RESPONSES else content
    reply = await router.post(body_for(path, prompt, stream=True), path)
    assert backend.count() == 2
    assert backend.url.encode() in reply.body
    assert OPENING[path] not in reply.body
