"""Other routers' rules, each with its own defaults. Ties are broken at random.

As in their sources, for one backend: `n` requests are in flight, and `q` uncached tokens belong
to those that have no first token yet. Those that read events also read the CPU tier's.
"""

import bisect
import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import or_
from random import Random

from bench.simulator.engine import Call, Change, Stored
from bench.simulator.fleet import Gauges, Router
from bench.simulator.jobs import Job
from bench.simulator.tier import Offloaded
from router.tools.engine import timing
from router.tools.engine.scheduler import Limits


class Holders:
    """Which backends hold each numbered prefix, as a bit mask."""

    def __init__(self, backends: int) -> None:
        self._masks: dict[int, int] = {}
        self._spares: list[dict[int, int]] = [{} for _ in range(backends)]

    def add(self, backend: int, prefixes: Iterable[int]) -> int:
        """Returns how many are new there. Each copy needs a removal of its own."""
        masks, spares, bit, new = self._masks, self._spares[backend], 1 << backend, 0
        for prefix in prefixes:
            mask = masks.get(prefix, 0)
            if mask & bit:
                spares[prefix] = spares.get(prefix, 0) + 1
            else:
                masks[prefix] = mask | bit
                new += 1
        return new

    def remove(self, backend: int, prefixes: Iterable[int]) -> int:
        """Returns how many are gone from there."""
        masks, spares, bit, gone = self._masks, self._spares[backend], 1 << backend, 0
        for prefix in prefixes:
            if spares.get(prefix):
                spares[prefix] -= 1
            else:
                masks[prefix] ^= bit
                gone += 1
        return gone

    def forget(self, backend: int) -> None:
        kept, self._spares[backend] = ~(1 << backend), {}
        self._masks = {prefix: mask & kept for prefix, mask in self._masks.items() if mask & kept}

    def depths(self, prefixes: Sequence[int], tier: "Holders | None" = None) -> list[int]:
        """By backend, how many of the leading ones it holds, here or in its `tier`."""
        masks: Iterable[int] = map(self._masks.get, prefixes, repeat(0))
        if tier:
            masks = map(or_, masks, map(tier._masks.get, prefixes, repeat(0)))
        depths = [0] * len(self._spares)
        holding = (1 << len(depths)) - 1
        for depth, mask in enumerate([*masks, 0]):
            if mask == holding:
                continue
            lost = holding & ~mask
            holding ^= lost
            while lost and depth:
                backend = lost.bit_length() - 1
                depths[backend] = depth
                lost ^= 1 << backend
            if not holding:
                break
        return depths


class Peer(Router):
    def __init__(self, backends: int, limits: Limits, random: Random) -> None:
        super().__init__(backends, limits, random)
        self.n = [0] * backends
        self.q = [0] * backends
        self.gauges = [Gauges(0, 0, 0.0)] * backends
        self.holders = Holders(backends)

    def choose(self, job: Job) -> tuple[int, int]:
        """A backend, and the tokens to add to its `q`."""
        raise NotImplementedError

    def route(self, call: Call, now: float) -> int:
        backend, call.note = self.choose(call.job)
        self.n[backend] += 1
        self.q[backend] += call.note
        return backend

    def first_token(self, call: Call, now: float) -> None:
        self.q[call.backend] -= call.note

    def finish(self, call: Call, now: float) -> None:
        self.n[call.backend] -= 1

    def scraped(self, gauges: list[Gauges], now: float) -> None:
        self.gauges = gauges

    def replaced(self, backend: int, now: float) -> None:
        self.n[backend] = self.q[backend] = 0
        self.gauges[backend] = Gauges(0, 0, 0.0)
        self.holders.forget(backend)

    def least(self, costs: Sequence[float], among: Sequence[int] | None = None) -> int:
        lowest = min(costs) if among is None else min(costs[i] for i in among)
        return self.random.choice([i for i in among or self.backends if costs[i] == lowest])


class RoundRobin(Peer):
    _turn = -1

    def choose(self, job: Job) -> tuple[int, int]:
        self._turn += 1
        return self._turn % len(self.backends), 0


class EventPeer(Peer):
    """Has an exact index, fed by KV events."""

    TIER_CREDIT = 0.8  # of a block in the CPU tier: the default of llm-d and of vllm-router

    def __init__(self, backends: int, limits: Limits, random: Random) -> None:
        super().__init__(backends, limits, random)
        self._tier: Holders | None = None

    def replaced(self, backend: int, now: float) -> None:
        super().replaced(backend, now)
        if self._tier:
            self._tier.forget(backend)

    def matched(self, blocks: Sequence[int]) -> Sequence[float]:
        """By backend, in blocks."""
        on_gpu = self.holders.depths(blocks)
        if not self._tier:
            return on_gpu
        both = zip(on_gpu, self.holders.depths(blocks, self._tier), strict=True)
        return [gpu + self.TIER_CREDIT * (reach - gpu) for gpu, reach in both]

    def cache_changed(self, backend: int, changes: list[Change], now: float) -> None:
        for change in changes:
            if isinstance(change, Stored):
                self.holders.add(backend, change.job.blocks[change.start : change.stop])
            elif isinstance(change, Offloaded):
                self._tier = self._tier or Holders(len(self.backends))
                self._tier.add(backend, change.stored)
                self._tier.remove(backend, change.evicted)
            else:
                self.holders.remove(backend, change)

    def prompt_blocks(self, job: Job) -> list[int]:
        return job.blocks[: job.prompt_tokens // self.limits.block_size]


class LlmD(EventPeer):
    """The default scorers, with their default weights."""

    scrape_interval_s = 0.05
    PREFIX, KV_USE, QUEUE = 3, 2, 2

    def choose(self, job: Job) -> tuple[int, int]:
        blocks = self.prompt_blocks(job)
        waiting = [gauges.waiting for gauges in self.gauges]
        spread = max(waiting) - min(waiting) or 1
        total = len(blocks) or 1
        costs = [
            self.KV_USE * gauges.kv_usage
            + self.QUEUE * gauges.waiting / spread
            - self.PREFIX * matched / total
            for gauges, matched in zip(self.gauges, self.matched(blocks), strict=True)
        ]
        return self.least(costs), 0


class LlmDPrecise(LlmD):
    """The weights of its example for KV events."""

    PREFIX, KV_USE, QUEUE = 2, 1, 1


class LlmDTokenLoad(EventPeer):
    """The prefix affinity filter, then the token load scorer."""

    TIER_CREDIT = 1.0  # at 0.8, a prompt in the tier would never pass the filter
    # Its default is for a 32B model and is meant to be recalibrated: here, to a full batch.
    TOKENS_PER_S = 1 / (timing.LINEAR_TOKEN_S + 4096 * timing.ATTENTION_PAIR_S)

    def choose(self, job: Job) -> tuple[int, int]:
        blocks, size, q = self.prompt_blocks(job), self.limits.block_size, self.q
        matched = self.matched(blocks)
        enough = 0.8 * (len(blocks) or 1)
        sticky = [i for i in self.backends if matched[i] >= enough]
        others = [q[i] for i in self.backends if matched[i] < enough]
        if sticky and others and (min(q[i] for i in sticky) - min(others)) / self.TOKENS_PER_S > 18:
            sticky = []
        costs = [
            min(4_194_304, queued + job.prompt_tokens - hit * size)
            for queued, hit in zip(q, matched, strict=True)
        ]
        backend = self.least(costs, sticky or None)
        return backend, job.prompt_tokens - round(matched[backend] * size)


class Dynamo(EventPeer):
    """Blocks to prefill plus blocks in use, where running requests share their prefixes."""

    TIER_CREDIT = 0.75

    def __init__(self, backends: int, limits: Limits, random: Random) -> None:
        super().__init__(backends, limits, random)
        self._active = Holders(backends)
        self._active_blocks = [0] * backends

    def choose(self, job: Job) -> tuple[int, int]:
        blocks, size, length = self.prompt_blocks(job), self.limits.block_size, job.prompt_tokens
        matched = self.matched(blocks)
        columns = self.q, matched, self._active_blocks, self._active.depths(blocks), self.n
        # Each running request also has an unfinished block of its own.
        costs = [
            (q + length) / size - hit + active + n + len(blocks) - shared
            for q, hit, active, shared, n in zip(*columns, strict=True)
        ]
        backend = self.least(costs)
        self._active_blocks[backend] += self._active.add(backend, blocks)
        return backend, length - round(matched[backend] * size)

    def replaced(self, backend: int, now: float) -> None:
        super().replaced(backend, now)
        self._active.forget(backend)
        self._active_blocks[backend] = 0

    def finish(self, call: Call, now: float) -> None:
        super().finish(call, now)
        gone = self._active.remove(call.backend, self.prompt_blocks(call.job))
        self._active_blocks[call.backend] -= gone


class KvAware(EventPeer):
    """vllm-router's `kv_aware`: (q + uncached) * (n + 1). It sees no images."""

    def choose(self, job: Job) -> tuple[int, int]:
        size, length = self.limits.block_size, job.text_lengths[-1]
        blocks = job.blocks[: (job.media[0].offset if job.media else length - 1) // size]
        cached = [round(depth * size) for depth in self.matched(blocks)]
        backend = self.least_product(length, cached, blocks[0] if blocks else None)
        return backend, length - cached[backend]

    def least_product(self, length: int, cached: list[int], first_block: int | None) -> int:
        return self.least(self.products(length, cached))

    def products(self, length: int, cached: list[int]) -> list[int]:
        columns = zip(self.q, cached, self.n, strict=True)
        return [(q + length - hit) * (n + 1) for q, hit, n in columns]


class LMetric(KvAware):
    """The same product, with the paper's hot-spot guard as Dynamo ports it.

    A class is the requests with one first block. The port takes four, but its blocks are small.
    """

    WINDOW = 1000

    def __init__(self, backends: int, limits: Limits, random: Random) -> None:
        super().__init__(backends, limits, random)
        self._window: deque[int | None] = deque()
        self._counts: Counter[int | None] = Counter()
        self._streaks: Counter[int | None] = Counter()

    def least_product(self, length: int, cached: list[int], first_block: int | None) -> int:
        self._window.append(first_block)
        self._counts[first_block] += 1
        if len(self._window) > self.WINDOW:
            self._counts[self._window.popleft()] -= 1
        costs = self.products(length, cached)
        backend = self.least(costs)
        others = [i for i in self.backends if not cached[i]]
        holders = len(cached) - len(others)
        # x / (1 - x) > holders / others, where x is the class's share of the window.
        hot = self._counts[first_block] * len(cached) > holders * len(self._window)
        streak = self._streaks.pop(first_block, 0) + 1
        if hot and cached[backend]:
            if streak >= 2 * holders:
                return self.least(costs, others)
            self._streaks[first_block] = streak
        return backend


class HistoryPeer(Peer):
    """Has a tree of the text that it routed. At its default size, no run here fills that."""

    def preloaded(self, job: Job, backend: int, now: float) -> None:
        self.holders.add(backend, job.text_prefixes)

    def best_holders(self, job: Job) -> list[int]:
        """Those with the longest match, if that is over 30% of the text."""
        depths = self.holders.depths(job.text_prefixes)
        deepest = max(depths)
        if deepest <= bisect.bisect_right(job.text_lengths, 0.3 * job.text_lengths[-1]):
            return []
        return [i for i in self.backends if depths[i] == deepest]


class CacheAware(HistoryPeer):
    """vllm-router's `cache_aware`, with its command line's defaults."""

    def choose(self, job: Job) -> tuple[int, int]:
        most, fewest = max(self.n), min(self.n)
        imbalanced = most - fewest > 64 and most > 1.5 * fewest
        holders = [] if imbalanced else self.best_holders(job)
        # Its tree names one of several equal holders. Giving it the least loaded can only help.
        backend = self.least(self.n, holders or None)
        self.holders.add(backend, job.text_prefixes)
        return backend, 0


class Smg(HistoryPeer):
    """SMG's `cache_aware`: the least expected wait among the holders that are not hot."""

    scrape_interval_s = 0.25  # assumed: as often as warmroute
    TOKENS_PER_S = 2000  # its fallback, for engines that report no rate

    def __init__(self, backends: int, limits: Limits, random: Random) -> None:
        super().__init__(backends, limits, random)
        self._since_poll: Counter[int] = Counter()

    def scraped(self, gauges: list[Gauges], now: float) -> None:
        self.gauges = gauges
        self._since_poll.clear()

    def choose(self, job: Job) -> tuple[int, int]:
        mean = sum(self.n) / len(self.n)
        hot_above = max(1.5 * mean, mean + min(64, max(4, math.ceil(2 * math.sqrt(mean)))))
        among = self.best_holders(job)
        if among:
            among = [i for i in among if self.n[i] <= hot_above] or [
                i for i in self.backends if self.n[i] <= hot_above
            ]
        waits = [0.0] * len(self.n)
        for i in among or self.backends:
            running, waiting, kv_usage, *_ = self.gauges[i]
            # vLLM reports no queued tokens, so a waiting request counts like a running one.
            tokens = (running + waiting) * 1024 + self._since_poll.get(i, 0)
            waits[i] = tokens / self.TOKENS_PER_S + 0.15 * kv_usage / max(0.001, 1 - kv_usage)
        backend = self.least(waits, among or None)
        self._since_poll[backend] += job.text_lengths[-1]
        self.holders.add(backend, job.text_prefixes)
        return backend, 0
