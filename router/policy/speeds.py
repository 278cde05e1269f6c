"""Learns how fast engines are from the times of their replies.

Work is counted in *prior seconds*: what it would take an 8B model on an H100. A *pace* turns those
into real seconds. The fleet has a pace for each kind of work, and each target has a deviation from
it. Both are logarithms, corrected by a Kalman filter without covariances: a reply's error is
blamed on each kind of work in proportion to its share of the time and to how unsure its pace is.
"""

import math
from typing import NamedTuple

PREFILL_TOKEN_S = 26e-6
# At this depth in a prompt, attention costs a token as much as all the other layers.
ATTENTION_PARITY_TOKENS = 24_000
ENCODE_TOKEN_S = 18e-6
STEP_S = 0.007
STEP_CONTEXT_TOKEN_S = 55e-9
OVERHEAD_S = 0.005

MIN_PACE, MAX_PACE = 0.2, 20_000.0
# Smaller deviations are taken for noise, so that equal machines are treated as equal.
MIN_DEVIATION = math.log(1.3)
# One slow reply must not make a target look slow.
_MAX_DEVIATION_STEP = 0.1
# A target that looked slow is avoided, and so would never be seen to have recovered.
_DEVIATION_HALF_LIFE_S = 120.0
# Variances of logarithms: of one reply's time, and of a pace's change between two replies.
_NOISE, _DRIFT = 0.25, 2e-4
_MAX_SURPRISE = 2.0  # standard deviations


class Work(NamedTuple):
    """In prior seconds."""

    prefill: float
    encode: float
    decode: float
    overhead: float


def prefill_work(start: int, stop: int) -> float:
    return (stop - start) * PREFILL_TOKEN_S * (1 + (start + stop) / (2 * ATTENTION_PARITY_TOKENS))


class _Estimate:
    """One logarithm for each kind of work, then one that applies to all kinds."""

    __slots__ = ("logs", "variances")

    def __init__(self, each: float, common: float) -> None:
        self.logs = [0.0] * 5
        self.variances = [each] * 4 + [common]

    def doubt(self, shares: list[float]) -> float:
        return sum([v * share * share for v, share in zip(self.variances, shares, strict=True)])

    def correct(self, shares: list[float], error: float, doubt: float, limit: float) -> None:
        for kind, share in enumerate(shares):
            gain = self.variances[kind] * share / doubt
            self.logs[kind] += max(-limit, min(limit, gain * error))
            self.variances[kind] += (_DRIFT - gain * self.variances[kind]) * share


class Speed:
    """One target's paces, as multiples of the fleet's."""

    __slots__ = ("decode", "deviation", "encode", "prefill", "updated_at")

    def __init__(self) -> None:
        self.prefill = self.encode = self.decode = 1.0
        self.deviation = _Estimate(each=0.02, common=0.05)
        self.updated_at = -math.inf


class FleetSpeed:
    __slots__ = ("_estimate", "decode", "encode", "prefill")

    def __init__(self) -> None:
        self.prefill = self.encode = self.decode = 1.0
        self._estimate = _Estimate(each=0.5, common=25.0)

    def learn(self, speed: Speed, work: Work, seconds: float, now: float) -> None:
        fleet, own = self._estimate, speed.deviation
        common = fleet.logs[4] + own.logs[4]
        parts = [
            amount * math.exp(common + fleet.logs[kind] + own.logs[kind])
            for kind, amount in enumerate(work)
        ]
        expected_s, prior_s = sum(parts), sum(work)
        # Half the floor, so that noise on an instant backend stays under it.
        seconds = max(prior_s * MIN_PACE / 2, min(prior_s * MAX_PACE, seconds))
        shares = [part / expected_s for part in parts] + [1.0]
        doubt = fleet.doubt(shares) + own.doubt(shares) + _NOISE
        limit = _MAX_SURPRISE * math.sqrt(doubt)
        error = max(-limit, min(limit, math.log(seconds / expected_s)))
        fleet.correct(shares, error, doubt, math.inf)
        own.correct(shares, error, doubt, _MAX_DEVIATION_STEP)
        self.prefill, self.encode, self.decode = (
            _pace(log + fleet.logs[4]) for log in fleet.logs[:3]
        )
        self.refresh(speed, now)

    def refresh(self, speed: Speed, now: float) -> None:
        fleet, own = self._estimate.logs, speed.deviation.logs
        kept = 0.5 ** (max(0.0, now - speed.updated_at) / _DEVIATION_HALF_LIFE_S)
        own[:] = [log * kept for log in own]
        speed.updated_at = now
        paces = []
        for kind in range(3):
            deviation = own[kind] + own[4]
            counted = deviation if abs(deviation) > MIN_DEVIATION else 0.0
            paces.append(_pace(fleet[kind] + fleet[4] + counted) / _pace(fleet[kind] + fleet[4]))
        speed.prefill, speed.encode, speed.decode = paces


def _pace(log: float) -> float:
    return max(MIN_PACE, min(MAX_PACE, math.exp(log)))
