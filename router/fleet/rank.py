"""One data-parallel rank of a backend, which has a cache and a queue of its own."""

import asyncio
import math
import time
from collections.abc import Callable

import zmq.asyncio

from router.cache.backend import MAX_BLOCK_TOKENS, BackendCache
from router.cache.index import CacheIndex
from router.fleet.health import Health
from router.fleet.subscriber import StreamCounts, Subscriber
from router.policy.target import Target
from router.protocol.status import CacheConfig, EventSource
from router.tasks import cancel_all

CONNECT_PATIENCE_S = 4.0


def configure_cache(cache: BackendCache, config: CacheConfig, ranks: int) -> None:
    cache.enabled = config.prefix_caching
    cache.speculates = config.speculates
    if config.block_tokens and config.block_tokens <= MAX_BLOCK_TOKENS:
        cache.suggest_block_size(config.block_tokens)
    if config.blocks:
        cache.capacity_blocks = max(1, config.blocks // ranks)


class Rank:
    def __init__(self, number: int, index: CacheIndex, health: Health) -> None:
        self.number = number
        self.health = health
        self.progress = 0.0  # as its metrics last showed it
        self.pin: str | None = None  # the header value that selects it, if there is a choice
        self.target = Target(index.add_backend(), available=False)
        self.awake = True
        self.tells_capacity = False
        self.engine_has_work = False
        self.counts = StreamCounts()
        self._subscriber: Subscriber | None = None
        self._connecting_since: float | None = None
        self._last_engine_seen_at = -math.inf
        self._watching = asyncio.create_task(health.watch())

    @property
    def is_up(self) -> bool:
        return self.target.available and not self.health.is_ejected

    @property
    def events(self) -> str:
        return self._subscriber.state if self._subscriber else "off"

    @property
    def is_busy(self) -> bool:
        return self.engine_has_work or self.target.in_flight > 0

    def set_awake(self, awake: bool) -> None:
        # Sleep empties the cache, but the event that says so waits for the next step. Until then
        # a replay brings the old blocks back, so clearing once is not enough.
        if not awake:
            self.target.cache.clear_gpu()
            self.target.encoder.clear()
        self.awake = awake

    def note_restart(self, last_seen_at: float) -> None:
        """A subscription from the last engine's time is dead, though a proxy may keep it open."""
        self._last_engine_seen_at = last_seen_at

    async def follow(
        self,
        context: zmq.asyncio.Context,
        source: EventSource | None,
        on_restart: Callable[[], None],
    ) -> None:
        if self._subscriber and self._subscriber.connected_at < self._last_engine_seen_at:
            self.counts.restarts += 1
            await self._unsubscribe()
        if self._subscriber and self._subscriber.source != source:
            await self._unsubscribe()
        if source and not self._subscriber:

            def restarted() -> None:
                self.target.encoder.clear()
                on_restart()

            cache = self.target.cache
            self._connecting_since = None
            self._subscriber = Subscriber(context, source, cache, self.counts, restarted)

    def unreachable_endpoint(self) -> str | None:
        if not self._subscriber or self.events != "connecting":
            self._connecting_since = None
            return None
        now = time.monotonic()
        self._connecting_since = self._connecting_since or now
        overdue = now - self._connecting_since > CONNECT_PATIENCE_S
        return self._subscriber.source.endpoint if overdue else None

    async def caught_up(self) -> None:
        if self._subscriber:
            await self._subscriber.caught_up.wait()

    async def close(self) -> None:
        self.target.available = False
        await cancel_all([self._watching])
        await self._unsubscribe()
        self.target.cache.reset()

    async def _unsubscribe(self) -> None:
        subscriber, self._subscriber = self._subscriber, None
        if subscriber:
            await subscriber.close()
