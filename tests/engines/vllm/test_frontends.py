"""Where vLLM's Rust frontend differs from the Python one. The messages are 0.36's own."""

import json

import pytest

from router.engines.base import Failure
from router.engines.vllm import diagnose
from tests.support.images import image_file, image_part
from tests.support.prompts import CHAT, RESPONSES, body_for, chat, words
from tests.support.replies import answer
from tests.support.waiting import eventually, more_probes

P = chat(words(400))


def not_implemented(message):
    return {"error": {"message": message, "type": "NotImplementedError", "code": 501}}


LACKING = not_implemented(
    "POST /v1/chat/completions/derender is not supported by the Rust frontend yet. "
    "Set VLLM_USE_RUST_FRONTEND=0 to use the Python frontend."
)
BAD_DATA_URL = not_implemented("Only base64 data URLs are supported for now.")


@pytest.fixture
def start_rust(start_backend):
    async def start(**options):
        async def refuse_duplicates(seen):
            names = [name for name, _ in json.loads(seen.body, object_pairs_hook=list)]
            return await (backend.as_usual if len(names) == len(set(names)) else answer(400))(seen)

        backend = await start_backend(**options)
        backend.always["version"] = answer(
            200, {"version": backend.version, "rust_frontend_version": backend.version}
        )
        backend.always["render"] = refuse_duplicates
        return backend

    return start


@pytest.mark.parametrize(
    ("reply", "failure"),
    [
        (LACKING, Failure.NO_ROUTE),
        (not_implemented("The model does not support Messages Render API"), Failure.NO_ROUTE),
        ("Not Implemented", Failure.NO_ROUTE),
        (BAD_DATA_URL, Failure.BAD_MEDIA),
        (not_implemented("Only JPEG format is supported for now."), Failure.BAD_MEDIA),
    ],
)
def test_a_501_is_for_the_route_or_for_the_input(reply, failure):
    assert diagnose(501, json.dumps(reply).encode()) == failure


@pytest.mark.parametrize(("reply", "reason"), [(LACKING, "no_route"), (BAD_DATA_URL, "rejected")])
async def test_only_a_missing_route_stops_renders(start_backend, start_router, reply, reason):
    backend = await start_backend()
    backend.always["render"] = backend.always["other"] = answer(501, reply)
    router = await start_router(backend, mode="always")
    assert [(await router.post(chat(words(9, n)))).status for n in range(4)] == [200] * 4
    assert await router.metric("render_fallbacks_total", reason=reason) == 4
    assert (backend.count("render") == 4) == (reason == "rejected")


@pytest.mark.parametrize(("reply", "status"), [(LACKING, 200), (BAD_DATA_URL, 501)])
async def test_a_request_moves_only_for_a_missing_route_and_nobody_is_blamed(
    start_backend, start_router, reply, status
):
    holder, spare = await start_backend(), await start_backend()
    holder.store(P)
    holder.always["generate"] = answer(501, reply)
    router = await start_router(holder, spare, mode="always")
    assert (await router.post(P)).status == status
    spare.always["generate"] = answer(501, reply)
    assert [(await router.post(P)).json for _ in range(4)] == [reply] * 4
    ranks = router.inside.proxy.fleet.ranks
    assert [(rank.is_up, rank.health.is_suspect) for rank in ranks] == [(True, False)] * 2


@pytest.mark.parametrize("kind", ["health", "version", "models", "metrics", "sources"])
async def test_an_engine_that_lacks_a_probed_route_is_served(start_backend, start_router, kind):
    backend = await start_backend(events=False)
    backend.always[kind] = answer(501, LACKING)
    router = await start_router(backend)
    await more_probes(backend, 5)
    assert (await router.post(P)).status == 200


async def test_an_engine_without_completions_is_not_failed_by_a_canary(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    backend.always["generate"] = answer(501, LACKING)
    (rank,) = router.inside.proxy.fleet.ranks
    rank.health.is_doubted = True
    await eventually(lambda: not rank.health.is_doubted)
    assert (backend.count("canary"), rank.health.is_suspect) == (1, False)


async def test_an_engine_without_stored_responses_does_not_have_one(start_backend, start_router):
    lacking, other = await start_backend(), await start_backend()
    lacking.always["stored"] = answer(501, LACKING)
    router = await start_router(lacking, other)
    assert (await router.get(f"{RESPONSES}/resp_1")).status == 404
    body = {**body_for(RESPONSES), "previous_response_id": "resp_2"}
    assert (await router.post(body, RESPONSES)).status == 404


@pytest.mark.parametrize("fields", [{"model": "tuned"}, {"mm_payload": "tensors"}])
async def test_a_render_names_no_field_twice(start_rust, start_router, fields):
    backend = await start_rust()
    backend.adapters = ["tuned"]
    router = await start_router(backend, mode="always")
    assert (await router.post({**P, **fields})).basis == "exact"
    sent = backend.seen("render")[0].json
    assert sent == {**P, "model": backend.model, "mm_payload": "none", "return_mm_kwargs": False}


async def test_it_counts_the_ranks_of_the_whole_deployment(start_rust, start_router):
    backend = await start_rust(ranks=(2, 3))
    backend.store(P, position=1)
    backend.always["generate"] = answer(200, {})
    router = await start_router(backend, mode="always")
    await router.post(P, CHAT)
    assert backend.seen()[0].headers["X-data-parallel-rank"] == "3"


async def test_a_python_renderer_is_not_used_for_it(start_rust, start_backend, start_router):
    backend, renderer = await start_rust(), await start_backend()
    router = await start_router(backend, renderers=[renderer], mode="always")
    assert (await router.post(P)).basis == "exact"
    assert (backend.count("render"), renderer.count("render")) == (1, 0)


@pytest.mark.parametrize("version", ["0.99.0", "1.0.0rc1", "next"])
async def test_an_unknown_version_gets_all_that_it_proves(start_backend, start_router, version):
    backend = await start_backend(version=version, ranks=(0, 1))
    router = await start_router(backend, mode="always")
    body = body_for(RESPONSES, words(100))
    replies = [await router.post(body, RESPONSES) for _ in range(2)]
    assert [(one.basis, one.predicted) for one in replies] == [("exact", 0), ("exact", 96)]


async def test_with_frontend_decoding_it_gets_an_images_own_file(start_rust, start_router):
    backend = await start_rust()
    router = await start_router(backend, frontend_decoding=True)
    body = chat([image_part(image_file(1))])
    assert [(await router.post(body)).status for _ in range(2)] == [200, 200]
    assert [seen.json for seen in backend.seen()] == [body, body]
