"""Fixtures that start servers on loopback, and stop them in the reverse order."""

import contextlib
import logging

import aiohttp
import pytest

from router import cpu
from router.app import running
from router.fleet.monitor import Intervals
from router.settings import Settings
from router.tools.engine.server import running_engine
from router.tools.engine.simulated import SimulatedRunner
from tests.support.backend import MockBackend
from tests.support.ports import reservations
from tests.support.prompts import MODEL
from tests.support.router import RouterClient
from tests.support.waiting import eventually

QUICK = Intervals(probe_s=0.03, identify_s=0.15, busy_report_s=0.03, warm_s=0.03)


@pytest.fixture(autouse=True)
def time_to_spare(monkeypatch):
    """Clients and engines share the router's process, which would look saturated."""
    monkeypatch.setattr(cpu, "SATURATED", 1000)
    monkeypatch.setattr(cpu, "MAX_LATE_S", 1000)


@pytest.fixture(autouse=True)
def release_ports():
    with reservations:
        yield


@pytest.fixture
async def stack(caplog):
    """A test fails if anything logged an error, since that is how a bug in a task shows."""
    async with contextlib.AsyncExitStack() as stack:
        yield stack
    records = [*caplog.get_records("call"), *caplog.records]
    assert not [record.getMessage() for record in records if record.levelno >= logging.ERROR]


@pytest.fixture
def start_backend(stack):
    """`await start_backend(**options)` gives a `MockBackend`."""

    async def start(**options):
        backend = MockBackend(**options)
        await backend.start()
        stack.push_async_callback(backend.stop)
        return backend

    return start


@pytest.fixture
def start_engine(stack):
    """`await start_engine()` gives a simulated engine, with a true cache."""

    async def start(speed=1000, **options):
        runner = SimulatedRunner(MODEL, speed)
        return await stack.enter_async_context(running_engine(runner, **options))

    return start


@pytest.fixture
def start_router(stack):
    """`await start_router(a, b, renderers=[r], **settings)` gives a `RouterClient`."""

    async def start(*backends, renderers=(), mode="auto", intervals=QUICK, trust=True, **settings):
        render = {
            "urls": [one.url for one in renderers],
            "mode": mode,
            **settings.pop("render", {}),
        }
        urls = [{"url": one.url, **getattr(one, "settings", {})} for one in backends]
        checked = Settings(backends=urls, render=render, port=0, admin_port=0, **settings)
        router = await stack.enter_async_context(running(checked, intervals))
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=trust), auto_decompress=False
        )
        for backend in backends:
            # Without replay, what is published before the subscription arrives is lost.
            if (
                isinstance(backend, MockBackend)
                and router.proxy.fleet.backends[backend.url].healthy
            ):
                for publisher in filter(lambda one: one.is_running, backend.publishers):
                    await eventually(lambda publisher=publisher: publisher.has_subscriber)
        return RouterClient(
            await stack.enter_async_context(session),
            f"{'https' if checked.tls.cert_file else 'http'}://127.0.0.1:{router.main.port}",
            f"http://127.0.0.1:{router.admin.port}",
            router,
        )

    return start
