"""`/v1/models`: the union of the fleet's."""

import asyncio
from collections.abc import Mapping
from typing import Any

import aiohttp

from router.fleet.backend import PROBE_TIMEOUT_S, Backend
from router.fleet.client import NETWORK_ERRORS, fetch
from router.fleet.fleet import Fleet
from router.fleet.identity import parsed
from router.protocol.errors import ApiError
from router.protocol.status import parse_models


async def list_models(
    fleet: Fleet, session: aiohttp.ClientSession, headers: Mapping[str, str]
) -> dict[str, Any]:
    """Raises ApiError."""
    credentials = {name: headers[name] for name in ("Authorization",) if name in headers}

    async def listing(backend: Backend) -> list[dict[str, Any]] | None:
        if not backend.identity.needs_key:
            return backend.identity.listing
        try:
            status, reply = await fetch(
                session, f"{backend.url}/v1/models", credentials, PROBE_TIMEOUT_S
            )
        except NETWORK_ERRORS:
            return []
        if status in (401, 403):
            return None
        return [listed for _, listed in parsed(parse_models, status, reply) or ()]

    await fleet.refresh()
    usable = [backend for backend in fleet.backends.values() if backend.usable]
    listings = await asyncio.gather(*map(listing, usable))
    if not listings:
        raise ApiError(503, "no_backend", "No backend is available.")
    if all(cards is None for cards in listings):
        raise ApiError(401, "unauthorized", "The backends do not accept this API key.")
    union: dict[str, dict[str, Any]] = {}
    for cards in listings:
        for card in cards or ():
            union.setdefault(card["id"], card)
    return {"object": "list", "data": list(union.values())}
