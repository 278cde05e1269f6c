"""Drives the dispatcher from the event loop: a held request waits here for its booking."""

import asyncio
import time

from router.admin.stats import Stats
from router.policy.booking import Booking
from router.policy.demand import Demand
from router.policy.dispatcher import Dispatcher, QueueFullError
from router.policy.target import EngineReport, Target
from router.protocol.errors import ApiError


class Binder:
    def __init__(self, dispatcher: Dispatcher, stats: Stats) -> None:
        self._dispatcher = dispatcher
        self._stats = stats
        self._held: dict[Demand, asyncio.Future[Booking | None]] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def bind(self, demand: Demand, now: float) -> Booking | None:
        """None if every candidate went away while it was held. Raises ApiError."""
        try:
            if booking := self._dispatcher.submit(demand, now):
                return booking
        except QueueFullError as full:
            error = ApiError(429, "queue_full", "Every backend is busy, and the queue is full.")
            raise error.with_header("Retry-After", full.retry_after_s) from None
        bound: asyncio.Future[Booking | None] = asyncio.get_running_loop().create_future()
        self._held[demand] = bound
        self._set_timer()
        try:
            # Shielded, so that a booking made as the client leaves is still ours to close.
            return await asyncio.shield(bound)
        except asyncio.CancelledError:
            if self._held.pop(demand, None):
                self._dispatcher.withdraw(demand)
            elif booking := bound.result():
                booking.close(False, None, time.monotonic())
            self.look_again()
            raise
        finally:
            self._stats.held_s.observe(time.monotonic() - now)

    def report(self, target: Target, report: EngineReport) -> None:
        self._dispatcher.report(target, report, time.monotonic())
        self.look_again()

    def look_again(self) -> None:
        """Call it whenever a backend may have made room."""
        if self._held:
            for demand, booking in self._dispatcher.release(time.monotonic()):
                self._held.pop(demand).set_result(booking)
            self._set_timer()

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._held:
            now = time.monotonic()
            # At the latest in a second: backends that have gone send no reports.
            wait_s = min(1.0, (self._dispatcher.wake_at or now + 1.0) - now)
            self._timer = asyncio.get_running_loop().call_later(max(0.001, wait_s), self.look_again)
