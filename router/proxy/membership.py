"""Lets backends and render servers join and leave while requests run."""

import asyncio
import contextlib
from collections.abc import Sequence

from router.fleet.discovery import Discovery
from router.fleet.notices import log
from router.proxy.parts import Parts
from router.render.pool import RenderPool
from router.settings import BackendSettings

FIRST_PROBES_S = 3.0


class Membership:
    def __init__(self, census: Discovery, parts: Parts, pool: RenderPool) -> None:
        self._census = census
        self._parts = parts
        self._pool = pool
        self._servers: list[BackendSettings] = []
        self._changing = asyncio.Lock()
        self._following: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Returns once the fleet has been heard from. Raises DiscoveryError."""
        await self._census.first_answers()
        await self._catch_up()
        self._following = asyncio.create_task(self._follow())

    async def close(self) -> None:
        if self._following:
            async with self._changing:
                self._following.cancel()
            await asyncio.wait([self._following])

    def forget_the_departed(self) -> None:
        """Their last requests leave traces, so this is due now and then."""
        urls = {server.url for server in self._servers}
        self._parts.upstream.keep(urls)
        self._parts.stats.keep(urls)

    async def _follow(self) -> None:
        while True:
            await self._census.changed.wait()
            await self._catch_up()

    async def _catch_up(self) -> None:
        """Newcomers are probed before others leave, since they may be all that remains."""
        self._census.changed.clear()
        before, after = self._servers, self._census.servers
        await self._keep([*before, *after])
        backends = self._parts.fleet.backends.values()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FIRST_PROBES_S):
                for probed in [*(backend.probed for backend in backends), *self._pool.probed]:
                    await probed.wait()
        await self._keep(after)
        for url in sorted({one.url for one in before} - {one.url for one in after}):
            log.info("%s has left; its open requests run to their end", url)

    async def _keep(self, servers: Sequence[BackendSettings]) -> None:
        async with self._changing:
            self._servers = list(servers)
            await self._pool.keep(one.url for one in servers if one.role == "render")
            await self._parts.roster.keep(one for one in servers if one.role != "render")
