"""The values of options that `bench` and `analyze` share."""

import os
from pathlib import Path

import click
from yarl import URL


def parse_base_url(text: str) -> str:
    """Takes a base URL with or without `/v1`, as OpenAI clients and vLLM each spell it."""
    url = URL(text)
    if url.scheme not in ("http", "https") or not url.host or url.query_string or url.fragment:
        raise click.BadParameter(f"{text!r} is not a base URL such as http://127.0.0.1:8000")
    if url.user or url.password:
        raise click.BadParameter(
            "a URL goes into the results, so it cannot hold a password; use --api-key"
        )
    return str(url).rstrip("/").removesuffix("/v1")


def parse_api_key(text: str) -> str:
    if not (key := text.strip()).isprintable():
        raise click.BadParameter("the key holds a control character")
    return key


def parse_output(text: str) -> Path:
    """Checked now, so that a long run is not lost to a mistyped folder."""
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else f"{path.parent}/.", os.W_OK):
        raise click.BadParameter(f"cannot write a file at {text}")
    return path


def refuse_overwriting(paths: dict[str, Path | None]) -> None:
    flags: dict[str, str] = {}
    for flag, path in paths.items():
        if path and (earlier := flags.setdefault(os.path.realpath(path), flag)) != flag:
            raise click.UsageError(f"{earlier} and {flag} name the same file: {path}")
