import asyncio
import contextlib
import os
import re
import sys
from pathlib import Path

import aiohttp
import pytest

from tests.support.router import RouterClient

ROOT = Path(__file__).parents[2]
SERVING = re.compile(r"Serving on (\S+), with status and metrics at (\S+)")


@pytest.fixture
def start_process(stack):
    async def stop(process):
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()

    async def start(*flags, **variables):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "router", "serve", "--port=0", "--admin-port=0", *flags),
            stderr=asyncio.subprocess.PIPE,
            cwd=ROOT,
            env={**os.environ, **variables},
        )
        stack.push_async_callback(stop, process)
        return process

    return start


@pytest.fixture
def serving(stack, start_process):
    async def start(backend, **variables):
        process = await start_process("--backend", backend.url, **variables)
        async for line in process.stderr:
            if found := SERVING.search(line.decode()):
                http = await stack.enter_async_context(aiohttp.ClientSession())
                return process, RouterClient(http, *found.groups())
        raise AssertionError("the router did not start")

    return start
