"""What arrives when. Every router of a row gets the same arrival times and the same sessions."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, Protocol

from bench.simulator.jobs import Job, JobMaker
from router.tools.loadtest.files import TRACE_BLOCK_TOKENS, Trace
from router.tools.loadtest.pool import SessionPool
from router.tools.loadtest.workloads import Session, Synthetic

# Larger than vLLM's 16, which would cost eight times the CPU. Every router gets the same.
BLOCK_TOKENS = 128
# Arrivals go on after the last measured one, so that it too can be overtaken.
COOL_DOWN = 0.05
TRACE_WARM_UP = 0.15


@dataclass(frozen=True, slots=True)
class Replay:
    arrivals_s: list[float]
    measured: slice
    take: Callable[[], tuple[Job, Any]]
    release: Callable[[Any], None]
    past: Sequence[tuple[float, Job]] = ()  # prompts that the caches start with, and their times
    follows: Mapping[Job, Job] = field(default_factory=dict)  # whose reply a job waits for


class Traffic(Protocol):
    block_tokens: int

    def replay(self, rate: float) -> Replay: ...


class SessionTraffic:
    """Poisson arrivals, drawn from open sessions as `warmroute bench --rate` draws them."""

    block_tokens = BLOCK_TOKENS

    def __init__(self, workload: Synthetic, warm_up: int, measured: int) -> None:
        self._workload = workload
        self._measured = slice(warm_up, warm_up + measured)
        self._count = warm_up + round(measured * (1 + COOL_DOWN))
        self._source = workload.sessions()
        self._sessions: list[Session] = []
        self._maker = JobMaker(BLOCK_TOKENS)
        self._jobs: dict[tuple[int, int], Job] = {}

    def replay(self, rate: float) -> Replay:
        random = Random(f"arrivals {self._workload.seed}")
        # Cold caches cannot bear the full rate, so it is reached late in the warm-up.
        ramp = 0.75 * self._measured.start or 1
        gaps_s = (
            random.expovariate(rate * min(1, 0.25 + 0.75 * number / ramp))
            for number in range(self._count)
        )
        pool = SessionPool(self._same_sessions(), self._workload.size)

        def take() -> tuple[Job, Any]:
            ticket = pool.take()
            key = ticket.session_number, ticket.position
            if key not in self._jobs:
                self._jobs[key] = self._maker.job(ticket.session, ticket.position)
            return self._jobs[key], ticket

        return Replay(list(itertools.accumulate(gaps_s)), self._measured, take, pool.release)

    def _same_sessions(self) -> Iterator[Session]:
        for number in itertools.count():
            if number == len(self._sessions):
                self._sessions.append(next(self._source))
            yield self._sessions[number]


class TraceTraffic:
    """A trace, sped up or slowed down. The seed orders the requests that share a timestamp."""

    block_tokens = TRACE_BLOCK_TOKENS

    def __init__(self, trace: Trace, seed: int) -> None:
        maker, random = JobMaker(TRACE_BLOCK_TOKENS), Random(seed)
        lines = sorted(
            zip(trace.times_s, trace.turns, strict=True),
            key=lambda line: (line[0], random.random()),
        )
        self._offsets_s = [offset_s for offset_s, _ in lines]
        self._jobs = [maker.job((turn,), 0) for _, turn in lines]

    def replay(self, rate: float) -> Replay:
        count = len(self._jobs)
        stretch = count / rate / (self._offsets_s[-1] or 1)
        jobs = iter(self._jobs)
        return Replay(
            [offset_s * stretch for offset_s in self._offsets_s],
            slice(round(count * TRACE_WARM_UP), round(count * (1 - COOL_DOWN))),
            lambda: (next(jobs), None),
            lambda _: None,
        )
