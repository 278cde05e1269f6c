"""One request on a client's connection: its body as it arrives, and the framing of its reply."""

import asyncio
from collections.abc import AsyncIterator, MutableMapping
from http import HTTPStatus
from typing import TYPE_CHECKING

import httptools
from multidict import CIMultiDict

from router.client import Client
from router.protocol.errors import ApiError
from router.routing.intake import Body
from router.upstream import chunked

if TYPE_CHECKING:
    from router.proxy.connection import Connection

_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class Exchange(Client):
    __slots__ = (
        "_arrival",
        "_is_broken",
        "_unread",
        "connection",
        "has_ended",
        "is_chunked",
        "is_complete",
        "is_upgrade",
        "keeps_alive",
        "status",
        "unread_bytes",
        "version",
    )

    def __init__(
        self,
        connection: "Connection",
        parser: httptools.HttpRequestParser,
        target: bytes,
        headers: CIMultiDict[str],
    ) -> None:
        """Raises ValueError or HttpParserError."""
        if not target.startswith(b"/"):  # as a client names it to a proxy
            url = httptools.parse_url(target)
            target = b"%b?%b" % (url.path or b"/", url.query or b"")
        self.path, _, self.query = target.decode("ascii").partition("#")[0].partition("?")
        self.method, self.version = parser.get_method().decode(), parser.get_http_version()
        self.headers = headers
        self.connection = connection
        self.keeps_alive = parser.should_keep_alive()
        self.is_upgrade = parser.should_upgrade()
        self.is_complete = False  # the request
        self.unread_bytes = 0
        self.status = 0  # once the reply has begun
        self.has_ended = False  # the reply
        self.is_chunked = False  # the reply
        self._unread: list[bytes] = []
        self._arrival: asyncio.Future[None] | None = None
        self._is_broken = False

    @property
    def remote(self) -> str | None:
        transport = self.connection.transport
        peer = transport.get_extra_info("peername") if transport else None
        return str(peer[0]) if peer else None

    def head(self) -> bytes:
        """The request's, spelled again for another parser."""
        first = f"{self.method} {self.path}?{self.query} HTTP/{self.version}"
        return _lines(first, self.headers)

    # What the connection calls.

    def add(self, piece: bytes) -> None:
        self._unread.append(piece)
        self.unread_bytes += len(piece)
        if self._arrival:
            self._wake()

    def complete(self, is_broken: bool = False) -> None:
        self.is_complete, self._is_broken = not is_broken, is_broken
        if self._arrival:
            self._wake()

    def _wake(self) -> None:
        arrival, self._arrival = self._arrival, None
        if arrival and not arrival.done():
            arrival.set_result(None)

    # The request's body.

    async def upload(self, body: Body) -> None:
        if self.is_complete:
            return body.add(self.take())
        body.expect(int(self.headers.get("Content-Length", 0)))
        self.invite()
        return await body.receive(self.pieces())

    def take(self) -> bytes:
        """What has arrived."""
        piece = b"".join(self._unread)
        self._unread, self.unread_bytes = [], 0
        return piece

    def invite(self) -> None:
        if self.version == "1.1" and self.headers.get("Expect", "").lower() == "100-continue":
            self.connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    async def pieces(self) -> AsyncIterator[bytes]:
        """Raises ApiError."""
        while self._unread or not self.is_complete:
            if len(self._unread) > 16:  # tiny chunks
                yield self.take()
            elif self._unread:
                self.unread_bytes -= len(self._unread[0])
                yield self._unread.pop(0)
            elif self._is_broken:
                raise ApiError(400, "bad_http", "The body's HTTP framing is broken.")
            else:
                self._arrival = asyncio.get_running_loop().create_future()
                self.connection.resume_reading()
                await self._arrival

    # The reply. These take over `headers`.

    def respond(self, status: int, headers: MutableMapping[str, str], body: bytes) -> None:
        if self.method != "HEAD":
            headers["Content-Length"] = str(len(body))
        else:
            body, _ = b"", headers.setdefault("Content-Length", str(len(body)))
        self.connection.write(self._reply_head(status, headers) + body)
        self.has_ended = True

    def start(self, status: int, headers: MutableMapping[str, str], piece: bytes) -> None:
        """A reply that comes in pieces."""
        if "Content-Length" not in headers:
            if self.version == "1.1":
                headers["Transfer-Encoding"], self.is_chunked = "chunked", True
                piece = piece and chunked(piece)
            else:  # HTTP/1.0, which nginx speaks to its upstreams, ends a body by closing
                self.keeps_alive = False
        self.connection.write(self._reply_head(status, headers) + piece)

    def write(self, piece: bytes) -> None:
        """`piece` must not be empty."""
        self.connection.write(chunked(piece) if self.is_chunked else piece)

    def end(self) -> None:
        if self.is_chunked:
            self.connection.write(b"0\r\n\r\n")
        self.has_ended = True

    def break_off(self) -> None:
        """Ends a reply that has begun, in such a way that no client takes it for complete."""
        self.keeps_alive, self.has_ended = False, True  # with no last chunk
        if self.version != "1.1":
            self.connection.reset()

    def _reply_head(self, status: int, headers: MutableMapping[str, str]) -> bytes:
        self.status = status
        self.keeps_alive = self.keeps_alive and self.is_complete and self.connection.may_stay()
        if not self.keeps_alive:
            headers["Connection"] = "close"
        elif self.version != "1.1":
            headers["Connection"] = "keep-alive"
        return reply_head(status, headers)


def reply_head(status: int, headers: MutableMapping[str, str]) -> bytes:
    return _lines(f"HTTP/1.1 {status} {_PHRASES.get(status, '')}", headers)


def _lines(first: str, headers: MutableMapping[str, str]) -> bytes:
    lines = "\r\n".join([first, *map(": ".join, headers.items()), "\r\n"])
    return lines.encode("utf-8", "surrogateescape")
