import base64
import hashlib
import re

import pytest

from tests.support.prompts import API_PATHS, CHAT, MODEL, body_for, chat, words
from tests.support.replies import answer
from tests.support.waiting import eventually

P = chat(words(287))


@pytest.mark.parametrize("path", API_PATHS)
async def test_explain_always_renders_and_never_generates(start_backend, start_router, path):
    a, b = await start_backend(), await start_backend()
    b.store(P)
    router = await start_router(a, b)

    first, second = [await router.explain(body_for(path, words(287)), path) for _ in range(2)]

    assert (first["prompt_tokens"], first["chosen"], second["chosen"]) == (287, b.url, b.url)
    offers = {one["url"]: (one["cached_tokens"], one["in_flight"]) for one in second["backends"]}
    assert offers == {a.url: (0, 0), b.url: (272, 0)}
    assert (a.count("render") + b.count("render"), a.count() + b.count()) == (2, 0)
    assert await router.metric("requests_total") == 0
    await router.drained()


async def test_explain_names_a_failed_render(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    backend.script("render", answer(500), answer(400))
    explained = await router.explain(P)
    assert (explained["prompt_tokens"], explained["render_failure"]) == (None, "error")
    assert (await router.admin(f"/explain{CHAT}", P)).status == 400


async def test_the_admin_port_reaches_no_engine(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    for path in (CHAT, "/explain", "/explain/v1/embeddings", "/explain/sleep"):
        assert (await router.admin(path, P)).status == 404
    assert (await router.admin(f"/explain{CHAT}", chat(model="typo"))).status == 404
    assert not any(map(backend.count, ("generate", "render", "other")))


async def test_state_describes_each_backend_and_renderer(start_backend, start_router):
    up, down, renderer = [await start_backend() for _ in range(3)]
    up.store(P)
    await down.stop()
    router = await start_router(up, down, renderers=[renderer])

    state = (await router.admin("/state")).json

    described = {"url": up.url, "healthy": True, "version": "0.35.0", "models": [MODEL]}
    described |= {"events": "live", "block_size": 16, "blocks": 17, "in_flight": 0, "warnings": []}
    assert {name: state["backends"][0][name] for name in described} == described
    assert state["backends"][1]["healthy"] is False
    assert state["backends"][1]["warnings"] == ["gets no traffic: it accepts no connection."]
    assert [(one["url"], one["healthy"]) for one in state["renderers"]] == [(renderer.url, True)]


async def test_state_gives_each_backends_own_load_and_totals(start_backend, start_router):
    a, b = await start_backend(), await start_backend()
    a.store(P, announce=False)
    b.other_requests, b.waiting, b.reports_cached_tokens = 3, 2, False
    router = await start_router(a, b, mode="always", policy="round-robin")
    for _ in range(2):
        await router.post(P)

    await eventually(lambda: router.state(b, "engine"), {"running": 3, "waiting": 2, "kv_usage": 0})
    of_a, of_b = await router.state(a, "totals"), await router.state(b, "totals")
    assert (of_a["verified"]["actual_cached_tokens"], of_a["mismatches"]) == (272, {"missing": 1})
    assert (of_b["served"]["prompt_tokens"], of_b["verified"]["prompt_tokens"]) == (287, 0)
    totals = (await router.admin("/state")).json["totals"]
    assert (totals["served"]["requests"], totals["verified"]["requests"]) == (2, 1)


async def test_the_status_page_is_one_reply_that_may_load_nothing(start_backend, start_router):
    page = await (await start_router(await start_backend())).admin("/")
    assert (page.status, page.headers["Content-Type"]) == (200, "text/html; charset=utf-8")
    policy = page.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    for tag in (b"script", b"style"):
        [inline] = re.findall(rb"<%s[^>]*>(.*?)</%s>" % (tag, tag), page.body, re.S)
        digest = base64.b64encode(hashlib.sha256(inline).digest())
        assert b"%s-src 'sha256-%s';" % (tag, digest) in policy.encode()
