"""A drain closes a connection only after a reply that said so, or once it has been idle."""

import asyncio

import pytest

from tests.support import raw
from tests.support.prompts import chat
from tests.support.replies import stream
from tests.support.waiting import eventually, in_background, more_probes

TOKEN, LAST_CHUNK = b"data: {}\n\n", b"0\r\n\r\n"


@pytest.mark.parametrize("next_is_streamed", [False, True])
async def test_a_client_that_was_promised_its_connection_gets_one_more_answer(
    start_backend, start_router, monkeypatch, next_is_streamed
):
    monkeypatch.setattr("router.proxy.listener.REUSE_S", 3600)
    backend = await start_backend()
    router = await start_router(backend)
    main, gates = router.inside.main, [asyncio.Event(), asyncio.Event()]
    backend.script("generate", *(stream(TOKEN, gate) for gate in gates[: 1 + next_is_streamed]))
    async with raw.connection(router, raw.request(chat(stream=True))) as (reader, writer):
        assert "Connection" not in (await raw.read_reply(reader)).headers
        (drain,) = in_background([main.drain()])
        await eventually(lambda: main.draining)
        gates[0].set()
        await reader.readuntil(LAST_CHUNK)
        await more_probes(backend)
        assert not drain.done()

        writer.write(raw.request(chat(stream=next_is_streamed)))

        last = await raw.read_reply(reader)
        assert (last.status, last.headers["Connection"]) == (200, "close")
        gates[1].set()
        assert (await reader.read()).endswith(LAST_CHUNK) == next_is_streamed
        await drain


async def test_an_idle_connection_does_not_hold_up_the_drain(
    start_backend, start_router, monkeypatch
):
    monkeypatch.setattr("router.proxy.listener.REUSE_S", 0.05)
    router = await start_router(await start_backend())
    async with raw.connection(router, raw.request(chat())) as (reader, _):
        assert (await raw.read_reply(reader)).status == 200
        await router.inside.main.drain()
        assert not reader.at_eof()
