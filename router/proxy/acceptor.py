"""Accepts connections while there is room, and in batches.

uvloop's own server would take every one that comes, and only one in each turn of a busy loop.
"""

import asyncio
import contextlib
import errno
import resource
import socket
from collections.abc import Callable

from router.log import Warnings

BACKLOG = 4096
ACCEPTS_PER_TURN = 64
PAUSE_S = 0.1

Take = Callable[[socket.socket], socket.socket]


class Acceptor:
    def __init__(
        self,
        sources: list[socket.socket],
        take: Take,
        make_room: Callable[[], bool],
        serve: Callable[[socket.socket], None],
    ) -> None:
        """Takes over `sources`, from which `take` gets a connection."""
        self._sockets = sources
        self._take = take
        self._loop = asyncio.get_running_loop()
        self._make_room = make_room
        self._serve = serve
        self._warnings = Warnings("The router")
        self._resume()

    def close(self) -> None:
        """Connections that have been accepted go on."""
        self._pause()
        while self._sockets:
            self._sockets.pop().close()

    def _resume(self) -> None:
        for listening in self._sockets:
            self._loop.add_reader(listening.fileno(), self._accept, listening)

    def _pause(self) -> None:
        for listening in self._sockets:
            self._loop.remove_reader(listening.fileno())

    def _accept(self, listening: socket.socket) -> None:
        try:
            for _ in range(ACCEPTS_PER_TURN):
                if not self._make_room():
                    break
                self._serve(self._take(listening))
            else:
                return
        except (BlockingIOError, ConnectionError):
            self._warnings.clear()
            return
        except OSError as error:
            problem = f"cannot accept connections ({error.strerror}): raise ulimit -n."
            self._warnings.warn("accept", problem)
        self._pause()  # newcomers wait in the kernel's backlog
        self._loop.call_later(PAUSE_S, self._resume)


def descriptor_limit() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 1 << 20 if limit == resource.RLIM_INFINITY else limit


def accept(listening: socket.socket) -> socket.socket:
    return listening.accept()[0]


def listen(host: str, port: int) -> list[socket.socket]:
    """On each of the host's addresses. Raises OSError."""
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
            listening.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # for its connections
        if unavailable and not sockets:
            raise unavailable
        on_failure.pop_all()
    return sockets
