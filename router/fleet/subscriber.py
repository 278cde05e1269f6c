"""Feeds one engine's ZeroMQ event stream, and its replays, into that engine's cache."""

import asyncio
import contextlib
import math
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import zmq
import zmq.asyncio

from router.cache.backend import BackendCache
from router.cache.cursor import EventCursor
from router.cache.events import Event
from router.engines.base import Engine, EventSource
from router.fleet.inbox import MIN_SLICE_S, messages, open_socket
from router.log import log

REPLAY_SILENCE_S = 3.0
# The loss of a last batch shows no gap, so a stream that falls silent is checked by replay.
FIRST_CHECK_S, LATER_CHECKS_S = 1.0, 10.0
END_OF_REPLAY = b"\xff" * 8
# A batch has an event for each block that a long prompt evicts or offloads.
EVENTS_AT_ONCE = 1024


@dataclass(slots=True)
class StreamStatus:
    state: str = "off"  # or "connecting", "replaying" or "live"
    is_live: asyncio.Event = field(default_factory=asyncio.Event)
    changed_at: float = 0.0
    connected_at: float = math.inf
    batches: int = 0
    gaps: int = 0
    lost_batches: int = 0
    restarts: int = 0
    lag_s: float = 0.0


class Subscriber:
    def __init__(
        self,
        context: zmq.asyncio.Context,
        engine: Engine,
        source: EventSource,
        cache: BackendCache,
        status: StreamStatus,
        note_batch: Callable[[bytes], None] = lambda payload: None,
    ) -> None:
        self.source = source
        self._context = context
        self._engine = engine
        self._cache = cache
        self._status = status
        self._note_batch = note_batch
        # What the cursor has put in order. One batch can end a gap that a thousand wait behind.
        self._due: deque[Callable[[], None]] = deque()

    async def run(self, on_restart: Callable[[], None]) -> None:
        self._on_restart = on_restart
        self._set_state("connecting")
        try:
            await self._follow_publishers()
        finally:
            self._set_state("off")

    async def _follow_publishers(self) -> None:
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
        with open_socket(self._context, zmq.SUB, self.source.endpoint) as live:
            watched = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
            with live.get_monitor_socket(watched, f"inproc://{uuid.uuid4()}") as monitor:
                try:
                    live.subscribe(self.source.topic)
                    live.connect(self.source.endpoint)
                    await _wait_for(monitor, zmq.EVENT_HANDSHAKE_SUCCEEDED)
                    await self._follow(live, monitor)
                finally:
                    live.disable_monitor()
        self._status.restarts += 1
        self._on_restart()

    async def _follow(self, live: zmq.asyncio.Socket, monitor: zmq.asyncio.Socket) -> None:
        can_replay = bool(self.source.replay_endpoint)
        self._cache.is_radix = self._engine.HAS_RADIX_CACHE
        self._cache.reset()
        self._cache.has_events = True
        if not can_replay:
            self._cache.note_missed_events()
        self._status.connected_at = time.monotonic()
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
            self._due.clear()
            self._cache.reset()
            self._cache.has_events = False
            self._status.connected_at = math.inf
            self._set_state("connecting")

    def _set_state(self, state: str) -> None:
        self._status.state, self._status.changed_at = state, time.monotonic()
        if state == "live":
            self._status.is_live.set()
        else:
            self._status.is_live.clear()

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
                self._due.append(self._cache.note_first_batch)
            await self._catch_up()
            if made_at := self._engine.batch_time(frames[2]):
                self._status.lag_s = max(0.0, time.time() - made_at)
            if cursor.wants_replay:
                woken.set()

    async def _replay_when_due(self, cursor: EventCursor, woken: asyncio.Event) -> None:
        while True:
            woken.clear()
            await self._replay(cursor)
            if cursor.wants_replay:
                continue
            self._set_state("live")
            checked = seen = self._status.batches
            silent_s = 0.0
            while not cursor.wants_replay:
                woken.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(FIRST_CHECK_S):
                        await woken.wait()
                silent_s = silent_s + FIRST_CHECK_S if seen == self._status.batches else 0.0
                seen = self._status.batches
                expects_more = seen != checked or self._cache.claims
                if silent_s >= (FIRST_CHECK_S if expects_more else LATER_CHECKS_S):
                    break
            if cursor.wants_replay:
                self._set_state("replaying")

    async def _replay(self, cursor: EventCursor) -> None:
        """A new socket each time, so that the rest of an abandoned replay goes nowhere."""
        endpoint = self.source.replay_endpoint or ""
        start = cursor.begin_replay()
        complete, batches = False, self._status.batches
        with (
            contextlib.suppress(zmq.ZMQError),
            open_socket(self._context, zmq.DEALER, endpoint) as dealer,
        ):
            dealer.connect(endpoint)
            await dealer.send_multipart([b"", start.to_bytes(8)])
            async with contextlib.aclosing(messages(dealer, REPLAY_SILENCE_S)) as replies:
                # Older engines send no topic frame.
                async for frames in replies:
                    if len(frames) < 3 or len(frames[-2]) != 8:
                        break
                    complete = frames[-2] == END_OF_REPLAY
                    if not start and not any(frames[-2]):
                        # An earlier replay may have failed.
                        self._due.append(self._cache.note_first_batch)
                    if complete or not cursor.on_replayed(int.from_bytes(frames[-2]), frames[-1]):
                        break
                    await self._catch_up()
        await self._catch_up()
        if not complete and not start and self._status.batches == batches:
            self._cache.note_missed_events()
        cursor.end_replay(complete)
        await self._catch_up()

    async def _catch_up(self) -> None:
        pause_at = time.monotonic() + MIN_SLICE_S
        while self._due:
            self._due.popleft()()
            if self._due and time.monotonic() > pause_at:
                await asyncio.sleep(0)
                pause_at = time.monotonic() + MIN_SLICE_S

    def on_batch(self, payload: bytes) -> None:
        self._due.append(partial(self._take_batch, payload))

    def _take_batch(self, payload: bytes) -> None:
        self._status.batches += 1
        self._note_batch(payload)
        events = self._engine.decode_batch(payload)
        # A long prompt's event takes as long to apply as to decode, so the loop may turn between.
        for start in reversed(range(0, len(events), EVENTS_AT_ONCE)):
            self._due.appendleft(partial(self._apply, events[start : start + EVENTS_AT_ONCE]))

    def _apply(self, events: Sequence[Event]) -> None:
        self._cache.apply(events, time.monotonic())

    def on_gap(self) -> None:
        self._status.gaps += 1

    def on_loss(self, batches: int) -> None:
        self._status.lost_batches += batches
        self._due.append(self._cache.note_missed_events)

    def on_restart(self) -> None:
        self._status.restarts += 1
        self._due.clear()
        self._cache.reset()
        self._on_restart()


async def _wait_for(monitor: zmq.asyncio.Socket, event: int) -> None:
    while memoryview((await monitor.recv_multipart())[0])[:2].cast("H")[0] != event:
        pass
