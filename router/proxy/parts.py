"""The long-lived parts that every request uses."""

from dataclasses import dataclass
from typing import Any

import aiohttp

from router.admin.journal import Journal
from router.admin.stats import Stats
from router.cache.index import CacheIndex
from router.fleet.fleet import Fleet
from router.fleet.notices import Notices
from router.fleet.upstream import Upstream
from router.policy.dispatcher import Dispatcher
from router.proxy.binder import Binder
from router.proxy.callers import Callers
from router.proxy.gallery import Gallery, Recent
from router.proxy.owners import Owners
from router.proxy.reader import Reader
from router.proxy.roster import Roster
from router.render.planner import Planner
from router.settings import Settings


@dataclass(frozen=True, slots=True, kw_only=True)
class Parts:
    settings: Settings
    stats: Stats
    journal: Journal
    notices: Notices
    session: aiohttp.ClientSession
    upstream: Upstream
    callers: Callers
    reader: Reader
    gallery: Gallery | None
    fleet: Fleet
    roster: Roster
    planner: Planner
    index: CacheIndex
    dispatcher: Dispatcher
    binder: Binder
    owners: Owners
    encoded: Recent[tuple[str, dict[str, Any]]]  # what encoders said of each item, by its name
