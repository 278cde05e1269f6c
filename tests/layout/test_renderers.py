"""A render that fails costs a cache hit, and never an answer."""

import asyncio

import pytest

from router.fleet import health
from router.layout.renderers import MEDIA_SLOTS, TEXT_SLOTS
from router.upstream import MAX_REPLY_BYTES
from tests.support.prompts import API_PATHS, MODEL, body_for, chat, media_part, words
from tests.support.replies import answer, hang, reset
from tests.support.sickness import failure
from tests.support.waiting import eventually

LONG = words(100)


def fresh(number):
    return chat(words(100, f"p{number}-"))


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        (hang, "timeout"),
        (reset, "unreachable"),
        (answer(500), "error"),
        (answer(200, b"<html>"), "bad_reply"),
        (answer(200, {"token_ids": "many"}), "bad_reply"),
        (answer(200, b" " * (MAX_REPLY_BYTES + 1)), "too_large"),
        (answer(400), "rejected"),
        (answer(403), "no_route"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_failed_render_routes_by_content(start_fleet, failure, reason):
    router, renderer, _ = await start_fleet(render={"timeout_s": 0.05 if failure is hang else 5})
    renderer.always["render"] = renderer.always["other"] = failure
    reply = await router.post(chat(LONG))
    assert (reply.status, reply.basis, reply.predicted) == (200, "estimated", 0)
    assert await router.metric("render_fallbacks_total", reason=reason) == 1


@pytest.mark.parametrize("mode", ["auto", "always"])
async def test_a_hung_renderer_is_left_alone_until_it_returns(start_fleet, monkeypatch, mode):
    monkeypatch.setattr(health, "FIRST_PAUSE_S", 0.05)
    router, renderer, _ = await start_fleet(mode=mode, render={"timeout_s": 0.1})
    renderer.always["render"] = hang
    assert {(await router.post(fresh(number))).status for number in range(40)} == {200}
    assert await router.metric("render_fallbacks_total", reason="timeout") == 3
    assert await router.metric("render_fallbacks_total", reason="circuit_open") == 37
    del renderer.always["render"]
    numbers = iter(range(100, 100_000))

    async def basis():
        return (await router.post(fresh(next(numbers)))).basis

    await eventually(basis, "exact")


async def test_a_tripped_renderer_costs_no_request_its_layout_beside_a_good_one(
    start_backend, start_router, monkeypatch
):
    monkeypatch.setattr(health, "FIRST_PAUSE_S", 0)
    bad, good, a, b = [await start_backend() for _ in range(4)]
    bad.always["render"] = answer(500)
    router = await start_router(a, b, renderers=[bad, good], mode="always")
    bases = [(await router.post(fresh(number))).basis for number in range(30)]
    assert bases[8:] == ["exact"] * 22
    del bad.always["render"]
    for number in range(30, 50):
        await router.post(fresh(number))
    assert [one["healthy"] for one in (await router.admin("/state")).json["renderers"]] == [
        True
    ] * 2


async def test_the_clients_mistakes_never_trip_a_renderer(start_fleet):
    router, renderer, _ = await start_fleet(mode="always")
    broken_url = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/gone"}}
    renderer.script("render", *[answer(400)] * 4, *[failure(500, "Cannot connect to host")] * 4)
    for body in [chat(LONG)] * 4 + [chat([broken_url])] * 4:
        await router.post(body)
    assert (await router.post(chat([media_part("AAAA")]))).basis == "exact"
    assert (await router.post(chat(LONG))).basis == "exact"


async def test_media_renders_never_delay_text(start_fleet):
    router, renderer, _ = await start_fleet(mode="always")
    gate = asyncio.Event()

    async def slow_on_media(seen):
        if b"image_url" in seen.body:
            await gate.wait()
        return await renderer.as_usual(seen)

    renderer.always["render"] = slow_on_media
    images = asyncio.gather(*(router.post(chat([media_part(f"A{n}")])) for n in range(20)))
    await eventually(lambda: router.metric("open_requests"), 20)
    assert (await router.post(chat(LONG))).basis == "exact"
    assert renderer.open("render") == MEDIA_SLOTS
    gate.set()
    assert {reply.basis for reply in await images} == {"exact"}


async def test_renders_are_balanced_and_limited_per_renderer(start_backend, start_router):
    *renderers, a, b = [await start_backend() for _ in range(4)]
    gates = [renderer.hold("render") for renderer in renderers]
    router = await start_router(a, b, renderers=renderers, mode="always")
    replies = asyncio.gather(*(router.post(fresh(number)) for number in range(40)))
    await eventually(lambda: router.metric("open_requests"), 40)
    await eventually(lambda: [one.open("render") for one in renderers], [TEXT_SLOTS] * 2)
    for gate in gates:
        gate.set()
    await replies
    assert [one.count("render") for one in (*renderers, a, b)] == [20, 20, 0, 0]


async def test_a_dead_renderer_is_passed_over_and_used_again(start_backend, start_router):
    first, second, a, b = [await start_backend() for _ in range(4)]
    router = await start_router(a, b, renderers=[first, second], mode="always")
    await first.stop()
    assert {(await router.post(fresh(number))).basis for number in range(4)} == {"exact"}
    await first.start()

    async def renders_on_first():
        await router.post(chat(LONG))
        return first.count("render")

    await eventually(renders_on_first)


async def test_an_adapter_is_rendered_as_its_base_model(start_fleet):
    router, renderer, backends = await start_fleet()
    for backend in backends:
        backend.adapters.append("sql")
    first, again = [await router.post({**chat(LONG), "model": "sql"}) for _ in range(2)]
    assert (again.backend, again.predicted) == (first.backend, 96)
    assert renderer.seen("render")[0].json["model"] == MODEL
    assert (await router.post(chat(LONG))).predicted == 0


async def test_a_render_server_may_serve_the_model_under_another_name(start_backend, start_router):
    renderer = await start_backend(model="org/weights")
    backends = [await start_backend(root="org/weights") for _ in range(2)]
    router = await start_router(*backends, renderers=[renderer])
    assert (await router.post(chat(LONG))).basis == "exact"
    assert renderer.count("render") == 1


@pytest.mark.parametrize("status", [403, 404])
async def test_a_missing_render_route_gives_each_engine_one_warning_that_names_the_flag(
    start_backend, start_router, caplog, status
):
    backends = [await start_backend() for _ in range(2)]
    for backend in backends:
        backend.always["render"] = answer(status)
    router = await start_router(*backends)
    assert {(await router.post(fresh(number))).status for number in range(10)} == {200}
    assert sum(backend.count("render") for backend in backends) == 2
    for path in API_PATHS:
        await router.post(body_for(path, LONG), path)
    assert caplog.text.count("--enable-scale-out") == len(backends)


async def warnings(router):
    state = (await router.admin("/state")).json
    rows = (*state["backends"], *state["renderers"], state)
    return [warning for row in rows for warning in row["warnings"]]


async def test_the_warning_of_a_missing_route_ends_with_its_cause(start_fleet, monkeypatch):
    monkeypatch.setattr("router.layout.renderers.MISSING_ROUTE_PAUSE_S", 0.3)
    router, renderer, _ = await start_fleet(mode="always")
    renderer.always["render"] = answer(404)

    async def is_warned():
        await router.post(chat(LONG))
        return bool(await warnings(router))

    await eventually(is_warned, True)
    del renderer.always["render"]
    await eventually(is_warned, False)


async def test_a_404_about_one_request_is_no_missing_route(start_fleet):
    router, renderer, _ = await start_fleet(mode="always")
    renderer.script("render", answer(404, {"error": {"message": "Not found", "param": "id"}}))
    assert [(await router.post(fresh(number))).basis for number in range(2)] == [
        "estimated",
        "exact",
    ]


async def test_a_renderer_that_rejects_what_engines_serve_is_named(start_fleet, caplog):
    router, renderer, _ = await start_fleet()
    renderer.always["render"] = answer(400, {"error": {"message": "context is 256 tokens"}})
    assert {(await router.post(fresh(number))).status for number in range(6)} == {200}
    (warning,) = await warnings(router)
    assert warning.startswith("answers 400 to renders of requests that engines serve")
    assert caplog.text.count(warning) == 1
    assert "context is 256" in (await router.admin("/explain/v1/chat/completions", chat())).error


async def test_requests_that_all_reject_are_not_the_renderers_fault(start_fleet):
    router, renderer, backends = await start_fleet()
    for server in (renderer, *backends):
        server.always = {"render": answer(400), "generate": answer(400)}
    assert {(await router.post(fresh(number))).status for number in range(6)} == {400}
    assert await warnings(router) == []


async def test_an_engine_that_serves_but_cannot_render_stays_warned_of(
    start_backend, start_router, caplog
):
    backend = await start_backend()
    backend.always["render"] = answer(500)
    router = await start_router(backend, mode="always")
    assert {(await router.post(fresh(number))).status for number in range(6)} == {200}
    (warning,) = await warnings(router)
    assert warning.startswith("fails to render")
    assert caplog.text.count(warning) == 1


async def test_a_dead_render_server_is_noticed_without_traffic(start_fleet):
    router, renderer, _ = await start_fleet()
    await renderer.stop()
    (warning,) = await eventually(lambda: warnings(router))
    assert warning.startswith("gets no traffic")
    assert not (await router.admin("/state")).json["renderers"][0]["healthy"]


async def test_a_render_server_that_never_answered_takes_no_group_from_its_engines(
    start_backend, start_router
):
    engine, other, dead = (
        await start_backend(),
        await start_backend(root="x"),
        await start_backend(),
    )
    await dead.stop()
    router = await start_router(engine, renderers=[other, dead], mode="always")
    assert (await router.post(chat(LONG))).basis == "exact"
