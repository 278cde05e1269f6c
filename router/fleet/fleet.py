"""The backends, and which of them can serve each model."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import aiohttp
import zmq

from router.cache.index import CacheIndex
from router.fleet.backend import Backend, Intervals, Links
from router.fleet.identity import Group
from router.fleet.inbox import event_context
from router.fleet.rank import Rank
from router.policy.target import EngineReport, Target
from router.protocol.errors import ApiError

REFRESH_PATIENCE_S = 1.0
MIN_REFRESH_GAP_S = 0.1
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
        session: aiohttp.ClientSession,
        credentials: Mapping[str, str],
        index: CacheIndex,
        on_report: Callable[[Target, EngineReport], None],
        intervals: Intervals,
    ) -> None:
        self.backends: dict[str, Backend] = {}
        self.any_model = Route()
        self._by_model: dict[str, Route] = {}
        self._unlisted = Route()  # backends that would not list their models, so may serve any
        self.via = f"1.1 warmroute-{secrets.token_hex(8)}"
        self._refresh_at = 0.0
        self._events = event_context()
        self._events.set(zmq.MAX_SOCKETS, _MAX_EVENT_SOCKETS)
        self._links = Links(
            session, credentials, self._events, index, self._rebuild, on_report, self.via, intervals
        )

    async def keep(self, urls: Iterable[str]) -> None:
        """Makes these the backends. Requests that are open on others run to their end."""
        before = self.backends
        self.backends = {
            url: before.get(url) or Backend(url, self._links) for url in dict.fromkeys(urls)
        }
        self._rebuild()
        for url in before.keys() - self.backends.keys():
            await before[url].close()

    async def close(self) -> None:
        await self.keep(())
        self._events.destroy(linger=0)

    def ranks(self) -> Iterator[tuple[Backend, Rank]]:
        for backend in self.backends.values():
            for rank in backend.ranks.values():
                yield backend, rank

    def route(self, model: str | None) -> Route:
        return self._by_model.get(model, self._unlisted) if model else self.any_model

    async def find_route(self, model: str | None) -> Route:
        """For when `route` is empty: an adapter may have been loaded just now. Raises ApiError."""
        if model and model not in self._by_model and self.any_model.targets:
            await self.refresh()
        route = self.route(model)
        if route.targets:
            return route
        if not self.any_model.targets:
            raise ApiError(503, "no_backend", "No backend is available.")
        if model in self._by_model:
            raise ApiError(503, "no_backend", f"No backend that serves `{model}` is available.")
        served = ", ".join(sorted(self._by_model)[:_MODELS_NAMED])
        message = f"The model `{(model or '')[:200]}` does not exist. Served here: {served}."
        raise ApiError(404, "unknown_model", message, "model")

    async def refresh(self) -> None:
        """Requests that come close together share a round, so typos cannot flood the engines."""
        now = time.monotonic()
        if self._refresh_at < now:
            self._refresh_at = max(now, self._refresh_at + MIN_REFRESH_GAP_S)
        await asyncio.sleep(self._refresh_at - now)
        usable = [backend for backend in self.backends.values() if backend.usable]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(REFRESH_PATIENCE_S):
                await asyncio.gather(*(backend.refresh() for backend in usable))

    def _rebuild(self) -> None:
        self.any_model, self._unlisted, self._by_model = Route(), Route(), {}
        for backend in self.backends.values():
            cards = backend.identity.cards
            self.any_model.add(backend, None)
            if not cards:
                self._unlisted.add(backend, None)
            for name in backend.model_names:
                adapter = name if name in cards and cards[name].parent else None
                self._by_model.setdefault(name, Route()).add(backend, adapter)
        for backend in self.backends.values():
            # A backend that fails some requests is better than none.
            if backend.is_resting and not self._can_spare(backend):
                backend.end_rest()

    def _can_spare(self, backend: Backend) -> bool:
        routes = [self._by_model[name] for name in backend.model_names] or [self._unlisted]
        return all(route.targets for route in routes)
