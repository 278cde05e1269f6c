"""What has gone wrong for one request, and where it may still go."""

import time

from router.fleet.backend import Backend
from router.policy.target import Target
from router.protocol.errors import ApiError
from router.proxy.roster import Lineup, Place

# A request may itself be what kills an engine, so only this many get to fail on it.
MAX_FAILURES = 3
# The request has to be sent in another form, and the backend is not to blame.
_MENDABLE = ("media_cache", "stage")
_BLAMED = ("status", "disconnected", "no_answer")


class BackendFaultError(Exception):
    """Raised before the client has been sent content. `reason` is one of RETRY_REASONS."""

    def __init__(self, place: Place, reason: str, problem: str, is_counted: bool = False) -> None:
        """It counts toward MAX_FAILURES if the engine may have run the request."""
        super().__init__(reason, problem)
        self.place = place
        self.reason = reason
        self.problem = problem
        self.is_counted = is_counted
        self.at = time.monotonic()


class Faults(list[BackendFaultError]):
    def note(self, fault: BackendFaultError) -> None:
        """Without its frames: they refer to this list, and would stay until a full collection."""
        fault.__context__ = None
        self.append(fault.with_traceback(None))
        if fault.reason in _BLAMED:
            fault.place.rank.health.note_fault()

    def allowed(self, targets: list[Target], lineup: Lineup) -> list[Target]:
        if sum(fault.is_counted for fault in self) >= MAX_FAILURES:
            return []
        failures: dict[Backend, list[str]] = {}
        for fault in self:
            if fault.reason not in _MENDABLE:
                failures.setdefault(fault.place.backend, []).append(fault.reason)
        past = {target: failures.get(lineup.places[target].backend) for target in targets}
        untried = [target for target in targets if not past[target]]
        return (
            [one for one in untried if not (failures and lineup.places[one].rank.health.is_suspect)]
            or untried
            # One that broke off may only have closed an idle connection, so it is the last resort.
            or [target for target in targets if past[target] == ["disconnected"]]
        )

    def has(self, reason: str, problem: str | None = None) -> bool:
        return any(one.reason == reason and problem in (None, one.problem) for one in self)

    def as_error(self) -> ApiError:
        problem = self[-1].problem
        if all(fault.reason == "unreachable" for fault in self):
            return ApiError(503, "no_backend", f"No backend is available; of the last, {problem}.")
        return ApiError(502, "backend_failed", f"The backend failed: {problem}.")

    def blame(self, succeeded: Backend) -> None:
        """Only another's success shows that a failure was not the request's own doing."""
        for fault in self:
            if fault.place.backend is not succeeded and fault.reason in _BLAMED:
                fault.place.rank.health.blame(fault.at)
