"""The one place where the router's objects are wired together."""

import asyncio
import contextlib
import functools
import secrets
import ssl
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

from router.admin.drain import DrainRoute
from router.admin.metrics import RouterMetrics
from router.admin.server import Admin
from router.admin.state import State
from router.cache.index import CacheIndex
from router.cpu import refill
from router.fleet.backend import Rank
from router.fleet.completions import Completions
from router.fleet.discovery import Discovery
from router.fleet.drain import Drains
from router.fleet.fleet import Fleet
from router.fleet.inbox import event_context
from router.fleet.membership import Membership
from router.fleet.monitor import Intervals, Monitor
from router.fleet.pulls import Pairs
from router.layout.renderers import Renderers
from router.layout.resolver import Resolver
from router.media.frontend import FrontendDecoder
from router.media.store import MediaStore
from router.policy.dispatcher import Dispatcher
from router.policy.target import EngineReport
from router.proxy.acceptor import descriptor_limit
from router.proxy.cors import Cors
from router.proxy.listener import Listener, ListenError, server_tls
from router.proxy.realtime import Realtime
from router.proxy.relay import Relay
from router.proxy.server import Proxy
from router.routing.core import Core
from router.routing.door import FrontDoor
from router.routing.intake import Intake
from router.routing.keys import Keys
from router.routing.pulls import PullWatch
from router.routing.reader import Readers
from router.routing.recorder import Recorder
from router.routing.retries import Retries
from router.routing.router import Router
from router.routing.stages import Stages
from router.routing.stats import Stats, Tracer
from router.routing.stored import StoredResponses
from router.routing.tenants import Tenants
from router.routing.warming import Warmer
from router.settings import Settings, TlsSettings
from router.tasks import every
from router.upstream import Upstream
from router.workers.pool import Pool
from router.workers.remote import RemoteRelay

if TYPE_CHECKING:
    from router.picker.server import PickerServer

_OWN_DESCRIPTORS = 32  # the event loop, ZeroMQ, ports, and pipes to readers
_DESCRIPTORS_PER_BACKEND = 6  # events, their replay, and probes


@dataclass(frozen=True, slots=True)
class App:
    main: Listener | Pool
    admin: Listener
    proxy: Proxy
    metrics: RouterMetrics
    membership: Membership
    picker: "PickerServer | None"

    async def drain(self) -> None:
        """The main port stays open for the picker's time too, since renders fetch pixels there."""
        if self.picker:
            self.main.draining = True
            await self.picker.drain()
        await self.main.drain()


@contextlib.asynccontextmanager
async def running(settings: Settings, intervals: Intervals | None = None) -> AsyncIterator[App]:
    """Raises ListenError or DiscoveryError."""
    tls = server_tls(settings.tls)
    async with contextlib.AsyncExitStack() as stack:
        app = _wire(stack, settings, intervals or Intervals())
        # The ports open only after this, so that the first request does not fail.
        await app.membership.start()
        for listener, host, port, flag, its_tls in (
            (app.admin, settings.admin_host, settings.admin_port, "--admin-port", None),
            (app.main, settings.host, settings.port, "--port", tls),
        ):
            try:
                await stack.enter_async_context(listener.listening(host, port, its_tls))
            except ListenError as error:
                raise ListenError(f"{error}; change {flag} or its host") from None
        if app.picker:
            try:
                await stack.enter_async_context(app.picker.listening())
            except ValueError as error:
                raise ListenError(str(error)) from None
        yield app


def _wire(stack: contextlib.AsyncExitStack, settings: Settings, intervals: Intervals) -> App:
    """`stack` takes it all apart again."""
    limits, silence_s = settings.limits, settings.limits.backend_silence_s
    index, stats, upstream = CacheIndex(limits.tier_blocks), Stats(), open_upstream(settings.tls)
    stack.callback(upstream.keep)
    fleet, dispatcher = Fleet(settings, index), Dispatcher(index, settings.policy)
    core = Core(fleet, index, dispatcher, stats, time.monotonic)
    recorder = Recorder(settings, fleet, dispatcher.prefill_seconds)
    stack.push_async_callback(recorder.close)
    stack.callback(asyncio.create_task(recorder.run()).cancel)

    def on_report(rank: Rank, report: EngineReport) -> None:
        core.report(rank, report)
        recorder.read_counters(rank)

    events, via = event_context(), f"1.1 warmroute-{secrets.token_hex(8)}"
    stack.callback(events.destroy, linger=0)
    probe_headers = {**settings.backend_headers, "Via": via}
    discovery = Discovery(settings, intervals.probe_s)
    stack.push_async_callback(discovery.close)
    drains = Drains(dispatcher, limits, intervals.warm_s)
    membership = Membership(
        fleet,
        discovery,
        lambda backend: Monitor(
            backend, fleet, upstream, probe_headers, events, on_report, intervals
        ),
        drains,
    )
    refresh = membership.refresh_models

    decoder = None
    if settings.frontend_decoding:
        store = MediaStore(settings.allow_media_hosts, limits.media_store_bytes)
        stack.push_async_callback(store.close)
        decoder = FrontendDecoder(store, settings.media_url)
    keys, readers, cors = Keys(upstream), Readers(), Cors(fleet, upstream)
    renderers = Renderers(fleet, upstream, settings.render.timeout_s)
    for part in (membership, renderers, readers, keys, cors):
        stack.push_async_callback(part.close)
    stack.callback(asyncio.create_task(_tidy(fleet, index, upstream, stats)).cancel)

    prefill_seconds = dispatcher.prefill_seconds if settings.policy == "cache-aware" else None
    resolver = Resolver(settings.render, renderers, index, prefill_seconds, stats.render_s)
    stack.callback(asyncio.create_task(refill(resolver.budget, recorder.budget)).cancel)
    stages = Stages(core, fleet, dispatcher, upstream, stats.stages, silence_s)
    stored, tracer = StoredResponses(fleet, upstream), _start_tracer(stack, settings.otlp_endpoint)
    tenants = Tenants(settings, fleet, keys)
    intake = Intake(settings, fleet, tenants, readers, decoder)
    completions = Completions(upstream, probe_headers)
    pairs = Pairs(fleet, index, completions, intervals.probe_pull_s)
    pulls = PullWatch(pairs, stats.pulls, intervals.pull_s)
    router = Router(core, fleet, refresh, resolver, stages, pulls, stored, stats, recorder, tracer)
    warmed, patience_s = stats.warmed_tokens, intervals.stall_s
    warmer = Warmer(fleet, dispatcher, completions, pairs, router.made_room, warmed, patience_s)
    for busy in (pairs, warmer):
        stack.push_async_callback(busy.close)
    steps = pulls.advance, pairs.advance, warmer.advance
    stack.callback(asyncio.create_task(every(intervals.warm_s, *steps)).cancel)
    proxy = Proxy(
        tenants=tenants,
        intake=intake,
        router=router,
        retries=Retries(core, fleet, refresh, silence_s),
        open_relay=RemoteRelay if settings.workers > 1 else functools.partial(Relay, upstream),
        fleet=fleet,
        cors=cors,
        realtime=Realtime(tenants, intake, router, fleet, upstream),
        refresh_models=refresh,
        decoder=decoder,
        is_draining=lambda: main.draining,
        is_ready=functools.partial(_is_ready, settings, fleet, discovery),
        own_via=via,
        silence_s=silence_s,
        reply_headers=settings.reply_headers,
    )
    main = _main_port(proxy, settings, stats, upstream)

    metrics = RouterMetrics(
        stats, fleet, resolver, dispatcher, intake.memory, decoder, discovery, recorder
    )
    warnings = [intake.warnings, *([decoder.warnings] if decoder else [])]
    picker = _wire_picker(settings, proxy, stats)
    warnings += [picker.warnings] if picker else []
    state = State(fleet, renderers, dispatcher, discovery, stats, warnings, recorder)
    names = [*settings.admin_names, settings.admin_host.lower()]
    identify = tenants.identify if settings.tenants else None
    pages = Admin(
        metrics, state, proxy.explain, DrainRoute(fleet, drains, settings), identify, names
    )
    admin = Listener(pages.handle, limits, lambda why: None, lambda: descriptor_limit() // 8)
    return App(main, admin, proxy, metrics, membership, picker)


def _is_ready(settings: Settings, fleet: Fleet, discovery: Discovery) -> bool:
    """A picker answers for an empty pool with 503. Without one, the gateway would answer 500."""
    is_empty = discovery.is_current and all("removed" in x.drains for x in fleet.backends.values())
    return bool(fleet.routes[None].ranks) or (is_empty and settings.picker_port is not None)


def _wire_picker(settings: Settings, door: FrontDoor, stats: Stats) -> "PickerServer | None":
    if settings.picker_port is None:
        return None
    try:
        from router.picker.exchange import Picker
        from router.picker.server import PickerServer
    except ImportError:
        raise ListenError("--picker-port needs an extra: pip install 'warmroute[picker]'") from None
    shared = {field.name: getattr(door, field.name) for field in fields(FrontDoor)}
    picker = Picker(**shared, refusals=stats.refusals)
    return PickerServer(picker, settings)


def _main_port(
    proxy: Proxy, settings: Settings, stats: Stats, upstream: Upstream
) -> Listener | Pool:
    def count_refusal(reason: str) -> None:
        stats.refusals[reason] += 1

    descriptors = functools.partial(_main_descriptors, proxy.fleet)
    if settings.workers == 1:
        return Listener(proxy.handle, settings.limits, count_refusal, descriptors)
    urls = functools.partial(_server_urls, proxy.fleet)
    return Pool(proxy.handle, settings, count_refusal, descriptors, upstream, urls)


def _server_urls(fleet: Fleet) -> set[str]:
    return fleet.backends.keys() | fleet.render_servers.keys()


async def _tidy(fleet: Fleet, index: CacheIndex, upstream: Upstream, stats: Stats) -> None:
    """The last requests of a server that has left leave traces, so this is due now and then."""
    while True:
        await asyncio.sleep(1.0)
        upstream.keep(_server_urls(fleet))
        stats.keep(fleet.backends.keys())
        index.expire(now := time.monotonic())
        for rank in fleet.ranks:
            rank.cache.expire(now)
            rank.content_cache.expire(now)
        while index.tidy():
            await asyncio.sleep(0)


def _main_descriptors(fleet: Fleet) -> int:
    """An eighth is left to the admin port, and one to renders, media and idle upstreams."""
    limit = descriptor_limit()
    reserve = _OWN_DESCRIPTORS + _DESCRIPTORS_PER_BACKEND * len(fleet.backends)
    return max(limit * 3 // 4 - reserve, limit // 8)


def _start_tracer(stack: contextlib.AsyncExitStack, endpoint: str | None) -> Tracer | None:
    if not endpoint:
        return None
    try:
        from router.admin.tracing import Spans

        spans = Spans(endpoint)
    except ModuleNotFoundError:
        raise ListenError("otlp_endpoint needs an extra: pip install 'warmroute[otel]'") from None
    stack.push_async_callback(asyncio.to_thread, spans.close)
    return spans


def open_upstream(settings: TlsSettings) -> Upstream:
    try:
        return Upstream(settings.backend_ca_file)
    except ssl.SSLError:
        raise ListenError("tls.backend_ca_file holds no PEM certificate") from None
