"""Coding agents with long contexts, in a steady state that has filled the engines' tiers."""

import itertools
import math
from collections.abc import Iterator
from random import Random
from typing import NamedTuple

from bench.simulator.jobs import Job, JobMaker
from bench.simulator.traffic import COOL_DOWN, Replay
from router.tools.loadtest.workloads import Text, Turn

# The share of turns that wait for a person, and not for a tool.
LONG_PAUSES = {"quick-agents": 0.0, "pausing-agents": 0.2}
# Each is the median and the sigma of a log-normal distribution, which is clipped at two sigmas.
PROJECT_TOKENS, RESULT_TOKENS, REPLY_TOKENS = (4000, 0.5), (800, 1.0), (200, 0.8)
TURNS, TOOL_S, PERSON_S = (20, 0.6), (2.0, 1.0), (120.0, 1.0)
TOOLS_TOKENS, TOOL_SETS, PROJECTS_EACH, MAX_CONTEXT_TOKENS = 8000, 4, 4, 100_000
MEAN_TURNS = 23.5
# Times are drawn for this many requests a second for each backend, and stretched to other rates.
NOMINAL_RATE = 1.5
REPLY_S, REPLY_TOKEN_S = 0.5, 0.03  # which the schedule leaves for a reply
PAST_S = 3000.0  # longer than nearly every session
PAST_TOKENS = 2_000_000  # for each backend: more than fills a tier of 200 GB


class _Turn(NamedTuple):
    at_s: float
    session: int
    length: int  # of its prompt, in segments


class AgentTraffic:
    """A turn is sent on schedule, or at the end of the last reply if that is later."""

    block_tokens = 512

    def __init__(self, name: str, backends: int, seed: int, warm_up: int, measured: int) -> None:
        self._random, self._ids = Random(f"{name} {seed}"), itertools.count()
        self._long_share, self._backends = LONG_PAUSES[name], backends
        self._maker = JobMaker(self.block_tokens)
        self._sessions: list[list[Text]] = []
        self._measured = slice(warm_up, warm_up + measured)
        count = warm_up + round(measured * (1 + COOL_DOWN))
        turns = sorted(self._turns(2 * count / backends / NOMINAL_RATE))
        coming = [turn for turn in turns if turn.at_s >= 0][:count]
        # To caches, the past is each session's latest prompt.
        latest = {turn.session: turn for turn in turns if turn.at_s < 0}
        self._past: list[tuple[float, Job]] = []
        tokens = 0
        for turn in sorted(latest.values(), reverse=True):
            if tokens < PAST_TOKENS * backends:
                self._past.insert(0, (turn.at_s, job := self._job(turn)))
                tokens += job.prompt_tokens - TOOLS_TOKENS
        self._times_s = [turn.at_s for turn in coming]
        self._jobs = [self._job(turn) for turn in coming]
        self._follows: dict[Job, Job] = {}
        last: dict[int, Job] = {}
        for turn, job in zip(coming, self._jobs, strict=True):
            if turn.session in last:
                self._follows[job] = last[turn.session]
            last[turn.session] = job

    def replay(self, rate: float) -> Replay:
        first, stop = self._measured.start, self._measured.stop
        stretch = (stop - first) / rate / (self._times_s[stop - 1] - self._times_s[first])
        jobs = iter(self._jobs)
        return Replay(
            [at_s * stretch for at_s in self._times_s],
            self._measured,
            lambda: (next(jobs), None),
            lambda _: None,
            [(at_s * stretch, job) for at_s, job in self._past],
            self._follows,
        )

    def _draw(self, median: float, sigma: float) -> float:
        return median * math.exp(sigma * max(-2.0, min(2.0, self._random.gauss())))

    def _text(self, median: float, sigma: float) -> Text:
        return Text(next(self._ids), round(self._draw(median, sigma)))

    def _turns(self, until_s: float) -> Iterator[_Turn]:
        random = self._random
        tools = [self._text(TOOLS_TOKENS, 0) for _ in range(TOOL_SETS)]
        ranks = range(PROJECTS_EACH * self._backends)
        openings = [[tools[rank % TOOL_SETS], self._text(*PROJECT_TOKENS)] for rank in ranks]
        zipf = list(itertools.accumulate(1 / (rank + 1) for rank in ranks))
        start_s = -PAST_S
        while start_s < until_s:
            start_s += random.expovariate(NOMINAL_RATE * self._backends / MEAN_TURNS)
            segments = [*random.choices(openings, cum_weights=zipf)[0]]
            self._sessions.append(segments)
            at_s, tokens = start_s, sum(one.tokens for one in segments)
            for _ in range(round(self._draw(*TURNS))):
                result, reply = self._text(*RESULT_TOKENS), self._text(*REPLY_TOKENS)
                tokens += result.tokens + reply.tokens
                if tokens > MAX_CONTEXT_TOKENS or at_s > until_s:
                    break
                segments += result, reply
                yield _Turn(at_s, len(self._sessions) - 1, len(segments) - 1)
                pause = PERSON_S if random.random() < self._long_share else TOOL_S
                at_s += REPLY_S + REPLY_TOKEN_S * reply.tokens + self._draw(*pause)

    def _job(self, turn: _Turn) -> Job:
        *prompt, reply = self._sessions[turn.session][: turn.length + 1]
        return self._maker.job((Turn(tuple(prompt), reply.tokens), Turn((*prompt, reply), 0)), 0)
