"""Which routes reach an engine, and which never do."""

import io

import aiohttp
import pytest

from tests.support import raw
from tests.support.prompts import CHAT, MODEL, chat
from tests.support.replies import answer
from tests.support.waiting import eventually, in_background

PASS_THROUGH = (
    *("/v1/embeddings", "/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score"),
    *("/tokenize", "/detokenize", "/v1/messages/count_tokens"),
    *("/v1/chat/completions/batch", "/cohere/v2/chat", "/v2/embed", "/pooling", "/classify"),
    *("/generative_scoring", "/v1/systemone", "/v1/decisions"),
)
ENGINE_ROUTES = (
    *("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/v1/fault_tolerance/apply"),
    *("/reset_prefix_cache", "/sleep", "/wake_up", "/pause", "/collective_rpc", "/server_info"),
    *("/scale_elastic_ep", "/start_profile", "/invocations", "/inference/v1/generate"),
    *("/v1/chat/completions/render", "/v1/completions/render", "/v1/messages/render"),
    *("/v1/responses/render", "/v1/chat/completions/derender", "/load", "/docs"),
)
ADMIN_ROUTES = ("/metrics", "/state", "/", "/explain/v1/chat/completions")
DISGUISED = (
    "/v1/chat/completions/../load_lora_adapter",
    "/v1/chat/completions/%2e%2e/load_lora_adapter",
    "/v1/chat/completions%2Frender",
    "/v1/chat/completions;/render",
    "/v1/chat/completions/",
    "//v1/chat/completions",
    "/v1/responses/../load_lora_adapter",
    "/v1/responses/..%2Fload_lora_adapter",
    "/v1/responses/../cancel",
    "/v1/responses/%72ender",
    "/v1/responses/render?x=/cancel",
    "/v1/responses/resp_1/../../../sleep",
    "/v1/responses/resp_1/cancel/more",
    *("/v1/responses/{id}", "/v1/responses/{id}/cancel", "/media/{token}"),
)


async def test_json_routes_pass_through_without_a_render(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(await start_backend(model="other"), backend, mode="always")
    sent = b'{"model": "mock",  "input": ["a", "b"]}'
    for path in PASS_THROUGH:
        reply = await router.post(sent, f"{path}?a=%20&b")
        assert (reply.status, reply.basis, reply.predicted) == (200, "none", 0)
        assert reply.json["path"] == f"{path}?a=%20&b"
        assert backend.seen("other")[-1].body == sent
    assert backend.count("render") == 0


TENANTS = {name: {"api_key": f"the-key-of-{name}"} for name in "ab"}
UNSALTED = {"/cohere/v2/chat": CHAT, "/v2/embed": "/v1/embeddings"}


async def test_a_route_that_runs_the_model_is_salted_or_refused(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend, tenants=TENANTS)
    for path in filter(lambda path: "token" not in path, PASS_THROUGH):
        assert (await router.post(chat(), path)).status == 401
        replies = [await router.post(chat(), path, {"x-api-key": f"the-key-of-{x}"}) for x in "ab"]
        salts = {seen.json["cache_salt"] for seen in backend.seen("other") if seen.path == path}
        if path in UNSALTED:
            assert (replies[0].status, salts) == (403, set())
            assert f"Use {UNSALTED[path]}" in replies[0].error
        else:
            assert (replies[0].status, len(salts)) == (200, 2), path


async def test_speech_goes_only_where_tenants_cannot_share_a_cache(start_backend, start_router):
    caching, plain = await start_backend(), await start_backend()
    plain.caches = False
    router, key = await start_router(caching, plain, tenants=TENANTS), {"x-api-key": "the-key-of-a"}
    path = "/v1/audio/transcriptions"

    assert {(await router.post(b"audio", path, key)).backend for _ in range(4)} == {plain.url}
    await router.keep(caching)
    assert (await router.post(b"audio", path, key)).status == 403
    with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
        await router.http.ws_connect(router.url + "/v1/realtime", headers=key)
    assert caching.count("other") == 0


async def test_tenants_that_share_one_cache_need_no_salt(start_backend, start_router):
    tenants = {name: {**one, "cache_group": "all"} for name, one in TENANTS.items()}
    router = await start_router(await start_backend(), tenants=tenants)
    for path in UNSALTED:
        assert (await router.post(chat(), path, {"x-api-key": "the-key-of-a"})).status == 200


async def test_a_key_is_checked_on_each_route_that_engines_guard(start_backend, start_router):
    backend = await start_backend(api_key="secret")
    router = await start_router(backend)
    for path in filter(lambda path: path.startswith(("/v", "/cohere")), PASS_THROUGH):
        assert (await router.post(chat(), path)).status == 401
    assert backend.count("other") == 0


@pytest.mark.parametrize("file_bytes", [100, 3 << 20])
@pytest.mark.parametrize("model_first", [True, False])
async def test_an_audio_form_goes_whole_to_a_backend_of_its_model(
    start_backend, start_router, model_first, file_bytes
):
    other, whisper = await start_backend(), await start_backend(model="whisper")
    router = await start_router(other, whisper)
    audio = bytes(range(100)) * (file_bytes // 100)
    for path in ("/v1/audio/transcriptions", "/v1/audio/translations"):
        fields = [("model", "whisper", None), ("file", audio, "speech.wav")]
        form = aiohttp.FormData()
        for name, value, filename in fields if model_first else fields[::-1]:
            form.add_field(name, io.BytesIO(value) if filename else value, filename=filename)
        async with router.http.post(router.url + path, data=form) as reply:
            assert await reply.json() == {"path": path, "backend": whisper.url}
        seen = whisper.seen("other")[-1]
        assert audio in seen.body
        assert seen.headers["Content-Type"].partition("boundary=")[2].encode() in seen.body


async def test_pass_through_requests_are_counted_and_spread(start_backend, start_router):
    backends = [await start_backend() for _ in range(4)]
    router = await start_router(*backends)
    gates = [backend.hold("other") for backend in backends]
    body = {"model": MODEL, "input": "text"}
    replies = in_background(router.post(body, "/v1/embeddings") for _ in range(80))
    await eventually(lambda: sum(backend.open("other") for backend in backends), 80)
    for backend in backends:
        assert 19 <= backend.open("other") == await router.state(backend, "in_flight") <= 21
    for gate in gates:
        gate.set()
    assert {(await reply).status for reply in replies} == {200}
    await router.drained()


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_no_other_route_reaches_an_engine(start_backend, start_router, method):
    backend = await start_backend()
    router = await start_router(backend)
    for path in (*ENGINE_ROUTES, *ADMIN_ROUTES, *DISGUISED):
        reply = await raw.exchange(router, raw.head(path, method, length=2) + b"{}")
        assert (reply.status, path) == (404, path)
        assert "does not serve" in reply.error
    assert not any(map(backend.count, ("generate", "render", "stored", "other")))


async def test_a_host_in_the_request_line_does_not_choose_the_engine(start_backend, start_router):
    backend, outsider = await start_backend(), await start_backend()
    router = await start_router(backend)
    reply = await raw.exchange(router, raw.request(chat(), outsider.url + CHAT))
    assert (reply.status, backend.count(), outsider.count()) == (200, 1, 0)


async def test_an_engines_redirect_is_relayed_and_not_followed(start_backend, start_router):
    backend, outsider = await start_backend(), await start_backend()
    router = await start_router(backend)
    backend.script("generate", answer(307, b"", {"Location": outsider.url + CHAT}))
    reply = await raw.exchange(router, raw.request(chat()))
    assert (reply.status, outsider.count()) == (307, 0)


async def test_a_wrong_method_is_told_the_right_one(start_backend, start_router):
    router = await start_router(await start_backend())
    reply = await router.get(CHAT)
    assert (reply.status, reply.headers["Allow"]) == (405, "POST")
    assert (await router.post({}, "/v1/models")).status == 405


async def test_models_are_the_union_of_the_fleets(start_backend, start_router):
    a, b, c = await start_backend(), await start_backend(), await start_backend(model="other")
    router = await start_router(a, b, c)
    b.adapters.append("tuned")
    listing = (await router.get("/v1/models")).json
    assert listing["object"] == "list"
    assert sorted(card["id"] for card in listing["data"]) == [MODEL, "other", "tuned"]
    assert {"id": "tuned", "root": "/tuned", "parent": MODEL} in listing["data"]


async def test_models_are_listed_while_the_first_backend_is_down(start_backend, start_router):
    a, b = await start_backend(model="gone"), await start_backend()
    router = await start_router(a, b)
    await a.stop()
    await eventually(lambda: router.state(a, "healthy"), False)
    reply = await router.get("/v1/models")
    assert (reply.status, [card["id"] for card in reply.json["data"]]) == (200, [MODEL])
