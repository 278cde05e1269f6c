"""WebSocket sessions of /v1/realtime."""

import aiohttp
import pytest
from aiohttp import web

from tests.support.replies import answer
from tests.support.waiting import eventually

PATH = "/v1/realtime"


@pytest.fixture
def start_listener(start_backend):
    """A backend that greets as vLLM does, and returns each message with its model's name."""

    async def start(model):
        async def session(seen):
            socket = web.WebSocketResponse()
            await socket.prepare(seen.request)
            await socket.send_json({"type": "session.created"})
            async for message in socket:
                if message.data == "leave":
                    await socket.close(code=4001)
                else:
                    await socket.send_json({"by": model, "got": message.json()})
            return socket

        backend = await start_backend(model=model)
        backend.always["other"] = session
        return backend

    return start


@pytest.mark.parametrize("model", ["first", "second"])
@pytest.mark.parametrize("is_in_url", [True, False])
async def test_a_session_reaches_the_engine_of_its_model(
    start_backend, start_listener, start_router, model, is_in_url
):
    chat_only = await start_backend()
    chat_only.always["other"] = answer(403)
    backends = [chat_only, await start_listener("first"), await start_listener("second")]
    router = await start_router(*backends)
    query = f"?model={model}" if is_in_url else ""
    async with router.http.ws_connect(router.url + PATH + query) as socket:
        assert await socket.receive_json() == {"type": "session.created"}
        for event in ({"type": "session.update", "model": model}, {"audio": "A" * 100_000}):
            await socket.send_json(event)
            assert await socket.receive_json() == {"by": model, "got": event}
        assert await router.metric("in_flight") == 1
    await eventually(lambda: sum(backend.open("other") for backend in backends), 0)
    await router.drained()


@pytest.mark.parametrize(("dies", "code"), [(False, 4001), (True, 1011)])
async def test_the_client_learns_how_the_engine_ended(start_listener, start_router, dies, code):
    backend = await start_listener("first")
    router = await start_router(backend)
    async with router.http.ws_connect(router.url + PATH) as socket:
        await socket.receive()
        await (backend.stop() if dies else socket.send_str("leave"))
        assert (await socket.receive()).data == code
    await router.drained()


async def test_a_session_needs_a_tenants_key(start_listener, start_router):
    backend = await start_listener("first")
    tenants = {"a": {"api_key": "the-key-of-a"}}
    router = await start_router(backend, tenants=tenants, backend_api_key="engine")
    with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
        await router.http.ws_connect(router.url + PATH)
    async with router.http.ws_connect(router.url + PATH, headers={"x-api-key": "the-key-of-a"}):
        (seen,) = backend.seen("other")
    assert (seen.headers["Authorization"], "x-api-key" in seen.headers) == ("Bearer engine", False)


@pytest.mark.parametrize(("said", "status"), [(403, 404), (500, 502), (307, 502)])
async def test_a_refused_session_is_an_error(start_backend, start_router, said, status):
    backend, outsider = await start_backend(), await start_backend()
    backend.always["other"] = answer(said, b"", {"Location": outsider.url + PATH})
    router = await start_router(backend)
    with pytest.raises(aiohttp.WSServerHandshakeError) as refusal:
        await router.http.ws_connect(router.url + PATH)
    assert (refusal.value.status, outsider.count("other")) == (status, 0)
    assert "WebSocket" in (await router.get(PATH)).error
    await router.drained()
