"""Sends the one-token requests that warm a new engine, and move a draining one's conversations."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import cast

from cachetools import TTLCache

from router.fleet.backend import Rank
from router.fleet.completions import Completions, prefill_request
from router.fleet.fleet import Fleet
from router.fleet.pulls import Pairs
from router.policy.booking import Booking
from router.policy.dispatcher import Dispatcher
from router.policy.prefixes import MAX_AGE_S
from router.protocol.replies import Usage, UsageScanner
from router.routing.pulls import STALL_FACTOR
from router.tasks import cancel_all

WAYS = ("pull", "prefill")


class Warmer:
    def __init__(
        self,
        fleet: Fleet,
        dispatcher: Dispatcher,
        completions: Completions,
        pairs: Pairs,
        made_room: Callable[[], None],
        tokens: Counter[str],
        patience_s: float,
    ) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._completions = completions
        self._pairs = pairs
        self._made_room = made_room
        self._tokens = tokens
        self._patience_s = patience_s
        self._tasks: set[asyncio.Task[None]] = set()
        # The group and key of each engine that checks keys, for as long as its prompts are kept.
        self._keys: TTLCache[Hashable, tuple[Hashable, str]] = TTLCache(math.inf, MAX_AGE_S)

    async def close(self) -> None:
        await cancel_all(self._tasks)

    def advance(self) -> None:
        for one in self._fleet.keyed:
            if one.authorization:
                self._keys[one.url, one.restarts] = one.group, one.authorization
        ranks = [
            rank
            for rank in self._fleet.ranks
            if (rank.is_up or rank.is_draining) and rank.backend.role == "combined"
        ]
        for booking in self._dispatcher.warm(ranks, time.monotonic()):
            self._tasks.add(task := asyncio.create_task(self._run(booking)))
            task.add_done_callback(self._tasks.discard)

    async def _run(self, booking: Booking) -> None:
        usage = None
        try:
            if self._is_allowed(booking):
                with contextlib.suppress(OSError):
                    usage = await self._send(booking)
        finally:
            booking.close(usage is not None, usage, time.monotonic())
            self._made_room()

    def _is_allowed(self, booking: Booking) -> bool:
        rank, adapter = cast(Rank, booking.target), booking.forecast.prompt.layout.adapter
        keys = {key for group, key in self._keys.values() if group == rank.group}
        # Engines with other keys have other callers, who could tell a prompt by its hit.
        if keys - {rank.backend.authorization}:
            return False
        if not adapter:
            return True
        has_slot = len(rank.slots.loaded(time.monotonic()) | {adapter}) <= rank.slots.limit
        return has_slot and self._fleet.routes[adapter].has_equal_weights

    async def _send(self, booking: Booking) -> Usage | None:
        """Raises OSError."""
        rank, source = cast(Rank, booking.target), cast(Rank | None, booking.source)
        forecast = booking.forecast
        request = prefill_request(forecast.prompt.layout)
        if source and source.kv_source:
            request |= rank.backend.engine.pull_fields(*source.kv_source)
        timeout_s = 2 * self._patience_s + STALL_FACTOR * booking.first_token_s
        try:
            status, reply = await self._completions.send(rank, request, timeout_s)
        except TimeoutError:
            if source and rank.figures.deferred != 0:
                self._pairs.note_stall(rank, source)
            raise
        scanner = UsageScanner()
        scanner.feed(reply)
        if status != 200 or not (usage := scanner.usage()):
            return None
        if forecast.check(usage, parallel=False) == "pull" and source:
            self._pairs.distrust(rank, source)
        hit = forecast.hit
        cached = hit.tokens if usage.cached_tokens is None else usage.cached_tokens
        self._tokens["pull"] += max(0, hit.pulled_tokens - max(0, hit.tokens - cached))
        self._tokens["prefill"] += usage.prompt_tokens - cached
        return usage
