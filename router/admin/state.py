"""The fleet as the router sees it, for `GET /state`."""

import time
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any

from router.admin.journal import DECISION_FIELDS, Decision, Journal, Story
from router.admin.stats import BackendStats, Stats, Tokens
from router.fleet.backend import Backend
from router.fleet.fleet import Fleet
from router.fleet.rank import Rank
from router.render.pool import RenderPool


def router_state(
    fleet: Fleet,
    pool: RenderPool,
    stats: Stats,
    journal: Journal,
    held: int,
    roles: Mapping[str, str] | None = None,
    tenant: str | None = None,
) -> dict[str, Any]:
    """With a `tenant`, the decisions are that tenant's only."""
    return {
        "backends": [
            _rank_state(backend, rank, (roles or {}).get(backend.url), stats.backends[backend.url])
            for backend, rank in fleet.ranks()
        ],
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
            if tenant in (None, story.tenant)
            for decision in reversed(story.decisions)
        ],
    }


def _totals(every: Collection[BackendStats]) -> dict[str, Any]:
    actual = sum(one.actual_tokens for one in every)
    return {
        "served": _sums([one.routed for one in every]),
        "verified": _sums([one.verified for one in every]) | {"actual_cached_tokens": actual},
        "exact_checked": sum(one.checked["exact"] for one in every),
        "exact_matched": sum(one.matched["exact"] for one in every),
        "mismatches": dict(sum((one.mismatches for one in every), Counter[str]())),
    }


def _sums(every: Collection[Tokens]) -> dict[str, int]:
    return {
        "requests": sum(one.requests for one in every),
        "predicted_requests": sum(one.predictions for one in every),
        "prompt_tokens": sum(one.prompt for one in every),
        "best_cached_tokens": sum(one.best for one in every),
        "predicted_cached_tokens": sum(one.predicted for one in every),
    }


def _decision_state(story: Story, decision: Decision) -> dict[str, Any]:
    return {
        "request_id": story.id,
        "route": story.route,
        "age_s": round(time.monotonic() - decision.ended_at, 3),
        **{name: getattr(decision, name) for name in DECISION_FIELDS},
        "predicted_tokens": decision.predicted_tokens if decision.is_predicted else None,
    }


def _rank_state(
    backend: Backend, rank: Rank, role: str | None, stats: BackendStats
) -> dict[str, Any]:
    target = rank.target
    return {
        "url": backend.url,
        "rank": rank.number,
        "role": role,
        "healthy": rank.is_up,
        "version": backend.identity.version,
        "models": backend.model_names,
        "events": rank.events,
        "block_size": target.cache.geometry.block_tokens,
        "blocks": target.cache.table.blocks,
        "capacity_blocks": target.cache.capacity_blocks if rank.tells_capacity else None,
        "in_flight": target.in_flight,
        "queued_tokens": target.queued_tokens,
        "engine": asdict(target.report) if target.report else None,
        "totals": _totals([stats]),
        "warnings": list(backend.notices.open.values()),
    }
