"""What every source of servers offers."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field

from router.settings import BackendSettings

Listings = AsyncGenerator[list[BackendSettings], None]


class DiscoveryError(Exception):
    """Its text is one line for the operator."""


class SetupError(DiscoveryError):
    """Waiting will not mend it, so a router that is only starting gives up."""


@dataclass(slots=True)
class Source:
    kind: str
    watch: Callable[[], Listings]  # all of its servers, now and whenever they may have changed
    servers: list[BackendSettings] = field(default_factory=list)
    error: DiscoveryError | None = None
    answered: asyncio.Event = field(default_factory=asyncio.Event)


def source_at(address: str, port: int) -> str | None:
    """A `kv_source`. vLLM's P2P tier has no IPv6."""
    return None if ":" in address else f"{address}:{port}"
