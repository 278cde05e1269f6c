"""Callers have their own prefix caches, media ids and stored responses."""

import json

import pytest

from tests.support.images import image_part
from tests.support.prompts import (
    API_PATHS,
    CHAT,
    COMPLETIONS,
    RESPONSES,
    body_for,
    chat,
    media_part,
    text_part,
    words,
)

TENANTS = {
    "a": {"api_key": "a", "cache_group": "team"},
    "mate": {"api_key": "mate", "cache_group": "team"},
    "b": {"api_key": "b"},
    "team": {"api_key": "team"},
}
NEW = body_for(RESPONSES)


def key(name):
    return {"Authorization": f"Bearer {name}"}


@pytest.fixture(params=["tenants", "keys"])
async def apart(request, start_backend, start_router):
    """A backend, and a function that starts a router which tells "a" from "b"."""
    if request.param == "tenants":
        backend = await start_backend()
        return backend, lambda: start_router(backend, tenants=TENANTS)
    backend = await start_backend(api_key="a")
    usual = backend.as_usual

    async def takes_both(seen):
        backend.api_key = "b" if seen.headers.get("Authorization") == "Bearer b" else "a"
        return await usual(seen)

    backend.as_usual = takes_both
    return backend, lambda: start_router(backend)


@pytest.mark.parametrize(
    ("path", "prompt"),
    [*((path, words(100)) for path in API_PATHS), (COMPLETIONS, list(range(1, 101)))],
    ids=[*API_PATHS, "token-ids"],
)
async def test_a_prefix_is_shared_within_a_group_and_no_further(
    start_backend, start_router, path, prompt
):
    backend = await start_backend()
    router, replica = [await start_router(backend, tenants=TENANTS, mode="always") for _ in "ab"]

    async def hit(tenant, via=router, **fields):
        await via.applied(backend)
        reply = await via.post(body_for(path, prompt, **fields), path, key(tenant))
        assert reply.basis == "exact"
        return reply.predicted

    assert [await hit(tenant) for tenant in ("a", "b", "team", "mate", "b")] == [0, 0, 0, 96, 96]
    assert [await hit(tenant, cache_salt="own") for tenant in ("a", "b", "a")] == [0, 0, 96]
    assert await hit("a", replica) == 96
    assert await router.metric("prediction_mismatches_total") == 0


@pytest.mark.parametrize("padding", [0, 2 << 20], ids=["small", "large"])
async def test_a_salt_can_be_neither_forged_nor_dropped(start_backend, start_router, padding):
    backend = await start_backend()
    router = await start_router(backend, tenants=TENANTS)

    async def salt(tenant, before="", after="", encoding="utf-8"):
        text = f'{{{before}"z":1,"prompt":"{"x" * padding}","a":2{after}}} \n'
        assert (await router.post(text.encode(encoding), COMPLETIONS, key(tenant))).status == 200
        seen = backend.seen()[-1]
        assert seen.body.count(b"salt") == 1
        assert [name for name in seen.json if len(name) == 1] == ["z", "a"]
        return seen.json["cache_salt"]

    of_a, of_b = await salt("a"), await salt("b")
    forged = {
        await salt("b", f'"cache_salt":"{of_a}",'),
        await salt("b", '"cache_salt":null,', f',"cache\\u005fsalt":"{of_a}"'),
        await salt("b", '"top_p":NaN,', f',"cache_salt":"{of_a}"'),
        await salt("b", "", f',"cache_salt":"{of_a}"', "utf-16"),
    }
    assert len(forged) == 1
    assert len({of_a, of_b, *forged}) == 3
    assert await salt("b", f'"cache_salt":"{of_a}",', ',"cache_salt":null') == of_b


@pytest.mark.parametrize("salt", ["", 5, ["a"], "x" * 20_000], ids=["empty", "int", "list", "long"])
async def test_a_salt_that_vllm_refuses_is_refused(start_backend, start_router, salt):
    router = await start_router(await start_backend(), tenants=TENANTS)
    reply = await router.post(chat(cache_salt=salt), CHAT, key("a"))
    assert (reply.status, reply.json["error"]["param"]) == (400, "cache_salt")


async def test_one_tenant_is_salted_on_every_route_that_runs_a_model(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend, tenants={"b": TENANTS["b"]})
    paths = ("/v1/embeddings", "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank")
    for path in (*paths, "/tokenize", "/v1/messages/count_tokens"):
        await router.post({}, path, key("b"))
    assert tuple(seen.path for seen in backend.seen("other") if "cache_salt" in seen.json) == paths


@pytest.mark.parametrize("modality", ["image", "audio", "video"])
@pytest.mark.parametrize("path", [CHAT, RESPONSES, "/v1/embeddings", "/tokenize", "/v1/score"])
async def test_a_media_id_is_its_callers_own(apart, path, modality):
    backend, start = apart
    router = await start()
    turn = {"content": [media_part("AAAA", modality, uuid="photo-1")]}
    field = {RESPONSES: "input", "/v1/score": "documents"}.get(path, "messages")
    for caller in "aba":
        await router.post({field: [turn]}, path, key(caller))
    seen = backend.seen() or backend.seen("other")
    of_a, of_b, again = (one.json[field][0]["content"][0]["uuid"] for one in seen)
    assert of_a == again
    assert len({of_a, of_b, "photo-1"}) == 3


async def test_a_group_shares_media_ids_but_not_responses(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend, tenants=TENANTS)
    for tenant in ("a", "mate"):
        await router.post(chat([media_part("AAAA", uuid="photo")]), CHAT, key(tenant))
    assert backend.seen()[0].body == backend.seen()[1].body
    name = (await router.post(NEW, RESPONSES, key("a"))).json["id"]
    assert (await router.get(f"{RESPONSES}/{name}", key("mate"))).status == 404


@pytest.mark.parametrize("chosen", [None, "job-7"])
async def test_a_stored_response_is_its_makers_alone(apart, chosen):
    _, start = apart
    body = NEW | ({"request_id": chosen} if chosen else {})
    made = (await (await start()).post(body, RESPONSES, key("a"))).json
    replica = await start()

    async def uses(caller, name):
        replies = [
            await replica.get(f"{RESPONSES}/{name}?starting_after=1", key(caller)),
            await replica.post(b"", f"{RESPONSES}/{name}/cancel", key(caller)),
            await replica.post({**NEW, "previous_response_id": name}, RESPONSES, key(caller)),
        ]
        return {reply.status for reply in replies}

    for name in filter(None, (made["id"], chosen)):
        assert (await uses("b", name), await uses("a", name)) == ({404}, {200})
        other = body_for(RESPONSES, "some other words", request_id=name)
        assert (await replica.post(other, RESPONSES, key("b"))).json["id"] != made["id"]
        assert (await replica.get(f"{RESPONSES}/{name}", key("a"))).json == made


async def test_a_query_stays_with_a_response_that_is_asked_for(apart):
    backend, start = apart
    router = await start()
    name = (await router.post({**NEW, "request_id": "job"}, RESPONSES, key("a"))).json["id"]
    await router.get(f"{RESPONSES}/job?starting_after=2&stream=true", key("a"))
    assert backend.seen("stored")[-1].path == f"{RESPONSES}/{name}?starting_after=2&stream=true"


async def test_engines_that_check_no_key_get_the_clients_bytes(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    sent = json.dumps({"input": [{"content": [media_part("AAAA", uuid="photo")]}]}).encode()
    await router.post(sent, RESPONSES, key("a"))
    assert backend.seen()[0].body == sent


async def test_explain_needs_a_tenants_key_and_shows_its_view(start_backend, start_router):
    backend = await start_backend()
    router, body = await start_router(backend, tenants=TENANTS, mode="always"), chat(words(100))
    await router.post(body, CHAT, key("a"))
    for headers in ({}, key("wrong")):
        assert (await router.admin(f"/explain{CHAT}", body, headers)).status == 401
    assert backend.count("render") == 1
    assert [await router.credit(backend, body, CHAT, key(name)) for name in "ab"] == [96, 0]


async def test_a_tenant_cannot_tell_which_urls_another_sent(start_backend, start_router):
    a, b = await start_backend(), await start_backend()
    router = await start_router(a, b, tenants={name: {"api_key": name} for name in "ab"})

    def ask(name, key):
        body = chat([image_part(f"{a.url}/{name}"), text_part(words(300, name + key))])
        return router.post(body, CHAT, {"x-api-key": key})

    await ask("secret", "a")
    assert (await ask("secret", "b")).basis == (await ask("other", "b")).basis
