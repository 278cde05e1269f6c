"""The servers that a router with these settings would use."""

import asyncio

from router.discovery import DiscoveryError, discover_once
from router.doctor.servers import Visit
from router.settings import BackendSettings

_SUBJECT = "discovery"


async def find_servers(visit: Visit) -> list[BackendSettings]:
    """As in the router, a configured entry beats a discovered one, and a URL may also render."""
    settings = visit.settings
    renderers = [BackendSettings(url=url, role="render") for url in settings.render.urls]
    found = await _discover(visit) if settings.discovery.is_on else []
    listed = (*(found or ()), *settings.backends, *renderers)
    servers = list({(one.url, one.role == "render"): one for one in listed}.values())
    if found is not None and all(one.role in ("encode", "render") for one in servers):
        cure = "Check what it names. In Kubernetes, only pods that are Ready count."
        visit.report.fail("discovery", _SUBJECT, "finds no backend that generates", cure)
    elif found:
        count = len({one.url for one in found})
        visit.report.ok("discovery", _SUBJECT, f"finds {count} server{'s' * (count > 1)}")
    return servers


async def _discover(visit: Visit) -> list[BackendSettings] | None:
    timeout_s = visit.patience.request_s
    try:
        return await asyncio.wait_for(discover_once(visit.settings), timeout_s)
    except DiscoveryError as error:
        problem = f"fails: {error}"
    except TimeoutError:
        problem = f"gives no answer within {timeout_s:g} s"
    cure = "Mend that source. Until then, only the configured servers are checked."
    visit.report.fail("discovery", _SUBJECT, problem, cure)
    return None
