"""Passes an engine's reply to the client unchanged, each piece as it comes."""

import asyncio
from collections.abc import Callable

from aiohttp import web

from router.fleet.client import NETWORK_ERRORS
from router.fleet.upstream import Reply
from router.protocol.usage import UsageScanner
from router.proxy.callers import end_to_end
from router.proxy.listener import break_off, start_reply

# Until the client has been sent something, a failed backend can be replaced unseen. So the
# reply's headers wait for its first piece, but not so long that a client would miss them.
HOLD_HEADERS_S = 1.0
_MAX_HELD_BYTES = 1 << 20


class Relay:
    __slots__ = ("_content", "_upstream", "first", "outcome", "scanner")

    def __init__(self, upstream: Reply) -> None:
        self.scanner = UsageScanner()
        self.outcome = "aborted"  # until it is "whole" or "cut"
        self._upstream = upstream
        self._content = upstream.content
        self.first = b""

    async def begin(self, held_events: int = 0) -> None:
        """Raises one of NETWORK_ERRORS, with nothing sent to the client yet.

        A stream's first `held_events` wait for the one after them, which may be an error.
        """
        self.first = self._content.read_nowait()
        if self._is_unsettled(held_events):
            hold = asyncio.timeout(HOLD_HEADERS_S)
            try:
                async with hold:
                    while self._is_unsettled(held_events):
                        self.first += await self._content.readany()
            except TimeoutError:
                if not hold.expired():
                    raise

    def _is_unsettled(self, held_events: int) -> bool:
        first = self.first
        if first and (not held_events or len(first) > _MAX_HELD_BYTES):
            return False
        return first.count(b"\n\n") <= held_events and not self._content.at_eof()

    async def run(
        self, client: web.BaseRequest, added: dict[str, str], watch: Callable[[bytes], bool]
    ) -> web.StreamResponse:
        """`watch` sees each piece, once it has been sent on, until it returns False."""
        upstream, content, piece = self._upstream, self._content, self.first
        headers = end_to_end(upstream.headers)
        headers.update(added)
        if content.at_eof():
            self.scanner.feed(piece)
            watch(piece)
            self.outcome = "whole"
            return web.Response(body=piece, status=upstream.status, headers=headers)
        reply = web.StreamResponse(status=upstream.status, headers=headers)
        write = await start_reply(client, reply)
        feed, read, watching = self.scanner.feed, content.readany, True
        while True:
            if piece:
                feed(piece)
                await write(piece)  # waits for a slow client, which in turn stops our reading
                watching = watching and watch(piece)
            try:
                piece = await read()
            except NETWORK_ERRORS:
                self.outcome = "cut"
                break_off(client)
                return reply
            if not piece:
                self.outcome = "whole"
                return reply
