"""Processor defaults, media budgets and encoder caches."""

import json

import pytest

from router.policy.dispatcher import Dispatcher
from tests.support.events import Publisher
from tests.support.images import image_part
from tests.support.prompts import (
    MESSAGES,
    MODEL,
    RESPONSES,
    body_for,
    chat,
    media_part,
    render,
    text_part,
    words,
)
from tests.support.replies import answer
from tests.support.waiting import eventually

DEFAULTS = {"size": {"shortest_edge": 1, "longest_edge": 2}, "videos_kwargs": {"fps": 3}}
MODELS = {MODEL: {"mm_processor_kwargs": DEFAULTS}}
IMAGE = chat([media_part("AAAA")])


@pytest.mark.parametrize("model", [MODEL, "adapter", None])
async def test_render_and_engine_get_the_same_merge(start_backend, start_router, model):
    backend = await start_backend()
    backend.adapters.append("adapter")
    router = await start_router(backend, mode="always", models=MODELS)
    own = {"size": {"longest_edge": 9}, "fps": 4}
    await router.post({**IMAGE, "model": model, "mm_processor_kwargs": own})
    merged = {
        "size": {"shortest_edge": 1, "longest_edge": 9},
        "fps": 4,
        "videos_kwargs": {"fps": 4},
    }
    for kind in ("render", "generate"):
        assert backend.seen(kind)[0].json["mm_processor_kwargs"] == merged


async def test_text_and_messages_get_no_defaults(start_backend, start_router, caplog):
    backend = await start_backend()
    router = await start_router(backend, models=MODELS)
    image = chat([{"type": "image", "source": {"type": "base64", "data": "AAAA"}}])
    await router.post(chat("an image"))
    for _ in range(2):
        await router.post(image, MESSAGES)
    sent = [json.dumps(body).encode() for body in (chat("an image"), image, image)]
    assert [seen.body for seen in backend.seen()] == sent
    assert caplog.text.count("cannot apply mm_processor_kwargs to /v1/messages") == 1


async def test_a_turn_after_stored_ones_gets_the_defaults(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend, models=MODELS)
    first = await router.post(body_for(RESPONSES), RESPONSES)
    await router.post(body_for(RESPONSES, previous_response_id=first.json["id"]), RESPONSES)
    assert [seen.json.get("mm_processor_kwargs") for seen in backend.seen()] == [None, DEFAULTS]


async def test_an_engine_that_refuses_the_defaults_is_named(start_backend, start_router, caplog):
    backend = await start_backend()
    refusal = {"error": {"message": "Start the server with --trust-request-mm-kwargs."}}
    backend.always["generate"] = answer(400, refusal)
    router = await start_router(backend, models=MODELS)
    assert (await router.post(IMAGE)).json == refusal
    assert f"{backend.url} refuses the mm_processor_kwargs" in caplog.text


async def test_another_models_defaults_are_not_blamed(start_backend, start_router):
    backend = await start_backend()
    refusal = {"error": {"message": "Start the server with --trust-request-mm-kwargs."}}
    backend.always["generate"] = answer(400, refusal)
    router = await start_router(backend, models={"other": MODELS[MODEL]})
    assert (await router.post(IMAGE | {"mm_processor_kwargs": {"max_pixels": 1}})).json == refusal
    assert await router.state(backend, "warnings") == []


@pytest.mark.parametrize("field", ["mm_processor_kwargs", "media_io_kwargs"])
async def test_clients_own_settings_can_be_refused(start_backend, start_router, field):
    backend = await start_backend()
    router = await start_router(backend, models=MODELS, allow_processor_fields=False)
    refused = await router.post({**IMAGE, field: {"max_pixels": 1}})
    assert (refused.status, refused.json["error"]["param"]) == (400, field)
    await router.post({**IMAGE, field: {}})
    assert [seen.json["mm_processor_kwargs"] for seen in backend.seen()] == [DEFAULTS]


@pytest.fixture
async def budgeted(start_backend, start_router):
    """A prefix-LM model on a backend with a step of 100 tokens, and one with 300."""
    backends = [await start_backend() for _ in range(2)]
    for backend, tokens in zip(backends, (100, 300), strict=True):
        backend.settings = {"max_num_batched_tokens": tokens}
        backend.render = lambda body: render(body, media_tokens=body.get("item_tokens", 1))
    return await start_router(*backends, models={MODEL: {"prefix_lm": True}}), *backends


def item_of(tokens, number=0):
    return chat([media_part(f"A{number}")], item_tokens=tokens)


async def test_an_item_goes_only_where_it_fits(budgeted, monkeypatch):
    monkeypatch.setattr(Dispatcher, "prefill_seconds", lambda *_: 0)  # no render would pay
    router, small, large = budgeted
    assert {(await router.post(item_of(101, n))).backend for n in range(6)} == {large.url}
    assert small.url in {(await router.post(item_of(100, n))).backend for n in range(6, 12)}
    assert (await router.explain(item_of(300)))["chosen"] == large.url


async def test_an_item_that_fits_nowhere_is_refused(budgeted):
    router, small, large = budgeted
    reply = await router.post(item_of(301))
    assert (reply.status, small.count() + large.count()) == (400, 0)
    assert "301 tokens" in reply.error
    await large.stop()
    assert (await router.post(item_of(200))).status == 503
    assert small.count() == 0


async def test_without_a_layout_an_item_goes_to_the_largest_budget(budgeted):
    router, small, large = budgeted
    for backend in (small, large):
        backend.always["render"] = answer(500)
    assert {(await router.post(item_of(1, n))).backend for n in range(6)} == {large.url}
    assert small.url in {(await router.post(chat(words(9, f"t{n}")))).backend for n in range(6)}


@pytest.mark.parametrize("modality", ["image", "video", "audio"])
async def test_an_item_under_other_text_goes_to_its_encoder(start_backend, start_router, modality):
    backends = [await start_backend() for _ in range(3)]
    for backend in backends:
        backend.render = lambda body: render(body, media_tokens=2000)
    router = await start_router(*backends, mode="always")
    bodies = [
        chat([text_part(words(20, f"t{n}-")), media_part("AAAA", modality)]) for n in range(3)
    ]
    replies = [await router.post(body) for body in bodies]
    assert {(reply.backend, reply.predicted) for reply in replies} == {(replies[0].backend, 0)}


async def test_encoder_events_say_what_an_encoder_holds(start_backend, start_router, stack):
    backend, publisher = await start_backend(), Publisher(replay=None)
    publisher.start()
    stack.push_async_callback(publisher.stop)
    backend.settings = {"ec_events": publisher.source["endpoint"]}
    router = await start_router(backend, await start_backend())
    await eventually(lambda: publisher.has_subscriber)
    body = chat([media_part("AAAA", uuid="x")])

    async def must_encode():
        return (await router.explain(body))["backends"][0]["terms"]["encode"] > 0

    assert await must_encode()
    for removal in ({"type": "ECRemoved", "mm_hashes": ["x"]}, {"type": "AllECCleared"}):
        publisher.publish_raw(b"corrupt")
        stored = {"type": "ECStored", "mm_hashes": ["x"], "medium": "GPU"}
        publisher.publish({"type": "Unheard"}, stored, stored)
        await eventually(must_encode, False)
        publisher.publish(removal)
        await eventually(must_encode, True)


async def test_encoder_events_follow_a_change_of_rank(start_backend, start_router, stack):
    backend, publisher = await start_backend(events=False), Publisher(replay=None)
    publisher.start()
    stack.push_async_callback(publisher.stop)
    backend.settings = {"ec_events": publisher.source["endpoint"]}
    router = await start_router(backend)
    backend.ranks = [1]
    await backend.restart()
    await eventually(lambda: router.state(backend, "rank"), 1)

    async def items():
        publisher.publish({"type": "ECStored", "mm_hashes": ["x"]})
        return await router.metric("encoder_cache_items", rank="1")

    await eventually(items, 1)


@pytest.mark.parametrize("source", ["data:image/png;base64,AAAA", "http://127.0.0.1:1/never"])
async def test_prefix_lm_refuses_an_item_that_fits_nowhere(start_backend, start_router, source):
    backend = await start_backend()  # the mock fetches nothing
    backend.settings = {"max_num_batched_tokens": 16}
    router = await start_router(backend, models={MODEL: {"prefix_lm": True}})
    assert (await router.post(chat([image_part(source)]))).status == 400
