"""The requests of one step, in order, under a salt that no other step or run has."""

import contextlib
import itertools
import secrets
from collections.abc import Iterator

from router.tools.loadtest.bodies import BodyWriter
from router.tools.loadtest.files import Request, Trace
from router.tools.loadtest.plan import Workload
from router.tools.loadtest.pool import SessionPool
from router.tools.loadtest.workloads import Synthetic, Turn


class Feed:
    def __init__(self, workload: Workload, writer: BodyWriter) -> None:
        self._writer = writer
        self._salt = secrets.token_hex(8)
        self._numbers = itertools.count()
        self._source: SessionPool | tuple[Turn | Request, ...]
        if isinstance(workload, Synthetic):
            self._source = SessionPool(workload.sessions(), workload.size)
        else:
            self._source = workload.turns if isinstance(workload, Trace) else workload.requests

    @contextlib.contextmanager
    def next_request(self) -> Iterator[tuple[str, bytes]]:
        """A path and a body. The request's session is busy until the block ends."""
        if isinstance(self._source, SessionPool):
            ticket = self._source.take()
            yield self._writer.write(ticket.turn, self._salt)
            self._source.release(ticket)
        else:
            # A file that runs out starts again, and must not find its own last lap cached.
            lap, position = divmod(next(self._numbers), len(self._source))
            yield self._writer.write(self._source[position], f"{self._salt}-{lap}")
