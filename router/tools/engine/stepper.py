"""Runs the scheduler's steps on a runner, and hands the tokens to those who wait for them."""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from router.protocol.errors import ApiError
from router.tools.engine.publisher import Publisher
from router.tools.engine.runner import Runner
from router.tools.engine.scheduler import FinishReason, Request, Scheduler

log = logging.getLogger(__name__)


class Delta(NamedTuple):
    choice: int
    text: str
    finish_reason: FinishReason | None


Deltas = asyncio.Queue[Delta | ApiError]


class _Listener(NamedTuple):
    choice: int
    deltas: Deltas
    unsent: list[int]


class Stepper:
    def __init__(self, runner: Runner, scheduler: Scheduler, publisher: Publisher) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._publisher = publisher
        self._listeners: dict[Request, _Listener] = {}
        self._arrival = asyncio.Event()
        self._failure: str | None = None

    def check_alive(self) -> None:
        if self._failure is not None:
            raise ApiError(503, "engine_dead", self._failure)

    @contextmanager
    def generate(self, requests: Sequence[Request]) -> Iterator[Deltas]:
        """Leaving the block aborts whatever has not finished."""
        self.check_alive()
        deltas = Deltas()
        try:
            for choice, request in enumerate(requests):
                try:
                    self._scheduler.add(request)
                except ValueError as error:
                    raise ApiError(400, "does_not_fit", str(error)) from error
                self._listeners[request] = _Listener(choice, deltas, [])
            self._arrival.set()
            yield deltas
        finally:
            for request in requests:
                if self._listeners.pop(request, None):
                    self._scheduler.abort(request)

    async def run(self) -> None:
        try:
            while await self._arrival.wait():
                while self._scheduler.busy:
                    await self._step()
                self._arrival.clear()
        except Exception as error:
            # The step's blocks are already hittable but hold garbage, so there is no going on.
            log.exception("A step failed")
            self._failure = f"The engine has stopped: {error!r}"
            for listener in self._listeners.values():
                listener.deltas.put_nowait(ApiError(500, "engine_dead", self._failure))

    async def _step(self) -> None:
        step = self._scheduler.schedule()
        sampled = await self._runner.run(step)
        events = self._scheduler.complete(step, sampled, time.time())
        for work, tokens in zip(step.work, sampled, strict=True):
            if tokens and (listener := self._listeners.get(work.request)):
                listener.unsent.extend(tokens)
                text = self._runner.detokenize(listener.unsent)
                finish_reason = work.request.finish_reason
                # A character's bytes can span tokens.
                if finish_reason or not text.endswith("\N{REPLACEMENT CHARACTER}"):
                    listener.unsent.clear()
                    listener.deltas.put_nowait(Delta(listener.choice, text, finish_reason))
        if events is not None:
            await self._publisher.publish(events)
