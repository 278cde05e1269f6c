"""The story of each request, for the log, the status page and traces. It never holds a prompt."""

import logging
import re
import secrets
import time
from collections import deque
from collections.abc import Mapping, MutableMapping
from contextvars import ContextVar
from itertools import count
from typing import Protocol

import msgspec

from router.fleet.notices import log

RECENT_DECISIONS = 50
DECISION_FIELDS = (
    "backend",
    "outcome",
    "reason",
    "basis",
    "layout",
    "prompt_tokens",
    "predicted_tokens",
    "actual_tokens",
)
_PLAIN_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII).fullmatch

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


class Decision(msgspec.Struct, gc=False):
    """One request's stay on one backend."""

    started_at: float  # monotonic
    ended_at: float
    backend: str
    outcome: str
    basis: str
    layout: str  # its source, or why the render failed
    candidates: int
    prompt_tokens: int
    best_tokens: int
    predicted_tokens: int
    actual_tokens: int | None
    is_predicted: bool  # else nothing of its tokens was known, and those hits mean nothing

    @property
    def reason(self) -> str:
        if self.candidates == 1:
            return "the only candidate"
        if not self.is_predicted:
            return "by load, with no layout"
        if self.predicted_tokens < self.best_tokens:
            return f"by load, though another holds {self.best_tokens:,} tokens"
        return "holds the longest prefix" if self.best_tokens else "by load, with nothing cached"


class Story:
    __slots__ = (
        "decisions",
        "id",
        "laid_out_at",
        "received_at",
        "route",
        "span",
        "started_at",
        "tenant",
    )

    def __init__(self, identifier: str, route: str) -> None:
        self.id = identifier
        self.route = route  # one of a fixed few
        self.started_at = self.received_at = self.laid_out_at = time.monotonic()
        self.decisions: list[Decision] = []
        self.span: object = None
        self.tenant = ""


class Tracer(Protocol):
    def begin(self, story: Story, headers: Mapping[str, str]) -> None: ...
    def pass_on(self, story: Story, headers: MutableMapping[str, str]) -> None: ...
    def finish(self, story: Story, status: int | None) -> None: ...


class Journal:
    def __init__(self, tracer: Tracer | None) -> None:
        self.tracer = tracer
        self.recent: deque[Story] = deque(maxlen=RECENT_DECISIONS)
        self._prefix = secrets.token_hex(4)
        self._numbers = count(1)

    def begin(self, route: str, headers: Mapping[str, str]) -> Story:
        """A client's own id is only ever repeated: nothing is keyed by it."""
        given = headers.get("X-Request-Id")
        usable = given if given and _PLAIN_ID(given) else None
        story = Story(usable or f"{self._prefix}-{next(self._numbers)}", route)
        request_id.set(story.id)
        if self.tracer:
            self.tracer.begin(story, headers)
        return story

    def finish(self, story: Story, status: int | None, refusal: str | None) -> None:
        """`status` is None if the client left before the end."""
        decisions = story.decisions
        if decisions:
            self.recent.append(story)
        if self.tracer:
            self.tracer.finish(story, status)
        went_wrong = (status or 0) >= 500
        for decision in decisions:
            went_wrong |= decision.outcome in ("backend_error", "cut")
        level = logging.INFO if went_wrong else logging.DEBUG
        if log.isEnabledFor(level):
            log.log(level, story.route, extra={"fields": _fields(story, status, refusal)})


def _fields(story: Story, status: int | None, refusal: str | None) -> dict[str, object]:
    fields: dict[str, object] = {
        "status": status,
        "seconds": round(time.monotonic() - story.started_at, 4),
        "error": refusal,
    }
    if story.decisions:
        *earlier, last = story.decisions
        fields |= {name: getattr(last, name) for name in DECISION_FIELDS}
        fields["earlier"] = ",".join(f"{one.backend}:{one.outcome}" for one in earlier) or None
    return {name: value for name, value in fields.items() if value is not None}
