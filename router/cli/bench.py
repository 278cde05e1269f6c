"""`warmroute bench`."""

import asyncio
import contextlib
import importlib.util
import math
import os
import resource
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import msgspec
import uvloop
from yarl import URL

from router.cli.values import parse_api_key, parse_base_url, parse_output, refuse_overwriting
from router.tools.loadtest.errors import BenchError
from router.tools.loadtest.files import RequestFile, Trace, read_file
from router.tools.loadtest.plan import Concurrency, Load, Plan, Rate, Speed, Target, Workload
from router.tools.loadtest.results import Results, describe
from router.tools.loadtest.runner import run
from router.tools.loadtest.terminal import ProgressBar, print_results
from router.tools.loadtest.workloads import NAMES, Synthetic

_DEFAULT_SWEEP = tuple(Concurrency(clients) for clients in (1, 4, 16, 64))
_LARGEST_SCALE = 16
_MOST_CLIENTS = 65_535


def _finite(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (number := float(text)) < math.inf:
            return number
    raise click.BadParameter(f"{text!r} is not a number of 0 or more")


def _positive(text: str) -> float:
    with contextlib.suppress(click.BadParameter):
        if (number := _finite(text)) > 0:
            return number
    raise click.BadParameter(f"{text!r} is not a number above 0")


def _clients(text: str) -> Concurrency:
    if not (number := _positive(text)).is_integer():
        raise click.BadParameter(f"{text!r} is not a whole number")
    if number > _MOST_CLIENTS:
        raise click.BadParameter(
            f"one tester can hold at most {_MOST_CLIENTS} connections to a target"
        )
    return Concurrency(int(number))


def _each(parse: Callable[[str], Load]) -> Callable[[str], list[Load]]:
    return lambda text: [parse(item) for item in text.split(",")]


def _media_url(text: str) -> str:
    url = URL(parse_base_url(text))
    if url.scheme != "http" or not url.explicit_port:
        raise click.BadParameter(
            f"{text!r} must be plain HTTP with a port, such as http://10.0.0.5:8900"
        )
    return str(url)


def _target(text: str) -> Target:
    name, equals, address = text.partition("=")
    if not equals or "://" in name:
        name, address = "", text
    url = parse_base_url(address)
    return Target(name or url.partition("://")[2], url)


def _option(flag: str, metavar: str, kind: Any, text: str, **more: Any) -> Callable[[Any], Any]:
    name = more.pop("name", flag[2:].replace("-", "_"))
    return click.option(
        flag, name, metavar=metavar, type=kind, help=text, show_default=True, **more
    )


@click.command()
@click.argument("targets", metavar="[NAME=]URL...", type=_target, nargs=-1, required=True)
@_option(
    "--workload",
    "NAME|FILE",
    str,
    f"{', '.join(NAMES)}, or JSON Lines: your own requests or a Mooncake trace.",
    default="chat",
)
@_option(
    "--working-set",
    "N",
    click.IntRange(1, 1_000_000),
    "How many conversations, agents, tenants or sets of images.",
)
@_option("--scale", "X", _positive, "Multiplies prompt and reply lengths, and image areas.")
@_option("--output-tokens", "N", click.IntRange(1), "Gives every reply this length.")
@_option(
    "--concurrency",
    "N,...",
    _each(_clients),
    "Closed loop: clients at each step.  [default: 1,4,16,64]",
)
@_option(
    "--rate",
    "R,...",
    _each(lambda text: Rate(_positive(text))),
    "Open loop: requests a second at each step.",
)
@_option(
    "--speed",
    "X,...",
    _each(lambda text: Speed(_positive(text))),
    "Open loop: a trace's timestamps, X times faster.  [default for a trace: 1]",
)
@_option(
    "--duration", "S", _positive, "Seconds measured at each step.", name="duration_s", default="30"
)
@_option(
    "--warmup",
    "S",
    _finite,
    "Seconds of load before each measurement.",
    name="warmup_s",
    default="5",
)
@_option(
    "--timeout",
    "S",
    _positive,
    "Seconds after which a request has failed.",
    name="timeout_s",
    default="120",
)
@_option(
    "--slo-ttft",
    "S",
    _positive,
    "Goodput's limit on the time to first token.",
    name="slo_ttft_s",
    default="2",
)
@_option(
    "--slo-inter-token",
    "S",
    _positive,
    "Goodput's limit on a reply's mean time per token.",
    name="slo_inter_token_s",
    default="0.1",
)
@_option("--model", "NAME", str, "The model to ask for.  [default: the first that is listed]")
@_option(
    "--api-key",
    "KEY",
    parse_api_key,
    "Sent to every target as a bearer token.",
    envvar="WARMROUTE_BENCH_API_KEY",
    show_envvar=True,
)
@_option(
    "--backend",
    "URL",
    parse_base_url,
    "An engine whose /health to time. Repeatable.",
    name="backends",
    multiple=True,
)
@_option(
    "--media-url",
    "URL",
    _media_url,
    "Where engines reach this tester for images.  [default: loopback]",
)
@_option("--seed", "N", int, "Decides lengths, popularity and arrival times.", default=0)
@_option("--json", "FILE", parse_output, "Write the results as JSON.", name="json_path")
@_option("--html", "FILE", parse_output, "Write a report with plots.", name="html_path")
def bench(json_path: Path | None, html_path: Path | None, **options: Any) -> None:
    """Load-test and compare OpenAI-style servers.

    \b
    warmroute bench http://127.0.0.1:8000 --workload agents --concurrency 8,32
    warmroute bench new=http://a:8000 old=http://b:8000 --rate 5,10 --html report.html
    """
    if html_path and not importlib.util.find_spec("matplotlib"):
        raise click.UsageError("--html needs matplotlib: pip install 'warmroute[plots]'")
    workload = None if options["workload"] in NAMES else Path(options["workload"])
    refuse_overwriting({"--workload": workload, "--json": json_path, "--html": html_path})
    _allow_many_sockets()
    try:
        plan = _plan(**options)
        progress = ProgressBar(plan)
        try:
            with progress:
                uvloop.run(_run_until_signal(plan, progress))
        finally:
            # An interrupted run still reports what it had measured.
            if progress.steps:
                _report(Results(describe(plan), progress.steps), json_path, html_path)
    except BenchError as error:
        raise click.ClickException(str(error)) from error
    except asyncio.CancelledError:
        raise click.Abort from None
    if not all(step.succeeded for step in progress.steps):
        raise click.ClickException("a step measured no successful request")


def _plan(
    *,
    targets: tuple[Target, ...],
    workload: str,
    working_set: int | None,
    scale: float | None,
    concurrency: list[Load] | None,
    rate: list[Load] | None,
    speed: list[Load] | None,
    seed: int,
    **settings: Any,
) -> Plan:
    if sum(map(bool, (concurrency, rate, speed))) > 1:
        raise click.UsageError("give only one of --concurrency, --rate and --speed")
    if len({target.name for target in targets}) < len(targets):
        raise click.UsageError("two targets have the same name; name them as NAME=URL")
    source = _workload(workload, working_set, scale, seed)
    if speed and not isinstance(source, Trace):
        raise click.UsageError("--speed replays a trace's timestamps: give a trace as --workload")
    default = (Speed(1),) if isinstance(source, Trace) else _DEFAULT_SWEEP
    loads = concurrency or rate or speed or default
    return Plan(targets=targets, workload=source, loads=loads, seed=seed, **settings)


def _workload(name: str, working_set: int | None, scale: float | None, seed: int) -> Workload:
    if scale and scale > _LARGEST_SCALE:
        raise click.UsageError(f"--scale is a factor, at most {_LARGEST_SCALE}; got {scale:g}")
    if name in NAMES:
        return Synthetic(name, working_set or 0, scale or 1.0, seed)
    if not os.path.lexists(name):
        raise click.UsageError(f"--workload {name!r} is neither a file nor {', '.join(NAMES)}")
    if working_set:
        raise click.UsageError("--working-set is for built-in workloads, not for files")
    workload = read_file(Path(name), scale or 1.0)
    if scale and isinstance(workload, RequestFile):
        raise click.UsageError("--scale cannot resize your own requests")
    return workload


async def _run_until_signal(plan: Plan, progress: ProgressBar) -> None:
    running = asyncio.create_task(run(plan, progress))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, running.cancel)
    await running


def _allow_many_sockets() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports a hard limit that it then refuses.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _report(results: Results, json_path: Path | None, html_path: Path | None) -> None:
    try:
        if json_path:
            json_path.write_bytes(msgspec.json.format(msgspec.json.encode(results)) + b"\n")
        if html_path:
            from router.tools.loadtest.report import html_report

            html_path.write_text(html_report(results), encoding="utf-8")
    except OSError as error:
        raise click.ClickException(f"cannot write the results: {error}") from error
    finally:
        # Last, so that a closed pipe cannot cost the files.
        print_results(results.steps)
