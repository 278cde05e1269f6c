"""Recomputed tokens and their cost, by model, tenant, cause and a detail of the cause."""

from collections import defaultdict
from dataclasses import dataclass, field

CAUSES = {
    "new": "Never seen before",
    "evicted": "Evicted",
    "elsewhere": "Held by another engine",
    "restart": "Lost to a restart",
    "prompt_changed": "The prompt changed early",
    "isolated": "Kept apart by a salt or an adapter",
    "unknown": "Not known",
}
# The detail of `evicted`: how long before the request, at most.
AGES_S = {"10s": 10.0, "1m": 60.0, "10m": 600.0, "1h": 3600.0, "older": float("inf")}
UNCACHED = "uncached"  # a detail of `unknown`: the engine's prefix cache is off

Account = tuple[str, str]  # a model and a tenant
Reason = tuple[str, str]  # a cause and its detail
UNKNOWN: Reason = ("unknown", "")


@dataclass(slots=True)
class Sums:
    """Of one account."""

    prompt_tokens: int = 0
    skipped_tokens: int = 0  # those of requests that there was no time to analyze
    tokens: defaultdict[Reason, int] = field(default_factory=lambda: defaultdict(int))
    seconds: defaultdict[Reason, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, other: "Sums", sign: int = 1) -> None:
        self.prompt_tokens += sign * other.prompt_tokens
        self.skipped_tokens += sign * other.skipped_tokens
        for reason, tokens in other.tokens.items():
            self.tokens[reason] += sign * tokens
            self.seconds[reason] += sign * other.seconds[reason]

    def merge(self, reason: Reason, into: Reason) -> None:
        self.tokens[into] += self.tokens.pop(reason, 0)
        self.seconds[into] += self.seconds.pop(reason, 0.0)

    def of(self, cause: str, detail: str | None = None) -> tuple[int, float]:
        """Tokens and seconds."""
        reasons = [one for one in self.tokens if one[0] == cause and detail in (None, one[1])]
        return sum(self.tokens[x] for x in reasons), sum(self.seconds[x] for x in reasons)


class Tally(defaultdict[Account, Sums]):
    def __init__(self) -> None:
        super().__init__(Sums)

    def add(self, other: "Tally", sign: int = 1) -> None:
        for account, sums in other.items():
            self[account].add(sums, sign)

    def total(self, model: str | None = None) -> Sums:
        total = Sums()
        for account, sums in self.items():
            if model in (None, account[0]):
                total.add(sums)
        return total
