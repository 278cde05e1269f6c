"""SGLang behind the router: beside vLLM, and as pairs of a prefiller and a decoder."""

import asyncio

import pytest

from tests.support.images import forms_of, image_file, image_part
from tests.support.prompts import API_PATHS, MODEL, body_for, chat, words
from tests.support.replies import answer, hang, reset
from tests.support.sglang import MockSglang
from tests.support.waiting import abandon, eventually, in_background

BOOTSTRAP = ("bootstrap_host", "bootstrap_port", "bootstrap_room", "disagg_prefill_dp_rank")


@pytest.fixture
def start_sglang(stack):
    async def start(*mode, **options):
        backend = MockSglang(*mode, **options)
        await backend.start()
        stack.push_async_callback(backend.stop)
        return backend

    return start


@pytest.fixture
async def pair(start_sglang, start_router):
    prefiller, decoder = await start_sglang("prefill"), await start_sglang("decode")
    return await start_router(prefiller, decoder), prefiller, decoder


async def test_each_model_goes_to_its_own_kind_of_engine(start_sglang, start_backend, start_router):
    sglang, vllm, renderer = (
        await start_sglang(model="s"),
        await start_backend(),
        await start_backend(),
    )
    sglang.adapters = ["a"]
    router = await start_router(sglang, vllm, renderers=[renderer], mode="always")

    for model, backend in ("s", sglang), ("s:a", sglang), (MODEL, vllm):
        first, again = [await router.post(chat(words(99)) | {"model": model}) for _ in range(2)]
        assert (first.backend, first.predicted) == (backend.url, 0)
        assert again.predicted == again.json["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert await router.state(sglang, "engine_name") == "SGLang"
    assert await router.state(vllm, "engine_name") == "vLLM"
    assert not any("render" in one for one in await router.state(sglang, "warnings"))


async def test_another_name_reaches_it_only_if_no_other_model_is_served(
    start_sglang, start_backend, start_router
):
    sglang, body = await start_sglang(model="s"), chat("Hi") | {"model": "default"}
    alone, mixed = await start_router(sglang), await start_router(sglang, await start_backend())

    assert (await mixed.post(body)).status == 404
    assert not sglang.count()
    assert (await alone.post(body)).status == 200


async def test_another_name_stops_reaching_it_once_another_model_is_served(
    start_sglang, start_backend, start_router
):
    sglang, vllm = await start_sglang(model="s"), await start_backend()
    router, other = await start_router(sglang), chat("Hi") | {"model": "default"}
    assert [(await router.post(body)).status for body in (chat("Hi"), other)] == [200, 200]

    await router.keep(sglang, vllm)
    await eventually(lambda: router.state(vllm, "healthy"))

    assert {(await router.post(chat(words(40, n)))).backend for n in range(8)} == {vllm.url}
    assert (await router.post(other)).status == 404


async def test_it_does_not_answer_for_a_model_whose_engines_have_left(
    start_sglang, start_backend, start_router
):
    sglang, vllm = await start_sglang(model="s"), await start_backend()
    router = await start_router(sglang, vllm)

    await router.keep(sglang)

    assert (await router.post(chat("Hi"))).status == 404
    assert (await router.post(chat("Hi") | {"model": "default"})).status == 200


async def test_a_client_cannot_steer_it_by_headers_or_custom_params(start_sglang, start_router):
    sglang = await start_sglang()
    router = await start_router(sglang)
    steering = {"X-Override-Rid": "other", "x-override-priority": "9", "X-Sgl-Supernode-Peer": "a"}

    passed = await router.post(chat("Hi"), headers=steering | {"X-Own": "1"})
    refused = await router.post(chat("Hi") | {"custom_params": {"supernode_peer": "a"}})

    assert (passed.status, refused.status) == (200, 400)
    names = {name.lower() for name in sglang.seen()[0].headers}
    assert "x-own" in names
    assert names.isdisjoint(map(str.lower, steering))


async def test_those_with_keys_answer_only_for_their_own_models(start_sglang, start_router):
    engines = {name: await start_sglang(model=name, api_key="key") for name in "st"}
    router, key = await start_router(*engines.values()), {"Authorization": "Bearer key"}

    async def post(model, number=0):
        return await router.post(chat(words(40, number)) | {"model": model}, headers=key)

    for model in "s", "t", "s:adapter":
        assert {(await post(model, n)).backend for n in range(8)} == {engines[model[0]].url}
    assert (await post("misspelt")).status == 404


async def test_one_with_a_key_takes_any_name_if_it_is_alone(start_sglang, start_router):
    router = await start_router(await start_sglang(model="s", api_key="key"))

    assert (await router.post(chat("Hi"), headers={"Authorization": "Bearer key"})).status == 200


async def test_no_tenants_rid_begins_anothers(start_sglang, start_router):
    sglang, tenants = await start_sglang(), {name: {"api_key": name * 20} for name in "ab"}
    router = await start_router(sglang, tenants=tenants)

    async def post(name, rid):
        key = {"Authorization": f"Bearer {name * 20}"}
        return (await router.post(chat("Hi") | {"rid": rid}, headers=key)).status

    assert [await post("a", "job-1"), await post("b", "job"), await post("b", "job-1")] == [200] * 3
    assert await post("b", ["job"]) == 400
    first, *others = (seen.json["rid"] for seen in sglang.seen())
    assert first.startswith("job-1")
    assert not any(first.startswith(one) for one in others)


async def test_readiness_and_load_cost_it_no_token(start_sglang, start_router):
    sglang = await start_sglang()
    router = await start_router(sglang)

    sglang.waiting = 7
    await eventually(lambda: router.inside.proxy.fleet.ranks[0].figures.waiting, 7)
    sglang.is_ready = False
    await eventually(lambda: router.state(sglang, "healthy"), False)

    assert sglang.count("health") == 1


async def test_one_with_a_key_tells_its_size_once_a_caller_brings_the_key(
    start_sglang, start_router
):
    sglang = await start_sglang(api_key="key")
    router = await start_router(sglang)
    assert await router.state(sglang, "engine_name") == "SGLang"

    assert (await router.post(chat("Hi"), headers={"Authorization": "Bearer key"})).status == 200

    await eventually(lambda: router.state(sglang, "capacity_blocks"), 2048)


async def test_tenants_get_no_route_on_which_it_drops_their_salt(start_sglang, start_router):
    sglang, tenants = await start_sglang(), {name: {"api_key": name * 20} for name in "ab"}
    router = await start_router(sglang, tenants=tenants)

    async def embed():
        key = {"Authorization": f"Bearer {'a' * 20}"}
        return (await router.post({"input": "Hi"}, "/v1/embeddings", key)).status

    assert await embed() == 403
    sglang.caches = False
    await eventually(embed, 200)


async def test_it_gets_pixels_every_time(start_sglang, start_router):
    sglang, body = await start_sglang(), chat([image_part(image_file(200))])
    router = await start_router(sglang, frontend_decoding=True)

    assert [(await router.post(body)).status for _ in range(2)] == [200, 200]

    assert [forms_of(seen) for seen in sglang.seen()] == [["inline"], ["inline"]]


@pytest.mark.parametrize("field", [*BOOTSTRAP, "routed_dp_rank"])
async def test_a_client_may_not_steer_it(pair, field):
    router, prefiller, decoder = pair

    reply = await router.post(chat("Hi") | {field: 1})

    assert (reply.status, prefiller.count(), decoder.count()) == (400, 0, 0)


@pytest.mark.parametrize("path", API_PATHS)
async def test_both_of_a_pair_get_the_request_at_once(pair, path):
    router, prefiller, decoder = pair
    gates = [one.hold("generate") for one in (prefiller, decoder)]

    asked = asyncio.ensure_future(router.post(body_for(path, words(50)) | {"stream": True}, path))
    await eventually(lambda: prefiller.open() and decoder.open())
    for gate in gates:
        gate.set()

    assert (await asked).backend == decoder.url
    first, last = prefiller.seen()[0].json, decoder.seen()[0].json
    assert [first[name] for name in BOOTSTRAP] == [last[name] for name in BOOTSTRAP]
    assert (last["bootstrap_host"], last["bootstrap_port"]) == ("127.0.0.1", 8998)
    assert (first["stream"], last["stream"]) == (False, True)
    await router.drained()


async def test_the_room_names_the_prefillers_rank(start_sglang, start_router):
    prefiller, decoder = await start_sglang("prefill", ranks=(0, 1)), await start_sglang("decode")
    router, gate = await start_router(prefiller, decoder), prefiller.hold("generate")

    await asyncio.gather(*(router.post(chat(words(50, f"n{n}")) | {"n": 2}) for n in range(8)))
    await eventually(prefiller.count, 8)
    gate.set()

    ranks = [int(one.headers["X-data-parallel-rank"]) for one in prefiller.seen()]
    assert [one.json["bootstrap_room"] % 2 for one in prefiller.seen()] == ranks
    assert set(ranks) == {0, 1}
    assert len({one.json["bootstrap_room"] for one in decoder.seen()}) == 8


@pytest.mark.parametrize("failure", [answer(500), reset])
async def test_a_failed_prefill_frees_its_decoder_and_goes_elsewhere(
    start_sglang, start_router, failure
):
    prefillers = [await start_sglang("prefill") for _ in range(2)]
    decoder, failures = await start_sglang("decode"), [failure]
    router = await start_router(*prefillers, decoder)

    async def first_fails(seen):
        await eventually(decoder.count)
        return await (failures.pop() if failures else prefillers[0].as_usual)(seen)

    decoder.script("generate", hang)
    for prefiller in prefillers:
        prefiller.script("generate", first_fails)

    assert (await router.post(chat("Hi"))).status == 200
    await router.drained()
    assert [one.count() for one in prefillers] == [1, 1]
    await eventually(lambda: [one.outcome for one in decoder.seen()], ["aborted", "answered"])


@pytest.mark.parametrize(("status", "expected"), [(400, 400), (500, 502)])
async def test_the_client_hears_at_once_of_a_last_prefillers_error(pair, status, expected):
    router, prefiller, decoder = pair
    prefiller.script("generate", answer(status, {"error": {"message": "its own words"}}))
    decoder.script("generate", hang)

    reply = await router.post(chat("Hi"))

    assert reply.status == expected
    assert ("its own words" if status == 400 else "prefiller answered 500") in reply.error
    await router.drained()


@pytest.mark.parametrize("ending", ["client", "decoder"])
async def test_a_prefill_ends_when_nobody_will_collect_it(pair, ending):
    router, prefiller, decoder = pair
    prefiller.script("generate", hang)
    decoder.script("generate", answer(400))
    gate, asked = decoder.hold("generate"), in_background([router.post(chat("Hi"))])
    await eventually(lambda: prefiller.open() and decoder.open())

    if ending == "client":
        await abandon(asked)
    else:
        gate.set()
        assert (await asked[0]).status == 400

    await eventually(lambda: prefiller.open() + decoder.open(), 0)
    await router.drained()


@pytest.mark.parametrize("mode", ["prefill", "decode"])
async def test_half_a_pair_gets_no_request(start_sglang, start_router, mode):
    half = await start_sglang(mode)

    reply = await (await start_router(half)).post(chat("Hi"))

    assert (reply.status, half.count()) == (503, 0)
    assert "prefiller and decoder" in reply.error
