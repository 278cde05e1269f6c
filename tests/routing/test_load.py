"""Counts of work are right at every moment, and the work is spread."""

import asyncio
import itertools
import resource
import select
import socket
from collections import Counter

import pytest

from tests.support import raw
from tests.support.prompts import chat, words
from tests.support.replies import answer, hang, reset, stream
from tests.support.waiting import abandon, eventually, in_background, more_probes

TOKEN = b"data: {}\n\n"


def spread(backends):
    return [backend.open() for backend in backends]


@pytest.mark.parametrize(
    ("kind", "handler", "streamed"),
    [
        ("render", hang, True),
        ("generate", hang, False),
        ("generate", stream(hang), True),
        ("generate", stream(TOKEN, hang), True),
    ],
    ids=["render", "waiting for headers", "silent prefill", "mid-stream"],
)
async def test_a_client_that_leaves_aborts_the_engines_work_and_leaves_no_count(
    start_backend, start_router, kind, handler, streamed
):
    a, b = await start_backend(), await start_backend()
    router = await start_router(a, b, mode="always", render={"timeout_s": 60})
    a.always[kind] = b.always[kind] = handler
    clients = in_background(router.post(chat(words(50, n), stream=streamed)) for n in range(8))
    await eventually(lambda: a.open(kind) + b.open(kind), 8)

    await abandon(clients)

    await eventually(lambda: a.open(kind) + b.open(kind), 0)
    await router.drained()
    assert a.count() + b.count() == (0 if kind == "render" else 8)
    assert await router.metric("retries_total") == 0
    assert await router.metric("backend_up") == 2


async def test_a_client_that_leaves_during_its_upload_leaves_no_count(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    async with raw.connection(router, raw.head(length=100) + b'{"model"'):
        await eventually(lambda: router.metric("body_bytes"), 8)
    await router.drained()
    assert (backend.count(), await router.metric("errors_total")) == (0, 0)


@pytest.mark.parametrize("mode", ["auto", "always"])
async def test_leaving_at_any_turn_of_the_loop_leaves_no_count(start_backend, start_router, mode):
    a, b = await start_backend(), await start_backend()
    router = await start_router(a, b, mode=mode)
    endings = [reset, answer(503), stream(TOKEN, reset), stream(TOKEN, hang), stream(TOKEN)]
    handlers = itertools.cycle(endings)
    a.always["generate"] = b.always["generate"] = lambda seen: next(handlers)(seen)
    for number in range(250):
        body = chat(words(40, number // 2), stream=number % 3 > 0)
        async with raw.connection(router, raw.request(body)):
            for _ in range(number % 50):
                await asyncio.sleep(0)
    await router.drained()
    await eventually(lambda: a.open() + b.open(), 0)
    for outcome in ("aborted", "backend_error", "ok"):
        assert await router.metric("replies_total", outcome=outcome) > 0
    a.always = b.always = {}
    assert (await router.post(chat())).status == 200


async def test_counts_survive_a_backend_leaving_and_rejoining(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    old, new = asyncio.Event(), asyncio.Event()
    backend.script("generate", *[stream(TOKEN, old, TOKEN)] * 10, *[stream(TOKEN, new, TOKEN)] * 2)
    before = [await router.open(chat(stream=True)) for _ in range(10)]

    await router.keep()
    await router.keep(backend)
    await eventually(lambda: router.state(backend, "healthy"))
    after = [await router.open(chat(stream=True)) for _ in range(2)]

    old.set()
    assert {await reply.read() for reply in before} == {TOKEN * 2}
    assert await router.state(backend, "in_flight") == 2
    new.set()
    assert {await reply.read() for reply in after} == {TOKEN * 2}
    await router.drained()


async def test_silent_requests_stay_counted_through_health_checks(start_backend, start_router):
    a, b = await start_backend(), await start_backend()
    await b.stop()
    router = await start_router(a, b)
    a.always["generate"] = hang
    clients = in_background(router.post(chat(words(50, n))) for n in range(20))
    await eventually(a.open, 20)

    a.script("health", *[answer(500)] * 3)
    await b.start()
    await more_probes(a, 12)
    await eventually(lambda: router.metric("backend_up"), 2)

    assert await router.state(a, "in_flight") == 20
    assert {(await router.post(chat(words(50, seed)))).backend for seed in "abcde"} == {b.url}
    await abandon(clients)
    await router.drained()


async def test_frozen_metrics_do_not_make_a_backend_look_idle(start_backend, start_router):
    frozen, honest = await start_backend(), await start_backend()
    router = await start_router(frozen, honest)
    frozen.always["metrics"] = answer(200, b'vllm:num_requests_running{engine="0"} 0\n')
    clients = []
    for backend in (frozen, honest):
        backend.always["generate"] = stream(TOKEN, hang)
    for wave in range(4):
        clients += [
            await router.open(chat(words(50, f"{wave}-{n}"), stream=True)) for n in range(6)
        ]
        await more_probes(honest, 2)
    assert abs(frozen.open() - honest.open()) <= 2
    for client in clients:
        client.close()


async def test_new_prompts_avoid_a_cache_that_other_routers_turn_over(start_backend, start_router):
    busy, calm = [await start_backend(gpu_blocks=1000) for _ in range(2)]
    router = await start_router(busy, calm, mode="always")
    busy.queried_tokens, busy.hit_tokens = 1_000_000, 900_000
    await eventually(lambda: any(rank.refills_per_s for rank in router.inside.proxy.fleet.ranks))
    assert {(await router.post(chat(words(400, n)))).backend for n in "abcd"} == {calm.url}


async def test_five_hundred_streams_are_open_upstream_at_once(start_backend, start_router):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    backend = await start_backend()
    router = await start_router(backend)
    finish = asyncio.Event()
    backend.always["generate"] = stream(TOKEN, finish, TOKEN)
    replies = in_background(router.post(chat(stream=True)) for _ in range(500))
    await eventually(backend.open, 500)
    await more_probes(backend)
    assert (await router.explain(chat()))["prompt_tokens"] == 1
    finish.set()
    assert {(await reply).body for reply in replies} == {TOKEN * 2}
    await router.drained()


async def test_a_popular_prefix_spreads_and_its_conversations_stay_put(start_backend, start_router):
    backends = [await start_backend() for _ in range(4)]
    system = words(500, "rule")
    backends[0].store(chat(system))
    router = await start_router(*backends)
    conversations = [[f"{system} {words(300, f'c{number}x')}"] for number in range(64)]
    places = []
    for _ in range(3):
        gates = [backend.hold("generate") for backend in backends]
        replies = in_background(router.post(chat(*turns, stream=True)) for turns in conversations)
        await eventually(lambda: sum(spread(backends)), 64)
        assert max(spread(backends)) <= 1.5 * 64 / 4
        for gate in gates:
            gate.set()
        places.append([(await reply).backend for reply in replies])
        conversations = [[*turns, "Yes.", words(20)] for turns in conversations]
    assert sum(len(set(its_places)) == 1 for its_places in zip(*places, strict=True)) >= 0.7 * 64


async def test_a_stream_that_waits_outside_the_scheduler_moves_no_conversation(
    start_backend, start_router
):
    a, b = await start_backend(), await start_backend()
    conversations = [words(100, f"c{number}x") for number in range(6)]
    for opening in conversations:
        a.store(chat(opening))
    router = await start_router(a, b, mode="always")
    a.script("generate", stream(hang))
    waiting = in_background([router.post(chat(conversations.pop(), "Look.", stream=True))])
    await eventually(a.open, 1)
    await more_probes(a, 5)

    for opening in conversations:
        assert (await router.post(chat(opening, "Yes.", "Why?", stream=True))).backend == a.url
    await abandon(waiting)


async def test_a_burst_with_equal_credit_is_shared_equally(start_backend, start_router):
    backends = [await start_backend() for _ in range(8)]
    renderers = [await start_backend() for _ in range(4)]
    for backend in backends:
        backend.store(chat(words(100)))
        backend.always["generate"] = hang
    router = await start_router(*backends, renderers=renderers, mode="always")
    gates = [renderer.hold("render") for renderer in renderers]
    clients = in_background(router.post(chat(f"{words(100)} q{n}")) for n in range(64))
    await eventually(lambda: sum(renderer.open("render") for renderer in renderers), 64)
    for gate in gates:
        gate.set()
    await eventually(lambda: sum(spread(backends)), 64)
    assert 7 <= min(spread(backends)) <= max(spread(backends)) <= 9
    await abandon(clients)


@pytest.mark.parametrize("mode", ["auto", "always"])
async def test_sessions_that_never_overlap_use_both_backends_and_keep_their_own(
    start_backend, start_router, mode
):
    router = await start_router(await start_backend(), await start_backend(), mode=mode)
    homes = Counter()
    for number in range(100):
        opening = f"{words(40, 'rule')} {words(200, f's{number}x')}"
        first = await router.post(chat(opening))
        second = await router.post(chat(opening, "Yes.", "Why?"))
        assert second.backend == first.backend
        homes[first.backend] += 1
    assert len(homes) == 2
    assert min(homes.values()) >= 30


async def test_a_burst_of_connections_is_accepted_within_a_few_turns_of_the_loop(
    start_backend, start_router, stack
):
    """A busy loop's turn takes many milliseconds, so one connection a turn would be too few."""
    router = await start_router(await start_backend())
    clients = []
    for _ in range(50):
        address = ("127.0.0.1", router.inside.main.port)
        clients.append(stack.enter_context(socket.create_connection(address)))
        clients[-1].sendall(raw.head("/health", "GET"))
    for _ in range(25):
        await asyncio.sleep(0)
    assert len(select.select(clients, [], [], 0)[0]) == 50
