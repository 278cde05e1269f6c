"""Decides where a request goes. It does no I/O, so the server and the simulator both run it."""

import heapq
import math
from collections.abc import Callable, Hashable, Sequence
from typing import cast

from router.cache.index import CacheIndex
from router.fleet.adapters import with_a_slot
from router.fleet.backend import Backend, Rank
from router.fleet.fleet import Fleet, Route
from router.layout.resolver import Lookup
from router.policy.demand import Demand
from router.policy.dispatcher import Booking, Dispatcher, Offer, QueueFullError
from router.policy.target import EngineReport
from router.protocol.apis import GENERATING, JSON_PASS_THROUGH, TOKENIZING
from router.protocol.errors import ApiError
from router.protocol.prompt import Prompt
from router.routing.context import are_counted, longer_than_refused, with_room
from router.routing.job import Fault, Job, last_error, still_allowed
from router.routing.plan import Observer, Plan
from router.routing.stats import Stats

# A decoder computes this much itself sooner than a prefiller and a transfer could.
LOCAL_PREFILL_TOKENS, LOCAL_PREFILL_SHARE = 256, 0.25
# What a prompt without a layout weighs: most large ones are audio or images, not tokens.
_BYTES_PER_TOKEN, _MAX_GUESSED_TOKENS = 4, 8192
MAX_UNLISTED_TRIES = 8  # which bounds the cost of a misspelt model

Prompts = dict[Hashable, Prompt]


class Core:
    def __init__(
        self,
        fleet: Fleet,
        index: CacheIndex,
        dispatcher: Dispatcher,
        stats: Stats,
        clock: Callable[[], float],
    ) -> None:
        self.observer = Observer()
        self._fleet = fleet
        self._index = index
        self._dispatcher = dispatcher
        self._stats = stats
        self._clock = clock
        self._held: dict[Demand, Job] = {}

    @property
    def wake_at(self) -> float | None:
        """When `release` is next due, if nothing else happens."""
        return self._dispatcher.wake_at

    def submit(self, job: Job, prefill: Plan | None = None) -> Plan | None:
        """None if the job is held: it then comes out of `release`. Raises ApiError.

        After a `prefill` stage it chooses a decoder, by load alone.
        """
        if prefill:
            prompts: Prompts = {prefill.rank.group: Prompt.unknown(prefill.prompt_tokens)}
            demand = _demand(job, self._with_a_slot(job, self.decoders(prefill)), prompts)
            demand.is_prefilled = True
        else:
            demand = self._first_demand(job)
            if job.faults:
                self._stats.retries[job.faults[-1].reason] += 1
        try:
            booking = self._dispatcher.submit(demand, self._clock())
        except QueueFullError as full:
            error = ApiError(429, "queue_full", "Every backend is busy, and the queue is full.")
            raise error.with_header("Retry-After", full.retry_after_s) from None
        if booking:
            return self._plan(job, demand, booking)
        self._held[demand] = job
        return None

    def release(self) -> list[tuple[Job, Plan | None]]:
        """The held jobs that can go now. One has no plan if all its candidates have gone."""
        return [
            (job := self._held.pop(demand), self._plan(job, demand, booking) if booking else None)
            for demand, booking in self._dispatcher.release(self._clock())
        ]

    def withdraw(self, job: Job) -> None:
        demand = next(demand for demand, held in self._held.items() if held is job)
        del self._held[demand]
        self._dispatcher.withdraw(demand)

    def report(self, rank: Rank, report: EngineReport) -> None:
        self._dispatcher.report(rank, report, self._clock())
        self.observer.made_room()

    def explain(self, job: Job) -> tuple[Offer, list[Offer]]:
        """What `submit` would choose, and the cost of every rank. Raises ApiError."""
        demand, now = self._first_demand(job), self._clock()
        ranks = self._fleet.routes[job.request.model].ranks
        ranks = [rank for rank in ranks if rank.backend not in job.sender.refused_by]
        chosen, _ = self._dispatcher.explain(demand, now)
        demand.candidates = ranks
        _, offers = self._dispatcher.explain(demand, now)
        return next(offer for offer in offers if offer.target is chosen), offers

    def fallbacks(self, plan: Plan, count: int) -> dict[Rank, int]:
        """The best other backends that take the plan's headers and body, each with its hit."""
        first, prompt = plan.rank, plan.booking.forecast.prompt
        ranks = [
            rank
            for rank in plan.candidates
            if rank is not first and rank.is_up and rank.pin == first.pin
            if rank.group == first.group and plan.suits(rank)
        ]
        if not ranks or plan.job.request.has_side_effect:
            return {}
        hits = self._index.match(prompt, [rank.cache_for(prompt) for rank in ranks], self._clock())
        held = ((rank, hit.tokens) for rank, hit in zip(ranks, hits, strict=True))
        return dict(heapq.nsmallest(count, held, key=lambda one: (-one[1], one[0].in_flight)))

    def rebook(self, job: Job, rank: Rank, predicted_tokens: int) -> Plan:
        """For a request that a gateway has already sent there.

        It is not held or timed. Nor is it checked, since the index may know its own blocks by now.
        """
        prompts = {rank.group: Prompt.unknown(_guessed_tokens(job))}
        if lookup := job.lookups.get(rank.group):
            prompts[rank.group] = lookup.prompt
        demand = _demand(job, [rank], prompts)
        demand.generates = False
        self._stats.retries["fallback"] += 1
        booking = self._dispatcher.submit(demand, self._clock())
        assert booking
        plan = self._plan(job, demand, booking)
        plan.is_checked, plan.predicted_tokens = False, predicted_tokens
        plan.basis = "estimated" if plan.basis == "exact" else plan.basis
        return plan

    def usable(self, job: Job, faults: Sequence[Fault]) -> list[Rank]:
        """The ranks that could take the job after these faults. Raises ApiError."""
        route = self._route(job)
        ranks = route.ranks
        if job.owner:  # which may be draining, but no other can answer
            draining = [rank for rank in job.owner.ranks.values() if rank.is_draining]
            ranks = draining or [rank for rank in ranks if rank.backend is job.owner]
        if refusing := job.sender.refused_by:
            ranks = [rank for rank in ranks if rank.backend not in refusing]
        if job.gateway and ranks and not (ranks := [x for x in ranks if job.gateway(x.backend)]):
            raise ApiError(503, "no_backend", "No backend that the gateway may use is available.")
        if job.sender.needs_salt and ranks:
            ranks = _isolating(ranks, job.request.path)
        if route.settings.prefix_lm and ranks and job.api and job.request.outline().media_at:
            ranks = self._fitting(job, ranks)
        is_mixed = len(route.context_lengths) > 1 and job.request.path in GENERATING
        prompts = {x: job.lookups[x].longest for x in _prompts(job, route)} if is_mixed else None
        if prompts and are_counted(prompts):  # else a shorter one is still worth a try, as the last
            ranks, prompts = with_room(ranks, job.request, prompts), None
        if faults:
            ranks = still_allowed(longer_than_refused(ranks, faults), faults)
        # A backend that fails some requests is better than none.
        ranks = [rank for rank in ranks if not rank.health.is_ejected] or ranks
        return with_room(ranks, job.request, prompts) if prompts else ranks

    def lacks_longer(self, job: Job, refusing: Backend) -> bool:
        """Whether the fleet has a longer context for the job, though it cannot go there now."""
        lookup = job.lookups.get(refusing.group)
        tokens = lookup.prompt.total_tokens if lookup and lookup.prompt.exact else 0
        return not job.owner and any(
            max(refusing.max_model_len, tokens) < one.max_model_len < math.inf
            for one in self._fleet.serving(job.request.model)
            if one.role != "encode" and one not in job.sender.refused_by
        )

    def decoders(self, prefill: Plan) -> list[Rank]:
        ranks = _with_role(self.usable(prefill.job, prefill.job.faults), "decode")
        return [rank for rank in ranks if rank.family == prefill.rank.family]

    def _plan(self, job: Job, demand: Demand, booking: Booking) -> Plan:
        candidates = cast("list[Rank]", demand.candidates)
        adapter = self._adapter(job)
        return Plan(job, booking, candidates, self._stats, self._clock, self.observer, adapter)

    def _route(self, job: Job) -> Route:
        return self._fleet.routes[None if job.is_unlisted else job.request.model]

    def _adapter(self, job: Job) -> str | None:
        is_adapter = job.is_unlisted or self._fleet.routes[job.request.model].is_adapter
        return job.request.model if is_adapter and job.request.path not in TOKENIZING else None

    def _first_demand(self, job: Job) -> Demand:
        """Raises ApiError."""
        route = self._route(job)
        prompts = _prompts(job, route)
        demand = _demand(job, self._first_choices(job, route, prompts), prompts)
        if route.has_sources and route.has_equal_weights and job.may_pull:
            # The engine may choose another rank than the one named, even the source itself.
            demand.may_pull = all(rank.obeys(job.api) for rank in route.ranks if rank.pin)
        return demand

    def _with_a_slot(self, job: Job, ranks: list[Rank]) -> list[Rank]:
        adapter = self._adapter(job)
        return with_a_slot(adapter, ranks, self._clock()) if adapter and ranks[1:] else ranks

    def _first_choices(self, job: Job, route: Route, prompts: Prompts) -> list[Rank]:
        """Where the job may start. Raises ApiError if that is nowhere."""
        ranks, model = self.usable(job, job.faults), job.request.model
        if job.is_unlisted:
            ranks = [rank for rank in ranks if self._fleet.may_try_unlisted(rank.backend, model)]
            ranks = _likeliest_to_serve(ranks, job.refusing_model)
        if ranks:
            return self._with_a_slot(job, self._by_role(job, route, ranks, prompts))
        if job.is_unlisted and (job.refusing_model or not job.faults):
            raise self._fleet.why_unrouted(model)
        raise last_error(job.faults)

    def _by_role(self, job: Job, route: Route, ranks: list[Rank], prompts: Prompts) -> list[Rank]:
        if route.has_pairs and job.api and not job.owner:
            return _without_unpaired(ranks, job.faults)
        if len(route.roles) == 1 or job.owner:
            return ranks
        decoders = _with_role(ranks, "decode")
        decodable = {rank.family for rank in decoders}
        prefillers = [rank for rank in _with_role(ranks, "prefill") if rank.family in decodable]
        if not (prefillers and job.may_hand_over):
            # Any of them can do the whole job, but those that are meant for it come first.
            return _with_role(ranks, "combined", "decode") or ranks
        holders = [rank for rank in decoders if self._holds_nearly_all(rank, prompts[rank.group])]
        return holders or prefillers + _with_role(ranks, "combined")

    def _holds_nearly_all(self, rank: Rank, prompt: Prompt) -> bool:
        (hit,) = self._index.match(prompt, [rank.cache_for(prompt)], self._clock())
        spare = min(LOCAL_PREFILL_TOKENS, LOCAL_PREFILL_SHARE * prompt.total_tokens)
        spare = max(spare, rank.cache.geometry.block_tokens)  # the last block is never a hit
        return 0 < hit.tokens >= prompt.total_tokens - spare

    def _fitting(self, job: Job, ranks: list[Rank]) -> list[Rank]:
        """A prefix-LM model cannot split an item over steps, and hangs on one that is larger."""
        roomiest = max(rank.backend.budget_tokens for rank in ranks)
        needed = {
            group: max((item.length for item in prompt.layout.media), default=0)
            if prompt.exact
            else roomiest
            for group, prompt in _prompts(job, self._route(job)).items()
        }
        if fits := [rank for rank in ranks if rank.backend.budget_tokens >= needed[rank.group]]:
            return fits
        serving, tokens = self._fleet.serving(job.request.model), int(min(needed.values()))
        most = max(one.budget_tokens for one in serving if one.role != "encode")
        if tokens <= most:
            message = f"No backend that can take a media item of {tokens:,} tokens is available."
            raise ApiError(503, "no_backend", message)
        message = f"A media item takes {tokens:,} tokens, and this model cannot split one."
        raise ApiError(400, "bad_media", f"{message} The most that a backend takes is {most:,}.")


def _prompts(job: Job, route: Route) -> Prompts:
    prompts: Prompts = {}
    for group in route.groups:
        if not (lookup := job.lookups.get(group)):
            lookup = job.lookups[group] = Lookup(Prompt.unknown(_guessed_tokens(job)), "failed")
        prompts[group] = lookup.prompt
    return prompts


def _guessed_tokens(job: Job) -> int:
    prompts = job.request.prompts if job.request.is_text else 1
    return min(job.body.size // _BYTES_PER_TOKEN + 1, prompts * _MAX_GUESSED_TOKENS)


def _demand(job: Job, ranks: list[Rank], prompts: Prompts) -> Demand:
    request, (name, priority, _) = job.request, job.sender.tenant
    priority = request.priority if priority is None else priority
    limit, generates = request.max_output_tokens, request.path in GENERATING
    demand = Demand(ranks, prompts, name, priority, request.streamed, limit, generates)
    demand.batch, demand.samples = request.prompts, request.samples
    return demand


def _likeliest_to_serve(ranks: list[Rank], refusing: list[Backend]) -> list[Rank]:
    """For a name that none lists: each base model first, and there the engines with adapters."""
    if len(refusing) >= MAX_UNLISTED_TRIES:
        return []
    tried = {backend.group for backend in refusing}
    ranks = [rank for rank in ranks if rank.group not in tried] or ranks
    return [rank for rank in ranks if rank.slots.limit < math.inf or rank.backend.adapters] or ranks


def _isolating(ranks: list[Rank], path: str) -> list[Rank]:
    """Raises ApiError."""
    is_json = path in JSON_PASS_THROUGH  # no engine takes a salt with speech
    if safe := [
        x for x in ranks if (is_json and x.backend.engine.SALTS_JSON_ROUTES) or not x.cache.enabled
    ]:
        return safe
    message = f"{ranks[0].backend.engine.NAME} cannot keep tenants' caches apart on {path}."
    raise ApiError(403, "no_route", f"{message} Serve it from engines with no prefix cache.")


def _without_unpaired(ranks: list[Rank], faults: Sequence[Fault]) -> list[Rank]:
    """A request for engines that serve only in pairs starts at a prefiller. Raises ApiError."""
    decodable = {rank.family for rank in _with_role(ranks, "decode")}
    prefillers = [rank for rank in _with_role(ranks, "prefill") if rank.family in decodable]
    if first := prefillers + _with_role(ranks, "combined"):
        return first
    message = "No prefiller and decoder of this model are both available."
    raise last_error(faults) if faults else ApiError(503, "no_backend", message)


def _with_role(ranks: list[Rank], *roles: str) -> list[Rank]:
    return [rank for rank in ranks if rank.backend.role in roles]
