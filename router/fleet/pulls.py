"""Keeps each rank's `sources`: the ranks that it is proven to pull from.

A pair is probed before its first use, and again after a pull has failed or either engine has been
away. Each failure in a row doubles the pause before the next probe.
"""

import asyncio
import functools
import time
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

from router.cache.index import MISS, CacheIndex
from router.fleet.backend import Rank
from router.fleet.completions import Completions
from router.fleet.fleet import Fleet
from router.fleet.health import STRIKES, Breaker
from router.fleet.pull_probe import MIN_TOKENS, ProbeError, probe_pull
from router.log import log_bug
from router.protocol.prompt import Layout, Prompt
from router.tasks import cancel_all

PROBES_AT_ONCE, PROBES_PER_PULLER = 32, 4
LONGEST_PAUSE_S = 300.0
_TOPIC = "pulls"


class Pairs:
    def __init__(
        self, fleet: Fleet, index: CacheIndex, completions: Completions, patience_s: float
    ) -> None:
        self._fleet = fleet
        self._index = index
        self._completions = completions
        self._patience_s = patience_s
        self._members: dict[Rank, Hashable] = {}  # with what their proofs hold for
        self._failures: defaultdict[Rank, dict[Rank, Breaker]] = defaultdict(dict)  # by puller
        self._problems: defaultdict[Rank, dict[Rank, str]] = defaultdict(dict)
        self._probes: defaultdict[Rank, dict[Rank, asyncio.Task[None]]] = defaultdict(dict)
        self._running: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        await cancel_all(self._running)

    def advance(self) -> None:
        """Forgets the proofs that no longer hold, and starts the probes that are due."""
        members = {rank: _incarnation(rank) for rank in self._fleet.ranks if _may_pull(rank)}
        for rank, before in self._members.items():
            if members.get(rank) != before:
                self._forget(rank)
        self._members, now = members, time.monotonic()
        pools: defaultdict[Hashable, set[Rank]] = defaultdict(set)
        for rank in members:
            pools[rank.group, rank.cache.geometry].add(rank)
        for pool in pools.values():
            for puller in sorted(pool, key=lambda rank: not rank.is_new):
                is_complete = puller.is_draining or len(puller.sources) == len(pool) - 1
                unproven = set() if is_complete else pool - puller.sources - {puller}
                puller.awaits_sources = not unproven <= self._failures[puller].keys()
                if unproven and len(self._running) < PROBES_AT_ONCE:
                    self._start_probes(puller, unproven, now)

    def note_pulled(self, puller: Rank, source: Rank) -> None:
        """Only real use ends the doubling, since a pair may pass probes and fail longer pulls."""
        if source in puller.sources:
            self._failures[puller].pop(source, None)

    def distrust(self, puller: Rank, source: Rank) -> None:
        if puller in self._members and source in self._members:
            puller.sources.discard(source)
            self._failures[puller].setdefault(source, Breaker(LONGEST_PAUSE_S)).fail(STRIKES)

    def note_stall(self, puller: Rank, source: Rank) -> None:
        """The source may be frozen, so that every other pull from it would stall too."""
        self.distrust(puller, source)
        for other in self._members:
            other.sources.discard(source)

    def _forget(self, rank: Rank) -> None:
        for other in self._members:
            for puller, source in ((rank, other), (other, rank)):
                puller.sources.discard(source)
                self._failures.get(puller, {}).pop(source, None)
                if probe := self._probes.get(puller, {}).pop(source, None):
                    probe.cancel()
                if source in self._problems.get(puller, ()):
                    self._note_problem(puller, source, None)
        for table in (self._failures, self._problems, self._probes):
            table.pop(rank, None)
        rank.awaits_sources = False

    def _start_probes(self, puller: Rank, unproven: set[Rank], now: float) -> None:
        probes, failures = self._probes[puller], self._failures[puller]
        for source in sorted(unproven - probes.keys(), key=lambda rank: not rank.is_draining):
            if len(probes) >= PROBES_PER_PULLER or len(self._running) >= PROBES_AT_ONCE:
                return
            # Two engines share one session, and refuse each other if both open it at once.
            is_crossing = puller in self._probes.get(source, ())
            if not is_crossing and not (source in failures and now < failures[source].paused_until):
                task = probes[source] = asyncio.create_task(self._probe(puller, source))
                self._running.add(task)
                task.add_done_callback(self._running.discard)

    async def _probe(self, puller: Rank, source: Rank) -> None:
        try:
            await self._prove(puller, source)
        except ProbeError as error:
            self._note_problem(puller, source, f"cannot pull from {source.backend.url}: {error}")
            self.distrust(puller, source)
        except Exception as bug:  # else the pair would keep its turn for good
            log_bug(bug, "A probe")
            self.distrust(puller, source)
        else:
            self._note_problem(puller, source, None)
            puller.sources.add(source)
        del self._probes[puller][source]

    async def _prove(self, puller: Rank, source: Rank) -> None:
        assert source.kv_source
        if source.kv_source == puller.kv_source:
            raise ProbeError("both have one kv_source. Give each engine its own.")
        engine, cache = puller.backend.engine, source.cache
        chunk_tokens = cache.geometry.block_tokens * max(1, cache.cpu.chunk_blocks)
        await probe_pull(
            functools.partial(self._completions.send, source, timeout_s=self._patience_s),
            functools.partial(self._ask_puller, puller),
            engine.pull_fields(*source.kv_source),
            functools.partial(self._is_stored, source),
            engine.ADVICE,
            max(MIN_TOKENS, 2 * chunk_tokens),
        )

    async def _ask_puller(self, puller: Rank, request: Mapping[str, Any]) -> tuple[int, bytes]:
        try:
            return await self._completions.send(puller, request, self._patience_s)
        except TimeoutError:
            if puller.figures.waiting and puller.figures.deferred == 0:  # so no pull has begun
                raise ProbeError("it is too busy to answer a probe in time.") from None
            raise

    async def _is_stored(self, source: Rank, layout: Layout) -> bool:
        prompt, give_up_at = Prompt.whole(layout), time.monotonic() + self._patience_s / 4
        while not self._index.with_pull(prompt, MISS, source.cache).pulled_tokens:
            if time.monotonic() > give_up_at:
                return False
            await asyncio.sleep(0.02)
        return True

    def _note_problem(self, puller: Rank, source: Rank, problem: str | None) -> None:
        problems, warnings = self._problems[puller], puller.backend.warnings
        topic = f"{_TOPIC} {puller.number}"
        if problem:
            problems[source] = problem
        else:
            problems.pop(source, None)
        if warnings.get(topic) not in problems.values():
            warnings.pop(topic, None)
        warnings.warn(topic, next(iter(problems.values()), ""), bool(problems))


def _may_pull(rank: Rank) -> bool:
    """Engines with a role have another use for the field that names a source."""
    backend = rank.backend
    if not (rank.kv_source and backend.role == "combined" and rank.cache.follows_events):
        return False
    has_key = backend.authorization or not backend.identity.needs_key
    return bool(has_key) and (rank.available or rank.is_draining) and not rank.health.is_ejected


def _incarnation(rank: Rank) -> Hashable:
    backend = rank.backend
    return rank.group, rank.kv_source, rank.cache.geometry, rank.stream.restarts, backend.restarts
