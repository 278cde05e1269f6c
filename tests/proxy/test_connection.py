"""What HTTP/1.1 lets a client do on one connection."""

import json

import pytest

from router.log import request_id
from router.proxy import server
from tests.support import raw
from tests.support.prompts import CHAT, chat
from tests.support.replies import answer
from tests.support.waiting import eventually

HEALTH = raw.head("/health", "GET")


async def test_pipelined_requests_are_answered_in_order(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    backend.script("generate", *(answer(200, {"number": number}) for number in range(5)))
    sent = (raw.request(chat()) + raw.head("/nothing", "GET")) * 5
    async with raw.connection(router, sent) as (reader, writer):
        for number in range(5):
            assert (await raw.read_reply(reader)).json == {"number": number}
            assert (await raw.read_reply(reader)).status == 404
        writer.write(HEALTH)
        assert (await raw.read_reply(reader)).status == 200


async def test_a_request_before_broken_http_is_answered_and_is_the_last(
    start_backend, start_router
):
    router = await start_router(await start_backend())
    async with raw.connection(router, raw.request(chat()) + b"not HTTP\r\n\r\n") as (reader, _):
        reply = await raw.read_reply(reader)
        assert (reply.status, reply.headers["Connection"]) == (200, "close")
        assert await reader.read() == b""


async def test_an_offer_of_http2_is_passed_over(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    offer = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAA")
    async with raw.connection(router, raw.request(chat(), CHAT, *offer) * 2) as (reader, _):
        assert [(await raw.read_reply(reader)).status for _ in range(2)] == [200, 200]
    assert [(x.json, "HTTP2-Settings" in x.headers) for x in backend.seen()] == [
        (chat(), False)
    ] * 2


async def test_a_trailer_is_no_header(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in json.dumps(chat()).encode())
    sent = raw.head(CHAT, "POST", "Transfer-Encoding: chunked") + chunks + b"0\r\nX-Late: 1\r\n\r\n"
    async with raw.connection(router, sent + raw.request(chat())) as (reader, _):
        assert [(await raw.read_reply(reader)).status for _ in range(2)] == [200, 200]
    assert [(x.json, "X-Late" in x.headers) for x in backend.seen()] == [(chat(), False)] * 2


async def test_head_has_no_body_and_http10_may_keep_its_connection(start_backend, start_router):
    router = await start_router(await start_backend())
    asking = raw.head("/v1/models", "HEAD", "Connection: keep-alive", version="1.0")
    async with raw.connection(router, asking + raw.head("/ready", "GET", version="1.0")) as both:
        first, second, rest = (await both[0].read()).split(b"\r\n\r\n")
    assert b"Connection: keep-alive" in first
    assert b"Content-Length: 0" not in first
    assert (second.startswith(b"HTTP/1.1 200"), rest) == (True, b"")


async def test_a_target_with_a_host_is_routed_by_its_path(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    assert (await raw.exchange(router, raw.request(chat(), f"http://x{CHAT}?a=1"))).status == 200
    assert backend.seen()[0].request.path_qs == f"{CHAT}?a=1"


@pytest.mark.parametrize(
    "sent",
    [raw.head("/health", "GET", *["X: 1"] * 200), b"GET /health HTTP/1.1\r\nX: " + b"a" * 270_000],
    ids=["many", "endless"],
)
async def test_headers_have_a_bound(start_backend, start_router, sent):
    router = await start_router(await start_backend())
    async with raw.connection(router, sent):
        await eventually(lambda: router.metric("errors_total", reason="bad_http"), 1)


async def test_a_client_that_sends_its_whole_body_first_still_reads_its_refusal(
    start_backend, start_router
):
    router = await start_router(await start_backend(), limits={"body_bytes": 1000})
    size = 16 << 20
    async with raw.connection(router, raw.head(length=size) + bytes(size)) as (reader, writer):
        await writer.drain()
        assert (await raw.read_reply(reader)).status == 413
        assert await reader.read() == b""


async def test_a_request_does_not_log_under_the_id_of_the_one_before(
    start_backend, start_router, monkeypatch
):
    ids = []
    monkeypatch.setattr(server, "route_of", lambda path: ids.append(request_id.get()) or path)
    router = await start_router(await start_backend())
    async with raw.connection(router, raw.request(chat()) + HEALTH) as (reader, _):
        assert [(await raw.read_reply(reader)).status for _ in range(2)] == [200, 200]
    assert not ids[-1]
