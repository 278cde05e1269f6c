"""`warmroute demo`"""

import asyncio
import signal
from collections.abc import Coroutine

import click
import uvloop

from router.tools.demo.children import DemoError
from router.tools.demo.show import show
from router.tools.engine.download import DEFAULT_MODEL, ModelError, model_folder, require_extra


@click.command()
@click.option("--simulated", is_flag=True, help="Use a timing model: seconds, and no download.")
@click.option("--keep-running", is_flag=True, help="Print a curl line and stay up afterwards.")
def demo(simulated: bool, keep_running: bool) -> None:
    """Route questions about pictures over two local engines, and compare with round-robin."""
    model = "simulated" if simulated else DEFAULT_MODEL
    try:
        if not simulated:
            require_extra()
            click.echo(f"Fetching {model} (0.5 GB, the first time only)")
            model_folder(model)
        uvloop.run(_until_signalled(show(model, simulated, keep_running)))
    except (DemoError, ModelError) as error:
        raise click.ClickException(str(error)) from error
    except asyncio.CancelledError:
        raise click.Abort from None


async def _until_signalled(job: Coroutine[None, None, None]) -> None:
    """Cancels the job instead of dying, so that it stops its children."""
    task = asyncio.create_task(job)
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(signum, task.cancel)
    await task
