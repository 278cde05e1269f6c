"""The core on an event loop: what a front door calls, and where a request waits."""

import asyncio
import logging
import math
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from itertools import count

from router.fleet.backend import Rank
from router.fleet.fleet import Fleet, Route
from router.layout.follow_up import FollowUp
from router.layout.resolver import Resolver
from router.log import log, request_id
from router.policy.dispatcher import Offer
from router.protocol.apis import RESPONSES
from router.protocol.errors import ApiError
from router.protocol.replies import Usage
from router.routing.core import Core
from router.routing.job import Job
from router.routing.plan import Observer, Plan
from router.routing.pulls import PullWatch
from router.routing.recorder import Recorder
from router.routing.stages import Stages
from router.routing.stats import Decision, Stats, Trace, Tracer
from router.routing.stored import StoredResponses

_PLAIN_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII).fullmatch

# The choice, every rank's offer, and why a render failed.
Explanation = tuple[Offer, list[Offer], str | None]


class Router(Observer):
    def __init__(
        self,
        core: Core,
        fleet: Fleet,
        refresh_models: Callable[[], Awaitable[None]],
        resolver: Resolver,
        stages: Stages,
        pulls: PullWatch,
        stored: StoredResponses,
        stats: Stats,
        recorder: Recorder,
        tracer: Tracer | None,
    ) -> None:
        core.observer = self
        self._core = core
        self._fleet = fleet
        self._refresh_models = refresh_models
        self._resolver = resolver
        self._stages = stages
        self._pulls = pulls
        self._stored = stored
        self._stats = stats
        self._recorder = recorder
        self._tracer = tracer
        self._id_prefix, self._numbers = secrets.token_hex(4), count(1)
        self._held: dict[Job, asyncio.Future[Plan | None]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def open(self, route: str, headers: Mapping[str, str]) -> Trace:
        """A client's own id is only ever repeated: nothing is keyed by it."""
        given = headers.get("X-Request-Id", "")
        name = given if _PLAIN_ID(given) else f"{self._id_prefix}-{next(self._numbers)}"
        trace = Trace(name, route, time.monotonic())
        request_id.set(name)
        self._stats.open_requests += 1
        if self._tracer:
            self._tracer.begin(trace, headers)
        return trace

    def close(self, trace: Trace) -> None:
        self._stats.open_requests -= 1
        if trace.decisions:
            self._stats.recent.append(trace)
        if self._tracer:
            self._tracer.finish(trace)
        went_wrong = (trace.status or 0) >= 500
        for decision in trace.decisions:
            went_wrong |= decision.outcome in ("backend_error", "cut")
        if log.isEnabledFor(level := logging.INFO if went_wrong else logging.DEBUG):
            log.log(level, trace.route, extra={"fields": trace.fields()})

    async def lay_out(self, job: Job) -> None:
        """Finds out as much of the prompt as is worth the wait. Raises ApiError."""
        request, trace = job.request, job.trace
        if self._tracer:
            self._tracer.pass_on(trace, job.sender.headers)
        if request.stored_id:
            job.owner = await self._stored.find(
                request.scope, request.stored_id, job.sender.headers
            )
        route = await self._find_engines(job)
        if route and job.render and not request.stored_id:
            job.lookups = await self._resolver.resolve(job.render, route)
        trace.laid_out_at = time.monotonic()
        self._stats.delay_s.observe(trace.laid_out_at - trace.received_at)

    async def plan(self, job: Job) -> Plan:
        """For the backend that answers, after any earlier stages. Raises ApiError."""
        while True:
            if not job.faults or job.faults[-1].reason == "model_gone":
                await self._find_engines(job)  # the fleet may have changed during any wait
            plan = await self._book(job)
            if (
                plan
                and job.rewriter
                and (job.may_stage or (plan.backend.bootstrap and not job.owner))
            ):
                plan = await self._stages.run(plan, self._book)
            if plan and plan.source:
                self._pulls.add(plan)
            if plan:
                return plan

    def fallbacks(self, plan: Plan, count: int) -> dict[Rank, int]:
        """Where a gateway may try next, each with its hit."""
        return self._core.fallbacks(plan, count)

    def rebook(self, job: Job, rank: Rank, predicted_tokens: int) -> Plan:
        """For a request that a gateway has sent to another backend than the planned one."""
        return self._core.rebook(job, rank, predicted_tokens)

    async def explain(self, job: Job) -> Explanation:
        """Renders afresh, and sends nothing to an engine. Raises ApiError."""
        assert job.render
        groups = (await self._route(job.request.model)).groups
        renders = (self._resolver.render_afresh(job.render, one) for one in groups.values())
        job.lookups = dict(zip(groups, await asyncio.gather(*renders), strict=True))
        failures = [lookup.failure for lookup in job.lookups.values() if lookup.failure]
        if "rejected" in failures and job.render.refusal:
            status, reply = job.render.refusal
            said = reply[:1000].decode(errors="replace")
            raise ApiError(
                400, "bad_field", f"The renderer rejects this request with {status}: {said}"
            )
        await self._route(job.request.model)
        return *self._core.explain(job), failures[0] if failures else None

    async def _find_engines(self, job: Job) -> Route | None:
        """None if only trying can tell whether an engine serves its model. Raises ApiError."""
        model = job.request.model
        if not job.is_unlisted:
            if (route := self._fleet.routes[model]).ranks:
                return route
            try:
                return await self._route(model)
            except ApiError:
                if not (model and self._fleet.may_be_unlisted(model)):
                    raise
        job.is_unlisted = True
        return None

    async def _route(self, model: str | None) -> Route:
        fleet = self._fleet
        if (
            not fleet.routes[model].ranks
            and fleet.routes[None].roles
            and model not in fleet.by_model
        ):
            await self._refresh_models()  # an adapter may have been loaded just now
        if not (route := fleet.routes[model]).ranks:
            raise fleet.why_unrouted(model)
        return route

    async def _book(self, job: Job, prefill: Plan | None = None) -> Plan | None:
        """None if every candidate went away while the request was held."""
        plan = self._core.submit(job, prefill) or await self._hold(job)
        is_unsettled = plan and (
            plan.lookup.may_render or (plan.lookup.render and plan.lookup.source != "content")
        )
        if plan and job.render and is_unsettled and not prefill:
            route = self._fleet.routes[job.request.model]
            if replicas := route.groups.get(plan.backend.group):
                plan.follow_up = FollowUp(
                    self._resolver, job.render, replicas, plan.lookup, plan.booking, plan.candidates
                )
        return plan

    async def _hold(self, job: Job) -> Plan | None:
        held_at, released = time.monotonic(), asyncio.Future[Plan | None]()
        self._held[job] = released
        self._set_timer()
        try:
            # Shielded, so that a plan made as the client leaves is still ours to close.
            return await asyncio.shield(released)
        except asyncio.CancelledError:
            if self._held.pop(job, None):
                self._core.withdraw(job)
            elif plan := released.result():
                plan.close()
            self.made_room()
            raise
        finally:
            self._stats.held_s.observe(time.monotonic() - held_at)

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._held:
            # At the latest in a second: backends that have gone send no reports.
            wait_s = min(1.0, max(0.001, (self._core.wake_at or math.inf) - time.monotonic()))
            self._timer = asyncio.get_running_loop().call_later(wait_s, self.made_room)

    def made_room(self) -> None:
        if self._held:
            for job, plan in self._core.release():
                self._held.pop(job).set_result(plan)
            self._set_timer()

    def began(self, plan: Plan, piece: bytes) -> None:
        job, backend = plan.job, plan.backend
        self._recorder.keep_body(job)
        if job.api is RESPONSES:
            self._stored.note(job.request.scope, piece, backend.url)
        if job.render and job.render.has_new_urls:
            self._resolver.note_fetched(job.render)
        if plan.grids:
            backend.warnings.pop("embeddings", None)
        if job.request.has("mm_processor_kwargs"):
            backend.warnings.pop("processor fields", None)

    def served(self, plan: Plan, usage: Usage | None, decision: Decision) -> None:
        self._recorder.note(plan, usage, decision)

    def contradicted(self, plan: Plan) -> None:
        self._resolver.memo.forget(plan.rank.group, plan.job.request.key)
        if plan.job.api and "disagrees" in plan.backend.warnings:
            self._resolver.renderers.note_wrong_layouts(
                plan.backend, plan.job.request, plan.job.api
            )

    def measured(self, plan: Plan, prompt_tokens: int) -> None:
        self._resolver.contents.learn(plan.rank.group, plan.job.request.outline(), prompt_tokens)
