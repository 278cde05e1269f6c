"""`/v1/models`: the union of the fleet's."""

import asyncio
from collections.abc import Mapping

import msgspec

from router.fleet.backend import PROBE_TIMEOUT_S, Backend
from router.fleet.fleet import Fleet
from router.fleet.identity import Identity, list_models
from router.fleet.upstream import Upstream
from router.protocol.errors import ApiError
from router.protocol.status import listed_models, parse_models


async def fleet_models(fleet: Fleet, upstream: Upstream, headers: Mapping[str, str]) -> bytes:
    """Raises ApiError."""
    credentials = {name: headers[name] for name in ("Authorization",) if name in headers}

    async def ask(backend: Backend) -> Identity:
        try:
            return await list_models(
                lambda path: upstream.fetch(backend.url, path, credentials, (), PROBE_TIMEOUT_S),
                None,
            )
        except OSError:
            return Identity()

    await fleet.refresh()
    usable = [backend for backend in fleet.backends.values() if backend.usable]
    if not usable:
        raise ApiError(503, "no_backend", "No backend is available.")
    identities = [one.identity for one in usable if not one.identity.needs_key]
    identities += await asyncio.gather(*(ask(one) for one in usable if one.identity.needs_key))
    if all(identity.needs_key for identity in identities):
        raise ApiError(401, "unauthorized", "The backends do not accept this API key.")
    union: dict[str, msgspec.Raw] = {}
    for identity in identities:
        if not identity.cards.keys() <= union.keys():
            cards = parse_models(identity.listing)
            for card, listed in zip(cards, listed_models(identity.listing), strict=True):
                union.setdefault(card.id, listed)
    return msgspec.json.encode({"object": "list", "data": list(union.values())})
