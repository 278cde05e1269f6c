"""The watched file, and with it how any server joins and leaves."""

import asyncio
import json

import pytest

from router.fleet.discovery import DiscoveryError, discover_once
from router.settings import Settings
from tests.support.prompts import chat, words
from tests.support.waiting import eventually, in_background

A, B = "http://10.0.0.5:8000", "http://10.0.0.6:8000"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "backends.yaml"


@pytest.fixture
def write(file):
    def write(*servers):
        draft = file.with_suffix(".new")
        draft.write_text(json.dumps([getattr(one, "url", one) for one in servers]))
        draft.replace(file)
        return {"file": file}

    return write


@pytest.mark.parametrize(
    "text",
    [
        f"- {A}\n- url: {B}/v1\n",
        f"backends: [{A}, {B}]",
        f'["{A}", {{"url": "{B}"}}]',
        f"{A}  # gpu-1\n# http://10.0.0.7:8000\n{B}  # gpu-2\n",
        f"\ufeff# ours\r\n{A}\r\n\r\n{B}\r\n",
    ],
)
async def test_the_file_as_people_write_it(file, text):
    file.write_bytes(text.encode())
    assert [one.url for one in await discover_once(Settings(discovery={"file": file}))] == [A, B]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty; for no servers, write []"),
        ("- 10.0.0.5:8000", "backends[0].url must be a URL such as"),
        (f"- {A}\n- {{url: {B}, roel: encode}}", "backends[1].roel is not a setting; did you mean"),
        (f"- [{A}", "line 1"),
        (f"[{A}, {{url: '{A}', role: encode}}]", "twice, with different settings"),
        ("7", "backends should be a valid list"),
    ],
)
async def test_a_mistake_in_it_stops_the_start(start_router, file, text, message):
    file.write_text(text)
    with pytest.raises(DiscoveryError) as raised:
        await start_router(discovery={"file": file})
    assert str(file) in str(raised.value)
    assert message in str(raised.value)


async def test_a_running_router_keeps_its_list_through_a_mistake(
    start_backend, start_router, serving, file, write, caplog
):
    a, b = await start_backend(), await start_backend()
    router = await start_router(discovery=write(a))
    file.write_text("")

    async def failed_twice():
        return await router.metric("discovery_errors_total", source="file") > 1

    await eventually(failed_twice)
    assert (await router.post(chat())).backend == a.url
    assert "is empty" in (await router.admin("/state")).json["warnings"][0]
    assert caplog.text.count("is empty") == 1

    write(a, b)
    await serving(router, a, b)
    assert (await router.admin("/state")).json["warnings"] == []
    assert await router.metric("discovered_servers", source="file") == 2


async def test_a_backend_that_leaves_finishes_its_requests_and_leaves_no_trace(
    start_backend, start_router, serving, write
):
    a, b = await start_backend(), await start_backend()
    router = await start_router(discovery=write(a))
    await router.post(chat(words(40)))
    gate = a.hold("generate")
    (open_request,) = in_background([router.post(chat(words(40)))])
    await eventually(a.open)

    write(b)
    await eventually(lambda: router.state(a, "draining"))
    assert (await router.post(chat(words(40)))).backend == b.url
    gate.set()
    reply = await open_request
    assert (reply.status, reply.backend) == (200, a.url)

    await serving(router, b)
    await router.drained()
    await eventually(lambda: a.url not in router.inside.metrics.stats.backends)
    assert a.url.encode() not in (await router.admin("/metrics")).body
    assert (await router.admin("/state")).json["totals"]["served"]["requests"] == 3


async def test_replacing_the_whole_fleet_fails_no_request(
    start_backend, start_router, serving, write
):
    backends = [await start_backend() for _ in range(4)]
    router = await start_router(discovery=write(backends[0]))
    replies, done = [], asyncio.Event()

    async def ask():
        while not done.is_set():
            replies.append(await router.post(chat(words(40))))

    asking = in_background(ask() for _ in range(4))
    for backend in backends[1:]:
        write(backend)
        await serving(router, backend)
        await eventually(backend.count)
    done.set()
    await asyncio.gather(*asking)
    assert {reply.status for reply in replies} == {200}
    await router.drained()


async def test_those_that_stay_keep_their_credit(start_backend, start_router, serving, write):
    a, b = await start_backend(replay=None), await start_backend()
    router = await start_router(discovery=write(a))
    await eventually(lambda: a.publisher.has_subscriber)
    a.store(chat(words(40)))
    await router.applied(a)
    write(b, a)
    await serving(router, a, b)
    assert await router.credit(a, chat(words(40))) == 32


async def test_render_servers_join_and_leave(start_backend, start_router, write):
    a, first, second = [await start_backend() for _ in range(3)]
    router = await start_router(a, discovery=write(), mode="always")

    async def renderers():
        rows = (await router.admin("/state")).json["renderers"]
        return [(row["url"], row["healthy"]) for row in rows]

    for number, renderer in enumerate([first, second, a]):
        listed = [] if renderer is a else [renderer.url]
        write(*({"url": url, "role": "render"} for url in listed))
        await eventually(renderers, [(url, True) for url in listed])
        await router.post(chat(words(40, f"seed{number}")))
    assert [one.count("render") for one in (first, second, a)] == [1, 1, 1]
    assert first.count() == second.count() == 0


async def test_with_no_server_it_is_not_ready(start_backend, start_router, serving, write):
    router = await start_router(discovery=write())
    assert (await router.get("/ready")).status == 503
    write(a := await start_backend())
    await serving(router, a)
    assert (await router.get("/ready")).status == 200
