"""A request on its way through the core, and what has gone wrong for it so far."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from multidict import CIMultiDict

from router.fleet.backend import Backend, Rank
from router.layout.renderers import RenderJob
from router.layout.resolver import Lookup
from router.media.rewrite import Rewriter
from router.protocol.apis import COMPLETIONS, Api
from router.protocol.errors import ApiError
from router.protocol.request import Caller, Request
from router.routing.stats import Trace

if TYPE_CHECKING:
    from router.routing.intake import Body

# A request may itself be what kills an engine, so only this many get to fail on it.
MAX_FAILURES = 3
# Reasons for a retry. After the last three, the request has only to be sent in another form.
BLAMED = ("disconnected", "status", "no_answer", "fallback")
MENDABLE = ("media_cache", "stage", "pull")
RETRY_REASONS = ("unreachable", *BLAMED, "stalled", "model_gone", "too_long", "no_route", *MENDABLE)


class Tenant(NamedTuple):
    name: str
    priority: int | None  # None leaves it to each request
    caller: Caller


@dataclass(slots=True)
class Sender:
    tenant: Tenant
    headers: CIMultiDict[str]  # for the engine
    refused_by: set[Backend] = field(default_factory=set)  # those that do not take its key
    needs_salt: bool = False  # on a route beyond the generation APIs, among other tenants


class Fault(NamedTuple):
    """A failure before the client was sent content."""

    rank: Rank
    reason: str
    problem: str
    may_have_run: bool = False


class Job(msgspec.Struct, eq=False):
    request: Request
    api: Api | None
    sender: Sender
    body: "Body"
    trace: Trace
    render: RenderJob | None = None  # None on a route without render
    rewriter: Rewriter | None = None  # None if every engine gets the same body
    owner: Backend | None = None  # of the stored response that it names: no other can answer
    is_unlisted: bool = False  # no engine is known to serve its model, so a few are tried
    # Set if a gateway sends it, once and perhaps elsewhere: whether it may use a backend.
    gateway: Callable[[Backend], bool] | None = None
    lookups: dict[Hashable, Lookup] = {}  # by group
    faults: list[Fault] = []
    # Where it failed, and when. Only another's success shows that it was not its own doing.
    suspects: list[tuple[Rank, float]] = []

    @property
    def refusing_model(self) -> list[Backend]:
        return [fault.rank.backend for fault in self.faults if fault.reason == "model_gone"]

    def suspect(self, rank: Rank) -> None:
        rank.health.note_fault()
        self.suspects.append((rank, time.monotonic()))

    @property
    def may_repeat(self) -> bool:
        return not (self.request.has_side_effect or self.gateway)

    @property
    def may_stage(self) -> bool:
        """Each stage would fetch its media URLs, and run its side effects, once more.

        After a failure the request takes the plainest way that is left.
        """
        if self.owner or self.is_unlisted or not self.may_repeat:
            return False
        if self.render and self.render.has_new_urls:
            return False
        return bool(self.rewriter) and all(one.reason == "media_cache" for one in self.faults)

    @property
    def may_pull(self) -> bool:
        """Only what the engine runs as one sequence, and what can be sent again without."""
        request = self.request
        if not self.api or self.faults or self.is_unlisted or self.sender.refused_by:
            return False
        if request.parallel or request.has_side_effect or request.stored_id:
            return False
        return self.api is not COMPLETIONS or request.is_plain or request.own_layout is not None

    @property
    def may_hand_over(self) -> bool:
        draft = self.request.draft
        return bool(draft and draft.can_hand_over) and not self.request.parallel and self.may_stage


def still_allowed(ranks: list[Rank], faults: Sequence[Fault]) -> list[Rank]:
    if sum(fault.may_have_run for fault in faults) >= MAX_FAILURES:
        return []
    failures: dict[Backend, list[str]] = {}
    for fault in faults:
        if fault.reason not in MENDABLE:
            failures.setdefault(fault.rank.backend, []).append(fault.reason)
    untried = [rank for rank in ranks if rank.backend not in failures]
    return (
        [rank for rank in untried if not (failures and rank.health.is_suspect)]
        or untried
        # One that broke off may only have closed an idle connection, so it is the last resort.
        or [rank for rank in ranks if failures[rank.backend] == ["disconnected"]]
    )


def last_error(faults: Sequence[Fault]) -> ApiError:
    if not faults:
        return ApiError(503, "no_backend", "The backend that holds this response is not available.")
    problem = faults[-1].problem
    if all(fault.reason == "unreachable" for fault in faults):
        return ApiError(503, "no_backend", f"No backend is available; of the last, {problem}.")
    return ApiError(502, "backend_failed", f"The backend failed: {problem}.")
