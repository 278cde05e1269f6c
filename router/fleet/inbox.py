"""Reads event sockets in slices of time, so that neither events nor requests starve the other."""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator
from time import monotonic

import zmq
import zmq.asyncio

# How long a flood of events may keep requests waiting, unless they fill the loop themselves.
MIN_SLICE_S = 0.001
# And how long when they do: streams and probes wait as well.
MAX_SLICE_S = 0.1
# A request takes several turns of the loop, and would meet a slice in each.
TURNS_BETWEEN_SLICES = 6
# libzmq takes this option in any build, but names it in its draft API alone.
ZERO_COPY_RECV = 10
# Each rank takes four, so ZeroMQ's own limit of 1,023 would end at 255 ranks.
MAX_SOCKETS = 32_768

_behind: set[object] = set()  # the sockets that are between two slices


def event_context() -> zmq.asyncio.Context:
    """With zero copy, each queued message pins an 18 kB buffer, which malloc then keeps."""
    context = zmq.asyncio.Context()
    context.set(ZERO_COPY_RECV, 0)
    context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)
    return context


def open_socket(context: zmq.asyncio.Context, kind: int, endpoint: str) -> zmq.asyncio.Socket:
    socket = context.socket(kind)
    socket.linger, socket.ipv6 = 0, "[" in endpoint
    # Engines send no heartbeat, and a host that loses power does not close its connections.
    socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 5
    socket.tcp_keepalive_intvl, socket.tcp_keepalive_cnt = 2, 3
    return socket


async def messages(
    socket: zmq.asyncio.Socket, silence_s: float | None
) -> AsyncGenerator[list[bytes], None]:
    """Ends after a silence. Reads what has queued up directly, as a future each costs too much."""
    direct: zmq.Socket[bytes] = zmq.Socket.shadow(socket.underlying)
    while True:
        slice_s = MIN_SLICE_S
        with contextlib.suppress(zmq.Again):
            while True:
                pause_at = monotonic() + slice_s
                while monotonic() < pause_at:
                    yield direct.recv_multipart(zmq.NOBLOCK)
                slice_s = await _give_way(socket)
        try:
            await _signalled(direct.fileno(), silence_s)
        except TimeoutError:
            return


async def _signalled(descriptor: int, timeout_s: float | None) -> None:
    """For a socket that has just been found empty. It takes a fraction of pyzmq's `poll`."""
    loop, signal = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, signal.set)
    try:
        async with asyncio.timeout(timeout_s):
            await signal.wait()
    finally:
        loop.remove_reader(descriptor)


async def _give_way(socket: object) -> float:
    """Returns the length of the next slice.

    Turns are long in a saturated router, and fixed slices would leave its index ever further
    behind. So the sockets that are behind share up to half of the time, and the longer the turns,
    the fewer they wait for. One stall is no saturation, which is why the shortest turn counts.
    """
    _behind.add(socket)
    try:
        earned_s, shortest_s = 0.0, math.inf
        for turns in range(1, TURNS_BETWEEN_SLICES + 1):
            started = monotonic()
            await asyncio.sleep(0)
            shortest_s = min(shortest_s, monotonic() - started)
            earned_s = shortest_s * turns / 2
            if turns > 1 and earned_s >= MAX_SLICE_S:
                break
        return max(MIN_SLICE_S, min(earned_s, MAX_SLICE_S) / len(_behind))
    finally:
        _behind.remove(socket)
