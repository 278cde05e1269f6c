"""One request's entry in a target's ledger. Every step may be repeated or left out."""

from router.cache.forecast import Forecast
from router.policy.target import Target
from router.protocol.usage import Usage


class Booking:
    __slots__ = ("_open", "_queued_tokens", "best_tokens", "forecast", "target")

    def __init__(self, target: Target, forecast: Forecast, best_tokens: int) -> None:
        self.target = target
        self.forecast = forecast
        self.best_tokens = best_tokens  # the longest hit among the candidates
        self._queued_tokens = forecast.prompt.total_tokens - forecast.hit.tokens
        self._open = True
        target.in_flight += 1
        target.queued_tokens += self._queued_tokens

    def first_token(self, now: float) -> None:
        self.target.queued_tokens -= self._queued_tokens
        self._queued_tokens = 0

    def close(self, served: bool, usage: Usage | None, now: float) -> None:
        """`served` says that the engine computed the prompt, even if the client then left."""
        if self._open:
            self._open = False
            self.first_token(now)
            self.target.in_flight -= 1
            self.forecast.close(served, now)
