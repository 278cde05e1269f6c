"""A request's body in memory, within the limits on size, total and time."""

import asyncio

from aiohttp import HttpVersion11, web
from aiohttp.http_exceptions import HttpProcessingError

from router.admin.stats import Stats
from router.protocol.errors import ApiError
from router.settings import LimitSettings

# A larger body stays in pieces and is parsed in another process: either would hold up the loop.
WHOLE_BODY_BYTES = 1 << 20
_MIN_PIECE_BYTES = 16384


class Body:
    __slots__ = ("_limits", "_stats", "pieces", "size")

    def __init__(self, limits: LimitSettings, stats: Stats) -> None:
        self.pieces: list[bytes] = []
        self.size = 0
        self._limits = limits
        self._stats = stats

    async def receive(self, request: web.BaseRequest) -> None:
        """Raises ApiError. Call `release` in any case."""
        content = request.content
        try:
            if content.is_eof():
                self._add(content.read_nowait())
                return
            self._check(request.content_length or 0)
            if request.headers.get("Expect", "").lower() == "100-continue":
                await _invite(request)
            async with asyncio.timeout(self._limits.upload_s):
                while piece := await content.readany():
                    self._add(piece)
        except TimeoutError:
            limit = f"{self._limits.upload_s:g} s"
            raise ApiError(408, "slow_client", f"The body took over {limit} to arrive.") from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise ApiError(400, "bad_http", "The body's HTTP framing is broken.") from None
        if self.size <= WHOLE_BODY_BYTES:
            self.pieces = [b"".join(self.pieces)]

    def _add(self, piece: bytes) -> None:
        self._check(len(piece))
        self.size += len(piece)
        self._stats.body_bytes += len(piece)
        if self.pieces and len(self.pieces[-1]) + len(piece) < _MIN_PIECE_BYTES:
            self.pieces[-1] += piece
        else:
            self.pieces.append(piece)

    def _check(self, more_bytes: int) -> None:
        limits = self._limits
        if self.size + more_bytes > limits.body_bytes:
            message = f"The body is too large: the limit is {limits.body_bytes:,} bytes."
            raise ApiError(413, "too_large", message)
        if self._stats.body_bytes + more_bytes > limits.total_body_bytes:
            message = "The router has too many request bodies in memory. Try again shortly."
            raise ApiError(429, "memory_full", message).with_header("Retry-After", 1)

    @property
    def is_in_the_way(self) -> bool:
        """Keeping it might soon get another request refused."""
        return 2 * self._stats.body_bytes > self._limits.total_body_bytes

    def replace(self, pieces: list[bytes]) -> None:
        self.release()
        self.pieces, self.size = pieces, sum(map(len, pieces))
        self._stats.body_bytes += self.size

    def release(self) -> None:
        self._stats.body_bytes -= self.size
        self.pieces, self.size = [], 0


async def _invite(request: web.BaseRequest) -> None:
    if request.version == HttpVersion11:
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0  # the reply itself has not begun
