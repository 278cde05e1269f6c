"""`warmroute doctor`."""

import os
import shutil
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any

import click
import msgspec
import uvloop

from router.cli.config import load_settings
from router.cli.options import settings_options
from router.proxy.listener import ListenError
from router.settings import ModelSettings, Settings
from router.tools.budget.lookup import Budget, BudgetError
from router.tools.doctor.budgets import look_up_in_time
from router.tools.doctor.checkup import check_fleet
from router.tools.doctor.findings import Finding
from router.tools.doctor.servers import Patience

_COLOURS = {"ok": "green", "skipped": None, "warning": "yellow", "failure": "red"}
_INDENT = " " * 22


@click.command()
@settings_options
@click.option(
    "--model",
    metavar="NAME",
    help="Check no fleet, and work out the least max_num_batched_tokens for this model or folder.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def doctor(config: Path | None, model: str | None, as_json: bool, **flags: Any) -> None:
    """Check a live fleet, and name the cure for what costs it cache hits.

    It takes the flags, variables and file of `serve`, and sends each engine a few small requests.
    The exit status is 1 if a check fails.
    """
    settings = load_settings(flags, os.environ, config)
    if model is None:
        _check_fleet(settings, as_json)
    elif flags["backend"] or flags["render"]:
        raise click.UsageError("--model checks no fleet; leave out either it or the servers")
    elif not model.strip():
        raise click.UsageError("--model needs a Hugging Face name or a folder")
    else:
        _check_model(model, settings.models.get(model, ModelSettings()), as_json)


def _check_fleet(settings: Settings, as_json: bool) -> None:
    if not settings.backends and not settings.discovery.is_on:
        raise click.UsageError("no backend is given; add --backend http://HOST:PORT, or --model")
    try:
        findings = uvloop.run(check_fleet(settings))
    except ListenError as error:
        raise click.UsageError(str(error)) from None
    counts = Counter(finding.status for finding in findings)
    if as_json:
        _print_json({"ok": not counts["failure"], "findings": findings})
    else:
        for finding in findings:
            _print_finding(finding)
        click.echo(
            f"\n{counts['ok']} ok, {counts['skipped']} skipped, "
            f"{_counted(counts['warning'], 'warning')}, {_counted(counts['failure'], 'failure')}"
        )
    if counts["failure"]:
        raise click.exceptions.Exit(1)


def _print_finding(finding: Finding) -> None:
    status = click.style(f"{finding.status:<8}", fg=_COLOURS[finding.status])
    lines = textwrap.wrap(
        _printable(f"{finding.subject} {finding.message}"),
        max(60, shutil.get_terminal_size((200, 0)).columns - len(_INDENT)),
        break_long_words=False,
        break_on_hyphens=False,
    )
    click.echo(f"{status} {finding.check:<12} " + f"\n{_INDENT}".join(lines))
    if finding.cure:  # on one line, so that a flag can be copied
        click.secho(_INDENT + _printable(finding.cure), bold=True)


def _check_model(model: str, settings: ModelSettings, as_json: bool) -> None:
    try:
        budget = uvloop.run(
            look_up_in_time(model, settings.mm_processor_kwargs, Patience().budget_s)
        )
    except BudgetError as error:
        raise click.ClickException(str(error)) from None
    largest = budget.largest()
    if as_json:
        floor = largest[1] if largest and budget.prefix_lm is not False else None
        _print_json({**msgspec.to_builtins(budget), "max_num_batched_tokens": floor})
    else:
        _print_budget(budget)
    if budget.prefix_lm and not largest:
        raise click.exceptions.Exit(1)


def _print_budget(budget: Budget) -> None:
    verdict = {
        True: "is a prefix-LM model: each media item must fit in one step.",
        False: "is not a prefix-LM model: vLLM splits its media items over steps.",
        None: "may be a prefix-LM model; if so, each media item must fit in one step.",
    }
    click.echo(f"{budget.model} {verdict[budget.prefix_lm]}")
    for modality, floor in budget.floors.items():
        click.echo(f"  {modality:<6}{floor.tokens:>8,} tokens, from the {floor.source}")
    if largest := budget.largest():
        advice = f"--max-num-batched-tokens must be at least {largest[1]}, for {largest[0]}"
        only_if = ", but only with --disable-chunked-mm-input" if budget.prefix_lm is False else ""
        click.echo(f"{advice}{only_if}.")
    for note in budget.notes:
        click.echo(_printable(note))


def _print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)).decode())


def _printable(text: str) -> str:
    """What a server says must not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
