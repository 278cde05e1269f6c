"""What a load test is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass

from router.tools.loadtest.files import RequestFile, Trace
from router.tools.loadtest.workloads import Synthetic

Workload = Synthetic | Trace | RequestFile


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    url: str  # Without `/v1`.


@dataclass(frozen=True, slots=True)
class Concurrency:
    """A closed loop: this many clients, each sending again as soon as it is answered."""

    value: int
    unit = "clients"


@dataclass(frozen=True, slots=True)
class Rate:
    """An open loop: Poisson arrivals, this many a second."""

    value: float
    unit = "req/s"


@dataclass(frozen=True, slots=True)
class Speed:
    """An open loop: a trace's own timestamps, played this many times faster."""

    value: float
    unit = "x speed"


Load = Concurrency | Rate | Speed


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    targets: Sequence[Target]
    workload: Workload
    loads: Sequence[Load]
    duration_s: float = 30.0
    warmup_s: float = 5.0
    timeout_s: float = 120.0
    slo_ttft_s: float = 2.0
    slo_inter_token_s: float = 0.1
    output_tokens: int | None = None
    model: str | None = None
    api_key: str | None = None
    backends: Sequence[str] = ()  # Their `/health` is timed during each step.
    media_url: str | None = None
    seed: int = 0  # Of the arrival times. A synthetic workload has its own.
