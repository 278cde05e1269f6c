import aiohttp
import pytest

from router.tools.engine.server import running_engine
from router.tools.engine.simulated import SimulatedRunner


@pytest.fixture
async def engine():
    async with running_engine(SimulatedRunner(speed=1000)) as engine:
        yield engine


@pytest.fixture
async def http(engine):
    async with aiohttp.ClientSession(engine.url) as session:
        yield session
