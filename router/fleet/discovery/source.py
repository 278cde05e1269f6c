"""What every source of servers offers."""

from collections.abc import AsyncGenerator
from typing import Protocol

from router.settings import BackendSettings

KINDS = ("file", "dns", "kubernetes")
Listings = AsyncGenerator[list[BackendSettings], None]


class DiscoveryError(Exception):
    """Its text is one line for the operator."""


class SetupError(DiscoveryError):
    """Waiting will not mend it, so a router that is only starting gives up."""


class Source(Protocol):
    kind: str

    def listings(self) -> Listings:
        """All of its servers, now and whenever they may have changed. Raises DiscoveryError."""
