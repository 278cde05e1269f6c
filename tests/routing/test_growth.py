"""Nothing is kept for a request that has ended."""

import contextlib
import gc
from collections import Counter

import aiohttp
import pytest

from router.cache.claims import Claim
from router.cache.forecast import Forecast
from router.layout.follow_up import FollowUp
from router.layout.renderers import Render, RenderJob
from router.policy.demand import Demand
from router.policy.dispatcher import Booking
from router.protocol.draft import Draft
from router.protocol.request import Request
from router.proxy.relay import Relay
from router.routing.intake import Body
from router.routing.job import Job
from router.routing.plan import Plan
from tests.support.prompts import API_PATHS, body_for, chat, words
from tests.support.replies import answer, hang, reset, stream
from tests.support.waiting import abandon, eventually, in_background

PER_REQUEST = {Body, Booking, Claim, Demand, FollowUp, Forecast, Job, Plan, Relay, Request}
PER_REQUEST |= {Draft, Render, RenderJob}


@pytest.fixture
def alive():
    """Counts the records that this test has made, and that something still refers to.

    A cycle counts too, since the server seldom makes a full collection.
    """

    def count():
        return Counter(kind.__name__ for kind in map(type, gc.get_objects()) if kind in PER_REQUEST)

    gc.freeze()
    gc.disable()
    yield count
    gc.enable()
    gc.unfreeze()


async def test_no_record_outlives_its_request(start_backend, start_router, alive):
    a, b = await start_backend(), await start_backend()
    router = await start_router(a, b)
    a.script("generate", *[answer(503), a.as_usual, reset, answer(400), a.as_usual] * 3)
    b.script("render", answer(500), answer(400))

    for number, path in enumerate(API_PATHS * 10):
        await router.post(body_for(path, words(100, f"p{number}x"), stream=number % 3 > 0), path)
    a.always["generate"], b.always["generate"] = hang, stream(b"data: {}\n\n", hang)
    leaving = in_background(router.post(chat(words(100, n), stream=True)) for n in range(10))
    await eventually(lambda: a.open() + b.open(), 10)
    assert alive()["Booking"] >= 10
    await abandon(leaving)
    del leaving

    await router.drained()
    await eventually(alive, Counter())


@pytest.mark.parametrize("steps", [[reset], [b"data: {}\n\n", reset]], ids=["retried", "cut"])
async def test_no_record_outlives_a_broken_stream(start_backend, start_router, alive, steps):
    backend = await start_backend()
    backend.script("generate", stream(*steps))
    router = await start_router(backend)
    with contextlib.suppress(aiohttp.ClientPayloadError):
        await router.post(chat(stream=True))
    assert backend.count() == 3 - len(steps)
    await router.drained()
    await eventually(alive, Counter())


async def test_no_record_outlives_an_abandoned_render(start_backend, start_router, alive):
    backend = await start_backend()
    backend.script("render", hang)
    router = await start_router(backend, mode="always")
    leaving = in_background([router.post(chat())])
    await eventually(lambda: backend.open("render"))
    await abandon(leaving)
    await router.drained()
    await eventually(alive, Counter())


async def test_a_prompt_of_200_000_tokens_is_indexed_and_credited(start_backend, start_router):
    router = await start_router(await start_backend(), mode="always")
    body = chat(words(200_001))
    assert [(await router.post(body)).predicted for _ in range(2)] == [0, 200_000]
    await eventually(lambda: router.metric("index_blocks"), 12_500)
    assert await router.metric("prediction_mismatches_total") == 0


@pytest.mark.parametrize(
    "body",
    [
        b'{"messages": "' + b"x" * (2 << 20),
        chat([{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/refused.png"}}]),
        chat([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]),
    ],
    ids=["large and not JSON", "a refused URL", "no image"],
)
async def test_no_record_outlives_a_refusal(start_backend, start_router, alive, body):
    router = await start_router(await start_backend(), frontend_decoding=True)
    assert (await router.post(body)).status == 400
    await eventually(alive, Counter())
