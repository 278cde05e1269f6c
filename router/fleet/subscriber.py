"""Feeds one engine's ZeroMQ event stream, and its replays, into that engine's cache."""

import asyncio
import contextlib
import math
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass

import zmq
import zmq.asyncio

from router.cache.backend import BackendCache
from router.cache.cursor import EventCursor
from router.fleet.inbox import messages
from router.fleet.notices import log
from router.protocol.events import batch_time, decode_batch
from router.protocol.status import EventSource

REPLAY_SILENCE_S = 3.0
# The loss of a last batch shows no gap, so a stream that falls silent is checked by replay.
FIRST_CHECK_S, LATER_CHECKS_S = 1.0, 10.0
END_OF_REPLAY = b"\xff" * 8


@dataclass(slots=True)
class StreamCounts:
    batches: int = 0
    gaps: int = 0
    lost_batches: int = 0
    restarts: int = 0
    lag_s: float = 0.0


class Subscriber:
    def __init__(
        self,
        context: zmq.asyncio.Context,
        source: EventSource,
        cache: BackendCache,
        counts: StreamCounts,
        on_restart: Callable[[], None],
    ) -> None:
        self.source = source
        self.state = "connecting"
        self.connected_at = math.inf
        self.caught_up = asyncio.Event()
        self._context = context
        self._cache = cache
        self._counts = counts
        self._on_restart = on_restart
        self._task = asyncio.create_task(self._run())

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _run(self) -> None:
        while True:
            try:
                await self._follow_one_publisher()
            except* zmq.ZMQError:
                await asyncio.sleep(REPLAY_SILENCE_S)  # the backend warns of an unusable address
            except* Exception as error:
                log.error("Starting the events of %s over", self.source.endpoint, exc_info=error)
                await asyncio.sleep(REPLAY_SILENCE_S)

    async def _follow_one_publisher(self) -> None:
        """Each connection gets a new socket, so that none of the last one's events come through."""
        with self._socket(zmq.SUB, self.source.endpoint) as live:
            watched = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
            with live.get_monitor_socket(watched, f"inproc://{uuid.uuid4()}") as monitor:
                try:
                    live.subscribe(self.source.topic)
                    live.connect(self.source.endpoint)
                    await _wait_for(monitor, zmq.EVENT_HANDSHAKE_SUCCEEDED)
                    await self._follow(live, monitor)
                finally:
                    live.disable_monitor()
        self._counts.restarts += 1
        self._on_restart()

    async def _follow(self, live: zmq.asyncio.Socket, monitor: zmq.asyncio.Socket) -> None:
        can_replay = bool(self.source.replay_endpoint)
        self._cache.reset()
        self._cache.has_events = True
        if not can_replay:
            self._cache.note_missed_events()
        self.connected_at = time.monotonic()
        cursor = EventCursor(self, can_replay)
        woken = asyncio.Event()
        self._set_state("replaying" if can_replay else "live")
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._read_live(live, cursor, woken))]
                if can_replay:
                    tasks.append(group.create_task(self._replay_when_due(cursor, woken)))
                await _wait_for(monitor, zmq.EVENT_DISCONNECTED)
                for task in tasks:
                    task.cancel()
        finally:
            self._cache.reset()
            self._cache.has_events = False
            self.connected_at = math.inf
            self._set_state("connecting")

    def _set_state(self, state: str) -> None:
        self.state = state
        if state == "live":
            self.caught_up.set()
        else:
            self.caught_up.clear()

    async def _read_live(
        self, live: zmq.asyncio.Socket, cursor: EventCursor, woken: asyncio.Event
    ) -> None:
        async for frames in messages(live, None):
            if len(frames) != 3 or len(frames[1]) != 8:
                self._cache.skipped["corrupt"] += 1
                continue
            sequence = int.from_bytes(frames[1])
            cursor.on_live(sequence, frames[2])
            if not sequence:
                self._cache.note_first_batch()
            if made_at := batch_time(frames[2]):
                self._counts.lag_s = max(0.0, time.time() - made_at)
            if cursor.wants_replay:
                woken.set()

    async def _replay_when_due(self, cursor: EventCursor, woken: asyncio.Event) -> None:
        while True:
            woken.clear()
            await self._replay(cursor)
            if cursor.wants_replay:
                continue
            self._set_state("live")
            checked = seen = self._counts.batches
            silent_s = 0.0
            while not cursor.wants_replay:
                woken.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(FIRST_CHECK_S):
                        await woken.wait()
                silent_s = silent_s + FIRST_CHECK_S if seen == self._counts.batches else 0.0
                seen = self._counts.batches
                expects_more = seen != checked or self._cache.claims
                if silent_s >= (FIRST_CHECK_S if expects_more else LATER_CHECKS_S):
                    break
            if cursor.wants_replay:
                self._set_state("replaying")

    async def _replay(self, cursor: EventCursor) -> None:
        """A new socket each time, so that the rest of an abandoned replay goes nowhere."""
        endpoint = self.source.replay_endpoint or ""
        start = cursor.begin_replay()
        complete, batches = False, self._counts.batches
        with contextlib.suppress(zmq.ZMQError), self._socket(zmq.DEALER, endpoint) as dealer:
            dealer.connect(endpoint)
            await dealer.send_multipart([b"", start.to_bytes(8)])
            async with contextlib.aclosing(messages(dealer, REPLAY_SILENCE_S)) as replies:
                # Older engines send no topic frame.
                async for frames in replies:
                    if len(frames) < 3 or len(frames[-2]) != 8:
                        break
                    complete = frames[-2] == END_OF_REPLAY
                    if not start and not any(frames[-2]):
                        self._cache.note_first_batch()  # an earlier replay may have failed
                    if complete or not cursor.on_replayed(int.from_bytes(frames[-2]), frames[-1]):
                        break
        if not complete and not start and self._counts.batches == batches:
            self._cache.note_missed_events()
        cursor.end_replay(complete)

    def _socket(self, kind: int, endpoint: str) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        socket.linger = 0
        socket.ipv6 = "[" in endpoint
        # Engines send no heartbeat, and a host that loses power does not close its connections.
        socket.tcp_keepalive = 1
        socket.tcp_keepalive_idle = 5
        socket.tcp_keepalive_intvl = 2
        socket.tcp_keepalive_cnt = 3
        return socket

    def on_batch(self, payload: bytes) -> None:
        self._counts.batches += 1
        self._cache.apply(decode_batch(payload), time.monotonic())

    def on_gap(self) -> None:
        self._counts.gaps += 1

    def on_loss(self, batches: int) -> None:
        self._counts.lost_batches += batches
        self._cache.note_missed_events()

    def on_restart(self) -> None:
        self._counts.restarts += 1
        self._cache.reset()
        self._on_restart()


async def _wait_for(monitor: zmq.asyncio.Socket, event: int) -> None:
    while memoryview((await monitor.recv_multipart())[0])[:2].cast("H")[0] != event:
        pass
