"""One engine, or one data-parallel rank of it, as the policy sees it."""

from collections.abc import Hashable
from dataclasses import dataclass

from router.cache.backend import BackendCache

# How often an engine's metrics are read while the fleet has work.
REPORT_INTERVAL_S = 0.25


@dataclass(frozen=True, slots=True)
class EngineReport:
    """From the engine's metrics, which also show other routers' traffic."""

    running: int
    waiting: int
    kv_usage: float


@dataclass(slots=True, eq=False)
class Target:
    cache: BackendCache
    group: Hashable = None  # targets of one group make the same layout of a request
    available: bool = True
    in_flight: int = 0
    queued_tokens: int = 0  # uncached tokens of the requests that have no first token yet
    report: EngineReport | None = None
