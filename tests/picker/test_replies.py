"""What the picker learns from a reply, and from the lack of one."""

import asyncio

import pytest

from router.fleet.monitor import Intervals
from tests.picker.gateway import endpoint, mortal_gateway
from tests.support.prompts import chat, words
from tests.support.replies import SSE, answer, hang
from tests.support.waiting import eventually

TOKEN = b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
PHASES = ("headers", "upload", "render", "picked", "reply head", "first token")


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("death", ["client", "gateway", "half-close"])
async def test_load_is_released_at_any_phase(start_backend, start_gateway, stack, phase, death):
    backend = await start_backend()
    router = (await start_gateway(backend, mode="always")).router
    gateway, die = await stack.enter_async_context(mortal_gateway(router))
    reached, call = PHASES.index(phase), gateway.call()
    gate = backend.hold("render")
    await call.send_head()
    await eventually(lambda: router.metric("open_requests"), 1)
    if reached >= 1:
        await call.send_body(chat(words(50), stream=True), ends=reached > 1)
        await eventually(
            lambda: backend.count("render") if reached > 1 else router.metric("body_bytes")
        )
    if reached >= 3:
        gate.set()
        await call.pick()
    if reached >= 4:
        await call.reply_head(headers=SSE)
    if reached >= 5:
        await call.reply_piece(TOKEN)
    assert await router.metric("in_flight") == (reached >= 3)
    if death == "half-close":
        await call.rpc.done_writing()
        gate.set()
    else:
        call.rpc.cancel() if death == "client" else die()
    await router.drained()
    if reached >= 3:
        assert await router.metric("replies_total", outcome="aborted") == 1


async def test_a_stalled_upload_gets_408(start_backend, start_gateway):
    call = (await start_gateway(await start_backend(), limits={"stall_s": 0.05})).call()
    await call.send_head()
    assert (await call.pick()).status == 408


async def test_a_gateways_own_reply_passes_during_the_upload(start_backend, start_gateway):
    call = (await start_gateway(await start_backend())).call()
    await call.send_head()
    await call.reply_head(408)
    await call.reply_end(b"stream timeout")


async def test_the_first_token_is_the_first_whole_event_with_content(start_backend, start_gateway):
    gateway = await start_gateway(await start_backend())
    call = await gateway.open(chat(stream=True))
    await call.pick()
    await call.reply_head(headers=SSE)
    opening = b'data: {"choices":[{"delta":{"role":"assistant","content":""}}]}\n\n'
    for piece in (opening[:30], opening[30:], TOKEN[:-1]):
        await call.reply_piece(piece)
        assert await gateway.router.metric("ttft_seconds_count") == 0
    await call.reply_piece(b"\ndata: [DONE]\n\n")
    assert await gateway.router.metric("ttft_seconds_count") == 1
    call.rpc.cancel()
    await eventually(lambda: gateway.router.metric("replies_total", outcome="ok"), 1)


async def test_the_endpoint_that_serves_is_booked(start_backend, start_gateway):
    a, b = await start_backend(), await start_backend()
    gateway = await start_gateway(a, b, mode="always")
    router = gateway.router
    for backend, tokens in ((a, 400), (b, 32)):
        backend.store(chat(words(tokens)))
        await router.applied(backend)
    call = await gateway.open(body := chat(words(410), stream=True))
    assert (await call.pick()).endpoints == [endpoint(a), endpoint(b)]
    b.store(body)  # its own events are in before its reply
    await router.applied(b)
    headers = await call.reply_head(headers=SSE, served=endpoint(b))
    assert (headers["x-warmroute-backend"], headers["x-warmroute-cached-tokens"]) == (b.url, "32")
    assert [await router.metric("in_flight", backend=one.url) for one in (a, b)] == [0, 1]
    usage = b'{"prompt_tokens": 410, "prompt_tokens_details": {"cached_tokens": 32}}'
    await call.reply_end(TOKEN + b'data: {"usage": %s}\n\ndata: [DONE]\n\n' % usage)
    assert await router.metric("replies_total", backend=b.url, outcome="ok") == 1
    assert await router.metric("retries_total", reason="fallback") == 1
    assert await router.credit(b, body) == 400


async def test_a_fallback_without_events_is_remembered(start_backend, start_gateway):
    a, b = await start_backend(events=False), await start_backend(events=False)
    gateway = await start_gateway(a, b, mode="always")
    await gateway.post(body := chat(words(70)), use=b, subset=[endpoint(a)])
    assert [await gateway.router.credit(one, body) for one in (a, b)] == [0, 64]


async def test_the_reply_of_an_unknown_endpoint_passes(start_backend, start_gateway):
    gateway = await start_gateway(await start_backend())
    reply = await gateway.post(chat(), use=await start_backend())
    assert reply.status == 200
    assert "x-warmroute-backend" not in reply.headers


async def test_an_engine_that_fails_everything_is_ejected(start_backend, start_gateway):
    bad, good = await start_backend(), await start_backend()
    gateway = await start_gateway(bad, good, intervals=Intervals(probe_s=0.03, stall_s=0.1))
    bad.always["generate"] = answer(500)
    assert (await gateway.post(chat(), subset=[endpoint(bad)])).status == 500

    async def endpoints():
        return (await gateway.pick(chat())).endpoints

    await eventually(endpoints, [endpoint(good)])


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [
        (b'data: {"choices": [{"finish_reason": "abort"}]}\n\ndata: [DONE]\n\n', "cut"),
        (b"", "cut"),
        (b'data: {"error": {"code": 500}}\n\ndata: [DONE]\n\n', "backend_error"),
    ],
)
async def test_a_stream_that_fails_is_counted_so(start_backend, start_gateway, ending, outcome):
    gateway = await start_gateway(await start_backend())
    call = await gateway.open(chat(stream=True))
    await call.pick()
    await call.reply_head(headers=SSE)
    await call.reply_end(TOKEN + ending)
    assert await gateway.router.metric("replies_total", outcome=outcome) == 1


async def test_a_silent_backend_ends_in_504(start_backend, start_gateway):
    gateway = await start_gateway(await start_backend(), limits={"backend_silence_s": 0.05})
    call = await gateway.open(chat())
    await call.pick()
    assert (await call.pick()).status == 504


async def test_a_request_does_not_wait_for_a_frozen_engine(start_backend, start_gateway):
    backend = await start_backend()
    gateway = await start_gateway(backend, intervals=Intervals(probe_s=0.03, stall_s=0.1))
    call = await gateway.open(chat())
    await call.pick()
    backend.always |= {"generate": hang, "health": answer(500)}
    assert (await asyncio.wait_for(call.pick(), 30)).status == 502


async def test_a_bug_refuses_the_request(start_backend, start_gateway, monkeypatch):
    """A stream that merely ended would let it through unprocessed."""
    gateway, bugs = await start_gateway(await start_backend()), []
    monkeypatch.setattr("router.picker.exchange.log_bug", bugs.append)
    monkeypatch.setattr("router.routing.router.Router.fallbacks", None)
    assert (await gateway.pick(chat())).status == 500
    assert len(bugs) == 1
