"""Keys, tenants, TLS, and what stays secret."""

import contextlib
import json
import logging
import ssl

import aiohttp
import pytest
import trustme

from router.admin import logs
from tests.support import raw
from tests.support.prompts import CHAT, MESSAGES, MODEL, RESPONSES, chat, media_part, words
from tests.support.replies import answer, reset, stream
from tests.support.waiting import eventually

P = chat(words(100))
TENANTS = {"red": {"api_key": "red-key"}, "blue": {"api_key": "blue-key"}}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def test_a_tenants_key_is_taken_in_either_header_and_goes_no_further(
    start_backend, start_router
):
    backend = await start_backend()
    router = await start_router(backend, tenants=TENANTS, mode="always")
    for headers in (
        bearer("red-key"),
        {"x-api-key": "blue-key"},
        {"authorization": "bearer red-key"},
    ):
        assert (await router.post(P, CHAT, headers)).status == 200
        assert (await router.get("/v1/models", headers)).status == 200
    for seen in (*backend.seen(), *backend.seen("render"), *backend.seen("models")):
        assert "-key" not in " ".join(seen.headers.values())


async def test_without_a_valid_key_only_the_probes_are_open(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend, tenants=TENANTS)
    for headers in (
        {},
        bearer(""),
        bearer("red"),
        {"x-api-key": "no"},
        {"Authorization": "red-key"},
    ):
        for reply in (
            await router.post(P, CHAT, headers),
            await router.post(P, "/tokenize", headers),
            await router.get("/v1/models", headers),
            await router.get(f"{RESPONSES}/resp_1", headers),
        ):
            assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert (await router.post(P, MESSAGES)).json["error"]["type"] == "authentication_error"
    assert not any(map(backend.count, ("generate", "render", "stored", "other")))
    assert [(await router.get(path)).status for path in ("/health", "/ready")] == [200, 200]


@pytest.mark.parametrize("tenants", [{}, TENANTS], ids=["open", "tenants"])
async def test_the_backend_key_serves_discovery_render_and_generation(
    start_backend, start_router, tenants
):
    backend, renderer = await start_backend(api_key="engine"), await start_backend(api_key="engine")
    router = await start_router(
        backend, renderers=[renderer], mode="always", backend_api_key="engine", tenants=tenants
    )
    await router.post(P, CHAT, bearer("red-key"))
    reply = await router.post(P, CHAT, bearer("red-key"))
    assert (reply.status, reply.predicted, reply.basis) == (200, 96, "exact")
    assert await router.state(backend, "warnings") == []


@pytest.mark.parametrize("mode", ["auto", "always"])
async def test_engines_judge_the_clients_own_key_and_a_wrong_one_affects_no_other(
    start_backend, start_router, mode
):
    a, b = await start_backend(api_key="right"), await start_backend(api_key="right")
    b.store(P)
    router = await start_router(a, b, mode=mode)
    for _ in range(2):
        reply = await router.post(P, CHAT, bearer("right"))
        assert (reply.status, reply.backend, reply.predicted) == (200, b.url, 96)
        for _ in range(8):
            refused = await router.post(P, CHAT, bearer("wrong"))
            assert refused.status == 401
    assert await router.metric("backend_up") == 2
    assert (await router.get("/v1/models", bearer("right"))).json["data"][0]["id"] == MODEL
    assert (await router.get("/v1/models", bearer("wrong"))).status == 401


@pytest.mark.parametrize("padding", [0, 2 << 20], ids=["small", "large"])
async def test_each_tenant_has_its_own_media_uuids(start_backend, start_router, padding):
    backend = await start_backend()
    router = await start_router(backend, tenants=TENANTS, mode="always")
    body = chat([media_part("A" * padding, uuid="photo")], z=1, a=2)
    for key in ("red-key", "blue-key", "red-key"):
        reply = await router.post(json.dumps(body).encode(), CHAT, bearer(key))
        assert reply.status == 200

    red, blue, red_again = uuids = [
        seen.json["messages"][0]["content"][0].pop("uuid") for seen in backend.seen()
    ]
    assert red == red_again
    assert len({red, blue, "photo"}) == 3
    assert uuids == [
        seen.json["messages"][0]["content"][0]["uuid"] for seen in backend.seen("render")
    ]
    del body["messages"][0]["content"][0]["uuid"]
    for seen in backend.seen():
        del seen.json["cache_salt"]
    assert {json.dumps(seen.json) for seen in backend.seen()} == {json.dumps(body)}
    await router.drained()


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


async def test_tls_on_both_sides(start_backend, start_router, authority, tmp_path):
    certificate = authority.issue_cert("127.0.0.1")
    serving, trusting = (
        ssl.create_default_context(ssl.Purpose.CLIENT_AUTH),
        ssl.create_default_context(),
    )
    certificate.configure_cert(serving)
    authority.configure_trust(trusting)
    files = {name: tmp_path / name for name in ("cert_file", "key_file", "backend_ca_file")}
    certificate.cert_chain_pems[0].write_to_path(files["cert_file"])
    certificate.private_key_pem.write_to_path(files["key_file"])
    authority.cert_pem.write_to_path(files["backend_ca_file"])
    backend = await start_backend(tls=serving)
    backend.store(P)
    router = await start_router(
        backend, tls=files, trust=trusting, mode="always", limits={"header_s": 0.5}
    )

    reply = await router.post({**P, "stream": True})

    assert (reply.status, reply.predicted) == (200, 96)
    assert reply.backend.startswith("https://")
    with pytest.raises(aiohttp.ClientError):
        await router.http.get(router.url.replace("https", "http") + "/health")
    async with raw.connection(router) as (never_greeted, _):
        with contextlib.suppress(ConnectionError):
            assert await never_greeted.read() == b""


async def test_a_backend_with_an_unknown_certificate_gets_nothing(
    start_backend, start_router, authority
):
    serving = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(serving)
    backend = await start_backend(tls=serving)
    router = await start_router(backend)
    assert (await router.post(P)).status == 503
    assert "tls.backend_ca_file" in (await router.state(backend, "warnings"))[0]


@pytest.mark.parametrize("formatter", [logs._Readable, logs._JsonLines], ids=["text", "json"])
async def test_nothing_that_a_client_sent_reaches_logs_metrics_or_state(
    start_backend, start_router, caplog, formatter
):
    caplog.set_level(logging.DEBUG)
    caplog.handler.setFormatter(formatter())
    a, b = await start_backend(), await start_backend()
    tenants = {"red": {"api_key": "SECRET-key"}, "blue": TENANTS["blue"]}
    router = await start_router(a, b, tenants=tenants, backend_api_key="SECRET-2", mode="always")
    image = {
        "type": "image_url",
        "image_url": {"url": f"{a.url}/a.png?sig=SECRET"},
        "uuid": "SECRET",
    }
    headers = {**bearer("SECRET-key"), "X-Request-Id": "shown-by-design", "X-Session-ID": "SECRET"}
    bodies = [chat(content, cache_salt="SECRET") for content in ("SECRET " * 40, [image])]
    echo = {"error": {"message": "SECRET"}}
    faults = [answer(400, echo), answer(500, echo), answer(200, b"SECRET"), reset]
    for fault in (None, *faults, stream(b"SECRET", reset)):
        a.always = b.always = dict.fromkeys(("render", "generate"), fault) if fault else {}
        for body in bodies:
            await raw.exchange(
                router, raw.request(body, f"{CHAT}?SECRET", *map(": ".join, headers.items()))
            )
    await router.post(chat(model="SECRET"), CHAT, headers)
    await router.post(b'{"SECRET', CHAT, headers)
    await router.post(P, CHAT, bearer("SECRET-wrong"))
    await router.get("/SECRET", headers)
    await router.get(f"{RESPONSES}/SECRET", headers)
    await raw.exchange(router, raw.head(CHAT, "POST", "Authorization : Bearer SECRET"))
    a.publisher.publish_raw(b"SECRET")
    await eventually(lambda: router.metric("events_skipped_total", reason="corrupt"))
    await a.stop()
    b.always = {}
    await router.post(bodies[0], CHAT, headers)

    pages = [(await router.admin(path)).body.decode() for path in ("/metrics", "/state", "/")]
    pages.append((await router.admin(f"/explain{CHAT}", bodies[0], headers)).body.decode())
    assert all(sign in caplog.text for sign in ("fails to render", "shown-by-design", "outcome"))
    assert not [text for text in (caplog.text, *pages) if "SECRET" in text]
