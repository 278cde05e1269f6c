"""Results as rows of text, for the terminal and the HTML report alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from router.tools.loadtest.results import Spread, Step

_BUSY_TESTER_CPU = 0.8
_LATE_SEND_S = 0.05
_RAMP_SHARE = 0.1
_FEW_REQUESTS = 30


@dataclass(frozen=True, slots=True)
class Table:
    title: str
    headers: list[str]
    rows: list[list[str]]


def tables(steps: Sequence[Step]) -> list[Table]:
    """Two tables, so that each fits a narrow terminal. Rows go by load, then by target."""
    targets = list(dict.fromkeys(step.target for step in steps))
    ordered = sorted(steps, key=lambda step: (step.load, targets.index(step.target)))

    def table(title: str, headers: list[str], cells: Callable[[Step], list[str]]) -> Table:
        rows = [[step.target, f"{step.load:g}", *cells(step)] for step in ordered]
        return Table(title, ["target", f"load\n{steps[0].load_unit}", *headers], rows)

    return [
        table(
            "Throughput and cache",
            ["req/s", "goodput\nreq/s", "ok", "errors", "hit\nrate", "predicted\nright",
             "/health\np99 ms"],
            _throughput_cells,
        ),
        table(
            "Times in ms",
            ["TTFT\np50", "\np95", "\np99", "latency\np50", "\np95", "\np99", "inter-token\np50",
             "\np99"],
            _time_cells,
        ),
    ]  # fmt: skip


def notes(steps: Sequence[Step]) -> list[str]:
    """Errors by cause, and whatever else a reader must know before trusting the tables."""
    lines = [
        f"{step.target} at {step.load:g} {step.load_unit}: {note}"
        for step in steps
        for note in _step_notes(step)
    ]
    if len(models := {step.model for step in steps}) > 1:
        lines.append(f"the targets served different models: {', '.join(sorted(models))}")
    compared = len({step.target for step in steps}) > 1
    if compared and any(0 < step.succeeded < _FEW_REQUESTS for step in steps):
        lines.append(f"under {_FEW_REQUESTS} requests are too few to compare; raise --duration")
    silent = dict.fromkeys(s.target for s in steps if s.succeeded and s.hit_rate is None)
    return lines + [
        f"{target} reports no cached tokens; start vLLM with --enable-prompt-tokens-details"
        for target in silent
    ]


def _step_notes(step: Step) -> list[str]:
    lines = [f"{error.count} x {cause} ({error.example})" for cause, error in step.errors.items()]
    lines += [
        f"{health.failures} x failed probe of {backend}/health"
        for backend, health in step.health.items()
        if health.failures
    ]
    if step.interrupted:
        lines.append(f"interrupted after {step.seconds:.1f} s; requests in flight are left out")
    # No reply ends until the first has had its time, and that gap is counted in the rates.
    if step.latency_s and step.latency_s.p50 - step.warmup_s > _RAMP_SHARE * step.seconds:
        lines.append("replies outlast the warm-up, so req/s may read low; raise --warmup")
    if not step.succeeded and not step.errors:
        lines.append("no request was sent after the warm-up; raise --duration")
    if step.tester_cpu > _BUSY_TESTER_CPU:
        lines.append(f"the tester used {step.tester_cpu:.0%} of a core, and may be the bottleneck")
    if step.send_lag_s and step.send_lag_s.p99 > _LATE_SEND_S:
        lines.append(f"the tester sent late (p99 {_ms(step.send_lag_s.p99)} ms); times include it")
    return lines


def _throughput_cells(step: Step) -> list[str]:
    return [
        f"{step.requests_per_s:.2f}",
        f"{step.goodput_per_s:.2f}",
        str(step.succeeded),
        str(step.failed),
        _percent(step.hit_rate),
        _percent(step.prediction_accuracy),
        _ms(step.health_p99_s),
    ]


def _time_cells(step: Step) -> list[str]:
    median, _, tail = _percentiles(step.inter_token_s)
    return [*_percentiles(step.ttft_s), *_percentiles(step.latency_s), median, tail]


def _percentiles(times: Spread | None) -> list[str]:
    return [_ms(times.p50), _ms(times.p95), _ms(times.p99)] if times else ["-"] * 3


def _ms(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:.{1 if seconds < 0.1 else 0}f}"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
