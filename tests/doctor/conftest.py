import dataclasses

import pytest

from router.doctor.checkup import check_fleet
from router.doctor.servers import Patience
from router.settings import Settings
from tests.doctor.verdict import Verdict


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
