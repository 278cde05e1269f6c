"""Chooses a target for each request, and books it at once so that bursts do not herd.

A request whose cheapest target is busy is held instead, and priced again when something frees up.
"""

import math
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, groupby
from operator import attrgetter

from router.cache.forecast import Forecast
from router.cache.index import CacheIndex, Hit
from router.policy import scaling
from router.policy.booking import Booking
from router.policy.costs import CopyCredits, Cost, batch_work, price
from router.policy.demand import Demand
from router.policy.prefixes import MIN_TOKENS
from router.policy.pulls import plan_pulls
from router.policy.queue import DEFAULT_MAX_HELD, Held, HeldQueue
from router.policy.target import OVERHEAD_S, EngineReport, Estimates, Target, prefill_work
from router.policy.turnover import add_turnover
from router.policy.warming import Warmer
from router.protocol.prompt import TOKEN_BYTES, Prompt

__all__ = ["POLICIES", "Booking", "Dispatcher", "Offer", "QueueFullError"]

POLICIES = ("cache-aware", "round-robin", "least-loaded")
MAX_HOLD_S = 30.0  # so that no priority starves
MAX_SHARED_HOLD_S = 5.0  # where others queue in the engine, a held request is losing its place
# Bounds on the work of `release`, while targets are free that held requests do not want.
RESCAN_S, MAX_PASSED_OVER = 0.05, 16
MAX_RETRY_AFTER_S = 60  # OpenAI's clients ignore a longer one
TIE_S = 1e-9  # closer costs differ by rounding, and their targets take turns

# With these, the loops over all candidates run in C.
_GROUP, _TOTAL_S = attrgetter("group"), attrgetter("total_s")
_HIT_TOKENS, _PASSED_OVER = attrgetter("hit.tokens"), attrgetter("target.passed_over")

Released = tuple[Demand, "Booking | None"]


class QueueFullError(Exception):
    def __init__(self, retry_after_s: int) -> None:
        super().__init__(retry_after_s)
        self.retry_after_s = retry_after_s


@dataclass(slots=True)
class Offer:
    target: Target
    prompt: Prompt
    hit: Hit
    terms: dict[str, float]  # in seconds; the cost is their sum
    source: Target | None = None  # of the hit's pulled tokens


class Dispatcher:
    def __init__(
        self, index: CacheIndex, policy: str = POLICIES[0], max_held: int = DEFAULT_MAX_HELD
    ) -> None:
        if policy not in POLICIES:
            raise ValueError(f"unknown policy {policy!r}: use one of {', '.join(POLICIES)}")
        self.wake_at: float | None = None  # when `release` is next due, if nothing else happens
        self.estimates = Estimates()
        self._index = index
        self._policy = policy
        self._by_cost = policy == POLICIES[0]
        self._credits = CopyCredits()
        self._warmer = Warmer(index, self._price, self._enter)
        self._queue = HeldQueue(max_held)
        self._declined: set[Target] = set()  # free at the last scan, but not wanted
        self._rescan_at = -math.inf

    @property
    def held(self) -> int:
        return len(self._queue)

    def explain(self, demand: Demand, now: float) -> tuple[Target, list[Offer]]:
        """The choice and every candidate's terms. Books nothing."""
        costs = self._price(demand, demand.candidates, now)
        offers = [Offer(x.target, x.prompt, x.hit, self._terms(x), x.pull.source) for x in costs]
        offers.sort(key=lambda offer: demand.candidates.index(offer.target))
        return self._choose(costs, now).target, offers

    def submit(self, demand: Demand, now: float) -> Booking | None:
        """None if the request is held: it then comes out of `release`. Raises QueueFullError."""
        costs = self._price(demand, demand.candidates, now)
        chosen, queue, pace = self._choose(costs, now), self._queue, self.estimates.pace
        if not (demand.generates and self._by_cost and self._is_busy(chosen.target, now)):
            return self._book(demand, costs, chosen, now)
        if not queue.has_room_for(demand.tenant):
            drain_s = math.ceil(queue.prefill_s / len(demand.candidates))
            raise QueueFullError(max(1, min(MAX_RETRY_AFTER_S, drain_s)))
        seconds = chosen.prefill_work * pace.prefill + chosen.encode_work * pace.encode
        queue.add(demand, OVERHEAD_S + seconds, now)
        self._plan_wake(now)
        return None

    def withdraw(self, demand: Demand) -> None:
        """For a held request whose client has left."""
        self._queue.remove(demand, served=False)
        if not self.held:
            self.wake_at = None

    def release(self, now: float) -> list[Released]:
        """Binds the held requests that can go now; None if no candidate is available any more.

        While any are held, call it after each first token, close and report, and at `wake_at`.
        """
        released = []
        while (held := self._queue.oldest()) and now >= _deadline(held):
            released.append(self._let_go(held, self._price_again(held, (), now), now))
        busy = {one for one in self._queue.targets if one.available and self._is_busy(one, now)}
        free = self._queue.targets.keys() - busy
        if free and (now >= self._rescan_at or not free <= self._declined):
            released += self._scan(busy, free, now)
            self._rescan_at = now + RESCAN_S
        self._declined = free
        self._plan_wake(now)
        return released

    def report(self, target: Target, report: EngineReport, now: float) -> None:
        target.take_report(report, now)
        scaling.sample(target, self.estimates, now)

    def warm(self, targets: Sequence[Target], now: float) -> list[Booking]:
        """One-token requests to send now, which fill new targets and empty draining ones.

        Call it about every 0.1 s, with all the available and draining targets that do whole jobs.
        """
        return self._warmer.step(targets, now)

    def unmoved_tokens(self, target: Target, now: float) -> int:
        """What a draining target holds that is still to be moved. At 0 it may be stopped."""
        return self._warmer.unmoved_tokens(target, now)

    def engines_needed(self, targets: Sequence[Target], now: float) -> float:
        """How many such targets their recent load requires. They must be of one group."""
        held = max((self._queue.targets[target] for target in targets), default=0)
        return scaling.engines_needed(targets, held, self.estimates, now)

    def loss_s(self, target: Target, now: float) -> float:
        """The prefill that it would take to replace what only this target holds."""
        live = self._warmer.prefixes.live(target.conversations, target.cache_tokens, now)
        work = sum([prefill_work(x.shared_tokens, len(x.tokens) // TOKEN_BYTES) for x in live])
        return work * self.estimates.pace.prefill

    def prefill_seconds(self, target: Target, tokens: int) -> float:
        """What a hit of this many tokens would save."""
        return prefill_work(0, tokens) * self.estimates.pace.prefill * target.slowdown.factor

    def _is_busy(self, target: Target, now: float) -> bool:
        is_holding = bool(self._queue.targets)
        return target.busy_until(now, is_holding, self.estimates.pace.prefill) > now

    def _price(self, demand: Demand, targets: Sequence[Target], now: float) -> list[Cost]:
        groups: dict[Hashable, list[Target]] = {}
        for group, alike in groupby(targets, _GROUP):
            groups.setdefault(group, []).extend(alike)
        costs = []
        for group, members in groups.items():
            prompt = demand.prompts.get(group) or demand.prompt_for(group)
            caches = [target.cache_for(prompt) for target in members]
            hits = self._index.match(prompt, caches, now)
            batch = pulls = None
            if demand.batch > 1:
                siblings = map(Prompt.whole, prompt.layout.siblings)
                sampled = [self._index.match(one, caches, now) for one in siblings]
                batch = batch_work(prompt, demand.batch, hits, sampled)
            elif demand.may_pull and self._by_cost:
                pulls = plan_pulls(self._index, demand, prompt, members, hits, self.estimates, now)
            priced = price(demand, prompt, members, hits, pulls, batch, self.estimates, now)
            add_turnover(priced, now)
            self._credits.apply(priced)
            costs += priced
        return costs

    def _terms(self, cost: Cost) -> dict[str, float]:
        if self._policy == "least-loaded":
            return {"in_flight": cost.target.sequences + cost.target.foreign}
        return cost.terms if self._by_cost else {}

    def _choose(self, costs: Sequence[Cost], now: float) -> Cost:
        """A target that is being warmed gets only what no other can serve now, or holds."""
        chosen = self._cheapest(costs)
        if now < chosen.target.warming_until:
            other = self._cheapest([x for x in costs if now >= x.target.warming_until] or costs)
            if other.hit.tokens >= chosen.held_tokens and not self._is_busy(other.target, now):
                return other
        return chosen

    def _cheapest(self, costs: Sequence[Cost]) -> Cost:
        scores = list(map(_TOTAL_S if self._by_cost else self._load, costs))
        limit = min(scores) + TIE_S
        return max(compress(costs, map(limit.__ge__, scores)), key=_PASSED_OVER)

    def _load(self, cost: Cost) -> float:
        return sum(self._terms(cost).values())

    def _book(self, demand: Demand, costs: Sequence[Cost], chosen: Cost, now: float) -> Booking:
        target, group, shared = chosen.target, [], 0
        for cost in costs:
            cost.target.passed_over += 1
            if cost.target.group == target.group:
                group.append(cost)
                if cost.held_tokens > shared and cost is not chosen:
                    shared = cost.held_tokens
        target.passed_over = 0
        self._credits.record(group, chosen)
        booking = self._enter(demand, chosen, max(map(_HIT_TOKENS, costs)), now)
        if self._by_cost and demand.generates and chosen.prompt.total_tokens >= MIN_TOKENS:
            self._warmer.note(booking, shared, now)
        return booking

    def _enter(self, demand: Demand, chosen: Cost, best_tokens: int, now: float) -> Booking:
        prompt, cache, source = chosen.prompt, chosen.target.cache_for(chosen.prompt), None
        if chosen.pull.source:  # it was priced with the pull of a target that has an equal hit
            source = chosen.pull.source.cache
            (hit,) = self._index.match(prompt, [cache], now)
            chosen.hit = hit = self._index.with_pull(prompt, hit, source)
            chosen.held_tokens = hit.tokens - hit.pulled_tokens
        forecast = Forecast(self._index, cache, prompt, chosen.hit, now, source)
        return Booking(demand, chosen, forecast, best_tokens, self.estimates, now)

    def _scan(self, busy: set[Target], free: set[Target], now: float) -> Iterator[Released]:
        passed_over = 0
        for held in self._queue.in_order():
            if not free or passed_over >= MAX_PASSED_OVER:
                return
            if free.isdisjoint(held.candidates):
                continue
            costs = self._price_again(held, free, now)
            target = self._choose(costs, now).target if costs else None
            if target in busy:
                passed_over += 1
                continue
            yield self._let_go(held, costs, now)
            if target and self._is_busy(target, now):
                busy.add(target)
                free.remove(target)

    def _price_again(self, held: Held, free: Container[Target], now: float) -> list[Cost]:
        """The time waited counts for a free target that has no prefill to do, and so loses none."""
        targets = [target for target in held.demand.candidates if target.available]
        costs = self._price(held.demand, targets, now)
        for cost in costs:
            if cost.target in free and now >= cost.target.prefilled_at:
                cost.total_s -= now - held.since
        return costs

    def _let_go(self, held: Held, costs: list[Cost], now: float) -> Released:
        self._queue.remove(held.demand, served=bool(costs))
        booking = self._book(held.demand, costs, self._choose(costs, now), now) if costs else None
        return held.demand, booking

    def _plan_wake(self, now: float) -> None:
        if (oldest := self._queue.oldest()) is None:
            self.wake_at = None
            return
        pace = self.estimates.pace.prefill
        times = [target.busy_until(now, True, pace) for target in self._queue.targets]
        soonest = min(at if at > now else now + RESCAN_S for at in times)
        self.wake_at = min(soonest, max(now, _deadline(oldest)))


def _deadline(held: Held) -> float:
    shared = any(target.foreign_waiting for target in held.candidates)
    return held.since + (MAX_SHARED_HOLD_S if shared else MAX_HOLD_S)
