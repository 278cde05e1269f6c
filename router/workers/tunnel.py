"""Passes a WebSocket session's bytes to the main process, whose messages choose its engine."""

import asyncio
import socket
from typing import cast

from router.protocol.errors import ApiError
from router.proxy.exchange import Exchange
from router.workers.link import hand_over


class _End(asyncio.Protocol):
    """Writes what it reads to the other."""

    other: "_End"

    def __init__(self, lost: asyncio.Event) -> None:
        self._lost = lost

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if not self._lost.is_set():
            self.other.transport.write(data)

    def pause_writing(self) -> None:
        if not self._lost.is_set():
            self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        if not self._lost.is_set():
            self.other.transport.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost.set()


async def tunnel(client: Exchange, channel: socket.socket) -> None:
    """Until either side closes. Raises ApiError."""
    lost = asyncio.Event()
    near, far = _End(lost), _End(lost)
    near.other, far.other = far, near
    try:
        ours, theirs = socket.socketpair()
        with theirs:
            hand_over(channel, theirs)
    except OSError:
        message = "The router has too many connections. Try again shortly."
        raise ApiError(429, "too_many_connections", message).with_header("Retry-After", 1) from None
    await asyncio.get_running_loop().connect_accepted_socket(lambda: far, ours)
    try:
        client.connection.switch(client, near)
        await lost.wait()
    finally:
        far.transport.close()
