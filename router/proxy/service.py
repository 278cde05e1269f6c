"""Puts the parts together, and takes them apart in the reverse order."""

import asyncio
import contextlib
import ssl
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp

from router.admin.app import Admin
from router.admin.metrics import RouterMetrics
from router.admin.state import fleet_state
from router.admin.stats import Stats
from router.cache.index import CacheIndex
from router.fleet.backend import Intervals
from router.fleet.client import CONNECT_TIMEOUT_S, bearer, open_session
from router.fleet.fleet import Fleet
from router.policy.dispatcher import Dispatcher
from router.proxy.app import App
from router.proxy.binder import Binder
from router.proxy.callers import Callers
from router.proxy.listener import Listener, ListenError
from router.proxy.owners import Owners
from router.proxy.parts import Parts
from router.proxy.reader import Reader
from router.render.planner import Planner
from router.render.pool import RenderPool
from router.settings import Settings, TlsSettings

# The ports open once the fleet has been heard from, so that the first request does not fail.
FIRST_PROBES_S = 3.0


@dataclass(frozen=True, slots=True)
class Router:
    parts: Parts
    main: Listener
    admin: Listener


@contextlib.asynccontextmanager
async def running_router(
    settings: Settings, intervals: Intervals | None = None
) -> AsyncIterator[Router]:
    """Raises ListenError."""
    intervals = intervals or Intervals()
    tls = _server_tls(settings.tls)
    key = settings.backend_api_key
    credentials = bearer(key.get_secret_value() if key else None)
    stats, index = Stats(), CacheIndex()
    dispatcher = Dispatcher(index, settings.policy)
    binder = Binder(dispatcher, stats)
    async with contextlib.AsyncExitStack() as stack:
        try:
            session = await stack.enter_async_context(open_session(settings.tls.backend_ca_file))
        except ssl.SSLError:
            raise ListenError("tls.backend_ca_file holds no PEM certificate") from None
        fleet = Fleet(session, credentials, index, binder.report, intervals)
        pool = RenderPool(session, settings.render, credentials, intervals)
        planner = Planner(
            settings.render, pool, index, dispatcher.prefill_seconds, stats.note_render
        )
        reader = Reader()
        for part in (fleet, pool, planner, reader):
            stack.push_async_callback(part.close)
        stack.callback(asyncio.create_task(_tidy(index, fleet)).cancel)
        await fleet.keep(backend.url for backend in settings.backends)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FIRST_PROBES_S):
                for probed in (
                    *(backend.probed for backend in fleet.backends.values()),
                    *pool.probed,
                ):
                    await probed.wait()

        limits = settings.limits
        timeout = aiohttp.ClientTimeout(
            sock_connect=CONNECT_TIMEOUT_S, sock_read=limits.backend_silence_s
        )
        parts = Parts(
            settings,
            session,
            timeout,
            stats,
            Callers(settings),
            reader,
            fleet,
            planner,
            dispatcher,
            binder,
            Owners(fleet, session),
        )
        app = App(parts, lambda: main.draining)
        main: Listener = Listener(app.handle, limits.header_s, stats.refusals)
        metrics = RouterMetrics(stats, fleet, planner, dispatcher)
        pages = Admin(metrics, lambda: fleet_state(fleet, pool), app.explain)
        admin = Listener(pages.handle, limits.header_s, Counter())
        for listener, host, port, flag, its_tls in (
            (admin, settings.admin_host, settings.admin_port, "--admin-port", None),
            (main, settings.host, settings.port, "--port", tls),
        ):
            try:
                await stack.enter_async_context(listener.listening(host, port, its_tls))
            except ListenError as error:
                raise ListenError(f"{error}; change {flag} or its host") from None
        yield Router(parts, main, admin)


async def _tidy(index: CacheIndex, fleet: Fleet) -> None:
    while True:
        await asyncio.sleep(1.0)
        now = time.monotonic()
        index.expire(now)
        for _, rank in fleet.ranks():
            rank.target.cache.expire(now)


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
