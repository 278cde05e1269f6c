"""Requests that the router holds while every engine is busy."""

import functools

import pytest

from router.policy.dispatcher import Dispatcher
from tests.support.prompts import COMPLETIONS, body_for, chat
from tests.support.replies import hang
from tests.support.waiting import abandon, eventually, in_background


def long_request(number):
    return body_for(COMPLETIONS, [number] * 100_000, stream=True)


async def hold_one(router, backend):
    """Returns two clients: one whose request keeps the engine busy, and one that is held."""
    clients = in_background([router.post(long_request(1), COMPLETIONS)])
    await eventually(backend.open)
    backend.waiting, reports = 1, backend.count("metrics")
    await eventually(lambda: backend.count("metrics") > reports + 2)
    clients += in_background([router.post(long_request(2), COMPLETIONS)])
    await eventually(lambda: router.metric("queued_requests"), 1)
    return clients


def make_room(backend):
    backend.waiting = 0
    backend.gate.set()


@pytest.fixture
async def busy(start_backend):
    backend = await start_backend(events=False)
    backend.caches = False
    backend.gate = backend.hold("generate")
    return backend


async def test_a_held_request_goes_once_there_is_room(busy, start_router):
    router = await start_router(busy)
    clients = await hold_one(router, busy)
    make_room(busy)
    assert {(await client).status for client in clients} == {200}
    assert await router.metric("queue_wait_seconds_count") == 1
    await router.drained()


async def test_a_held_request_whose_client_leaves_reaches_no_engine(busy, start_router):
    router = await start_router(busy)
    *others, held = await hold_one(router, busy)
    await abandon([held])
    await eventually(lambda: router.metric("queued_requests"), 0)
    make_room(busy)
    assert {(await client).status for client in others} == {200}
    await router.drained()
    assert busy.count() == len(others)


async def test_clients_that_all_leave_at_once_leave_no_count(busy, start_router):
    """The first to go makes room, so the held request is booked just as it is cancelled."""
    router = await start_router(busy)
    await abandon(await hold_one(router, busy))
    await router.drained()
    await eventually(busy.open, 0)


async def test_a_held_request_gets_503_when_its_last_backend_dies(busy, start_router):
    router = await start_router(busy)
    clients = await hold_one(router, busy)
    await busy.stop()
    statuses = [(await client).status for client in clients]
    assert statuses[-1] == 503
    assert set(statuses) <= {502, 503}
    await router.drained()


async def test_a_full_queue_gets_429_and_spares_other_routes(busy, start_router, monkeypatch):
    monkeypatch.setattr("router.app.Dispatcher", functools.partial(Dispatcher, max_held=1))
    router = await start_router(busy)
    clients = await hold_one(router, busy)
    refused = await router.post(chat())
    assert refused.status == 429
    assert int(refused.headers["Retry-After"]) >= 1
    assert (await router.post(chat(), "/tokenize")).status == 200
    await abandon(clients)
    await router.drained()


async def test_a_hung_backend_holds_up_no_request_that_another_can_serve(
    start_backend, start_router
):
    hung, working = await start_backend(), await start_backend()
    await working.stop()
    router = await start_router(hung, working)
    hung.always["generate"] = hang
    (stuck,) = in_background([router.post(long_request(0), COMPLETIONS)])
    await eventually(hung.open)
    await working.start()
    await eventually(lambda: router.state(working, "healthy"))
    assert {(await router.post(chat(f"q{n}"))).backend for n in range(10)} == {working.url}
    await abandon([stuck])
