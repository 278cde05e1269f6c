"""The main port with workers: it deals connections out to them in turn, and replaces one that ends.

If they accepted by themselves, the first to wake would take a whole burst and keep it for hours.
"""

import asyncio
import contextlib
import socket
import ssl
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Set
from dataclasses import dataclass
from pathlib import Path

from router.log import log
from router.proxy.acceptor import Acceptor, accept
from router.proxy.listener import Listener, open_port
from router.settings import Settings
from router.tasks import cancel_all
from router.upstream import Upstream
from router.workers.link import Link, hand_over, take_over
from router.workers.remote import Clients, Handle

PULSE_S, MISSED_PULSES = 1.0, 30  # after which a worker counts as hung
LATE_PULSES = 3  # after which new connections go to the others
RESTART_PAUSE_S = 1.0  # after a start that failed
STOP_S = 5.0


class WorkerError(Exception):
    pass


@dataclass(slots=True, eq=False)
class Worker:
    process: asyncio.subprocess.Process
    link: Link
    channel: socket.socket  # for connections
    missed_pulses: int = 0


class Pool:
    """It has the face of a `Listener`."""

    def __init__(
        self,
        handle: Handle,
        settings: Settings,
        count_refusal: Callable[[str], None],
        descriptors: Callable[[], int],
        upstream: Upstream,
        server_urls: Callable[[], Set[str]],
    ) -> None:
        self.port = 0
        self.draining = False
        self.workers: deque[Worker] = deque()  # the next in turn first
        self._handle = handle
        self._settings = settings
        self._count_refusal = count_refusal
        self._descriptors = descriptors
        self._upstream = upstream
        self._server_urls = server_urls
        self._unplaced: socket.socket | None = None

    @contextlib.asynccontextmanager
    async def listening(
        self, host: str, port: int, tls: ssl.SSLContext | None = None
    ) -> AsyncIterator[None]:
        """Raises ListenError or WorkerError. Leaving it cuts whatever is still open."""
        async with contextlib.AsyncExitStack() as stack:
            sockets = [stack.enter_context(one) for one in open_port(host, port)]
            self.port = sockets[0].getsockname()[1]
            starts = [asyncio.Future[bool]() for _ in range(self._settings.workers)]
            keepers = [asyncio.create_task(self._keep_one_running(one)) for one in starts]
            stack.push_async_callback(cancel_all, keepers)
            if not all(await asyncio.gather(*starts)):
                raise WorkerError("a worker could not start; see the log, or set --workers 1")
            self._acceptor = Acceptor(sockets, accept, self._make_room, self._place)
            stack.callback(self._close_port)
            yield

    async def drain(self) -> None:
        self.draining = True
        await self._ask_all("finish_open_requests")
        self._close_port()
        await self._ask_all("finish_latecomers")

    def _close_port(self) -> None:
        self._acceptor.close()
        if not self._make_room() and self._unplaced:
            self._unplaced.close()
            self._unplaced = None

    async def _ask_all(self, method: str) -> None:
        calls = (worker.link.call(method) for worker in self.workers)
        await asyncio.gather(*calls, return_exceptions=True)

    def _make_room(self) -> bool:
        if self._unplaced:
            self._place(self._unplaced)
        return not self._unplaced

    def _place(self, accepted: socket.socket) -> None:
        self._unplaced = accepted
        for _ in range(len(self.workers)):
            self.workers.rotate(-1)
            if self.workers[-1].missed_pulses >= LATE_PULSES:
                continue
            with contextlib.suppress(OSError):  # it has many waiting, or has just ended
                hand_over(self.workers[-1].channel, accepted)
                self._unplaced = None
                return

    async def _keep_one_running(self, has_started: asyncio.Future[bool]) -> None:
        while True:
            try:
                async with self._running() as worker:
                    if not has_started.done():
                        has_started.set_result(True)
                    await self._watch(worker)
                text = "Worker %d has ended with status %s. Another takes its place."
                log.warning(text, worker.process.pid, worker.process.returncode)
            except Exception as error:
                log.warning("A worker could not start (%s).", type(error).__name__)
                if not has_started.done():
                    has_started.set_result(False)
                await asyncio.sleep(RESTART_PAUSE_S)

    async def _watch(self, worker: Worker) -> None:
        """Returns when it has ended or hangs. Pulses are counted, as this process may pause too."""
        closed = asyncio.create_task(worker.link.closed.wait())
        pulse = asyncio.create_task(worker.link.call("keep", self._server_urls()))
        try:
            while worker.missed_pulses < MISSED_PULSES and not closed.done():
                await asyncio.wait([closed], timeout=PULSE_S)
                if pulse.done() and not pulse.exception():
                    pulse = asyncio.create_task(worker.link.call("keep", self._server_urls()))
                    worker.missed_pulses = 0
                else:
                    worker.missed_pulses += 1
            if not closed.done():
                worker.process.kill()
        finally:
            await cancel_all([closed, pulse])

    @contextlib.asynccontextmanager
    async def _running(self) -> AsyncIterator[Worker]:
        settings, link = (
            self._settings,
            Clients(self._handle, self._count_refusal, self._upstream).link,
        )
        async with contextlib.AsyncExitStack() as stack:
            link_end, its_end = map(stack.enter_context, socket.socketpair())
            channel, its_channel = map(stack.enter_context, socket.socketpair())
            with its_end, its_channel:
                process = await spawn(settings, its_end.fileno(), its_channel.fileno())
            stack.push_async_callback(_stop, process)
            stack.callback(link.close)
            await link.open(socket.socket(fileno=link_end.detach()))
            files = {name: path and path.absolute() for name, path in settings.tls}
            await link.call("start", settings.limits, settings.tls.model_copy(update=files))
            channel.setblocking(False)
            # A worker sends WebSocket sessions back.
            sessions = Listener(
                self._handle, settings.limits, self._count_refusal, self._descriptors
            )
            await stack.enter_async_context(sessions.accepting([channel], take_over))
            self.workers.append(worker := Worker(process, link, channel))
            stack.callback(self.workers.remove, worker)
            yield worker


async def spawn(settings: Settings, *descriptors: int) -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", f"{__package__}.process", settings.log_level, settings.log_format),
        *map(str, descriptors),
        stdin=asyncio.subprocess.DEVNULL,
        pass_fds=descriptors,
        cwd=Path(__file__).parents[2],
    )


async def _stop(process: asyncio.subprocess.Process) -> None:
    """It ends by itself once its link has closed."""
    try:
        async with asyncio.timeout(STOP_S):
            await process.wait()
    except TimeoutError:
        process.kill()
        await process.wait()
