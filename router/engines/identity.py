"""Which engine and which models a server runs."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from router.engines import vllm
from router.engines.base import Engine, Get, decode_page

RANK_HEADERS = (vllm.RANK_HEADER,)


class ModelCard(msgspec.Struct, frozen=True):
    id: str
    root: str | None = None  # the `--model` string, or an adapter's path
    parent: str | None = None  # set for an adapter
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    data: list[ModelCard]


class _Listing(msgspec.Struct):
    data: list[msgspec.Raw]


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
    engine: Engine = vllm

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
    return await list_models(get, await vllm.version(get) or known_version)


async def list_models(get: Get, version: str | None) -> Identity:
    """Raises OSError."""
    status, reply = await get("/v1/models")
    if status >= 500:
        raise ConnectionError
    cards = {card.id: card for card in parse_models(reply)} if status == 200 else {}
    return Identity(version, cards, status in (401, 403), reply)


def parse_models(reply: bytes) -> list[ModelCard]:
    listed = decode_page(reply, _ModelList)
    return listed.data if listed else []


def merge_listings(listings: Iterable[bytes]) -> bytes:
    """One reply to /v1/models, with all that the first to list each model said of it."""
    union: dict[str, msgspec.Raw] = {}
    for listing in listings:
        names = [card.id for card in parse_models(listing)]
        if not union.keys() >= set(names):
            whole = msgspec.json.decode(listing, type=_Listing).data
            union |= {
                name: one for name, one in zip(names, whole, strict=True) if name not in union
            }
    return msgspec.json.encode({"object": "list", "data": list(union.values())})
