"""Clients that stall or trickle, in either direction, cost others nothing."""

import asyncio
import contextlib
import itertools
import json
import time

import pytest
from aiohttp import web

from tests.support import raw
from tests.support.prompts import chat
from tests.support.waiting import eventually, in_background

SIZE = 1 << 18
LIMITS = {"body_bytes": SIZE, "total_body_bytes": 8 * SIZE}


def of_size(size):
    return json.dumps(chat()).encode().ljust(size)


async def one_byte_short(stack, router, count=8):
    sent = raw.head(length=SIZE) + of_size(SIZE)[:-1]
    clients = [await stack.enter_async_context(raw.connection(router, sent)) for _ in range(count)]
    await eventually(lambda: router.metric("body_bytes"), count * (SIZE - 1))
    return clients


async def test_one_large_upload_gives_way_to_a_small_request(stack, start_backend, start_router):
    router = await start_router(await start_backend(), limits=LIMITS)
    clients = await one_byte_short(stack, router)

    assert (await router.post(chat())).status == 200

    replies = in_background(raw.read_reply(reader) for reader, _ in clients)
    await asyncio.wait(replies, return_when=asyncio.FIRST_COMPLETED)
    for _, writer in clients:
        writer.write(b" ")
    assert sorted([(await reply).status for reply in replies]) == [200] * 7 + [429]
    await router.drained()


async def test_an_upload_gives_way_to_its_equal_only_once_it_has_stalled(
    stack, start_backend, start_router, monkeypatch
):
    router = await start_router(await start_backend(), limits=LIMITS)
    await one_byte_short(stack, router)
    with monkeypatch.context() as patch:
        patch.setattr("router.routing.intake.STALLED_S", 3600)
        assert (await router.post(of_size(SIZE))).status == 429
    assert await router.metric("body_bytes") == 8 * (SIZE - 1)

    async def status():
        return (await router.post(of_size(SIZE))).status

    await eventually(status, 200)


async def test_a_trickle_counts_as_a_stall(start_backend, start_router):
    router = await start_router(await start_backend(), limits={"stall_s": 0.2})
    async with raw.connection(router, raw.head(length=SIZE)) as (reader, writer):
        (reply,) = in_background([raw.read_reply(reader)])
        await eventually(lambda: reply.done() or writer.write(b" "))
    assert reply.result().status == 408
    assert "stalled for 0.2 s" in reply.result().error
    await router.drained()


@contextlib.contextmanager
def steadily():
    """Gives the pause between a client's steps. One that the machine held up was not steady."""
    times = [time.monotonic()]

    async def pause():
        await asyncio.sleep(0.05)
        times.append(time.monotonic())

    try:
        yield pause
    except (AssertionError, ConnectionError):
        if any(b - a > 0.25 for a, b in itertools.pairwise([*times, time.monotonic()])):
            pytest.skip("the machine made the client stall")
        raise


async def test_a_slow_but_steady_upload_is_served(start_backend, start_router):
    router = await start_router(await start_backend(), limits={"stall_s": 0.5})
    body = of_size(SIZE)
    async with raw.connection(router, raw.head(length=SIZE)) as (reader, writer):
        with steadily() as pause:
            for start in range(0, SIZE, SIZE // 16):
                writer.write(body[start : start + SIZE // 16])
                await pause()
            assert (await raw.read_reply(reader)).status == 200


async def endless(seen):
    reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await reply.prepare(seen.request)
    while True:
        await reply.write(b'data: {"choices": [{"delta": {"content": "%s"}}]}\n\n' % (b"a" * 8000))


async def test_a_client_that_stops_reading_loses_its_place_on_the_engine(
    start_backend, start_router
):
    backend = await start_backend()
    router = await start_router(backend, limits={"stall_s": 0.2})
    backend.script("generate", endless)
    async with raw.connection(router, raw.request(chat(stream=True))) as (reader, _):
        assert (await raw.read_reply(reader)).status == 200
        await eventually(backend.open, 0)
        await router.drained()
        with pytest.raises(ConnectionResetError):
            await reader.read()
    assert await router.metric("errors_total", reason="slow_client") == 1


async def test_a_client_that_reads_slowly_is_not_cut(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend, limits={"stall_s": 0.5})
    backend.script("generate", endless)
    async with raw.connection(router, raw.request(chat(stream=True))) as (reader, _):
        with steadily() as pause:
            for _ in range(30):
                await reader.readexactly(1 << 16)
                await pause()
            assert backend.open() == 1
