import asyncio
import time

import pytest
from aiohttp import web

from router.tools.loadtest.client import Sample, _StreamReader, open_session, send
from tests.tools.loadtest.servers import (
    DONE,
    FINISH,
    REPLY,
    ROLE,
    TOKEN,
    USAGE,
    event,
    serving,
    stream,
)


async def exchange(handler, timeout_s=30, due=None):
    async with serving(handler) as url, open_session() as session:
        return await send(session, url, b"{}", timeout_s, due)


def answering(reply):
    async def handler(request):
        return reply

    return handler


def test_the_first_token_is_the_first_output_and_not_the_role():
    sample = Sample(due=10, sent=10.5)
    reader = _StreamReader(sample)
    for now, piece in [(11, ROLE), (12, TOKEN), (15, TOKEN + FINISH), (16, USAGE + DONE)]:
        reader.feed(piece, now)
    reader.close(16)
    assert sample.ttft_s == 12 - 10
    assert sample.inter_token_s == (15 - 12) / (7 - 1)


@pytest.mark.parametrize(
    "reply", [REPLY, REPLY.replace(b"\n", b"\r\n"), REPLY.rstrip(), b": ping\n\ndata:\n\n" + REPLY]
)
def test_a_stream_may_be_split_anywhere(reply):
    sample = Sample(due=0, sent=0)
    reader = _StreamReader(sample)
    for byte in reply:
        reader.feed(bytes([byte]), 1)
    reader.close(1)
    assert (sample.prompt_tokens, sample.cached_tokens, sample.output_tokens) == (100, 64, 7)


async def test_times_count_from_when_a_request_was_due():
    sample = await exchange(answering(stream()), due=time.perf_counter() - 100)
    assert 100 <= sample.ttft_s <= sample.latency_s


@pytest.mark.parametrize(("basis", "predicted"), [("exact", 48), ("estimated", None)])
async def test_only_an_exact_prediction_is_judged(basis, predicted):
    headers = {
        "x-warmroute-backend": "engine",
        "x-warmroute-cached-tokens": "48",
        "x-warmroute-basis": basis,
    }
    sample = await exchange(answering(stream(headers=headers)))
    assert (sample.error, sample.backend, sample.predicted_tokens) == (None, "engine", predicted)


@pytest.mark.parametrize(
    ("body", "error", "detail"),
    [
        (TOKEN, "cut stream", "without a finish reason"),
        (TOKEN + DONE, "cut stream", "without a finish reason"),
        (TOKEN + FINISH, "cut stream", "without [DONE]"),
        (TOKEN + event(error={"message": "engine died"}) + DONE, "error in stream", "engine died"),
        (FINISH.replace(b"length", b"abort") + DONE, "error in stream", "abort"),
        (b"data: <html>\n\n", "malformed reply", "<html>"),
    ],
)
async def test_a_broken_stream_is_an_error(body, error, detail):
    sample = await exchange(answering(stream(body)))
    assert sample.error == error
    assert detail in sample.detail


@pytest.mark.parametrize(
    ("status", "body", "error", "detail"),
    [
        (429, '{"error": {"message": "queue\\nfull"}}', "HTTP 429", "queue full"),
        (502, "Bad Gateway", "HTTP 502", "Bad Gateway"),
        (200, "{}", "malformed reply", "expected a stream, got text/plain"),
    ],
)
async def test_a_reply_that_is_no_stream_is_an_error(status, body, error, detail):
    sample = await exchange(answering(web.Response(status=status, text=body)))
    assert (sample.error, sample.detail) == (error, detail)


async def test_a_connection_that_drops_in_mid_reply_is_a_cut_stream():
    async def handler(request):
        reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await reply.prepare(request)
        await reply.write(TOKEN)
        request.transport.close()
        return reply

    assert (await exchange(handler)).error == "cut stream"


async def test_a_silent_server_is_a_timeout():
    async def handler(request):
        await asyncio.Event().wait()

    assert (await exchange(handler, timeout_s=0.05)).error == "timeout"
