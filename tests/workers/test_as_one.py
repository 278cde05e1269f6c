"""With workers the router behaves as one process does. Each new connection is the next worker's."""

import asyncio
import dataclasses
import itertools
import json
import tracemalloc

import pytest

import router as package
from router.routing.intake import MIN_COPY_READ_BYTES
from router.workers.remote import RemoteRelay
from tests.conftest import QUICK
from tests.proxy import test_connection, test_drain, test_realtime, test_relay, test_slow_clients
from tests.proxy.test_realtime import start_listener  # noqa: F401
from tests.routing import test_growth
from tests.routing.test_growth import alive  # noqa: F401
from tests.support import raw
from tests.support.images import image_file, image_part
from tests.support.prompts import API_PATHS, CHAT, RESPONSES, body_for, chat, words
from tests.support.replies import answer, generation, hang, reset, stream
from tests.support.waiting import eventually, in_background, more_probes

pytestmark = pytest.mark.usefixtures("with_tasks")
TOKEN = b"data: {}\n\n"

# Those of one process that cross the link in another way each.
test_pipelining = test_connection.test_pipelined_requests_are_answered_in_order
test_draining = test_drain.test_a_client_that_was_promised_its_connection_gets_one_more_answer
test_realtime_ending = test_realtime.test_the_client_learns_how_the_engine_ended
test_realtime_key = test_realtime.test_a_session_needs_a_tenants_key
test_each_event = test_relay.test_each_event_arrives_before_the_next_is_sent
test_own_replies = test_relay.test_status_type_and_content_are_the_engines_own
test_cut_reply = test_relay.test_a_cut_reply_of_known_length_is_not_passed_off_as_whole
test_trickle = test_slow_clients.test_a_trickle_counts_as_a_stall
test_nothing_is_kept = test_growth.test_no_record_outlives_a_broken_stream


async def post(router, body, path=CHAT, *lines):
    return await raw.exchange(router, raw.request(body, path, *lines))


@pytest.mark.parametrize(
    "count", [100, MIN_COPY_READ_BYTES // 4], ids=["small", "read by the worker"]
)
async def test_what_one_worker_has_sent_the_other_finds(start_backend, start_router, count):
    backends = [await start_backend() for _ in range(3)]
    router = await start_router(*backends)
    body = chat(words(count + 1))
    first = await post(router, body)
    holder = next(one for one in backends if one.url == first.backend)
    await eventually(lambda: router.metric("memo_bytes"))
    await router.applied(holder)

    second = await post(router, body)

    assert (second.backend, second.predicted) == (holder.url, count // 16 * 16)
    assert sum(one.count("render") for one in backends) == 1


async def test_leaving_at_any_turn_of_the_loop_leaves_nothing_open(start_backend, start_router):
    a, b = await start_backend(), await start_backend()
    router = await start_router(a, b)
    endings = itertools.cycle([answer(503), stream(hang), stream(TOKEN, hang), stream(TOKEN), hang])
    a.always["generate"] = b.always["generate"] = lambda seen: next(endings)(seen)
    for number in range(200):
        async with raw.connection(router, raw.request(chat(words(40, number), stream=True))):
            for _ in range(number % 49):
                await asyncio.sleep(0)
    await eventually(lambda: a.count() + b.count())
    await router.drained()
    await eventually(lambda: a.open() + b.open(), 0)


async def test_there_is_one_ledger(start_backend, start_router):
    backends = [await start_backend() for _ in range(4)]
    router = await start_router(*backends, policy="least-loaded")
    gates = [one.hold("generate") for one in backends]
    replies = in_background(post(router, chat()) for _ in backends)
    await eventually(lambda: [one.open() for one in backends], [1] * 4)
    assert await router.metric("in_flight") == 4
    for gate in gates:
        gate.set()
    await asyncio.gather(*replies)
    await router.drained()


@pytest.mark.parametrize("size", [0, 100_000, 3_000_000])
async def test_a_tenants_edited_body_is_rendered_sent_and_sent_again(
    start_backend, start_router, size
):
    a, b = await start_backend(), await start_backend()
    router = await start_router(a, b, mode="always", tenants={"t": {"api_key": "key"}})
    endings = iter([reset, answer(200, {})])
    a.always["generate"] = b.always["generate"] = lambda seen: next(endings)(seen)
    body = chat(user="x" * size)

    assert (await post(router, body)).status == 401
    assert (await post(router, body, CHAT, "x-api-key: key")).status == 200

    (first,), (second,), (render,) = a.seen(), b.seen(), a.seen("render") + b.seen("render")
    assert first.json == second.json == {**body, "cache_salt": render.json["cache_salt"]}
    await router.drained()


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("size", [50_000, 900_000], ids=["one read", "several"])
async def test_a_stream_lets_go_of_its_body_and_of_the_copy(
    start_backend, start_router, workers, size
):
    def blocks_of_that_size():
        own = tracemalloc.Filter(True, f"{package.__path__[0]}/*")
        return sum(
            x.size >= 50_000 for x in tracemalloc.take_snapshot().filter_traces([own]).traces
        )

    backend, gate = await start_backend(), asyncio.Event()
    router = await start_router(backend, workers=workers)
    backend.script("generate", stream(gate, TOKEN, hang))
    tracemalloc.start()
    try:
        async with raw.connection(router, raw.request(chat(user="x" * size, stream=True))):
            await eventually(backend.open)
            assert blocks_of_that_size()
            gate.set()
            await eventually(blocks_of_that_size, 0)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("is_called_back", [False, True])
async def test_a_first_token_does_not_wait_for_the_main_process_and_is_never_sent_twice(
    start_backend, start_router, monkeypatch, is_called_back
):
    a, b, heard, begin = (
        await start_backend(),
        await start_backend(),
        asyncio.Event(),
        RemoteRelay.begin,
    )

    async def slow_to_hear(self, attempt):
        start = await begin(self, attempt)
        await heard.wait()
        return start

    monkeypatch.setattr(RemoteRelay, "begin", slow_to_hear)
    a.always["generate"] = b.always["generate"] = stream(TOKEN, heard, TOKEN)
    router = await start_router(a, b)
    async with router.open(chat(stream=True)) as reply:
        assert await reply.content.readexactly(len(TOKEN)) == TOKEN
        for rank in router.inside.proxy.fleet.ranks if is_called_back else ():
            for waiter in rank.health._waiting:
                waiter.call_back()
        heard.set()
        assert (await reply.read()).startswith(b'data: {"error"' if is_called_back else TOKEN)
    assert a.count() + b.count() == 1
    await router.drained()


async def test_a_stored_response_is_known_to_every_worker(start_backend, start_router):
    backends = [await start_backend() for _ in range(3)]
    router = await start_router(*backends)
    made = await post(router, body_for(RESPONSES), RESPONSES)
    read = await raw.exchange(router, raw.head(f"{RESPONSES}/{made.json['id']}", "GET"))
    assert (read.status, read.backend) == (200, made.backend)
    assert sum(one.count("stored") for one in backends) == 1  # so there was no search


async def test_every_worker_serves_the_pixels(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend, frontend_decoding=True, media_url="http://router:1")
    assert (await post(router, chat([image_part(image_file(200))]))).status == 200
    url = backend.seen()[0].json["messages"][-1]["content"][0]["image_url"]["url"]
    for _ in range(2):
        pixels = await raw.exchange(router, raw.head(url.removeprefix("http://router:1"), "GET"))
        assert pixels.body.startswith(b"P6")


async def test_bodies_and_their_copies_share_one_limit(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend, limits={"body_bytes": 1000, "total_body_bytes": 5000})
    gate, body = backend.hold("generate"), json.dumps(chat()).encode().ljust(1000)
    sent = raw.head(length=1000) + body
    held = in_background(raw.exchange(router, sent) for _ in range(2))
    await eventually(backend.open, 2)
    assert [(await raw.exchange(router, sent)).status for _ in range(2)] == [429, 429]
    await eventually(lambda: router.metric("errors_total", reason="memory_full"), 2)
    gate.set()
    assert [(await reply).status for reply in held] == [200, 200]
    with pytest.raises(ValueError, match="at least twice"):
        await start_router(backend, limits={"body_bytes": 1000, "total_body_bytes": 1999})


@pytest.mark.parametrize("path", API_PATHS)
async def test_a_long_streams_usage_is_read(start_backend, start_router, path):
    backend = await start_backend()
    router = await start_router(backend)
    events = generation(path, "id", "word", 100, 48)[1]
    at = next(at for at, event in enumerate(events) if b"word" in event)
    events[at:at] = [events[at]] * 20
    gates = [asyncio.Event() for _ in events]
    backend.script("generate", stream(b"".join(events[: at + 1]), *chain(gates, events[at + 1 :])))
    async with router.open(body_for(path, stream=True), path) as reply:
        await reply.content.readexactly(sum(map(len, events[: at + 1])))
        for gate, event in zip(gates, events[at + 1 :], strict=False):
            gate.set()
            assert await reply.content.readexactly(len(event)) == event
        assert await reply.content.read() == b""
    await eventually(lambda: router.metric("verified_actual_cached_tokens_total"), 48)
    assert await router.metric("replies_total", outcome="ok") == 1


def chain(gates, events):
    return [step for pair in zip(gates, events, strict=False) for step in pair]


async def test_a_workers_chunks_count_as_the_engines_progress(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend, intervals=dataclasses.replace(QUICK, stall_s=3600))
    (rank,), gate = router.inside.proxy.fleet.ranks, asyncio.Event()
    backend.script("generate", stream(TOKEN, gate, TOKEN, asyncio.Event()))
    async with router.open(chat(stream=True)) as reply:
        await reply.content.readany()
        await more_probes(backend)
        rank.health.has_progressed = False
        gate.set()
        await eventually(lambda: rank.health.has_progressed)


async def test_nothing_follows_a_reply_that_ended_just_as_it_was_called_back(
    start_backend, start_router, monkeypatch
):
    backend, run = await start_backend(), RemoteRelay.run

    async def called_back_before_it_hears(self, *arguments):
        await run(self, *arguments)
        (waiter,) = router.inside.proxy.fleet.ranks[0].health._waiting
        waiter.call_back()
        await asyncio.Event().wait()

    monkeypatch.setattr(RemoteRelay, "run", called_back_before_it_hears)
    backend.script("generate", stream(TOKEN))
    router = await start_router(backend)
    async with raw.connection(router, raw.request(chat(stream=True))) as (reader, writer):
        await reader.readuntil(b"\r\n0\r\n\r\n")
        writer.write(raw.head("/health", "GET"))
        assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
    await router.drained()
