import asyncio
import ctypes
import io
import json
import socket
import struct
import sys

import pytest

from router import upstream
from router.fleet.monitor import Intervals
from tests.support.prompts import chat
from tests.support.replies import answer, hang, stream
from tests.support.waiting import eventually, in_background


def connections(backend):
    return len({seen.request.protocol for seen in backend.seen()})


async def test_one_connection_serves_request_after_request(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend, intervals=Intervals(3600, 3600, 3600))
    for body in (chat(), chat(stream=True), chat()):
        assert (await router.post(body)).status == 200
    large = io.BytesIO(json.dumps(chat("word " * 300_000)).encode())
    assert [(await router.post(body)).status for body in (large, chat())] == [200, 200]
    assert connections(backend) == 1


async def test_a_connection_is_not_used_after_its_keep_alive(
    start_backend, start_router, monkeypatch
):
    monkeypatch.setattr(upstream, "KEEP_ALIVE_S", 0)
    backend = await start_backend()
    router = await start_router(backend)
    for _ in range(3):
        await router.post(chat())
    assert connections(backend) == 3


async def test_a_connection_that_the_engine_is_closing_is_not_used_again(
    start_backend, start_router
):
    backend = await start_backend()
    backend.script("generate", answer(200, {}, {"Connection": "close"}))
    router = await start_router(backend)
    assert [(await router.post(chat())).status for _ in range(2)] == [200, 200]
    assert await router.metric("retries_total") == 0


async def lose_power(seen):
    """The mock's end of the connection drops every packet from now on, and says nothing."""
    attach_filter, return_nothing = 26, ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
    program = struct.pack("HP", 1, ctypes.addressof(return_nothing))
    its_socket = seen.request.transport.get_extra_info("socket")
    its_socket.setsockopt(socket.SOL_SOCKET, attach_filter, program)
    await hang(seen)


@pytest.mark.skipif(sys.platform != "linux", reason="socket filters are Linux's")
async def test_a_host_that_lost_power_is_told_from_an_engine_that_is_silent(
    start_backend, start_router, monkeypatch
):
    monkeypatch.setattr(upstream, "DEAD_HOST_S", 1)
    backend = await start_backend()
    router = await start_router(backend)
    finish, token = asyncio.Event(), b"data: {}\n\n"
    backend.script("generate", stream(finish, token), lose_power, stream(token, lose_power))
    replies = []
    for count in (1, 2, 3):
        replies += in_background([router.post(chat(stream=True))])
        await eventually(backend.count, count)
    silent, unanswered, begun = replies

    assert (await unanswered).status == 200
    assert b"broke off the connection" in (await begun).body
    finish.set()
    assert (await silent).body == token
    assert await router.metric("retries_total") == 1
    await router.drained()
