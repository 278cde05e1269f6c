"""The product's own index and dispatcher, given what the proxy would give them."""

import itertools
import sys
from random import Random

from bench.simulator.engine import Call, Change, Stored
from bench.simulator.fleet import Gauges, Router
from bench.simulator.jobs import Job
from bench.simulator.peers import LMetric
from router.cache.forecast import Forecast
from router.cache.index import CacheIndex
from router.policy.demand import Demand
from router.policy.dispatcher import Dispatcher
from router.policy.target import REPORT_INTERVAL_S, EngineReport, Target
from router.protocol.events import BlockRemoved, BlockStored, Event
from router.protocol.layout import TOKEN_BYTES, Layout, MediaItem, Prompt
from router.protocol.usage import Usage
from router.tools.engine.scheduler import Limits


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
        self.dispatcher = Dispatcher(self.index, max_held=sys.maxsize)  # no peer refuses either
        self.targets = [Target(cache) for cache in self.caches]
        self._numbers = {target: number for number, target in enumerate(self.targets)}
        self._held: dict[Demand, Call] = {}

    def route(self, call: Call, now: float) -> int | None:
        demand = Demand(self.targets, {None: self.prompt(call.job)}, streamed=True)
        call.note = booking = self.dispatcher.submit(demand, now)
        self.wake_at = self.dispatcher.wake_at
        if booking is None:
            self._held[demand] = call
            return None
        return self._numbers[booking.target]

    def release(self, now: float) -> list[tuple[Call, int]]:
        released = []
        for demand, booking in self.dispatcher.release(now):
            assert booking is not None, "no simulated backend ever fails"
            call = self._held.pop(demand)
            call.note = booking
            released.append((call, self._numbers[booking.target]))
        self.wake_at = self.dispatcher.wake_at
        return released

    def first_token(self, call: Call, now: float) -> None:
        call.note.first_token(now)

    def finish(self, call: Call, now: float) -> None:
        usage = Usage(call.job.prompt_tokens, call.cached_tokens, call.output_tokens)
        call.note.close(True, usage, now)
        call.note = None

    def scraped(self, gauges: list[Gauges], now: float) -> None:
        for target, values in zip(self.targets, gauges, strict=True):
            self.dispatcher.report(target, EngineReport(*values), now)
