"""`warmroute analyze`."""

import asyncio
from pathlib import Path

import click
import msgspec
from rich.console import Console
from rich.progress import Progress

from router.admin.page import report_page
from router.cli.values import parse_api_key, parse_base_url, parse_output, refuse_overwriting
from router.engines.identity import Identity
from router.insight.forecast import Setup
from router.tools.analysis.render import RenderServer
from router.tools.analysis.replay import Analysis, analyze_file
from router.tools.analysis.terminal import print_analysis
from router.tools.loadtest.errors import BenchError
from router.upstream import Upstream


@click.command(context_settings={"show_default": True})
@click.argument("file", type=Path)
@click.option(
    "--render",
    metavar="URL",
    type=parse_base_url,
    help="A render server or an engine, for true tokens in place of estimates.",
)
@click.option(
    "--api-key", metavar="KEY", type=parse_api_key, envvar="OPENAI_API_KEY", help="For --render."
)
@click.option(
    "--cache-tokens",
    metavar="N",
    type=click.IntRange(256, 10**9),
    default=400_000,
    help="One engine's KV cache. The default is that of an 8B model on an H100.",
)
@click.option(
    "--replicas", metavar="N", type=click.IntRange(1, 10**4), default=1, help="Today's engines."
)
@click.option(
    "--kv-bytes-per-token",
    metavar="N",
    type=click.IntRange(1, 10**9),
    help="Turns a CPU tier's tokens into GB.  [default: 131072]",
)
@click.option("--json", "json_path", metavar="OUT", type=parse_output, help="Write it as JSON.")
@click.option("--html", "html_path", metavar="OUT", type=parse_output, help="Write it as one page.")
def analyze(
    file: Path,
    render: str | None,
    api_key: str | None,
    cache_tokens: int,
    replicas: int,
    kv_bytes_per_token: int | None,
    json_path: Path | None,
    html_path: Path | None,
) -> None:
    """Tell why a file's prompts would be recomputed, and what more cache would buy.

    FILE is JSON Lines, as `bench` reads them: your own requests, or a Mooncake trace.
    """
    refuse_overwriting({"FILE": file, "--json": json_path, "--html": html_path})
    flags = Identity().engine.CACHE_FLAGS
    setup = Setup(None, cache_tokens * replicas, replicas, flags, kv_bytes_per_token)
    console = Console(stderr=True)
    try:
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            # Unlike asyncio.run, this lets Ctrl-C interrupt a replay, which never waits.
            loop = asyncio.new_event_loop()
            try:
                analysis = loop.run_until_complete(_run(file, setup, render, api_key, progress))
            finally:
                loop.close()
    except BenchError as error:
        raise click.ClickException(str(error)) from error
    _write(analysis, json_path, html_path)


async def _run(
    file: Path, setup: Setup, url: str | None, api_key: str | None, progress: Progress
) -> Analysis:
    upstream = Upstream(None)
    try:
        server = RenderServer(upstream, url, api_key) if url else None
        return await analyze_file(file, setup, server, progress)
    finally:
        upstream.keep()
        await asyncio.sleep(0)  # in which its connections close


def _write(analysis: Analysis, json_path: Path | None, html_path: Path | None) -> None:
    report = msgspec.to_builtins(analysis.report)
    name = analysis.name.encode(errors="replace").decode()
    whole = {"file": name, "requests": analysis.requests, **report, "notes": analysis.notes}
    whole["hit_rate_by_cache_size"] = report["caches"][0]["hit_rate_by_cache_size"]
    try:
        if json_path:
            json_path.write_bytes(msgspec.json.format(msgspec.json.encode(whole)) + b"\n")
        if html_path:
            html_path.write_bytes(report_page(whole))
    except OSError as error:
        raise click.ClickException(f"cannot write the report: {error}") from error
    finally:
        print_analysis(analysis)  # last, so that a closed pipe cannot cost the files
