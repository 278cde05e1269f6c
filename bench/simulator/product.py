"""The product's own routing core, given what the proxy would give them."""

import operator
import sys
from array import array
from collections import deque
from collections.abc import Callable, Iterable
from random import Random
from typing import Any

from multidict import CIMultiDict

from bench.simulator.engine import Call, Change, Stored
from bench.simulator.fleet import Gauges, Router
from bench.simulator.jobs import Job
from bench.simulator.peers import LMetric
from bench.simulator.tier import Offloaded
from router.cache.backend import BackendCache
from router.cache.events import BlockRemoved, BlockStored, Event
from router.cache.forecast import Forecast
from router.cache.index import CacheIndex, Hit
from router.fleet.backend import Rank
from router.fleet.fleet import Fleet
from router.layout.resolver import Lookup
from router.policy.demand import Demand
from router.policy.dispatcher import Dispatcher
from router.policy.target import REPORT_INTERVAL_S, EngineReport, Target
from router.protocol.apis import CHAT
from router.protocol.prompt import TOKEN_BYTES, Layout, MediaItem, Prompt
from router.protocol.replies import Usage
from router.protocol.request import Caller, Request
from router.routing.core import Core
from router.routing.intake import Body, BodyMemory
from router.routing.job import Job as RoutedJob
from router.routing.job import Sender, Tenant
from router.routing.stats import Stats, Trace
from router.settings import BackendSettings, LimitSettings, Settings
from router.tools.engine.scheduler import Limits

ANYONE = Sender(Tenant("", None, Caller(0)), CIMultiDict())
PROBE_S = 2.0  # assumed: until a new engine's pairs are proven


class Indexed(Router):
    """Spells jobs as layouts and changes as KV events.

    A block's last token is its number, and its others are its parent's. So a prompt that ends
    inside a block is still the start of its next turn.
    """

    def __init__(self, backends: int, limits: Limits, random: Random) -> None:
        super().__init__(backends, limits, random)
        self.index = self.new_index()
        self.caches = [self.new_cache() for _ in self.backends]

    def new_index(self) -> CacheIndex:
        return CacheIndex()

    def new_cache(self) -> BackendCache:
        cache = self.index.add_backend()
        cache.has_events = True
        cache.capacity_blocks = self.limits.num_gpu_blocks
        cache.suggest_block_size(self.limits.block_size)
        return cache

    def prompt(self, job: Job) -> Prompt:
        media = tuple(MediaItem(item.identifier, item.offset, item.length) for item in job.media)
        return Prompt.whole(Layout(self._spell(job, 0, job.prompt_tokens), media))

    def blocks_of(self, layout: Layout) -> list[int]:
        size = self.limits.block_size
        return memoryview(layout.tokens).cast("I")[size - 1 :: size].tolist()

    def cache_changed(self, backend: int, changes: list[Change], now: float) -> None:
        events: list[Event] = []
        for change in changes:
            if isinstance(change, Stored):
                events.append(self._stored(*change))
            elif isinstance(change, Offloaded):
                events.append(BlockRemoved([*change.evicted], "CPU"))
                events.append(BlockStored([*change.stored], None, [], 0, medium="CPU"))
            else:
                events.append(BlockRemoved([*change]))
        self.caches[backend].apply(events, now)

    def _spell(self, job: Job, start: int, tokens: int) -> bytes:
        size = self.limits.block_size
        full, rest = divmod(tokens, size)
        numbers = [job.blocks[start - 1] if start else 0, *job.blocks[start : start + full]]
        counts = [size - 1, *[size] * (full - 1), rest + 1] if full else [rest]
        words = [number.to_bytes(TOKEN_BYTES, sys.byteorder) for number in numbers]
        return b"".join(map(operator.mul, words, counts))

    def _stored(self, job: Job, start: int, stop: int) -> BlockStored:
        size, parent = self.limits.block_size, job.blocks[start - 1] if start else None
        tokens: Any = array("I", self._spell(job, start, (stop - start) * size))
        event = BlockStored([*job.blocks[start:stop]], parent, tokens, size)
        if job.media:
            event.extra_keys = [
                [
                    [item.identifier, item.offset - begin]
                    for item in job.media
                    if begin <= item.offset < begin + size
                ]
                for begin in range(start * size, stop * size, size)
            ]
        return event


class IndexedLMetric(Indexed, LMetric):
    """LMetric's rule on warmroute's index, which sees images and prompts still on their way."""

    def route(self, call: Call, now: float) -> int:
        prompt = self.prompt(call.job)
        hits, length = self.index.match(prompt, self.caches, now), prompt.total_tokens
        first_block = call.job.blocks[0] if length > self.limits.block_size else None
        backend = self.least_product(length, [hit.tokens for hit in hits], first_block)
        call.note = Forecast(self.index, self.caches[backend], prompt, hits[backend], now)
        self.n[backend] += 1
        self.q[backend] += length - hits[backend].tokens
        return backend

    def replaced(self, backend: int, now: float) -> None:
        super().replaced(backend, now)
        self.caches[backend].reset()

    def first_token(self, call: Call, now: float) -> None:
        self.q[call.backend] -= call.job.prompt_tokens - call.note.hit.tokens

    def finish(self, call: Call, now: float) -> None:
        super().finish(call, now)
        call.note.close(True, now)
        call.note = None


class Warmroute(Indexed):
    """Replies are streamed and end with their usage. Requests set no `max_tokens`."""

    scrape_interval_s, warm_interval_s, drains = REPORT_INTERVAL_S, 0.1, True
    pulls = True

    def __init__(self, backends: int, limits: Limits, random: Random) -> None:
        super().__init__(backends, limits, random)
        self._now = 0.0
        self._fleet = Fleet(Settings(), self.index)
        self.ranks: list[Rank] = []
        self.ranks += map(self._add_rank, self.caches)
        self._numbers: dict[Target, int] = {rank: at for at, rank in enumerate(self.ranks)}
        self._probed_at: dict[Rank, float] = {}
        self._stop_at: dict[Rank, float] = {}  # of those that were replaced
        for rank in self.ranks:
            rank.is_new = False
            self._connect(rank)
        # No peer refuses a request either.
        self.dispatcher = Dispatcher(self.index, max_held=sys.maxsize)
        self.core = Core(self._fleet, self.index, self.dispatcher, Stats(), lambda: self._now)
        self._memory = BodyMemory(LimitSettings())
        self._held: dict[RoutedJob, Call] = {}

    def route(self, call: Call, now: float) -> int | None:
        request = Request(CHAT.path, {}, 0, None, streamed=True)
        job = RoutedJob(request, CHAT, ANYONE, Body(self._memory), Trace("", CHAT.path))
        job.lookups = {self.ranks[0].group: Lookup(self.prompt(call.job), "rendered")}
        self._now = now
        call.note = plan = self.core.submit(job)
        self.wake_at = self.core.wake_at
        if plan is None:
            self._held[job] = call
            return None
        return self._numbers[plan.rank]

    def release(self, now: float) -> list[tuple[Call, int]]:
        self._now, released = now, []
        for job, plan in self.core.release():
            call = self._held.pop(job)
            call.note = plan
            backend = self._numbers[plan.rank] if plan else self.route(call, now)
            if backend is not None:
                released.append((call, backend))
        self.wake_at = self.core.wake_at
        return released

    def source_of(self, call: Call) -> int | None:
        source = (call.note if call.is_warming else call.note.booking).source
        return self._numbers[source] if source else None

    def warm(self, now: float) -> list[tuple[Call, int]]:
        for rank in [rank for rank, at in self._probed_at.items() if at <= now]:
            del self._probed_at[rank]
            self._connect(rank)
        for rank in self.ranks[len(self.backends) :]:
            if rank.is_draining and not (rank.in_flight or rank.pulls_served):
                has_time = now < self._stop_at[rank]
                rank.backend.healthy = has_time and bool(self.dispatcher.unmoved_tokens(rank, now))
                rank.backend.update()
        running = [rank for rank in self.ranks if rank.available or rank.is_draining]
        calls = []
        for booking in self.dispatcher.warm(running, now):
            layout = booking.forecast.prompt.layout
            call = Call.of(Job(len(layout), 1, self.blocks_of(layout), (), [], []), now)
            call.note, call.is_warming = booking, True
            calls.append((call, self._numbers[booking.target]))
        return calls

    def preloaded(self, job: Job, backend: int, now: float) -> None:
        rank = self.ranks[backend]
        booking = self.dispatcher.submit(Demand([rank], {rank.group: self.prompt(job)}), now)
        assert booking
        booking.close(False, None, now)

    def replaced(self, backend: int, now: float) -> None:
        old = self.ranks[backend]
        old.backend.set_drain("removed", True)
        self._stop_at[old] = now + LimitSettings().handover_s
        self.caches.append(old.cache)
        self.ranks.append(old)
        self.caches[backend] = self.new_cache()
        self.ranks[backend] = new = self._add_rank(self.caches[backend])
        self._numbers |= {old: len(self.ranks) - 1, new: backend}
        new.awaits_sources = self.pulls
        self._probed_at[new] = now + PROBE_S

    def first_token(self, call: Call, now: float) -> None:
        self._now = now
        if not call.is_warming:
            call.note.first_token()

    def finish(self, call: Call, now: float) -> None:
        self._now = now
        usage = Usage(call.job.prompt_tokens, call.cached_tokens, call.output_tokens)
        if call.is_warming:
            call.note.close(True, usage, now)
        else:
            call.note.close(usage)
        call.note = None

    def scraped(self, gauges: list[Gauges], now: float) -> None:
        self._now = now
        for rank, values in zip(self.ranks, gauges, strict=True):
            self.core.report(rank, EngineReport(*values))

    def _add_rank(self, cache: BackendCache) -> Rank:
        known = [backend.settings for backend in self._fleet.backends.values()]
        host = f"engine-{len(known)}"
        source = f"{host}:5710" if self.pulls else None
        settings = BackendSettings(url=f"http://{host}", kv_source=source)
        self._fleet.keep([*known, settings])
        backend = self._fleet.backends[settings.url]
        backend.ranks[0].cache, backend.healthy = cache, True
        backend.update()
        return backend.ranks[0]

    def _connect(self, rank: Rank) -> None:
        rank.awaits_sources = False
        for other in self.ranks if self.pulls else ():
            if other is not rank and other not in self._probed_at:
                rank.sources.add(other)
                other.sources.add(rank)


class WithoutPulls(Warmroute):
    pulls = False


class _PooledIndex(CacheIndex):
    def __init__(self, reach: Callable[[Prompt], int]) -> None:
        super().__init__()
        self._reach = reach

    def match(self, prompt: Prompt, caches: Iterable[BackendCache], now: float) -> list[Hit]:
        hits = super().match(prompt, caches, now)
        pooled = Hit(self._reach(prompt), hits[0].path)
        return [hit if hit.tokens > pooled.tokens else pooled for hit in hits]


class Pooled(WithoutPulls):
    """A bound, which no fleet can have: all tiers as one, from which any engine loads at once."""

    def new_index(self) -> CacheIndex:
        return _PooledIndex(self._reach)

    def _reach(self, prompt: Prompt) -> int:
        size = self.limits.block_size
        readable = (prompt.total_tokens - 1) // size
        return (
            size * self.pool.reach(self.blocks_of(prompt.layout), 0, readable) if self.pool else 0
        )


class Replicas(Router):
    """Routers that share nothing, behind a random balancer. Each hears all events and metrics."""

    COUNT = 3
    scrape_interval_s = REPORT_INTERVAL_S / COUNT  # they take turns

    def __init__(self, backends: int, limits: Limits, random: Random) -> None:
        super().__init__(backends, limits, random)
        self.routers = deque(Warmroute(backends, limits, random) for _ in range(self.COUNT))
        self._owners: dict[Call, Warmroute] = {}

    def route(self, call: Call, now: float) -> int | None:
        self._owners[call] = router = self.random.choice(self.routers)
        backend = router.route(call, now)
        self._plan_wake()
        return backend

    def release(self, now: float) -> list[tuple[Call, int]]:
        released = [one for router in self.routers for one in router.release(now)]
        self._plan_wake()
        return released

    def source_of(self, call: Call) -> int | None:
        return self._owners[call].source_of(call)

    def first_token(self, call: Call, now: float) -> None:
        self._owners[call].first_token(call, now)

    def finish(self, call: Call, now: float) -> None:
        self._owners.pop(call).finish(call, now)

    def cache_changed(self, backend: int, changes: list[Change], now: float) -> None:
        for router in self.routers:
            router.cache_changed(backend, changes, now)

    def scraped(self, gauges: list[Gauges], now: float) -> None:
        self.routers.rotate()
        self.routers[0].scraped(gauges, now)

    def _plan_wake(self) -> None:
        self.wake_at = min(filter(None, [one.wake_at for one in self.routers]), default=None)
