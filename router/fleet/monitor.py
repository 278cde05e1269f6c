"""Keeps what is known of one server true: probes, identity, metrics and event subscriptions."""

import asyncio
import contextlib
import functools
import math
import random
import time
from collections.abc import Callable, Coroutine, Hashable, Mapping
from dataclasses import dataclass
from http import HTTPStatus

import zmq.asyncio
from yarl import URL

from router.cache.backend import MAX_BLOCK_TOKENS, BackendCache
from router.engines.base import (
    CacheConfig,
    EngineMetrics,
    EventSource,
    get_page,
    is_server_error,
    remembering,
)
from router.engines.identity import identify, list_models
from router.fleet.backend import Backend, Rank
from router.fleet.completions import Completions
from router.fleet.encoder_events import follow_encoder_events
from router.fleet.fleet import Fleet
from router.fleet.subscriber import Subscriber
from router.log import log
from router.policy.target import REPORT_INTERVAL_S, EngineReport
from router.protocol.apis import COMPLETIONS
from router.protocol.replies import whole_status
from router.tasks import cancel_all
from router.upstream import ShortageError, UnreachableError, Upstream, describe

FAILURES_TO_LEAVE, SUCCESSES_TO_RETURN = 3, 2
PROBE_TIMEOUT_S = 5.0
CATCH_UP_S = 2.0  # a moment's wait for a replay lets the first request see the whole index
CONNECT_PATIENCE_S = 4.0
_SHARED = (
    "names the same socket for KV events as {}, so its cache is estimated from routing history. "
    "In --kv-events-config give each engine ports of its own, as tcp://*:PORT, and publish a "
    "container's under the same numbers. If these URLs are one engine, name it once."
)
CANARY = {"prompt": "Hi", "max_tokens": 1}


@dataclass(frozen=True, slots=True)
class Intervals:
    probe_s: float = 1.0
    identify_s: float = 5.0
    busy_report_s: float = REPORT_INTERVAL_S
    stall_s: float = 5.0  # without progress, after which an engine counts as stalled
    pull_s: float = 2.0  # beyond its expected time, after which a pull counts as stalled
    probe_pull_s: float = 20.0  # for each step of a probe: the first between two takes seconds
    warm_s: float = 0.1  # between looks at what to probe, warm and move


class Monitor:
    def __init__(
        self,
        backend: Backend,
        fleet: Fleet,
        upstream: Upstream,
        headers: Mapping[str, str],
        events: zmq.asyncio.Context,
        on_report: Callable[[Rank, EngineReport], None],
        intervals: Intervals,
    ) -> None:
        self.probed = asyncio.Event()
        self._backend = backend
        self._fleet = fleet
        self._upstream = upstream
        self._headers = headers
        self._completions = Completions(upstream, headers)
        self._events = events
        self._on_report = on_report
        self._intervals = intervals
        self._sources: dict[int, EventSource] = {}
        self._claimed: dict[Rank, EventSource] = {}
        self._started_at: float | None = None
        self._start_seen_at = 0.0  # when it last named that start time
        self._streak = 0  # probes in a row that contradict `healthy`
        self._has_served = False
        self._identify_at = 0.0
        self._identifying = asyncio.Lock()
        self._tasks = [asyncio.create_task(self._probe_often())]
        self._tasks += [asyncio.create_task(self._scrape_often())] if backend.ranks else []
        self._followers: dict[Hashable, asyncio.Task[None]] = {}  # by what each one follows

    async def close(self) -> None:
        self._backend.keep_ranks([])
        self._claim_sources()
        await cancel_all([*self._tasks, *self._followers.values()])

    async def refresh_models(self) -> None:
        backend = self._backend
        with contextlib.suppress(OSError):
            if backend.identity.needs_key:
                status, listing = await self._get_status("/v1/models")
                if status == 200:
                    backend.set_keyed_listing(listing)
                return
            identity = await list_models(self._get, backend.identity)
            if identity.group == backend.identity.group:
                backend.set_identity(identity)
            else:
                backend.recheck.set()  # in case this caller does not wait to the end
                await self._identify()

    async def _get(self, path: str, headers: Mapping[str, str] | None = None) -> tuple[int, bytes]:
        url, headers = self._backend.url, headers or self._headers
        return await self._upstream.fetch(url, path, headers, timeout_s=PROBE_TIMEOUT_S)

    async def _get_status(self, path: str) -> tuple[int, bytes]:
        """SGLang tells its load and settings only to those who have a key."""
        return await self._get(path, self._backend.with_key(self._headers))

    async def _send_canary(self, rank: Rank, timeout_s: float) -> bool | None:
        try:
            status, reply = await self._completions.send(rank, CANARY, timeout_s)
        except TimeoutError:
            raise
        except OSError as error:
            return isinstance(error, ShortageError)
        if status == 200:
            return whole_status(COMPLETIONS, reply) == 200
        if status == 400 and rank.backend.bootstrap:
            return True  # a decoder cannot serve it alone, and it is the scheduler that says so
        return False if is_server_error(status) else None

    async def _probe_often(self) -> None:
        recheck, share = self._backend.recheck, _first_share()
        while True:
            recheck.clear()
            with contextlib.suppress(ShortageError):
                self._judge(await self._probe())
            self._backend.update()
            self.probed.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(share * self._intervals.probe_s):
                    await recheck.wait()
                self._identify_at = 0.0
            share = 1.0

    async def _probe(self) -> str | None:
        """Returns what is wrong. Raises ShortageError."""
        backend, is_returning = self._backend, not self._backend.usable
        try:
            status, _ = await self._get(path := backend.engine.READY_PATH)
            if status == 404 and path != "/health":  # an older engine, or another by now
                status, _ = await self._get(path := "/health")
            itself = "is this router itself: give the engine or the router another --port."
            backend.warnings.warn("loop", itself, status == HTTPStatus.LOOP_DETECTED)
            if status not in (200, HTTPStatus.NOT_IMPLEMENTED):
                return f"{path} answers {status}"
            if is_returning or time.monotonic() >= self._identify_at:
                await self._identify()
        except ShortageError:
            raise
        except OSError as error:
            if isinstance(error, UnreachableError):
                backend.is_refusing = True
                self._lapse_claims()
            self._identify_at = 0.0
            return describe(error)
        if is_returning:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CATCH_UP_S):
                    for rank in self._own_sources():
                        await rank.stream.is_live.wait()
            backend.is_refusing = False
            for rank in backend.ranks.values():
                rank.health.reset()
        return None

    def _judge(self, problem: str | None) -> None:
        backend = self._backend
        self._streak = self._streak + 1 if backend.healthy == bool(problem) else 0
        if problem and (not backend.healthy or self._streak >= FAILURES_TO_LEAVE):
            backend.healthy, self._streak = False, 0
            backend.warnings.warn("down", f"gets no traffic: {problem}.")
            for rank in backend.ranks.values():
                rank.health.shows_progress = True  # now silence cannot mean that it is full
        elif not problem and self._streak >= (SUCCESSES_TO_RETURN if self._has_served else 1):
            backend.healthy, self._streak, self._has_served = True, 0, True
            backend.warnings.pop("down", None)
            log.info("%s is up, and serves %s", backend.url, ", ".join(backend.model_names) or "?")

    async def _identify(self) -> None:
        backend = self._backend
        async with self._identifying:
            self._identify_at = time.monotonic() + self._intervals.identify_s
            identity = await identify(self._get, backend.identity)
            if backend.settings.role == "render":
                backend.set_identity(identity)
                return self._compare_fingerprints()
            engine, get = identity.engine, remembering(self._get_status)
            sources = await engine.event_sources(get, URL(backend.url).host or "")
            self._sources = self._sources if sources is None else sources
            asked_at, page = time.monotonic(), await get_page(get, engine.METRICS_PATH)
            config_page = await get_page(get, engine.CONFIG_PATH)
            if not backend.ranks:  # it has left meanwhile
                return None
            metrics = engine.parse_metrics(page or b"")
            config = engine.parse_cache_config(config_page or b"")
            was_absent = backend.is_refusing and not metrics.started_at
            if identity.group != backend.identity.group or was_absent:
                self._forget_history()
            if was_absent or (backend.is_refusing and self._started_at is None):
                backend.note_restart()
            if config_page is not None:
                backend.set_bootstrap(config.bootstrap if config else None)
            backend.set_identity(identity)
            backend.keep_ranks(sorted(self._sources or metrics.ranks or backend.ranks))
            if page is not None:
                self._take(metrics, asked_at)
            if config:
                backend.has_fp8_cache = config.is_fp8
                for rank in backend.ranks.values():
                    for cache in (rank.cache, rank.content_cache):
                        configure_cache(cache, config, max(len(backend.ranks), len(metrics.ranks)))
                    rank.tells_capacity = bool(config.blocks)
            await self._follow()
            return self._advise(caches=not config or config.prefix_caching)

    async def _follow(self) -> None:
        """Starts and stops the tasks that watch each rank's health and events."""
        backend = self._backend
        wanted: dict[Hashable, Callable[[], Coroutine[None, None, None]]] = {}
        self._claim_sources()
        sources = self._own_sources()
        for rank in backend.ranks.values():
            canary = functools.partial(self._send_canary, rank)
            wanted[rank] = functools.partial(rank.health.watch, canary, self._intervals.stall_s)
            if source := sources.get(rank):
                note_batch = functools.partial(self._fleet.publishers.note_batch, rank)
                subscriber = Subscriber(
                    self._events, backend.engine, source, rank.cache, rank.stream, note_batch
                )
                restarted = functools.partial(self._note_restart, rank)
                wanted[rank, source] = functools.partial(subscriber.run, restarted)
        if endpoint := backend.settings.ec_events:
            follow = functools.partial(follow_encoder_events, self._events, endpoint, backend)
            wanted[endpoint, *backend.ranks.values()] = follow
        running = self._followers
        unwanted = [key for key, task in running.items() if key not in wanted or task.cancelling()]
        await cancel_all([running.pop(key) for key in unwanted])
        for key in wanted.keys() - running.keys() if backend.ranks else ():
            running[key] = asyncio.create_task(wanted[key]())

    def _claim_sources(self) -> None:
        publishers, ranks, before = self._fleet.publishers, self._backend.ranks, self._claimed
        self._claimed = {ranks[at]: one for at, one in self._sources.items() if at in ranks}
        for rank in before.keys() - self._claimed.keys():
            publishers.release(rank)
        for rank, source in self._claimed.items():
            publishers.claim(rank, source, functools.partial(self._unsubscribe, rank, source))

    def _own_sources(self) -> dict[Rank, EventSource]:
        sharers = self._fleet.publishers.sharers
        return {rank: source for rank, source in self._claimed.items() if not sharers(rank)}

    def _lapse_claims(self) -> None:
        for rank in self._claimed:
            self._fleet.publishers.lapse(rank)

    def _unsubscribe(self, rank: Rank, source: EventSource) -> None:
        if task := self._followers.get((rank, source)):
            task.cancel()
        self._backend.recheck.set()

    def _note_restart(self, rank: Rank) -> None:
        rank.encoder.clear()
        rank.content_cache.reset()
        self._backend.recheck.set()

    def _forget_history(self) -> None:
        self._backend.missing_routes.clear()
        for rank in self._backend.ranks.values():
            rank.forget_history()

    def _advise(self, caches: bool) -> None:
        backend, overdue_at = self._backend, time.monotonic() - CONNECT_PATIENCE_S
        backend.warnings.warn(
            "key",
            "refuses the backend_api_key: set it to the engine's --api-key."
            if "Authorization" in self._headers
            else "will not list its models without a key, so it gets requests for any model. "
            "To route by model, name tenants and set backend_api_key.",
            backend.identity.needs_key,
        )
        generates = backend.role != "encode"
        is_bare_decoder = backend.bootstrap and backend.role == "decode"  # as SGLang's default is
        backend.advise("caching", generates and not caches and not is_bare_decoder)
        level = ("events" if self._own_sources() else "history") if generates and caches else None
        if level != backend.levels["cache"]:
            backend.set_level("cache", level, lacks_flag=not self._sources)
        dead = {
            source.endpoint: source.cure
            for rank, source in self._claimed.items()
            if rank.stream.state == "connecting" and rank.stream.changed_at < overdue_at
        }
        backend.advise("event socket", bool(dead), ", ".join(dead), next(iter(dead.values()), ""))
        sharers = self._fleet.publishers.sharers
        urls = sorted({one.backend.url for rank in self._claimed for one in sharers(rank)})
        backend.warnings.warn("shared events", _SHARED.format(", ".join(urls[:3])), bool(urls))
        self._compare_fingerprints()

    def _compare_fingerprints(self) -> None:
        backend = self._backend
        engines = (one.identity for one in self._fleet.backends.values())
        unlike = backend.identity.differences(engines, backend.settings.role == "render")
        backend.warnings.warn("fingerprint", unlike or "", bool(unlike))

    async def _scrape_often(self) -> None:
        backend, due_at, share = self._backend, 0.0, _first_share()
        while True:
            await asyncio.sleep(share * self._intervals.busy_report_s)
            now, share = time.monotonic(), 1.0
            if backend.healthy and (now >= due_at or any(map(_is_busy, backend.ranks.values()))):
                due_at = now + self._intervals.probe_s
                with contextlib.suppress(OSError):
                    status, page = await self._get_status(backend.engine.METRICS_PATH)
                    self._take(backend.engine.parse_metrics(page if status == 200 else b""), now)

    def _take(self, metrics: EngineMetrics, asked_at: float) -> None:
        backend = self._backend
        is_renamed = metrics.model not in (None, backend.served_name)
        backend.served_name = metrics.model or backend.served_name
        if metrics.started_at:
            if self._started_at not in (None, metrics.started_at):
                self._start_over()
            self._started_at, self._start_seen_at = metrics.started_at, asked_at
        for number, rank in backend.ranks.items():
            rank.health.shows_progress = number in metrics.ranks
            if figures := metrics.ranks.get(number):
                rank.take_figures(figures)
                gauges = figures.running, figures.waiting, figures.kv_usage, figures.deferred or 0
                missed = None if figures.queried is None else figures.queried - figures.hit
                report = EngineReport(*gauges, figures.hit, missed)
                self._on_report(rank, report)
                rank.slots.limit = metrics.max_adapters or math.inf
                rank.slots.foreign = metrics.adapters if rank.foreign else frozenset()
        backend.update(is_renamed)

    def _start_over(self) -> None:
        self._forget_history()
        self._lapse_claims()
        self._backend.note_restart()
        self._backend.warnings.clear()  # most are cured by a restart with other flags
        self._backend.levels = dict.fromkeys(self._backend.levels)
        for number, rank in self._backend.ranks.items():
            rank.health.reset()
            # A subscription from the last engine's time is dead, though a proxy may keep it open.
            task = self._followers.get((rank, self._sources.get(number)))
            if task and rank.stream.connected_at < self._start_seen_at:
                rank.stream.restarts += 1
                task.cancel()
        self._backend.recheck.set()


def _first_share() -> float:
    """Of a pause. Monitors start together, and a large fleet's would else fill the same turns."""
    return random.uniform(0.25, 1.0)


def _is_busy(rank: Rank) -> bool:
    return bool(rank.in_flight or (rank.report and (rank.report.running or rank.report.waiting)))


def configure_cache(cache: BackendCache, config: CacheConfig, ranks: int) -> None:
    cache.enabled = config.prefix_caching
    cache.speculates = config.speculates
    cache.expect_tier(config.has_tier)
    if config.block_tokens and config.block_tokens <= MAX_BLOCK_TOKENS:
        cache.suggest_block_size(config.block_tokens)
    if config.blocks:
        cache.capacity_blocks = max(1, config.blocks // ranks)
