"""Chooses a target for each request, and books it at once so that bursts do not herd.

A request whose cheapest target is busy is held instead, and priced again when something frees up.
"""

import math
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass

from router.cache.index import CacheIndex, Forecast, Hit
from router.policy.costs import CopyCredits, Cost, batch_work, price
from router.policy.demand import Demand
from router.policy.queue import DEFAULT_MAX_HELD, Held, HeldQueue
from router.policy.target import (
    OVERHEAD_S,
    REPORT_INTERVAL_S,
    WINDOW_REPLIES,
    EngineReport,
    Estimates,
    Target,
    Work,
    prefill_work,
)
from router.protocol.prompt import Prompt
from router.protocol.replies import Usage

POLICIES = ("cache-aware", "round-robin", "least-loaded")
MAX_HOLD_S = 30.0  # so that no priority starves
MAX_SHARED_HOLD_S = 5.0  # where others queue in the engine, a held request is losing its place
# Bounds on the work of `release`, while targets are free that held requests do not want.
RESCAN_S, MAX_PASSED_OVER = 0.05, 16
MAX_RETRY_AFTER_S = 60  # OpenAI's clients ignore a longer one
TIE_S = 1e-9  # closer costs differ by rounding, and their targets take turns

Released = tuple[Demand, "Booking | None"]


class Booking:
    """One request's entry in a target's ledger. Every step may be repeated or left out."""

    def __init__(
        self,
        demand: Demand,
        cost: Cost,
        forecast: Forecast,
        best_tokens: int,
        estimates: Estimates,
        now: float,
    ) -> None:
        self.target = target = cost.target
        self.source: Target | None = None
        self.forecast = forecast
        self.best_tokens = best_tokens  # the longest hit among the candidates
        self._cost = cost
        self._estimates = estimates
        self._open = True
        self._starting = demand.streamed
        self._sequences = demand.sequences
        self._is_timed = demand.generates and not demand.is_prefilled and self._sequences == 1
        self._sent_at = now
        self._first_token_at: float | None = None
        tokens = cost.prompt.total_tokens
        self._queued_tokens = 0 if demand.is_prefilled else tokens - cost.hit.tokens
        self._reread_tokens = tokens * (demand.samples - 1)
        self._ahead_work = self._queued_work(now)
        self._step_work = target.step_work() / 2 if target.in_flight else 0.0
        self.new_items = [item.identifier for item in target.unencoded(cost.prompt, cost.hit)]
        for item in target.needed_media(cost.prompt, cost.hit):
            target.encoder.store(item.identifier, item.length)

        target.in_flight += 1
        target.sequences += self._sequences
        target.reread_tokens += self._reread_tokens
        target.booked_work += cost.prefill_work + cost.encode_work
        self._booked_work = target.booked_work
        target.peak_sequences = max(target.peak_sequences, target.sequences)
        target.queued_tokens += self._queued_tokens
        target.context_tokens += tokens
        target.prefilled_at = max(now, target.prefilled_at) + cost.prefill_s + cost.encode_s
        target.prefills[self] = cost.prefill_s + cost.encode_s, target.prefilled_at
        if demand.streamed:
            target.starting += 1
            target.starting_tokens += tokens

    def first_token(self, now: float) -> None:
        if not (self._open and self._starting):
            return
        self._leave_queue()
        if self in self.target.prefills:
            self.target.prefilled_at = now + self.target.end_prefill(self, True, now)
        self._first_token_at = now

    def close(self, served: bool, usage: Usage | None, now: float) -> None:
        """`served` says that the engine computed the prompt, even if the client then left."""
        if not self._open:
            return
        self._open = False
        target = self.target
        if not served:
            for identifier in self.new_items:
                target.encoder.remove(identifier)
        elif self._is_timed:
            self._learn(usage, now)
        if self._starting:
            self._leave_queue()
        if self in target.prefills:
            left_s = target.end_prefill(self, served, now)
            target.prefilled_at = min(target.prefilled_at, now + left_s)
        target.queued_tokens -= self._queued_tokens
        target.in_flight -= 1
        target.sequences -= self._sequences
        target.reread_tokens -= self._reread_tokens
        target.context_tokens -= self._cost.prompt.total_tokens
        if not target.in_flight:
            target.prefilled_at = -math.inf
            if not target.foreign:
                target.kv_correction = 0.0
        self.forecast.close(served, now)

    def _leave_queue(self) -> None:
        target = self.target
        target.queued_tokens -= self._queued_tokens
        target.starting -= 1
        target.starting_tokens -= self._cost.prompt.total_tokens
        self._starting, self._queued_tokens = False, 0

    def _queued_work(self, now: float) -> float:
        pace = self._estimates.pace.prefill * self.target.slowdown.at(now)
        return max(0.0, self.target.prefilled_at - now) / pace

    def _learn(self, usage: Usage | None, now: float) -> None:
        estimates, target, cost = self._estimates, self.target, self._cost
        prefill, first_token_at = cost.prefill_work, self._first_token_at
        if not cost.prompt.exact:
            if usage is None:
                return
            cached = cost.hit.tokens if usage.cached_tokens is None else usage.cached_tokens
            prefill = prefill_work(min(cached, usage.prompt_tokens), usage.prompt_tokens)
        estimates.prefill_work += (prefill - estimates.prefill_work) / WINDOW_REPLIES
        steps = 0.0
        if usage and usage.output_tokens:
            change = usage.output_tokens - estimates.output_tokens
            estimates.output_tokens += change / WINDOW_REPLIES
            steps = (usage.output_tokens - 1) * target.step_work()
        # Later prompts stalled this reply, but for the part of them that is still to do.
        stalls = max(0.0, target.booked_work - self._booked_work - self._queued_work(now))
        start = Work(self._ahead_work + prefill, cost.encode_work, self._step_work, OVERHEAD_S)
        # A wait for memory, for a seat or for others' traffic says nothing about speed.
        was_admitted = target.blocked_at < self._sent_at - REPORT_INTERVAL_S
        if first_token_at is not None:
            if was_admitted:
                estimates.learn(target.slowdown, start, first_token_at - self._sent_at, now)
            if steps:
                reply = Work(prefill=stalls, decode=steps)
                estimates.learn(target.slowdown, reply, now - first_token_at, now)
        elif was_admitted and usage and usage.output_tokens:
            whole = start._replace(prefill=start.prefill + stalls, decode=start.decode + steps)
            estimates.learn(target.slowdown, whole, now - self._sent_at, now)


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
        self._queue = HeldQueue(max_held)
        self._declined: set[Target] = set()  # free at the last scan, but not wanted
        self._rescan_at = -math.inf

    @property
    def held(self) -> int:
        return len(self._queue)

    def explain(self, demand: Demand, now: float) -> tuple[Target, list[Offer]]:
        """The choice and every candidate's terms. Books nothing."""
        costs = self._price(demand, demand.candidates, now)
        offers = [Offer(one.target, one.prompt, one.hit, self._terms(one)) for one in costs]
        offers.sort(key=lambda offer: demand.candidates.index(offer.target))
        return self._choose(costs).target, offers

    def submit(self, demand: Demand, now: float) -> Booking | None:
        """None if the request is held: it then comes out of `release`. Raises QueueFullError."""
        costs = self._price(demand, demand.candidates, now)
        chosen, queue, pace = self._choose(costs), self._queue, self.estimates.pace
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

    def prefill_seconds(self, target: Target, tokens: int) -> float:
        """What a hit of this many tokens would save."""
        return prefill_work(0, tokens) * self.estimates.pace.prefill * target.slowdown.factor

    def _is_busy(self, target: Target, now: float) -> bool:
        is_holding = bool(self._queue.targets)
        return target.busy_until(now, is_holding, self.estimates.pace.prefill) > now

    def _price(self, demand: Demand, targets: Sequence[Target], now: float) -> list[Cost]:
        groups: dict[Hashable, list[Target]] = {}
        for target in targets:
            groups.setdefault(target.group, []).append(target)
        costs = []
        for group, members in groups.items():
            prompt = demand.prompts.get(group) or demand.prompt_for(group)
            caches = [target.cache_for(prompt) for target in members]
            hits = self._index.match(prompt, caches, now)
            batch = None
            if demand.batch > 1:
                siblings = map(Prompt.whole, prompt.layout.siblings)
                sampled = [self._index.match(one, caches, now) for one in siblings]
                batch = batch_work(prompt, demand.batch, hits, sampled)
            priced = price(demand, prompt, members, hits, batch, self.estimates, now)
            self._credits.apply(priced)
            costs += priced
        return costs

    def _terms(self, cost: Cost) -> dict[str, float]:
        if self._policy == "least-loaded":
            return {"in_flight": cost.target.sequences + cost.target.foreign}
        return cost.terms if self._by_cost else {}

    def _choose(self, costs: Sequence[Cost]) -> Cost:
        scores = [one.total_s if self._by_cost else sum(self._terms(one).values()) for one in costs]
        limit = min(scores) + TIE_S
        tied = [cost for cost, score in zip(costs, scores, strict=True) if score <= limit]
        return max(tied, key=lambda cost: cost.target.passed_over)

    def _book(self, demand: Demand, costs: Sequence[Cost], chosen: Cost, now: float) -> Booking:
        for cost in costs:
            cost.target.passed_over += 1
        chosen.target.passed_over = 0
        group = [cost for cost in costs if cost.target.group == chosen.target.group]
        self._credits.record(group, chosen)
        best_tokens = max([cost.hit.tokens for cost in costs])
        cache = chosen.target.cache_for(chosen.prompt)
        forecast = Forecast(self._index, cache, chosen.prompt, chosen.hit, now)
        return Booking(demand, chosen, forecast, best_tokens, self.estimates, now)

    def _scan(self, busy: set[Target], free: set[Target], now: float) -> Iterator[Released]:
        passed_over = 0
        for held in self._queue.in_order():
            if not free or passed_over >= MAX_PASSED_OVER:
                return
            if free.isdisjoint(held.candidates):
                continue
            costs = self._price_again(held, free, now)
            target = self._choose(costs).target if costs else None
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
        booking = self._book(held.demand, costs, self._choose(costs), now) if costs else None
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
