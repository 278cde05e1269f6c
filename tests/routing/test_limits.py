"""Large bodies, and the limits on size, memory and time."""

import errno
import json
import os
import signal
import socket

import pytest

from router.routing.reader import MAX_OBJECTS_HERE
from tests.support import raw
from tests.support.prompts import CHAT, chat, media_part, text_part, words
from tests.support.replies import answer
from tests.support.waiting import abandon, eventually, in_background

MIB = 1 << 20


def of_size(size):
    text = json.dumps(chat()).encode()
    return text + b" " * (size - len(text))


def with_image(size):
    return json.dumps(chat([text_part(words(100)), media_part("A" * size)])).encode()


async def in_chunks(body):
    for start in range(0, len(body), 100_000):
        yield body[start : start + 100_000]


def idle_reader(router):
    return router.inside.proxy.intake._readers._idle[-1]


@pytest.mark.parametrize("wrap", [bytes, in_chunks])
async def test_thirty_mebibytes_pass_with_default_settings(start_backend, start_router, wrap):
    backend = await start_backend()
    router = await start_router(backend, mode="always")
    backend.script("render", answer(200, {"token_ids": [1, 2, 3]}))
    backend.script("generate", answer(200, {}))
    body = with_image(30 * MIB)
    reply = await router.post(wrap(body))
    assert (reply.status, reply.basis) == (200, "exact")
    assert backend.seen()[0].body == body
    assert backend.seen("render")[0].body.startswith(body[:-1] + b',"return_mm_kwargs"')
    await router.drained()


async def test_a_large_body_is_routed_like_a_small_one(start_backend, start_router):
    router = await start_router(await start_backend(), await start_backend())
    body = with_image(2 * MIB)
    first, second = await router.post(body), await router.post(body)
    assert (second.backend, second.predicted, second.basis) == (first.backend, 128, "exact")
    for broken, status in ((body[:-1], 400), (body.replace(b"mock", b"mokc", 1), 404)):
        assert (await router.post(broken)).status == status
    await router.drained()


async def test_a_small_body_of_very_many_messages_is_read_by_a_reader(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    for count, readers in ((MAX_OBJECTS_HERE // 2, 0), (MAX_OBJECTS_HERE + 1, 1)):
        body = chat() | {"messages": [{"role": "user", "content": "yes"}] * count}
        assert (await router.post(body)).status == 200
        assert backend.seen()[-1].json == body
        assert len(router.inside.proxy.intake._readers._idle) == readers


async def test_other_requests_go_on_while_a_large_body_is_parsed(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    await router.post(of_size(2 * MIB))
    pid = idle_reader(router).pid
    os.kill(pid, signal.SIGSTOP)
    try:
        (large,) = in_background([router.post(of_size(2 * MIB))])
        await eventually(lambda: router.metric("body_bytes"), 2 * MIB)
        assert (await router.get("/health")).status == 200
        assert (await router.post(chat())).status == 200
        assert not large.done()
        await abandon([large])
        await router.drained()
    finally:
        os.kill(pid, signal.SIGCONT)
    body = with_image(2 * MIB)
    assert (await router.post(body)).status == 200
    assert backend.seen()[-1].body == body


async def test_a_reader_that_died_is_replaced(start_backend, start_router, caplog):
    router = await start_router(await start_backend())
    await router.post(of_size(2 * MIB))
    reader = idle_reader(router)
    reader.kill()
    await reader.wait()
    assert (await router.post(of_size(2 * MIB))).status == 200
    assert "reader failed" not in caplog.text


async def test_a_reader_that_dies_at_its_work_costs_only_that_request(start_backend, start_router):
    router = await start_router(await start_backend())
    await router.post(of_size(2 * MIB))
    reader = idle_reader(router)
    reader.send_signal(signal.SIGSTOP)
    try:
        (reply,) = in_background([router.post(of_size(2 * MIB))])
        await eventually(lambda: router.metric("body_bytes"), 2 * MIB)
    finally:
        reader.kill()
    assert (await reply).status == 503
    assert await router.metric("errors_total", reason="reader_failed") == 1
    assert (await router.post(of_size(2 * MIB))).status == 200


@pytest.mark.parametrize("limit", [1000, 500_000])
@pytest.mark.parametrize("wrap", [bytes, in_chunks])
async def test_one_byte_over_the_limit_gets_413(start_backend, start_router, wrap, limit):
    backend = await start_backend()
    router = await start_router(backend, limits={"body_bytes": limit})
    refused = await router.post(wrap(of_size(limit + 1)))
    assert refused.status == 413
    assert f"{limit:,} bytes" in refused.error
    assert (backend.count(), backend.count("render")) == (0, 0)
    assert (await router.post(wrap(of_size(limit)))).status == 200
    await router.drained()


async def test_a_length_over_128_mebibytes_is_refused_before_the_upload(
    start_backend, start_router
):
    router = await start_router(await start_backend())
    for length, status in ((128 * MIB + 1, 413), (128 * MIB, 100)):
        asking = raw.head(CHAT, "POST", "Expect: 100-continue", length=length)
        assert (await raw.exchange(router, asking)).status == status


async def test_a_client_that_waits_for_100_continue_is_served(start_backend, start_router):
    router = await start_router(await start_backend())
    asking = raw.head(CHAT, "POST", "Expect: 100-continue", length=100)
    async with raw.connection(router, asking) as (reader, writer):
        assert (await raw.read_reply(reader)).status == 100
        writer.write(of_size(100))
        assert (await raw.read_reply(reader)).status == 200


async def test_bodies_past_the_total_get_429_until_there_is_room(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend, limits={"body_bytes": 1000, "total_body_bytes": 2500})
    gate = backend.hold("generate")
    held = in_background(router.post(of_size(1000)) for _ in range(2))
    await eventually(backend.open, 2)
    refused = await router.post(of_size(1000))
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    gate.set()
    assert [(await reply).status for reply in held] == [200, 200]
    assert (await router.post(of_size(1000))).status == 200


async def test_slow_headers_get_408_even_if_they_keep_coming(start_backend, start_router):
    router = await start_router(await start_backend(), limits={"header_s": 0.2})
    async with raw.connection(router, raw.head("/health", "GET")) as (reader, writer):
        assert (await raw.read_reply(reader)).status == 200
        writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nX-Slow: ")
        (reply,) = in_background([raw.read_reply(reader)])
        await eventually(lambda: reply.done() or writer.write(b"a"))
        assert reply.result().status == 408
    assert await router.metric("errors_total", reason="slow_client") == 1


async def test_the_header_limit_spares_idle_connections_and_long_requests(
    start_backend, start_router
):
    backend = await start_backend()
    router = await start_router(backend, limits={"header_s": 0.2})
    gate = backend.hold("generate")
    async with (
        raw.connection(router, raw.request(chat())) as (waiting, _),
        raw.connection(router, raw.head("/health", "GET")) as (idle, idle_writer),
    ):
        await raw.read_reply(idle)
        assert (await raw.exchange(router, b"GET")).status == 408  # so the limit has passed
        gate.set()
        idle_writer.write(raw.head("/health", "GET"))
        assert [(await raw.read_reply(reader)).status for reader in (waiting, idle)] == [200, 200]


async def test_out_of_file_descriptors_the_router_warns_and_then_accepts_again(
    start_backend, start_router, monkeypatch, caplog
):
    def no_descriptor(listening):
        raise OSError(errno.EMFILE, "Too many open files")

    router = await start_router(await start_backend())
    with monkeypatch.context() as patch:
        patch.setattr(socket.socket, "accept", no_descriptor)
        (reply,) = in_background([router.get("/health")])
        await eventually(lambda: "raise ulimit -n" in caplog.text)
    assert (await reply).status == 200


async def test_a_slow_upload_gets_408(start_backend, start_router):
    router = await start_router(await start_backend(), limits={"upload_s": 0.05})
    reply = await raw.exchange(router, raw.head(length=100) + b"{")
    assert (reply.status, reply.error) == (408, "The body took over 0.05 s to arrive.")
    await router.drained()
