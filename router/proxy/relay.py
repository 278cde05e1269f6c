"""Passes a request to an engine, and its reply to the client unchanged, each event as it comes.

Until the client has been sent content, another backend can take a failed one's place. So a stream's
opening events wait for its first token, and a JSON reply waits until it is whole.
"""

import asyncio
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import msgspec
from multidict import CIMultiDict

from router.protocol import replies
from router.protocol.apis import Api
from router.protocol.errors import ApiError
from router.proxy.exchange import Exchange
from router.proxy.splice import COMMENT, LAST_PIECES, Progress, Splice
from router.routing.door import shown_headers
from router.upstream import MAX_SUNK_BYTES, Connection, Upstream, end_to_end

# The headers wait too, so that they name the backend that answers. Then they go, before a proxy
# in front gives up on them, and the stream can still move.
HOLD_HEADERS_S = 15.0
_MAX_HELD_BYTES = 8 << 20
_SEQUENCE_NUMBER = re.compile(rb'"sequence_number": ?(\d{1,9})')

Feed = Callable[[bytes], None]


class AbortedError(Exception):
    """The engine gave up a stream that had begun."""


class Attempt(msgspec.Struct, gc=False):
    """A request for one backend."""

    url: str
    target: str
    headers: Mapping[str, str]
    body: Sequence[bytes]
    added: dict[str, str]  # to the reply's headers
    silence_s: float | None
    may_reuse: bool  # a kept connection
    may_hold: bool  # a stream's opening events
    may_go_ahead: bool  # its first token, before routing has heard of it


class Relaying(Protocol):
    """One client's reply, over all the backends that are tried for it."""

    async def begin(self, attempt: Attempt) -> tuple[int, bytes]:
        """The status that the reply stands for, and its start. Raises OSError."""

    async def run(self, first: bytes, feed: Feed, progress: Progress) -> int:
        """Returns the status that the client got. Raises OSError, AbortedError or ApiError."""

    def release(self) -> None:
        """Ends an attempt, whatever became of it."""

    async def fail(self, error: ApiError) -> int:
        """Ends a reply that has begun, and returns its status. Else 0."""


class Relay(Relaying):
    def __init__(self, upstream: Upstream, client: Exchange, api: Api | None) -> None:
        self._upstream = upstream
        self._client = client
        self._api = api
        self._answer: Connection | None = None
        self._sends_events = self._is_ahead = False
        self._last = b""  # piece that the client was sent, other than comments
        self._unfed: deque[bytes] | None = None  # from a stream's first token
        self._splice: Splice | None = None  # likewise

    async def begin(self, attempt: Attempt) -> tuple[int, bytes]:
        if self._is_ahead:  # it was called back from a stalled engine just as that answered
            raise ApiError(502, "backend_failed", "The backend failed: it makes no progress.")
        self._answer = answer = await self._upstream.send(
            attempt.url,
            self._client.method,
            attempt.target,
            attempt.headers,
            attempt.body,
            silence_s=attempt.silence_s,
            may_reuse=attempt.may_reuse,
        )
        self._added, self._partial, self._has_token = attempt.added, bytearray(), False
        headers, api = answer.headers, self._api
        is_plain = answer.status == 200 and "Content-Encoding" not in headers
        kind = headers.get("Content-Type", "") if is_plain else ""
        self._is_stream = kind.startswith("text/event-stream")
        if api and self._is_stream and attempt.may_hold:
            return await self._hold_opening(answer, api)
        first = await (self._read_events(answer) if self._is_stream else answer.read())
        if api and kind.startswith("application/json"):
            while not answer.is_read and len(first) < _MAX_HELD_BYTES:
                first += await answer.read()
            return replies.whole_status(api, first), first
        return replies.NO_ANSWER if api and is_plain and not first else answer.status, first

    async def _hold_opening(self, answer: Connection, api: Api) -> tuple[int, bytes]:
        held = b""
        while len(held) < _MAX_HELD_BYTES:
            events = None
            hold = asyncio.timeout(None if self._client.status else HOLD_HEADERS_S)
            try:
                async with hold:
                    events = await self._read_events(answer)
            except TimeoutError:
                if not hold.expired():
                    raise
            if events == b"":
                return replies.NO_ANSWER, held
            if events and (status := replies.opening_status(api, events)) is not None:
                self._has_token = status == 200
                return status, held + events
            comments = replies.keep_alives(events or b"")
            if comments or events is None:
                self._send(answer, comments)
                await self._client.connection.drain()
            held += events if events and events != comments else b""
        return 200, held

    def go_ahead(self, first: bytes) -> None:
        """Sends a stream's first token now, if `run` is to come from another process."""
        api, answer = self._api, self._answer
        if api and answer and self._has_token and replies.aborted_at(api, first) is None:
            self._send(answer, first)
            self._is_ahead = True

    async def run(self, first: bytes, feed: Feed, progress: Progress) -> int:
        answer, client, api = self._answer, self._client, self._api if self._is_stream else None
        assert answer
        if client.status and not self._is_stream:
            said = first[:1000].decode(errors="replace")
            raise ApiError(max(answer.status, 400), "backend_failed", f"The backend said: {said}")
        is_whole = answer.is_read and not self._partial and not client.status
        if is_whole and not (
            api and (replies.aborted_at(api, first) is not None or replies.is_cut_short(first))
        ):
            client.respond(answer.status, self._headers(answer), first)
            feed(first)
        else:
            self._feed, self._progress = feed, progress
            await self._stream(answer, api, first)
            client.end()
        return client.status

    async def _stream(self, answer: Connection, api: Api | None, piece: bytes) -> None:
        while piece:
            if api and (end := replies.aborted_at(api, piece)) is not None:
                self._send(answer, piece[:end])
                raise AbortedError
            if not self._is_ahead:
                self._send(answer, piece)
            self._is_ahead = False
            self._note(api, piece)
            await self._client.connection.drain()  # which in turn stops our reading
            piece = await (self._read_events(answer) if self._is_stream else answer.read())
            self._catch_up()
            if api and not piece and replies.is_cut_short(self._last):
                raise AbortedError
        self._send(answer, b"")

    def _note(self, api: Api | None, piece: bytes) -> None:
        if self._unfed is not None and len(piece) <= MAX_SUNK_BYTES and piece[0] != COMMENT:
            self._unfed.append(piece)
            self._progress.has_progressed = True
            return
        while self._unfed:
            self._feed(self._unfed.popleft())
        self._feed(piece)
        may_skip = self._unfed is None and self._is_stream
        if may_skip and (self._has_token or not api or replies.opening_status(api, piece) == 200):
            self._unfed = deque(maxlen=LAST_PIECES)
            self._splice = Splice(self._client, replies.abort_sign(api), self._progress)

    def _catch_up(self) -> None:
        if self._splice and self._unfed is not None and (pieces := self._splice.take_last()):
            self._unfed += pieces
            self._last = pieces[-1]

    def release(self) -> None:
        self._catch_up()
        answer, unfed = self._answer, self._unfed
        self._answer = self._unfed = self._splice = None
        if answer:
            answer.release()
        if unfed:
            self._feed(b"".join(unfed))

    async def fail(self, error: ApiError) -> int:
        client = self._client
        if client.has_ended:  # in a worker, before the main process had heard of it
            return client.status
        if self._sends_events and (self._last or b"\n\n").endswith((b"\n\n", b"\n\r\n")):
            number = int((_SEQUENCE_NUMBER.findall(self._last) or [-1])[-1]) + 1
            client.write(error.event(client.path, number))
            client.end()
        elif client.status:
            client.break_off()
        return client.status

    def _headers(self, answer: Connection) -> CIMultiDict[str]:
        headers = end_to_end(answer.headers.copy())
        headers.update(shown_headers(self._added, answer.status))
        return headers

    def _send(self, answer: Connection, piece: bytes) -> None:
        if not self._client.status:
            headers, self._sends_events = self._headers(answer), self._is_stream
            if self._is_stream:
                headers.popall("Content-Length", None)  # an error event may be added
            self._client.start(answer.status, headers, piece)
        elif piece:
            self._client.write(piece)
        if piece and not (piece[0] == COMMENT and piece == replies.keep_alives(piece)):
            self._last = piece

    async def _read_events(self, answer: Connection) -> bytes:
        """Only whole events, so that an error event can follow any piece."""
        partial, sink = self._partial, self._splice.offer if self._splice else None
        while piece := await answer.read(None if partial else sink):
            if not partial and piece.endswith(b"\n\n"):
                return piece
            partial += piece
            end = replies.whole_events(partial, max(0, len(partial) - len(piece) - 2))
            if end or len(partial) > _MAX_HELD_BYTES:
                self._partial = partial[end:] if end else bytearray()
                return bytes(partial[: end or None])
        self._partial = bytearray()
        return bytes(partial)
