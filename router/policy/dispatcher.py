"""Chooses a target for each request, and books it at once so that bursts do not herd.

A request whose cheapest target is busy is held instead, and priced again when something frees up.
"""

import math
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from router.cache.forecast import Forecast
from router.cache.index import CacheIndex, Hit
from router.policy.booking import Booking
from router.policy.costs import MAX_CROWD, Pricer
from router.policy.demand import Demand
from router.policy.habits import SMOOTHING, Habits
from router.policy.queue import DEFAULT_MAX_HELD, Held, HeldQueue
from router.policy.quote import Choice, Quote, Terms
from router.policy.speeds import OVERHEAD_S, prefill_work
from router.policy.target import REPORT_LIFE_S, EngineReport, Target
from router.protocol.prompt import Prompt

POLICIES = ("cache-aware", "round-robin", "least-loaded")
# No request is held for longer, whatever its priority.
MAX_HOLD_S = 30.0
# Where others queue in the engine, a held request is losing its place to theirs.
MAX_SHARED_HOLD_S = 5.0
# Bounds on the work of `release`, while targets are free that held requests do not want.
RESCAN_S, MAX_PASSED_OVER = 0.05, 16
MAX_RETRY_AFTER_S = 60
# Intake is remembered for about this many requests of each target.
INTAKE_REQUESTS = 8

_cache, _intake = attrgetter("cache"), attrgetter("intake")


class QueueFullError(Exception):
    def __init__(self, retry_after_s: int) -> None:
        super().__init__(retry_after_s)
        self.retry_after_s = retry_after_s


@dataclass(slots=True)
class Offer:
    target: Target
    prompt: Prompt
    hit: Hit
    terms: Terms  # in seconds; the cost is their sum


class Dispatcher:
    def __init__(
        self, index: CacheIndex, policy: str = POLICIES[0], max_held: int = DEFAULT_MAX_HELD
    ) -> None:
        if policy not in POLICIES:
            raise ValueError(f"unknown policy {policy!r}: use one of {', '.join(POLICIES)}")
        self.held = 0
        self.wake_at: float | None = None  # when `release` is next due, if nothing else happens
        self.habits = Habits()
        self._index = index
        self._policy = policy
        self._by_cost = policy == POLICIES[0]
        self._pricer = Pricer(self.habits)
        self._queue = HeldQueue(max_held)
        self._turn = 0
        self._declined: set[Target] = set()  # free at the last scan, but not wanted
        self._rescan_at = -math.inf

    def explain(self, demand: Demand, now: float) -> tuple[Target, list[Offer]]:
        """The choice and every candidate's terms. Books nothing."""
        terms: dict[Target, Terms] = {}
        chosen = self._choose(demand, demand.candidates, now, terms=terms).quote.target
        offers = []
        for target in demand.candidates:
            prompt = _prompt_for(demand, target.group)
            (hit,) = self._index.match(prompt, [target.cache], now)
            offers.append(Offer(target, prompt, hit, terms[target]))
        return chosen, offers

    def submit(self, demand: Demand, now: float) -> Booking | None:
        """None if the request is held: it then comes out of `release`. Raises QueueFullError."""
        choice = self._choose(demand, demand.candidates, now)
        target = choice.quote.target
        may_hold = now < target.waiting_seen_at + REPORT_LIFE_S and demand.generates
        if not (may_hold and self._by_cost and self._is_busy(target, now)):
            return self._book(demand, choice, now)
        queue, fleet = self._queue, self.habits.speed
        if not queue.has_room_for(demand.tenant):
            drain_s = math.ceil(queue.prefill_s / len(demand.candidates))
            raise QueueFullError(max(1, min(MAX_RETRY_AFTER_S, drain_s)))
        quote = choice.quote
        queue.add(
            demand, OVERHEAD_S + quote.prefill * fleet.prefill + quote.encode * fleet.encode, now
        )
        self._plan_wake(now)
        return None

    def withdraw(self, demand: Demand) -> None:
        """For a held request whose client has left."""
        self._queue.remove(demand, served=False)
        self.held = len(self._queue)
        if not self.held:
            self.wake_at = None

    def release(self, now: float) -> list[tuple[Demand, Booking | None]]:
        """Binds the held requests that can go now; None if no candidate is available any more.

        While any are held, call it after each first token, close and report, and at `wake_at`.
        """
        released: list[tuple[Demand, Booking | None]] = []
        while (held := self._queue.oldest()) and now >= _deadline(held):
            released.append(self._let_go(held, self._choose_again(held, (), now), now))
        busy = {one for one in self._queue.targets if one.available and self._is_busy(one, now)}
        free = self._queue.targets.keys() - busy
        if free and (now >= self._rescan_at or not free <= self._declined):
            self._scan(busy, free, released, now)
            self._rescan_at = now + RESCAN_S
        self._declined = free
        self._plan_wake(now)
        return released

    def report(self, target: Target, report: EngineReport, now: float) -> None:
        target.take_report(report, now)
        if now > target.speed.updated_at + 5:
            self.habits.speed.refresh(target.speed, now)

    def prefill_seconds(self, target: Target, tokens: int) -> float:
        """What a hit of this many tokens would save."""
        return prefill_work(0, tokens) * self.habits.speed.prefill * target.speed.prefill

    def _is_busy(self, target: Target, now: float) -> bool:
        return target.busy_until(now, self.held > 0, self.habits.speed.prefill) > now

    def _choose(
        self,
        demand: Demand,
        targets: Sequence[Target],
        now: float,
        busy: Container[Target] = (),
        waited_s: float = 0.0,
        terms: dict[Target, Terms] | None = None,
    ) -> Choice:
        if not self._by_cost:
            return self._take_turn(demand, now, terms)
        output_tokens = self.habits.output_tokens if demand.generates else 1
        if demand.max_output_tokens and 0 < demand.max_output_tokens < output_tokens:
            output_tokens = demand.max_output_tokens
        mean_intake = sum(map(_intake, targets)) / len(targets) or 1.0
        setting = output_tokens, mean_intake, now, busy, waited_s, terms, demand.is_prefilled
        if len(demand.prompts) == 1:
            (prompt,) = demand.prompts.values()
            hits = self._index.match(prompt, list(map(_cache, targets)), now)
            return self._pricer.choose(targets, hits, prompt, *setting)
        choices = []
        for group in dict.fromkeys(target.group for target in targets):
            members = [target for target in targets if target.group == group]
            prompt = _prompt_for(demand, group)
            hits = self._index.match(prompt, list(map(_cache, members)), now)
            choices.append(self._pricer.choose(members, hits, prompt, *setting))
        cheapest = min(choices, key=lambda choice: choice.quote.cost)
        cheapest.best_tokens = max(choice.best_tokens for choice in choices)
        cheapest.crowd = sum(choice.crowd for choice in choices)
        return cheapest

    def _take_turn(self, demand: Demand, now: float, terms: dict[Target, Terms] | None) -> Choice:
        """The policies that ignore caches. Their hits are still predicted, for comparison."""
        by_load = self._policy == "least-loaded"
        loads = {one: one.in_flight + one.foreign if by_load else 0 for one in demand.candidates}
        if terms is not None:
            terms.update((one, {"in_flight": loads[one]} if by_load else {}) for one in loads)
        target = min(loads, key=lambda one: (loads[one], one.last_turn))
        prompt = _prompt_for(demand, target.group)
        peers = [one for one in loads if one.group == target.group]
        hits = self._index.match(prompt, [one.cache for one in peers], now)
        hit = hits[peers.index(target)]
        work = 0.0 if demand.is_prefilled else prefill_work(hit.tokens, prompt.total_tokens)
        quote = Quote(0.0, target, hit, work)
        return Choice(quote, prompt, max(one.tokens for one in hits))

    def _book(self, demand: Demand, choice: Choice, now: float) -> Booking:
        habits, targets, prompt = self.habits, demand.candidates, choice.prompt
        target, hit = choice.quote.target, choice.quote.hit
        self._turn = target.last_turn = self._turn + 1
        if choice.rent:
            self._pricer.rents.record(choice.rent)
        habits.rounds += 1 / len(targets)
        crowd = (choice.crowd + self.held) / len(targets)
        habits.crowd += ((crowd if crowd < MAX_CROWD else MAX_CROWD) - habits.crowd) * SMOOTHING
        if prompt.known_tokens > choice.best_tokens + target.cache.geometry.block_tokens:
            habits.note_miss(target, prompt, choice.best_tokens, len(targets))
        uncached = prompt.total_tokens - hit.tokens + 1
        habits.uncached_tokens += (uncached - habits.uncached_tokens) * SMOOTHING
        target.intake += uncached
        remembered = INTAKE_REQUESTS * habits.uncached_tokens
        if target.intake > remembered and sum(map(_intake, targets)) > remembered * len(targets):
            for one in targets:
                one.intake /= 2
                # Engines without metrics get no reports, in which to do this.
                if one.report is None:
                    habits.speed.refresh(one.speed, now)
        forecast = Forecast(self._index, target.cache, prompt, hit, now)
        return Booking(choice, forecast, demand, habits, now)

    def _scan(
        self,
        busy: set[Target],
        free: set[Target],
        released: list[tuple[Demand, Booking | None]],
        now: float,
    ) -> None:
        passed_over = 0
        for held in self._queue.in_order():
            if not free or passed_over >= MAX_PASSED_OVER:
                return
            if free.isdisjoint(held.candidates):
                continue
            choice = self._choose_again(held, busy, now)
            target = choice.quote.target if choice else None
            if target in busy:
                passed_over += 1
                continue
            released.append(self._let_go(held, choice, now))
            if target and self._is_busy(target, now):
                busy.add(target)
                free.remove(target)

    def _choose_again(self, held: Held, busy: Container[Target], now: float) -> Choice | None:
        targets = [target for target in held.demand.candidates if target.available]
        return self._choose(held.demand, targets, now, busy, now - held.since) if targets else None

    def _let_go(
        self, held: Held, choice: Choice | None, now: float
    ) -> tuple[Demand, Booking | None]:
        self._queue.remove(held.demand, served=choice is not None)
        self.held = len(self._queue)
        return held.demand, self._book(held.demand, choice, now) if choice else None

    def _plan_wake(self, now: float) -> None:
        self.held = len(self._queue)
        oldest = self._queue.oldest()
        if oldest is None:
            self.wake_at = None
            return
        pace = self.habits.speed.prefill
        times = [target.busy_until(now, True, pace) for target in self._queue.targets]
        soonest = min(at if at > now else now + RESCAN_S for at in times)
        self.wake_at = min(soonest, max(now, _deadline(oldest)))


def _deadline(held: Held) -> float:
    shared = any(target.foreign_waiting for target in held.candidates)
    return held.since + (MAX_SHARED_HOLD_S if shared else MAX_HOLD_S)


def _prompt_for(demand: Demand, group: Hashable) -> Prompt:
    """A target may have changed its group since the request was laid out."""
    prompts = demand.prompts
    if len(prompts) == 1:
        return next(iter(prompts.values()))
    if group in prompts:
        return prompts[group]
    return Prompt.unknown(max((one.total_tokens for one in prompts.values()), default=0))
