"""A server at each address of a name."""

import asyncio
import socket

from yarl import URL

from router.fleet.discovery.source import DiscoveryError, Listings
from router.settings import BackendSettings


class DnsSource:
    kind = "dns"

    def __init__(self, pattern: BackendSettings, poll_s: float) -> None:
        self._pattern = pattern
        self._name = URL(pattern.url).raw_host or ""
        self._poll_s = poll_s

    async def listings(self) -> Listings:
        while True:
            yield [self._at(address) for address in await self._resolve()]
            await asyncio.sleep(self._poll_s)

    async def _resolve(self) -> list[str]:
        try:
            found = await resolve(self._name)
        except (OSError, UnicodeError):
            raise DiscoveryError(f"{self._name} does not resolve; check discovery.dns") from None
        # A server with an address of each family would be taken for two.
        return sorted({address for address in found if ":" not in address} or set(found))

    def _at(self, address: str) -> BackendSettings:
        moved = {"url": _with_host(self._pattern.url, address)}
        if self._pattern.ec_events:
            moved["ec_events"] = _with_host(self._pattern.ec_events, address)
        return self._pattern.model_copy(update=moved)


async def resolve(name: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    return [str(address[0]) for *_, address in found]


def _with_host(url: str, host: str) -> str:
    return str(URL(url).with_host(host)).rstrip("/")
