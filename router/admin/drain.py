"""`POST /drain` and `DELETE /drain`."""

import hmac
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any

import msgspec
from yarl import URL

from router.engines.base import decode_page
from router.fleet.backend import Backend
from router.fleet.drain import Drains
from router.fleet.fleet import Fleet
from router.protocol.errors import ApiError
from router.settings import Settings, server_url

_EXAMPLE = '{"url": "http://10.0.0.5:8000"}'


class _Order(msgspec.Struct):
    url: str


@dataclass(frozen=True, slots=True)
class DrainRoute:
    fleet: Fleet
    drains: Drains
    settings: Settings

    async def answer(
        self, method: str, body: bytes, peer: str | None, authorization: str
    ) -> dict[str, Any]:
        """Raises ApiError."""
        url = _url_in(body)
        self._check_caller(url, peer, authorization)
        backend = self._find(url)
        backend.set_drain("asked", method == "POST")
        if method == "DELETE":
            return {"url": backend.url, "draining": bool(backend.drains)}
        if (left := await self.drains.wait(backend)) is None:
            raise ApiError(409, "bad_field", f"{url} is back in service. Do not stop it.")
        return {"url": backend.url, "draining": True, **left._asdict()}

    def _find(self, url: URL) -> Backend:
        for backend in self.fleet.backends.values():
            if URL(backend.url) == url:
                return backend
        known = ", ".join(list(self.fleet.backends)[:8]) or "none"
        message = f"{url} is not among this router's backends, such as: {known}."
        raise ApiError(404, "no_backend", message, "url")

    def _check_caller(self, url: URL, peer: str | None, authorization: str) -> None:
        """With tenants, not all who reach the port are the operator."""
        if not self.settings.tenants:
            return
        if peer and (peer == url.host or ip_address(peer).is_loopback):
            return
        own = self.settings.backend_headers.get("Authorization")
        if not (own and hmac.compare_digest(own.encode(), authorization.encode(errors="replace"))):
            message = "Drain from the router's host or the engine's, or send the backend_api_key."
            raise ApiError(403, "unauthorized", message)


def _url_in(body: bytes) -> URL:
    order = decode_page(body.removeprefix(b"\xef\xbb\xbf"), _Order)
    if order is None:
        raise ApiError(400, "not_json", f"The body must be JSON such as {_EXAMPLE}.", "url")
    try:
        return URL(server_url(order.url))
    except ValueError as error:
        raise ApiError(400, "bad_field", f"`url` {error}.", "url") from None
