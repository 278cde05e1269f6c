"""Says when a draining backend may be stopped."""

import asyncio
import time
from typing import NamedTuple

from router.fleet.backend import Backend
from router.policy.dispatcher import Dispatcher
from router.settings import LimitSettings


class Remainder(NamedTuple):
    """What a draining backend still has."""

    open_requests: int
    open_pulls: int
    unmoved_tokens: int


class Drains:
    def __init__(self, dispatcher: Dispatcher, limits: LimitSettings, poll_s: float) -> None:
        self._dispatcher = dispatcher
        self._limits = limits
        self.poll_s = poll_s

    def remainder(self, backend: Backend) -> Remainder:
        ranks, now = backend.ranks.values(), time.monotonic()
        sources = [rank for rank in ranks if rank.is_draining]  # the others are down
        return Remainder(
            sum(rank.in_flight for rank in ranks),
            sum(rank.pulls_served for rank in sources),
            sum(self._dispatcher.unmoved_tokens(rank, now) for rank in sources),
        )

    def may_stop(self, backend: Backend) -> bool:
        left, waited_s = self.remainder(backend), time.monotonic() - backend.draining_since
        if left.open_requests and waited_s < self._limits.drain_s:
            return False
        return waited_s >= self._limits.handover_s or not (left.open_pulls or left.unmoved_tokens)

    async def wait(self, backend: Backend) -> Remainder | None:
        """Returns when it may be stopped, or with None when it is back in service."""
        while backend.drains:
            if self.may_stop(backend):
                return self.remainder(backend)
            await asyncio.sleep(self.poll_s)
        return None
