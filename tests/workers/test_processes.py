"""Workers as real processes."""

import asyncio
import os
import signal
import ssl
from pathlib import Path

import pytest
import trustme

from router.workers.pool import LATE_PULSES, MISSED_PULSES
from tests.cli.conftest import serving, start_process  # noqa: F401
from tests.support import raw
from tests.support.prompts import chat
from tests.support.replies import stream
from tests.support.waiting import eventually, more_probes

TOKEN, LAST_CHUNK = b"data: {}\n\n", b"0\r\n\r\n"


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_worker_that_dies_or_hangs_costs_its_own_streams_and_is_replaced(
    stack, start_backend, start_router, fate
):
    backend, finish = await start_backend(), asyncio.Event()
    backend.always["generate"] = stream(TOKEN, finish, TOKEN)
    router = await start_router(backend)
    workers, readers = router.inside.main.workers, []
    doomed = workers[0]
    for _ in range(2):
        asking = raw.connection(router, raw.request(chat(stream=True)))
        readers.append((await stack.enter_async_context(asking))[0])
        await readers[-1].readuntil(TOKEN)

    doomed.process.send_signal(fate)

    if fate == signal.SIGSTOP:
        await eventually(lambda: doomed.missed_pulses)
        doomed.missed_pulses = LATE_PULSES
        for _ in range(2):  # so that one would be its turn
            assert (await raw.exchange(router, raw.head("/health", "GET"))).status == 200
        doomed.missed_pulses = MISSED_PULSES
    assert LAST_CHUNK not in await readers[0].read()
    await eventually(lambda: router.metric("in_flight"), 1)
    await eventually(backend.open, 1)
    finish.set()
    assert TOKEN in await readers[1].readuntil(LAST_CHUNK)
    while len(workers) < 2 or doomed in workers:  # a start can outlast `eventually`
        await more_probes(backend)
    for _ in range(2):
        assert (await raw.exchange(router, raw.request(chat()))).status == 200
    await router.drained()


async def test_workers_speak_tls_on_both_sides(start_backend, start_router, tmp_path, monkeypatch):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.configure_cert(its_tls := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))
    authority.configure_trust(trusting)
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.chdir(tmp_path)
    files = {"cert_file": "own.pem", "backend_ca_file": "ca.pem"}
    router = await start_router(await start_backend(tls=its_tls), tls=files, trust=trusting)
    reply = await router.post(chat(stream=True))
    assert (reply.status, reply.backend[:6]) == (200, "https:")


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux")
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
async def test_workers_end_with_the_main_process_and_not_before(
    start_backend,
    serving,  # noqa: F811
    ending,
):
    backend, finish = await start_backend(), asyncio.Event()
    process, router = await serving(backend, WARMROUTE_WORKERS="2")
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    assert len(children) == 2
    backend.script("generate", stream(TOKEN, finish, TOKEN))
    async with raw.connection(router, raw.request(chat(stream=True))) as (reader, _):
        await reader.readuntil(TOKEN)
        for child in children:  # as systemd and a terminal signal them all
            os.kill(int(child), signal.SIGTERM)
        process.send_signal(ending)
        if ending == signal.SIGTERM:

            async def readiness():
                return (await router.get("/ready")).status

            await eventually(readiness, 503)
            finish.set()
        assert (await reader.read()).endswith(LAST_CHUNK) == (ending == signal.SIGTERM)
    assert b"Traceback" not in await process.stderr.read()  # which ends when they all have
    assert await process.wait() == (0 if ending == signal.SIGTERM else -ending)
