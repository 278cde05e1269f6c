"""The demo's engines and routers, each a `warmroute` process on a loopback port."""

import asyncio
import os
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import IO

import aiohttp

POLL_S = 0.05
START_TIMEOUT_S = 300
STOP_TIMEOUT_S = 3
LOG_LINES_SHOWN = 10


class DemoError(Exception):
    pass


@dataclass(frozen=True)
class Child:
    name: str
    url: str
    process: asyncio.subprocess.Process
    log: IO[bytes]

    async def until_ready(self, session: aiohttp.ClientSession, path: str) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(START_TIMEOUT_S):
                while self.process.returncode is None:
                    with suppress(aiohttp.ClientError):
                        async with session.get(self.url + path) as reply:
                            if reply.ok:
                                return
                    await asyncio.sleep(POLL_S)
        raise self.failure()

    def failure(self) -> DemoError:
        status = self.process.returncode
        what = "is not ready" if status is None else f"exited with status {status}"
        self.log.seek(0)
        lines = self.log.read().decode(errors="replace").splitlines()[-LOG_LINES_SHOWN:]
        return DemoError("\n  ".join([f"{self.name} {what}", *lines]))


@contextmanager
def reserved_port(host: str = "127.0.0.1") -> Iterator[int]:
    """It refuses connections until a server binds it, and the kernel gives it to nobody else."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # where no second socket may bind it
            holder.close()
        yield port


@asynccontextmanager
async def running(name: str, port: int, arguments: Sequence[str]) -> AsyncIterator[Child]:
    # The user's settings are for their own fleet, not for this one.
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith("WARMROUTE_")
    }
    environment["WARMROUTE_RENDER_MODE"] = "always"
    with tempfile.TemporaryFile() as log:
        # -P keeps a `router` in the working directory from standing in for this package.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "router", *arguments, "--port", str(port)),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
        )
        try:
            yield Child(name, f"http://127.0.0.1:{port}", process, log)
        finally:
            await _stop(process)


async def _stop(process: asyncio.subprocess.Process) -> None:
    try:
        with suppress(ProcessLookupError, TimeoutError):
            process.terminate()
            await asyncio.wait_for(process.wait(), STOP_TIMEOUT_S)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
