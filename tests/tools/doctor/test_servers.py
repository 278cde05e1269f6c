"""Reachability, keys, the cache and the router's own settings."""

import asyncio

import pytest

from tests.support.replies import answer, hang, reset

ROUTES = ["health", "models", "version", "metrics", "sources", "render", "generate"]


async def test_a_sound_fleet_passes_every_check(start_engine, examine):
    engines = [await start_engine(), await start_engine(block_size=64)]
    verdict = await examine(*engines)
    assert {one["status"] for one in verdict.findings} == {"ok"}
    for engine in engines:
        assert verdict.passed(engine) == {
            *("reach", "cache", "render", "tensors", "events", "replay", "usage"),
            *("tokens", "media-hashes", "probe"),
        }


async def test_a_dead_backend_does_not_hide_the_others(start_backend, examine):
    dead, alive = await start_backend(), await start_backend()
    await dead.stop()
    verdict = await examine(dead, alive)
    assert verdict.problems() == verdict.problems(dead) == {"reach": "failure"}
    assert "accepts no connection" in verdict.text("reach", dead)
    assert "probe" in verdict.passed(alive)


async def test_a_render_server_is_no_backend(start_backend, examine):
    renderer = await start_backend(events=False)
    renderer.has_chat, renderer.always["metrics"] = False, answer(404)
    verdict = await examine(renderer)
    assert verdict.problems() == {"reach": "failure"}
    assert "--render instead of --backend" in verdict.text("reach")


async def test_an_embedding_engine_needs_none_of_the_flags(start_backend, examine):
    backend = await start_backend(events=False)
    backend.has_chat = backend.caches = False
    verdict = await examine(backend)
    assert verdict.problems() == {}
    assert "routed by load" in verdict.text("probe")


@pytest.mark.parametrize("key", [None, "wrong-key"])
async def test_a_missing_key_is_named_and_no_key_is_shown(start_backend, examine, key):
    backend = await start_backend(api_key="right-key")
    verdict = await examine(backend, backend_api_key=key)
    assert verdict.problems() == {"key": "failure"}
    assert "WARMROUTE_BACKEND_API_KEY" in verdict.text("key")
    assert "wrong-key" not in str(verdict.findings)
    assert backend.count("generate") == 0


async def test_the_key_opens_engine_and_renderer(start_backend, examine):
    backend, renderer = [await start_backend(api_key="key") for _ in range(2)]
    verdict = await examine(backend, renderers=[renderer], backend_api_key="key")
    assert verdict.problems() == {}
    assert {"key", "probe"} <= verdict.passed(backend)


async def test_a_key_that_any_client_could_use_is_a_warning(start_backend, examine):
    verdict = await examine(await start_backend(), backend_api_key="key", host="0.0.0.0")
    assert verdict.problems() == {"settings": "warning"}


async def test_settings_for_a_misspelt_model_are_a_warning(start_backend, examine):
    verdict = await examine(await start_backend(), models={"mokc": {"prefix_lm": True}})
    assert verdict.problems() == {"settings": "warning"}
    assert "as the engines do: mock" in verdict.text("settings")


async def test_an_engine_without_a_prefix_cache_fails(start_backend, examine):
    backend = await start_backend()
    backend.caches = False
    verdict = await examine(backend)
    assert verdict.problems() == {"cache": "failure"}
    assert "--enable-prefix-caching" in verdict.text("cache")


async def test_a_sleeping_engine_is_sent_nothing(start_backend, examine):
    backend = await start_backend()
    backend.awake = False
    assert (await examine(backend)).problems() == {"reach": "warning"}
    assert backend.count("generate") == 0


async def test_an_engine_that_hangs_gets_one_request(start_backend, examine):
    backend = await start_backend()
    backend.always["generate"] = hang
    verdict = await examine(backend, waits={"request_s": 0.5})
    assert "timed out" in verdict.text("probe")
    assert backend.count("generate") <= 1


async def test_the_whole_check_has_a_deadline_and_keeps_what_it_found(start_backend, examine):
    backend = await start_backend()
    backend.always["generate"] = hang
    verdict = await examine(backend, waits={"total_s": 2.0})
    assert verdict.problems() == {"time": "failure"}
    assert "reach" in verdict.passed(backend)


@pytest.mark.parametrize("fault", [answer(500), answer(200, b"\xff["), answer(200, [1]), reset])
async def test_nonsense_on_any_route_is_a_finding(start_backend, examine, fault):
    backends = {route: await start_backend(model=route) for route in ROUTES}
    for route, backend in backends.items():
        backend.always[route] = fault
    verdicts = await asyncio.gather(*map(examine, backends.values()))
    unnoticed = {route for route, one in zip(ROUTES, verdicts, strict=True) if not one.problems()}
    # Any 200 is healthy.
    assert unnoticed <= {"health"}
