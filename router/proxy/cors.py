"""Gives browsers the engines' CORS policy, by asking an engine and keeping its answers."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from typing import NamedTuple

from cachetools import LRUCache

from router.client import Client, Response
from router.fleet.fleet import Fleet
from router.protocol.apis import CHAT
from router.protocol.errors import ApiError
from router.tasks import cancel_all
from router.upstream import Upstream

FRESH_S = 10.0
ASK_TIMEOUT_S, TRIES = 1.0, 2
MAX_ANSWERS, MAX_ASKING = 256, 32
_METHOD = "Access-Control-Request-Method"
_ASKED = ("Origin", _METHOD, "Access-Control-Request-Headers")
_ASKED_IF_PRIVATE = "Access-Control-Request-Private-Network"
_ON_EVERY_REPLY = ("access-control-allow-origin", "access-control-allow-credentials", "vary")
_MAX_BODY_BYTES = 1024

Question = tuple[tuple[str, str], ...]


class _Answer(NamedTuple):
    status: int
    headers: dict[str, str]  # in lower case
    body: bytes
    at: float


def is_preflight(client: Client) -> bool:
    return client.method == "OPTIONS" and "Origin" in client.headers and _METHOD in client.headers


class Cors:
    def __init__(self, fleet: Fleet, upstream: Upstream) -> None:
        self._fleet = fleet
        self._upstream = upstream
        self._answers: LRUCache[Question, _Answer] = LRUCache(MAX_ANSWERS)
        self._asking: dict[Question, asyncio.Task[None]] = {}

    async def close(self) -> None:
        await cancel_all(list(self._asking.values()))

    async def preflight(self, headers: Mapping[str, str]) -> Response:
        """Raises ApiError."""
        names = (*_ASKED, _ASKED_IF_PRIVATE)
        answer = await self._answer(tuple((x, headers[x]) for x in names if x in headers))
        if answer is None:
            error = ApiError(503, "no_backend", "No backend could be asked about this origin.")
            raise error.with_header("Retry-After", 1)
        return Response(answer.status, answer.body, answer.headers)

    async def reply_headers(self, origin: str) -> dict[str, str]:
        """Without them a page cannot read a reply that the router makes itself."""
        answer = await self._answer((("Origin", origin), (_METHOD, "POST")))
        return _on_every_reply(answer.headers) if answer else {}

    async def _answer(self, question: Question) -> _Answer | None:
        """An old one stands while no engine gives a new one."""
        known = self._answers.get(question)
        if known and time.monotonic() - known.at < FRESH_S:
            return known
        if question not in self._asking and len(self._asking) < MAX_ASKING:
            self._asking[question] = asyncio.create_task(self._ask(question))
            self._asking[question].add_done_callback(lambda _: self._asking.pop(question))
        if question in self._asking:
            await asyncio.wait([self._asking[question]])
        return self._answers.get(question) or self._by_origin(question)

    def _by_origin(self, question: Question) -> _Answer | None:
        """For an error while no engine answers: the page's own preflight came before it."""
        is_for_reply = question[1:] == ((_METHOD, "POST"),)
        same = (one for asked, one in self._answers.items() if asked[0] == question[0])
        return next(same, None) if is_for_reply else None

    async def _ask(self, question: Question) -> None:
        """Always about one path, since the policy is the same for all of them."""
        backends = dict.fromkeys(rank.backend for rank in self._fleet.routes[None].ranks)
        for backend in list(backends)[:TRIES]:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(ASK_TIMEOUT_S):
                    send = self._upstream.send
                    reply = await send(backend.url, "OPTIONS", CHAT.path, dict(question))
                    try:
                        body = b""
                        while len(body) < _MAX_BODY_BYTES and (piece := await reply.read()):
                            body += piece
                        status, headers = reply.status, _of_cors(reply.headers)
                    finally:
                        reply.release()
                if status < 500:
                    body = body[:_MAX_BODY_BYTES]
                    self._answers[question] = _Answer(status, headers, body, time.monotonic())
                    return


def _of_cors(headers: Mapping[str, str]) -> dict[str, str]:
    lower = {name.lower(): value for name, value in headers.items()}
    kept = ("access-control-", "vary", "content-type")
    return {name: value for name, value in lower.items() if name.startswith(kept)}


def _on_every_reply(headers: dict[str, str]) -> dict[str, str]:
    return {name: headers[name] for name in _ON_EVERY_REPLY if name in headers}
