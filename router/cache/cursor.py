"""Puts one publisher's event batches in order.

1. Batches are applied in sequence, each once. One that is early waits for those before it.
2. A gap is replayed where the engine offers that. A replay that breaks off is asked for again as
   long as it makes progress.
3. What cannot be replayed is lost, and the stream goes on after it. The index keeps its credit:
   counts are then lower bounds, and replies correct the rest.
4. A publisher that restarts numbers from 0 again and says nothing else. So a live number that goes
   backwards means a restart, unless a replay has just delivered the very same batch.
"""

from typing import Protocol

# What waits is applied in one go, so it is kept short. A replay brings back what does not fit.
MAX_WAITING_BATCHES = 1_000
MAX_WAITING_BYTES = 1 << 20
_REPLAY_BATCHES = 10_000


class BatchSink(Protocol):
    def on_batch(self, payload: bytes) -> None: ...
    def on_gap(self) -> None: ...
    def on_loss(self, batches: int) -> None: ...
    def on_restart(self) -> None: ...


class EventCursor:
    def __init__(self, sink: BatchSink, can_replay: bool) -> None:
        self._sink = sink
        self._can_replay = can_replay
        self._start_over()

    def _start_over(self) -> None:
        self._next = 0
        self._last_live: int | None = None
        self._waiting: dict[int, bytes] = {}
        self._waiting_bytes = 0
        self._replayed: dict[int, int] = {}  # digests of batches that the live stream may repeat
        self._replay_start: int | None = None
        self._replay_is_for_gap = False
        self.wants_replay = self._can_replay

    @property
    def has_gap(self) -> bool:
        return bool(self._waiting)

    def on_live(self, sequence: int, payload: bytes) -> None:
        if self._is_restart(sequence, payload):
            self._start_over()
            self._sink.on_restart()
        joining = self._last_live is None and not self._next
        follows = self._last_live == sequence - 1
        self._last_live = sequence
        if sequence == self._next:
            self._apply(payload)
        elif sequence > self._next:
            if not joining and not follows:
                self._sink.on_gap()
            self._waiting[sequence] = payload
            self._waiting_bytes += len(payload)
            self.wants_replay = self._can_replay
            if not self._can_replay:
                self._skip_to(sequence)
            while len(self._waiting) > 1 and (
                len(self._waiting) > MAX_WAITING_BATCHES or self._waiting_bytes > MAX_WAITING_BYTES
            ):
                self._waiting_bytes -= len(self._waiting.pop(next(iter(self._waiting))))

    def _is_restart(self, sequence: int, payload: bytes) -> bool:
        digest = self._replayed.pop(sequence, None)
        if self._last_live is not None and sequence <= self._last_live:
            return True
        if sequence >= self._next:
            return False
        if digest is None:
            return self._last_live != sequence - 1
        return digest != hash(payload)

    def begin_replay(self) -> int:
        """Returns the first number to ask for. May also be called to check on a silent stream."""
        self.wants_replay = False
        self._replay_start = self._next
        self._replay_is_for_gap = self.has_gap
        return self._next

    def on_replayed(self, sequence: int, payload: bytes) -> bool:
        """False if the rest of this replay is of no use."""
        if self._replay_start is None:
            return False
        self._replayed[sequence] = hash(payload)
        if len(self._replayed) > 2 * _REPLAY_BATCHES:
            self._replayed = dict(list(self._replayed.items())[-_REPLAY_BATCHES:])
        if sequence > self._next:
            if self._next > self._replay_start:
                return False  # this replay dropped a batch that the engine still has
            self._skip_to(sequence)
        if sequence == self._next:
            self._apply(payload)
        return True

    def end_replay(self, complete: bool) -> None:
        if self._replay_start is None:
            return
        progressed = self._next > self._replay_start
        self._replay_start = None
        if not progressed and self._replay_is_for_gap and self._waiting:
            self._skip_to(next(reversed(self._waiting)))
        self.wants_replay = self.has_gap or (progressed and not complete)

    def _skip_to(self, sequence: int) -> None:
        while self._next < sequence:
            resume = min(sequence, next(iter(self._waiting), sequence))
            self._sink.on_loss(resume - self._next)
            self._next = resume
            self._apply_waiting()

    def _apply(self, payload: bytes) -> None:
        self._next += 1
        self._sink.on_batch(payload)
        if self._waiting:
            self._apply_waiting()

    def _apply_waiting(self) -> None:
        while (payload := self._waiting.pop(self._next, None)) is not None:
            self._waiting_bytes -= len(payload)
            self._next += 1
            self._sink.on_batch(payload)
