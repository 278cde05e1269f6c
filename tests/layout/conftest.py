import math

import pytest

from router.layout import memo, resolver
from router.policy.dispatcher import Dispatcher


@pytest.fixture(autouse=True)
def prefill_cost(monkeypatch):
    """Seconds a token, in place of what is learned from mocks that answer at once."""
    cost = {"token_s": 0.01}
    monkeypatch.setattr(Dispatcher, "prefill_seconds", lambda _, __, n: n * cost["token_s"])
    return cost


@pytest.fixture
def start_fleet(start_backend, start_router):
    """Gives a router with two backends, its render server, and the backends."""

    async def start(api_key=None, **settings):
        renderer = await start_backend(events=False, api_key=api_key)
        backends = [await start_backend(api_key=api_key) for _ in range(2)]
        return await start_router(*backends, renderers=[renderer], **settings), renderer, backends

    return start


@pytest.fixture
def no_time_to_spare(monkeypatch):
    for name in ("LEAST_SHARE", "IDLE_SHARE", "BURST_S"):
        monkeypatch.setattr(resolver, name, 0)
    monkeypatch.setattr(resolver, "SAMPLE_EVERY", math.inf)
    monkeypatch.setattr(memo, "_GAIN_FALL", 1)
