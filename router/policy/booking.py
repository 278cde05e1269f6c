"""One request's entry in a target's ledger. Every step may be repeated or left out."""

import math
from dataclasses import dataclass

from router.cache.forecast import Forecast
from router.policy.demand import Demand
from router.policy.habits import SMOOTHING, Habits
from router.policy.quote import Choice
from router.policy.speeds import OVERHEAD_S, STEP_CONTEXT_TOKEN_S, STEP_S, Work, prefill_work
from router.protocol.replies import Usage

# At most one request of a target is timed in this long, since learning costs more than routing.
LESSON_INTERVAL_S = 0.1


@dataclass(slots=True)
class _Lesson:
    """What is needed to compare a reply's times with the work that was done for it."""

    sent_at: float
    ahead: float
    prefill: float
    encode: float
    step: float  # the rest of the step that was running
    booked_s: float
    first_token_at: float | None = None
    undisturbed: bool = True


class Booking:
    __slots__ = (
        "_habits",
        "_lesson",
        "_open",
        "_queued_tokens",
        "_starting",
        "best_tokens",
        "forecast",
        "new_items",
        "target",
    )

    def __init__(
        self, choice: Choice, forecast: Forecast, demand: Demand, habits: Habits, now: float
    ) -> None:
        quote, prompt, fleet = choice.quote, choice.prompt, habits.speed
        self.target = target = quote.target
        self.forecast = forecast
        self.best_tokens = choice.best_tokens  # the longest hit among the candidates
        self._habits = habits
        self._open = True
        self._starting = demand.streamed
        self._queued_tokens = 0 if demand.is_prefilled else prompt.total_tokens - quote.hit.tokens
        pace = fleet.prefill * target.speed.prefill
        prefill_s = quote.prefill * pace + quote.encode * fleet.encode * target.speed.encode
        ahead_s = target.prefilled_at - now if target.prefilled_at > now else 0.0
        target.booked_s += prefill_s

        self._lesson = None
        if now >= target.next_lesson_at and demand.generates and not demand.is_prefilled:
            target.next_lesson_at = now + LESSON_INTERVAL_S
            step = self._step_work() / 2 if target.in_flight else 0.0
            self._lesson = _Lesson(
                now, ahead_s / pace, quote.prefill, quote.encode, step, target.booked_s
            )
        self.new_items = self._note_media() if prompt.layout.media else []

        target.in_flight += 1
        if target.in_flight > target.peak_in_flight:
            target.peak_in_flight = target.in_flight
        target.queued_tokens += self._queued_tokens
        target.context_tokens += prompt.total_tokens
        target.prefilled_at = now + ahead_s + prefill_s
        target.prefills[self] = prefill_s, target.prefilled_at
        if demand.streamed:
            target.starting += 1
            target.starting_tokens += prompt.total_tokens

    def first_token(self, now: float) -> None:
        if not (self._open and self._starting):
            return
        self._leave_queue()
        if self in self.target.prefills:
            self.target.prefilled_at = now + self.target.end_prefill(self, True, now)
        if lesson := self._lesson:
            lesson.first_token_at = now
            lesson.undisturbed = self._saw_no_queue(lesson)

    def close(self, served: bool, usage: Usage | None, now: float) -> None:
        """`served` says that the engine computed the prompt, even if the client then left."""
        if not self._open:
            return
        self._open = False
        target = self.target
        if not served:
            for identifier in self.new_items:
                target.encoder.remove(identifier)
        elif self._lesson:
            self._learn(self._lesson, usage, now)
        if self._starting:
            self._leave_queue()
        if self in target.prefills:
            left_s = target.end_prefill(self, served, now)
            target.prefilled_at = min(target.prefilled_at, now + left_s)
        target.queued_tokens -= self._queued_tokens
        target.in_flight -= 1
        target.context_tokens -= self.forecast.prompt.total_tokens
        if not target.in_flight:
            target.prefilled_at = -math.inf
            if not target.foreign:
                target.kv_correction = target.unbooked_tokens = 0.0
        self.forecast.close(served, now)

    def _note_media(self) -> list[str]:
        """Returns the items that are new to the encoder. A prefix hit never reaches that."""
        target, prompt, start = self.target, self.forecast.prompt, self.forecast.hit.tokens
        new = []
        for item in prompt.layout.media:
            if start - item.length < item.offset < prompt.known_tokens:
                if item.identifier not in target.encoder:
                    new.append(item.identifier)
                target.encoder.store(item.identifier, item.length)
        return new

    def _leave_queue(self) -> None:
        target = self.target
        target.queued_tokens -= self._queued_tokens
        target.starting -= 1
        target.starting_tokens -= self.forecast.prompt.total_tokens
        self._starting, self._queued_tokens = False, 0

    def _step_work(self) -> float:
        target = self.target
        return STEP_S + (target.context_tokens + target.unbooked_tokens) * STEP_CONTEXT_TOKEN_S

    def _saw_no_queue(self, lesson: _Lesson) -> bool:
        """A wait for memory, for a seat or for others' traffic says nothing about speed."""
        return self.target.blocked_at <= lesson.sent_at - LESSON_INTERVAL_S

    def _learn(self, lesson: _Lesson, usage: Usage | None, now: float) -> None:
        habits, target, fleet = self._habits, self.target, self._habits.speed
        prefill, first_token_at = lesson.prefill, lesson.first_token_at
        if usage and not self.forecast.prompt.exact:
            cached = (
                self.forecast.hit.tokens if usage.cached_tokens is None else usage.cached_tokens
            )
            prefill = prefill_work(min(cached, usage.prompt_tokens), usage.prompt_tokens)
        elif not self.forecast.prompt.exact:
            return
        habits.prefill_work += (prefill - habits.prefill_work) * SMOOTHING
        start = Work(lesson.ahead + prefill, lesson.encode, lesson.step, OVERHEAD_S)
        if first_token_at is not None and lesson.undisturbed:
            fleet.learn(target.speed, start, first_token_at - lesson.sent_at, now)
        if not (usage and usage.output_tokens):
            return
        seconds = now - (lesson.sent_at if first_token_at is None else first_token_at)
        habits.output_tokens += (usage.output_tokens - habits.output_tokens) * SMOOTHING
        habits.decode_s += (seconds - habits.decode_s) * SMOOTHING
        # Later prompts stalled this reply, but for the part of them that is still to do.
        stalls_s = target.booked_s - lesson.booked_s - max(0.0, target.prefilled_at - now)
        stalls = max(0.0, stalls_s) / (fleet.prefill * target.speed.prefill)
        steps = (usage.output_tokens - 1) * self._step_work()
        if first_token_at is not None and steps:
            fleet.learn(target.speed, Work(stalls, 0.0, steps, 0.0), seconds, now)
        elif first_token_at is None and self._saw_no_queue(lesson):
            whole = start._replace(prefill=start.prefill + stalls, decode=start.decode + steps)
            fleet.learn(target.speed, whole, seconds, now)
