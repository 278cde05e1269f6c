"""The engine's reply reaches the client unchanged and unbuffered, and a cut one shows as cut."""

import asyncio
import gzip
import itertools
import json
import random

import aiohttp
import anthropic
import openai
import pytest

from tests.support import raw
from tests.support.prompts import API_PATHS, CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for, chat
from tests.support.replies import SSE, answer, generation, hang, reset, stream
from tests.support.sickness import OPENING, TOKEN
from tests.support.waiting import eventually, in_background, more_probes


async def test_each_event_arrives_before_the_next_is_sent(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    pieces = [b": keep-alive\n\n", b'data: {"a": "\xf0\x9f\x98\x80"}\r\n\r\n', b"data: 2\n\n"]
    gates = [asyncio.Event() for _ in pieces]
    backend.script("generate", stream(*itertools.chain(*zip(pieces, gates, strict=True))))
    async with router.open(chat(stream=True)) as reply:
        for piece, gate in zip(pieces, gates, strict=True):
            assert await reply.content.readexactly(len(piece)) == piece
            gate.set()
        assert await reply.content.read() == b""


@pytest.mark.parametrize("path", API_PATHS)
async def test_events_of_any_size_split_anywhere_pass_and_their_usage_is_read(
    start_backend, start_router, path
):
    backend = await start_backend()
    router = await start_router(backend)
    sent = b"".join(generation(path, "id", "x" * 1_000_000, 100, 48)[1])
    cuts = {*random.Random(1).sample(range(len(sent)), 20), *range(len(sent) - 400, len(sent), 7)}
    steps = []
    for start, stop in itertools.pairwise([0, *sorted(cuts), len(sent)]):
        steps += [sent[start:stop], lambda seen: asyncio.sleep(0)]
    backend.script("generate", stream(*steps))
    assert (await router.post(body_for(path, stream=True), path)).body == sent
    assert await router.metric("verified_actual_cached_tokens_total") == 48


@pytest.mark.parametrize("chunked", [False, True])
async def test_status_type_and_content_are_the_engines_own(start_backend, start_router, chunked):
    backend = await start_backend()
    router = await start_router(backend)
    for status, body, headers in [
        (400, b'{"error": {"message": "too long"}}', {"Content-Type": "application/json"}),
        (200, random.Random(1).randbytes(600_000), {"Content-Type": "audio/wav"}),
        (200, gzip.compress(b"data: {}\n\n" * 99), {**SSE, "Content-Encoding": "gzip"}),
        (429, b"", {"Retry-After": "7", "Content-Type": "text/plain"}),
    ]:
        whole = answer(status, body, headers)
        backend.script(
            "generate", stream(body, status=status, headers=headers) if chunked else whole
        )
        reply = await router.post(chat(stream=True))
        assert (reply.status, reply.body) == (status, body)
        assert {name: reply.headers[name] for name in headers} == headers


@pytest.mark.parametrize(
    "last",
    [b'data: {"choices": [{"finish_reason": "abort"}]}\n\n', b'data: {"choi', TOKEN[CHAT]],
    ids=["abort", "half an event", "no last event"],
)
async def test_a_stream_that_has_long_run_well_is_still_seen_to_fail(
    start_backend, start_router, last
):
    backend = await start_backend()
    router = await start_router(backend)
    gates = [asyncio.Event() for _ in range(8)]
    steps = [step for gate in gates for step in (TOKEN[CHAT], gate)]
    backend.script("generate", stream(*steps, last, *[reset][: last.endswith(b"choi")]))
    async with router.open(chat(stream=True)) as reply:
        for gate in gates:
            assert await reply.content.readexactly(len(TOKEN[CHAT])) == TOKEN[CHAT]
            gate.set()
        rest = await reply.read()
    assert rest.removeprefix(TOKEN[CHAT]).startswith(b'data: {"error"')


async def test_one_clients_cookies_never_go_with_anothers_request(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    backend.script("generate", answer(200, {}, {"Set-Cookie": "session=first"}))
    first = await raw.exchange(router, raw.request(chat()))
    await raw.exchange(router, raw.request(chat()))
    assert first.headers["Set-Cookie"] == "session=first"
    assert "Cookie" not in backend.seen()[1].headers


async def test_a_slow_client_slows_the_engine(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    piece, pieces, written = b"data: %s\n\n" % (b"1" * (1 << 18)), 400, []

    async def count(seen):
        written.append(piece)

    async def has_stalled():
        before = len(written)
        await more_probes(backend, 2)
        return len(written) == before

    backend.script("generate", stream(*[piece, count] * pieces))
    async with router.open(chat(stream=True)) as reply:
        await eventually(has_stalled)
        assert len(written) < pieces / 2  # what the sockets' own buffers hold
        assert (await router.post(chat())).status == 200
        assert sum([len(data) async for data in reply.content.iter_any()]) == pieces * len(piece)


async def read_with_official_client(url, path, on_event):
    body = body_for(path, stream=True)
    if path == MESSAGES:
        client = anthropic.AsyncAnthropic(base_url=url, api_key="none")
        api = client.messages
    else:
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none")
        apis = {CHAT: client.chat.completions, COMPLETIONS: client.completions}
        api = client.responses if path == RESPONSES else apis[path]
    async with client, await api.create(**body) as events:
        async for event in events:
            on_event()
            if getattr(event, "type", None) == "error":  # Responses leaves that to the caller
                raise RuntimeError(event.message)


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of /v1/completions
@pytest.mark.parametrize("tail", [b'data: {"choi', b""], ids=["mid-line", "between events"])
@pytest.mark.parametrize("path", API_PATHS)
async def test_a_cut_stream_makes_the_official_client_raise(
    start_backend, start_router, path, tail
):
    backends = [await start_backend(), await start_backend()]
    router = await start_router(*backends)
    await read_with_official_client(router.url, path, lambda: None)
    first_event, got_it = OPENING[path] + TOKEN[path], asyncio.Event()
    for backend in backends:
        backend.always["generate"] = stream(first_event + tail, got_it, reset)

    with pytest.raises(Exception, match="The backend failed"):
        await read_with_official_client(router.url, path, got_it.set)

    assert sum(backend.count() for backend in backends) == 2
    assert await router.metric("replies_total", outcome="cut") == 1
    await router.drained()


async def test_a_cut_reply_of_known_length_is_not_passed_off_as_whole(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    got_it, headers = asyncio.Event(), {"Content-Length": "99", "Content-Type": "audio/wav"}
    backend.script("generate", stream(b"RIFF", got_it, reset, headers=headers))
    async with router.open(chat()) as reply:
        got_it.set()
        with pytest.raises(aiohttp.ClientPayloadError):
            await reply.read()


async def test_a_cut_reply_resets_a_client_whose_http_has_no_chunks(start_backend, start_router):
    """nginx speaks HTTP/1.0 to its upstreams by default, and there a close means the end."""
    backend = await start_backend()
    router = await start_router(backend)
    got_it = asyncio.Event()
    backend.script(
        "generate", stream(b"RIFF", got_it, reset, headers={"Content-Type": "audio/wav"})
    )
    async with raw.connection(router, raw.request(chat(), version="1.0")) as (reader, _):
        await reader.readuntil(b"RIFF")
        got_it.set()
        with pytest.raises(ConnectionResetError):
            await reader.read()


async def test_an_error_inside_a_stream_is_relayed_and_earns_no_credit(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend, mode="always")
    sent = b"data: %s\n\ndata: [DONE]\n\n" % json.dumps({"error": {"code": 400}}).encode()
    backend.script("generate", stream(sent))
    body = chat("word " * 100, stream=True)
    assert (await router.post(body)).body == sent
    assert await router.credit(backend, body) == 0


async def test_a_hung_backend_ends_at_the_deadline_and_holds_up_no_other(
    start_backend, start_router
):
    hung, normal = await start_backend(model="hung"), await start_backend()
    router = await start_router(hung, normal, limits={"backend_silence_s": 0.4})
    hung.script("generate", hang, stream(b"data: {}\n\n", hang))
    (silent,) = in_background([router.post(chat(model="hung"))])
    await eventually(hung.open)
    async with router.open(chat(model="hung", stream=True)) as stalled:
        assert (await router.post(chat())).status == 200
        assert b"sent nothing for 0.4 s" in await stalled.read()
    assert ((await silent).status, (await silent).error) == (
        504,
        "The backend sent nothing for 0.4 s.",
    )
    await eventually(hung.open, 0)
    await router.drained()


async def test_header_bytes_that_are_not_utf8_pass_as_they_are(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    await raw.exchange(router, raw.request(chat(), CHAT, "X-Name: caf\xe9"))
    assert (b"X-Name", b"caf\xe9") in backend.seen()[0].request.raw_headers
