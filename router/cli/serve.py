"""`warmroute serve`."""

import asyncio
import contextlib
import os
import resource
import signal
from pathlib import Path
from typing import Any

import click
import uvloop

from router import garbage
from router.admin.logs import set_up_logs
from router.app import running
from router.cli.config import load_settings
from router.cli.options import settings_options
from router.fleet.discovery import DiscoveryError
from router.log import log
from router.proxy.listener import ListenError
from router.settings import TENANTS_EXAMPLE, Settings
from router.workers.pool import WorkerError


@click.command()
@settings_options
@click.option("--picker-port", metavar="PORT", help="Also be a gateway's endpoint picker there.")
@click.option("--picker-tls/--no-picker-tls", default=None, help="Default: TLS.")
@click.option("--workers", metavar="N", help="Processes that relay, each for a core. Default: 1.")
def serve(config: Path | None, **flags: Any) -> None:
    """Route requests to the backend that will answer soonest.

    Flags beat WARMROUTE_* variables, which beat the file.
    """
    settings = load_settings(flags, os.environ, config)
    if not settings.backends and not settings.discovery.is_on:
        raise click.UsageError("no backend is given; add --backend http://HOST:PORT")
    if settings.lends_backend_key:
        raise click.UsageError(
            "backend_api_key without tenants would let any caller use the engines' key. "
            f"Give each client a key, as `{TENANTS_EXAMPLE}` in the settings file, or as "
            "WARMROUTE_TENANTS='{my-app: {api_key: KEY}}'. Or remove backend_api_key "
            "(WARMROUTE_BACKEND_API_KEY), and the engines check each client's own key."
        )
    set_up_logs(settings.log_level, as_json=settings.log_format == "json")
    _allow_many_connections()
    try:
        uvloop.run(_serve(settings))
    except (ListenError, DiscoveryError, WorkerError) as error:
        raise click.ClickException(str(error)) from None


async def _serve(settings: Settings) -> None:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    async with running(settings) as router, garbage.collecting():
        log.info(
            "Serving on %s://%s:%d, with status and metrics at http://%s:%d",
            "https" if settings.tls.cert_file else "http",
            *(settings.host, router.main.port, settings.admin_host, router.admin.port),
        )
        log.info("Tenants: %s", ", ".join(settings.tenants) or "none, so only engines check keys")
        if router.picker:
            kind = "TLS" if settings.picker_tls else "plain gRPC"
            log.info("Picking endpoints on %s:%d, over %s", settings.host, router.picker.port, kind)
        await signals.get()
        log.info(
            "Draining %d requests; signal again to cut them", router.metrics.stats.open_requests
        )
        endings = [asyncio.create_task(router.drain()), asyncio.create_task(signals.get())]
        await asyncio.wait(
            endings, timeout=settings.limits.drain_s, return_when=asyncio.FIRST_COMPLETED
        )


def _allow_many_connections() -> None:
    """A stream takes two descriptors, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
