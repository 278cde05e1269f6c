"""Judges a failure: whose fault it is, and whether the request should be sent again."""

from collections.abc import Awaitable, Callable

from router.engines.base import Failure
from router.fleet.backend import Backend, Rank
from router.fleet.fleet import Fleet
from router.fleet.health import StalledError
from router.protocol.errors import ApiError
from router.protocol.replies import NO_ANSWER, has_output
from router.routing.core import Core
from router.routing.job import BLAMED, Fault, last_error
from router.routing.plan import Plan
from router.upstream import ShortageError, UnreachableError, UpstreamError, describe

_ENGINES_FAULTS = (NO_ANSWER, 500, 502, 503, 504)
_DRIFTED, _GAVE_UP = "its media caches disagreed", "it gave the request up"


class Retries:
    def __init__(
        self,
        core: Core,
        fleet: Fleet,
        refresh_models: Callable[[Backend], Awaitable[None]],
        silence_s: float | None,
    ) -> None:
        self._core = core
        self._fleet = fleet
        self._refresh_models = refresh_models
        self._silence_s = silence_s

    def gives_up(self, plan: Plan, is_long: bool) -> bool:
        """Whether a request should leave an engine that has stalled."""
        if plan.status:
            return is_long
        others = self._others(plan, Fault(plan.rank, "stalled", "", True))
        can_move = plan.job.may_repeat and any(rank.is_up for rank in others)
        return can_move or (is_long and not plan.backend.healthy)

    async def after_reply(self, plan: Plan, status: int, reply: bytes) -> bool:
        """For a reply that is no answer. False lets it through to the client. Raises ApiError."""
        if plan.source and plan.job.may_repeat:  # a try without shows if the pull was to blame
            plan.outcome = "client_error" if 400 <= status < 500 else "backend_error"
            plan.job.faults.append(Fault(plan.rank, "pull", f"it answered {status}"))
            return True
        failure = plan.backend.engine.diagnose(status, reply)
        fault = await self._mendable(plan, status, failure)
        if not fault and Failure.TOO_LONG in failure:
            fault = self._too_long(plan)
        elif not fault:
            fault = self._engines_fault(plan, status, reply, failure)
        if fault:
            self._note(plan, fault)
        return bool(fault)

    async def after_unlisted(self, plan: Plan) -> None:
        """An engine answers for a model that it did not list."""
        assert plan.job.request.model
        await self._refresh_models(plan.backend)
        self._fleet.note_unlisted(plan.job.request.model, plan.backend, plan.job.refusing_model)

    def after_fallback(self, plan: Plan) -> None:
        """A gateway has had another backend serve the request, and does not say why."""
        self._note(plan, Fault(plan.rank, "fallback", "the gateway passed it over"))

    def after_error(self, plan: Plan, error: Exception) -> None:
        """Raises ApiError, unless the request may be sent again."""
        if (cause := plan.interruption) and not plan.status:
            if isinstance(cause, ApiError):
                raise cause
            if not plan.job.may_repeat:
                raise last_error([cause])
            return plan.job.faults.append(cause)
        plan.outcome = "cut" if plan.status else "backend_error"
        if isinstance(error, ShortageError):
            message = "The router has too many connections. Try again shortly."
            raise ApiError(429, "too_many_connections", message).with_header("Retry-After", 1)
        if isinstance(error, TimeoutError):
            message = f"The backend sent nothing for {self._silence_s:g} s."
            raise ApiError(504, "backend_silent", message)
        if isinstance(error, UnreachableError):
            plan.backend.note_unreachable()
            return self._note(plan, Fault(plan.rank, "unreachable", str(error)))
        if isinstance(error, UpstreamError):
            fault = Fault(plan.rank, "disconnected", describe(error), True)
        elif isinstance(error, StalledError):
            fault = Fault(plan.rank, "stalled", "it makes no progress", True)
        else:
            fault = Fault(plan.rank, "no_answer", _GAVE_UP, True)
        if plan.status or not plan.job.may_repeat:
            plan.rank.health.is_doubted = True
            raise last_error([fault])
        return self._note(plan, fault)

    def _note(self, plan: Plan, fault: Fault) -> None:
        is_clients = fault.reason in ("model_gone", "too_long")
        plan.outcome = "client_error" if is_clients else "backend_error"
        plan.job.faults.append(fault)
        if fault.reason in BLAMED:
            plan.job.suspect(plan.rank)

    def _others(self, plan: Plan, fault: Fault) -> list[Rank]:
        try:
            return self._core.usable(plan.job, [*plan.job.faults, fault])
        except ApiError:
            return []

    async def _mendable(self, plan: Plan, status: int, failure: Failure) -> Fault | None:
        job, backend, request = plan.job, plan.backend, plan.job.request
        if job.rewriter and job.rewriter.note_refusal(backend.url, failure):
            return Fault(plan.rank, "media_cache", "it had lost an image")
        if (plan.fields or plan.grids) and not backend.bootstrap:
            if Failure.NO_EMBEDDINGS in failure:
                backend.advise("embeddings")
            return Fault(plan.rank, "stage", "a stage failed")
        defaults = self._fleet.routes[request.model].settings.mm_processor_kwargs
        if Failure.NO_PROCESSOR_FIELDS in failure and defaults:
            backend.advise("processor fields")
        may_repeat = not request.has_side_effect and all(f.problem != _DRIFTED for f in job.faults)
        if Failure.MEDIA_CACHE_DRIFT in failure and request.outline().media_at and may_repeat:
            return Fault(plan.rank, "media_cache", _DRIFTED)
        if status == 501 and Failure.NO_ROUTE in failure:  # another frontend may have it
            fault = Fault(plan.rank, "no_route", "it lacks the route")
            return fault if self._others(plan, fault) else None
        if status == 404 and backend.identity.needs_key and request.model not in backend.adapters:
            fault = Fault(plan.rank, "model_gone", "it does not serve the model")
            listers = (x for x in self._others(plan, fault) if request.model in x.backend.adapters)
            return fault if any(listers) and not request.stored_id else None
        if status == 404 and request.model and backend.identity.cards and not job.owner:
            if request.model in backend.identity.cards:
                await self._refresh_models(backend)
            elif request.stored_id or (Failure.NO_ROUTE in failure and not job.is_unlisted):
                return None  # it is something else that is not found
            if request.model not in backend.identity.cards:
                self._fleet.note_refusal(request.model, backend)
                return Fault(plan.rank, "model_gone", "it does not serve the model")
        return None

    def _too_long(self, plan: Plan) -> Fault | None:
        """None if it fits nowhere. Raises ApiError."""
        fault = Fault(plan.rank, "too_long", "the request is too long for it")
        if self._others(plan, fault):
            return fault
        if self._core.lacks_longer(plan.job, plan.backend):
            plan.outcome, length = "client_error", plan.backend.max_model_len
            message = f"No backend with a context length over {length:,} tokens is available."
            raise ApiError(503, "no_backend", message)
        return None

    def _engines_fault(
        self, plan: Plan, status: int, reply: bytes, failure: Failure
    ) -> Fault | None:
        request, is_turned_away = plan.job.request, Failure.TURNED_AWAY in failure
        is_clients = Failure.BAD_MEDIA in failure and request.outline().media_urls
        if status not in _ENGINES_FAULTS or is_clients:
            return None
        is_empty = status == NO_ANSWER and not has_output(reply)
        if status == NO_ANSWER:
            fault = Fault(plan.rank, "no_answer", _GAVE_UP, not is_empty)
        else:
            fault = Fault(plan.rank, "status", f"it answered {status}", not is_turned_away)
        may_move = plan.job.may_repeat or (is_turned_away and not plan.job.gateway)
        if may_move and self._others(plan, fault):
            return fault
        plan.rank.health.note_fault()
        plan.rank.health.is_doubted |= not plan.job.may_repeat
        plan.job.suspects.clear()  # it has failed here too
        if is_empty:
            plan.outcome = "backend_error"
            raise last_error([fault])
        return None
