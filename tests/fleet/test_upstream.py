import io
import json

from router.fleet import upstream
from tests.support.prompts import chat
from tests.support.replies import answer


def connections(backend):
    return len({seen.request.protocol for seen in backend.seen()})


async def test_one_connection_serves_request_after_request(start_backend, start_router):
    backend = await start_backend()
    router = await start_router(backend)
    for body in (chat(), chat(stream=True), chat()):
        assert (await router.post(body)).status == 200
    large = io.BytesIO(json.dumps(chat("word " * 300_000)).encode())
    assert [(await router.post(body)).status for body in (large, chat())] == [200, 200]
    assert connections(backend) == 1


async def test_a_connection_is_not_used_after_its_keep_alive(
    start_backend, start_router, monkeypatch
):
    monkeypatch.setattr(upstream, "KEEP_ALIVE_S", 0)
    backend = await start_backend()
    router = await start_router(backend)
    for _ in range(3):
        await router.post(chat())
    assert connections(backend) == 3


async def test_a_connection_that_the_engine_is_closing_is_not_used_again(
    start_backend, start_router
):
    backend = await start_backend()
    backend.script("generate", answer(200, {}, {"Connection": "close"}))
    router = await start_router(backend)
    assert [(await router.post(chat())).status for _ in range(2)] == [200, 200]
    assert await router.metric("retries_total") == 0
