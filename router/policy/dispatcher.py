"""Chooses a target for each request, and books it at once so that bursts do not herd."""

from dataclasses import dataclass

from router.cache.forecast import Forecast
from router.cache.index import CacheIndex, Hit
from router.policy.booking import Booking
from router.policy.demand import Demand
from router.policy.target import EngineReport, Target
from router.protocol.layout import Prompt

POLICIES = ("cache-aware", "round-robin", "least-loaded")
PREFILL_TOKEN_S = 40e-6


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
    def __init__(self, index: CacheIndex, policy: str = POLICIES[0]) -> None:
        self._index = index
        self._policy = policy
        self._turn = 0
        self.held = 0
        self.wake_at: float | None = None  # when `release` is next due, if nothing else happens

    def explain(self, demand: Demand, now: float) -> tuple[Target, list[Offer]]:
        """The choice and every candidate's terms. Books nothing."""
        offers = []
        for group, prompt in demand.prompts.items():
            targets = [target for target in demand.candidates if target.group == group]
            hits = self._index.match(prompt, [target.cache for target in targets], now)
            for target, hit in zip(targets, hits, strict=True):
                offers.append(Offer(target, prompt, hit, self._terms(target, prompt, hit)))
        start = self._turn % len(offers)
        in_turn = offers[start:] + offers[:start]
        return min(in_turn, key=lambda offer: sum(offer.terms.values())).target, offers

    def _terms(self, target: Target, prompt: Prompt, hit: Hit) -> dict[str, float]:
        if self._policy == "round-robin":
            return {}
        if self._policy == "least-loaded":
            return {"in_flight": target.in_flight}
        prefill_s = (prompt.total_tokens - hit.tokens) * PREFILL_TOKEN_S
        return {
            "prefill": prefill_s,
            "queue": target.queued_tokens * PREFILL_TOKEN_S,
            "others": target.in_flight * (prefill_s / 4 + 0.001),
        }

    def submit(self, demand: Demand, now: float) -> Booking | None:
        """None if the request is held: it then comes out of `release`. Raises QueueFullError."""
        chosen, offers = self.explain(demand, now)
        self._turn += 1
        offer = next(offer for offer in offers if offer.target is chosen)
        forecast = Forecast(self._index, chosen.cache, offer.prompt, offer.hit, now)
        return Booking(chosen, forecast, max(offer.hit.tokens for offer in offers))

    def withdraw(self, demand: Demand) -> None:
        """For a held request whose client has left."""

    def release(self, now: float) -> list[tuple[Demand, Booking | None]]:
        """Binds the held requests that can go now; None if no candidate is available any more.

        While any are held, call it after each first token, close and report, and at `wake_at`.
        """
        return []

    def report(self, target: Target, report: EngineReport, now: float) -> None:
        target.report = report

    def prefill_seconds(self, target: Target, tokens: int) -> float:
        """What a hit of this many tokens would save."""
        return tokens * PREFILL_TOKEN_S
