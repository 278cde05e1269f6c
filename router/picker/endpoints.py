"""Backends as a gateway knows them: by IP address and port."""

import functools
import ipaddress

from yarl import URL

from router.fleet.backend import Backend


@functools.lru_cache(16384)
def endpoint_of(url: str) -> str:
    """Empty for a URL with a host name or a path."""
    parsed = URL(url)
    try:
        ipaddress.ip_address(parsed.host or "")
    except ValueError:
        return ""
    return "" if parsed.path.strip("/") else f"{parsed.host_subcomponent}:{parsed.port}"


def why_unfit(backend: Backend) -> str | None:
    """Why no gateway can use it, with the cure."""
    if backend.role != "combined":
        return (
            f"has the role {backend.role}, which cannot work through a gateway: a request whose "
            "stage fails must be sent again in another form. Serve it without --picker-port."
        )
    if not endpoint_of(backend.url):
        return "is no endpoint that a gateway takes. Give its IP address and port, and no path."
    return None


def is_eligible(subset: frozenset[str] | None, backend: Backend) -> bool:
    """An address alone in the subset stands for all its ports."""
    if why_unfit(backend):
        return False
    endpoint = endpoint_of(backend.url)
    return subset is None or endpoint in subset or endpoint.rpartition(":")[0].strip("[]") in subset
