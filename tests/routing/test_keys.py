"""Where engines check keys, a caller whom they refuse gets no work done and learns nothing."""

import asyncio

import pytest

from router.routing import keys
from tests.support import raw
from tests.support.images import image_file, image_part
from tests.support.prompts import API_PATHS, CHAT, COMPLETIONS, MODEL, body_for, chat, words
from tests.support.replies import answer, hang
from tests.support.waiting import eventually

P = chat(words(100))


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def checks_of(key, *backends):
    seen = [one for backend in backends for one in backend.seen("models")]
    return sum(one.headers.get("Authorization") == f"Bearer {key}" for one in seen)


@pytest.mark.parametrize("headers", [{}, bearer("wrong"), {"x-api-key": "right"}])
async def test_a_refused_caller_gets_the_engines_401_and_causes_no_work(
    start_backend, start_router, headers
):
    a, b = await start_backend(api_key="right"), await start_backend(api_key="right")
    host = await start_backend(events=False)
    host.always["other"] = answer(200, image_file(1))
    router = await start_router(
        a, b, mode="always", frontend_decoding=True, allow_media_hosts=["127.0.0.1"]
    )
    tokens, picture = body_for(COMPLETIONS, list(range(65))), chat([image_part(f"{host.url}/a")])
    a.store(tokens)
    replies = [await router.post(body_for(path), path, headers) for path in API_PATHS]
    replies += [
        await router.post(tokens, COMPLETIONS, headers),
        await router.post(picture, CHAT, headers),
        await router.post(picture, "/v1/embeddings", headers),
        await router.get("/v1/responses/resp_1", headers),
        await router.admin(f"/explain{CHAT}", picture, headers),
    ]
    for reply in replies:
        assert (reply.status, reply.json) == (401, {"error": "Unauthorized"})
        assert "x-warmroute-cached-tokens" not in reply.headers
    kinds = ("generate", "render", "stored", "other")
    assert not any(server.count(kind) for server in (a, b, host) for kind in kinds)


async def test_the_refusal_comes_before_the_body(start_backend, start_router):
    router = await start_router(await start_backend(api_key="right"))
    assert (await raw.exchange(router, raw.head(length=1000))).status == 401


@pytest.mark.parametrize("path", ["/tokenize", "/detokenize", "/score", "/rerank"])
async def test_routes_that_vllm_leaves_open_stay_open(start_backend, start_router, path):
    router = await start_router(await start_backend(api_key="right"))
    assert (await router.post(P, path)).status == 200


async def test_a_key_is_checked_once_for_all_its_requests(start_backend, start_router):
    backend = await start_backend(api_key="right")
    router = await start_router(backend)
    for _ in range(2):
        replies = await asyncio.gather(*(router.post(P, CHAT, bearer("right")) for _ in range(8)))
        assert {reply.status for reply in replies} == {200}
    assert checks_of("right", backend) == 1


async def test_a_change_of_key_is_followed(start_backend, start_router, monkeypatch):
    monkeypatch.setattr(keys, "RECHECK_S", 0.01)
    monkeypatch.setattr(keys, "REFUSED_S", 0.01)
    backend = await start_backend(api_key="old")
    router = await start_router(backend)

    async def statuses():
        path = f"/explain{CHAT}"
        return [(await router.admin(path, P, bearer(key))).status for key in ("old", "new")]

    assert await statuses() == [200, 401]
    backend.api_key = "new"
    await eventually(statuses, [401, 200])


@pytest.mark.parametrize("own_key", [None, "other"], ids=["open", "another-key"])
async def test_in_a_mixed_fleet_a_caller_sees_only_the_engines_that_take_it(
    start_backend, start_router, own_key
):
    closed, own = await start_backend(api_key="right"), await start_backend(api_key=own_key)
    closed.store(P)
    router = await start_router(closed, own, mode="always")
    assert (await router.post(P, CHAT, bearer("right"))).backend == closed.url
    reply = await router.post(P, CHAT, bearer("other"))
    assert (reply.status, reply.backend, reply.predicted) == (200, own.url, 0)
    offers = (await router.explain(P, CHAT, bearer("other")))["backends"]
    assert [offer["url"] for offer in offers] == [own.url]


async def test_an_open_model_does_not_open_a_keyed_one(start_backend, start_router):
    closed, other = await start_backend(api_key="right"), await start_backend(model="open")
    router = await start_router(closed, other, mode="always")
    assert (await router.post(chat(model="open"))).status == 200
    assert (await router.post(chat(model=MODEL))).status == 401
    assert closed.count("render") + closed.count() == 0


async def test_an_engine_that_does_not_answer_the_check_holds_up_nobody(
    start_backend, start_router, monkeypatch
):
    monkeypatch.setattr(keys, "PROBE_TIMEOUT_S", 3600)
    a, b = await start_backend(api_key="right"), await start_backend(api_key="right")
    router = await start_router(a, b)
    a.always["models"] = lambda seen: (
        hang(seen) if "Authorization" in seen.headers else a.as_usual(seen)
    )
    assert (await router.post(P, CHAT, bearer("right"))).status == 200


async def test_a_key_that_cannot_be_checked_is_not_called_wrong(start_backend, start_router):
    backend = await start_backend(api_key="right")
    router = await start_router(backend)
    backend.always["models"] = lambda seen: (
        answer(500) if "Authorization" in seen.headers else backend.as_usual
    )(seen)
    assert (await router.post(P, CHAT, bearer("right"))).status == 503
    assert backend.count("render") + backend.count() == 0


async def test_many_wrong_keys_are_not_each_put_to_a_whole_fleet(
    start_backend, start_router, monkeypatch
):
    monkeypatch.setattr(keys, "_SECONDS_PER_CHECK", 3600)
    monkeypatch.setattr(keys, "MAX_VERDICTS", 16)
    backends = [await start_backend(api_key="right", events=False) for _ in range(6)]
    router = await start_router(*backends)
    for key in "abcd":
        assert (await router.post(P, CHAT, bearer(key))).status == 401
    assert [checks_of(key, *backends) for key in "abcd"] == [6, 4, 4, 4]
    assert (await router.post(P, CHAT, bearer("right"))).status == 200
    assert len(router.inside.proxy.tenants._keys._verdicts) == 16


async def test_polling_models_on_keyed_engines_is_bounded(start_backend, start_router):
    fleet = [await start_backend(api_key="k", events=False) for _ in range(8)]
    router = await start_router(*fleet)
    await asyncio.gather(*(router.get("/v1/models", bearer("wrong")) for _ in range(50)))
    asked = [s for one in fleet for s in one.seen("models") if "Authorization" in s.headers]
    assert len(asked) <= 2 * len(fleet)


async def test_one_failed_recheck_locks_nobody_out(start_backend, start_router, monkeypatch):
    backend = await start_backend(api_key="k")
    router = await start_router(backend)
    assert (await router.post(chat(), CHAT, bearer("k"))).status == 200
    failed = []

    async def once(seen):
        if "Authorization" in seen.headers and not failed:
            failed.append(seen)
            return await answer(503)(seen)
        return await backend.as_usual(seen)

    backend.always["models"] = once
    monkeypatch.setattr(keys, "RECHECK_S", 0.0)
    await router.post(chat(), CHAT, bearer("k"))
    await eventually(lambda: failed and failed[0].outcome)
    assert [(await router.post(chat(), CHAT, bearer("k"))).status for _ in range(3)] == [200] * 3


async def test_wrong_keys_lock_no_right_one_out(start_backend, start_router):
    fleet = [await start_backend(api_key="k", events=False) for _ in range(4)]
    router = await start_router(*fleet)
    wrong = [router.post(chat(), CHAT, bearer(f"w{n}")) for n in range(80)]
    *_, reply = await asyncio.gather(*wrong, router.post(chat(), CHAT, bearer("k")))
    assert reply.status == 200, reply.body


async def listed(router, key):
    return {card["id"] for card in (await router.get("/v1/models", bearer(key))).json["data"]}


@pytest.mark.parametrize("check", [hang, answer(500)], ids=["slow", "failing"])
async def test_an_engines_models_are_listed_only_for_a_key_that_it_has_accepted(
    start_backend, start_router, check
):
    closed = await start_backend(model="private", api_key="right")
    router = await start_router(closed, await start_backend())
    closed.always["models"] = lambda seen: (
        check if seen.headers.get("Authorization") == "Bearer wrong" else closed.as_usual
    )(seen)
    await eventually(lambda: listed(router, "right"), {MODEL, "private"})
    assert await listed(router, "wrong") == {MODEL}


async def test_a_key_that_was_put_to_a_sample_gets_all_models(
    start_backend, start_router, monkeypatch
):
    monkeypatch.setattr(keys, "_SECONDS_PER_CHECK", 3600)
    monkeypatch.setattr(keys, "STRAGGLER_S", 3600)
    fleet = [await start_backend(model=name, api_key="k", events=False) for name in "abcdef"]
    router = await start_router(*fleet)
    assert (await router.get("/v1/models", bearer("wrong"))).status == 401
    assert await listed(router, "k") == set("abcdef")
