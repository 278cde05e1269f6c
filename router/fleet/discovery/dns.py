"""A server at each address of a name."""

import asyncio
import socket

from yarl import URL

from router.fleet.discovery.source import DiscoveryError, Listings, source_at
from router.settings import BackendSettings


async def watch(pattern: BackendSettings, poll_s: float) -> Listings:
    name = URL(pattern.url).raw_host or ""
    while True:
        try:
            found = await resolve(name)
        except (OSError, UnicodeError):
            raise DiscoveryError(f"{name} does not resolve; check discovery.dns") from None
        # A server with an address of each family would be taken for two.
        addresses = {address for address in found if ":" not in address} or set(found)
        yield [_server_at(address, pattern) for address in sorted(addresses)]
        await asyncio.sleep(poll_s)


async def resolve(name: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    return [str(address[0]) for *_, address in found]


def _server_at(address: str, pattern: BackendSettings) -> BackendSettings:
    urls = pattern.model_dump(include={"url", "ec_events"}, exclude_none=True)
    moved = {key: str(URL(url).with_host(address)).rstrip("/") for key, url in urls.items()}
    source = pattern.kv_source and source_at(address, int(pattern.kv_source.rpartition(":")[2]))
    return pattern.model_copy(update={**moved, "kv_source": source})
