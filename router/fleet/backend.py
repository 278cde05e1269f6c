"""One vLLM server: its health, and what it says of itself."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus

import zmq.asyncio
from yarl import URL

from router.cache.index import CacheIndex
from router.fleet.health import Health
from router.fleet.identity import Group, Identity, identify, if_working, list_models, parsed
from router.fleet.notices import Notices, log
from router.fleet.rank import Rank, configure_cache
from router.fleet.upstream import ShortageError, UnreachableError, Upstream, describe
from router.policy.target import REPORT_INTERVAL_S, EngineReport, Target
from router.protocol.apis import COMPLETIONS
from router.protocol.replies import whole_status
from router.protocol.status import (
    EngineMetrics,
    EventSource,
    parse_cache_config,
    parse_event_sources,
    parse_metrics,
)
from router.tasks import cancel_all

FAILURES_TO_LEAVE, SUCCESSES_TO_RETURN = 3, 2
PROBE_TIMEOUT_S = 5.0
CATCH_UP_S = 2.0
RANK_HEADER = "X-data-parallel-rank"
_CANARY = b'{"prompt":"Hi","max_tokens":1}'


@dataclass(frozen=True, slots=True)
class Intervals:
    probe_s: float = 1.0
    identify_s: float = 5.0
    busy_report_s: float = REPORT_INTERVAL_S
    stall_s: float = 5.0  # without progress, after which an engine counts as stalled


@dataclass(frozen=True, slots=True)
class Links:
    """What all backends share."""

    upstream: Upstream
    credentials: Mapping[str, str]
    events: zmq.asyncio.Context
    index: CacheIndex
    on_change: Callable[[], None]
    on_report: Callable[[Target, EngineReport], None]
    via: str  # marks this router's probes, so that it knows one that reaches itself
    intervals: Intervals = field(default_factory=Intervals)


class Backend:
    def __init__(self, url: str, links: Links) -> None:
        self.url = url
        self.identity = Identity()
        self.notices = Notices(url)
        self.authorization: str | None = None  # of a request that it served, for its canaries
        self.healthy = False
        self.expects_cache = True  # an engine that only encodes has none
        self.probed = asyncio.Event()
        self._links = links
        self.ranks = {0: self._new_rank(0)}
        self._served_name: str | None = None  # from its metrics
        self._started_at: float | None = None
        self._start_seen_at = 0.0  # when it last named that start time
        self._sources: dict[int, EventSource] = {}
        self._streak = 0  # probes in a row that contradict `healthy`
        self._has_served = False
        self._refused = False
        self._closed = False
        self._identify_at = 0.0
        self._identifying: asyncio.Task[None] | None = None
        self._probe_now = asyncio.Event()
        self._tasks = [asyncio.create_task(self._probe_often()), asyncio.create_task(self._watch())]

    async def close(self) -> None:
        self._closed = True
        await cancel_all([*self._tasks, *filter(None, [self._identifying])])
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
        return self.healthy and not self._refused

    def note_unreachable(self) -> None:
        """Whatever listens there next may be another engine, so it is identified before use."""
        if not self._refused:
            self._refused = True
            self._update()
            self._recheck()

    async def refresh(self) -> None:
        """Asks again which models it serves."""
        with contextlib.suppress(OSError):
            identity = await list_models(self._get, self.identity.version)
            if identity.group == self.identity.group:
                self._take_identity(identity)
            else:
                await self._identify_anew()

    def _new_rank(self, number: int) -> Rank:
        canary = functools.partial(self._send_canary, number)
        health = Health(canary, self.notices, f"rank {number}", self._links.intervals.stall_s)
        return Rank(number, self._links.index, health)

    async def _send_canary(self, number: int, timeout_s: float) -> bool | None:
        links, rank = self._links, self.ranks.get(number)
        headers = {"Authorization": self.authorization} if self.authorization else {}
        headers |= {**links.credentials, "Via": links.via}
        if rank and rank.pin:
            headers[RANK_HEADER] = rank.pin
        try:
            status, reply = await links.upstream.fetch(
                self.url, COMPLETIONS.path, headers, [_CANARY], timeout_s
            )
        except TimeoutError:
            raise
        except OSError as error:
            return isinstance(error, ShortageError)
        if status == 200:
            return whole_status(COMPLETIONS, reply) == 200
        return False if status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED else None

    def _recheck(self) -> None:
        self._identify_at = 0.0
        self._probe_now.set()

    async def _get(self, path: str) -> tuple[int, bytes]:
        links = self._links
        headers = {**links.credentials, "Via": links.via}
        return await links.upstream.fetch(self.url, path, headers, timeout_s=PROBE_TIMEOUT_S)

    async def _probe_often(self) -> None:
        while True:
            self._probe_now.clear()
            with contextlib.suppress(ShortageError):
                self._judge(await self._probe())
            self._update()
            self.probed.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._links.intervals.probe_s):
                    await self._probe_now.wait()

    async def _probe(self) -> str | None:
        """Returns what is wrong. Raises ShortageError."""
        is_returning = self._refused or not self.healthy
        try:
            status, _ = await self._get("/health")
            self.notices.warn_while(
                status == HTTPStatus.LOOP_DETECTED,
                "loop",
                "is this router itself: give the engine or the router another --port.",
            )
            if status != 200:
                return f"/health answers {status}"
            if is_returning or time.monotonic() >= self._identify_at:
                await self._identify_anew()
            if is_returning:
                await self._catch_up()
                self._refused = False
                for rank in self.ranks.values():
                    rank.health.reset()
        except ShortageError:
            raise
        except OSError as error:
            self._refused |= isinstance(error, UnreachableError)
            self._identify_at = 0.0
            return describe(error)
        return None

    def _judge(self, problem: str | None) -> None:
        self._streak = self._streak + 1 if self.healthy == bool(problem) else 0
        if problem and (not self.healthy or self._streak >= FAILURES_TO_LEAVE):
            self.healthy, self._streak = False, 0
            self.notices.warn("down", f"gets no traffic: {problem}.")
            for rank in self.ranks.values():
                rank.health.shows_progress = True  # now silence cannot mean that it is full
        elif not problem and self._streak >= (SUCCESSES_TO_RETURN if self._has_served else 1):
            self.healthy, self._streak, self._has_served = True, 0, True
            self.notices.clear("down")
            log.info("%s is up, and serves %s", self.url, ", ".join(self.model_names) or "?")

    async def _catch_up(self) -> None:
        """A moment's wait lets the first request see the whole index."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CATCH_UP_S):
                for rank in list(self.ranks.values()):
                    await rank.caught_up()

    async def _identify_anew(self) -> None:
        """Callers share a round of questions, but none that began before they called."""
        earlier = self._identifying
        if earlier and not earlier.done():
            await asyncio.wait([earlier])
        if self._closed:
            return
        current = self._identifying
        if current is None or current is earlier:
            current = self._identifying = asyncio.create_task(self._identify())
            current.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.wait([current])
        if not current.cancelled():
            current.result()

    async def _identify(self) -> None:
        self._identify_at = time.monotonic() + self._links.intervals.identify_s
        identity = await identify(self._get, self.identity.version)
        if answer := await if_working(self._get, "/kv_event_sources"):
            parse_sources = functools.partial(parse_event_sources, host=URL(self.url).host or "")
            self._sources = parsed(parse_sources, *answer) or {}
        sources, asked_at = self._sources, time.monotonic()
        answer = await if_working(self._get, "/metrics")
        page = answer[1] if answer and answer[0] == 200 else b""
        metrics = parse_metrics(page)
        was_absent = self._refused and not metrics.started_at
        if identity.group != self.identity.group or was_absent:
            self._forget_history()
        self._take_identity(identity)
        await self._keep_ranks(sorted(sources or metrics.ranks or self.ranks))
        if answer:
            self._take(metrics, asked_at)
        config = parse_cache_config(page)
        for number, rank in self.ranks.items():
            if config:
                configure_cache(rank.target.cache, config, max(len(self.ranks), len(metrics.ranks)))
                rank.tells_capacity = bool(config.blocks)
            await rank.follow(self._links.events, sources.get(number), self._recheck)
        self._advise(has_events=bool(sources), caches=not config or config.prefix_caching)
        self._update()

    def _take_identity(self, identity: Identity) -> None:
        changed, self.identity = identity != self.identity, identity
        self._update(changed)

    async def _keep_ranks(self, numbers: list[int]) -> None:
        if numbers == list(self.ranks):
            return
        gone = [rank for number, rank in self.ranks.items() if number not in numbers]
        self.ranks = {
            number: self.ranks.get(number) or self._new_rank(number) for number in numbers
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
            rank.target.encoder.clear()
            if not rank.target.cache.has_events:
                rank.target.cache.reset()

    def _advise(self, has_events: bool, caches: bool) -> None:
        warn_while = self.notices.warn_while
        warn_while(
            self.identity.needs_key,
            "key",
            "refuses the backend_api_key: set it to the engine's --api-key."
            if self._links.credentials
            else "will not list its models without a key, so it gets requests for any model. "
            "To route by model, name tenants and set backend_api_key.",
        )
        warn_while(
            self.expects_cache and not caches,
            "caching",
            "caches nothing: remove --no-enable-prefix-caching.",
        )
        warn_while(
            self.expects_cache and caches and not has_events,
            "events",
            "publishes no KV events, so its cache is estimated from routing history. "
            "For exact predictions, start it with --kv-events-config.",
        )
        dead = [
            endpoint for rank in self.ranks.values() if (endpoint := rank.unreachable_endpoint())
        ]
        warn_while(
            bool(dead),
            "event_socket",
            f"names {', '.join(dead)} for KV events, but nothing answers there. Open the port, "
            "and spell the engine's endpoint tcp://*:PORT, the only form that it binds.",
        )

    async def _watch(self) -> None:
        intervals = self._links.intervals
        due_at = 0.0
        while True:
            await asyncio.sleep(intervals.busy_report_s)
            now = time.monotonic()
            if self.healthy and (now >= due_at or any(r.is_busy for r in self.ranks.values())):
                due_at = now + intervals.probe_s
                with contextlib.suppress(OSError):
                    status, page = await self._get("/metrics")
                    self._take(parse_metrics(page if status == 200 else b""), now)

    def _take(self, metrics: EngineMetrics, asked_at: float) -> None:
        is_renamed = metrics.model not in (None, self._served_name)
        self._served_name = metrics.model or self._served_name
        if metrics.started_at:
            if self._started_at not in (None, metrics.started_at):
                self._forget_history()
                self.notices.open.clear()  # most are cured by a restart with other flags
                for rank in self.ranks.values():
                    rank.health.reset()
                    rank.note_restart(self._start_seen_at)
                self._recheck()
            self._started_at, self._start_seen_at = metrics.started_at, asked_at
        for number, rank in self.ranks.items():
            rank.health.shows_progress = number in metrics.ranks
            if figures := metrics.ranks.get(number):
                rank.health.has_progressed |= figures.progress != rank.progress
                rank.progress = figures.progress
                rank.set_awake(figures.awake)
                report = EngineReport(figures.running, figures.waiting, figures.kv_usage)
                rank.engine_has_work = bool(report.running or report.waiting)
                self._links.on_report(rank.target, report)
        self._update(is_renamed)

    def _update(self, changed: bool = False) -> None:
        for rank in self.ranks.values():
            available = self.usable and rank.awake
            changed |= available != rank.target.available
            rank.target.available = available
            rank.target.group = self.group
        if changed:
            self._links.on_change()
