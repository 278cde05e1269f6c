"""The picker behind a real Envoy, before mock engines. See also tests/vllm/full/test_gateway.py."""

import asyncio
import contextlib
import json

import aiohttp
import pytest

from bench.picker import SIZES, Client
from bench.rig.stub import Stub
from tests.support.prompts import CHAT, RESPONSES, body_for, chat, words
from tests.support.replies import answer, hang, reset, stream
from tests.support.router import RouterClient
from tests.support.waiting import abandon, eventually, in_background
from tests.vllm.harness.envoy import DESTINATION, SUBSET_HEADER, Envoy
from tests.vllm.harness.process import free_port
from tests.vllm.harness.router import Router

pytestmark = pytest.mark.timeout(240)

TOKEN = b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
DUPLEX, BUFFERED = ("FULL_DUPLEX_STREAMED",) * 2, ("BUFFERED", "STREAMED")
TENANTS = {"tenants": {"a": {"api_key": "ka"}, "b": {"api_key": "kb"}}}
A, B = {"Authorization": "Bearer ka"}, {"Authorization": "Bearer kb"}


def only(*backends):
    return {SUBSET_HEADER: ",".join(one.url.removeprefix("http://") for one in backends)}


async def launch(stack, server):
    stack.callback(lambda: print(server.log_tail()))
    stack.callback(server.kill)
    server.start()
    await asyncio.to_thread(server.wait_ready, 60)
    return server


@pytest.fixture
def start_gateway(stack, start_router, tmp_path):
    """A client of Envoy, with the router's admin port. Its `inside` is the `Envoy`."""

    async def start(*backends, envoy=None, **settings):
        router = await start_router(*backends, picker_port=0, mode="always", **settings)
        stack.push_async_callback(router.drained)
        options = {"tls": settings.get("picker_tls", True), **(envoy or {})}
        gateway = Envoy(backends, router.inside.picker.port, tmp_path / "envoy.log", **options)
        await launch(stack, gateway)
        await asyncio.to_thread(gateway.wait_for_picker)
        return RouterClient(router.http, gateway.url, router.admin_url, gateway)

    return start


@pytest.mark.parametrize(("tls", "modes"), [(True, DUPLEX), (False, BUFFERED)])
async def test_it_routes_edits_and_refuses(start_backend, start_gateway, tls, modes):
    a, b = await start_backend(api_key="engines"), await start_backend(api_key="engines")
    gateway = await start_gateway(
        a, b, envoy={"modes": modes}, picker_tls=tls, backend_api_key="engines", **TENANTS
    )
    body = chat(words(200), stream=True, stream_options={"include_usage": True})
    assert (await gateway.post(body, headers=A | only(b))).backend == b.url
    await gateway.applied(b)
    again = await gateway.post(body, headers=A | {DESTINATION: a.url.removeprefix("http://")})
    assert (again.backend, again.predicted, again.basis) == (b.url, 192, "exact")
    assert again.body.endswith(b"data: [DONE]\n\n")
    assert (await gateway.post(body, headers=B | only(b))).predicted == 0
    assert await gateway.metric("predictions_matched_total") == b.count() == 3

    made = await gateway.post(body_for(RESPONSES), RESPONSES, A)
    assert (await gateway.get(f"{RESPONSES}/{made.json['id']}", A)).json == made.json
    assert (await gateway.get(f"{RESPONSES}/{made.json['id']}", B)).status == 404
    assert (await gateway.get("/v1/models", A)).json["data"][0]["id"] == "mock"
    assert (await gateway.post(body)).status == 401
    assert (await gateway.post(body, "/reset_prefix_cache", A)).status == 404
    refused = await gateway.post(body, headers=A | {SUBSET_HEADER: "127.0.0.1:1"})
    assert (refused.status, refused.headers["Content-Type"]) == (503, "application/json")
    assert "gateway may use" in refused.error


@pytest.mark.parametrize("modes", [DUPLEX, BUFFERED])
async def test_many_megabytes_pass_both_ways(start_backend, start_gateway, modes):
    gateway = await start_gateway(backend := await start_backend(), envoy={"modes": modes})
    body = json.dumps({"model": "mock", "input": words(3_000_000)}).encode()
    backend.script("other", answer(200, body[::-1]))
    assert (await gateway.post(body, "/v1/embeddings")).body == body[::-1]
    assert backend.seen("other")[-1].body == body


async def test_the_benchmarks_largest_body_reaches_its_stub(start_gateway, stack):
    """Envoy sends it on in chunks, without a Content-Length."""
    gateway = await start_gateway(stub := await stack.enter_async_context(Stub()))
    async with Client(gateway.url, 1, max(SIZES.values()), True) as client:
        assert await client.first_token_s([stub], is_picked=True)


async def test_the_fallback_that_envoy_retries_on_is_booked(start_backend, start_gateway):
    backends = first, second, _ = [await start_backend() for _ in range(3)]
    gateway = await start_gateway(*backends)
    for backend, tokens in ((first, 400), (second, 64)):
        backend.store(chat(words(tokens)))
        await gateway.applied(backend)
    await gateway.post(chat())  # whose reply shows that this Envoy takes fallbacks
    first.script("generate", answer(500))
    second.script("generate", stream(TOKEN, asyncio.Event()))
    async with gateway.open(chat(words(410), stream=True)) as reply:
        assert await reply.content.readany() == TOKEN
        assert reply.headers["x-warmroute-backend"] == second.url
        assert [await gateway.metric("in_flight", backend=one.url) for one in backends] == [0, 1, 0]


async def test_an_envoy_that_takes_one_endpoint_gets_no_list(start_backend, start_gateway):
    a, b, outside = [await start_backend() for _ in range(3)]
    gateway = await start_gateway(a, b, envoy={"by_header": True})
    b.store(body := chat(words(400)))
    await gateway.applied(b)
    for _ in range(3):
        reply = await gateway.post(body, headers={DESTINATION: outside.url.removeprefix("http://")})
        assert reply.status == 200
    assert [one.count() for one in (a, b, outside)] == [0, 3, 0]


async def test_load_is_released_whoever_dies(start_backend, start_gateway):
    gateway = await start_gateway(backend := await start_backend())
    body = chat(stream=True)
    for handler in (hang, stream(TOKEN, hang)):  # the client, before and after a token
        backend.script("generate", handler)
        requests = in_background([gateway.post(body)])
        await eventually(backend.open)
        await abandon(requests)
        await gateway.drained()
        await eventually(backend.open, 0)

    gate = asyncio.Event()
    backend.script("generate", stream(TOKEN, gate, reset))  # the engine
    async with gateway.open(body) as reply:
        await reply.content.readany()
        gate.set()
        with pytest.raises(aiohttp.ClientPayloadError):
            await reply.read()
    await gateway.drained()

    backend.script("generate", stream(TOKEN, hang))  # the gateway
    async with gateway.open(body) as reply:
        await reply.content.readany()
        assert await gateway.metric("in_flight") == 1
        gateway.inside.kill()
        await gateway.drained()


async def test_envoy_ends_a_request_that_the_picker_gives_up(start_backend, start_gateway):
    gateway = await start_gateway(a := await start_backend(), limits={"backend_silence_s": 0.2})
    a.script("generate", hang)
    assert (await gateway.post(chat())).status == 504
    a.script("generate", stream(TOKEN, hang))
    with contextlib.suppress(aiohttp.ClientPayloadError):  # a cut stream must not look complete
        assert (await gateway.post(chat(stream=True))).status == 504
    await eventually(a.open, 0)


@pytest.fixture
def start_processes(stack, start_router, tmp_path):
    """A picker that can be signalled, and a client of the Envoy before it."""

    async def start(*backends, workers=1, **options):
        port = free_port()
        flags = f"--picker-port={port}", f"--workers={workers}"
        picker = Router(backends, tmp_path / "picker.log", *flags)
        await launch(stack, picker)
        envoy = await launch(stack, Envoy(backends, port, tmp_path / "envoy.log", **options))
        await asyncio.to_thread(envoy.wait_for_picker)
        http = (await start_router(*backends)).http
        return picker, RouterClient(http, envoy.url, picker.admin_url, envoy)

    return start


@contextlib.asynccontextmanager
async def steady_traffic(gateway):
    """Gives the replies so far, of four clients that never pause."""
    replies, is_on = [], True

    async def send():
        while is_on:
            replies.append(await gateway.post(chat(words(2000), stream=True)))

    clients = in_background(send() for _ in range(4))
    try:
        yield replies
    finally:
        is_on = False
        await asyncio.gather(*clients)


def is_picked(reply):
    return "x-warmroute-backend" in reply.headers


@pytest.mark.parametrize("workers", [1, 2])
async def test_failing_open_a_restart_costs_no_request(start_backend, start_processes, workers):
    backend = await start_backend()
    picker, gateway = await start_processes(backend, workers=workers, fail_open=True)
    gate = asyncio.Event()
    backend.script("generate", stream(TOKEN, gate, b"data: [DONE]\n\n"))
    async with gateway.open(chat(stream=True)) as long, steady_traffic(gateway) as replies:
        await eventually(lambda: replies)
        stopping = asyncio.create_task(asyncio.to_thread(picker.terminate))
        await eventually(lambda: not is_picked(replies[-1]))
        gate.set()
        assert await long.read() == TOKEN + b"data: [DONE]\n\n"
        await stopping
        picker.start()
        await asyncio.to_thread(gateway.inside.wait_for_picker)
        await eventually(lambda: is_picked(replies[-1]))
    assert {(reply.status, reply.body[-14:]) for reply in replies} == {(200, b"data: [DONE]\n\n")}
    assert "Traceback" not in picker.log.read_text()


async def test_with_buffered_bodies_not_even_a_crash_does(start_backend, start_processes):
    options = {"fail_open": True, "modes": BUFFERED, "checks_health": False}
    picker, gateway = await start_processes(await start_backend(), **options)
    async with steady_traffic(gateway) as replies:
        await eventually(lambda: len(replies) > 20)
        picker.kill()
        await eventually(lambda: not is_picked(replies[-1]))
    assert {(reply.status, reply.body[-14:]) for reply in replies} == {(200, b"data: [DONE]\n\n")}


@pytest.mark.parametrize(("fail_open", "status"), [(True, 200), (False, 500)])
async def test_once_a_crash_is_noticed(start_backend, start_processes, fail_open, status):
    picker, gateway = await start_processes(await start_backend(), fail_open=fail_open)
    picker.kill()
    await asyncio.to_thread(gateway.inside.wait_for_picker, False)
    assert (await gateway.post(chat(), CHAT)).status == status
