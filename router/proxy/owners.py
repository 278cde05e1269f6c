"""Finds the backend that holds a stored response. Any replica can, since it asks the engines."""

import asyncio
import contextlib
import re
from collections.abc import Mapping
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from router.fleet.backend import PROBE_TIMEOUT_S, Backend
from router.fleet.client import NETWORK_ERRORS
from router.fleet.fleet import Fleet
from router.protocol.errors import ApiError

MAX_REMEMBERED = 100_000
# Nothing that could make a path mean another route.
RESPONSE_ID = r"(?!render(?:/|$))[A-Za-z0-9_][A-Za-z0-9_.:-]{0,299}"
# A client may choose any id, and name it in a body. These stay one path segment when quoted.
_CAN_ASK_FOR = re.compile(r"(?!(?:\.\.?|render)\Z)[^/\\]{1,325}").fullmatch
_ID_IN_REPLY = re.compile(rb'"id":\s*("(?:[^"\\]|\\.)+")')


class Owners:
    def __init__(self, fleet: Fleet, session: aiohttp.ClientSession) -> None:
        self._fleet = fleet
        self._session = session
        # By caller too, since a client may choose its response's id.
        # Hashes in two generations take a quarter of the memory of ids in order of age.
        self._recent: dict[int, str] = {}
        self._earlier: dict[int, str] = {}

    def note(self, scope: int, first_piece: bytes, url: str) -> None:
        if found := _ID_IN_REPLY.search(first_piece, 0, 1024):
            with contextlib.suppress(ValueError):
                self._remember((scope, msgspec.json.decode(found[1])), url)

    def _remember(self, key: tuple[int, str], url: str) -> None:
        if 2 * len(self._recent) >= MAX_REMEMBERED:
            self._earlier, self._recent = self._recent, {}
        self._recent[hash(key)] = url

    async def find(
        self, scope: int, response_id: str, headers: Mapping[str, str]
    ) -> Backend | None:
        """None if no backend has it, so that any may say so. Raises ApiError."""
        backends, key = self._fleet.backends, hash((scope, response_id))
        if owner := backends.get(self._recent.get(key) or self._earlier.get(key, "")):
            return owner
        if not _CAN_ASK_FOR(response_id):
            return None
        credentials = {name: headers[name] for name in ("Authorization",) if name in headers}
        asking = {
            asyncio.create_task(self._has(backend, response_id, credentials)): backend
            for backend in backends.values()
        }
        unanswered = False
        try:
            while asking:
                done, _ = await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    backend = asking.pop(task)
                    if task.result():
                        self._remember((scope, response_id), backend.url)
                        return backend
                    unanswered |= task.result() is None
        finally:
            for task in asking:
                task.cancel()
        if unanswered:
            message = "No available backend has this response, and some backends do not answer."
            raise ApiError(503, "unknown_response", message)
        return None

    async def _has(
        self, backend: Backend, response_id: str, headers: Mapping[str, str]
    ) -> bool | None:
        """None if it cannot say."""
        if not backend.healthy:
            return None
        url = URL(f"{backend.url}/v1/responses/{quote(response_id)}", encoded=True)
        try:
            async with (
                asyncio.timeout(PROBE_TIMEOUT_S),
                self._session.get(url, headers=headers, allow_redirects=False) as reply,
            ):
                return reply.status == 200 if reply.status < 500 else None
        except NETWORK_ERRORS:
            return None
