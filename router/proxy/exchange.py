"""The way of a request: find its layout, choose, deliver, and choose again if the backend fails."""

import functools
import time
from collections.abc import Hashable

from aiohttp import web

from router.fleet.backend import Backend
from router.fleet.health import Health
from router.fleet.identity import Group
from router.policy.target import Target
from router.protocol import replies
from router.protocol.errors import ApiError
from router.protocol.layout import Prompt
from router.proxy import candidates
from router.proxy.call import Call
from router.proxy.delivery import Delivery
from router.proxy.faults import BackendFaultError, Faults
from router.proxy.leg import Leg
from router.proxy.parts import Parts
from router.proxy.relay import Relay
from router.proxy.roster import Lineup, Place
from router.proxy.stages import Handover, Stages
from router.render.planner import Finding

# What a body without a layout weighs: most large ones are audio or images, not tokens.
_BYTES_PER_TOKEN, _MAX_GUESSED_TOKENS = 4, 8192
_ENGINES_FAULTS = (replies.NO_ANSWER, 500, 502, 503, 504)
# How vLLM fails once when its frontend takes an item for sent that its core never got.
# The second is what 0.32 makes of that in a Messages stream.
_CACHE_DRIFT = (b"Internal server error", b"validation errors for ChatCompletionStreamResponse")
_DRIFTED = "its media caches disagreed"

Prompts = dict[Hashable, Prompt]


class Exchange:
    def __init__(self, parts: Parts, call: Call, owner: Backend | None = None) -> None:
        """Only the `owner`, if there is one, can answer."""
        self._parts = parts
        self._call = call
        self._owner = owner
        self._faults = Faults()
        self._stage_failures: list[tuple[Health, float]] = []
        self._findings: dict[Group, Finding] = {}

    async def run(self) -> web.StreamResponse:
        """Raises ApiError."""
        relay = Relay(self._call.client, self._call.api)
        try:
            return await self._run(relay)
        except ApiError as error:
            return await relay.fail(error)

    async def _run(self, relay: Relay) -> web.StreamResponse:
        parts, call, faults = self._parts, self._call, self._faults
        model = call.request.model
        lineup = parts.roster.lineup(model)
        if not lineup.route.targets:
            lineup = await self.find_lineup()
        if call.job and not call.request.previous_response_id:
            call.job.needs_layout = lineup.settings.prefix_lm
            self._findings = await parts.planner.find(call.job, lineup.route)
        call.story.laid_out_at = time.monotonic()
        parts.stats.delay_s.observe(call.story.laid_out_at - call.story.received_at)
        while True:
            lineup = parts.roster.lineup(model)  # the fleet may have changed during any wait
            if not lineup.route.targets and (not faults or faults[-1].reason == "model_gone"):
                lineup = await self.find_lineup()
            prompts = self._prompts(lineup)
            is_staged = lineup.has_roles and call.tailor and self._may_stage()
            stages = (
                Stages(parts, call, lineup, prompts, self._stage_failures) if is_staged else None
            )
            leg = await self._book(self.first_choices(lineup, prompts), prompts, lineup)
            if leg is None:
                continue
            try:
                if stages:
                    leg = await self._run_stages(stages, leg, lineup, prompts)
                handover = stages.handover if stages else None
                on_served = functools.partial(self._note_served, leg.place, handover)
                can_move = functools.partial(self._can_move, leg.place)
                return await Delivery(parts, call, leg, handover, on_served).run(
                    relay, self._vet, can_move
                )
            except BackendFaultError as fault:
                faults.note(fault)

    def _note_served(self, place: Place, handover: Handover | None) -> None:
        call, notices = self._call, place.backend.notices
        self._faults.blame(place.backend)
        for health, failed_at in self._stage_failures:
            health.blame(failed_at)
        if call.job and call.job.has_new_urls:
            self._parts.planner.note_fetched(call.job)
        if notices.open and handover and handover.grids:
            notices.clear("role")
        if notices.open and "mm_processor_kwargs" in call.request.fields:
            notices.clear("trust")

    def _can_move(self, stalled: Place) -> bool:
        others = self._others(BackendFaultError(stalled, "stalled", "", is_counted=True))
        return any(place.rank.is_up for place in others)

    def _others(self, fault: BackendFaultError) -> list[Place]:
        """Where the request could go after this fault."""
        lineup = self._parts.roster.lineup(self._call.request.model)
        try:
            targets = self._usable(lineup, self._prompts(lineup), Faults([*self._faults, fault]))
        except ApiError:
            return []
        return [lineup.places[target] for target in targets]

    async def find_lineup(self) -> Lineup:
        """Raises ApiError if no backend can answer."""
        model = self._call.request.model
        await self._parts.fleet.find_route(model)
        lineup = self._parts.roster.lineup(model)
        if not lineup.route.targets:
            raise ApiError(503, "no_backend", "No backend that generates is available.")
        return lineup

    def _prompts(self, lineup: Lineup) -> Prompts:
        prompts: Prompts = {}
        for group in lineup.route.groups:
            if group not in self._findings:
                tokens = min(self._call.body.size // _BYTES_PER_TOKEN + 1, _MAX_GUESSED_TOKENS)
                self._findings[group] = Finding(Prompt.unknown(tokens), "failed")
            prompts[group] = self._findings[group].prompt
        return prompts

    def first_choices(self, lineup: Lineup, prompts: Prompts) -> list[Target]:
        """Where the request may start. Raises ApiError if that is nowhere."""
        targets = self._usable(lineup, prompts, self._faults)
        if not targets:
            gone = "The backend that holds this response is not available."
            raise self._faults.as_error() if self._faults else ApiError(503, "no_backend", gone)
        if self._faults:
            self._parts.stats.retries[self._faults[-1].reason] += 1
        if not lineup.has_roles or self._owner:
            return targets
        if self._may_hand_over():
            index = self._parts.index
            return candidates.for_first_stage(targets, lineup, prompts, index, time.monotonic())
        return candidates.for_whole_job(targets, lineup)

    def _usable(self, lineup: Lineup, prompts: Prompts, faults: Faults) -> list[Target]:
        targets, request = lineup.route.targets, self._call.request
        if refusing := self._call.refused_by:
            targets = [one for one in targets if lineup.places[one].backend.url not in refusing]
        if self._owner:
            targets = [one for one in targets if lineup.places[one].backend is self._owner]
        if lineup.settings.prefix_lm and targets and self._call.api and request.outline().media_at:
            largest = self._parts.roster.largest_budget(request.model)
            targets = candidates.fitting(targets, lineup, prompts, largest)
        if faults:
            targets = faults.allowed(targets, lineup)
        # A backend that fails some requests is better than none.
        return [one for one in targets if not lineup.places[one].rank.health.is_ejected] or targets

    async def _book(
        self, targets: list[Target], prompts: Prompts, lineup: Lineup, is_prefilled: bool = False
    ) -> Leg | None:
        """None if they all went away while the request was held."""
        parts, call = self._parts, self._call
        demand = call.demand(targets, prompts)
        demand.is_prefilled = is_prefilled
        booking = await parts.binder.bind(demand, time.monotonic())
        if booking is None:
            return None
        place = lineup.places[booking.target]
        finding = self._findings[place.group]
        leg = Leg(parts, call, booking, place, finding, targets)
        leg.render_behind(lineup, finding)
        return leg

    def _may_stage(self) -> bool:
        """After a failure the request takes the plainest way that is left.

        Each stage would fetch its media URLs, and run its side effects, once more.
        """
        call = self._call
        if self._owner or call.request.has_side_effect or (call.job and call.job.has_new_urls):
            return False
        return all(fault.reason == "media_cache" for fault in self._faults)

    def _may_hand_over(self) -> bool:
        request = self._call.request
        can = bool(request.draft and request.draft.can_hand_over) and not request.parallel
        return can and self._may_stage()

    async def _run_stages(
        self, stages: Stages, first: Leg, lineup: Lineup, prompts: Prompts
    ) -> Leg:
        """Returns the leg that answers. Closes `first`, unless that is the one."""
        place = first.place
        try:
            if "encode" in lineup.by_role and place.role != "decode":
                await stages.encode(first.booking, place)
            decoders = candidates.with_role(
                self._usable(lineup, prompts, self._faults), lineup, "decode"
            )
            decoders = [target for target in decoders if target.group == place.group]
            if place.role != "prefill" or not decoders or not self._may_hand_over():
                if place.role == "decode" and "prefill" in lineup.by_role:
                    self._parts.stats.stages["prefill", "skipped"] += 1
                return first
            outcome, usage = await stages.prefill(first.booking, place)
        except BaseException:
            first.close("aborted")
            raise
        first.may_repair, handed_on = False, outcome == "ok"
        if handed_on:
            first.note_computed()
        first.close(outcome, handed_on, usage)
        # By load alone: the decoder computes nothing of the prompt.
        size = usage.prompt_tokens if usage else prompts[place.group].total_tokens
        by_load: Prompts = {place.group: Prompt.unknown(size)}
        decoders = [target for target in decoders if target.available]
        last = await self._book(decoders, by_load, lineup, True) if handed_on and decoders else None
        if last is None:
            raise BackendFaultError(place, "stage", "a stage failed")
        last.is_checked = False
        stages.handover.predicted_tokens = first.booking.forecast.hit.tokens
        last.basis = first.basis
        if (prompt := prompts[place.group]).exact:
            last.booking.forecast.learn(prompt.layout, time.monotonic())
        return last

    async def _vet(self, leg: Leg, handover: Handover | None, status: int, reply: bytes) -> None:
        """Lets the engine's own error through, unless another try may do better."""
        call, place, backend = self._call, leg.place, leg.place.backend
        request = call.request
        if call.tailor and call.tailor.note_refusal(backend.url, reply):
            raise BackendFaultError(place, "media_cache", "it had lost an image")
        if handover and (handover.changes or handover.grids):
            if b"--enable-mm-embeds" in reply:
                backend.notices.warn("role", "is no ec_consumer: see --ec-transfer-config.")
            raise BackendFaultError(place, "stage", "a stage failed")
        if b"trust-request-mm-kwargs" in reply and self._has_processor_defaults():
            backend.notices.warn(
                "trust",
                "refuses the mm_processor_kwargs of this router's settings. "
                "Start it, and the renderers, with --trust-request-mm-kwargs.",
            )
        if (
            any(sign in reply for sign in _CACHE_DRIFT)
            and request.outline().media_at
            and not request.has_side_effect
            and not self._faults.has("media_cache", _DRIFTED)
        ):
            raise BackendFaultError(place, "media_cache", _DRIFTED)
        if status == 404 and request.model and backend.identity.cards and not self._owner:
            await backend.refresh()
            if request.model not in backend.identity.cards:
                raise BackendFaultError(place, "model_gone", "it no longer serves the model")
        self._judge_failure(place, status, reply)

    def _judge_failure(self, place: Place, status: int, reply: bytes) -> None:
        request, is_turned_away = self._call.request, replies.is_turned_away(status, reply)
        is_empty = status == replies.NO_ANSWER and is_turned_away
        if status not in _ENGINES_FAULTS or (
            replies.is_fetch_failure(status, reply) and request.outline().has_remote_media
        ):
            return
        fault = BackendFaultError(place, "status", f"it answered {status}", not is_turned_away)
        if status == replies.NO_ANSWER:
            fault.reason, fault.problem = "no_answer", "it gave the request up"
        may_repeat = not request.has_side_effect or (is_turned_away and not is_empty)
        if may_repeat and self._others(fault):
            raise fault
        place.rank.health.note_fault()
        if is_empty:
            raise Faults([fault]).as_error()

    def _has_processor_defaults(self) -> bool:
        return bool(
            self._parts.roster.lineup(self._call.request.model).settings.mm_processor_kwargs
        )
