"""The `warmroute` command."""

import importlib
import sys

import click

COMMANDS = ("serve", "demo", "engine", "doctor", "bench", "analyze")


class LazyCommands(click.Group):
    """Imports only the command that runs, so that serving never loads the engine."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"router.cli.{cmd_name}"), cmd_name
        )
        return command


@click.group(cls=LazyCommands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="warmroute")
def warmroute() -> None:
    """A cache-aware request router for vLLM and SGLang."""


def main() -> None:
    try:
        sys.exit(warmroute(prog_name="warmroute", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        click.echo(f"warmroute: {error.format_message()}", err=True)
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
