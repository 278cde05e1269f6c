"""The product's own routing core, given what the proxy would give them."""

import itertools
import sys
from random import Random

from multidict import CIMultiDict

from bench.simulator.engine import Call, Change, Stored
from bench.simulator.fleet import Gauges, Router
from bench.simulator.jobs import Job
from bench.simulator.peers import LMetric
from router.cache.events import BlockRemoved, BlockStored, Event
from router.cache.index import CacheIndex, Forecast
from router.fleet.fleet import Fleet
from router.layout.resolver import Lookup
from router.policy.dispatcher import Dispatcher
from router.policy.target import REPORT_INTERVAL_S, EngineReport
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


class Indexed(Router):
    """Spells jobs as layouts and changes as KV events. A block's tokens all equal its number."""

    def __init__(self, backends: int, limits: Limits, random: Random) -> None:
        super().__init__(backends, limits, random)
        self.index = CacheIndex()
        self.caches = [self.index.add_backend() for _ in self.backends]
        for cache in self.caches:
            cache.has_events = True
            cache.capacity_blocks = limits.num_gpu_blocks
            cache.suggest_block_size(limits.block_size)

    def prompt(self, job: Job) -> Prompt:
        size = self.limits.block_size
        full, rest = divmod(job.prompt_tokens, size)
        pieces = [block.to_bytes(TOKEN_BYTES, "little") * size for block in job.blocks[:full]]
        pieces.append(bytes(rest * TOKEN_BYTES))
        media = tuple(MediaItem(item.identifier, item.offset, item.length) for item in job.media)
        return Prompt.whole(Layout(b"".join(pieces), media))

    def cache_changed(self, backend: int, changes: list[Change], now: float) -> None:
        events: list[Event] = [
            self._stored(*change) if isinstance(change, Stored) else BlockRemoved([*change])
            for change in changes
        ]
        self.caches[backend].apply(events, now)

    def _stored(self, job: Job, start: int, stop: int) -> BlockStored:
        size, blocks = self.limits.block_size, job.blocks[start:stop]
        tokens: list[int] = []
        for block in blocks:
            tokens += itertools.repeat(block, size)
        event = BlockStored([*blocks], job.blocks[start - 1] if start else None, tokens, size)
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

    def first_token(self, call: Call, now: float) -> None:
        self.q[call.backend] -= call.job.prompt_tokens - call.note.hit.tokens

    def finish(self, call: Call, now: float) -> None:
        super().finish(call, now)
        call.note.close(True, now)
        call.note = None


class Warmroute(Indexed):
    """Replies are streamed and end with their usage. Requests set no `max_tokens`."""

    scrape_interval_s = REPORT_INTERVAL_S

    def __init__(self, backends: int, limits: Limits, random: Random) -> None:
        super().__init__(backends, limits, random)
        self._now = 0.0
        fleet = Fleet(Settings(), self.index)
        fleet.keep(BackendSettings(url=f"http://engine-{number}") for number in self.backends)
        self.ranks = fleet.ranks
        for rank, cache in zip(self.ranks, self.caches, strict=True):
            rank.cache, rank.backend.healthy = cache, True
            rank.backend.update()
        # No peer refuses a request either.
        self.dispatcher = Dispatcher(self.index, max_held=sys.maxsize)
        self.core = Core(fleet, self.index, self.dispatcher, Stats(), lambda: self._now)
        self._memory = BodyMemory(LimitSettings())
        self._numbers = {rank: number for number, rank in enumerate(self.ranks)}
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
            assert plan is not None, "no simulated backend ever fails"
            call = self._held.pop(job)
            call.note = plan
            released.append((call, self._numbers[plan.rank]))
        self.wake_at = self.core.wake_at
        return released

    def first_token(self, call: Call, now: float) -> None:
        self._now = now
        call.note.first_token()

    def finish(self, call: Call, now: float) -> None:
        self._now = now
        call.note.close(Usage(call.job.prompt_tokens, call.cached_tokens, call.output_tokens))
        call.note = None

    def scraped(self, gauges: list[Gauges], now: float) -> None:
        self._now = now
        for rank, values in zip(self.ranks, gauges, strict=True):
            self.core.report(rank, EngineReport(*values))
