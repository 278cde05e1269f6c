"""The JSON of `GET /state`, `GET /insight` and `POST /explain`."""

import asyncio
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, cast

import msgspec

from router.admin.scaling import pools
from router.fleet.backend import Backend, Rank
from router.fleet.discovery import Discovery
from router.fleet.fleet import Fleet
from router.layout.renderers import Renderers
from router.log import Warnings
from router.policy.dispatcher import Dispatcher, Offer
from router.routing.recorder import Recorder
from router.routing.stats import BackendStats, Stats

Json = dict[str, Any]
_HITS = ("best_cached_tokens", "predicted_cached_tokens")
_COUNTED = ("queried_tokens", "hit_tokens")
_SUMS = ("requests", "predicted_requests", "prompt_tokens", *_HITS)


@dataclass
class State:
    fleet: Fleet
    renderers: Renderers
    dispatcher: Dispatcher
    discovery: Discovery
    stats: Stats
    warnings: Sequence[Warnings]  # of all but the servers
    recorder: Recorder

    async def describe(self, tenant: str | None) -> Json:
        """With a `tenant`, the decisions are that tenant's only."""
        every = pools(self.fleet, self.dispatcher)
        await asyncio.sleep(0)  # with a large fleet, that and the rest each take milliseconds
        own = [f"{one.subject} {text}" for one in self.warnings for text in one.values()]
        return {
            "backends": list(map(self._rank, self.fleet.ranks)),
            "renderers": list(map(self._render_server, self.fleet.render_servers.values())),
            "warnings": [*own, *self.discovery.warnings],
            "queued_requests": self.dispatcher.held,
            "scaling": [
                {
                    "model": pool.model,
                    "role": pool.role,
                    "engines": len(pool.loss_s),
                    "engines_needed": round(pool.engines_needed, 2),
                    "cheapest_to_lose": min(pool.loss_s, key=pool.loss_s.__getitem__),
                }
                for pool in every
            ],
            "totals": _totals(BackendStats.sum_of(self.stats.backends.values()), self.fleet.ranks),
            "decisions_need_key": tenant == "",
            "decisions": [
                {
                    "request_id": trace.id,
                    "route": trace.route,
                    "age_s": round(time.monotonic() - decision.ended_at, 3),
                    **decision.fields(),
                    **({} if decision.is_predicted else {"predicted_tokens": None}),
                }
                for trace in reversed(self.stats.recent)
                if tenant in (None, trace.tenant)
                for decision in reversed(trace.decisions)
            ],
        }

    def insight(self, tenant: str | None) -> Any:
        """Without a tenant it is the operator's view, as `/metrics` is."""
        return msgspec.to_builtins(self.recorder.report(tenant or None))

    def _render_server(self, server: Backend) -> Json:
        lanes = self.renderers.state_of(server)
        return {
            "url": server.url,
            "healthy": server.usable and not lanes.text.breaker.is_open,
            "in_flight": lanes.text.load + lanes.media.load,
            "warnings": list(server.warnings.values()),
        }

    def _rank(self, rank: Rank) -> Json:
        backend = rank.backend
        cache = max(rank.cache, rank.content_cache, key=lambda one: one.table.blocks)
        return {
            "url": backend.url,
            "rank": rank.number,
            "role": backend.role,
            "healthy": rank.is_up,
            "draining": bool(backend.drains),
            "pull_sources": len(rank.sources),
            "engine_name": backend.engine.NAME,
            "version": backend.identity.version,
            "models": backend.model_names,
            "events": rank.stream.state,
            "levels": backend.levels,
            "block_size": cache.geometry.block_tokens,
            "blocks": cache.table.blocks,
            "capacity_blocks": rank.cache.capacity_blocks if rank.tells_capacity else None,
            "in_flight": rank.in_flight,
            "queued_tokens": rank.queued_tokens,
            "engine": _gauges(rank) if rank.report else None,
            "totals": _totals(self.stats.backends[backend.url], backend.ranks.values()),
            "warnings": list(backend.warnings.values()),
        }


def _gauges(rank: Rank) -> dict[str, float]:
    figures = rank.figures
    return {"running": figures.running, "waiting": figures.waiting, "kv_usage": figures.kv_usage}


def _totals(total: BackendStats, ranks: Collection[Rank]) -> Json:
    return {
        "served": {name: total.served[name] for name in _SUMS},
        "verified": {name: total.verified[name] for name in (*_SUMS, "actual_cached_tokens")},
        "engines": {name: sum([rank.counted[name] for rank in ranks]) for name in _COUNTED},
        "exact_checked": total.checked["exact"],
        "exact_matched": total.matched["exact"],
        "mismatches": dict(total.mismatches),
    }


def describe_choice(chosen: Offer, offers: Sequence[Offer], render_failure: str | None) -> Json:
    return {
        "prompt_tokens": None if chosen.prompt.layout.is_content else chosen.prompt.total_tokens,
        "chosen": cast(Rank, chosen.target).backend.url,
        "render_failure": render_failure,
        "backends": [
            {
                "url": (rank := cast(Rank, offer.target)).backend.url,
                "rank": rank.number,
                "cached_tokens": offer.hit.tokens,
                "offloaded_tokens": offer.hit.cpu_tokens + offer.hit.storage_tokens,
                "pulled_tokens": offer.hit.pulled_tokens,
                "source": cast(Rank, offer.source).backend.url if offer.source else None,
                "in_flight": rank.in_flight,
                "cost": round(sum(offer.terms.values()), 6),
                "terms": {name: round(value, 6) for name, value in offer.terms.items()},
            }
            for offer in offers
        ],
    }
