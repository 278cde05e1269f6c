"""What is known of one server. Its `Monitor` keeps that up to date."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from router.cache.backend import BackendCache
from router.cache.index import CacheIndex
from router.cache.turnover import Turnover
from router.engines.base import Bootstrap, RankMetrics
from router.engines.identity import Group, Identity, ModelCard, parse_models
from router.fleet.adapters import AdapterSlots
from router.fleet.health import Breaker, Health
from router.fleet.levels import COSTS, LEVELS, cure
from router.fleet.subscriber import StreamStatus
from router.log import Warnings, log
from router.policy.target import Target
from router.protocol.apis import Api
from router.settings import BackendSettings


@dataclass(slots=True)
class Timed:
    """A request whose reply told no hit. It had at most what the engine's counter has gained."""

    seconds: float
    prompt_tokens: int
    hit_counter: float  # when it was sent
    scrapes: int = 0  # since its end, of which the first may have been under way


@dataclass(slots=True, eq=False, kw_only=True)
class Rank(Target):
    """One data-parallel rank, which has a cache and a queue of its own."""

    backend: "Backend"
    number: int
    health: Health
    pin: str | None = None  # the header value that selects it, if there is a choice
    kv_source: tuple[str, int] | None = None  # where others pull from it
    awake: bool = True
    tells_capacity: bool = False
    figures: RankMetrics = field(default_factory=RankMetrics)  # as last scraped
    counted: Counter[str] = field(default_factory=Counter)  # its counters' rise since we joined
    timed: Timed | None = None
    content_cache: BackendCache
    turnovers: tuple[Turnover, Turnover]
    stream: StreamStatus = field(default_factory=StreamStatus)
    slots: AdapterSlots = field(default_factory=AdapterSlots)

    @property
    def family(self) -> Group:
        return self.backend.group.family

    @property
    def is_up(self) -> bool:
        return self.available and not self.health.is_ejected

    def obeys(self, api: Api | None) -> bool:
        """Whether a request that is meant for this rank reaches it."""
        backend = self.backend
        return not self.pin or backend.engine.obeys_rank_header(api, backend.identity.version)

    def take_figures(self, figures: RankMetrics) -> None:
        before, self.figures, self.awake = self.figures, figures, figures.awake
        self.health.has_progressed |= figures.progress != before.progress
        if before.queried is not None and (queried := (figures.queried or 0) - before.queried) >= 0:
            hit = max(0.0, figures.hit - before.hit)
            self.counted.update(queried_tokens=int(queried), hit_tokens=int(hit))
            self.counted["loaded_tokens"] += int(max(0.0, figures.loaded - before.loaded))
            if (written := queried - hit + figures.generated - before.generated) > 0:
                self.note_written(written)
        if timed := self.timed:
            timed.scrapes += 1
            if timed.scrapes > 1:
                self.timed, most_hit = None, abs(figures.hit - timed.hit_counter)
                self.health.learn_pace(timed.seconds, int(timed.prompt_tokens - most_hit))
        # Sleep empties the cache, but the event that says so waits for the next step. Until then
        # a replay brings the old blocks back, so clearing once is not enough.
        if not self.awake:
            self.cache.clear_gpu()
            self.forget_history()

    def note_written(self, tokens: float) -> None:
        """What the engine has added to its cache, by which its histories age."""
        for turnover in self.turnovers:
            turnover.note(tokens)

    def forget_history(self) -> None:
        """A subscriber notices a restart by itself, and may have followed the new engine since."""
        self.encoder.clear()
        self.content_cache.reset()
        if not self.cache.has_events:
            self.cache.reset()


class Backend:
    """An engine, or a render server, which has no ranks."""

    def __init__(
        self, settings: BackendSettings, index: CacheIndex, on_change: Callable[[], None]
    ) -> None:
        self.url = settings.url
        self.settings = settings
        self.identity = Identity()
        self.engine = self.identity.engine
        self.group = self.identity.group
        self.bootstrap: Bootstrap | None = None
        self.served_name: str | None = None  # from its metrics, in case it lists no models
        self.warnings = Warnings(self.url)
        self.healthy = False  # by its probes
        self.is_refusing = False  # connections
        self.usable = False
        # Why it takes no new work: "asked" by POST /drain, or "removed" from discovery.
        self.drains: set[str] = set()
        self.draining_since = math.inf
        self.restarts = 0
        self.recheck = asyncio.Event()  # has it identified anew at once
        # If it checks keys: one that it has accepted, and its reply to /v1/models for that.
        self.authorization: str | None = None
        self.listing = b""
        self.levels: dict[str, str | None] = dict.fromkeys(LEVELS)  # None until it has shown
        self.missing_routes: dict[str, Breaker] = {}  # by path
        self.max_model_len = math.inf  # also if it does not say
        self.has_fp8_cache = False
        self.adapters: frozenset[str] = frozenset()
        self.ranks: dict[int, Rank] = {}
        self._index = index
        self._on_change = on_change
        self.keep_ranks([] if settings.role == "render" else [0])

    @property
    def role(self) -> str:
        """An engine that can have only one needs no setting."""
        return self.bootstrap.role if self.bootstrap else self.settings.role

    @property
    def model_names(self) -> list[str]:
        return list(self.identity.cards or filter(None, [self.served_name]))

    @property
    def budget_tokens(self) -> float:
        """An engine raises a budget that was not set to fit the model's largest item."""
        return self.settings.max_num_batched_tokens or math.inf

    def with_key(self, headers: Mapping[str, str]) -> dict[str, str]:
        accepted = self.authorization
        return {"Authorization": accepted, **headers} if accepted else {**headers}

    def set_drain(self, reason: str, holds: bool) -> None:
        if holds == (reason in self.drains):
            return
        if not self.drains:
            self.draining_since = time.monotonic()
            log.info("%s drains, and gets no new requests", self.url)
        self.drains ^= {reason}
        if not self.drains:
            log.info("%s no longer drains", self.url)
        self.update(changed=True)

    def note_restart(self) -> None:
        self.restarts += 1
        self.set_drain("asked", False)

    def advise(self, topic: str, holds: bool = True, *details: object) -> None:
        self.warnings.warn(topic, self.engine.ADVICE[topic].format(*details), holds)

    def set_level(self, of: str, level: str | None, lacks_flag: bool = True) -> None:
        self.levels[of] = level
        self.warnings.pop(of, None)
        if level in COSTS and lacks_flag and of in self.engine.FLAGS:
            self.warnings.warn(of, f"{COSTS[level]}. {cure(self.engine, of)}")

    def note_unreachable(self) -> None:
        """Whatever listens there next may be another engine, so it is identified before use."""
        if not self.is_refusing:
            self.is_refusing = True
            self.update()
            self.recheck.set()

    def set_identity(self, identity: Identity) -> None:
        changed, self.identity, self.engine = identity != self.identity, identity, identity.engine
        if not identity.needs_key:
            self.listing = identity.listing
            if changed:
                self._read_cards(identity.cards.values())
        self.update(changed)

    def set_keyed_listing(self, listing: bytes) -> None:
        before, self.listing = (self.max_model_len, self.served_name), listing
        self._read_cards(cards := parse_models(listing))
        if not self.engine.REFUSES_UNKNOWN_MODELS:  # so it would answer for other engines' models
            self.served_name = next((x.id for x in cards if not x.parent), self.served_name)
        self.update((self.max_model_len, self.served_name) != before)

    def _read_cards(self, cards: Collection[ModelCard]) -> None:
        lengths = (card.max_model_len for card in cards if not card.parent)
        self.max_model_len = next(lengths, None) or math.inf
        self.adapters = frozenset(card.id for card in cards if card.parent)

    def set_bootstrap(self, bootstrap: Bootstrap | None) -> None:
        role, self.bootstrap = self.role, bootstrap
        self.update(role != self.role)

    def keep_ranks(self, numbers: list[int]) -> None:
        if numbers == list(self.ranks):
            return
        before = self.ranks
        self.ranks = {one: before.pop(one) if one in before else self._rank(one) for one in numbers}
        for rank in before.values():
            rank.available = rank.is_draining = False
            rank.cache.reset()
            rank.content_cache.reset()
        self.update(changed=True)

    def _rank(self, number: int) -> Rank:
        health = Health(self.warnings, f"rank {number}")
        cache, by_content = self._index.add_backend(), self._index.add_backend()
        return Rank(
            cache,
            available=False,
            backend=self,
            number=number,
            health=health,
            content_cache=by_content,
            turnovers=(Turnover(cache), Turnover(by_content)),
        )

    def update(self, changed: bool = False) -> None:
        """Call it after any change that may move a route."""
        self.usable, self.group = self.healthy and not self.is_refusing, self.identity.group
        if not self.identity.cards:
            self.group = self.group._replace(served_name=self.served_name)
        for position, rank in enumerate(self.ranks.values()):
            if len(self.ranks) > 1:
                rank.pin = self.engine.rank_pin(self.identity.version, position, rank.number)
            else:
                rank.pin = None
            was_available, is_running = rank.available, self.usable and rank.awake
            rank.available, rank.group = is_running and not self.drains, self.group
            rank.is_draining = is_running and bool(self.drains)
            rank.is_new = rank.available and (rank.is_new or not was_available)
            changed |= rank.available != was_available
            # Where any name is answered, an adapter's own name gets the base model.
            rank.adapters = self.adapters if self.engine.REFUSES_UNKNOWN_MODELS else ()
            if self.settings.kv_source and self.engine.PULLS:
                host, _, port = self.settings.kv_source.rpartition(":")
                rank.kv_source = host, int(port) + rank.number
            else:
                rank.kv_source = None
            rank.batch_tokens = self.settings.max_num_batched_tokens or rank.batch_tokens
        if changed:
            self._on_change()
