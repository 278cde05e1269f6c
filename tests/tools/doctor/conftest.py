import dataclasses

import pytest
from aiohttp import web

from router.settings import Settings
from router.tools.doctor.checkup import check_fleet
from router.tools.doctor.servers import Patience
from tests.support.backend import MockBackend
from tests.support.prompts import CHAT
from tests.tools.doctor.verdict import Verdict


@pytest.fixture(autouse=True)
def chat_takes_only_post(monkeypatch):
    """As in vLLM. A mock with `has_chat = False` lacks the route."""
    handle = MockBackend._handle

    async def handle_by_method(backend, request):
        if (request.method, request.path) == ("GET", CHAT):
            return web.Response(status=405 if getattr(backend, "has_chat", True) else 404)
        return await handle(backend, request)

    monkeypatch.setattr(MockBackend, "_handle", handle_by_method)


@pytest.fixture
def examine():
    """`await examine(a, b, renderers=[r], **settings)`. `waits` shortens some of the patience."""

    async def run(*backends, renderers=(), waits=None, **settings):
        members = [{"url": one.url, **getattr(one, "settings", {})} for one in backends]
        render = {"urls": [one.url for one in renderers]}
        patience = Patience(**waits or {})
        findings = await check_fleet(
            Settings(backends=members, render=render, **settings), patience
        )
        return Verdict(map(dataclasses.asdict, findings))

    return run
