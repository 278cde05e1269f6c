"""A stored response is found on the backend that made it."""

import asyncio

import pytest

from router.routing import stored
from tests.support.prompts import RESPONSES, body_for
from tests.support.replies import answer, hang
from tests.support.waiting import eventually

NEW = body_for(RESPONSES)


@pytest.fixture
async def backends(start_backend):
    return [await start_backend() for _ in range(3)]


def owner_of(reply, backends):
    """The backend, and the id of the response."""
    owner = next(backend for backend in backends if backend.url == reply.backend)
    return owner, list(owner.responses)[-1]


@pytest.mark.parametrize("replica", ["same", "another"])
@pytest.mark.parametrize("streamed", [False, True])
async def test_continuing_reading_and_cancelling_reach_the_owner(
    backends, start_router, streamed, replica
):
    router = await start_router(*backends, policy="round-robin")
    owner, name = owner_of(await router.post({**NEW, "stream": streamed}, RESPONSES), backends)
    if replica == "another":
        router = await start_router(*backends, policy="round-robin")

    replies = [
        await router.post({**NEW, "previous_response_id": name}, RESPONSES),
        await router.get(f"{RESPONSES}/{name}?starting_after=2"),
        await router.post(b"", f"{RESPONSES}/{name}/cancel"),
    ]

    assert {(reply.status, reply.backend) for reply in replies} == {(200, owner.url)}
    paths = [seen.path for seen in owner.seen("stored")[-2:]]
    assert paths == [f"{RESPONSES}/{name}?starting_after=2", f"{RESPONSES}/{name}/cancel"]
    others = sum(backend.count("stored") for backend in backends if backend is not owner)
    assert others == 0 if replica == "same" else others <= 2
    await router.drained()


async def test_recent_owners_are_remembered_and_old_ones_are_asked_for(
    start_backend, start_router, monkeypatch
):
    monkeypatch.setattr(stored, "MAX_REMEMBERED", 3)
    backend = await start_backend()
    router = await start_router(backend)
    for _ in range(5):
        await router.post(NEW, RESPONSES)
    searches = []
    for name in reversed(list(backend.responses)[1:]):
        before = backend.count("stored")
        assert (await router.get(f"{RESPONSES}/{name}")).status == 200
        searches.append(backend.count("stored") - before - 1)
    assert searches == [0, 0, 0, 1]


async def test_a_hung_backend_does_not_hold_up_the_search(backends, start_router):
    router = await start_router(*backends)
    backends[0].always["stored"] = hang
    backends[2].responses["resp_1"] = {"id": "resp_1"}
    assert (await router.get(f"{RESPONSES}/resp_1")).backend == backends[2].url
    await eventually(lambda: backends[0].open("stored"), 0)


async def test_an_id_that_nobody_has_gets_an_engines_own_404(backends, start_router):
    router = await start_router(*backends)
    for reply in (
        await router.get(f"{RESPONSES}/resp_none"),
        await router.post({**NEW, "previous_response_id": "resp_none"}, RESPONSES),
        await router.post({**NEW, "previous_response_id": "../../sleep"}, RESPONSES),
    ):
        assert (reply.status, reply.error) == (404, "the mock answers 404")
    assert not any(backend.count("other") for backend in backends)


async def test_any_id_that_a_client_chose_can_be_continued(backends, start_router):
    router = await start_router(*backends, policy="round-robin")
    for name in ("my id #1", "caf\u00e9", "-a=b+c?"):
        owner, _ = owner_of(await router.post({**NEW, "request_id": name}, RESPONSES), backends)
        reply = await router.post({**NEW, "previous_response_id": name}, RESPONSES)
        assert (reply.status, reply.backend) == (200, owner.url)


@pytest.mark.parametrize("replica", ["same", "another"])
async def test_a_response_whose_owner_is_down_gets_503_and_not_404(backends, start_router, replica):
    router = await start_router(*backends)
    owner, name = owner_of(await router.post(NEW, RESPONSES), backends)
    await owner.stop()
    if replica == "another":
        router = await start_router(*backends)
    assert (await router.get(f"{RESPONSES}/{name}")).status == 503
    assert (await router.post({**NEW, "previous_response_id": name}, RESPONSES)).status == 503
    assert sum(backend.count() for backend in backends) == 1


async def test_an_owner_that_fails_the_search_is_not_taken_to_lack_the_response(
    backends, start_router
):
    router = await start_router(*backends)
    backends[1].always["stored"] = answer(500)
    reply = await router.get(f"{RESPONSES}/resp_1")
    assert reply.status == 503
    assert await router.metric("errors_total", reason="unknown_response") == 1


async def test_the_owners_failure_is_not_retried_elsewhere(backends, start_router):
    router = await start_router(*backends)
    owner, name = owner_of(await router.post(NEW, RESPONSES), backends)
    owner.script("generate", answer(503))
    reply = await router.post({**NEW, "previous_response_id": name}, RESPONSES)
    assert (reply.status, reply.backend) == (503, owner.url)
    assert sum(backend.count() for backend in backends) == 2


async def test_the_search_uses_the_backend_key(start_backend, start_router):
    a, b = await start_backend(api_key="engine"), await start_backend(api_key="engine")
    b.responses["resp_1"] = {"id": "resp_1"}
    router = await start_router(a, b, backend_api_key="engine")
    assert (await router.get(f"{RESPONSES}/resp_1")).json == {"id": "resp_1"}


async def test_polling_an_unknown_response_is_bounded(start_backend, start_router):
    fleet = [await start_backend(events=False) for _ in range(8)]
    router = await start_router(*fleet)
    await asyncio.gather(*(router.get("/v1/responses/resp_x") for _ in range(50)))
    assert sum(one.count("stored") for one in fleet) <= 50 + 5 * len(fleet)
