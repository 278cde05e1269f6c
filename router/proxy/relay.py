"""Passes an engine's reply to the client unchanged, each event as it comes.

Until the client has been sent content, another backend can take a failed one's place. So a stream's
opening events wait for its first token, and a JSON reply waits until it is whole.
"""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable

from aiohttp import web
from multidict import CIMultiDict

from router.protocol import replies
from router.protocol.apis import Api
from router.protocol.errors import ApiError
from router.proxy.listener import break_off, start_reply
from router.routing.plan import Plan
from router.upstream import Connection, end_to_end

# The headers wait too, so that they name the backend that answers. Then they go, before a proxy
# in front gives up on them, and the stream can still move.
HOLD_HEADERS_S = 15.0
_MAX_HELD_BYTES = 8 << 20
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,9})')


class AbortedError(Exception):
    """The engine gave up a stream that had begun."""


class Relay:
    """One client's reply, over all the backends that are tried for it."""

    def __init__(self, client: web.BaseRequest, api: Api | None) -> None:
        self._sent: replies.UsageScanner | None = None
        self._client = client
        self._api = api
        self._reply: web.StreamResponse | None = None
        self._write: Callable[[bytes], Awaitable[None]]

    async def begin(
        self, upstream: Connection, added: dict[str, str], may_hold: bool
    ) -> tuple[int, bytes]:
        """The status that the reply stands for, and its start. Raises UpstreamError."""
        self._upstream, self._added, self._partial = upstream, added, bytearray()
        headers, api = upstream.headers, self._api
        is_plain = upstream.status == 200 and "Content-Encoding" not in headers
        kind = headers.get("Content-Type", "") if is_plain else ""
        self._is_stream = kind.startswith("text/event-stream")
        if api and self._is_stream and may_hold:
            return await self._hold_opening(api)
        first = await self._read()
        if api and kind.startswith("application/json"):
            while not upstream.is_read and len(first) < _MAX_HELD_BYTES:
                first += await upstream.read()
            return replies.whole_status(api, first), first
        return replies.NO_ANSWER if api and is_plain and not first else upstream.status, first

    async def _hold_opening(self, api: Api) -> tuple[int, bytes]:
        held = b""
        while len(held) < _MAX_HELD_BYTES:
            events = None
            hold = asyncio.timeout(None if self._reply else HOLD_HEADERS_S)
            try:
                async with hold:
                    events = await self._read()
            except TimeoutError:
                if not hold.expired():
                    raise
            if events == b"":
                return replies.NO_ANSWER, held
            if events and (status := replies.opening_status(api, events)) is not None:
                return status, held + events
            comments = replies.keep_alives(events or b"")
            if comments or events is None:
                await self._send(comments)
            held += events if events and events != comments else b""
        return 200, held

    async def run(self, piece: bytes, plan: Plan) -> web.StreamResponse:
        """Raises UpstreamError, AbortedError or ApiError."""
        upstream, api, feed = self._upstream, self._api if self._is_stream else None, plan.feed
        if self._reply and not self._is_stream:
            plan.outcome, said = "backend_error", piece[:1000].decode(errors="replace")
            raise ApiError(max(upstream.status, 400), "backend_failed", f"The backend said: {said}")
        is_whole = upstream.is_read and not self._partial and not self._reply
        is_cut = (
            is_whole
            and api
            and (replies.aborted_at(api, piece) is not None or replies.is_cut_short(piece))
        )
        if is_whole and not is_cut:
            feed(piece)
            return web.Response(body=piece, status=upstream.status, headers=self._headers())
        await self._send(b"")
        self._sent, write = plan.scanner, self._write
        while piece:
            if api and (end := replies.aborted_at(api, piece)) is not None:
                await write(piece[:end])
                raise AbortedError
            await write(piece)  # waits for a slow client, which in turn stops our reading
            feed(piece)
            last, piece = piece, await self._read()
            if api and not piece and replies.is_cut_short(last):
                raise AbortedError
        assert self._reply
        return self._reply

    async def fail(self, error: ApiError) -> web.StreamResponse:
        """Ends a reply that has begun. Else it raises the error."""
        if self._reply is None:
            raise error
        ending = (self._sent and self._sent.ending) or b"\n\n"
        if self._reply.content_type != "text/event-stream" or not ending.endswith(
            (b"\n\n", b"\n\r\n")
        ):
            break_off(self._client)
            return self._reply
        number = int((_SEQUENCE_NUMBER.findall(ending) or [-1])[-1]) + 1
        with contextlib.suppress(ConnectionError):
            await self._write(error.event(self._client.path, number))
        return self._reply

    def _headers(self) -> CIMultiDict[str]:
        headers = end_to_end(self._upstream.headers.copy())
        headers.update(self._added)
        return headers

    async def _send(self, piece: bytes) -> None:
        if self._reply is None:
            self._reply = web.StreamResponse(status=self._upstream.status, headers=self._headers())
            if self._is_stream:
                self._reply.content_length = None  # an error event may be added
            self._write = await start_reply(self._client, self._reply)
        if piece:
            await self._write(piece)

    async def _read(self) -> bytes:
        """Of a stream only whole events, so that an error event can follow any piece."""
        partial = self._partial
        while piece := await self._upstream.read():
            if not self._is_stream or (not partial and piece.endswith(b"\n\n")):
                return piece
            partial += piece
            end = replies.whole_events(partial, max(0, len(partial) - len(piece) - 2))
            if end or len(partial) > _MAX_HELD_BYTES:
                self._partial = partial[end:] if end else bytearray()
                return bytes(partial[: end or None])
        self._partial = bytearray()
        return bytes(partial)
