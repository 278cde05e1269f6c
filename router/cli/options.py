"""The options that `serve` and `doctor` share."""

from collections.abc import Callable
from pathlib import Path

import click

from router.policy.dispatcher import POLICIES

_OPTIONS = (
    click.option(
        "--backend",
        multiple=True,
        metavar="URL",
        help="A vLLM or SGLang server. Repeat it for each.",
    ),
    click.option(
        "--render", multiple=True, metavar="URL", help="A render server. Default: the backends."
    ),
    click.option(
        "--config", type=Path, metavar="FILE", envvar="WARMROUTE_CONFIG", help="Settings, in YAML."
    ),
    click.option("--host", metavar="HOST", help="Default: 127.0.0.1."),
    click.option("--port", metavar="PORT", help="Default: 8000."),
    click.option("--admin-host", metavar="HOST", help="For metrics and state. Default: 127.0.0.1."),
    click.option("--admin-port", metavar="PORT", help="Default: 9090."),
    click.option(
        "--frontend-decoding",
        is_flag=True,
        default=None,
        help="Fetch and decode each image once, here, and send engines its name.",
    ),
    click.option("--media-url", metavar="URL", help="This replica's address, as engines reach it."),
    click.option(
        "--allow-media-host",
        multiple=True,
        metavar="HOST",
        help="A private host that images may come from.",
    ),
    click.option("--policy", type=click.Choice(POLICIES), help="The last two are for comparison."),
)


def settings_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets `config`, and the flags that `load_settings` takes."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
