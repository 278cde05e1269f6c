"""A page on another origin meets the engines' own CORS policy."""

import asyncio

import pytest
from aiohttp import web

from router.proxy import cors
from tests.support.prompts import CHAT, chat
from tests.support.waiting import eventually

ALLOWED, ALLOW_ORIGIN = "https://app.example", "Access-Control-Allow-Origin"


async def policy(seen):
    """As vLLM with `--allowed-origins`."""
    headers = {"Vary": "Origin", "Access-Control-Allow-Methods": "POST", "Set-Cookie": "a=b"}
    if seen.headers["Origin"] != ALLOWED:
        return web.Response(status=400, text="Disallowed CORS origin", headers=headers)
    asked = seen.headers.get("Access-Control-Request-Headers", "")
    headers |= {ALLOW_ORIGIN: ALLOWED, "Access-Control-Allow-Headers": asked}
    return web.Response(text="OK", headers=headers)


@pytest.fixture
async def backend(start_backend):
    backend = await start_backend()
    backend.always["generate"] = policy
    return backend


async def preflight(router, origin=ALLOWED, path=CHAT, asks="authorization"):
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    headers["Access-Control-Request-Headers"] = asks
    async with router.http.options(router.url + path, headers=headers) as reply:
        return reply.status, await reply.text(), reply.headers


async def test_a_preflight_needs_no_key_and_gets_the_engines_answer(start_router, backend):
    router = await start_router(backend, tenants={"a": {"api_key": "the-key-of-a"}})
    for asks in ("authorization", "x-stainless-os"):
        status, text, headers = await preflight(router, asks=asks)
        assert (status, text, headers[ALLOW_ORIGIN]) == (200, "OK", ALLOWED)
        assert (headers["Access-Control-Allow-Headers"], "Set-Cookie" in headers) == (asks, False)
    status, text, headers = await preflight(router, "https://other.example")
    assert (status, text, ALLOW_ORIGIN in headers) == (400, "Disallowed CORS origin", False)


async def test_equal_preflights_share_one_question_on_one_path(start_router, backend, monkeypatch):
    monkeypatch.setattr(cors, "FRESH_S", 3600)
    router = await start_router(backend)
    for path in ("/sleep", "/v1/models"):
        replies = await asyncio.gather(*(preflight(router, path=path) for _ in range(20)))
        assert {status for status, _, _ in replies} == {200}
    assert (backend.count(), backend.count("other")) == (1, 0)


async def test_only_so_many_questions_are_open(start_router, backend, monkeypatch):
    monkeypatch.setattr(cors, "ASK_TIMEOUT_S", 60)
    router, gate = await start_router(backend), backend.hold("generate")
    asking = [asyncio.create_task(preflight(router, asks=f"h{n}")) for n in range(cors.MAX_ASKING)]
    await eventually(backend.open, cors.MAX_ASKING)
    assert (await preflight(router))[0] == 503
    gate.set()
    assert {status for status, _, _ in await asyncio.gather(*asking)} == {200}


@pytest.mark.parametrize("origin", [ALLOWED, "https://other.example"])
async def test_the_routers_own_replies_carry_the_policy(start_router, backend, origin):
    router, headers = await start_router(backend), {"Origin": origin}
    replies = [await router.post(b"{", headers=headers)]
    replies += [await router.get(path, headers) for path in ("/v1/models", "/health", "/nothing")]
    assert [reply.status for reply in replies] == [400, 200, 200, 404]
    for reply in replies:
        assert reply.headers.get(ALLOW_ORIGIN) == (origin if origin == ALLOWED else None)
        assert reply.headers["Vary"] == "Origin"


async def test_a_page_can_read_that_no_backend_is_left(start_router, backend, monkeypatch):
    monkeypatch.setattr(cors, "FRESH_S", 0)
    router = await start_router(backend)
    await preflight(router)
    await backend.stop()
    assert (await preflight(router))[0] == 200
    reply = await router.post(chat(), headers={"Origin": ALLOWED})
    assert (reply.status, reply.headers[ALLOW_ORIGIN]) == (503, ALLOWED)
