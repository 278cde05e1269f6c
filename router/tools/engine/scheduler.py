"""Continuous batching, as vLLM does it. No I/O: the caller runs the steps and keeps the clock.

    scheduler.add(Request(prompt, max_tokens))
    while scheduler.busy:
        step = scheduler.schedule()
        now += timing.step_seconds(step)
        events = scheduler.complete(step, simulated.sample(step), now)

- Each step has a token budget. Running requests take from it first, then waiting ones in order
  of arrival; a long prompt is computed in chunks. For a prefix-LM model, none ends inside an item.
- A request is admitted once its whole prompt fits. Its cache hit is fixed at that moment.
- Blocks can be hit as soon as they are scheduled, but are announced only after the step.
- When blocks run out, the newest running request loses its own and waits at the queue's head.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from router.tools.engine.blocks import BlockPool, Chain, EventBatch
from router.tools.engine.encoder_cache import EncoderCache
from router.tools.engine.prompt import Media, Prompt

FinishReason = Literal["length", "stop", "abort"]

DEFAULT_STEP_TOKENS = 8192


@dataclass(frozen=True, slots=True)
class Limits:
    num_gpu_blocks: int
    block_size: int = 16
    # vLLM's defaults for a server on an H100.
    max_num_batched_tokens: int = DEFAULT_STEP_TOKENS
    max_num_seqs: int = 1024
    largest_media_tokens: int = 16384
    prefix_lm: bool = False

    @property
    def kv_tokens(self) -> int:
        return (self.num_gpu_blocks - 1) * self.block_size

    @property
    def encoder_tokens(self) -> int:
        """Both the encoder cache's size and the encoder's budget for a step."""
        return max(self.max_num_batched_tokens, self.largest_media_tokens)


@dataclass(slots=True, eq=False)
class Request:
    prompt: Prompt
    max_tokens: int
    stop_token: int | None = None
    temperature: float = 0

    cached_tokens: int = field(default=0, init=False)
    output_tokens: int = field(default=0, init=False)
    admitted: bool = field(default=False, init=False)
    first_token_at: float | None = field(default=None, init=False)
    finish_reason: FinishReason | None = field(default=None, init=False)

    chain: Chain = field(init=False, repr=False)
    blocks: list[int] = field(default_factory=list, init=False, repr=False)
    stored_blocks: int = field(default=0, init=False)
    scheduled_tokens: int = field(default=0, init=False)
    held_media: list[Media] = field(default_factory=list, init=False)


class Work(NamedTuple):
    """Compute positions `start` to `stop`, into `blocks`, and give `samples` new tokens."""

    request: Request
    blocks: list[int]
    start: int
    stop: int
    samples: int


@dataclass(slots=True)
class Step:
    """Work must run in order: a later request may read what an earlier one writes."""

    passes: int
    tokens_left: int
    encoder_tokens_left: int
    work: list[Work] = field(default_factory=list)
    encode: list[Media] = field(default_factory=list)
    forget: list[Media] = field(default_factory=list)


@dataclass(slots=True)
class Totals:
    queried_tokens: int = 0
    prompt_tokens: int = 0
    hit_tokens: int = 0
    cached_prompt_tokens: int = 0
    output_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.num_gpu_blocks)
        self.encoder_cache = EncoderCache(limits.encoder_tokens)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.totals = Totals()
        # Saves matching the queue's head again at every step until some blocks come free.
        self._out_of_blocks = False

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, request: Request) -> None:
        """Raises ValueError for a request that could never finish."""
        prompt, limits = request.prompt, self.limits
        if not prompt.tokens or request.max_tokens < 1:
            raise ValueError("a request needs a prompt and at least one output token")
        if len(prompt.tokens) + request.max_tokens > limits.kv_tokens:
            raise ValueError(f"the request exceeds the KV cache of {limits.kv_tokens} tokens")
        if any(item.length > limits.encoder_tokens for item in prompt.media):
            raise ValueError(f"an image exceeds the encoder's {limits.encoder_tokens} tokens")
        step_tokens = limits.max_num_batched_tokens
        if limits.prefix_lm and any(item.length > step_tokens for item in prompt.media):
            raise ValueError(f"an image exceeds a step's {step_tokens} tokens, and cannot be split")
        request.chain = Chain(prompt, limits.block_size)
        self.waiting.append(request)

    def abort(self, request: Request) -> None:
        """Safe at any time after `add`, even while a step runs."""
        if request.finish_reason is None:
            request.finish_reason = "abort"
            (self.running if request.blocks else self.waiting).remove(request)
            self._release(request)

    def schedule(self, max_passes: int = 1) -> Step:
        """A simulator can save CPU with `max_passes`.

        While all requests only decode, that many forward passes are folded into one step. It
        ends no later than the first request does, but a new arrival has to wait for it.
        """
        limits = self.limits
        passes = self._foldable_passes(max_passes) if max_passes > 1 else 1
        step = Step(passes, limits.max_num_batched_tokens, limits.encoder_tokens)
        preemptions = self.totals.preemptions
        # Preemption shortens the list from its far end, which the loop has yet to reach.
        for request in self.running:
            if step.tokens_left:
                self._advance(request, step)
        if self.totals.preemptions == preemptions and passes == 1:
            while self._may_admit() and step.tokens_left and self._admit(self.waiting[0], step):
                self.running.append(self.waiting.popleft())
        return step

    def complete(
        self, step: Step, sampled: Sequence[Sequence[int]], now: float
    ) -> EventBatch | None:
        """Takes the new tokens of each piece of work, and returns the events to publish."""
        for work, tokens in zip(step.work, sampled, strict=True):
            request = work.request
            if request.finish_reason is not None:
                continue
            while request.held_media and request.held_media[0].end <= work.stop:
                self.encoder_cache.release(request.held_media.pop(0))
            if not tokens:
                continue
            if request.first_token_at is None:
                request.first_token_at = now
                self.totals.prompt_tokens += len(request.prompt.tokens)
                self.totals.cached_prompt_tokens += request.cached_tokens
            request.chain.tokens.extend(tokens)
            request.output_tokens += len(tokens)
            self.totals.output_tokens += len(tokens)
            if step.passes > 1:
                self._store(request)
            if tokens[-1] == request.stop_token or request.output_tokens >= request.max_tokens:
                request.finish_reason = "stop" if tokens[-1] == request.stop_token else "length"
                self.running.remove(request)
                self._release(request)
        return self.pool.take_events(now)

    def _may_admit(self) -> bool:
        has_seat = len(self.running) < self.limits.max_num_seqs
        return bool(self.waiting) and has_seat and not self._out_of_blocks

    def _foldable_passes(self, passes: int) -> int:
        if self._may_admit():
            return 1
        for request in self.running:
            decoding = request.scheduled_tokens == len(request.chain.tokens) - 1
            if not (decoding and request.output_tokens):
                return 1
            passes = min(passes, request.max_tokens - request.output_tokens)
        # Folding must not be what causes a preemption.
        fits = len(self.running) * self._blocks_for(passes) <= self.pool.free
        return passes if fits else 1

    def _advance(self, request: Request, step: Step) -> None:
        start = request.scheduled_tokens
        stop = min(len(request.chain.tokens), start + step.tokens_left) + step.passes - 1
        while self._blocks_for(stop) - len(request.blocks) > self.pool.free:
            victim = self.running.pop()
            self._release(victim)
            self.waiting.appendleft(victim)
            self.totals.preemptions += 1
            if victim is request:
                return
        stop = self._schedule_media(request, start, stop, step)
        if stop > start:
            self._assign(request, start, stop, step)

    def _admit(self, request: Request, step: Step) -> bool:
        length = len(request.chain.tokens)
        hit = self.pool.longest_hit(request.chain) if request.prompt.reads_cache else []
        if self._blocks_for(length) - len(hit) > self.pool.free_after_holding(hit):
            self._out_of_blocks = True
            return False
        start = len(hit) * self.limits.block_size
        stop = self._schedule_media(request, start, min(length, start + step.tokens_left), step)
        if stop == start:
            return False
        if not request.admitted:
            request.admitted = True
            request.cached_tokens = start
            self.totals.queried_tokens += length if request.prompt.reads_cache else 0
            self.totals.hit_tokens += start
        self.pool.hold(hit)
        request.blocks, request.stored_blocks = hit, len(hit)
        self._assign(request, start, stop, step)
        return True

    def _schedule_media(self, request: Request, start: int, stop: int, step: Step) -> int:
        """Returns where the chunk must stop: before an item that cannot be encoded now."""
        if start >= len(request.prompt.tokens):
            return stop
        cache = self.encoder_cache
        for item in request.prompt.media:
            if item.end <= start or any(item is held for held in request.held_media):
                continue
            if item.offset >= stop:
                break
            if item.end > stop and self.limits.prefix_lm:
                return max(start, item.offset)
            if item not in cache:
                if item.length > step.encoder_tokens_left or not cache.has_room_for(item):
                    return max(start, item.offset)
                step.encoder_tokens_left -= item.length
                step.encode.append(item)
            step.forget += cache.hold(item)
            request.held_media.append(item)
        return stop

    def _assign(self, request: Request, start: int, stop: int, step: Step) -> None:
        if (missing := self._blocks_for(stop) - len(request.blocks)) > 0:
            request.blocks += self.pool.allocate(missing)
        request.scheduled_tokens = stop
        if step.passes == 1:
            self._store(request)
        samples = step.passes if stop >= len(request.chain.tokens) else 0
        step.work.append(Work(request, request.blocks, start, stop, samples))
        step.tokens_left -= (stop - start) // step.passes

    def _store(self, request: Request) -> None:
        full_blocks = request.scheduled_tokens // self.limits.block_size
        if full_blocks > request.stored_blocks:
            self.pool.store(request.chain, request.blocks, request.stored_blocks, full_blocks)
            request.stored_blocks = full_blocks

    def _release(self, request: Request) -> None:
        self.pool.release(request.blocks)
        for item in request.held_media:
            self.encoder_cache.release(item)
        # New lists, since a step that is running may still read the old ones.
        request.blocks, request.held_media = [], []
        self._out_of_blocks = False

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.limits.block_size)
