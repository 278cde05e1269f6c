"""`warmroute serve` under a real, low limit on file descriptors."""

import asyncio
import resource
import signal
import ssl

import aiohttp
import pytest
import trustme

from tests.support import raw
from tests.support.prompts import chat
from tests.support.waiting import eventually, in_background, more_probes

pytestmark = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")


@pytest.fixture
def limited(serving):
    async def start(backend, descriptors, **variables):
        process, router = await serving(backend, **variables)
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (descriptors, descriptors))
        return process, router

    return start


async def never_ran_out(process):
    process.terminate()
    process.send_signal(signal.SIGINT)  # a second signal cuts the drain short
    log = (await process.stderr.read()).decode()
    return "Too many open files" not in log and "Traceback" not in log


async def test_a_burst_is_served_or_gets_429_and_probes_pass(start_backend, limited):
    backend = await start_backend()
    process, router = await limited(backend, 96)
    gate = backend.hold("generate")
    replies = in_background(router.post(chat()) for _ in range(40))
    await eventually(lambda: backend.open() + sum(one.done() for one in replies), 40)
    assert (await router.get("/ready")).status == 200
    gate.set()
    replies = await asyncio.gather(*replies)
    assert {reply.status for reply in replies} == {200, 429}
    refused = [reply for reply in replies if reply.status == 429]
    assert (refused[0].headers["Retry-After"], refused[0].headers["Connection"]) == ("1", "close")
    assert await router.metric("errors_total", reason="too_many_connections") == len(refused)
    assert (await router.post(chat())).status == 200
    assert await never_ran_out(process)


@pytest.mark.parametrize(
    "sent",
    [raw.head("/health", "GET"), b"", b"POST /v1/chat", raw.head(length=100) + b"{"],
    ids=["keep-alive", "silent", "half a header", "half a body"],
)
async def test_more_idle_clients_than_descriptors_cost_others_nothing(
    stack, start_backend, limited, sent
):
    backend = await start_backend()
    process, router = await limited(backend, 256)
    for _ in range(260):
        await stack.enter_async_context(raw.connection(router, sent))

    async def status():
        return (await router.post(chat())).status

    if sent.endswith(b"{"):  # an upload counts as stalled only after a second
        await eventually(status, 200)
    assert await status() == 200
    await more_probes(backend, 1)
    assert await router.state(backend, "healthy")
    assert await never_ran_out(process)


async def test_tls_handshakes_that_never_begin_give_way(stack, start_backend, limited, tmp_path):
    authority, trust, pem = trustme.CA(), ssl.create_default_context(), tmp_path / "tls.pem"
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    process, router = await limited(await start_backend(), 256, WARMROUTE_TLS_CERT_FILE=str(pem))
    for _ in range(260):
        await stack.enter_async_context(raw.connection(router))
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=trust)) as router.http:
        assert (await router.post(chat())).status == 200
    assert await never_ran_out(process)
