"""Accepts connections in batches. uvloop takes one a turn, and a busy loop's turns are long."""

import asyncio
import contextlib
import errno
import socket
import ssl
from collections.abc import Callable

from router.fleet.notices import Notices
from router.tasks import cancel_all

BACKLOG = 4096
ACCEPTS_PER_TURN = 64
PAUSE_S = 0.1


class Acceptor:
    def __init__(
        self,
        host: str,
        port: int,
        new_protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
        handshake_s: float,
    ) -> None:
        """Listens on each of the host's addresses. Raises OSError."""
        self._sockets = _listen(host, port)
        self.port: int = self._sockets[0].getsockname()[1]
        self._loop = asyncio.get_running_loop()
        self._new_protocol = new_protocol
        self._tls = tls
        self._handshake_s = handshake_s if tls else None
        self._notices = Notices(f"Port {self.port}")
        self._opening: set[asyncio.Task[object]] = set()
        self._resume()

    def close(self) -> None:
        """Connections that have been accepted go on."""
        self._pause()
        while self._sockets:
            self._sockets.pop().close()

    async def abandon_handshakes(self) -> None:
        await asyncio.sleep(0)  # a task that has yet to start would not close its socket
        await cancel_all(self._opening)

    def _resume(self) -> None:
        for listening in self._sockets:
            self._loop.add_reader(listening.fileno(), self._accept, listening)

    def _pause(self) -> None:
        for listening in self._sockets:
            self._loop.remove_reader(listening.fileno())

    def _accept(self, listening: socket.socket) -> None:
        for _ in range(ACCEPTS_PER_TURN):
            try:
                accepted, _ = listening.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                problem = f"cannot accept connections ({error.strerror}): raise ulimit -n."
                self._notices.warn("accept", problem)
                self._pause()
                self._loop.call_later(PAUSE_S, self._resume)
                return
            task = self._loop.create_task(self._open(accepted))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _open(self, accepted: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(
                self._new_protocol, accepted, ssl=self._tls, ssl_handshake_timeout=self._handshake_s
            )
        except OSError:  # the client left, or does not speak TLS
            accepted.close()


def _listen(host: str, port: int) -> list[socket.socket]:
    found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    sockets: list[socket.socket] = []
    unavailable: OSError | None = None
    with contextlib.ExitStack() as on_failure:
        for family, address in dict.fromkeys((one[0], one[4]) for one in found):
            try:
                listening = socket.create_server(address, family=family, backlog=BACKLOG)
            except OSError as error:
                # `localhost` may name ::1 on a machine without IPv6.
                if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                    raise
                unavailable = error
                continue
            sockets.append(on_failure.enter_context(listening))
            listening.setblocking(False)
        if unavailable and not sockets:
            raise unavailable
        on_failure.pop_all()
    return sockets
