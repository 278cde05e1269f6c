"""The causes of misses and the dashboards' engine panels, on real SGLang."""

import asyncio
import math
import time
from collections import Counter

import pytest

from tests.deploy.prometheus import running_prometheus
from tests.deploy.test_dashboards import DASHBOARDS, FILES, QUERIES, filled, offered
from tests.sglang.harness import Engine
from tests.vllm.full.test_insight import assert_shares, causes, insight, send_mix
from tests.vllm.harness.process import running, wait_until


@pytest.fixture(scope="module")
def engine(logs):
    engine = Engine(logs / "insight.log", "--max-total-tokens", "4096", "--enable-metrics")
    with running(engine):
        yield engine


async def test_a_mix_of_causes_and_the_engines_panels(engine, start_router, prompts, tmp_path):
    router, start = start_router(engine, mode="auto"), time.time()
    jobs = {"engines": [engine.url]}
    async with running_prometheus(tmp_path, jobs, FILES / "alerts.yaml") as prometheus:
        await prometheus.scraped()
        counts = await asyncio.to_thread(send_mix, router, prompts)
        await prometheus.scraped()
        of_engines = {name: query for name, query in QUERIES.items() if "vllm:" in query}
        assert len(of_engines) == 4
        for name, query in of_engines.items():
            assert any(map(math.isfinite, await prometheus.since(start, filled(query)))), name
        for dashboard in DASHBOARDS.values():
            variables = {one["name"]: one for one in dashboard["templating"]["list"]}
            assert await offered(prometheus, variables["engine_job"]) == ["engines"]

    wait_until(lambda: causes(router).total() > 0, "the causes")
    assert_shares(Counter(causes(router)), counts)
    changes = [one["change"] for one in insight(router)["advice"]]
    assert changes == ["messages[0] (system)", "cache_salt", "--kv-cache-dtype fp8_e4m3"]
