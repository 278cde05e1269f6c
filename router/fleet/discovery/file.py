"""Servers listed in a file. It is polled, which also follows a mounted ConfigMap's links."""

import asyncio
import re
from pathlib import Path

from router.fleet.discovery.source import Listings, SetupError
from router.settings import Backends, BackendSettings, Section
from router.yamlfile import YamlError, key_name, parse_yaml, validate

# To YAML, a URL on each line is one text, which a comment would end.
_COMMENT = re.compile(rb"(?m)(^|[ \t])#[ -~\t\x80-\xff]*(?=\r?$)")


class _Listing(Section):
    backends: Backends


async def watch(path: Path, poll_s: float) -> Listings:
    parsed = earlier = None
    while True:
        try:
            text = await asyncio.to_thread(path.read_bytes)
        except OSError as error:
            raise SetupError(f"cannot read {path}: {error.strerror}") from None
        # Half of a file that is being written may be a valid list, and would cost the rest.
        is_still, earlier = text == earlier, text
        if is_still and text != parsed:
            parsed = text
            yield await asyncio.to_thread(_parse, text, path)
        await asyncio.sleep(poll_s if is_still else poll_s / 4)


def _parse(text: bytes, path: Path) -> list[BackendSettings]:
    try:
        given = parse_yaml(_COMMENT.sub(b"", text), str(path))
        if given is None:
            raise SetupError(f"{path} is empty; for no servers, write []")
        if isinstance(given, str):  # a URL on each line
            given = given.split()
        listing = given if isinstance(given, dict) else {"backends": given}
        return validate(_Listing, listing, lambda key: f"{path}: {key_name(key)}").backends
    except YamlError as error:
        raise SetupError(str(error)) from None
