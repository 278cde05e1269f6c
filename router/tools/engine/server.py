"""Starts and stops a local engine in the running event loop."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from yarl import URL

from router.tools.engine.frontend import Frontend
from router.tools.engine.metrics import EngineMetrics
from router.tools.engine.publisher import Publisher
from router.tools.engine.routes import Routes
from router.tools.engine.runner import Runner
from router.tools.engine.scheduler import DEFAULT_STEP_TOKENS, Limits, Scheduler
from router.tools.engine.stepper import Stepper

# Requests in flight are cut off, as if the engine had been killed.
SHUTDOWN_TIMEOUT_S = 0.01


class LimitsError(ValueError):
    """The sizes asked for contradict each other."""


@dataclass(frozen=True)
class LocalEngine:
    url: str
    model: str
    scheduler: Scheduler
    publisher: Publisher


@asynccontextmanager
async def running_engine(
    runner: Runner,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    block_size: int = 16,
    num_gpu_blocks: int | None = None,
    max_model_len: int | None = None,
    max_num_batched_tokens: int = DEFAULT_STEP_TOKENS,
    prefix_lm: bool = False,
    api_key: str | None = None,
) -> AsyncIterator[LocalEngine]:
    """For example: `async with running_engine(SimulatedRunner(speed=100)) as engine`."""
    num_gpu_blocks = num_gpu_blocks or runner.default_kv_tokens // block_size + 2
    limits = Limits(num_gpu_blocks, block_size, max_num_batched_tokens, prefix_lm=prefix_lm)
    longest = min(runner.context_tokens, limits.kv_tokens)
    max_model_len = max_model_len or longest
    if max_model_len > longest:
        raise LimitsError(
            f"--max-model-len can be at most {longest}: the model takes {runner.context_tokens} "
            f"tokens, and --num-gpu-blocks holds {limits.kv_tokens}"
        )
    runner.allocate(limits)
    scheduler = Scheduler(limits)
    async with AsyncExitStack() as stack:
        publisher = Publisher()
        stack.callback(publisher.close)
        stepper = Stepper(runner, scheduler, publisher)
        for job in (stepper.run, publisher.serve_replays):
            stack.push_async_callback(_cancel, asyncio.create_task(job()))
        session = await stack.enter_async_context(aiohttp.ClientSession())
        routes = Routes(
            runner=runner,
            frontend=Frontend(runner, max_model_len, session),
            stepper=stepper,
            publisher=publisher,
            metrics=EngineMetrics(runner.name, scheduler),
            block_size=block_size,
            max_model_len=max_model_len,
            api_key=api_key,
        )
        server = web.AppRunner(
            routes.app(),
            handler_cancellation=True,
            access_log=None,
            shutdown_timeout=SHUTDOWN_TIMEOUT_S,
        )
        await server.setup()
        stack.push_async_callback(server.cleanup)
        await web.TCPSite(server, host, port, backlog=2048).start()
        url = URL.build(scheme="http", host=host, port=server.addresses[0][1])
        yield LocalEngine(str(url), runner.name, scheduler, publisher)


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
