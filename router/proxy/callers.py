"""Who is calling, and which headers go on to the engine in their name."""

import hashlib
from dataclasses import dataclass

import aiohttp
import xxhash
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy

from router.fleet.fleet import Fleet
from router.protocol.errors import ApiError
from router.protocol.request import Caller
from router.settings import Settings

RANK_HEADER = "X-data-parallel-rank"
_HOP_BY_HOP = (
    "Connection",
    "Keep-Alive",
    "Transfer-Encoding",
    "TE",
    "Trailer",
    "Upgrade",
    "Proxy-Authorization",
    "Proxy-Connection",
)
_NOT_FORWARDED = ("Host", "Content-Length", "Expect", RANK_HEADER)


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str
    priority: int | None  # None leaves it to each request
    caller: Caller


class Callers:
    def __init__(self, settings: Settings, fleet: Fleet, session: aiohttp.ClientSession) -> None:
        self._fleet = fleet
        self._session = session
        key = settings.backend_api_key
        self._backend_authorization = f"Bearer {key.get_secret_value()}" if key else None
        self._may_steer = settings.allow_engine_fields
        self._anyone = Tenant("", None, Caller(0, None, self._may_steer))
        several = len(settings.tenants) > 1
        # By digest, so that the time of a look-up says nothing of the keys.
        self._tenants = {
            _fingerprint(tenant.api_key.get_secret_value()): Tenant(
                name,
                tenant.priority if several else None,
                Caller(number, name if several else None, self._may_steer),
            )
            for number, (name, tenant) in enumerate(settings.tenants.items(), 1)
        }

    def admit(self, request: web.BaseRequest) -> Tenant:
        """Raises ApiError."""
        if not self._tenants:
            return self._anonymous(request)
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        for key in (
            token if scheme.lower() == "bearer" else "",
            request.headers.get("x-api-key", ""),
        ):
            if key and (tenant := self._tenants.get(_fingerprint(key.strip()))):
                return tenant
        message = "Send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise ApiError(401, "unauthorized", message).with_header("WWW-Authenticate", "Bearer")

    def for_admin(self, request: web.BaseRequest) -> Tenant:
        """A tenant's key is optional there, and makes the request count as that tenant's."""
        try:
            return self.admit(request)
        except ApiError:
            return self._anyone

    def _anonymous(self, request: web.BaseRequest) -> Tenant:
        """The engines judge its credentials, so what one key has rendered is no use to another."""
        headers = request.headers
        if self._backend_authorization or not (
            "Authorization" in headers or "x-api-key" in headers
        ):
            return self._anyone
        keys = f"{headers.get('Authorization')}\n{headers.get('x-api-key')}"
        scope = xxhash.xxh3_64_intdigest(keys.encode(errors="surrogateescape"))
        return Tenant("", None, Caller(scope, None, self._may_steer))

    def onward_headers(self, request: web.BaseRequest) -> CIMultiDict[str]:
        headers = end_to_end(request.headers)
        for name in _NOT_FORWARDED:
            headers.popall(name, None)
        if self._tenants or self._backend_authorization:
            headers.popall("Authorization", None)
            headers.popall("x-api-key", None)
        if self._backend_authorization:
            headers["Authorization"] = self._backend_authorization
        return headers


def end_to_end(received: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    headers = received.copy()
    for named in headers.getall("Connection", ()):
        for name in named.split(","):
            headers.popall(name.strip(), None)
    for name in _HOP_BY_HOP:
        if name in headers:
            del headers[name]
    return headers


def _fingerprint(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
