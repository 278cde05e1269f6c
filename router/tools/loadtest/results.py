"""From samples to figures. The structs are the JSON output. None means not measured."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

import msgspec

from router.tools.loadtest.client import Sample
from router.tools.loadtest.files import RequestFile
from router.tools.loadtest.health import Probes
from router.tools.loadtest.plan import Load, Plan
from router.tools.loadtest.workloads import Synthetic


@dataclass(slots=True)
class Record:
    """What was seen during a step. The window from `start` to `end` leaves out the warm-up."""

    target: str
    model: str
    load: Load
    start: float
    end: float
    samples: list[Sample] = field(default_factory=list)
    probes: dict[str, Probes] = field(default_factory=dict)
    tester_cpu: float = 0.0
    interrupted: bool = False


class Spread(msgspec.Struct, frozen=True):
    mean: float
    p50: float
    p95: float
    p99: float


class Failure(msgspec.Struct, frozen=True):
    count: int
    example: str


class Health(msgspec.Struct, frozen=True):
    p99_s: float | None
    failures: int


class Step(msgspec.Struct, frozen=True, kw_only=True):
    """One target under one load."""

    target: str
    model: str
    load: float
    load_unit: str
    warmup_s: float
    seconds: float
    interrupted: bool
    succeeded: int
    errors: dict[str, Failure]
    requests_per_s: float
    goodput_per_s: float
    output_tokens_per_s: float
    within_slo: float | None
    ttft_s: Spread | None
    latency_s: Spread | None
    inter_token_s: Spread | None
    prompt_tokens: Spread | None
    hit_rate: float | None
    predictions: int
    prediction_accuracy: float | None
    requests_by_backend: dict[str, int]
    health: dict[str, Health]
    send_lag_s: Spread | None
    tester_cpu: float

    @property
    def failed(self) -> int:
        return sum(failure.count for failure in self.errors.values())

    @property
    def health_p99_s(self) -> float | None:
        """Of the slowest backend."""
        return max((h.p99_s for h in self.health.values() if h.p99_s is not None), default=None)


class Results(msgspec.Struct, frozen=True):
    settings: dict[str, object]
    steps: list[Step]


def describe(plan: Plan) -> dict[str, object]:
    """What a reader needs to repeat the test. Never the API key."""
    workload = plan.workload
    settings: dict[str, object] = {
        "targets": {target.name: target.url for target in plan.targets},
        "workload": workload.name,
    }
    if isinstance(workload, Synthetic):
        settings["working_set"] = workload.size
    if not isinstance(workload, RequestFile):
        settings["scale"] = workload.scale
    names = ("output_tokens", "duration_s", "warmup_s", "slo_ttft_s", "slo_inter_token_s")
    return settings | {name: getattr(plan, name) for name in (*names, "timeout_s", "seed")}


def spread(values: Iterable[float | None]) -> Spread | None:
    """Percentiles are by nearest rank, so each is a value that was seen."""
    ordered = sorted(value for value in values if value is not None)
    if not ordered:
        return None
    ranks = (math.ceil(percent * len(ordered) / 100) for percent in (50, 95, 99))
    return Spread(fmean(ordered), *(ordered[rank - 1] for rank in ranks))


def summarise(plan: Plan, record: Record) -> Step:
    """Rates count replies that ended in the window; times are of requests that were due in it.

    So a backlog cannot raise the throughput, and the slowest requests are not left out of the
    percentiles for ending late.
    """
    samples, start, end = record.samples, record.start, record.end
    seconds = end - start

    def meets_slo(sample: Sample) -> bool:
        inter_token_s = sample.inter_token_s or 0.0
        return sample.ttft_s <= plan.slo_ttft_s and inter_token_s <= plan.slo_inter_token_s

    due = [sample for sample in samples if sample.due >= start]
    served = [sample for sample in due if not sample.error]
    ended = [sample for sample in samples if not sample.error and start <= sample.ended <= end]
    # Some servers leave `cached_tokens` out when it is 0.
    reports_cache = any(sample.cached_tokens is not None for sample in samples)
    counted = [sample for sample in served if reports_cache and sample.prompt_tokens]
    predicted = [sample for sample in counted if sample.predicted_tokens is not None]
    return Step(
        target=record.target,
        model=record.model,
        load=record.load.value,
        load_unit=record.load.unit,
        warmup_s=plan.warmup_s,
        seconds=seconds,
        interrupted=record.interrupted,
        succeeded=len(served),
        errors=_failures(sample for sample in samples if sample.ended >= start),
        requests_per_s=len(ended) / seconds,
        goodput_per_s=sum(map(meets_slo, ended)) / seconds,
        output_tokens_per_s=sum(sample.output_tokens for sample in ended) / seconds,
        within_slo=_share(sum(map(meets_slo, served)), len(due)),
        ttft_s=spread(sample.ttft_s for sample in served),
        latency_s=spread(sample.latency_s for sample in served),
        inter_token_s=spread(sample.inter_token_s for sample in served),
        prompt_tokens=spread(sample.prompt_tokens for sample in served),
        hit_rate=_share(
            sum(sample.cached_tokens or 0 for sample in counted),
            sum(sample.prompt_tokens or 0 for sample in counted),
        ),
        predictions=len(predicted),
        prediction_accuracy=_share(
            sum(sample.predicted_tokens == (sample.cached_tokens or 0) for sample in predicted),
            len(predicted),
        ),
        requests_by_backend=dict(Counter(sample.backend for sample in due if sample.backend)),
        health={backend: _health(probed) for backend, probed in record.probes.items()},
        send_lag_s=spread(sample.sent - sample.due for sample in samples),
        tester_cpu=record.tester_cpu,
    )


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _failures(samples: Iterable[Sample]) -> dict[str, Failure]:
    details: dict[str, list[str]] = {}
    for sample in samples:
        if sample.error:
            details.setdefault(sample.error, []).append(sample.detail)
    return {cause: Failure(len(seen), seen[0]) for cause, seen in details.items()}


def _health(probes: Probes) -> Health:
    times = spread(probes.times_s)
    return Health(times.p99 if times else None, probes.failures)
