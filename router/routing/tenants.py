"""Who is calling, and which headers go on to the engine in their name."""

import functools
import hashlib
import re
import secrets
from collections.abc import Mapping

from multidict import CIMultiDict, istr

from router.engines.identity import RANK_HEADERS, STEERING_HEADERS
from router.fleet.backend import Backend
from router.fleet.fleet import Fleet
from router.protocol.apis import FORM_PASS_THROUGH, JSON_PASS_THROUGH, REALTIME, TOKENIZING
from router.protocol.errors import ApiError
from router.protocol.isolation import UNSALTED
from router.protocol.request import Caller
from router.routing.job import Sender, Tenant
from router.routing.keys import KEY_HEADERS, Keys
from router.settings import Settings, TenantSettings
from router.upstream import drop, end_to_end

_OTHER_INFERENCE = {*JSON_PASS_THROUGH, *FORM_PASS_THROUGH, REALTIME} - {*TOKENIZING}
_NOT_FORWARDED = [*map(istr, ("Host", "Content-Length", "Expect", *RANK_HEADERS))]
_STEERS = re.compile("|".join(map(re.escape, STEERING_HEADERS)), re.IGNORECASE).match
# Engines ask for no key on any other route, such as /tokenize or /score.
_GUARDED_ROUTES = ("/v1", "/v2", "/cohere")
_OF_NO_KEY = hashlib.sha256().digest()


class Tenants:
    def __init__(self, settings: Settings, fleet: Fleet, keys: Keys) -> None:
        self._fleet = fleet
        self._keys = keys
        self._backend_headers = settings.backend_headers
        self._may_steer = settings.allow_engine_fields
        self._secret = secrets.token_bytes(32)
        self._by_key = functools.lru_cache(1024)(self._anonymous)
        # By digest, so that the time of a look-up says nothing of the keys.
        self._tenants = {
            _fingerprint(tenant.api_key.get_secret_value()): Tenant(
                name,
                tenant.priority if len(settings.tenants) > 1 else None,
                self._as_caller(name, tenant),
            )
            for name, tenant in settings.tenants.items()
        }
        self._cache_groups = {tenant.caller.cache_group for tenant in self._tenants.values()}

    def _as_caller(self, name: str, tenant: TenantSettings) -> Caller:
        # A group is never a tenant that happens to have its name.
        owner = f"tenant {name}"
        group = f"group {tenant.cache_group}" if tenant.cache_group else owner
        return Caller(self._scope(group), group, self._may_steer, cache_group=group, owner=owner)

    def _anonymous(self, fingerprint: bytes, is_checked: bool) -> Tenant:
        """The engines judge its credentials, so what one key has rendered is no use to another."""
        name = f"key {fingerprint.hex()}"
        own = name if is_checked else None
        return Tenant("", None, Caller(self._scope(name), own, self._may_steer, owner=own))

    def _scope(self, name: str) -> int:
        text = name.encode(errors="backslashreplace")
        return int.from_bytes(hashlib.blake2b(text, key=self._secret, digest_size=16).digest())

    def identify(self, headers: Mapping[str, str]) -> Tenant:
        """Raises ApiError."""
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        keys = (
            token.strip() if scheme.lower() == "bearer" else "",
            headers.get("x-api-key", "").strip(),
        )
        if not self._tenants:
            return self._by_key(_fingerprint(keys[0] or keys[1]), bool(self._fleet.keyed))
        for key in filter(None, keys):
            if tenant := self._tenants.get(_fingerprint(key)):
                return tenant
        message = "Send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise ApiError(401, "unauthorized", message).with_header("WWW-Authenticate", "Bearer")

    async def admit(self, path: str, received: CIMultiDict[str]) -> Sender:
        """Before any work is done for the caller. Takes over `received`. Raises ApiError."""
        sender = Sender(self.identify(received), end_to_end(received))
        if path in UNSALTED and len(self._cache_groups) > 1:
            message = f"Engines cannot keep tenants' caches apart on {path}. Use {UNSALTED[path]}."
            raise ApiError(403, "no_route", message)
        sender.needs_salt = len(self._cache_groups) > 1 and path in _OTHER_INFERENCE
        drop(received, (*_NOT_FORWARDED, *KEY_HEADERS) if self._tenants else _NOT_FORWARDED)
        if not self._may_steer:
            drop(received, [*filter(_STEERS, received)])
        if self._backend_headers:
            received.update(self._backend_headers)
        if self._fleet.keyed and path.startswith(_GUARDED_ROUTES):
            await self.prove(sender, None)
        return sender

    async def prove(self, sender: Sender, model: str | None) -> None:
        """Notes which of the model's backends refuse its key. Raises ApiError if all do."""
        serving = [one for one in self._fleet.serving(model) if one.usable]
        backends = serving or list(self._fleet.backends.values())
        sender.refused_by |= await self._keys.prove(sender.headers, backends)

    async def accepting(self, sender: Sender) -> list[Backend]:
        """Those that are known to take its key, or to need none. Raises ApiError."""
        await self.prove(sender, None)  # at first, a new key may be put to only a sample
        return self._keys.accepting(sender.headers, self._fleet.backends.values())


def _fingerprint(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest() if key else _OF_NO_KEY
