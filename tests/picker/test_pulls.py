"""A KV source through a gateway, which may send the same body to a fallback."""

import asyncio
import json

from tests.picker.gateway import endpoint
from tests.routing.test_pulls import IMPATIENT, LONG, start_tiered  # noqa: F401
from tests.support.prompts import chat
from tests.support.tiers import drain, proven, source_of
from tests.support.waiting import eventually

# ruff: noqa: F811


async def test_only_engines_that_are_proven_to_pull_get_the_body(
    start_tiered, start_backend, start_gateway
):
    source, *pullers = [await start_tiered() for _ in range(3)]
    gateway = await start_gateway(source, *pullers, await start_backend(), mode="always")
    for puller in pullers:
        await proven(gateway.router, puller, 2)
    source.store(body := chat(LONG))
    source.other_requests = source.waiting = 1000  # so that it stays a candidate, but a dear one
    await gateway.router.applied(source)

    async def pick_with_source():
        pick = await gateway.pick(body)
        return source_of(json.loads(pick.body)) == source.kv_source and pick

    pick = await eventually(pick_with_source)
    assert sorted(pick.endpoints) == sorted(map(endpoint, pullers))
    assert int(pick.headers["content-length"]) == len(pick.body)


async def test_a_stalled_pull_is_noted_and_still_answered(start_tiered, start_gateway):
    source, puller = await start_tiered(), await start_tiered()
    gateway = await start_gateway(source, puller, mode="always", intervals=IMPATIENT)
    await proven(gateway.router, puller)
    await drain(gateway.router, source)
    source.store(body := chat(LONG, stream=True))
    await gateway.router.applied(source)
    source.serves_pulls.clear()
    reply = asyncio.create_task(gateway.post(body))
    await eventually(lambda: gateway.router.metric("pulls_total", outcome="stalled"), 1)
    source.serves_pulls.set()
    assert ((await reply).status, puller.pulls()) == (200, [source.kv_source])
