"""Lets servers join and leave the fleet while requests run, and gives each a monitor."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence

from router.fleet.backend import Backend
from router.fleet.discovery import Discovery
from router.fleet.drain import Drains
from router.fleet.fleet import Fleet
from router.fleet.monitor import Monitor
from router.log import log
from router.settings import BackendSettings
from router.tasks import cancel_all

FIRST_PROBES_S = 3.0
REFRESH_PATIENCE_S = 1.0
# Between two rounds of asking for models, so that rounds take a few percent of a core at most.
MIN_REFRESH_GAP_S, REFRESH_GAP_PER_BACKEND_S = 0.1, 0.005


class Membership:
    def __init__(
        self,
        fleet: Fleet,
        discovery: Discovery,
        monitor: Callable[[Backend], Monitor],
        drains: Drains,
    ) -> None:
        self._fleet = fleet
        self._discovery = discovery
        self._start_monitor = monitor
        self._drains = drains
        self._monitors: dict[Backend, Monitor] = {}
        self._listed: Sequence[BackendSettings] = ()
        self._tasks: set[asyncio.Task[None]] = set()
        self._next_round: asyncio.Task[None] | None = None  # which has asked nobody yet
        self._refresh_at = 0.0

    async def start(self) -> None:
        """Returns once the fleet has been heard from. Raises DiscoveryError."""
        await self._discovery.first_answers()
        await self._catch_up()
        self._tasks.add(asyncio.create_task(self._follow()))

    async def close(self) -> None:
        await cancel_all(self._tasks)
        await self.keep(())

    async def _follow(self) -> None:
        while True:
            if self._discovery.changed.is_set():
                await self._catch_up()
            elif any("removed" in one.drains for one in self._fleet.backends.values()):
                await asyncio.sleep(self._drains.poll_s)
                await self._let_go()
            else:
                await self._discovery.changed.wait()

    async def _catch_up(self) -> None:
        """Newcomers are probed before others leave, since they may be all that remains."""
        self._discovery.changed.clear()
        before, after = [one.settings for one in self._monitors], self._discovery.servers
        await self.keep([*before, *after])
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(FIRST_PROBES_S):
                for monitor in list(self._monitors.values()):
                    await monitor.probed.wait()
        listed = {one.url for one in after if one.role != "render"}
        for backend in self._fleet.backends.values():
            backend.set_drain("removed", backend.url not in listed)
        self._listed = after
        await self._let_go()

    async def _let_go(self) -> None:
        """A backend that is no longer listed stays until it may stop, which its hook waits for."""
        removed = [one for one in self._fleet.backends.values() if "removed" in one.drains]
        staying = [one.settings for one in removed if not self._drains.may_stop(one)]
        before, after = {one.url for one in self._monitors}, [*staying, *self._listed]
        if {one.settings for one in self._monitors} != set(after):
            await self.keep(after)
        for url in sorted(before - {one.url for one in after}):
            log.info("%s has left", url)

    async def keep(self, members: Sequence[BackendSettings]) -> None:
        fleet, before = self._fleet, self._monitors
        fleet.keep(members)
        self._monitors = {
            server: before.pop(server) if server in before else self._start_monitor(server)
            for server in (*fleet.backends.values(), *fleet.render_servers.values())
        }
        await asyncio.gather(*(monitor.close() for monitor in before.values()))

    async def refresh_models(self, only: Backend | None = None) -> None:
        """Requests that come close together share a round, so typos cannot flood the engines."""
        if only in self._monitors:
            return await self._monitors[only].refresh_models()
        if self._next_round is None:
            self._next_round = asyncio.create_task(self._ask_all_for_models())
            self._tasks.add(self._next_round)
            self._next_round.add_done_callback(self._tasks.discard)
        return await asyncio.shield(self._next_round)

    async def _ask_all_for_models(self) -> None:
        await asyncio.sleep(self._refresh_at - time.monotonic())
        asked = [self._monitors[one] for one in self._fleet.backends.values() if one.usable]
        gap_s = max(MIN_REFRESH_GAP_S, REFRESH_GAP_PER_BACKEND_S * len(asked))
        self._next_round, self._refresh_at = None, time.monotonic() + gap_s
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(REFRESH_PATIENCE_S):
                await asyncio.gather(*(monitor.refresh_models() for monitor in asked))
