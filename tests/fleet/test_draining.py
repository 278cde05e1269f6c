"""A draining engine takes no new work and hands its conversations on, and a new one is warmed."""

import asyncio
import json
import time

import pytest

from router.admin.drain import DrainRoute
from router.protocol.errors import ApiError
from router.settings import BackendSettings, Settings
from tests.support.backend import MockBackend
from tests.support.prompts import RESPONSES, body_for, chat, words
from tests.support.replies import hang
from tests.support.tiers import TieredBackend, drain, proven
from tests.support.waiting import abandon, eventually, in_background, more_probes

OPENING = words(2000)


@pytest.fixture(params=["pull", "prefill"])
def way(request):
    return request.param


@pytest.fixture
def start_one(stack, way):
    network = {}

    async def start():
        backend = TieredBackend(network) if way == "pull" else MockBackend()
        await backend.start()
        stack.push_async_callback(backend.stop)
        return backend

    return start


def write_members(path, *backends):
    entries = [{"url": one.url, **getattr(one, "settings", {})} for one in backends]
    (new := path.with_suffix(".new")).write_text(json.dumps(entries))
    new.replace(path)


async def converse(router, backends, headers=None):
    """Two turns. Returns the engine that has them, the other, and the next turn."""
    turns = [OPENING, "a reply", words(40, "q")]
    await router.post(chat(*turns[:1]), headers=headers)
    url = (await router.post(chat(*turns), headers=headers)).backend
    holder, other = sorted(backends, key=lambda one: one.url != url)
    await router.applied(holder)
    return holder, other, chat(*turns, "another reply", "and then?")


async def test_it_gets_no_new_request_until_it_is_put_back(start_backend, start_router):
    leaving, staying = await start_backend(), await start_backend()
    router = await start_router(leaving, staying)
    status, said = await drain(router, leaving)
    assert (status, said["url"], said["open_requests"]) == (200, leaving.url, 0)
    assert await router.metric("backend_draining", backend=leaving.url) == 1
    assert await router.state(leaving, "draining")
    for number in range(4):
        assert (await router.post(chat(f"hello {number}"))).backend == staying.url

    assert await drain(router, leaving, "DELETE") == (200, {"url": leaving.url, "draining": False})
    assert leaving.url in {(await router.post(chat(f"again {n}"))).backend for n in range(4)}


async def test_it_returns_when_it_has_restarted(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    await drain(router, backend)
    await more_probes(backend, 8)
    assert (await router.post(chat())).status == 503
    await backend.restart()
    await eventually(lambda: router.state(backend, "healthy"))
    assert (await router.post(chat())).status == 200


@pytest.mark.parametrize("ending", ["its request ends", "it is put back"])
async def test_the_reply_waits_for_open_requests(start_backend, start_router, ending):
    backend = await start_backend()
    router, gate = await start_router(backend), backend.hold("generate")
    (client,) = in_background([router.post(chat())])
    await eventually(backend.open)
    draining = asyncio.create_task(drain(router, backend))
    await eventually(lambda: router.state(backend, "draining"))
    await more_probes(backend, 5)
    assert not draining.done()
    if ending == "it is put back":
        await drain(router, backend, "DELETE")
        assert (await draining)[0] == 409
    gate.set()
    assert (await client).status == 200
    assert (await draining)[0] == (409 if ending == "it is put back" else 200)


@pytest.mark.parametrize("first", ["the hook", "discovery"])
async def test_a_terminating_pod_waits_for_its_open_requests(
    start_backend, start_router, tmp_path, first
):
    leaving, staying, members = await start_backend(), await start_backend(), tmp_path / "members"
    write_members(members, leaving)
    router, gate = await start_router(discovery={"file": members}), leaving.hold("generate")
    (client,) = in_background([router.post(chat("hi"))])
    await eventually(leaving.open)
    backend = router.inside.proxy.fleet.backends[leaving.url]
    if first == "the hook":
        draining = asyncio.create_task(drain(router, leaving))
        await eventually(lambda: backend.drains)
    write_members(members, staying)
    await eventually(lambda: "removed" in backend.drains)
    if first == "discovery":
        draining = asyncio.create_task(drain(router, leaving))
    await eventually(lambda: "asked" in backend.drains)
    await more_probes(staying, 5)
    assert not draining.done()
    gate.set()
    assert ((await client).status, (await draining)[0]) == (200, 200)
    await eventually(lambda: list(router.inside.proxy.fleet.backends), [staying.url])


async def test_a_handover_ends_at_its_deadline_and_says_what_is_left(start_backend, start_router):
    backends = [await start_backend() for _ in range(2)]
    router = await start_router(*backends, mode="always", limits={"handover_s": 0.2})
    holder, other, _ = await converse(router, backends)
    other.hold("generate")
    status, left = await drain(router, holder)
    assert (status, left["open_requests"]) == (200, 0)
    assert left["unmoved_tokens"] > 0


async def test_it_is_not_waited_for_beyond_its_time(start_backend, start_router):
    backend = await start_backend()
    router, backend.always["generate"] = await start_router(backend, limits={"drain_s": 0.1}), hang
    clients = in_background([router.post(chat())])
    await eventually(backend.open)
    assert (await drain(router, backend))[1]["open_requests"] == 1
    await abandon(clients)


async def test_it_still_answers_for_the_responses_that_it_stores(start_backend, start_router):
    backends = [await start_backend() for _ in range(2)]
    router = await start_router(*backends)
    first = await router.post(body_for(RESPONSES), RESPONSES)
    await drain(router, next(one for one in backends if one.url == first.backend))
    later = body_for(RESPONSES, previous_response_id=first.json["id"])
    assert (await router.post(later, RESPONSES)).backend == first.backend


@pytest.mark.parametrize("tenants", [{}, {"one": {"api_key": "key"}}], ids=["open", "tenants"])
async def test_its_conversations_move_before_it_may_stop(start_one, start_router, way, tenants):
    backends, key = [await start_one() for _ in range(2)], {"Authorization": "Bearer key"}
    router = await start_router(*backends, mode="always", tenants=tenants)
    for backend in backends if way == "pull" else ():
        await proven(router, backend)
    holder, other, next_turn = await converse(router, backends, key)
    assert (await drain(router, holder))[1]["unmoved_tokens"] == 0
    await holder.stop()

    reply = await router.post(next_turn, headers=key)
    cached = reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert (reply.backend, cached) == (other.url, 2032)
    assert await router.metric("warmed_tokens_total", by=way) >= 2000
    await router.drained()


async def test_one_that_discovery_drops_hands_over_first(start_one, start_router, way, tmp_path):
    backends, members = [await start_one() for _ in range(2)], tmp_path / "members.json"
    write_members(members, *backends)
    router = await start_router(mode="always", discovery={"file": members})
    for backend in backends:
        await eventually(lambda backend=backend: backend.publisher.has_subscriber)
        await proven(router, backend, int(way == "pull"))
    _, other, next_turn = await converse(router, backends)
    write_members(members, other)
    await eventually(lambda: list(router.inside.proxy.fleet.backends), [other.url])
    assert (await router.post(next_turn)).predicted == 2032
    assert await router.metric("warmed_tokens_total", by=way) >= 2000


async def test_a_new_engine_gets_the_hottest_prefix(start_one, start_router, way, tmp_path):
    old, new, members = await start_one(), await start_one(), tmp_path / "members.json"
    write_members(members, old)
    router = await start_router(mode="always", discovery={"file": members})
    for number in range(12):
        await router.post(chat(f"{OPENING} {words(40, f'q{number}-')}"))
    write_members(members, old, new)
    await eventually(lambda: router.credit(new, chat(f"{OPENING} new")), 2000)
    await eventually(lambda: router.metric("warmed_tokens_total", by=way))
    assert not new.count()


async def test_prompts_do_not_move_to_an_engine_with_other_keys(start_backend, start_router):
    backends = [await start_backend(api_key=key) for key in ("ours", "theirs")]
    router = await start_router(*backends, mode="always", limits={"handover_s": 0.5})
    await router.post(chat(), headers={"Authorization": "Bearer theirs"})
    holder, other, _ = await converse(router, backends, {"Authorization": "Bearer ours"})
    assert (await drain(router, holder))[0] == 200
    assert not other.count("canary")


async def test_prompts_do_not_move_from_an_engine_with_a_key_that_has_left(
    start_backend, start_router, tmp_path
):
    old, new = [await start_backend(api_key=key) for key in ("ours", "theirs")]
    write_members(members := tmp_path / "members.json", old)
    router = await start_router(mode="always", discovery={"file": members})
    for number in range(12):
        body = chat(f"{OPENING} {words(40, f'q{number}-')}")
        assert (await router.post(body, headers={"Authorization": "Bearer ours"})).status == 200
    await more_probes(old, 5)
    fleet = router.inside.proxy.fleet
    write_members(members)
    await eventually(lambda: not fleet.backends)
    write_members(members, new)
    await eventually(lambda: any(rank.available and not rank.is_new for rank in fleet.ranks))
    await eventually(lambda: fleet.ranks[0].warming_until < time.monotonic())
    assert not new.count("canary")


async def test_an_autoscaler_is_told_what_is_needed_and_cheapest(start_backend, start_router):
    backends = [await start_backend() for _ in range(2)]
    router = await start_router(*backends, mode="always")
    holder, other, _ = await converse(router, backends)
    (pool,) = (await router.admin("/state")).json["scaling"]
    assert (pool["model"], pool["engines"], pool["cheapest_to_lose"]) == ("mock", 2, other.url)
    assert await router.metric("backend_loss_seconds", backend=holder.url) > 0
    assert await router.metric("engines_needed", model="mock", role="combined") < 2


@pytest.mark.parametrize(
    ("body", "status", "words_in_reply"),
    [
        ('{"url": " URL/v1/ "}', 200, "draining"),
        ('\ufeff{"url": "URL"}\r\n', 200, "draining"),
        ('{"url": "http://127.0.0.1:9"}', 404, "not among this router's backends"),
        ('{"url": "gpu-1"}', 400, "must be a URL such as"),
        ('{"backend": "URL"}', 400, "must be JSON such as"),
        ("url=URL", 400, "must be JSON such as"),
        ("", 400, "must be JSON such as"),
    ],
)
async def test_the_body_as_people_type_it(
    start_backend, start_router, body, status, words_in_reply
):
    backend = await start_backend()
    router, sent = await start_router(backend), body.replace("URL", backend.url).encode()
    async with router.http.post(f"{router.admin_url}/drain", data=sent) as reply:
        assert (reply.status, words_in_reply in await reply.text()) == (status, True)
    assert await router.state(backend, "draining") == (status == 200)


async def test_another_sites_page_cannot_drain(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    assert (await drain(router, backend, headers={"Origin": "https://other.example"}))[0] == 403
    assert not await router.state(backend, "draining")


@pytest.mark.parametrize(
    ("peer", "key", "status"),
    [
        ("192.0.2.9", "", 403),
        ("192.0.2.9", "Bearer tenants", 403),
        ("192.0.2.9", "Bearer engines", 404),
        ("192.0.2.5", "", 404),
        ("::1", "", 404),
    ],
)
async def test_with_tenants_only_the_operator_or_the_engine_drains(start_router, peer, key, status):
    """With no backends, a caller who is let in is told 404."""
    settings = Settings(tenants={"one": {"api_key": "tenants"}}, backend_api_key="engines")
    route = DrainRoute((await start_router()).inside.proxy.fleet, None, settings)
    with pytest.raises(ApiError) as refused:
        await route.answer("POST", b'{"url": "http://192.0.2.5:8000"}', peer, key)
    assert refused.value.status == status


@pytest.mark.parametrize("given", ["gpu-1:5710", " tcp://gpu-1:5710 ", "gpu-1:05710"])
def test_a_kv_source_as_people_type_it(given):
    assert BackendSettings(url="http://gpu-1:8000", kv_source=given).kv_source == "gpu-1:5710"


@pytest.mark.parametrize("given", ["gpu-1", "5710", "0.0.0.0:5710", "*:5710", "gpu-1:70000"])
def test_a_kv_source_that_names_no_engine_is_refused(given):
    with pytest.raises(ValueError, match="own host and port"):
        BackendSettings(url="http://gpu-1:8000", kv_source=given)
