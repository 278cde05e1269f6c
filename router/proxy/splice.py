"""Passes a stream's tokens on as they were framed, with no parser and without waking a task.

With thousands of streams each object that a chunk touches is a cache miss, so this touches few.
"""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from router.proxy.exchange import Exchange
from router.upstream import unchunked

# Between its first token and these last pieces, a stream says nothing that routing needs.
LAST_PIECES = 4
COMMENT = ord(":")


class Progress(Protocol):
    has_progressed: bool


class Splice:
    __slots__ = ("_connection", "_is_chunked", "_may_be_aborted", "_passed", "_progress")

    def __init__(
        self, client: Exchange, may_be_aborted: Callable[[bytes], object], progress: Progress
    ) -> None:
        self._connection, self._is_chunked = client.connection, client.is_chunked
        self._may_be_aborted = may_be_aborted
        self._progress = progress
        self._passed: deque[bytes] = deque(maxlen=LAST_PIECES)

    def offer(self, chunk: bytes, start: int) -> bool:
        """Takes an HTTP chunk of whole, ordinary events, which begin at `start`."""
        connection = self._connection
        if (
            chunk[-4:] != b"\n\n\r\n"
            or chunk[start] == COMMENT
            or self._may_be_aborted(chunk)
            or not connection.may_write
        ):
            return False
        connection.write(chunk if self._is_chunked else chunk[start:-2])
        self._passed.append(chunk)
        self._progress.has_progressed = True
        return True

    def take_last(self) -> list[bytes]:
        """The last pieces that have passed since the last call."""
        pieces = list(map(unchunked, self._passed))
        self._passed.clear()
        return pieces
