"""What a request adds to its target's ledger, and what its reply teaches."""

import math

from router.cache.forecast import Forecast
from router.policy.costs import Cost
from router.policy.demand import Demand
from router.policy.pulls import transfer_work
from router.policy.target import (
    OVERHEAD_S,
    REPORT_INTERVAL_S,
    WINDOW_REPLIES,
    Estimates,
    Work,
    prefill_work,
)
from router.protocol.replies import Usage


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
        self.source = cost.pull.source
        self.forecast = forecast
        self.best_tokens = best_tokens  # the longest hit among the candidates
        self.awaits_layout = True  # if its prompt is not exact, a render may yet complete it
        self._cost = cost
        self._estimates = estimates
        self.is_open, self.is_served = True, False
        self._is_typical = not demand.is_warming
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
        own_s = cost.transfer_s + cost.prefill_s + cost.encode_s
        before_s = self._step_work * estimates.pace.decode + OVERHEAD_S * estimates.pace.overhead
        self.first_token_s = before_s + cost.queue_s + own_s  # as expected
        self.new_items: list[str] = []
        if cost.prompt.layout.media:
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
        self._needed_source = source = self.source
        if source:
            source.pulls_served += 1
            sending_s = transfer_work(cost.hit).pull * estimates.pace.pull
            source.sent_at = max(now, source.sent_at) + sending_s

    def first_token(self, now: float) -> None:
        if not (self.is_open and self._starting):
            return
        self._leave_queue()
        self._leave_source()
        if self in self.target.prefills:
            self.target.prefilled_at = now + self.target.end_prefill(self, True, now)
        self._first_token_at = now

    def close(self, served: bool, usage: Usage | None, now: float) -> None:
        """`served` says that the engine computed the prompt, even if the client then left."""
        if not self.is_open:
            return
        self.is_open, self.is_served = False, served
        self._leave_source()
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

    def _leave_source(self) -> None:
        if source := self._needed_source:
            self._needed_source = None
            source.pulls_served -= 1
            if not source.pulls_served:
                source.sent_at = -math.inf

    def _leave_queue(self) -> None:
        target = self.target
        target.queued_tokens -= self._queued_tokens
        target.starting -= 1
        target.starting_tokens -= self._cost.prompt.total_tokens
        self._starting, self._queued_tokens = False, 0

    def _queued_work(self, now: float) -> float:
        if (left_s := self.target.prefilled_at - now) <= 0:
            return 0.0
        return left_s / (self._estimates.pace.prefill * self.target.slowdown.at(now))

    def _learn(self, usage: Usage | None, now: float) -> None:
        estimates, target, cost = self._estimates, self.target, self._cost
        prefill, first_token_at = cost.prefill_work, self._first_token_at
        if not cost.prompt.exact:
            if usage is None:
                return
            cached = cost.hit.tokens if usage.cached_tokens is None else usage.cached_tokens
            prefill = prefill_work(min(cached, usage.prompt_tokens), usage.prompt_tokens)
        if self._is_typical:
            estimates.prefill_work += (prefill - estimates.prefill_work) / WINDOW_REPLIES
        steps = 0.0
        if usage and usage.output_tokens and self._is_typical:
            change = usage.output_tokens - estimates.output_tokens
            estimates.output_tokens += change / WINDOW_REPLIES
            steps = (usage.output_tokens - 1) * target.step_work()
        # Later prompts stalled this reply, but for the part of them that is still to do.
        stalls = max(0.0, target.booked_work - self._booked_work - self._queued_work(now))
        load, storage, pull = transfer_work(cost.hit)[-3:] if cost.transfer_s else (0.0, 0.0, 0.0)
        pull += cost.pull.wait_s / estimates.pace.pull
        prefill += self._ahead_work
        decode = self._step_work
        if first_token_at is None:  # so the whole reply is timed
            prefill, decode = prefill + stalls, decode + steps
        work = Work(prefill, cost.encode_work, decode, OVERHEAD_S, load, storage, pull)
        # A wait for memory, for a seat or for others' traffic says nothing about speed.
        was_admitted = target.blocked_at < self._sent_at - REPORT_INTERVAL_S
        if cost.transfer_s and usage and usage.cached_tokens is not None:
            was_admitted &= usage.cached_tokens >= cost.hit.tokens  # nor does a failed transfer
        if first_token_at is not None:
            if was_admitted:
                estimates.learn(target.slowdown, work, first_token_at - self._sent_at, now)
            if steps:
                reply = Work(prefill=stalls, decode=steps)
                estimates.learn(target.slowdown, reply, now - first_token_at, now)
        elif was_admitted and usage and usage.output_tokens:
            estimates.learn(target.slowdown, work, now - self._sent_at, now)
