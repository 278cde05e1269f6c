"""The backends, and which of them can serve each model."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

from cachetools import LRUCache

from router.cache.index import CacheIndex
from router.engines.identity import Group
from router.fleet.backend import Backend, Rank
from router.fleet.publishers import Publishers
from router.protocol.edit import Edits
from router.protocol.errors import ApiError
from router.settings import BackendSettings, ModelSettings, Settings

MAX_UNLISTED = 4096
_MODELS_NAMED = 8
_NO_SETTINGS = ModelSettings()


@dataclass(slots=True)
class Replicas:
    """The backends of a route that make the same layout of a request."""

    group: Group
    adapter: str | None
    renderer_prints: frozenset[str] = frozenset()  # the fingerprints of its render servers
    backends: list[Backend] = field(default_factory=list)
    ranks: list[Rank] = field(default_factory=list)


@dataclass(slots=True)
class Route:
    """The ranks that can serve one model now."""

    settings: ModelSettings
    ranks: list[Rank] = field(default_factory=list)  # all but the encoders
    encoders: list[Rank] = field(default_factory=list)
    groups: dict[Group, Replicas] = field(default_factory=dict)
    roles: set[str] = field(default_factory=set)
    context_lengths: set[float] = field(default_factory=set)
    is_adapter: bool = False
    has_equal_weights: bool = True  # false for an adapter's name that may stand for several
    reads_raw_pixels: bool = True  # all of them do
    has_sources: bool = False  # engines that may pull
    has_pairs: bool = False  # engines that cannot serve alone


class _Routes(dict[str | None, Route]):
    def __init__(self, find: Callable[[str | None], Route]) -> None:
        self._find = find

    def __missing__(self, model: str | None) -> Route:
        return self._find(model)


class Fleet:
    def __init__(self, settings: Settings, index: CacheIndex) -> None:
        self.backends: dict[str, Backend] = {}
        self.render_servers: dict[str, Backend] = {}
        self.routes = _Routes(self._find_route)  # by model; None stands for any
        self.publishers = Publishers()
        self._settings = settings
        self._index = index
        # Names that an engine served before it listed them: its group, and who has refused them.
        self._unlisted: LRUCache[str, tuple[Group, set[str]]] = LRUCache(MAX_UNLISTED)
        self._departed_models: set[str] = set()

    def keep(self, members: Iterable[BackendSettings]) -> None:
        """Makes these the servers. Of two entries for one the later counts."""
        backends: dict[str, Backend] = {}
        render_servers: dict[str, Backend] = {}
        for member in members:
            is_render = member.role == "render"
            known = (self.render_servers if is_render else self.backends).get(member.url)
            server = known or Backend(member, self._index, self._forget)
            (render_servers if is_render else backends)[member.url] = server
            if server.settings != member:
                server.settings = member
                server.recheck.set()
        for url in self.backends.keys() - backends.keys():
            self._departed_models.update(self.backends[url].model_names[:1])
        self.backends, self.render_servers = backends, render_servers
        self._forget()

    def _forget(self) -> None:
        self.routes.clear()
        for name in ("ranks", "keyed", "by_model", "_base_models", "_model_settings", "edits"):
            vars(self).pop(name, None)

    @cached_property
    def ranks(self) -> list[Rank]:
        return [rank for backend in self.backends.values() for rank in backend.ranks.values()]

    @cached_property
    def keyed(self) -> list[Backend]:
        """Those that check their callers' keys."""
        return [backend for backend in self.backends.values() if backend.identity.needs_key]

    @cached_property
    def by_model(self) -> dict[str, list[Backend]]:
        """Available or not."""
        found = defaultdict(list)
        for backend in self.backends.values():
            for name in backend.model_names:
                found[name].append(backend)
        return dict(found)

    @cached_property
    def _model_settings(self) -> dict[str, ModelSettings]:
        configured = self._settings.models
        found = dict(configured)
        for backend in self.backends.values() if configured else ():
            # A model's other names, and its adapters, share its settings.
            cards = backend.identity.cards.values()
            names = [name for card in cards if not card.parent for name in (card.id, card.root)]
            names += backend.model_names[:1]
            shared = next((configured[name] for name in names if name in configured), _NO_SETTINGS)
            found = dict.fromkeys(("", *backend.model_names), shared) | found
        return found

    @cached_property
    def edits(self) -> Edits | None:
        """None if bodies pass as they are."""
        roles = {backend.role for backend in self.backends.values()}
        models = self._model_settings.items()
        edits = Edits(
            self._settings.frontend_decoding,
            "encode" in roles,
            "prefill" in roles and "decode" in roles,
            {name: one.mm_processor_kwargs for name, one in models if one.mm_processor_kwargs},
        )
        return edits if edits != Edits() else None

    def serving(self, model: str | None) -> list[Backend]:
        """Available or not. One that would not list its models may serve any."""
        backends = self.backends.values()
        if not model:
            return list(backends)
        listing = self.by_model.get(model, [])
        if model in self._unlisted:
            group, refusing = self._unlisted[model]
            alike = [one for one in backends if one.group == group and one.url not in refusing]
            listing = listing + [
                one for one in alike if one not in listing and self.may_try_unlisted(one, model)
            ]
        return listing or [
            one
            for one in backends
            if not one.identity.cards
            and (self.may_try_unlisted(one, model) or model.startswith(f"{one.served_name}:"))
        ]

    def may_be_unlisted(self, model: str) -> bool:
        """A LoRA resolver loads an adapter on first use, and only then does the engine list it."""
        return all(model in one.adapters for one in self.by_model.get(model, ()))

    def may_try_unlisted(self, backend: Backend, model: str | None) -> bool:
        """One that takes any name would answer for another model, which is misspelt or absent."""
        if backend.engine.REFUSES_UNKNOWN_MODELS:
            return True
        return len(self._base_models) <= 1 and model not in self._departed_models

    @cached_property
    def _base_models(self) -> set[str]:
        return {name for one in self.backends.values() for name in one.model_names[:1]}

    def note_unlisted(self, model: str, server: Backend, refusing: Iterable[Backend]) -> None:
        """One engine has served it, so its like are taken to, until they refuse."""
        self._unlisted[model] = server.group, {one.url for one in refusing}
        self.routes.clear()

    def note_refusal(self, model: str, backend: Backend) -> None:
        if model in self._unlisted:
            self._unlisted[model][1].add(backend.url)
            self.routes.pop(model, None)

    def _find_route(self, model: str | None) -> Route:
        route = Route(self._model_settings.get(model or "", _NO_SETTINGS))
        serving = self.serving(model)
        route.is_adapter = any(model in backend.adapters for backend in serving)
        if route.is_adapter or model in self._unlisted:
            cards = (backend.identity.cards.get(model or "") for backend in serving)
            paths = {card and card.root for card in cards}
            route.has_equal_weights = len(paths) == 1 and None not in paths
        for backend in serving:
            if not (ranks := [rank for rank in backend.ranks.values() if rank.available]):
                continue
            route.roles.add(backend.role)
            route.reads_raw_pixels &= backend.engine.reads_raw_pixels(backend.identity.version)
            route.has_sources |= bool(backend.settings.kv_source)
            route.has_pairs |= bool(backend.bootstrap)
            if backend.role == "encode":
                route.encoders += ranks
                continue
            route.context_lengths.add(backend.max_model_len)
            adapter = model if route.is_adapter else None
            if (group := backend.group) not in route.groups:
                route.groups[group] = Replicas(group, adapter, self._renderer_prints(group))
            replicas = route.groups[group]
            replicas.backends.append(backend)
            replicas.ranks += ranks
            route.ranks += ranks
        # Else any client could make the table grow.
        if not model or model in self.by_model or model in self._unlisted:
            self.routes[model] = route
        return route

    def _renderer_prints(self, group: Group) -> frozenset[str]:
        groups = [server.group for server in self.render_servers.values()]
        return frozenset(x.fingerprint for x in groups if x.fingerprint and x.agrees_with(group))

    def why_unrouted(self, model: str | None) -> ApiError:
        if not self.routes[None].roles:
            return ApiError(503, "no_backend", "No backend is available.")
        if self.routes[model].encoders:
            return ApiError(503, "no_backend", "No backend that generates is available.")
        if model in self.by_model:
            return ApiError(503, "no_backend", f"No backend that serves `{model}` is available.")
        served = ", ".join(heapq.nsmallest(_MODELS_NAMED, self.by_model))
        message = f"The model `{(model or '')[:200]}` does not exist. Served here: {served}."
        return ApiError(404, "unknown_model", message, "model")
