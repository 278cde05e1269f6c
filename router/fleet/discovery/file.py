"""Servers listed in a file. It is polled, which also follows a mounted ConfigMap's links."""

import asyncio
import re
from pathlib import Path

from pydantic import ValidationError

from router.fleet.discovery.source import Listings, SetupError
from router.settings import Backends, BackendSettings, Section
from router.yamlfile import YamlError, describe_mistake, first_mistake, key_name, parse_yaml

# To YAML, a URL on each line is one text, which a comment would end.
_COMMENT = re.compile(rb"(?m)(^|[ \t])#[ -~\t\x80-\xff]*(?=\r?$)")


class _Listing(Section):
    backends: Backends


class FileSource:
    kind = "file"

    def __init__(self, path: Path, poll_s: float) -> None:
        self._path = path
        self._poll_s = poll_s

    async def listings(self) -> Listings:
        taken = await self._read_when_still()
        yield await asyncio.to_thread(self._parse, taken)
        while True:
            await asyncio.sleep(self._poll_s)
            if (text := await self._read_when_still(taken)) != taken:
                taken = text
                yield await asyncio.to_thread(self._parse, text)

    async def _read_when_still(self, earlier: bytes | None = None) -> bytes:
        """Half of a file that is being written may be a valid list, and would cost the rest."""
        while (text := await asyncio.to_thread(self._read)) != earlier:
            earlier = text
            await asyncio.sleep(self._poll_s / 4)
        return text

    def _read(self) -> bytes:
        try:
            return self._path.read_bytes()
        except OSError as error:
            raise SetupError(f"cannot read {self._path}: {error.strerror}") from None

    def _parse(self, text: bytes) -> list[BackendSettings]:
        try:
            given = parse_yaml(_COMMENT.sub(b"", text), str(self._path))
            if given is None:
                raise SetupError(f"{self._path} is empty; for no servers, write []")
            if isinstance(given, str):  # a URL on each line
                given = given.split()
            listing = given if isinstance(given, dict) else {"backends": given}
            return _Listing.model_validate(listing).backends
        except YamlError as error:
            raise SetupError(str(error)) from None
        except ValidationError as error:
            mistake = first_mistake(error)
            where = f"{self._path}: {key_name(mistake['loc'])}"
            raise SetupError(describe_mistake(mistake, _Listing, where)) from None
