"""A real Prometheus that scrapes servers on loopback."""

import asyncio
import contextlib
import time

import aiohttp
import yaml
from yarl import URL

from tests.deploy.tools import program
from tests.vllm.harness.process import free_port

SCRAPE_S = 1  # also the time limit of a scrape
PATIENCE_S = 30


class Prometheus:
    def __init__(self, http, url, targets):
        self._http = http
        self._url = url
        self._targets = targets

    async def get(self, path, **params):
        async with self._http.get(f"{self._url}/api/v1/{path}", params=params) as reply:
            answer = await reply.json()
        assert answer["status"] == "success", (params, answer)
        return answer["data"]

    async def now(self, query):
        return [float(one["value"][1]) for one in (await self.get("query", query=query))["result"]]

    async def since(self, start, query):
        """Every value of every series."""
        span = {"start": start, "end": time.time(), "step": SCRAPE_S / 2}
        found = await self.get("query_range", query=query, **span)
        steps = [float(value) for series in found["result"] for _, value in series["values"]]
        return steps + await self.now(query)  # the last step may come before the last scrape

    async def until(self, query):
        """Returns once the query has a result."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_S):
                while True:
                    with contextlib.suppress(aiohttp.ClientError):  # it is starting
                        if await self.now(query):
                            return
                    await asyncio.sleep(SCRAPE_S / 5)
        raise AssertionError(f"{query} has no result")

    async def scraped(self):
        """Returns once it has all targets' figures of this moment."""
        await self.until(f"count(timestamp(up) > {time.time()} and up == 1) == {self._targets}")


@contextlib.asynccontextmanager
async def running_prometheus(folder, jobs, rules):
    """`jobs` gives each job's servers, by URL."""
    interval = f"{SCRAPE_S}s"
    scrapes = [
        {"job_name": job, "static_configs": [{"targets": [URL(url).authority for url in urls]}]}
        for job, urls in jobs.items()
    ]
    config = {
        "global": {"scrape_interval": interval, "evaluation_interval": interval},
        "scrape_configs": scrapes,
        "rule_files": [str(rules)],
    }
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    process = await asyncio.create_subprocess_exec(
        program("prometheus"),
        *("--config.file=prometheus.yaml", f"--web.listen-address={address}", "--log.level=warn"),
        "--storage.tsdb.path=data",  # Debian's build defaults to the system's own store
        f"--scrape.discovery-reload-interval={interval}",
        cwd=folder,
    )
    try:
        async with aiohttp.ClientSession() as http:
            prometheus = Prometheus(http, f"http://{address}", sum(map(len, jobs.values())))
            await prometheus.scraped()
            yield prometheus
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
