"""Finds the backend that holds a stored response. Any replica can, since it asks the engines."""

import asyncio
import contextlib
import re
from collections.abc import Mapping
from urllib.parse import quote

import msgspec
from cachetools import LRUCache

from router.engines.base import is_server_error
from router.fleet.backend import Backend
from router.fleet.fleet import Fleet
from router.fleet.monitor import PROBE_TIMEOUT_S
from router.protocol.errors import ApiError
from router.upstream import Upstream

MAX_REMEMBERED = 50_000
# A search in vain lasts so long, so that polling for a wrong id cannot flood the engines.
MISS_S_PER_BACKEND = 0.005
# A client may choose any id, and name it in a body. These stay one path segment when quoted.
_CAN_ASK_FOR = re.compile(r"(?!(?:\.\.?|render)\Z)[^/\\]{1,325}").fullmatch
_ID_IN_REPLY = re.compile(rb'"id":\s*("(?:[^"\\]|\\.)+")')


class StoredResponses:
    def __init__(self, fleet: Fleet, upstream: Upstream) -> None:
        self._fleet = fleet
        self._upstream = upstream
        # By a hash of the caller too, since a client may choose its response's id.
        self._urls: LRUCache[int, str] = LRUCache(MAX_REMEMBERED)
        self._searches: dict[int, asyncio.Task[Backend | ApiError | None]] = {}

    def note(self, scope: int, first_piece: bytes, url: str) -> None:
        if found := _ID_IN_REPLY.search(first_piece, 0, 1024):
            with contextlib.suppress(ValueError):
                self._urls[hash((scope, msgspec.json.decode(found[1])))] = url

    async def find(
        self, scope: int, response_id: str, headers: Mapping[str, str]
    ) -> Backend | None:
        """None if no backend has it, so that any may say so. Raises ApiError."""
        backends, key = self._fleet.backends, hash((scope, response_id))
        if (owner := backends.get(self._urls.get(key, ""))) or not _CAN_ASK_FOR(response_id):
            return owner
        if key not in self._searches:
            path = f"/v1/responses/{quote(response_id)}"
            self._searches[key] = asyncio.create_task(self._search(key, path, headers))
            self._searches[key].add_done_callback(lambda _: self._searches.pop(key))
        if isinstance(found := await asyncio.shield(self._searches[key]), ApiError):
            raise ApiError(*found.args)
        return found

    async def _search(
        self, key: int, path: str, headers: Mapping[str, str]
    ) -> Backend | ApiError | None:
        backends = self._fleet.backends
        credentials = {name: headers[name] for name in ("Authorization",) if name in headers}
        asking = [
            asyncio.create_task(self._ask(one, path, credentials)) for one in backends.values()
        ]
        try:
            for answer in asyncio.as_completed(asking):
                backend, status = await answer
                if status == 200:
                    self._urls[key] = backend.url
                    return backend
        finally:
            for task in asking:
                task.cancel()
        await asyncio.sleep(MISS_S_PER_BACKEND * len(backends))
        if any(is_server_error(task.result()[1]) for task in asking):
            message = "No available backend has this response, and some backends do not answer."
            return ApiError(503, "unknown_response", message)
        return None

    async def _ask(
        self, backend: Backend, path: str, headers: Mapping[str, str]
    ) -> tuple[Backend, int]:
        if backend.healthy:
            with contextlib.suppress(OSError):
                send = self._upstream.send
                reply = await send(backend.url, "GET", path, headers, silence_s=PROBE_TIMEOUT_S)
                reply.release()
                return backend, reply.status
        return backend, 503
