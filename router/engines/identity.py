"""Which engine and which models a server runs."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from router.engines import sglang, vllm
from router.engines.base import Engine, Fingerprint, Get, decode_page, is_server_error, remembering

RANK_HEADERS = {vllm.RANK_HEADER, sglang.RANK_HEADER}
STEERING_HEADERS = sglang.STEERING_HEADERS


class ModelCard(msgspec.Struct, frozen=True):
    id: str
    root: str | None = None  # the `--model` string, or an adapter's path
    parent: str | None = None  # set for an adapter
    max_model_len: int | None = None
    owned_by: str | None = None


class _ModelList(msgspec.Struct):
    data: list[ModelCard]


class _Listing(msgspec.Struct):
    data: list[msgspec.Raw]


class Group(NamedTuple):
    """Servers that make the same layout of a request. None is unknown."""

    version: str | None
    model: str | None  # the `--model` string, which is part of every media hash
    served_name: str | None = None  # stands in for an unknown model
    fingerprint: str | None = None

    @property
    def family(self) -> "Group":
        """Servers that can be stages of one request. Roles may differ in their other settings."""
        return self._replace(fingerprint=None) if self.fingerprint else self

    def agrees_with(self, other: "Group") -> bool:
        pairs = (self.version, other.version), (self.model, other.model)
        prints = self.fingerprint, other.fingerprint
        return all(ours == theirs for ours, theirs in (*pairs, prints) if ours and theirs)


@dataclass(frozen=True)
class Identity:
    version: str | None = None
    cards: dict[str, ModelCard] = field(default_factory=dict)  # empty if it would not say
    needs_key: bool = False
    listing: bytes = field(default=b"", compare=False)  # its reply to /v1/models
    engine: Engine = vllm
    fingerprint: Fingerprint | None = None

    @functools.cached_property
    def base(self) -> ModelCard | None:
        return next((card for card in self.cards.values() if not card.parent), None)

    @functools.cached_property
    def group(self) -> Group:
        base, digest = self.base, self.fingerprint.digest if self.fingerprint else None
        if base is None:
            return Group(self.version, None, None, digest)
        return Group(self.version, base.root, None if base.root else base.id, digest)

    def differences(self, engines: Iterable["Identity"], renders_only: bool) -> str | None:
        """Where its fingerprint differs from the usual one of its family, with the cure."""
        own, family = self.fingerprint, self.group.family
        counts = Counter(
            one.fingerprint for one in engines if one.fingerprint and one.group.family == family
        )
        if not own or not counts or (renders_only and own in counts):
            return None
        if own == (usual := counts.most_common(1)[0][0]):
            return None
        names = own.parts.keys() | usual.parts.keys()
        unlike = sorted(name for name in names if own.parts.get(name) != usual.parts.get(name))
        effect = "it does not render for them" if renders_only else "its prompts may differ"
        return (
            f"differs from the model's usual engines in {', '.join(unlike[:8]) or 'its set-up'}, "
            f"so {effect}. Give it the same model files and flags."
        )


async def identify(get: Get, known: Identity | None = None) -> Identity:
    """What is `known` stands while the server fails to say. Raises OSError."""
    known, get = known or Identity(), remembering(get)
    found = await list_models(get, Identity())
    engine = found.engine
    version = await engine.version(get)
    if found.needs_key and not version and await _is_locked_like_sglang(get):
        engine = sglang
    if engine is not known.engine:
        known = Identity()
    fingerprint = None if found.needs_key else await engine.fingerprint(get, known.fingerprint)
    version = version or known.version
    return dataclasses.replace(found, engine=engine, version=version, fingerprint=fingerprint)


async def _is_locked_like_sglang(get: Get) -> bool:
    """vLLM's key guards only its APIs, and SGLang's every path but its probes."""
    return (await get("/version"))[0] == 401 and (await get(sglang.READY_PATH))[0] == 200


async def list_models(get: Get, known: Identity) -> Identity:
    """`known`, with the models that it serves now. Raises OSError."""
    status, reply = await get("/v1/models")
    if is_server_error(status):
        raise ConnectionError
    cards = {card.id: card for card in parse_models(reply)} if status == 200 else {}
    engine: Engine = vllm if cards else known.engine
    if any(card.owned_by == "sglang" for card in cards.values()):
        engine = sglang
        # It lists an adapter by its name, but only BASE:ADAPTER selects it.
        selecting = {f"{card.parent}:{card.id}": card for card in cards.values() if card.parent}
        cards |= {name: msgspec.structs.replace(one, id=name) for name, one in selecting.items()}
    needs_key = status in (401, 403)
    return dataclasses.replace(
        known, cards=cards, needs_key=needs_key, listing=reply, engine=engine
    )


def parse_models(reply: bytes) -> list[ModelCard]:
    listed = decode_page(reply, _ModelList)
    return listed.data if listed else []


def merge_listings(listings: Iterable[tuple[bytes, Set[str]]]) -> bytes:
    """One reply to /v1/models, with all that the first to list each model said of it.

    Each comes with its names, if they are known, so that one that adds none is not parsed.
    """
    union: dict[str, msgspec.Raw] = {}
    for listing, known in listings:
        if not (known and union.keys() >= known) and (cards := parse_models(listing)):
            whole = msgspec.json.decode(listing, type=_Listing).data
            for card, entry in zip(cards, whole, strict=True):
                union.setdefault(card.id, entry)
    return msgspec.json.encode({"object": "list", "data": list(union.values())})
