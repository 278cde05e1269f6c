"""Which vLLM and which models a server runs."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp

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
        return Group(self.version, base and base.root, base.id if base and not base.root else None)


async def identify(get: Get) -> Identity:
    """Raises one of NETWORK_ERRORS."""
    identity = Identity()
    status, reply = await get("/v1/models")
    if status >= 500:
        raise aiohttp.ClientError
    identity.needs_key = status in (401, 403)
    if models := parsed(parse_models, status, reply):
        identity.cards = {card.id: card for card, _ in models}
        identity.listing = [listed for _, listed in models]
    identity.version = parsed(parse_version, *await get("/version"))
    return identity


def parsed(parse: Callable[[bytes], Any], status: int, reply: bytes) -> Any:
    """None for a server that lacks the route."""
    try:
        return parse(reply) if status == 200 else None
    except (ValueError, RecursionError):
        return None
