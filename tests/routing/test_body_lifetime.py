"""How long a stream keeps its request's body, which only a late render can still need."""

import asyncio
import json
import time

import msgspec
import pytest

from router.fleet import subscriber
from router.layout import follow_up, resolver
from tests.support.prompts import chat, words
from tests.support.replies import answer, hang, stream
from tests.support.waiting import eventually

TOKEN = b"data: {}\n\n"
SYSTEM = words(320, "rule")
FIRST = chat(f"{SYSTEM} {words(40, 'first')}", stream=True)
FIRST_BYTES = len(json.dumps(FIRST))
LATER = chat(f"{SYSTEM} {words(40, 'later')}")
FOR_EVER_S = 3600


@pytest.fixture(autouse=True)
def looks(monkeypatch):
    """Makes them quick, and lists how long each stream had waited at each."""
    waits, keep_body = [], follow_up.FollowUp.keep_body

    def spy(self, is_in_the_way, release, waited_s=0.0):
        waits.append(waited_s)
        keep_body(self, is_in_the_way, release, waited_s)

    monkeypatch.setattr(follow_up, "LOOK_EVERY_S", 0.01)
    monkeypatch.setattr(follow_up.FollowUp, "keep_body", spy)
    return waits


@pytest.fixture
async def lossy(start_backend):
    """It offers no replay, and has a prefix that no router will hear of."""
    backend = await start_backend(replay=None)
    backend.store(chat(SYSTEM))
    backend.always["generate"] = stream(TOKEN, hang)
    return backend


async def test_a_stream_from_a_backend_whose_events_are_all_known_keeps_none(
    start_backend, start_router, monkeypatch
):
    monkeypatch.setattr(follow_up, "SLOW_TOKEN_S", FOR_EVER_S)
    backend = await start_backend()
    router = await start_router(backend)
    backend.script("generate", stream(TOKEN, hang))
    async with router.open(FIRST) as reply:
        await reply.content.readany()
        assert (await router.metric("open_requests"), await router.metric("body_bytes")) == (1, 0)


async def test_a_long_stream_lets_go_although_events_were_missed(lossy, start_router, monkeypatch):
    monkeypatch.setattr(follow_up, "SLOW_TOKEN_S", 0)
    router = await start_router(lossy)
    async with router.open(FIRST) as reply:
        await reply.content.readany()
        await eventually(lambda: router.metric("body_bytes"), 0)
        assert (await router.metric("open_requests"), lossy.count("render")) == (1, 0)


async def test_an_engine_clock_far_behind_holds_no_body(lossy, start_router, monkeypatch):
    monkeypatch.setattr(follow_up, "SLOW_TOKEN_S", 0)
    monkeypatch.setattr(follow_up, "LONGEST_LAG_S", 0.05)
    router = await start_router(lossy)
    lossy.publisher.publish_raw(msgspec.msgpack.encode([time.time() - FOR_EVER_S, [], 0]))
    await eventually(lambda: router.metric("event_batches_total"), 1)
    async with router.open(FIRST) as reply:
        await reply.content.readany()
        await eventually(lambda: router.metric("body_bytes"), 0)


async def test_a_render_that_is_shed_at_every_look_counts_once(
    lossy, start_router, monkeypatch, looks
):
    monkeypatch.setattr(follow_up, "SLOW_TOKEN_S", FOR_EVER_S)
    monkeypatch.setattr(resolver.Resolver, "start_render", lambda *_: "busy")
    router = await start_router(lossy)
    async with router.open(FIRST) as reply:
        await reply.content.readany()
        lossy.store(FIRST)
        await eventually(lambda: router.metric("background_renders_total", outcome="shed"))
        looks.clear()
        await eventually(lambda: len(looks) > 3)
        assert await router.metric("background_renders_total", outcome="shed") == 1


@pytest.mark.parametrize("delay", ["slow engine", "event lag"])
async def test_a_store_long_after_the_first_token_still_teaches_the_prefix(
    lossy, start_router, monkeypatch, looks, delay
):
    monkeypatch.setattr(follow_up, "LAST_LOOK_S", 0)
    monkeypatch.setattr(follow_up, "SLOW_TOKEN_S", FOR_EVER_S if delay == "slow engine" else 0)
    router = await start_router(lossy)
    if delay == "event lag":
        lossy.publisher.publish_raw(msgspec.msgpack.encode([time.time() - FOR_EVER_S, [], 0]))
        await eventually(lambda: router.metric("event_batches_total"), 1)
    async with router.open(FIRST) as reply:
        await reply.content.readany()
        await eventually(lambda: len(looks) > 3)
        lossy.store(FIRST)
        await eventually(lambda: router.metric("adoptions_total"), 1)
        await eventually(lambda: router.metric("body_bytes"), 0)
    assert await router.credit(lossy, LATER) == 320


async def test_a_store_that_waits_behind_a_replay_still_teaches_the_prefix(
    start_backend, start_router, monkeypatch, looks
):
    monkeypatch.setattr(follow_up, "LAST_LOOK_S", 0)
    monkeypatch.setattr(follow_up, "SLOW_TOKEN_S", 0)
    monkeypatch.setattr(subscriber, "REPLAY_SILENCE_S", FOR_EVER_S)
    backend = await start_backend()
    backend.always["generate"] = stream(TOKEN, hang)
    publisher = backend.publisher
    backend.store(chat(SYSTEM))
    publisher.history.clear()
    publisher.publish()
    router = await start_router(backend)
    publisher.may_replay.clear()
    publisher.publish(drop=True)
    publisher.publish()
    await eventually(lambda: router.state(backend, "events"), "replaying")
    async with router.open(FIRST) as reply:
        await reply.content.readany()
        backend.store(FIRST)
        await eventually(lambda: max(looks, default=0) > 0.2)
        publisher.may_replay.set()
        await eventually(lambda: router.metric("adoptions_total"), 1)
    assert await router.credit(backend, LATER) == 320


async def test_a_stream_that_ends_gives_up_its_body_and_looks_a_last_time(
    lossy, start_router, monkeypatch
):
    monkeypatch.setattr(follow_up, "LOOK_EVERY_S", FOR_EVER_S)
    router = await start_router(lossy)
    end = asyncio.Event()
    lossy.script("generate", stream(TOKEN, end))
    async with router.open(FIRST) as reply:
        await reply.content.readany()
        lossy.store(FIRST)
        end.set()
        await eventually(lambda: router.metric("adoptions_total"), 1)
        assert await router.metric("body_bytes") == 0
    assert await router.credit(lossy, LATER) == 320


async def test_an_abandoned_stream_is_looked_at_no_more(lossy, start_router, monkeypatch, looks):
    monkeypatch.setattr(follow_up, "SLOW_TOKEN_S", FOR_EVER_S)
    router = await start_router(lossy)
    async with router.open(FIRST) as reply:
        await reply.content.readany()
    await router.drained()
    looks.clear()
    async with router.open(FIRST):
        await eventually(lambda: len(looks) > 5)
    assert looks[:5] == pytest.approx([0, 0.01, 0.02, 0.03, 0.04])


async def test_a_kept_body_gives_way_to_later_ones(lossy, start_router, monkeypatch):
    monkeypatch.setattr(follow_up, "SLOW_TOKEN_S", FOR_EVER_S)
    limits = {"body_bytes": FIRST_BYTES, "total_body_bytes": 3 * FIRST_BYTES}
    router = await start_router(lossy, limits=limits)
    async with router.open(FIRST) as reply:
        await reply.content.readany()
        assert await router.metric("body_bytes") == FIRST_BYTES
        lossy.script("generate", stream(b": still in prefill\n\n", hang))
        async with router.open(FIRST) as waiting:
            await waiting.content.readany()
            await eventually(lambda: router.metric("body_bytes"), FIRST_BYTES)
            assert await router.metric("open_requests") == 2


async def test_a_whole_reply_has_its_last_look_although_bodies_are_many(lossy, start_router):
    limits = {"body_bytes": FIRST_BYTES + 1, "total_body_bytes": FIRST_BYTES + 1}
    router = await start_router(lossy, limits=limits)
    lossy.script("generate", answer(200, {}))
    await router.post({**FIRST, "stream": False})
    lossy.store(FIRST)
    await eventually(lambda: router.metric("adoptions_total"), 1)


async def test_streams_crowd_out_no_request_while_the_renderer_is_dead(
    lossy, start_backend, start_router, stack, monkeypatch
):
    monkeypatch.setattr(follow_up, "LOOK_EVERY_S", FOR_EVER_S)
    renderer = await start_backend()
    limits = {"body_bytes": FIRST_BYTES, "total_body_bytes": 4 * FIRST_BYTES}
    router = await start_router(lossy, renderers=[renderer], limits=limits)
    await renderer.stop()
    for _ in range(8):
        reply = await stack.enter_async_context(router.open(FIRST))
        assert (reply.status, await reply.content.readany()) == (200, TOKEN)
    assert await router.metric("body_bytes") == 2 * FIRST_BYTES
