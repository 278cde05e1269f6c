"""Where a request goes, and what the gateway is told to send."""

import functools
import json

import grpc
import pytest

from router.picker.endpoints import endpoint_of
from router.picker.stream import MAX_CHUNK_BYTES
from router.policy.dispatcher import Dispatcher
from tests.picker.gateway import DESTINATION, Gateway, endpoint
from tests.proxy.test_cors import ALLOW_ORIGIN, ALLOWED, policy
from tests.routing.test_holding import long_request
from tests.support.images import image_file, image_part
from tests.support.prompts import (
    API_PATHS,
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    body_for,
    chat,
    words,
)
from tests.support.waiting import eventually

TENANTS = {"tenants": {"a": {"api_key": "ka"}, "b": {"api_key": "kb"}}}
A, B = {"Authorization": "Bearer ka"}, {"x-api-key": "kb"}


@pytest.mark.parametrize("path", API_PATHS)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_prefix_leads_back_and_is_checked(start_backend, start_gateway, path, stream):
    a, b = await start_backend(), await start_backend()
    gateway = await start_gateway(a, b, mode="always")
    fields = {"stream": stream, "stream_options": {"include_usage": True}}
    b.store(body_for(path, words(64)))
    await gateway.router.applied(b)
    reply = await gateway.post(body_for(path, words(70), **fields), path)
    assert (reply.backend, reply.predicted, reply.basis) == (b.url, 64, "exact")
    metric = gateway.router.metric
    assert await metric("verified_actual_cached_tokens_total", backend=b.url) == 64
    assert await metric("replies_total", backend=b.url, outcome="ok") == 1
    assert await metric("ttft_seconds_count", backend=b.url) == stream


async def test_a_body_of_many_megabytes_returns_whole_in_small_chunks(start_backend, start_gateway):
    gateway = await start_gateway(await start_backend())
    body = json.dumps({"model": "mock", "input": "é" * (1 << 20)}, indent=1).encode()
    pick = await gateway.pick(body, "/v1/embeddings")
    assert pick.body == body
    assert {len(chunk) for chunk in pick.chunks[:-1]} == {MAX_CHUNK_BYTES}
    assert len(pick.chunks[-1]) <= MAX_CHUNK_BYTES < 64_000


@pytest.mark.parametrize("size", [MAX_CHUNK_BYTES, 2 * MAX_CHUNK_BYTES + 1])
async def test_a_long_piece_of_a_reply_returns_whole(start_backend, start_gateway, size):
    call = await (await start_gateway(await start_backend())).open(chat())
    await call.pick()
    await call.reply_head()
    await call.reply_end(words(size).encode()[:size])


@pytest.mark.parametrize("path", [CHAT, "/v1/embeddings"])
async def test_a_post_without_a_body_is_the_clients_fault(start_backend, start_gateway, path):
    call = (await start_gateway(await start_backend())).call()
    await call.send_head(path, has_body=False)
    assert (await call.pick()).status == 400


async def test_trailers_end_a_body(start_backend, start_gateway):
    call = (await start_gateway(await start_backend())).call()
    await call.send_head()
    await call.send_body(chat(), ends=False)
    await call.send(request_trailers={})
    assert json.loads((await call.pick()).body) == chat()
    await call.reply_head()
    await call.reply_piece(b"{}")
    await call.send(response_trailers={})
    assert (await call.rpc.read()).HasField("response_trailers")


async def test_only_the_subset_is_picked(start_backend, start_gateway):
    a, b, c = [await start_backend() for _ in range(3)]
    gateway = await start_gateway(a, b, c, mode="always")
    a.store(body := chat(words(200)))
    await gateway.router.applied(a)
    others = [endpoint(b), endpoint(c)]
    for subset in ([*others, "127.0.0.1:1"], ", ".join(others)):
        assert sorted((await gateway.pick(body, subset=subset)).endpoints) == sorted(others)
    assert len((await gateway.pick(body, subset=["127.0.0.1"])).endpoints) == 3
    for subset in ([], ["127.0.0.1:1"]):
        assert (await gateway.pick(body, subset=subset)).status == 503


async def test_fallbacks_come_by_their_hits(start_backend, start_gateway):
    backends = [await start_backend() for _ in range(4)]
    gateway = await start_gateway(*backends, mode="always")
    for backend, tokens in zip(backends, (16, 400, 2000, 800), strict=True):
        backend.store(chat(words(tokens)))
        await gateway.router.applied(backend)
    pick = await gateway.pick(chat(words(2010)))
    assert pick.endpoints == [endpoint(backends[at]) for at in (2, 3, 1)]


async def test_agentgateway_gets_no_list_though_it_tells_who_served(start_backend, start_gateway):
    router = (await start_gateway(await start_backend(), await start_backend())).router
    address = f"127.0.0.1:{router.inside.picker.port}"
    options = [("grpc.enable_http_proxy", 0), ("grpc.primary_user_agent", "agentgateway")]
    async with grpc.aio.insecure_channel(address, options) as channel:
        gateway = Gateway(channel, router)
        assert (await gateway.post(chat())).status == 200
        assert len((await gateway.pick(chat())).endpoints) == 1


async def test_a_request_with_a_side_effect_has_no_fallback(start_backend, start_gateway):
    gateway = await start_gateway(await start_backend(), await start_backend())
    pick = await gateway.pick(body_for(RESPONSES, background=True), RESPONSES)
    assert len(pick.endpoints) == 1


async def test_a_fallback_has_the_rank_that_the_header_names(start_backend, start_gateway):
    a, alike = await start_backend(ranks=(0, 1)), await start_backend(ranks=(0, 1))
    gateway = await start_gateway(a, alike, await start_backend(), mode="always")
    a.store(body := chat(words(200)), position=1)
    await gateway.router.applied(a)
    pick = await gateway.pick(body, headers={"X-data-parallel-rank": "0"})
    assert pick.headers.getall("X-data-parallel-rank") == ["1"]
    assert pick.endpoints == [endpoint(a), endpoint(alike)]


async def test_a_client_steers_nothing_by_headers(start_backend, start_gateway):
    gateway = await start_gateway(a := await start_backend())
    forged = dict.fromkeys((DESTINATION, f"{DESTINATION}-served", f"{DESTINATION}-subset"), "x:1")
    others = {"X-data-parallel-rank": "3", "Accept-Encoding": "gzip", "X-Own": "kept"}
    pick = await gateway.pick(chat(), headers=forged | others)
    assert dict(pick.headers) == {
        ":method": "POST",
        ":path": CHAT,
        "Content-Type": "application/json",
        "X-Own": "kept",
        DESTINATION: endpoint(a),
        "content-length": str(len(pick.body)),
    }


async def test_tenants_get_their_salts_and_engines_their_key(start_backend, start_gateway):
    backend = await start_backend(api_key="engines")
    gateway = await start_gateway(backend, backend_api_key="engines", **TENANTS)
    body = json.dumps(chat(words(40))).encode()
    for key in (A, B):
        reply = await gateway.post(body, headers=key | {"Content-Length": str(len(body))})
        assert reply.status == 200
    await gateway.router.post(body, headers=A)
    of_a, of_b, by_proxy = backend.seen()
    assert of_b.json["cache_salt"] != of_a.json["cache_salt"]
    assert of_a.body == by_proxy.body
    assert "x-api-key" not in of_b.headers


async def test_a_stranger_is_refused_before_its_body(start_backend, start_gateway):
    call = (await start_gateway(await start_backend(), **TENANTS)).call()
    await call.send_head()
    reply = await call.pick()
    assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")


async def test_a_stored_response_is_its_tenants_alone(start_backend, start_gateway):
    gateway = await start_gateway(await start_backend(), await start_backend(), **TENANTS)
    made = await gateway.post(body_for(RESPONSES), RESPONSES, A)
    path = f"{RESPONSES}/{made.json['id']}?include=x"
    assert (await gateway.post(None, path, A)).json == made.json
    assert (await gateway.post(None, path, B)).status == 404
    assert (await gateway.pick(None, path, B)).headers[":path"].endswith("?include=x")


async def test_an_image_has_its_id_and_always_its_pixels(start_backend, start_gateway):
    backend = await start_backend()
    gateway = await start_gateway(backend, frontend_decoding=True, media_url="http://127.0.0.1:1")
    for _ in range(2):
        assert (await gateway.post(chat([image_part(image_file(1))]))).status == 200
    (first,), (again,) = (seen.json["messages"][0]["content"] for seen in backend.seen())
    assert first == again
    assert again["uuid"]
    assert again["image_url"]["url"].startswith("data:")


@pytest.mark.parametrize(
    ("body", "path", "status"),
    [
        (chat(), "/inference/v1/generate", 404),
        (chat(), "/reset_prefix_cache", 404),
        (chat(), f"{CHAT}/../../reset_prefix_cache", 404),
        (None, "/metrics", 404),
        (None, "/v1/realtime", 404),
        (None, CHAT, 405),
        (b"{", MESSAGES, 400),
        (b"", CHAT, 400),
        (chat(kv_transfer_params={"remote_host": "x"}), CHAT, 400),
        (chat("x" * 3000), CHAT, 413),
    ],
)
async def test_it_refuses_what_the_proxy_does(start_backend, start_gateway, body, path, status):
    gateway = await start_gateway(await start_backend(), limits={"body_bytes": 2000})
    call = gateway.call()
    await call.send_head(path, method="GET" if body is None else "POST")
    if status in (400, 413):
        await call.send_body(body)
    reply = await call.pick()
    assert (reply.status, reply.headers["Content-Type"]) == (status, "application/json")
    assert reply.error
    assert await gateway.router.metric("errors_total") == 1


@pytest.mark.parametrize("name", ["X-Own", "Origin"])
async def test_a_header_cannot_add_a_line_to_a_request(start_backend, start_gateway, name):
    call = (await start_gateway(backend := await start_backend())).call()
    await call.send_head(headers={name: "a\r\nX-Other: b"})
    assert (await call.pick()).status == 400
    assert backend.count() == 0


async def test_it_lists_the_models_of_the_whole_pool(start_backend, start_gateway):
    gateway = await start_gateway(await start_backend(model="x"), await start_backend(model="y"))
    assert [one["id"] for one in (await gateway.post(None, "/v1/models")).json["data"]] == [
        "x",
        "y",
    ]


async def test_an_engine_answers_a_preflight(start_backend, start_gateway):
    call = (await start_gateway(a := await start_backend(), **TENANTS)).call()
    await call.send_head(method="OPTIONS", headers={"Origin": "https://app.example"})
    assert (await call.pick()).endpoints == [endpoint(a)]
    await call.reply_head()
    await call.reply_end(b"OK")


async def test_a_page_can_read_the_pickers_own_replies(start_backend, start_gateway, monkeypatch):
    monkeypatch.setattr("router.proxy.cors.ASK_TIMEOUT_S", 60)
    gateway = await start_gateway(backend := await start_backend(), **TENANTS)
    backend.always["generate"] = policy
    for origin, shown in ((ALLOWED, ALLOWED), ("https://other.example", None)):
        for key, status in ((A, 200), ({}, 401)):
            reply = await gateway.pick(None, "/v1/models", {"Origin": origin, **key})
            assert (reply.status, reply.headers.get(ALLOW_ORIGIN)) == (status, shown)


async def test_a_busy_pool_holds_and_then_sheds(start_backend, start_gateway, monkeypatch):
    monkeypatch.setattr("router.app.Dispatcher", functools.partial(Dispatcher, max_held=1))
    gateway = await start_gateway(backend := await start_backend())
    first = await gateway.open(long_request(1), COMPLETIONS)
    await first.pick()
    backend.waiting, reports = 1, backend.count("metrics")
    await eventually(lambda: backend.count("metrics") > reports + 2)
    leaving = await gateway.open(long_request(2), COMPLETIONS)
    await eventually(lambda: gateway.router.metric("queued_requests"), 1)
    shed = await gateway.pick(chat())
    assert shed.status == 429
    assert int(shed.headers["Retry-After"]) >= 1

    leaving.rpc.cancel()
    await eventually(lambda: gateway.router.metric("queued_requests"), 0)
    held = await gateway.open(long_request(3), COMPLETIONS)
    await eventually(lambda: gateway.router.metric("queued_requests"), 1)
    backend.waiting = 0
    first.rpc.cancel()
    assert (await held.pick()).endpoints == [endpoint(backend)]


async def test_with_no_backend_it_answers_503(start_backend, start_gateway):
    gateway = await start_gateway(await start_backend())
    await gateway.router.keep()
    assert (await gateway.pick(chat())).status == 503


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://10.0.0.5", "10.0.0.5:80"),
        ("https://[FD00:0::6]:8000", "[fd00::6]:8000"),
        ("http://engine:8000", ""),
        ("http://10.0.0.5:8000/llama", ""),
    ],
)
def test_an_endpoint_is_spelt_as_envoy_does(url, expected):
    assert endpoint_of(url) == expected
