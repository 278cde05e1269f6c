import asyncio
import functools
import os
import socket

import pytest

from router.workers import pool
from router.workers.process import work
from tests.proxy.conftest import pytest_asyncio_loop_factories  # noqa: F401


class InThisProcess:
    """A worker as a task, which starts at once and sees what a test patches."""

    def __init__(self, descriptors):
        self.pid, self.returncode = 0, 0
        self._task = asyncio.create_task(work(*(socket.socket(fileno=x) for x in descriptors)))
        self.kill = self._task.cancel

    async def wait(self):
        await asyncio.wait([self._task])


@pytest.fixture
def start_router(start_router):
    return functools.partial(start_router, workers=2)


@pytest.fixture
def with_tasks(monkeypatch):
    async def spawn(settings, *descriptors):
        return InThisProcess(list(map(os.dup, descriptors)))

    monkeypatch.setattr(pool, "spawn", spawn)
