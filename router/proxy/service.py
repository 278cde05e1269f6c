"""Puts the parts together, and takes them apart in the reverse order."""

import asyncio
import contextlib
import functools
import resource
import ssl
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from aiohttp import web

from router.admin.app import Admin
from router.admin.journal import Journal, Tracer
from router.admin.metrics import RouterMetrics
from router.admin.state import router_state
from router.admin.stats import Stats
from router.cache.index import CacheIndex
from router.fleet.backend import Intervals
from router.fleet.client import bearer, open_session
from router.fleet.discovery import Discovery
from router.fleet.fleet import Fleet
from router.fleet.notices import Notices
from router.fleet.upstream import Upstream
from router.media.store import MediaStore
from router.policy.dispatcher import Dispatcher
from router.protocol.errors import ApiError
from router.proxy.app import App
from router.proxy.binder import Binder
from router.proxy.callers import Callers
from router.proxy.gallery import Gallery, Recent
from router.proxy.listener import Listener, ListenError
from router.proxy.membership import Membership
from router.proxy.owners import Owners
from router.proxy.parts import Parts
from router.proxy.reader import Reader
from router.proxy.roster import Roster
from router.render.planner import Planner
from router.render.pool import RenderPool
from router.settings import Settings, TlsSettings

_OWN_DESCRIPTORS = 32  # the event loop, ZeroMQ, ports, and pipes to workers
_DESCRIPTORS_PER_BACKEND = 6  # events, their replay, and probes


@dataclass(frozen=True, slots=True)
class Router:
    parts: Parts
    main: Listener
    admin: Listener


@contextlib.asynccontextmanager
async def running_router(
    settings: Settings, intervals: Intervals | None = None
) -> AsyncIterator[Router]:
    """Raises ListenError or DiscoveryError."""
    tls = _server_tls(settings.tls)
    async with contextlib.AsyncExitStack() as stack:
        intervals = intervals or Intervals()
        parts, pool = await _start_parts(stack, settings, intervals)
        census = Discovery(settings, intervals.probe_s)
        stack.push_async_callback(census.close)
        membership = Membership(census, parts, pool)
        stack.push_async_callback(membership.close)
        # The ports open only after this, so that the first request does not fail.
        await membership.start()
        stack.callback(asyncio.create_task(_tidy(parts, membership)).cancel)

        stats, limits = parts.stats, settings.limits
        app = App(parts, lambda: main.draining)
        main: Listener = Listener(
            app.handle, limits, stats.refusals, lambda: _main_descriptors(parts.fleet)
        )
        store = parts.gallery.store if parts.gallery else None
        metrics = RouterMetrics(
            stats,
            parts.fleet,
            parts.planner,
            parts.dispatcher,
            store,
            census,
            lambda: bool(parts.roster.lineup(None).route.targets),
        )
        state = functools.partial(_state, parts, pool, census)
        names = [*settings.admin_names, settings.admin_host.lower()]
        pages = Admin(metrics, state, app.explain, names)
        admin = Listener(pages.handle, limits, Counter(), _admin_descriptors)
        for listener, host, port, flag, its_tls in (
            (admin, settings.admin_host, settings.admin_port, "--admin-port", None),
            (main, settings.host, settings.port, "--port", tls),
        ):
            try:
                await stack.enter_async_context(listener.listening(host, port, its_tls))
            except ListenError as error:
                raise ListenError(f"{error}; change {flag} or its host") from None
        yield Router(parts, main, admin)


def _state(
    parts: Parts, pool: RenderPool, census: Discovery, request: web.BaseRequest
) -> dict[str, Any]:
    """Probes ask with no key, so the lack of one only hides the decisions."""
    tenant = None
    if parts.settings.tenants:
        try:
            tenant = parts.callers.admit(request).name
        except ApiError:
            tenant = ""
    roles = {url: member.role for url, member in parts.roster.members.items()}
    held = parts.dispatcher.held
    now = router_state(parts.fleet, pool, parts.stats, parts.journal, held, roles, tenant)
    own = [f"The router {warning}" for warning in parts.notices.open.values()]
    warnings = [*own, *census.warnings, *now["warnings"]]
    return now | {"warnings": warnings, "decisions_need_key": tenant == ""}


def _descriptor_limit() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 1 << 20 if limit == resource.RLIM_INFINITY else limit


def _main_descriptors(fleet: Fleet) -> int:
    """An eighth is left to the admin port, and one to renders, media and idle upstreams."""
    limit = _descriptor_limit()
    reserve = _OWN_DESCRIPTORS + _DESCRIPTORS_PER_BACKEND * len(fleet.backends)
    return max(limit * 3 // 4 - reserve, limit // 8)


def _admin_descriptors() -> int:
    return _descriptor_limit() // 8


async def _start_parts(
    stack: contextlib.AsyncExitStack, settings: Settings, intervals: Intervals
) -> tuple[Parts, RenderPool]:
    key, limits = settings.backend_api_key, settings.limits
    credentials = bearer(key.get_secret_value() if key else None)
    stats, index = Stats(), CacheIndex()
    dispatcher = Dispatcher(index, settings.policy)
    binder = Binder(dispatcher, stats)
    trust = client_tls(settings.tls)
    session = await stack.enter_async_context(open_session(trust))
    upstream = Upstream(trust)
    stack.callback(upstream.keep)
    gallery = None
    if settings.frontend_decoding:
        store = MediaStore(settings.allow_media_hosts, limits.media_store_bytes)
        stack.push_async_callback(store.close)
        gallery = Gallery(store, settings.media_url, stats.images_sent)
    fleet = Fleet(upstream, credentials, index, binder.report, intervals)
    roster = Roster(fleet, settings)
    pool = RenderPool(upstream, settings.render, credentials, intervals)
    planner = Planner(
        settings.render,
        pool,
        index,
        dispatcher.prefill_seconds,
        stats.note_render,
        layouts_matter=settings.policy == "cache-aware",
    )
    reader = Reader()
    callers = Callers(settings, fleet, session)
    for part in (fleet, roster, pool, planner, reader, callers):
        stack.push_async_callback(part.close)
    parts = Parts(
        settings=settings,
        stats=stats,
        journal=Journal(_start_tracer(stack, settings.otlp_endpoint)),
        notices=Notices("The router"),
        session=session,
        upstream=upstream,
        callers=callers,
        reader=reader,
        gallery=gallery,
        fleet=fleet,
        roster=roster,
        planner=planner,
        index=index,
        dispatcher=dispatcher,
        binder=binder,
        owners=Owners(fleet, session),
        encoded=Recent(),
    )
    return parts, pool


def _start_tracer(stack: contextlib.AsyncExitStack, endpoint: str | None) -> Tracer | None:
    if not endpoint:
        return None
    try:
        from router.admin.tracing import Spans
    except ImportError:
        raise ListenError("otlp_endpoint needs an extra: pip install 'warmroute[otel]'") from None
    spans = Spans(endpoint)
    stack.push_async_callback(asyncio.to_thread, spans.close)
    return spans


async def _tidy(parts: Parts, membership: Membership) -> None:
    while True:
        await asyncio.sleep(1.0)
        now = time.monotonic()
        membership.forget_the_departed()
        parts.index.expire(now)
        for _, rank in parts.fleet.ranks():
            rank.target.cache.expire(now)


def client_tls(settings: TlsSettings) -> ssl.SSLContext:
    try:
        return _trusting(settings.backend_ca_file)
    except ssl.SSLError:
        raise ListenError("tls.backend_ca_file holds no PEM certificate") from None


@functools.cache
def _trusting(ca_file: Path | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_file)


def _server_tls(settings: TlsSettings) -> ssl.SSLContext | None:
    if not settings.cert_file:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.cert_file, settings.key_file, password="")
    except OSError:
        problem = "tls.cert_file and tls.key_file must be a PEM certificate and its unencrypted key"
        raise ListenError(problem) from None
    return context
