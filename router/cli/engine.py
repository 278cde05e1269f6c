"""`warmroute engine`"""

import asyncio
import math
import os
import signal
from typing import Any

import click
import uvloop

from router.tools.engine.download import DEFAULT_MODEL, ModelError, model_folder
from router.tools.engine.runner import Runner
from router.tools.engine.scheduler import DEFAULT_STEP_TOKENS
from router.tools.engine.server import LimitsError, running_engine
from router.tools.engine.simulated import SimulatedRunner
from router.tools.engine.step_budget import choose_step_budget

POSITIVE = click.IntRange(min=1)
NO_MODEL = "simulated"


@click.command(context_settings={"show_default": True})
@click.option("--simulated", is_flag=True, help="Run a timing model, with no download.")
@click.option(
    "--model",
    show_default=f"{DEFAULT_MODEL}, or `simulated`",
    help="A SmolVLM model or folder. With --simulated, any model's name or folder.",
)
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", default=8001, type=click.IntRange(0, 65535), help="0 picks a free port.")
@click.option("--block-size", default=16, type=POSITIVE, help="Tokens in a KV block.")
@click.option("--num-gpu-blocks", type=click.IntRange(min=2), help="Blocks in the KV cache.")
@click.option("--max-model-len", type=POSITIVE, help="The most tokens in a prompt and its answer.")
@click.option(
    "--max-num-batched-tokens",
    type=POSITIVE,
    show_default=f"{DEFAULT_STEP_TOKENS}, or a prefix-LM model's largest media item",
    help="Tokens in a step.",
)
@click.option("--api-key", help="Require this bearer token on /v1 routes.")
@click.option(
    "--speed",
    type=click.FloatRange(min=0, min_open=True),
    show_default="1",
    help="With --simulated: run this many times as fast as an 8B model on an H100.",
)
def engine(simulated: bool, model: str | None, speed: float | None, **options: Any) -> None:
    """Run a small engine that speaks vLLM's wire, for tests and demos."""
    if speed is not None and not simulated:
        raise click.UsageError("--speed needs --simulated")
    if speed is not None and math.isnan(speed):
        raise click.UsageError("--speed must be a number")
    given = options["max_num_batched_tokens"]
    runner: Runner
    if simulated:
        name = model or NO_MODEL
        budget = choose_step_budget(None if name == NO_MODEL else name, given)
        runner = SimulatedRunner(name, speed or 1, budget.image_tokens)
    else:
        runner = _load(model or DEFAULT_MODEL)
        budget = choose_step_budget(runner.name, given)
    if budget.remark:
        click.echo(budget.remark, err=True)
    options.update(max_num_batched_tokens=budget.tokens, prefix_lm=budget.prefix_lm)
    try:
        uvloop.run(_serve(runner, options))
    except LimitsError as error:
        raise click.UsageError(str(error)) from error
    except MemoryError as error:
        raise click.UsageError("the KV cache exceeds memory; lower --num-gpu-blocks") from error
    except OSError as error:
        raise click.ClickException(f"cannot listen; change --host or --port: {error}") from error


def _load(model: str) -> Runner:
    # Read as torch loads. By default its threads spin, which is slow on cores that are shared.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        folder = model_folder(model)
        from router.tools.engine.smolvlm import SmolVlmRunner

        return SmolVlmRunner(model, folder)
    except ModelError as error:
        raise click.ClickException(str(error)) from error


async def _serve(runner: Runner, options: dict[str, Any]) -> None:
    stop = asyncio.Event()
    for signum in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signum, stop.set)
    async with running_engine(runner, **options) as running:
        click.echo(f"Serving {running.model} at {running.url}")
        await stop.wait()
