"""Which vLLM and which models a server runs."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp

from router.fleet.client import CONNECT_ERRORS, NETWORK_ERRORS
from router.protocol.status import ModelCard, parse_models, parse_version

Get = Callable[[str], Awaitable[tuple[int, bytes]]]


class Group(NamedTuple):
    """Servers that make the same layout of a request. None is unknown."""

    version: str | None
    model: str | None  # the `--model` string, which is part of every media hash
    served_name: str | None = None  # stands in for an unknown model

    def agrees_with(self, other: "Group") -> bool:
        pairs = (self.version, other.version), (self.model, other.model)
        return all(ours == theirs for ours, theirs in pairs if ours and theirs)


@dataclass(slots=True)
class Identity:
    version: str | None = None
    cards: dict[str, ModelCard] = field(default_factory=dict)  # empty if it would not say
    listing: list[dict[str, Any]] = field(default_factory=list, compare=False)
    needs_key: bool = False

    @property
    def base(self) -> ModelCard | None:
        return next((card for card in self.cards.values() if not card.parent), None)

    @property
    def group(self) -> Group:
        base = self.base
        if base is None:
            return Group(self.version, None)
        return Group(self.version, base.root, None if base.root else base.id)


async def identify(get: Get, known_version: str | None = None) -> Identity:
    """`known_version` stands while the server fails to say. Raises one of NETWORK_ERRORS."""
    identity = Identity()
    status, reply = await get("/v1/models")
    if status >= 500:
        raise aiohttp.ClientError
    identity.needs_key = status in (401, 403)
    if models := parsed(parse_models, status, reply):
        identity.cards = {card.id: card for card, _ in models}
        identity.listing = [listed for _, listed in models]
    answer = await if_working(get, "/version")
    identity.version = parsed(parse_version, *answer) if answer else known_version
    return identity


async def if_working(get: Get, path: str) -> tuple[int, bytes] | None:
    """For a route that serving can do without. Raises one of CONNECT_ERRORS."""
    try:
        status, reply = await get(path)
    except CONNECT_ERRORS:
        raise
    except NETWORK_ERRORS:
        return None
    return (status, reply) if status < 500 else None


def parsed(parse: Callable[[bytes], Any], status: int, reply: bytes) -> Any:
    """None for a server that lacks the route."""
    try:
        return parse(reply) if status == 200 else None
    except (ValueError, RecursionError):
        return None
