"""Hands served requests to the analyst, after their replies and within a share of the CPU.

A request waits for none of this. When the share is used up, requests are only counted.
"""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from router.cpu import CpuBudget
from router.fleet.backend import Rank
from router.fleet.fleet import Fleet
from router.insight.causes import Analyst, Cache, Served
from router.insight.curve import Curve
from router.insight.forecast import Setup
from router.insight.ledger import Ledger
from router.insight.misses import Scope
from router.insight.report import Report, build_report
from router.insight.tally import Tally
from router.policy.target import prefill_work
from router.protocol.apis import TOKENIZING
from router.protocol.errors import ApiError
from router.protocol.jsontext import Fields
from router.protocol.replies import Usage
from router.protocol.request import Request
from router.routing.job import Job
from router.routing.plan import Plan
from router.routing.reader import WHOLE_BODY_BYTES, Readers, is_quick_to_read
from router.routing.stats import Decision
from router.settings import Settings

LEAST_SHARE, IDLE_SHARE, BURST_S = 0.01, 1 / 4, 0.25  # see CpuBudget
# Bounds what is taken on at once, before saturation can show; by a rough cost of each request.
MAX_BACKLOG_S, REQUEST_S, BYTE_S = 0.0125, 150e-6, 6e-9
POLL_S, SLICE_S, TIDY_S = 0.05, 0.001, 1.0
MAX_WAITING, MAX_WAITING_BYTES = 1024, 32 << 20
READER_BYTE_S = 4e-9  # what a body costs in another process, with its way there
MAX_SKIPPED_SHARE, SKIPS_LAST_S = 0.1, 120.0  # beyond it, a prompt that looks new may not be
SILENT_S = 15.0  # without a reading of an engine's counters, after which predictions stand
WINDOW_S, WINDOW_STEPS = 3600.0, 12
MAX_MODELS, OTHER_MODELS = 64, "other"
_LOOPBACK = ("127.0.0.1", "::1", "localhost")


class _RankCache(Cache):
    def __init__(self, rank: Rank, model: str) -> None:
        super().__init__(model)
        self.rank: Rank | None = rank
        self.read_at = -math.inf
        self.counted = _counted(rank)
        self.waiting_tokens = 0  # of requests that have ended, and are yet to be analyzed
        self.shared_until = -math.inf  # while others' requests were lately seen there

    def refresh(self) -> None:
        if rank := self.rank:
            cache = rank.cache
            self.epoch = cache.generation + rank.content_cache.generation
            # A model with sliding windows or state misses prefixes that it has not evicted.
            tells = cache.follows_events and not cache.side_groups
            self.removed_tokens = cache.evicted_blocks * self.block_tokens if tells else None


class _Snapshot(NamedTuple):
    at: float
    tally: Tally
    curves: dict[str, Curve]


class Recorder:
    def __init__(
        self, settings: Settings, fleet: Fleet, prefill_seconds: Callable[[Rank, int], float]
    ) -> None:
        self.analyst = Analyst()
        self.budget = CpuBudget(LEAST_SHARE, IDLE_SHARE, BURST_S)
        self.tenants = list(settings.tenants) or [""]
        # A tenant who reaches the admin port could guess at a prompt, and watch `isolated`.
        self._hides_tenants = settings.admin_host not in _LOOPBACK
        self._settings = settings
        self._fleet = fleet
        self._prefill_seconds = prefill_seconds
        self._caches: dict[Rank, _RankCache] = {}
        self._models: set[str] = set()
        self._bodies: dict[Request, Fields] = {}  # that are yet to be sketched
        self._unread: dict[Request, list[bytes]] = {}  # the same, which another process has read
        self._body_bytes, self._backlog_s = 0, 0.0
        self._readers = Readers()  # its own, so that no request waits for one
        self._ended: deque[tuple[Served, _RankCache, Request, Scope, Decision]] = deque()
        self._analyzed = self._skipped = 0.0  # requests, lately
        self._snapshots = deque([_Snapshot(time.monotonic(), Tally(), {})], WINDOW_STEPS)

    async def close(self) -> None:
        await self._readers.close()

    def keep_body(self, job: Job) -> None:
        """For a moment, since the request itself lets go of it at its first token."""
        if self._backlog_s >= self.budget.credit_s or self._backlog_s >= MAX_BACKLOG_S:
            return
        request, size = job.request, job.body.size
        if (
            size
            and request.has_one_prompt
            and self._body_bytes + size <= MAX_WAITING_BYTES
            and not self._is_kept(request)
        ):
            self._body_bytes += size
            self._backlog_s += REQUEST_S + BYTE_S * min(size, WHOLE_BODY_BYTES)
            if request.fields:
                self._bodies[request] = request.fields
            else:
                self._unread[request] = job.body.pieces

    def _is_kept(self, request: Request) -> bool:
        return request.sketch is not None or request in self._bodies or request in self._unread

    def note(self, plan: Plan, usage: Usage | None, decision: Decision) -> None:
        """For a request whose prompt an engine has computed, or found in its cache."""
        job, rank = plan.job, plan.rank
        request, tenant = job.request, job.sender.tenant
        if not job.api and (request.path in TOKENIZING or not request.is_text):
            return
        cache = self._caches.get(rank) or self._cache_of(rank)
        served = Served(
            cache,
            rank.cache.generation + rank.content_cache.generation,
            (cache.pool, tenant.name),
            decision.started_at,
            decision.ended_at,
            decision.prompt_tokens or 1,
            usage is not None or plan.lookup.prompt.exact,
            (usage.output_tokens or 0) if usage else 0,
            decision.actual_tokens,
            decision.predicted_tokens,
            decision.best_tokens,
        )
        self.keep_body(job)  # which a prefill stage still has
        if self._is_kept(request) and len(self._ended) < MAX_WAITING:
            adapter = request.model if request.model in plan.backend.adapters else None
            scope = Scope.of(tenant.caller.cache_group, adapter, request.salt, self._hides_tenants)
            self._ended.append((served, cache, request, scope, decision))
            cache.waiting_tokens += served.prompt_tokens
        else:
            is_skipped = request.has_one_prompt
            self._skipped += is_skipped
            self.analyst.count(served, is_skipped)

    def read_counters(self, rank: Rank) -> None:
        """After each reading of an engine's metrics."""
        cache, now = self._cache_of(rank), time.monotonic()
        self._describe(cache, rank)
        if rank.figures.queried is not None and rank.cache.enabled:
            cache.ledger = cache.ledger or Ledger(self.analyst.tally)
        else:
            _close_ledger(cache)
        (queried, computed), cache.counted = cache.counted, _counted(rank)
        if rank.foreign:
            cache.shared_until = now + SILENT_S
        if cache.ledger:
            gains = cache.counted[0] - queried, cache.counted[1] - computed
            open_tokens = rank.context_tokens + cache.waiting_tokens
            if foreign := cache.ledger.read(*gains, open_tokens, now < cache.shared_until):
                cache.note_written(foreign, now)
        cache.read_at = now

    async def run(self) -> None:
        tidy_at = 0.0
        while True:
            await asyncio.sleep(0 if self._bodies or self._unread or self._ended else POLL_S)
            if (now := time.monotonic()) >= tidy_at:
                self._tidy(now)
                tidy_at = now + TIDY_S
            if self._unread:
                await self._read_next()
            self.work()

    async def _read_next(self) -> None:
        request, body = next(iter(self._unread.items()))
        size, began_s = sum(map(len, body)), time.thread_time()
        with contextlib.suppress(ApiError):
            request.sketch = await self._readers.sketch(request.path, body)
        del self._unread[request]
        # The loop's own time includes other work if it has waited.
        took_s = time.thread_time() - began_s if is_quick_to_read(body) else READER_BYTE_S * size
        self.budget.credit_s -= took_s

    def work(self) -> None:
        """One slice of what is waiting."""
        began_s, stop_at = time.thread_time(), time.monotonic() + SLICE_S
        while (self._bodies or self._ended) and time.monotonic() < stop_at:
            if self._bodies:
                request, fields = self._bodies.popitem()
                request.make_sketch(fields)
            elif self._ended[0][2] in self._unread:
                break
            else:
                self._explain(*self._ended.popleft())
        if not (self._bodies or self._unread):
            self._body_bytes, self._backlog_s = 0, 0.0
        self.budget.credit_s -= time.thread_time() - began_s

    def _explain(
        self, served: Served, cache: _RankCache, request: Request, scope: Scope, decision: Decision
    ) -> None:
        cache.waiting_tokens -= served.prompt_tokens
        if cache.rank:
            self._describe(cache, cache.rank)
        cache.refresh()
        self._analyzed += 1
        self.analyst.has_gaps = self._skipped > MAX_SKIPPED_SHARE * (self._skipped + self._analyzed)
        # A render behind the request may have settled these since.
        served.predicted_tokens, served.best_tokens = (
            decision.predicted_tokens,
            decision.best_tokens,
        )
        served.is_exact = decision.basis == "exact"
        if request.sketch:
            self.analyst.explain(served, request.sketch, scope)
        else:
            self.analyst.count(served)

    def _model_of(self, rank: Rank) -> str:
        base = rank.backend.identity.base
        name = base.id if base else rank.backend.served_name or ""
        if name and len(self._models) < MAX_MODELS:
            self._models.add(name)
        return name if name in self._models or not name else OTHER_MODELS

    def _cache_of(self, rank: Rank) -> _RankCache:
        if rank not in self._caches:
            cache = self._caches[rank] = _RankCache(rank, self._model_of(rank))
            self._describe(cache, rank)
        return self._caches[rank]

    def _describe(self, cache: _RankCache, rank: Rank) -> None:
        cache.pool, cache.is_enabled = self._model_of(rank), rank.cache.enabled
        cache.block_tokens = rank.cache.geometry.block_tokens
        cache.capacity_tokens = _capacity_tokens(rank) or math.inf
        cache.pace = self._prefill_seconds(rank, 1) / prefill_work(0, 1)

    def _tidy(self, now: float) -> None:
        self._skipped *= 1 - TIDY_S / SKIPS_LAST_S
        self._analyzed *= 1 - TIDY_S / SKIPS_LAST_S
        for rank in self._caches.keys() - self._fleet.ranks:
            cache = self._caches.pop(rank)
            cache.rank, cache.epoch = None, -1
            _close_ledger(cache)
        for cache in self._caches.values():
            if now - cache.read_at > SILENT_S:
                _close_ledger(cache)
        for setup in self._setups():
            self.analyst.pool(setup.model or "").capacity_tokens = setup.cache_tokens or math.inf
        if now - self._snapshots[-1].at >= WINDOW_S / WINDOW_STEPS:
            curves = {name: pool.curve.minus(Curve()) for name, pool in self.analyst.pools.items()}
            self._snapshots.append(_Snapshot(now, tally := Tally(), curves))
            tally.add(self.analyst.tally)

    def models(self) -> list[str]:
        """The label's values: those of the fleet, and those that have been counted."""
        counted = {model for model, _ in self.analyst.tally}
        return sorted(self._models | counted | set(map(self._model_of, self._fleet.ranks)))

    def _setups(self) -> list[Setup]:
        """Of the models that have had traffic."""
        by_model: dict[str, list[Rank]] = {}
        for rank, cache in self._caches.items():
            if cache.pool in self.analyst.pools and rank.backend.role != "encode":
                by_model.setdefault(cache.pool, []).append(rank)
        return [self._setup(model, ranks) for model, ranks in by_model.items()]

    def _setup(self, model: str, ranks: list[Rank]) -> Setup:
        # A decoder's cache holds copies of its prefillers'.
        ranks = [rank for rank in ranks if rank.backend.role != "decode"] or ranks
        sizes, backend = [_capacity_tokens(rank) for rank in ranks], ranks[0].backend
        return Setup(
            model,
            sum(sizes) if all(sizes) else None,
            len(ranks),
            backend.engine.CACHE_FLAGS,
            self._fleet.routes[model].settings.kv_bytes_per_token,
            all(rank.backend.has_fp8_cache for rank in ranks),
            any(rank.cache.cpu.blocks for rank in ranks),
            self._settings.policy == "cache-aware",
            any(rank.sources for rank in ranks),
        )

    def report(self, tenant: str | None = None) -> Report:
        """Of about the last hour. With tenants, only a tenant's own names fields of its prompts."""
        self.work()
        since, whole, tally = self._snapshots[0], self.analyst.tally, Tally()
        for account, sums in whole.items():
            if tenant in (None, account[1]):
                tally[account].add(sums)
                if account in since.tally:
                    tally[account].add(since.tally[account], -1)
                if tenant is not None:
                    tally[account].merge(("isolated", "tenant"), ("new", ""))
        pools = []
        for setup in self._setups() if tenant is None else ():
            name = setup.model or ""
            pools.append(
                (setup, self.analyst.pools[name].curve.minus(since.curves.get(name, Curve())))
            )
        examples = {} if tenant is None and self._settings.tenants else self.analyst.examples
        return build_report(tally, examples, pools, time.monotonic() - since.at)


def _counted(rank: Rank) -> tuple[int, int]:
    """Tokens that it has looked up, and computed."""
    counted = rank.counted
    found = counted["hit_tokens"] + counted["loaded_tokens"]
    return counted["queried_tokens"], counted["queried_tokens"] - found


def _capacity_tokens(rank: Rank) -> int:
    """0 if it does not say. A CPU tier's size shows only as it fills."""
    cache = rank.cache
    in_tier = cache.tier_capacity_blocks or cache.cpu.blocks
    return max(cache.capacity_blocks, in_tier) * cache.geometry.block_tokens * rank.tells_capacity


def _close_ledger(cache: Cache) -> None:
    if cache.ledger:
        cache.ledger.flush()
        cache.ledger = None
