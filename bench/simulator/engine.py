"""The local engine's scheduler and timing model, made cheap enough for a fleet.

Admission, chunking, the block pool and the encoder cache are inherited. What changes is that
decoding requests are kept as sums, and visited only when they need a block or finish, and that
no token is ever spelled out. A test holds the results to those of the engine itself.

A request that loads from the CPU tier or pulls steps out of the queue meanwhile, and takes no time
from the steps. A load holds its GPU blocks from the start.
"""

import heapq
import itertools
import math
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bench.simulator.jobs import Job
from bench.simulator.tier import LOAD_TOKEN_S, PULL_TOKEN_S, Offloaded, Tier
from router.tools.engine import timing
from router.tools.engine.blocks import BlockPool
from router.tools.engine.prompt import Prompt
from router.tools.engine.scheduler import Limits, Request, Scheduler, Step

_FINISH, _GROW = 0, 1


@dataclass(slots=True, eq=False)
class Call(Request):
    """A job on its way through the fleet."""

    job: Job = field(init=False)
    sent_at: float = field(init=False)
    finished_at: float | None = field(init=False)
    engine: "Engine" = field(init=False)
    source: "Engine | None" = field(default=None, init=False)  # until it has pulled from there
    offloads_from: int = field(default=0, init=False)  # in blocks
    pulled_tokens: int = field(default=0, init=False)
    is_warming: bool = field(default=False, init=False)  # the router's own
    ticket: Any = field(init=False)  # the traffic's own record
    note: Any = field(init=False)  # the router's

    @property
    def backend(self) -> int:
        return self.engine.number

    @classmethod
    def of(cls, job: Job, sent_at: float, ticket: Any = None) -> "Call":
        call = cls(Prompt(range(job.prompt_tokens), job.media), job.output_tokens)
        call.job, call.sent_at, call.ticket, call.finished_at = job, sent_at, ticket, None
        return call


@dataclass(slots=True)
class _Chain:
    job: Job
    tokens: range
    hashes: list[int]
    block_size: int


class Stored(NamedTuple):
    job: Job
    start: int
    stop: int


# Blocks that were stored on the GPU, the numbers of those evicted from it, or the tier's changes.
Change = Stored | list[int] | Offloaded
# Yields the times at which it goes on, and is sent each when it has come.
Transfer = Generator[float, float, None]


class _Pool(BlockPool):
    def __init__(self, num_blocks: int) -> None:
        super().__init__(num_blocks)
        self.changes: list[Change] = []

    def allocate(self, count: int) -> list[int]:
        blocks = super().allocate(count)
        if self._events:
            self.changes.append([event.block_hashes[0] for event in self._events])
            self._events.clear()
        return blocks

    def store(self, chain: Any, blocks: list[int], start: int, stop: int) -> None:
        for block, digest in zip(blocks[start:stop], chain.hashes[start:stop], strict=True):
            self._hash_of[block] = digest
            self._copies.setdefault(digest, []).append(block)
        self.changes.append(Stored(chain.job, start, stop))


class Engine(Scheduler):
    """Call `begin` and `end` in turn while it is busy."""

    def __init__(
        self, limits: Limits, number: int, slowdown: float = 1.0, tier: Tier | None = None
    ) -> None:
        super().__init__(limits)
        self.number, self.slowdown, self.tier = number, slowdown, tier
        self.transfers: list[Transfer] = []  # that `begin` has started, for the caller to run
        # By a transfer's first block: the requests that wait for it.
        self._arriving: dict[int, list[Call]] = {}
        self._loaded_at = self._received_at = self._sent_at = 0.0  # when each link is free
        self.pool: _Pool = _Pool(limits.num_gpu_blocks)
        self.ends_at: float | None = None
        # vLLM's gauge misses what arrives during a step, since its scheduler has not seen that.
        self.left_waiting = self.deferred = 0
        self.hit_tokens = self.missed_tokens = 0
        self._passes = 0
        # In order of admission: a request's position less the pass count, and its entry in `_due`.
        self._decoding: dict[Any, tuple[int, int]] = {}
        self._offsets = 0
        self._due: list[tuple[int, int, int, Any]] = []
        self._entries = itertools.count()
        self._step: Step | None = None
        self._folded = 0
        self._began_at = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._decoding or self.running or self.waiting)

    @property
    def batch_size(self) -> int:
        return len(self._decoding) + len(self.running)

    def accept(self, call: Any, now: float) -> None:
        """May bring `ends_at` forward, to the end of the pass that is running."""
        job = call.job
        call.chain = _Chain(job, range(job.prompt_tokens), job.blocks, self.limits.block_size)
        self.waiting.append(call)
        self.interrupt(now)

    def interrupt(self, now: float) -> None:
        if self.ends_at is not None and self._folded > 1:
            self._fold(self._passes_begun(now))

    def between_steps(self, now: float) -> float:
        """When it can next attend to another engine."""
        if self.ends_at is not None and self._folded > 1:
            return max(now, self._end_of(self._passes_begun(now)))
        return self.ends_at or now

    def preload(self, job: Job) -> list[Change]:
        """As if it had computed the prompt."""
        size = self.limits.block_size
        count = job.prompt_tokens // size
        chain: Any = _Chain(job, range(count * size + 1), job.blocks, size)
        hit = self.pool.longest_hit(chain)
        self.pool.hold(hit)
        blocks = hit + self.pool.allocate(count - len(hit))
        if count > len(hit):
            self.pool.store(chain, blocks, len(hit), count)
        self.pool.release(blocks)
        self._offload(job.blocks[:count])
        changes, self.pool.changes = self.pool.changes, []
        return changes

    def begin(self, now: float) -> None:
        self._began_at, self._step, self._folded = now, None, 1
        preemptions = self.totals.preemptions
        while self._due and self._due[0][0] == self._passes:
            self._grow(*heapq.heappop(self._due)[2:])
        if self.running or self._may_admit():
            self._schedule_prompts(preemptions)
        self.deferred = sum(map(len, self._arriving.values())) if self._arriving else 0
        self.left_waiting = len(self.waiting) + self.deferred
        if self._step:
            self.ends_at = now + self._step_seconds(self._step)
        elif self._may_admit():
            self._fold(1)
        elif self._decoding:  # else all wait for transfers
            self._fold(self._due[0][0] - self._passes)

    def end(self, now: float) -> tuple[list[Call], list[Call], list[Change]]:
        """Who got a first token, who finished, and what the cache did."""
        self.ends_at = None
        self._passes += self._folded
        started: list[Any] = []
        finished: list[Any] = []
        for call, _, _, stop, samples in self._step.work if self._step else ():
            while call.held_media and call.held_media[0].end <= stop:
                self.encoder_cache.release(call.held_media.pop(0))
            if samples:
                if call.first_token_at is None:
                    call.first_token_at = now
                    started.append(call)
                    self.hit_tokens += call.cached_tokens
                    self.missed_tokens += call.job.prompt_tokens - call.cached_tokens
                    self._offload(self._offloadable(call))
                call.output_tokens += 1
                self.running.remove(call)
                self._offsets += stop - self._passes
                self._decoding[call] = stop - self._passes, next(self._entries)
                self._plan(call)
        while self._due and self._due[0][:2] == (self._passes, _FINISH):
            _, _, entry, call = heapq.heappop(self._due)
            if self._is_current(entry, call):
                self._stop_decoding(call)
                self._release(call)
                call.finished_at = now
                finished.append(call)
                if self.tier:
                    self.tier.refresh(self._offloadable(call))
        changes, self.pool.changes = self.pool.changes, []
        return started, finished, changes

    def _may_admit(self) -> bool:
        if not self.waiting or self._out_of_blocks:
            return False
        return self.batch_size < self.limits.max_num_seqs

    def _schedule_prompts(self, preemptions: int) -> None:
        limits = self.limits
        step = Step(1, limits.max_num_batched_tokens - len(self._decoding), limits.encoder_tokens)
        for request in self.running:
            if step.tokens_left:
                self._advance(request, step)
        if self.totals.preemptions == preemptions:
            while self._may_admit() and step.tokens_left:
                if self.tier and self._defer(self.waiting[0], self.tier):
                    self.waiting.popleft()
                elif not self._out_of_blocks and self._admit(self.waiting[0], step):
                    self.running.append(self.waiting.popleft())
                else:
                    break
        if step.work:
            self._step = step

    def _offloadable(self, call: Any) -> list[int]:
        job: Job = call.job
        stop = job.prompt_tokens // self.limits.block_size
        return job.blocks[call.offloads_from : stop]

    def _offload(self, blocks: list[int]) -> None:
        if self.tier and any(change := self.tier.store(blocks)) and not self.tier.is_pooled:
            self.pool.changes.append(change)

    def _defer(self, call: Any, tier: Tier) -> bool:
        """Whether the request has to wait for a transfer, which is then under way."""
        blocks, size, length = call.job.blocks, self.limits.block_size, len(call.chain.tokens)
        hit, readable = self.pool.longest_hit(call.chain), (length - 1) // size
        stop = tier.reach(blocks, len(hit), readable)
        for first in blocks[len(hit) : readable][:1] + blocks[stop:readable][:1]:
            if first in self._arriving:
                self._arriving[first].append(call)
                return True
        if call.source and stop < readable:
            self._arriving[blocks[stop]] = [call]
            self.transfers.append(self._pull(call, call.source, stop, readable))
            return True
        if stop == len(hit):
            return False
        if self._blocks_for(length) - len(hit) > self.pool.free_after_holding(hit):
            self._out_of_blocks = True
            return False
        if not call.admitted:
            call.admitted, call.cached_tokens, call.offloads_from = True, stop * size, len(hit)
        self.pool.hold(hit)
        call.blocks, call.stored_blocks = hit + self.pool.allocate(stop - len(hit)), len(hit)
        call.scheduled_tokens = stop * size
        tier.refresh(blocks[len(hit) : stop])
        self._arriving[blocks[len(hit)]] = [call]
        self.transfers.append(self._load(call, 0.0 if tier.is_pooled else LOAD_TOKEN_S))
        return True

    def _load(self, call: Call, token_s: float) -> Transfer:
        first = call.stored_blocks
        tokens = call.scheduled_tokens - first * self.limits.block_size
        self._loaded_at = max(self._began_at, self._loaded_at) + tokens * token_s
        yield self._loaded_at
        self._store(call)
        self.running.append(call)
        self._resume(self._arriving.pop(call.job.blocks[first])[1:])

    def _pull(self, call: Call, source: "Engine", start: int, readable: int) -> Transfer:
        """A lookup and then a fetch. Each engine takes each message between two of its steps."""
        blocks, call.source = call.job.blocks, None
        now = yield source.between_steps(self._began_at)
        stop = source.tier.reach(blocks, start, readable) if source.tier else start
        now = yield self.between_steps(now)
        if stop > start:
            now = yield source.between_steps(now)
            call.pulled_tokens = (stop - start) * self.limits.block_size
            now = max(now, source._sent_at, self._received_at) + call.pulled_tokens * PULL_TOKEN_S
            source._sent_at = self._received_at = now
            now = yield now
            yield source.between_steps(now)
            self._offload(blocks[start:stop])
        self._resume(self._arriving.pop(blocks[start]))

    def _resume(self, calls: list[Call]) -> None:
        if calls:
            self.waiting.extendleft(reversed(calls))
            self._out_of_blocks = False

    def _plan(self, call: Any) -> None:
        last = call.job.prompt_tokens + call.max_tokens - 1
        room = len(call.blocks) * self.limits.block_size
        offset, entry = self._decoding[call]
        kind = _FINISH if last <= room else _GROW
        heapq.heappush(self._due, (min(last, room) - offset, kind, entry, call))

    def _is_current(self, entry: int, call: Call) -> bool:
        return call in self._decoding and self._decoding[call][1] == entry

    def _grow(self, entry: int, call: Call) -> None:
        if not self._is_current(entry, call):
            return
        while not self.pool.free:
            if self.running:
                victim = self.running.pop()
            else:
                victim = next(reversed(self._decoding))
                self._stop_decoding(victim)
            self._release(victim)
            self.waiting.appendleft(victim)
            self.totals.preemptions += 1
            if victim is call:
                return
        call.scheduled_tokens = self._decoding[call][0] + self._passes
        self._store(call)
        call.blocks += self.pool.allocate(1)
        self._plan(call)

    def _stop_decoding(self, call: Any) -> None:
        offset, _ = self._decoding.pop(call)
        self._offsets -= offset
        call.scheduled_tokens = offset + self._passes
        call.chain.tokens = range(call.scheduled_tokens + 1)
        call.output_tokens = call.scheduled_tokens + 1 - call.job.prompt_tokens
        self._store(call)

    def _context_seconds(self) -> float:
        return (self._offsets + len(self._decoding) * (self._passes + 1)) * timing.READ_KV_TOKEN_S

    def _pass_seconds(self) -> tuple[float, float]:
        """The first pass of a run that only decodes, and how much longer each next one is."""
        count = len(self._decoding)
        linear_s = max(count * timing.LINEAR_TOKEN_S, timing.READ_WEIGHTS_S)
        first_s = timing.PASS_OVERHEAD_S + linear_s + self._context_seconds()
        return first_s * self.slowdown, count * timing.READ_KV_TOKEN_S * self.slowdown

    def _fold(self, passes: int) -> None:
        self._folded, self.ends_at = passes, self._end_of(passes)

    def _end_of(self, passes: int) -> float:
        first_s, growth_s = self._pass_seconds()
        return self._began_at + passes * (first_s + growth_s * (passes - 1) / 2)

    def _passes_begun(self, now: float) -> int:
        first_s, growth_s = self._pass_seconds()
        slope = first_s - growth_s / 2
        root = math.sqrt(slope**2 + 2 * growth_s * (now - self._began_at))
        return min(self._folded, max(1, math.ceil((root - slope) / growth_s)))

    def _step_seconds(self, step: Step) -> float:
        tokens = self.limits.max_num_batched_tokens - step.tokens_left
        linear_s = max(tokens * timing.LINEAR_TOKEN_S, timing.READ_WEIGHTS_S)
        prompts_s = max(
            (tokens - len(self._decoding)) * timing.LINEAR_TOKEN_S, timing.READ_WEIGHTS_S
        )
        decoding_s = linear_s - prompts_s + self._context_seconds()
        return (timing.step_seconds(step) + decoding_s) * self.slowdown
