"""The long-lived parts that every request uses."""

from dataclasses import dataclass

import aiohttp

from router.admin.stats import Stats
from router.fleet.fleet import Fleet
from router.policy.dispatcher import Dispatcher
from router.proxy.binder import Binder
from router.proxy.callers import Callers
from router.proxy.owners import Owners
from router.proxy.reader import Reader
from router.render.planner import Planner
from router.settings import Settings


@dataclass(frozen=True, slots=True)
class Parts:
    settings: Settings
    session: aiohttp.ClientSession
    reply_timeout: aiohttp.ClientTimeout
    stats: Stats
    callers: Callers
    reader: Reader
    fleet: Fleet
    planner: Planner
    dispatcher: Dispatcher
    binder: Binder
    owners: Owners
