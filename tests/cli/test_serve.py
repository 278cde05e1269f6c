"""`warmroute serve` as a process."""

import asyncio
import re
import signal

import aiohttp
import pytest
from click.testing import CliRunner

from router.cli.serve import serve
from tests.support.prompts import chat
from tests.support.replies import hang, stream
from tests.support.waiting import eventually, in_background

TOKEN = b"data: {}\n\n"


async def is_draining(router):
    return (await router.get("/ready")).status == 503


async def test_sigterm_fails_readiness_and_lets_open_requests_finish(start_backend, serving):
    backend = await start_backend()
    process, router = await serving(backend)
    finish = asyncio.Event()
    backend.script("generate", stream(TOKEN, finish, TOKEN), stream(finish, bytes(8 << 20)))
    async with router.open(chat(stream=True)) as streamed:
        (whole,) = in_background([router.post(chat())])
        await eventually(backend.open, 2)

        process.send_signal(signal.SIGTERM)

        await eventually(lambda: is_draining(router))
        latecomer = await router.post(chat())
        assert (latecomer.status, latecomer.headers["Connection"]) == (200, "close")
        assert (await router.get("/health")).status == 200
        finish.set()
        assert await streamed.read() == TOKEN * 2
    assert len((await whole).body) == 8 << 20
    assert await process.wait() == 0
    assert b"Traceback" not in await process.stderr.read()


@pytest.mark.parametrize("ending", ["second signal", "deadline"])
async def test_a_drain_can_be_cut_short_and_its_streams_show_as_cut(start_backend, serving, ending):
    backend = await start_backend()
    drain_s = "0.1" if ending == "deadline" else "600"
    process, router = await serving(backend, WARMROUTE_LIMITS_DRAIN_S=drain_s)
    backend.script("generate", stream(TOKEN, hang))
    async with router.open(chat(stream=True)) as streamed:
        process.send_signal(signal.SIGINT)
        if ending == "second signal":
            await eventually(lambda: is_draining(router))
            process.send_signal(signal.SIGINT)
        with pytest.raises(aiohttp.ClientPayloadError):
            await streamed.read()
    assert await process.wait() == 0
    assert b"Traceback" not in await process.stderr.read()
    await eventually(backend.open, 0)


async def test_a_port_in_use_gets_a_line_that_names_the_flag(start_backend, start_process):
    backend = await start_backend()
    taken = backend.url.rpartition(":")[2]
    process = await start_process("--backend", backend.url, "--port", taken)
    output = (await process.stderr.read()).decode()
    assert await process.wait() != 0
    assert re.search(rf"cannot listen on 127.0.0.1:{taken} .*change --port", output)
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("flags", "cure"),
    [([], "add --backend"), (["--backend", "engine:8000"], "must be a URL such as")],
)
def test_a_missing_or_bad_backend_says_what_to_change(flags, cure):
    result = CliRunner().invoke(serve, flags)
    assert result.exit_code == 2
    assert cure in result.output


async def test_the_backend_key_needs_tenants_and_the_advice_works(start_backend, serving, tmp_path):
    backend = await start_backend(api_key="inner")
    lent = {"WARMROUTE_BACKEND_API_KEY": "inner"}
    refused = CliRunner().invoke(serve, ["--backend", backend.url], env=lent)
    assert refused.exit_code == 2
    file = tmp_path / "router.yaml"
    file.write_text(re.search("`(tenants: .*?)`", refused.output)[1])

    _, router = await serving(backend, **lent, WARMROUTE_CONFIG=str(file), MY_APP_KEY="outer")

    for key, status in (("outer", 200), ("inner", 401), ("${MY_APP_KEY}", 401), ("", 401)):
        assert (await router.post(chat(), headers={"x-api-key": key})).status == status
