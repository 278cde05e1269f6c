"""One client's connection: it passes bytes to aiohttp's protocol, and notes what the client does.

aiohttp has no limit on the time for headers, or on a client that stops reading.
"""

import asyncio
import contextlib
import fcntl
import functools
import socket
import ssl
import struct
import termios
import time
from collections.abc import Callable
from contextvars import ContextVar
from http import HTTPStatus
from typing import cast

from aiohttp import StreamReader

from router.protocol.errors import ApiError
from router.proxy.body import PROGRESS_BYTES

_LAST_WORDS_S = 0.05

# aiohttp's tasks for a connection inherit it.
current: ContextVar["Connection"] = ContextVar("connection")


class Connection(asyncio.Protocol):
    def __init__(
        self, http: asyncio.Protocol, everyone: set["Connection"], may_stay: Callable[[], bool]
    ) -> None:
        self.may_stay = may_stay  # asked as a reply's headers are written
        self.transport: asyncio.Transport | None = None
        self.active_at = time.monotonic()
        self.headers_since: float | None = self.active_at
        self.upload: StreamReader | None = None  # the body of the request being answered
        self.has_replied = False
        self._http = http
        self._everyone = everyone
        self._opening: asyncio.Task[object] | None = None
        self._received_bytes = 0
        self._unsent = (0, 0)
        self._unsent_since = 0.0

    def open(self, accepted: socket.socket, tls: ssl.SSLContext | None) -> None:
        self._everyone.add(self)
        self._opening = asyncio.create_task(
            asyncio.get_running_loop().connect_accepted_socket(lambda: self, accepted, ssl=tls)
        )
        self._opening.add_done_callback(functools.partial(self._opened, accepted))

    def _opened(self, accepted: socket.socket, opening: asyncio.Task[object]) -> None:
        self._opening = None
        if opening.cancelled() or opening.exception():  # the client left, or does not speak TLS
            accepted.close()
            self._everyone.discard(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        current.set(self)
        self._http.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self._received_bytes += len(data)
        if self.upload is None and self.headers_since is None:
            self.headers_since = self.active_at = time.monotonic()
        elif self._received_bytes >= PROGRESS_BYTES:
            self._received_bytes, self.active_at = 0, time.monotonic()
        self._http.data_received(data)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._unsent = (0, 0)
        self._http.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self.transport = None
        self._everyone.discard(self)
        self._http.connection_lost(exc)

    def idle_s(self, now: float) -> float:
        """For how long it has been the client's turn, with next to nothing sent."""
        is_our_turn = self.upload is not None and self.upload.is_eof()
        if is_our_turn or (self.transport and self.transport.get_write_buffer_size()):
            self.active_at = now
        return now - self.active_at

    def unread_s(self, now: float) -> float:
        """For how long the client has taken none of a reply that overflows the kernel's buffer."""
        ours = self.transport.get_write_buffer_size() if self.transport else 0
        unsent = (ours, self._queued_in_kernel() if ours else 0)
        if not ours or unsent != self._unsent:
            self._unsent, self._unsent_since = unsent, now
        return now - self._unsent_since

    def _queued_in_kernel(self) -> int:
        """Our own buffer moves only when a third of the kernel's, which is megabytes, is free."""
        assert self.transport
        with contextlib.suppress(OSError, ValueError, AttributeError):
            descriptor = self.transport.get_extra_info("socket").fileno()
            return int(struct.unpack("i", fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))[0])
        return 0

    def close(self, error: ApiError | None = None) -> None:
        """Frees the descriptor at once, whatever the client does."""
        self.headers_since = None
        if error and self.transport and not self.transport.is_closing():
            body = error.body("/")
            fields = {"Content-Type": "application/json", "Content-Length": len(body)}
            fields |= {"Connection": "close", **error.headers}
            head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
            status = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}"
            self.transport.write(f"{status}\r\n{head}\r\n".encode() + body)
        if self.transport:
            self.transport.close()
        asyncio.get_running_loop().call_later(_LAST_WORDS_S, self.abort)

    def abort(self) -> None:
        if self.transport:
            self.transport.abort()
        elif self._opening:
            self._opening.cancel()

    def reset(self) -> None:
        """The kernel drops what it has not sent, and the client gets an error."""
        if self.transport:
            with contextlib.suppress(OSError, AttributeError):  # it has just closed
                no_linger = (socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self.transport.get_extra_info("socket").setsockopt(*no_linger)
            self.transport.abort()
