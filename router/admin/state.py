"""The fleet as the router sees it, for `GET /state`."""

import time
from collections.abc import Collection
from typing import Any

from router.admin.journal import DECISION_FIELDS, Decision, Journal, Story
from router.admin.stats import BackendStats, Stats
from router.fleet.backend import Backend
from router.fleet.fleet import Fleet
from router.fleet.rank import Rank
from router.render.pool import RenderPool


def router_state(
    fleet: Fleet, pool: RenderPool, stats: Stats, journal: Journal, held: int
) -> dict[str, Any]:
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
        "warnings": [f"The renderers {warning}" for warning in pool.notices.open.values()],
        "queued_requests": held,
        "totals": _totals(stats.backends.values()),
        "decisions": [
            _decision_state(story, decision)
            for story in reversed(journal.recent)
            for decision in reversed(story.decisions)
        ],
    }


def _totals(every: Collection[BackendStats]) -> dict[str, int]:
    """Since the start. The tokens are those of the verified requests."""
    return {
        "requests": sum(one.routed.requests for one in every),
        "verified_requests": sum(one.verified.requests for one in every),
        "prompt_tokens": sum(one.verified.prompt for one in every),
        "best_cached_tokens": sum(one.verified.best for one in every),
        "predicted_cached_tokens": sum(one.verified.predicted for one in every),
        "actual_cached_tokens": sum(one.actual_tokens for one in every),
        "exact_checked": sum(one.checked["exact"] for one in every),
        "exact_matched": sum(one.matched["exact"] for one in every),
    }


def _decision_state(story: Story, decision: Decision) -> dict[str, Any]:
    return {
        "request_id": story.id,
        "route": story.route,
        "age_s": round(time.monotonic() - decision.started_at, 3),
        **{name: getattr(decision, name) for name in DECISION_FIELDS},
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
        "capacity_blocks": target.cache.capacity_blocks,
        "in_flight": target.in_flight,
        "queued_tokens": target.queued_tokens,
        "warnings": list(backend.notices.open.values()),
    }
