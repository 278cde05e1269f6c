"""Who is calling, and which headers go on to the engine in their name."""

import hashlib
import secrets
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy

from router.fleet.fleet import Fleet
from router.protocol.errors import ApiError
from router.protocol.request import Caller
from router.proxy.keys import KEY_HEADERS, Keys
from router.settings import Settings, TenantSettings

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
# vLLM asks for no key on any other route, such as /tokenize or /score.
_GUARDED_ROUTES = ("/v1", "/v2")


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str
    priority: int | None  # None leaves it to each request
    caller: Caller


class Callers:
    def __init__(self, settings: Settings, fleet: Fleet, session: aiohttp.ClientSession) -> None:
        self._fleet = fleet
        self._keys = Keys(session)
        key = settings.backend_api_key
        self._backend_authorization = f"Bearer {key.get_secret_value()}" if key else None
        self._may_steer = settings.allow_engine_fields
        self._secret = secrets.token_bytes(32)
        # By digest, so that the time of a look-up says nothing of the keys.
        self._tenants = {
            _fingerprint(tenant.api_key.get_secret_value()): Tenant(
                name,
                tenant.priority if len(settings.tenants) > 1 else None,
                self._as_caller(name, tenant),
            )
            for name, tenant in settings.tenants.items()
        }

    async def close(self) -> None:
        await self._keys.close()

    def _as_caller(self, name: str, tenant: TenantSettings) -> Caller:
        # A group is never a tenant that happens to have its name.
        owner = f"tenant {name}"
        group = f"group {tenant.cache_group}" if tenant.cache_group else owner
        return Caller(self._scope(group), group, self._may_steer, cache_group=group, owner=owner)

    def _scope(self, name: str) -> int:
        text = name.encode(errors="backslashreplace")
        return int.from_bytes(hashlib.blake2b(text, key=self._secret, digest_size=16).digest())

    def admit(self, request: web.BaseRequest) -> Tenant:
        """Raises ApiError."""
        if not self._tenants:
            return self._anonymous(request)
        for key in _keys_of(request):
            if key and (tenant := self._tenants.get(_fingerprint(key))):
                return tenant
        message = "Send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise ApiError(401, "unauthorized", message).with_header("WWW-Authenticate", "Bearer")

    def _anonymous(self, request: web.BaseRequest) -> Tenant:
        """The engines judge its credentials, so what one key has rendered is no use to another."""
        token, other = _keys_of(request)
        name = f"key {_fingerprint(token or other).hex()}"
        are_checked = any(one.identity.needs_key for one in self._fleet.backends.values())
        own = name if are_checked else None
        return Tenant("", None, Caller(self._scope(name), own, self._may_steer, owner=own))

    async def prove(self, path: str, headers: CIMultiDict[str], model: str | None) -> set[str]:
        """The URLs of the model's backends that refuse these onward headers.

        Raises ApiError if all of them do.
        """
        if not path.startswith(_GUARDED_ROUTES):
            return set()
        parts = self._fleet.route(model).groups.values()
        serving = [one for part in parts for one in part.backends]
        return await self._keys.prove(headers, serving or self._fleet.backends.values())

    def onward_headers(self, request: web.BaseRequest) -> CIMultiDict[str]:
        headers = end_to_end(request.headers)
        for name in _NOT_FORWARDED:
            headers.popall(name, None)
        if self._tenants or self._backend_authorization:
            for name in KEY_HEADERS:
                headers.popall(name, None)
        if self._backend_authorization:
            headers["Authorization"] = self._backend_authorization
        return headers


def end_to_end(received: CIMultiDict[str] | CIMultiDictProxy[str]) -> CIMultiDict[str]:
    headers = received.copy()
    for named in headers.getall("Connection", ()):
        for name in named.split(","):
            headers.popall(name.strip(), None)
    for name in _HOP_BY_HOP:
        if name in headers:
            del headers[name]
    return headers


def _keys_of(request: web.BaseRequest) -> tuple[str, str]:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    bearer = token if scheme.lower() == "bearer" else ""
    return bearer.strip(), request.headers.get("x-api-key", "").strip()


def _fingerprint(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
