"""Which vLLM and which models a server runs."""

import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from router.fleet.upstream import ShortageError, UnreachableError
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


@dataclass(frozen=True)
class Identity:
    version: str | None = None
    cards: dict[str, ModelCard] = field(default_factory=dict)  # empty if it would not say
    needs_key: bool = False
    listing: bytes = field(default=b"", compare=False)  # its reply to /v1/models

    @functools.cached_property
    def base(self) -> ModelCard | None:
        return next((card for card in self.cards.values() if not card.parent), None)

    @functools.cached_property
    def group(self) -> Group:
        base = self.base
        if base is None:
            return Group(self.version, None)
        return Group(self.version, base.root, None if base.root else base.id)


async def identify(get: Get, known_version: str | None = None) -> Identity:
    """`known_version` stands while the server fails to say. Raises OSError."""
    answer = await if_working(get, "/version")
    return await list_models(get, parsed(parse_version, *answer) if answer else known_version)


async def list_models(get: Get, version: str | None) -> Identity:
    """Raises OSError."""
    status, reply = await get("/v1/models")
    if status >= 500:
        raise ConnectionError
    cards = {card.id: card for card in parsed(parse_models, status, reply) or ()}
    return Identity(version, cards, status in (401, 403), reply)


async def if_working(get: Get, path: str) -> tuple[int, bytes] | None:
    """For a route that serving can do without. Raises UnreachableError or ShortageError."""
    try:
        status, reply = await get(path)
    except (UnreachableError, ShortageError):
        raise
    except OSError:
        return None
    return (status, reply) if status < 500 else None


def parsed(parse: Callable[[bytes], Any], status: int, reply: bytes) -> Any:
    """None for a server that lacks the route."""
    try:
        return parse(reply) if status == 200 else None
    except (ValueError, RecursionError):
        return None
