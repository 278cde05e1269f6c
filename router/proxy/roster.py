"""The backends as the operator describes them: roles, budgets, and their models' settings."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field

from router.fleet.backend import Backend
from router.fleet.encoder_events import EncoderEvents
from router.fleet.fleet import Fleet, GroupRoute, Route
from router.fleet.identity import Group
from router.fleet.rank import Rank
from router.policy.target import Target
from router.protocol.edit import Edits
from router.settings import BackendSettings, ModelSettings, Settings

_NO_MODEL_SETTINGS = ModelSettings()


@dataclass(frozen=True, slots=True)
class Place:
    backend: Backend
    rank: Rank
    group: Group
    role: str
    budget_tokens: float


@dataclass(slots=True)
class Lineup:
    """The targets that can serve one model now."""

    settings: ModelSettings
    places: dict[Target, Place] = field(default_factory=dict)
    route: Route = field(default_factory=Route)  # all but the encoders
    by_role: dict[str, list[Target]] = field(default_factory=dict)

    @property
    def has_roles(self) -> bool:
        return len(self.by_role) > 1

    def part_of(self, place: Place) -> GroupRoute:
        return self.route.groups[place.group]


class Roster:
    def __init__(self, fleet: Fleet, settings: Settings) -> None:
        self.members: dict[str, BackendSettings] = {}
        self._fleet = fleet
        self._settings = settings
        self._encoder_events = EncoderEvents(fleet)
        self._changing = asyncio.Lock()
        self._seen = -1
        self._lineups: dict[str | None, Lineup] = {}
        self._models: dict[str, ModelSettings] = {}
        self._edits: Edits | None = None

    async def keep(self, members: Iterable[BackendSettings]) -> None:
        """Makes these the backends."""
        async with self._changing:
            self.members = {member.url: member for member in members}
            await self._fleet.keep(self.members)
            for url, member in self.members.items():
                self._fleet.backends[url].expects_cache = member.role != "encode"
            endpoints = {url: one.ec_events for url, one in self.members.items() if one.ec_events}
            await self._encoder_events.follow(endpoints)

    async def close(self) -> None:
        await self._encoder_events.close()

    @property
    def edits(self) -> Edits | None:
        """None if bodies pass as they are."""
        if self._seen != self._fleet.changes:
            self._catch_up()
        return self._edits

    def lineup(self, model: str | None) -> Lineup:
        if self._seen != self._fleet.changes:
            self._catch_up()
        lineup = self._lineups.get(model)
        if lineup is None:
            lineup = self._line_up(model)
            if (model or "") in self._models:  # else any client could make the table grow
                self._lineups[model] = lineup
        return lineup

    def largest_budget(self, model: str | None) -> float:
        """Of the model's backends, available or not."""
        budgets = [
            _budget(member)
            for url, member in self.members.items()
            if member.role != "encode"
            and (backend := self._fleet.backends.get(url))
            and (not model or model in backend.model_names or not backend.model_names)
        ]
        return max(budgets, default=0)

    def _catch_up(self) -> None:
        self._seen, self._lineups = self._fleet.changes, {}
        configured = self._settings.models
        self._models = dict(configured)
        for backend in self._fleet.backends.values():
            cards = backend.identity.cards.values()
            # A model's other names, and its adapters, share its settings.
            names = [name for card in cards if not card.parent for name in (card.id, card.root)]
            names += backend.model_names[:1]
            shared = next((configured[name] for name in names if name in configured), None)
            for name in ("", *backend.model_names):
                self._models.setdefault(name, shared or _NO_MODEL_SETTINGS)
        roles = {member.role for member in self.members.values()}
        edits = Edits(
            self._settings.frontend_decoding,
            "encode" in roles,
            "prefill" in roles and "decode" in roles,
            {
                name: model.mm_processor_kwargs
                for name, model in self._models.items()
                if model.mm_processor_kwargs
            },
        )
        self._edits = edits if edits != Edits() else None

    def _line_up(self, model: str | None) -> Lineup:
        lineup = Lineup(self._models.get(model or "", _NO_MODEL_SETTINGS))
        for group, part in self._fleet.route(model).groups.items():
            for backend in part.backends:
                member = self.members.get(backend.url) or BackendSettings(url=backend.url)
                if member.role != "encode":
                    lineup.route.add(backend, part.adapter)
                for rank in backend.ranks.values():
                    if rank.target.available:
                        place = Place(backend, rank, group, member.role, _budget(member))
                        lineup.places[rank.target] = place
                        lineup.by_role.setdefault(member.role, []).append(rank.target)
                        if member.max_num_batched_tokens:
                            rank.target.batch_tokens = member.max_num_batched_tokens
        return lineup


def _budget(member: BackendSettings) -> float:
    """vLLM raises a budget that was not set to fit the model's largest item."""
    return member.max_num_batched_tokens or float("inf")
