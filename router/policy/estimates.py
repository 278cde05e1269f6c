"""How fast the engines are and what requests are like, learned from replies.

*Work* is the seconds that an 8B model takes on an H100, by a roofline model.
A *pace* turns work into real seconds. The fleet has one for each kind of work, and each target
has a *slowdown* that applies to all kinds.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

PREFILL_TOKEN_S = 26e-6  # at the start of a prompt
ATTENTION_PARITY_TOKENS = 24_000  # the depth at which attention doubles a token's work
ENCODE_TOKEN_S = 18e-6  # in the vision encoder
STEP_S = 0.007  # reading the weights
STEP_CONTEXT_TOKEN_S = 55e-9  # reading one token's KV
OVERHEAD_S = 0.005  # the hop to the engine, and its frontend

# Averages are over about this many replies, so that one outlier moves them little.
WINDOW_REPLIES = 30
# No GPU is five times an H100, nor any CPU this slow: such times come from something else.
MIN_PACE, MAX_PACE = 0.2, 20_000.0
# A smaller ratio between machines is taken for noise, so that equal ones are treated as equal.
MIN_SLOWDOWN = 1.3
# A target that looks slow is avoided, and would otherwise never be seen to have recovered.
SLOWDOWN_LIFE_S = 120.0


class Work(NamedTuple):
    prefill: float = 0.0
    encode: float = 0.0
    decode: float = 0.0
    overhead: float = 0.0


def prefill_work(start: int, stop: int) -> float:
    return (stop - start) * PREFILL_TOKEN_S * (1 + (start + stop) / (2 * ATTENTION_PARITY_TOKENS))


@dataclass(slots=True)
class Slowdown:
    """One target's times as a multiple of the fleet's. It is 1 again from `expires_at`."""

    factor: float = 1.0
    expires_at: float = -math.inf
    _log: float = 0.0

    def at(self, now: float) -> float:
        return self.factor if now < self.expires_at else 1.0

    def learn(self, log_ratio: float, now: float) -> None:
        last = self._log if now < self.expires_at else 0.0
        # Clipped, since one slow reply must not make a target look slow.
        self._log = last + max(-1.0, min(1.0, log_ratio - last)) / WINDOW_REPLIES
        self.factor = math.exp(self._log) if abs(self._log) > math.log(MIN_SLOWDOWN) else 1.0
        self.expires_at = now + SLOWDOWN_LIFE_S


class Estimates:
    def __init__(self) -> None:
        self.pace = Work(1.0, 1.0, 1.0, 1.0)
        self.output_tokens = 128.0  # of a typical reply
        self.prefill_work = 0.03  # of a typical request
        self._replies = [0.0] * len(self.pace)  # by kind: its shares of the times so far

    def learn(self, slowdown: Slowdown, work: Work, seconds: float, now: float) -> None:
        """Each kind of work is blamed for the error by its share of the expected time."""
        parts = [amount * pace for amount, pace in zip(work, self.pace, strict=True)]
        expected_s = sum(parts)
        ratio = max(seconds, MIN_PACE * sum(work)) / expected_s
        if any(self._replies):
            slowdown.learn(math.log(ratio), now)
        paces = []
        for kind, pace in enumerate(self.pace):
            # The first time also sets the paces of the kinds that it had none of.
            share = parts[kind] / expected_s if self._replies[kind] else 1.0
            self._replies[kind] = min(WINDOW_REPLIES, self._replies[kind] + share)
            corrected = pace * ratio ** (share / self._replies[kind])
            paces.append(max(MIN_PACE, min(MAX_PACE, corrected)))
        self.pace = Work(*paces)
