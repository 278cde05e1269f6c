"""Asks engines whether they take a caller's key, before the router does any work for it."""

import asyncio
import hashlib
import math
import random
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from cachetools import LRUCache

from router.fleet.backend import Backend
from router.fleet.monitor import PROBE_TIMEOUT_S
from router.protocol.errors import ApiError, RelayedError
from router.tasks import cancel_all
from router.upstream import Upstream

KEY_HEADERS = ("Authorization", "x-api-key")
# An accepted key is asked about again in the background, so that steady callers never wait.
RECHECK_S, ACCEPTED_S, REFUSED_S = 10.0, 60.0, 2.0
# Once one engine has accepted a key, a slow one holds the request for no longer than this.
STRAGGLER_S = 0.25
MAX_VERDICTS = 65_536
CHECKS_AT_ONCE, MAX_CHECKS = 64, 16_384
# Keys that no engine has accepted get a whole large fleet asked only so often, and else a sample.
_SAMPLE, _SECONDS_PER_CHECK = 4, 0.01
_MAX_REFUSAL_BYTES = 1024


@dataclass(slots=True)
class _Verdict:
    """What one engine last said of one key."""

    status: int = 0  # 0 if it would not say
    reply: bytes = b""
    at: float = -math.inf
    check: asyncio.Task[None] | None = None

    def accepts(self, now: float) -> bool:
        return self.status == 200 and now - self.at < ACCEPTED_S

    def is_due(self, now: float) -> bool:
        return not self.check and now - self.at >= (RECHECK_S if self.status == 200 else REFUSED_S)


class Keys:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._verdicts: LRUCache[tuple[bytes, str], _Verdict] = LRUCache(MAX_VERDICTS)
        self._checks: set[asyncio.Task[None]] = set()
        self._turns = asyncio.Semaphore(CHECKS_AT_ONCE)
        self._sweep_at = 0.0

    async def close(self) -> None:
        await cancel_all(self._checks)

    async def prove(
        self, headers: Mapping[str, str], backends: Collection[Backend]
    ) -> set[Backend]:
        """Those that refuse the key. Raises ApiError unless one takes the caller."""
        keyed = [backend for backend in backends if backend.identity.needs_key]
        if not keyed:
            return set()
        credentials, digest = _credentials(headers)
        verdicts = {one: self._verdicts.setdefault((digest, one.url), _Verdict()) for one in keyed}

        def is_welcome() -> bool:
            now = time.monotonic()
            return len(keyed) < len(backends) or any(one.accepts(now) for one in verdicts.values())

        self._start_checks(verdicts, credentials)
        now = time.monotonic()
        # An engine that has been asked before is waited for only if no other takes the caller.
        waiting = {
            one.check
            for one in verdicts.values()
            if one.check and not one.accepts(now) and (one.at < 0 or not is_welcome())
        }
        while waiting and not is_welcome():
            _, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        if waiting:
            await asyncio.wait(waiting, timeout=STRAGGLER_S)
        refusals = {by: one for by, one in verdicts.items() if one.status in (401, 403)}
        if is_welcome():
            return set(refusals)
        for refusal in refusals.values():
            message = "The backends do not accept this API key."
            raise RelayedError(refusal.status, "unauthorized", message, refusal.reply)
        error = ApiError(503, "no_backend", "No backend could be asked about this API key.")
        raise error.with_header("Retry-After", 1)

    def accepting(self, headers: Mapping[str, str], backends: Collection[Backend]) -> list[Backend]:
        (_, digest), now = _credentials(headers), time.monotonic()
        return [
            one
            for one in backends
            if not one.identity.needs_key
            or self._verdicts.get((digest, one.url), _Verdict()).accepts(now)
        ]

    def _start_checks(self, verdicts: dict[Backend, _Verdict], credentials: dict[str, str]) -> None:
        now = time.monotonic()
        due = [backend for backend, verdict in verdicts.items() if verdict.is_due(now)]
        is_known = any(verdict.accepts(now) for verdict in verdicts.values())
        if not is_known and len(self._checks) >= MAX_CHECKS:
            return
        if not is_known and len(due) > _SAMPLE:
            if now < self._sweep_at:
                due = random.sample(due, _SAMPLE)
            else:
                self._sweep_at = now + _SECONDS_PER_CHECK * len(due)
        for backend in due:
            verdict = verdicts[backend]
            verdict.check = asyncio.create_task(self._check(verdict, backend, credentials))
            self._checks.add(verdict.check)
            verdict.check.add_done_callback(self._checks.discard)

    async def _check(self, verdict: _Verdict, backend: Backend, headers: dict[str, str]) -> None:
        try:
            fetch = self._upstream.fetch
            async with self._turns:
                status, reply = await fetch(backend.url, "/v1/models", headers, (), PROBE_TIMEOUT_S)
        except OSError:
            status, reply = 0, b""
        if status == 200:
            backend.authorization = headers.get("Authorization")
            backend.set_keyed_listing(reply)
        is_json = reply.startswith(b"{") and len(reply) <= _MAX_REFUSAL_BYTES
        if verdict.status != 200 or status in (401, 403):  # a failure takes no key away
            verdict.status, verdict.reply = status, reply if is_json and status != 200 else b""
        verdict.at, verdict.check = time.monotonic(), None


def _credentials(headers: Mapping[str, str]) -> tuple[dict[str, str], bytes]:
    """And their digest."""
    credentials = {name: headers[name] for name in KEY_HEADERS if name in headers}
    return credentials, hashlib.sha256(ascii(credentials).encode()).digest()
