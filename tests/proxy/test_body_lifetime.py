"""How long a stream keeps its request's body, which only a late render can still need."""

import asyncio
import json

import pytest

from router.render import follow_up
from tests.support.prompts import chat, words
from tests.support.replies import hang, stream
from tests.support.waiting import eventually

TOKEN = b"data: {}\n\n"
SYSTEM = words(320, "rule")
FIRST = chat(f"{SYSTEM} {words(40, 'first')}", stream=True)
FIRST_BYTES = len(json.dumps(FIRST))
FOR_EVER_S = 3600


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


@pytest.mark.parametrize("ends", [False, True], ids=["goes on", "ends"])
async def test_a_store_after_the_first_token_still_teaches_the_prefix(
    lossy, start_router, monkeypatch, ends
):
    if ends:
        monkeypatch.setattr(follow_up, "SLOW_TOKEN_S", FOR_EVER_S)
    router = await start_router(lossy)
    end = asyncio.Event()
    lossy.script("generate", stream(TOKEN, end))
    async with router.open(FIRST) as reply:
        await reply.content.readany()
        lossy.store(FIRST)
        if ends:
            end.set()
        await eventually(lambda: router.metric("adoptions_total"), 1)
        assert await router.metric("body_bytes") == 0
    assert await router.credit(lossy, chat(f"{SYSTEM} {words(40, 'later')}")) == 320


async def test_streams_crowd_out_no_request_while_the_renderer_is_dead(
    lossy, start_backend, start_router, stack, monkeypatch
):
    monkeypatch.setattr(follow_up, "SLOW_TOKEN_S", FOR_EVER_S)
    renderer = await start_backend()
    limits = {"body_bytes": FIRST_BYTES, "total_body_bytes": 4 * FIRST_BYTES}
    router = await start_router(lossy, renderers=[renderer], limits=limits)
    await renderer.stop()
    for _ in range(8):
        reply = await stack.enter_async_context(router.open(FIRST))
        assert (reply.status, await reply.content.readany()) == (200, TOKEN)
    assert await router.metric("body_bytes") == 2 * FIRST_BYTES
