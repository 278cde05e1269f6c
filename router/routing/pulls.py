"""Watches the requests that name a source, and calls back those that wait for it in vain."""

import time
from collections import Counter

from router.fleet.pulls import Pairs
from router.routing.job import Fault
from router.routing.plan import Plan

OUTCOMES = ("done", "missed", "stalled", "failed")
STALL_FACTOR = 3.0  # times the expected wait for the first token, on top of the patience


class PullWatch:
    def __init__(self, pairs: Pairs, counts: Counter[str], patience_s: float) -> None:
        self._pairs = pairs
        self._counts = counts
        self._patience_s = patience_s
        self._due_at: dict[Plan, float] = {}

    def add(self, plan: Plan) -> None:
        wait_s = self._patience_s + STALL_FACTOR * plan.booking.first_token_s
        self._due_at[plan] = time.monotonic() + wait_s

    def advance(self) -> None:
        now = time.monotonic()
        for plan, due_at in list(self._due_at.items()):
            if not plan.is_open:
                self._judge(plan)
                del self._due_at[plan]
            elif now >= due_at and not plan.status and _waits_for_source(plan):
                assert plan.source
                self._counts["stalled"] += 1
                self._pairs.note_stall(plan.rank, plan.source)
                if plan.job.may_repeat:  # else the engine gives up by itself, and computes
                    plan.interrupt(Fault(plan.rank, "pull", "its pull stalled"))
                del self._due_at[plan]

    def _judge(self, plan: Plan) -> None:
        assert plan.source
        if plan.outcome == "backend_error" or plan.mismatch == "pull":
            self._counts["missed" if plan.mismatch else "failed"] += 1
            self._pairs.distrust(plan.rank, plan.source)
        elif plan.status == 200:
            self._counts["done"] += 1
            self._counts["tokens"] += plan.booking.forecast.hit.pulled_tokens
            self._pairs.note_pulled(plan.rank, plan.source)


def _waits_for_source(plan: Plan) -> bool:
    """Else it waits in the engine's queue, or is a reply that comes whole."""
    cache, forecast = plan.rank.cache, plan.booking.forecast
    if plan.rank.figures.deferred == 0:
        return False
    blocks = (forecast.hit.tokens - 1) // cache.geometry.block_tokens
    return not cache.is_announced(forecast.prompt.layout, blocks)
