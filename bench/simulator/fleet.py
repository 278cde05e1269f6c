"""The event loop: requests reach a router, which sends them to engines and hears back late."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

from bench.simulator.engine import Call, Change, Engine, Transfer
from bench.simulator.jobs import Job
from bench.simulator.tier import Tier
from bench.simulator.traffic import Replay
from router.tools.engine.scheduler import Limits

# Assumed: the hop to an engine and its frontend, and the trip of a batch of KV events.
DISPATCH_DELAY_S = 0.002
EVENT_DELAY_S = 0.005


class Gauges(NamedTuple):
    running: int
    waiting: int
    kv_usage: float
    deferred: int = 0  # of the waiting
    hit_tokens: int = 0  # ever
    missed_tokens: int = 0


class Router:
    """All that a routing rule can see and do. It never sees an engine or a reply's length."""

    scrape_interval_s = warm_interval_s = math.inf
    drains = False  # it still hears of an engine that has been replaced
    pool: Tier | None = None  # only for the bound: one tier for all engines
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

    def source_of(self, call: Call) -> int | None:
        return None

    def warm(self, now: float) -> Sequence[tuple[Call, int]]:
        return ()

    def preloaded(self, job: Job, backend: int, now: float) -> None:
        """Before the run: as if it had sent the job there."""

    def replaced(self, backend: int, now: float) -> None: ...

    def first_token(self, call: Call, now: float) -> None: ...

    def finish(self, call: Call, now: float) -> None: ...

    def cache_changed(self, backend: int, changes: list[Change], now: float) -> None: ...

    def scraped(self, gauges: list[Gauges], now: float) -> None: ...


class Fleet:
    """An engine that is replaced takes a further number, and finishes its work."""

    def __init__(
        self,
        router: Router,
        replay: Replay,
        slowdowns: Sequence[float] = (),
        tier_blocks: int = 0,
        replacements: Sequence[tuple[float, int]] = (),  # when, and which backend
    ) -> None:
        self._router = router
        self._replay = replay
        self._tier_blocks = tier_blocks
        self._engines = [
            self._new_engine(number, slowdown)
            for number, slowdown in enumerate(slowdowns or [1] * len(router.backends))
        ]
        self._agenda: list[tuple[float, int, Callable[[Any, float], None], Any]] = []
        self._order = itertools.count()
        self._changes: deque[tuple[float, Engine, list[Change]]] = deque()
        self._calls: list[Call] = []
        self._open: dict[Job, Call | None] = {}  # each with the call that waits for its reply
        self._unfinished = len(replay.arrivals_s)
        self._held = 0
        self._alarm_at: float | None = None
        for at, backend in replacements:
            self._plan(at, self._replace, backend)

    def run(self) -> list[Call]:
        """Returns every call, in order of arrival, once all have finished."""
        for (at, job), engine in zip(self._replay.past, itertools.cycle(self._engines)):
            if self._agenda or not self._router.drains:  # which needs them only for replacements
                self._router.preloaded(job, engine.number, at)
            self._router.cache_changed(engine.number, engine.preload(job), at)
        self._plan(self._replay.arrivals_s[0], self._arrive)
        if self._router.scrape_interval_s < math.inf:
            self._plan(0, self._scrape)
        if self._router.warm_interval_s < math.inf:
            self._plan(0, self._warm)
        agenda, changes = self._agenda, self._changes
        while agenda:
            now, _, action, subject = heapq.heappop(agenda)
            while changes and changes[0][0] <= now:
                at, engine, batch = changes.popleft()
                if self._is_heard(engine):
                    self._router.cache_changed(engine.number, batch, at)
            action(subject, now)
        return self._calls

    def _new_engine(self, number: int, slowdown: float) -> Engine:
        tier = self._router.pool or (Tier(self._tier_blocks) if self._tier_blocks else None)
        return Engine(self._router.limits, number, slowdown, tier)

    def _is_heard(self, engine: Engine) -> bool:
        return self._router.drains or engine.number in self._router.backends

    def _plan(self, at: float, action: Callable[[Any, float], None], subject: Any = None) -> None:
        heapq.heappush(self._agenda, (at, next(self._order), action, subject))

    def _arrive(self, _: None, now: float) -> None:
        job, ticket = self._replay.take()
        call = Call.of(job, now, ticket)
        self._calls.append(call)
        self._open[job] = None
        if (last := self._replay.follows.get(job)) and last in self._open:
            self._open[last] = call
        else:
            self._route(call, now)
        if len(self._calls) < len(self._replay.arrivals_s):
            self._plan(self._replay.arrivals_s[len(self._calls)], self._arrive)

    def _route(self, call: Call, now: float) -> None:
        call.sent_at = now
        backend = self._router.route(call, now)
        if backend is None:
            self._held += 1
            self._set_alarm()
        else:
            self._send(call, backend, now)

    def _send(self, call: Call, backend: int, now: float) -> None:
        call.engine = self._engines[backend]
        if (source := self._router.source_of(call)) is not None:
            call.source = self._engines[source]
        self._plan(now + DISPATCH_DELAY_S, self._deliver, call)

    def _deliver(self, call: Call, now: float) -> None:
        ends_at = call.engine.ends_at
        call.engine.accept(call, now)
        self._go_on(call.engine, ends_at, now)

    def _go_on(self, engine: Engine, planned_end: float | None, now: float) -> None:
        if planned_end is None and engine.busy:
            engine.begin(now)
            for transfer in engine.transfers:
                self._plan(next(transfer), self._transfer, (engine, transfer))
            engine.transfers.clear()
        if engine.ends_at is not None and engine.ends_at != planned_end:
            self._plan(engine.ends_at, self._end_step, engine)

    def _transfer(self, subject: tuple[Engine, Transfer], now: float) -> None:
        engine, transfer = subject
        try:
            self._plan(transfer.send(now), self._transfer, subject)
        except StopIteration:
            ends_at = engine.ends_at
            engine.interrupt(now)
            self._go_on(engine, ends_at, now)

    def _end_step(self, engine: Engine, now: float) -> None:
        if engine.ends_at != now:
            return  # an arrival cut this run of passes short
        started, finished, changes = engine.end(now)
        if changes:
            self._changes.append((now + EVENT_DELAY_S, engine, changes))
        if self._is_heard(engine):
            for call in started:
                self._router.first_token(call, now)
            for call in finished:
                self._router.finish(call, now)
        for call in finished:
            if not call.is_warming:
                self._replay.release(call.ticket)
                self._unfinished -= 1
                if follower := self._open.pop(call.job):
                    self._plan(now, self._route, follower)
        self._go_on(engine, None, now)
        if self._held and (started or finished):
            self._release(now)

    def _replace(self, backend: int, now: float) -> None:
        old = self._engines[backend]
        old.number = len(self._engines)
        self._engines.append(old)
        self._engines[backend] = self._new_engine(backend, old.slowdown)
        self._router.replaced(backend, now)

    def _warm(self, _: None, now: float) -> None:
        if self._unfinished:
            for call, backend in self._router.warm(now):
                self._send(call, backend, now)
            self._plan(now + self._router.warm_interval_s, self._warm)

    def _scrape(self, _: None, now: float) -> None:
        engines = filter(self._is_heard, self._engines)
        gauges = [
            Gauges(
                x.batch_size,
                x.left_waiting,
                x.pool.usage,
                x.deferred,
                x.hit_tokens,
                x.missed_tokens,
            )
            for x in engines
        ]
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
