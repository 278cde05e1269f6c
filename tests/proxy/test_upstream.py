import asyncio
import contextlib
import ctypes
import io
import itertools
import json
import operator
import random
import re
import socket
import struct
import sys

import pytest

from router import upstream
from router.fleet.monitor import Intervals
from tests.support.prompts import chat
from tests.support.replies import answer, hang, stream
from tests.support.waiting import PATIENCE_S, eventually, in_background


def connections(backend):
    return len({seen.request.protocol for seen in backend.seen()})


async def test_one_connection_serves_request_after_request(
    start_backend, start_router, monkeypatch
):
    monkeypatch.setattr(upstream, "KEEP_ALIVE_S", 3600)  # the large body starts a process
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


def whole(body):
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


@pytest.fixture
async def ask(stack):
    """Sends a request to a server that answers with the given bytes, whatever they are."""
    client, answers = upstream.Upstream(), []

    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            while await reader.readuntil(b"\r\n\r\n"):
                writer.write(answers.pop())

    server = await stack.enter_async_context(await asyncio.start_server(serve, "127.0.0.1"))
    stack.callback(client.keep)

    async def ask(answer):
        answers.append(answer)
        port = server.sockets[0].getsockname()[1]
        return await client.send(f"http://127.0.0.1:{port}", "GET", "/", {})

    return ask


async def read_all(reply):
    pieces = []
    try:
        while piece := await reply.read():
            pieces.append(piece)
    finally:
        reply.release()
    return b"".join(pieces)


@pytest.mark.parametrize("cut", [9, 30, None], ids=["in its status", "in a header", "whole"])
async def test_a_reply_that_nobody_asked_for_reaches_nobody(ask, cut):
    assert await read_all(await ask(whole(b"first") + whole(b"stray")[:cut])) == b"first"
    assert await read_all(await ask(whole(b"second"))) == b"second"


async def test_interim_replies_are_passed_over(ask):
    interim = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: <a>\r\n\r\n"
    reply = await ask(interim + whole(b"final"))
    assert (reply.status, "Link" in reply.headers, await read_all(reply)) == (200, False, b"final")


async def test_a_connection_whose_reader_has_yet_to_wake_is_not_used_again(ask):
    """A worker's client may leave in the very turn in which its reply ends."""
    first = await ask(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
    (reading,) = in_background([first.read()])
    await asyncio.sleep(0)
    first.data_received(b"0\r\n\r\n")
    first.release()

    async with asyncio.timeout(PATIENCE_S):
        assert await read_all(await ask(whole(b"second"))) == b"second"
    assert await reading == b""


CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
EVENT = b"data: 1\n\n"


async def read_in_turn(reply, reads):
    """All of the body in its order, and what of it went to a sink that takes whole events."""
    body, sunk = [], []

    def sink(chunk, start):
        if is_taken := chunk.endswith(b"\n\n\r\n"):
            assert chunk == upstream.chunked(chunk[start:-2])
            body.append(chunk[start:-2])
            sunk.append(chunk)
        return is_taken

    async def read():
        while piece := await reply.read(sink):
            body.append(piece)

    (reading,) = in_background([read()])
    for data in reads:
        await asyncio.sleep(0)
        reply.data_received(data)
    await reading
    reply.release()
    return b"".join(body), sunk


async def test_whole_chunks_go_to_the_sink_as_they_came(ask):
    chunks = [upstream.chunked(b"data: %d\n\n" % 10**digits) for digits in range(20)]
    _, sunk = await read_in_turn(await ask(CHUNKED), [*chunks, b"0\r\n\r\n"])
    assert all(map(operator.is_, sunk[1:], chunks[1:]))
    assert sunk == chunks


@pytest.mark.parametrize(
    ("reads", "body"),
    [
        ([b"f\r\n", b"9\r\n" + EVENT + b"\r\n", b"!\r\n"], b"9\r\n" + EVENT + b"\r\n!"),
        ([b"1", b"9\r\n" + EVENT + b"\r\n", b"x" * 14 + b"\r\n"], EVENT + b"\r\n" + b"x" * 14),
    ],
    ids=["in a chunk", "in a size"],
)
async def test_a_read_that_only_looks_like_a_chunk_is_parsed(ask, reads, body):
    reads = [upstream.chunked(EVENT), *reads, b"0\r\n\r\n"]
    assert (await read_in_turn(await ask(CHUNKED), reads))[0] == EVENT + body


@pytest.mark.parametrize("seed", range(10))
async def test_a_chunked_body_is_the_same_wherever_its_reads_end(ask, seed):
    rng = random.Random(seed)
    kinds = [EVENT, EVENT * 300, upstream.chunked(EVENT), b"data: ", b"\r\n"]
    pieces = rng.choices(kinds, k=60)
    sent = b"".join(map(upstream.chunked, pieces)) + b"0\r\n\r\n"
    line_ends = [found.end() for found in re.finditer(b"\r\n", sent)]
    cuts = {0, len(sent), *rng.sample(line_ends, 90), *rng.sample(range(len(sent)), 20)}
    reads = [sent[start:stop] for start, stop in itertools.pairwise(sorted(cuts))]
    assert (await read_in_turn(await ask(CHUNKED), reads))[0] == b"".join(pieces)
