"""One vLLM server: its health, and what it says of itself."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import aiohttp
import zmq.asyncio
from yarl import URL

from router.cache.index import CacheIndex
from router.fleet.breaker import Breaker
from router.fleet.client import CONNECT_ERRORS, NETWORK_ERRORS, describe, fetch
from router.fleet.identity import Group, Identity, identify, parsed
from router.fleet.notices import Notices, log
from router.fleet.rank import Rank
from router.policy.target import REPORT_INTERVAL_S, EngineReport, Target
from router.protocol.status import (
    EngineMetrics,
    parse_cache_config,
    parse_event_sources,
    parse_metrics,
)

FAILURES_TO_LEAVE, SUCCESSES_TO_RETURN = 3, 2
PROBE_TIMEOUT_S = 5.0
CATCH_UP_S = 2.0
LONGEST_EJECTION_S = 30.0


@dataclass(frozen=True, slots=True)
class Intervals:
    probe_s: float = 1.0
    identify_s: float = 5.0
    busy_report_s: float = REPORT_INTERVAL_S


@dataclass(frozen=True, slots=True)
class Links:
    """What all backends share."""

    session: aiohttp.ClientSession
    credentials: Mapping[str, str]
    events: zmq.asyncio.Context
    index: CacheIndex
    on_change: Callable[[], None]
    on_report: Callable[[Target, EngineReport], None]
    intervals: Intervals = field(default_factory=Intervals)


class Backend:
    def __init__(self, url: str, links: Links) -> None:
        self.url = url
        self.identity = Identity()
        self.ranks = {0: Rank(0, links.index)}
        self.notices = Notices(url)
        self.healthy = False
        self.probed = asyncio.Event()
        self._links = links
        self._served_name: str | None = None  # from its metrics
        self._started_at: float | None = None
        self._breaker = Breaker(LONGEST_EJECTION_S)
        self._streak = 0  # probes in a row that contradict `healthy`
        self._has_served = False
        self._refused = False
        self._identify_at = 0.0
        self._identifying: asyncio.Task[None] | None = None
        self._probe_now = asyncio.Event()
        self._tasks = [asyncio.create_task(self._probe_often()), asyncio.create_task(self._watch())]

    async def close(self) -> None:
        tasks = [*self._tasks, *filter(None, [self._identifying])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for rank in self.ranks.values():
            await rank.close()

    @property
    def group(self) -> Group:
        group = self.identity.group
        return group if self.identity.cards else group._replace(served_name=self._served_name)

    @property
    def model_names(self) -> list[str]:
        return list(self.identity.cards or filter(None, [self._served_name]))

    @property
    def usable(self) -> bool:
        return self.healthy and not self._refused and not self._breaker.is_paused(time.monotonic())

    def note_unreachable(self) -> None:
        """Whatever listens there next may be another engine, so it is identified before use."""
        if not self._refused:
            self._refused = True
            self._update()
            self._recheck()

    def note_failure(self) -> None:
        """For a request that failed here and then succeeded elsewhere."""
        self._breaker.fail(time.monotonic())
        if self._breaker.tripped:
            self.notices.warn("failing", "fails requests that others serve, so it gets fewer.")
            self._update()

    def note_success(self) -> None:
        if self._breaker.tripped:
            self.notices.clear("failing")
        self._breaker.succeed()

    async def refresh(self) -> None:
        """Asks again what it serves. Callers share one round of questions."""
        with contextlib.suppress(*NETWORK_ERRORS):
            await self._identify_once()

    def _recheck(self) -> None:
        self._identify_at = 0.0
        self._probe_now.set()

    async def _get(self, path: str) -> tuple[int, bytes]:
        links = self._links
        return await fetch(links.session, self.url + path, links.credentials, PROBE_TIMEOUT_S)

    async def _probe_often(self) -> None:
        while True:
            self._probe_now.clear()
            self._judge(await self._probe())
            self._update()
            self.probed.set()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._probe_now.wait(), self._links.intervals.probe_s)

    async def _probe(self) -> str | None:
        """Returns what is wrong."""
        try:
            status, _ = await self._get("/health")
            if status != 200:
                return f"/health answers {status}"
            if self._refused or not self.healthy or time.monotonic() >= self._identify_at:
                await self._identify_once()
            if self._refused or not self.healthy:
                await self._catch_up()
        except NETWORK_ERRORS as error:
            self._refused |= isinstance(error, CONNECT_ERRORS)
            return describe(error)
        self._refused = False
        return None

    def _judge(self, problem: str | None) -> None:
        self._streak = self._streak + 1 if self.healthy == bool(problem) else 0
        if problem and (not self.healthy or self._streak >= FAILURES_TO_LEAVE):
            self.healthy, self._streak = False, 0
            self.notices.warn("down", f"gets no traffic: {problem}.")
        elif not problem and self._streak >= (SUCCESSES_TO_RETURN if self._has_served else 1):
            self.healthy, self._streak, self._has_served = True, 0, True
            self.notices.clear("down")
            self._breaker.succeed()
            log.info("%s is up, and serves %s", self.url, ", ".join(self.model_names) or "?")

    async def _catch_up(self) -> None:
        """A moment's wait lets the first request see the whole index."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CATCH_UP_S):
                for rank in list(self.ranks.values()):
                    await rank.caught_up()

    async def _identify_once(self) -> None:
        if self._identifying is None or self._identifying.done():
            self._identifying = asyncio.create_task(self._identify())
            self._identifying.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(self._identifying)

    async def _identify(self) -> None:
        identity = await identify(self._get)
        parse_sources = functools.partial(parse_event_sources, host=URL(self.url).host or "")
        status, reply = await self._get("/kv_event_sources")
        if status >= 500 and self.healthy:
            raise aiohttp.ClientError
        sources = parsed(parse_sources, status, reply) or {}
        page = await self._metrics_page()
        metrics = parse_metrics(page)
        was_absent = self._refused and not metrics.started_at
        if identity.group != self.identity.group or was_absent:
            self._forget_history()
        self.identity = identity
        await self._keep_ranks(sorted(sources or metrics.ranks or self.ranks))
        config = parse_cache_config(page)
        for number, rank in self.ranks.items():
            if config:
                rank.configure(config, max(len(self.ranks), len(metrics.ranks)))
            await rank.follow(self._links.events, sources.get(number), self._recheck)
        self._take(metrics)
        self._advise(has_events=bool(sources), caches=not config or config.prefix_caching)
        self._identify_at = time.monotonic() + self._links.intervals.identify_s
        self._update(changed=True)

    async def _keep_ranks(self, numbers: list[int]) -> None:
        gone = [rank for number, rank in self.ranks.items() if number not in numbers]
        self.ranks = {
            number: self.ranks.get(number) or Rank(number, self._links.index) for number in numbers
        }
        # The header counts this server's ranks, while events and metrics count the deployment's.
        for position, rank in enumerate(self.ranks.values()):
            rank.pin = str(position) if len(numbers) > 1 else None
        for rank in gone:
            rank.target.available = False
        self._update(changed=True)
        for rank in gone:
            await rank.close()

    def _forget_history(self) -> None:
        """A subscriber notices a restart by itself, and may have followed the new engine since."""
        for rank in self.ranks.values():
            if not rank.target.cache.has_events:
                rank.target.cache.reset()

    def _advise(self, has_events: bool, caches: bool) -> None:
        if self.identity.needs_key:
            self.notices.warn("key", "will not list its models: set backend_api_key.")
        if not caches:
            self.notices.warn("caching", "caches nothing: remove --no-enable-prefix-caching.")
        elif not has_events:
            self.notices.warn(
                "events",
                "publishes no KV events, so its cache is estimated from routing history. "
                "For exact predictions, start it with --kv-events-config.",
            )
        for rank in self.ranks.values():
            if endpoint := rank.unreachable_endpoint():
                self.notices.warn(
                    "event_socket",
                    f"names {endpoint} for KV events, but nothing answers there. Open the port, "
                    "and spell the engine's endpoint tcp://*:PORT, the only form that it binds.",
                )

    async def _metrics_page(self) -> bytes:
        status, page = await self._get("/metrics")
        return page if status == 200 else b""

    async def _watch(self) -> None:
        intervals = self._links.intervals
        due_at = 0.0
        while True:
            await asyncio.sleep(intervals.busy_report_s)
            now = time.monotonic()
            if self.healthy and (now >= due_at or any(r.is_busy for r in self.ranks.values())):
                due_at = now + intervals.probe_s
                with contextlib.suppress(*NETWORK_ERRORS):
                    self._take(parse_metrics(await self._metrics_page()))
                    self._update()

    def _take(self, metrics: EngineMetrics) -> None:
        self._served_name = metrics.model or self._served_name
        if metrics.started_at and metrics.started_at != self._started_at:
            if self._started_at:
                self._forget_history()
                self._recheck()
            self._started_at = metrics.started_at
        for number, rank in self.ranks.items():
            if figures := metrics.ranks.get(number):
                rank.set_awake(figures.awake)
                report = EngineReport(figures.running, figures.waiting, figures.kv_usage)
                rank.engine_has_work = bool(report.running or report.waiting)
                self._links.on_report(rank.target, report)

    def _update(self, changed: bool = False) -> None:
        for rank in self.ranks.values():
            available = self.usable and rank.awake
            changed |= available != rank.target.available
            rank.target.available = available
            rank.target.group = self.group
        if changed:
            self._links.on_change()
