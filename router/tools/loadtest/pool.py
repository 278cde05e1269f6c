"""The order in which the turns of many sessions are sent. No I/O.

A load test sets the pace itself, so nobody waits out a think time. Think times order the turns
on a virtual clock instead, and sessions start on that clock so that about `size` are open at
once. A session never has two turns in flight: if all are busy, another one opens.
"""

import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from router.tools.loadtest.workloads import Session, Turn


@dataclass(frozen=True, slots=True, order=True)
class Ticket:
    due_s: float
    session_number: int
    position: int
    session: Session = field(compare=False)

    @property
    def turn(self) -> Turn:
        return self.session[self.position]


class SessionPool:
    def __init__(self, sessions: Iterator[Session], size: int) -> None:
        self._sessions = sessions
        self._size = size
        self._numbers = itertools.count()
        self._idle: list[Ticket] = []
        self._next_start_s = 0.0

    def take(self) -> Ticket:
        if self._idle and self._idle[0].due_s <= self._next_start_s:
            return heapq.heappop(self._idle)
        ticket = Ticket(self._next_start_s, next(self._numbers), 0, next(self._sessions))
        # Little's law: open sessions = a session's length / the gap between starts.
        self._next_start_s += sum(turn.think_s for turn in ticket.session) / self._size
        return ticket

    def release(self, ticket: Ticket) -> None:
        """The turn has been answered, so its session may go on."""
        position = ticket.position + 1
        if position < len(ticket.session):
            due_s = ticket.due_s + ticket.session[position].think_s
            heapq.heappush(
                self._idle, Ticket(due_s, ticket.session_number, position, ticket.session)
            )
