"""Runs a plan: checks the targets, then puts each under each load in turn."""

import asyncio
import contextlib
import dataclasses
import math
import time
from collections.abc import Iterable

import aiohttp
import msgspec

from router.tools.loadtest.bodies import BodyWriter
from router.tools.loadtest.client import Sample, network_cause, open_session, send
from router.tools.loadtest.errors import BenchError
from router.tools.loadtest.feed import Feed
from router.tools.loadtest.files import Trace
from router.tools.loadtest.health import Probes, probe_health
from router.tools.loadtest.images import ImageMaker, serve_images
from router.tools.loadtest.loops import closed_loop, open_loop, poisson_offsets
from router.tools.loadtest.plan import Concurrency, Load, Plan, Rate, Speed, Target
from router.tools.loadtest.results import Record, Results, Step, describe, summarise
from router.tools.loadtest.workloads import Synthetic, image_size

_MODELS_TIMEOUT_S = 10.0
_TRIAL_REQUESTS = 3
_NO_LIST_CURE = "check the URL, or pass --model"


class Observer:
    """Hears of a run's progress. This one ignores it."""

    def step_started(self, target: Target, load: Load) -> None: ...

    def request_ended(self, sample: Sample) -> None: ...

    def step_ended(self, step: Step) -> None: ...


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


async def run(plan: Plan, observer: Observer | None = None) -> Results:
    """Steps come back in the order in which they ran. Raises BenchError if none can run."""
    for load in plan.loads:
        if isinstance(load, Speed) and _trace_offsets(plan, load)[-1] < plan.warmup_s:
            raise BenchError(
                f"at {load.value:g}x speed, {plan.workload.name} ends within the "
                f"{plan.warmup_s:g} s of warm-up; lower --warmup or --speed"
            )
    async with contextlib.AsyncExitStack() as stack:
        media_url = ""
        if isinstance(plan.workload, Synthetic) and plan.workload.name == "images":
            maker = await asyncio.to_thread(ImageMaker, *image_size(plan.workload.scale))
            media_url = await stack.enter_async_context(serve_images(maker, plan.media_url))
        ready = [(target, await _prepare(plan, target, media_url)) for target in plan.targets]
        steps = []
        for number, load in enumerate(plan.loads):
            # Targets take turns to go first, so that drift in the machines favours none.
            first = number % len(ready)
            for target, writer in ready[first:] + ready[:first]:
                steps.append(await _run_step(plan, target, writer, load, observer or Observer()))
    return Results(describe(plan), steps)


async def _prepare(plan: Plan, target: Target, media_url: str) -> BodyWriter:
    """Proves that the target can answer this workload, before minutes are spent on it."""
    async with open_session(plan.api_key) as session:
        model = plan.model or await _first_model(session, target)
        writer = BodyWriter(model, plan.model is not None, plan.output_tokens, media_url)
        feed = Feed(plan.workload, dataclasses.replace(writer, output_tokens=1))
        for _ in range(_TRIAL_REQUESTS):
            with feed.next_request() as (path, body):
                sample = await send(session, target.url + path, body, plan.timeout_s)
            if not sample.error:
                return writer
            if sample.error == "timeout":
                break
    cure = " (--scale shortens prompts)" if "context length" in sample.detail else ""
    raise BenchError(f"{target.url} failed a trial request: {sample.error}: {sample.detail}{cure}")


async def _first_model(session: aiohttp.ClientSession, target: Target) -> str:
    url = f"{target.url}/v1/models"
    try:
        async with (
            asyncio.timeout(_MODELS_TIMEOUT_S),
            session.get(url, allow_redirects=False) as reply,
        ):
            if reply.status != 200:
                cure = "check --api-key" if reply.status in (401, 403) else _NO_LIST_CURE
                raise BenchError(f"{url} answered {reply.status}; {cure}")
            return msgspec.json.decode(await reply.read(), type=_Models).data[0].id
    except TimeoutError as error:
        raise BenchError(f"{url} did not answer in {_MODELS_TIMEOUT_S:g} s") from error
    except aiohttp.ClientError as error:
        raise BenchError(f"cannot reach {target.url}: {network_cause(error)}") from error
    except (ValueError, IndexError) as error:
        raise BenchError(f"{url} lists no model; {_NO_LIST_CURE}") from error


async def _run_step(
    plan: Plan, target: Target, writer: BodyWriter, load: Load, observer: Observer
) -> Step:
    """If it is cancelled after the warm-up, the observer still gets what was measured."""
    feed = Feed(plan.workload, writer)
    observer.step_started(target, load)
    cpu_began, began = time.process_time(), time.perf_counter()
    start = began + plan.warmup_s
    record = Record(target.name, writer.model, load, start, start + plan.duration_s)
    record.probes = {backend: Probes() for backend in plan.backends}
    # A trace may run out before the step's time does.
    last_send = began + _trace_offsets(plan, load)[-1] if isinstance(load, Speed) else math.inf

    async def send_next(due: float | None) -> bool:
        with feed.next_request() as (path, body):
            sample = await send(session, target.url + path, body, plan.timeout_s, due)
        record.samples.append(sample)
        observer.request_ended(sample)
        return not sample.error

    def finish() -> Step:
        now = time.perf_counter()
        if record.interrupted or last_send < record.end:
            record.end = min(record.end, now)
        record.tester_cpu = (time.process_time() - cpu_began) / (now - began)
        step = summarise(plan, record)
        observer.step_ended(step)
        return step

    try:
        async with open_session(plan.api_key) as session, asyncio.TaskGroup() as tasks:
            tasks.create_task(probe_health(record.probes, start, min(record.end, last_send)))
            if isinstance(load, Concurrency):
                await closed_loop(send_next, load.value, record.end)
            else:
                await open_loop(send_next, began, _offsets(plan, load), record.end)
    except asyncio.CancelledError:
        record.interrupted = True
        if any(sample.due >= start for sample in record.samples):
            finish()
        raise
    return finish()


def _offsets(plan: Plan, load: Rate | Speed) -> Iterable[float]:
    if isinstance(load, Rate):
        return poisson_offsets(load.value, plan.seed)
    return _trace_offsets(plan, load)


def _trace_offsets(plan: Plan, speed: Speed) -> list[float]:
    if not isinstance(plan.workload, Trace):
        raise BenchError("--speed replays a trace's timestamps, so --workload must be a trace")
    return [time_s / speed.value for time_s in plan.workload.times_s]
