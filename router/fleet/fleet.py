"""The backends, and which of them can serve each model."""

import asyncio
import contextlib
import heapq
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import zmq

from router.cache.index import CacheIndex
from router.fleet.backend import Backend, Intervals, Links
from router.fleet.identity import Group
from router.fleet.inbox import event_context
from router.fleet.rank import Rank
from router.fleet.upstream import Upstream
from router.policy.target import EngineReport, Target
from router.protocol.errors import ApiError
from router.tasks import cancel_all

REFRESH_PATIENCE_S = 1.0
# Between two rounds of asking for models, so that rounds take a few percent of a core at most.
MIN_REFRESH_GAP_S, REFRESH_GAP_PER_BACKEND_S = 0.1, 0.005
_MODELS_NAMED = 8
# Each rank takes four, so ZeroMQ's own limit of 1,023 would end at 255 ranks.
_MAX_EVENT_SOCKETS = 32_768


@dataclass(slots=True)
class GroupRoute:
    """The part of a route that shares one layout."""

    adapter: str | None
    backends: list[Backend] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)


@dataclass(slots=True)
class Route:
    """The targets that can serve a model now."""

    places: dict[Target, tuple[Backend, Rank]] = field(default_factory=dict)
    groups: dict[Group, GroupRoute] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)

    def add(self, backend: Backend, adapter: str | None) -> None:
        if ranks := [rank for rank in backend.ranks.values() if rank.target.available]:
            part = self.groups.setdefault(backend.group, GroupRoute(adapter))
            part.backends.append(backend)
            for rank in ranks:
                self.places[rank.target] = backend, rank
                self.targets.append(rank.target)
                part.targets.append(rank.target)


class Fleet:
    def __init__(
        self,
        upstream: Upstream,
        credentials: Mapping[str, str],
        index: CacheIndex,
        on_report: Callable[[Target, EngineReport], None],
        intervals: Intervals,
    ) -> None:
        self.backends: dict[str, Backend] = {}
        self.changes = 0  # rises whenever a route may have changed
        self._servers: dict[str, list[Backend]] | None = None
        self._round: asyncio.Task[None] | None = None  # the next one, which has asked nobody yet
        self._rounds: set[asyncio.Task[None]] = set()
        self.via = f"1.1 warmroute-{secrets.token_hex(8)}"
        self._refresh_at = 0.0
        self._events = event_context()
        self._events.set(zmq.MAX_SOCKETS, _MAX_EVENT_SOCKETS)
        self._links = Links(
            upstream, credentials, self._events, index, self._forget, on_report, self.via, intervals
        )

    async def keep(self, urls: Iterable[str]) -> None:
        """Makes these the backends. Requests that are open on others run to their end."""
        before = self.backends
        self.backends = {
            url: before.get(url) or Backend(url, self._links) for url in dict.fromkeys(urls)
        }
        self._forget()
        for url in before.keys() - self.backends.keys():
            await before[url].close()

    async def close(self) -> None:
        await cancel_all(self._rounds)
        await self.keep(())
        self._events.destroy(linger=0)

    def ranks(self) -> Iterator[tuple[Backend, Rank]]:
        for backend in self.backends.values():
            for rank in backend.ranks.values():
                yield backend, rank

    @property
    def servers(self) -> dict[str, list[Backend]]:
        """By model, available or not."""
        if self._servers is None:
            self._servers = {}
            for backend in self.backends.values():
                for name in backend.model_names:
                    self._servers.setdefault(name, []).append(backend)
        return self._servers

    def route(self, model: str | None) -> Route:
        route, backends = Route(), list(self.backends.values())
        if model:  # one that would not list its models may serve any
            backends = self.servers.get(model) or [
                one for one in backends if not one.identity.cards
            ]
        for backend in backends:
            card = backend.identity.cards.get(model or "")
            route.add(backend, model if card and card.parent else None)
        return route

    async def find_route(self, model: str | None) -> None:
        """For when `route` is empty: an adapter may have been loaded just now. Raises ApiError."""
        if not any(rank.target.available for _, rank in self.ranks()):
            raise ApiError(503, "no_backend", "No backend is available.")
        if model not in self.servers:
            await self.refresh()
        if self.route(model).targets:
            return
        if not model or model in self.servers:
            raise ApiError(503, "no_backend", f"No backend that serves `{model}` is available.")
        served = ", ".join(heapq.nsmallest(_MODELS_NAMED, self.servers))
        message = f"The model `{model[:200]}` does not exist. Served here: {served}."
        raise ApiError(404, "unknown_model", message, "model")

    async def refresh(self) -> None:
        """Requests that come close together share a round, so typos cannot flood the engines."""
        if self._round is None:
            self._round = asyncio.create_task(self._ask_for_models())
            self._rounds.add(self._round)
            self._round.add_done_callback(self._rounds.discard)
        await asyncio.wait([self._round])

    async def _ask_for_models(self) -> None:
        await asyncio.sleep(self._refresh_at - time.monotonic())
        gap_s = max(MIN_REFRESH_GAP_S, REFRESH_GAP_PER_BACKEND_S * len(self.backends))
        self._round, self._refresh_at = None, time.monotonic() + gap_s
        listing = [
            one for one in self.backends.values() if one.usable and not one.identity.needs_key
        ]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(REFRESH_PATIENCE_S):
                await asyncio.gather(*(backend.refresh() for backend in listing))

    def _forget(self) -> None:
        self.changes += 1
        self._servers = None
