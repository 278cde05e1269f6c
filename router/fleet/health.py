"""Judges an engine by what happens to its requests, since `/health` passes until it has died.

    three requests in a row fail here and are served elsewhere        it is ejected
    requests wait, nothing shows progress, and a canary gets no token  it is ejected, and stalled
    a request that cannot be sent elsewhere fails, and so do canaries  it is ejected
    it is ejected, and serves a canary                                 it returns

A canary is a completion of one token. It tells a hung or paused engine from an idle one whose
requests wait for something else, such as an image's download.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Self

from router.cache.forecast import Forecast
from router.log import Warnings, log

STRIKES = 3
FIRST_PAUSE_S, LONGEST_PAUSE_S = 1.0, 8.0
STEP_TOKENS = 8192  # vLLM's budget on large GPUs. A step shows no progress until it ends.
STEP_MARGIN = 4.0  # over the best pace seen, for long contexts and full batches
UNMEASURED_TOKEN_S = 0.001  # a CPU's pace
MIN_MEASURED_TOKENS = 128
MEDIA_ITEM_TOKENS = 1000  # that take as long as encoding an image

# Whether the engine generated, or None if it would not say. Raises TimeoutError.
Canary = Callable[[float], Awaitable[bool | None]]


class StalledError(Exception):
    pass


class Breaker:
    """Keeps traffic from a server whose last requests all failed, for longer each time."""

    def __init__(self, longest_pause_s: float = LONGEST_PAUSE_S) -> None:
        self._longest_pause_s = longest_pause_s
        self.succeed()

    def succeed(self) -> None:
        self.is_open = False  # until a request succeeds, even when the pause is over
        self.paused_until = 0.0
        self._strikes = 0
        self._pause_s = FIRST_PAUSE_S

    def fail(self, strikes: int = 1) -> None:
        self._strikes += strikes
        self.is_open = self._strikes >= STRIKES
        if self.is_open and (now := time.monotonic()) >= self.paused_until:
            self.paused_until = now + self._pause_s
            self._pause_s = min(2 * self._pause_s, self._longest_pause_s)


class Waiter:
    """A context around a request's stay. It raises StalledError if the request is called back."""

    __slots__ = (
        *("_cancellations", "_task", "_waiting", "gives_up", "is_called_back", "media_items"),
        *("sent_at", "served_s", "tokens"),
    )

    def __init__(
        self, waiting: set["Waiter"], forecast: Forecast, gives_up: Callable[[bool], bool]
    ) -> None:
        # Gets whether the stall has lasted so long that a reply which cannot move should end.
        self.gives_up = gives_up
        self.tokens = forecast.prompt.total_tokens - forecast.hit.tokens  # yet to prefill
        self.media_items = len(forecast.prompt.layout.media)
        self.sent_at, self.served_s = time.monotonic(), math.inf
        self.is_called_back = False
        self._waiting = waiting
        self._task = asyncio.current_task()

    async def __aenter__(self) -> Self:
        assert self._task
        self._cancellations = self._task.cancelling()
        self._waiting.add(self)
        return self

    def call_back(self) -> None:
        if self._task and not self.is_called_back:
            self.is_called_back = True
            self._task.cancel()

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._waiting.remove(self)
        task, self._task = self._task, None
        is_ours = task and self.is_called_back and task.uncancel() <= self._cancellations
        if is_ours and kind is asyncio.CancelledError:
            raise StalledError from None


class Health:
    def __init__(self, warnings: Warnings, topic: str) -> None:
        self.is_ejected = False
        self.is_doubted = False  # after a failure that no other engine can be tried on
        self.has_progressed = False  # since the last look
        self.shows_progress = False  # else a full engine cannot be told from a hung one
        self._waiting: set[Waiter] = set()
        self._warnings = warnings
        self._topic = topic
        self._breaker = Breaker()
        self._is_stalled = False
        self._quiet_since = time.monotonic()
        self._failed_at = self._reset_at = -math.inf
        self._token_s = UNMEASURED_TOKEN_S

    @property
    def is_suspect(self) -> bool:
        """The last request that it got has failed."""
        return self._failed_at > self._reset_at

    def guard(self, forecast: Forecast, gives_up: Callable[[bool], bool]) -> Waiter:
        """The request is called back if it `gives_up` during a stall."""
        return Waiter(self._waiting, forecast, gives_up)

    def note_fault(self) -> None:
        """Not yet held against it, since the request may be at fault."""
        self._failed_at = time.monotonic()

    def blame(self, failed_at: float) -> None:
        """For a request that failed here and was then served elsewhere, perhaps much later."""
        if failed_at > self._reset_at:
            self._breaker.fail()
            if self._breaker.is_open:
                self._eject("fails requests that others serve, so it gets none until it recovers.")

    def note_served(self, waiter: Waiter) -> None:
        self.has_progressed, sent_at = True, waiter.sent_at
        waiter.served_s = time.monotonic() - sent_at
        waiter.tokens = waiter.media_items = 0
        # A draining engine still completes the requests that it took earlier.
        if sent_at > self._failed_at > self._reset_at:
            self.reset()

    def learn_pace(self, seconds: float, computed_tokens: int) -> None:
        """By the engine's own count: a hit that nobody predicted would pass for speed."""
        if computed_tokens >= MIN_MEASURED_TOKENS:
            self._token_s = min(self._token_s, seconds / computed_tokens)

    def reset(self) -> None:
        self._reset_at = time.monotonic()
        self._breaker.succeed()
        self._readmit()

    async def watch(self, canary: Canary, stall_s: float) -> None:
        async def ask() -> bool | None:
            try:
                return await canary(0.6 * stall_s)
            except TimeoutError:
                return self.has_progressed  # a busy engine has it in its queue

        while True:
            await asyncio.sleep(stall_s / 10)
            quiet_s = self._quiet_s()
            if self.is_ejected:
                # Its failures still count, so one more ejects it again, and for longer.
                overdue_s = time.monotonic() - self._breaker.paused_until
                is_due = (
                    overdue_s > 6 * stall_s and not self._is_stalled
                )  # it may fail just canaries
                if is_due or (overdue_s >= 0 and await ask() is not False):
                    self._readmit()
            elif self.is_doubted:
                self.is_doubted = await ask() is False
                if self.is_doubted:
                    self.note_fault()
                    self.blame(self._failed_at)
            elif quiet_s > 0.4 * stall_s:
                self.has_progressed |= await ask() is True
                if self._quiet_s() > stall_s and self.shows_progress:
                    self._is_stalled = True
                    self.note_fault()
                    self._breaker.fail(STRIKES)
                    self._eject("makes no progress, so it gets no requests until it recovers.")
            is_long = self._quiet_s() > 3 * stall_s
            for waiter in self._waiting if self._is_stalled else ():
                if not waiter.is_called_back and waiter.gives_up(is_long):
                    waiter.call_back()

    def _quiet_s(self) -> float:
        """For how long requests have waited without progress, beyond what one step may take."""
        now = time.monotonic()
        if self.has_progressed:
            self._is_stalled = False
        if self.has_progressed or not (self._waiting or self._is_stalled):
            self.has_progressed, self._quiet_since = False, now
            return 0.0
        tokens = sum(one.tokens + MEDIA_ITEM_TOKENS * one.media_items for one in self._waiting)
        step_s = STEP_MARGIN * self._token_s * min(tokens, STEP_TOKENS)
        return now - self._quiet_since - step_s

    def _eject(self, why: str) -> None:
        self.is_ejected = True
        self._warnings.warn(self._topic, why)

    def _readmit(self) -> None:
        self.is_ejected = self._is_stalled = self.is_doubted = False
        if self._warnings.pop(self._topic, None):
            log.info("%s gets requests again", self._warnings.subject)
