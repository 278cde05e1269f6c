"""The fleet as the router sees it, for `GET /state`."""

from typing import Any

from router.fleet.backend import Backend
from router.fleet.fleet import Fleet
from router.fleet.rank import Rank
from router.render.pool import RenderPool


def fleet_state(fleet: Fleet, pool: RenderPool) -> dict[str, Any]:
    return {
        "backends": [_rank_state(backend, rank) for backend, rank in fleet.ranks()],
        "renderers": [
            {
                "url": renderer.url,
                "healthy": bool(renderer.identity and renderer.reachable)
                and not renderer.text.breaker.tripped,
                "in_flight": renderer.text.load + renderer.media.load,
                "warnings": list(renderer.notices.open.values()),
            }
            for renderer in pool.dedicated
        ],
    }


def _rank_state(backend: Backend, rank: Rank) -> dict[str, Any]:
    target = rank.target
    return {
        "url": backend.url,
        "rank": rank.number,
        "healthy": target.available,
        "version": backend.identity.version,
        "models": backend.model_names,
        "events": rank.events,
        "block_size": target.cache.geometry.block_tokens,
        "blocks": target.cache.table.blocks,
        "in_flight": target.in_flight,
        "queued_tokens": target.queued_tokens,
        "warnings": list(backend.notices.open.values()),
    }
