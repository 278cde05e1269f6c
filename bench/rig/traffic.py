"""One step of the load tester against one router."""

from dataclasses import dataclass

import uvloop

from bench.rig.report import progress
from bench.rig.servers import BenchmarkError
from router.tools.loadtest.plan import Load, Plan, Target
from router.tools.loadtest.results import Spread, Step
from router.tools.loadtest.runner import run
from router.tools.loadtest.workloads import Synthetic


@dataclass(frozen=True)
class Outcome:
    requests: int
    requests_per_s: float
    hit_rate: float
    ttft_s: Spread


@dataclass(frozen=True)
class Traffic:
    workload: Synthetic
    load: Load
    output_tokens: int
    warmup_s: float
    duration_s: float

    def step(
        self, name: str, url: str, model: str, time_scale: float, may_fail: bool = False
    ) -> Step:
        """Every call has the same lengths and arrival times, with new words and pixels."""
        plan = Plan(
            targets=[Target(name, url)],
            workload=self.workload,
            loads=[self.load],
            warmup_s=self.warmup_s * time_scale,
            duration_s=self.duration_s * time_scale,
            output_tokens=self.output_tokens,
            model=model,
            seed=self.workload.seed,
        )
        (step,) = uvloop.run(run(plan)).steps
        if step.errors and not may_fail:
            raise BenchmarkError(f"not every request to {name} succeeded: {step.errors}")
        return step

    def send(self, name: str, url: str, model: str, time_scale: float) -> Outcome:
        step = self.step(name, url, model, time_scale)
        if step.ttft_s is None or step.hit_rate is None:
            raise BenchmarkError(f"{name} got no request in the measured time: raise --time-scale")
        progress(
            f"{self.workload.name}, {name}: {step.requests_per_s:.1f} req/s, "
            f"hit rate {step.hit_rate:.1%}, mean TTFT {1000 * step.ttft_s.mean:.0f} ms"
        )
        return Outcome(step.succeeded, step.requests_per_s, step.hit_rate, step.ttft_s)
