"""Gives each command line of a JSON file to vLLM's own parser, which exits at one it refuses."""

import json
import sys
from pathlib import Path

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli import launch, serve
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = FlexibleArgumentParser()
subparsers = parser.add_subparsers(required=True, dest="subparser")
commands = {command.name: command for module in (serve, launch) for command in module.cmd_init()}
for command in commands.values():
    command.subparser_init(subparsers)
for arguments in json.loads(Path(sys.argv[1]).read_text()):
    parsed = parser.parse_args(arguments)
    commands[parsed.subparser].validate(parsed)
    AsyncEngineArgs.from_cli_args(parsed)
