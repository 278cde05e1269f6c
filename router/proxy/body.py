"""A request's body in memory, within the limits on size, total and time."""

import asyncio

from aiohttp import HttpVersion11, StreamReader, web
from aiohttp.http import HttpProcessingError

from router.admin.stats import Stats
from router.protocol.errors import ApiError
from router.settings import LimitSettings

# A larger body stays in pieces and is parsed in another process: either would hold up the loop.
WHOLE_BODY_BYTES = 1 << 20
# Less is no sign of life, or a byte now and then would keep a client's place.
PROGRESS_BYTES = 16384
STALLED_S = 1.0  # when others need the memory
_MIN_PIECE_BYTES = 16384


class Body:
    __slots__ = ("_deadline", "_length", "_limits", "_progress_at", "_stats", "pieces", "size")

    def __init__(self, limits: LimitSettings, stats: Stats) -> None:
        self.pieces: list[bytes] = []
        self.size = 0
        self._length = 0  # as announced
        self._progress_at = 0.0
        self._limits = limits
        self._stats = stats

    async def receive(self, request: web.BaseRequest) -> None:
        """Raises ApiError. Call `release` in any case."""
        content = request.content
        try:
            if content.is_eof():
                self._add(content.read_nowait())
                return
            self._length = request.content_length or 0
            self._make_room(self._length)
            expects = request.headers.get("Expect", "").lower() == "100-continue"
            if expects and request.version == HttpVersion11 and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            await self._upload(content)
        except (web.RequestPayloadError, HttpProcessingError):
            raise ApiError(400, "bad_http", "The body's HTTP framing is broken.") from None
        if self.size <= WHOLE_BODY_BYTES:
            self.pieces = [b"".join(self.pieces)]

    async def _upload(self, content: StreamReader) -> None:
        limits, uploads, clock = self._limits, self._stats.uploads, asyncio.get_running_loop().time
        end_at, next_size = clock() + limits.upload_s, 0
        uploads.add(self)
        try:
            async with asyncio.timeout(None) as self._deadline:
                while self in uploads and not content.at_eof():
                    if self.size >= next_size:
                        self._progress_at, next_size = clock(), self.size + PROGRESS_BYTES
                        self._deadline.reschedule(min(end_at, clock() + limits.stall_s))
                    piece = await content.readany()
                    if self in uploads:
                        self._add(piece)
        except TimeoutError:
            if self in uploads:
                problem = f"The body stalled for {limits.stall_s:g} s, or a chunk of it is broken."
                if self._deadline.when() == end_at:
                    problem = f"The body took over {limits.upload_s:g} s to arrive."
                raise ApiError(408, "slow_client", problem) from None
        finally:
            gave_way = self not in uploads
            uploads.discard(self)
        if gave_way:
            raise _memory_full()

    def reserve(self, more_bytes: int) -> None:
        """Counts bytes that are about to join the body. Raises ApiError."""
        self._make_room(more_bytes)
        self.size += more_bytes
        self._stats.body_bytes += more_bytes

    def _add(self, piece: bytes) -> None:
        self.reserve(len(piece))
        if self.pieces and len(self.pieces[-1]) + len(piece) < _MIN_PIECE_BYTES:
            self.pieces[-1] += piece
        else:
            self.pieces.append(piece)

    def _make_room(self, more_bytes: int) -> None:
        """Unfinished uploads give way, largest first, if they have stalled or are far larger."""
        limits, size = self._limits, max(self._length, self.size + more_bytes)
        if size > limits.body_bytes:
            message = f"The body is too large: the limit is {limits.body_bytes:,} bytes."
            raise ApiError(413, "too_large", message)
        allowed_bytes = limits.total_body_bytes - more_bytes
        if self._stats.body_bytes <= allowed_bytes:
            return
        stalled_at = asyncio.get_running_loop().time() - STALLED_S
        others: list[Body] = [
            one
            for one in self._stats.uploads
            if one is not self and (one._progress_at < stalled_at or one.size > 2 * size)
        ]
        if self._stats.body_bytes - sum(one.size for one in others) > allowed_bytes:
            raise _memory_full()
        others.sort(key=lambda one: one.size)
        while self._stats.body_bytes > allowed_bytes:
            others.pop()._give_way()

    def _give_way(self) -> None:
        self._stats.uploads.remove(self)
        self.release()
        if not self._deadline.expired():
            self._deadline.reschedule(0)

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


def _memory_full() -> ApiError:
    message = "The router has too many request bodies in memory. Try again shortly."
    return ApiError(429, "memory_full", message).with_header("Retry-After", 1)
