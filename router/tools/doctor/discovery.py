"""The servers that a router with these settings would use."""

import asyncio

from yarl import URL

from router.fleet.discovery import DiscoveryError, discover_once
from router.fleet.discovery.dns import resolve
from router.settings import BackendSettings, DiscoverySettings
from router.tools.doctor.servers import Visit

_SUBJECT = "discovery"


async def find_servers(visit: Visit) -> list[BackendSettings]:
    """As in the router, a configured entry beats a discovered one, and a URL may also render."""
    settings = visit.settings
    renderers = [BackendSettings(url=url, role="render") for url in settings.render.urls]
    answers = await asyncio.gather(*(_discover(visit, one) for one in _apart(settings.discovery)))
    found = [server for answer in answers for server in answer or ()]
    listed = (*found, *settings.backends, *renderers)
    servers = list({(one.url, one.role == "render"): one for one in listed}.values())
    if None not in answers and all(one.role in ("encode", "render") for one in servers):
        cure = "Check what it names. In Kubernetes, only pods that are Ready count."
        visit.report.fail("discovery", _SUBJECT, "finds no backend that generates", cure)
    elif found:
        count = len({one.url for one in found})
        visit.report.ok("discovery", _SUBJECT, f"finds {count} server{'s' * (count > 1)}")
    await _report_aliases(visit, [one.url for one in servers if one.role != "render"])
    return servers


async def _report_aliases(visit: Visit, urls: list[str]) -> None:
    """A name and a discovered address may be one engine, which the router would take for two."""
    first_at: dict[tuple[str, int | None, str], str] = {}
    for url, addresses in zip(urls, await asyncio.gather(*map(_addresses, urls)), strict=True):
        for address in addresses:
            first = first_at.setdefault((address, URL(url).port, URL(url).path), url)
            if first != url:
                problem = f"has the address of {first}, so one cache may be taken for two"
                visit.report.warn("settings", url, problem, "Name each engine once.")


async def _addresses(url: str) -> list[str]:
    try:
        return await resolve(URL(url).raw_host or "")
    except (OSError, UnicodeError):
        return []  # the check of its reach says so


def _apart(wanted: DiscoverySettings) -> list[DiscoverySettings]:
    """One for each source, weakest first, so that a failure costs only its own servers."""
    sources = [DiscoverySettings(dns=[entry]) for entry in wanted.dns]
    sources.append(DiscoverySettings(kubernetes=wanted.kubernetes))
    sources.append(DiscoverySettings(file=wanted.file))
    return [source for source in sources if source.is_on]


async def _discover(visit: Visit, source: DiscoverySettings) -> list[BackendSettings] | None:
    timeout_s = visit.patience.request_s
    settings = visit.settings.model_copy(update={"discovery": source})
    try:
        return await asyncio.wait_for(discover_once(settings), timeout_s)
    except DiscoveryError as error:
        problem = f"fails: {error}"
    except TimeoutError:
        problem = f"gives no answer within {timeout_s:g} s"
    cure = "Mend that source. Until then, its servers are not checked."
    visit.report.fail("discovery", _SUBJECT, problem, cure)
    return None
