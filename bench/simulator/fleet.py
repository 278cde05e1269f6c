"""The event loop: requests reach a router, which sends them to engines and hears back late."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

from bench.simulator.engine import Call, Change, Engine
from bench.simulator.traffic import Replay
from router.tools.engine.scheduler import Limits

# Assumed: the hop to an engine and its frontend, and the trip of a batch of KV events.
DISPATCH_DELAY_S = 0.002
EVENT_DELAY_S = 0.005


class Gauges(NamedTuple):
    running: int
    waiting: int
    kv_usage: float


class Router:
    """All that a routing rule can see and do. It never sees an engine or a reply's length."""

    scrape_interval_s = math.inf
    wake_at: float | None = None

    def __init__(self, backends: int, limits: Limits, random: Random) -> None:
        self.backends = range(backends)
        self.limits = limits
        self.random = random

    def route(self, call: Call, now: float) -> int | None:
        """None holds the call, until `release` gives it."""
        raise NotImplementedError

    def release(self, now: float) -> Sequence[tuple[Call, int]]:
        return ()

    def first_token(self, call: Call, now: float) -> None: ...

    def finish(self, call: Call, now: float) -> None: ...

    def cache_changed(self, backend: int, changes: list[Change], now: float) -> None: ...

    def scraped(self, gauges: list[Gauges], now: float) -> None: ...


class Fleet:
    def __init__(self, router: Router, replay: Replay, slowdowns: Sequence[float] = ()) -> None:
        self._router = router
        self._replay = replay
        self._engines = [
            Engine(router.limits, slowdown) for slowdown in slowdowns or [1] * len(router.backends)
        ]
        self._agenda: list[tuple[float, int, Callable[[Any, float], None], Any]] = []
        self._order = itertools.count()
        self._changes: deque[tuple[float, int, list[Change]]] = deque()
        self._calls: list[Call] = []
        self._unfinished = len(replay.arrivals_s)
        self._held = 0
        self._alarm_at: float | None = None

    def run(self) -> list[Call]:
        """Returns every call, in order of arrival, once all have finished."""
        self._plan(self._replay.arrivals_s[0], self._arrive)
        if self._router.scrape_interval_s < math.inf:
            self._plan(0, self._scrape)
        agenda, changes = self._agenda, self._changes
        while agenda:
            now, _, action, subject = heapq.heappop(agenda)
            while changes and changes[0][0] <= now:
                at, backend, batch = changes.popleft()
                self._router.cache_changed(backend, batch, at)
            action(subject, now)
        return self._calls

    def _plan(self, at: float, action: Callable[[Any, float], None], subject: Any = None) -> None:
        heapq.heappush(self._agenda, (at, next(self._order), action, subject))

    def _arrive(self, _: None, now: float) -> None:
        job, ticket = self._replay.take()
        call = Call.of(job, now, ticket)
        self._calls.append(call)
        backend = self._router.route(call, now)
        if backend is None:
            self._held += 1
            self._set_alarm()
        else:
            self._send(call, backend, now)
        if len(self._calls) < len(self._replay.arrivals_s):
            self._plan(self._replay.arrivals_s[len(self._calls)], self._arrive)

    def _send(self, call: Call, backend: int, now: float) -> None:
        call.backend = backend
        self._plan(now + DISPATCH_DELAY_S, self._deliver, call)

    def _deliver(self, call: Call, now: float) -> None:
        engine = self._engines[call.backend]
        ends_at = engine.ends_at
        engine.accept(call, now)
        if ends_at is None:
            engine.begin(now)
        if engine.ends_at is not None and engine.ends_at != ends_at:
            self._plan(engine.ends_at, self._end_step, call.backend)

    def _end_step(self, backend: int, now: float) -> None:
        engine = self._engines[backend]
        if engine.ends_at != now:
            return  # an arrival cut this run of passes short
        started, finished, changes = engine.end(now)
        if changes:
            self._changes.append((now + EVENT_DELAY_S, backend, changes))
        for call in started:
            self._router.first_token(call, now)
        for call in finished:
            self._router.finish(call, now)
            self._replay.release(call.ticket)
            self._unfinished -= 1
        if engine.busy:
            engine.begin(now)
            self._plan(engine.ends_at or now, self._end_step, backend)
        if self._held and (started or finished):
            self._release(now)

    def _scrape(self, _: None, now: float) -> None:
        gauges = [Gauges(one.batch_size, one.left_waiting, one.pool.usage) for one in self._engines]
        self._router.scraped(gauges, now)
        if self._held:
            self._release(now)
        if self._unfinished:
            self._plan(now + self._router.scrape_interval_s, self._scrape)

    def _release(self, now: float) -> None:
        for call, backend in self._router.release(now):
            self._held -= 1
            self._send(call, backend, now)
        self._set_alarm()

    def _set_alarm(self) -> None:
        wake_at = self._router.wake_at
        if wake_at is not None and wake_at != self._alarm_at:
            self._alarm_at = wake_at
            self._plan(wake_at, self._wake)

    def _wake(self, _: None, now: float) -> None:
        if now == self._router.wake_at:
            self._release(now)
