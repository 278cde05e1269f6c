"""Keeps other sites' pages from using an operator's browser against the admin port."""

import re
from collections.abc import Collection
from ipaddress import ip_address

from router.client import Client
from router.protocol.errors import ApiError

# Nobody can register a name with these endings, or one with no dot, in the public DNS.
_PRIVATE_ENDINGS = (".localhost", ".local", ".internal", ".svc", ".localdomain", ".home.arpa")


def refuse_other_sites(request: Client, own_names: Collection[str]) -> None:
    """Raises ApiError."""
    headers = request.headers
    host = headers.get("Host", "").lower()
    name = re.sub(r":\d*$", "", host).strip("[]").removesuffix(".")
    # Prometheus and its kin may use any name. No browser asks for gzip alone, or lets a page do so.
    is_scraper = request.path == "/metrics" and headers.get("Accept-Encoding") == "gzip"
    if not (_is_private(name) or name in own_names or is_scraper):
        # A site can point its own name at this port, and its pages then count as ours.
        message = f"The admin port does not answer to the name {name[:100]}; add it to admin_names."
        raise ApiError(403, "cross_site", message)
    if site := headers.get("Sec-Fetch-Site"):
        follows_link = request.path == "/" and headers.get("Sec-Fetch-Dest") == "document"
        is_ours = site in ("same-origin", "none") or follows_link
    else:  # browsers send that only over HTTPS, and to loopback
        is_ours = headers.get("Origin", f"://{host}").partition("://")[2].lower() == host
    if not is_ours:
        raise ApiError(403, "cross_site", "The admin port does nothing for another site's page.")


def _is_private(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return "." not in name or name.endswith(_PRIVATE_ENDINGS)
    return True
