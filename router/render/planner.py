"""Finds out as much of a request's layout as is worth the wait.

    known (token ids, or in the memo)       route at once
    has a media URL that is new             route at once, render once the engine has fetched it
    one candidate                           route at once
    continues a known request               route at once from the shared part, render behind
    likely gain <= the render's cost        the same, from whatever it shares with a known one
    otherwise                               wait for the render, up to a deadline

A sample of the requests that need no render gets one anyway, as a check.
"""

import asyncio
import copy
import math
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from router.cache.index import CacheIndex
from router.fleet.fleet import GroupRoute, Route
from router.fleet.identity import Group
from router.policy.target import Target
from router.protocol.layout import Layout, Prompt
from router.protocol.outline import Outline
from router.render.flight import Flight
from router.render.habits import Habits, learn_gain, shared_tokens
from router.render.job import Job
from router.render.memo import Memo, Overlap
from router.render.pool import RenderPool, Urgency
from router.settings import RenderSettings

SOURCES = ("rendered", "memo", "token_ids", "extension", "skipped", "awaited", "failed")

SAMPLE_EVERY, SAMPLE_GAP_S = 64, 1.0
# A sample that is waited for also checks the index, but only a short wait is worth that.
SAMPLE_WAIT_S = 0.05
MIN_TRUST = 0.5
MIN_DEADLINE_S, UNMEASURED_DEADLINE_S = 0.5, 2.0
# A request that adds less than this share to a known one can leave its render to a later turn.
MIN_NEW_SHARE = 1 / 16
# Text is cheap enough to render behind from this share on, which settles its prediction.
MIN_NEW_TEXT_SHARE = 1 / 32
# What an item in an encoder's cache saves, as a share of computing its tokens.
ENCODER_SHARE = 0.5
MAX_FETCHED_URLS = 100_000


@dataclass(slots=True)
class Finding:
    """What is known of a request in one group, and what is left to do after its dispatch."""

    prompt: Prompt
    source: str
    overlap: Overlap | None = None
    wants_render: bool = False
    may_render: bool = False
    was_shed: bool = False
    flight: Flight | None = None
    failure: str | None = None
    awaited_earlier: bool = False  # it waited for the render of the request that it continues


class Planner:
    def __init__(
        self,
        settings: RenderSettings,
        pool: RenderPool,
        index: CacheIndex,
        prefill_seconds: Callable[[Target, int], float],
        on_render: Callable[[bool, float], None],
        layouts_matter: bool,
    ) -> None:
        """`on_render` gets whether a finished render had media, and its time."""
        self._layouts_matter = layouts_matter
        self.memo = Memo()
        self.sources: Counter[str] = Counter()
        self.fallbacks: Counter[str] = Counter()
        self.behind: Counter[str] = Counter()  # by outcome
        self._settings = settings
        self._always = settings.mode == "always"
        self._pool = pool
        self._index = index
        self._prefill_seconds = prefill_seconds
        self._on_render = on_render
        self._habits: defaultdict[Group, Habits] = defaultdict(Habits)
        self._flights: dict[Hashable, Flight] = {}
        self._endings: defaultdict[Group, dict[int, Flight]] = defaultdict(dict)  # by last mark
        self._fetched: OrderedDict[int, None] = OrderedDict()  # digests of media URLs
        self._unsampled = 0
        self._sampled_at = -math.inf

    async def close(self) -> None:
        for flight in list(self._flights.values()):
            await flight.cancel()

    async def find(self, job: Job, route: Route) -> dict[Group, Finding]:
        has_choice = self._layouts_matter and len(route.targets) > 1
        searches = [self._find(job, *group, has_choice) for group in route.groups.items()]
        found = [await searches[0]] if len(searches) == 1 else await asyncio.gather(*searches)
        for finding in found:
            awaited = finding.awaited_earlier and not finding.failure
            self.sources["awaited" if awaited else finding.source] += 1
        return dict(zip(route.groups, found, strict=True))

    def note_fetched(self, job: Job) -> None:
        """A URL that comes again after an engine has fetched it works more than once."""
        for url in job.request.outline().media_urls:
            self._fetched[url] = None
            self._fetched.move_to_end(url)
        while len(self._fetched) > MAX_FETCHED_URLS:
            self._fetched.popitem(last=False)

    async def render_now(self, job: Job, group: Group, part: GroupRoute) -> Layout | str:
        """For an explanation: always a new render, from which nothing is learned."""
        if job.request.outline().has_remote_media and not self._settings.media_urls:
            return "media_urls_off"
        attempt = self._pool.reserve(job, group, part, Urgency.EXPLAIN)
        if isinstance(attempt, str):
            return attempt
        return await attempt.run(job, part, self._settings.timeout_s)

    async def _find(self, job: Job, group: Group, part: GroupRoute, has_choice: bool) -> Finding:
        request, now = job.request, time.monotonic()
        if not self._always:
            if layout := request.own_layout:
                layout.adapter = part.adapter
                return Finding(Prompt.whole(layout), "token_ids")
            if prompt := self.memo.get(group, request.key, now):
                sampled = self._is_sampled(now)
                return Finding(prompt, "memo", wants_render=sampled, may_render=sampled)
        outline = request.outline()
        job.has_new_urls = any(url not in self._fetched for url in outline.media_urls)
        finding = self._estimate(group, outline, request.key)
        if finding.source == "skipped" and has_choice and (earlier := self._extended(group, job)):
            await earlier.wait(self._deadline_s(group, outline))
            finding = self._estimate(group, outline, request.key)
            finding.awaited_earlier = True
        if outline.has_remote_media and not self._settings.media_urls:
            return finding
        finding.may_render = True
        if job.has_new_urls:
            finding.wants_render = self._always or has_choice or self._is_sampled(now)
            return finding
        if self._always or (job.needs_layout and outline.media_at):
            return await self._wait(job, group, part, finding, None)
        deadline_s = self._weigh(job, group, part, finding, has_choice)
        return await self._wait(job, group, part, finding, deadline_s) if deadline_s else finding

    def _estimate(self, group: Group, outline: Outline, request_key: int) -> Finding:
        overlap = self.memo.overlap(group, outline)
        guess = self._habits[group].guess(outline, overlap, request_key)
        extends = overlap and (overlap.is_whole or 2 * overlap.tokens >= guess.total_tokens)
        return Finding(guess, "extension" if extends else "skipped", overlap)

    def _extended(self, group: Group, job: Job) -> Flight | None:
        """The render, still in progress, of a request that this one continues."""
        endings = self._endings[group]
        if not endings or (group, job.request.key) in self._flights:
            return None
        return next((endings[end] for end in endings.keys() & job.request.outline().digests), None)

    def _deadline_s(self, group: Group, outline: Outline) -> float:
        habits = self._habits[group]
        least_s = MIN_DEADLINE_S if habits.is_measured(outline) else UNMEASURED_DEADLINE_S
        return max(4 * habits.render_seconds(outline), least_s)

    def _weigh(
        self, job: Job, group: Group, part: GroupRoute, finding: Finding, has_choice: bool
    ) -> float | None:
        """How long to wait for a render, if at all."""
        outline, habits, guess = job.request.outline(), self._habits[group], finding.prompt
        cost_s, deadline_s = habits.render_seconds(outline), self._deadline_s(group, outline)
        if self._is_sampled(time.monotonic()):
            finding.wants_render = True
            if cost_s < SAMPLE_WAIT_S and not outline.media_at:
                return deadline_s
        if not has_choice:
            return None
        share = habits.gain
        if finding.source == "extension" and finding.overlap and habits.trust >= MIN_TRUST:
            new_share = 1 - finding.overlap.tokens / guess.total_tokens
            has_expired = finding.overlap.text_bytes == outline.text_bytes
            least_share = MIN_NEW_SHARE if outline.media_at else MIN_NEW_TEXT_SHARE
            finding.wants_render |= new_share >= least_share or has_expired
            if finding.overlap.is_whole or new_share < MIN_NEW_SHARE:
                return None
            share = habits.branch_gain
        else:
            finding.wants_render = True
            if (group, job.request.key) in self._flights:
                share = 1.0  # its twin is about to be held somewhere
        unknown_tokens = guess.total_tokens - guess.known_tokens
        gain_s = share * self._prefill_seconds(part.targets[0], unknown_tokens)
        return (
            max(deadline_s, gain_s) if gain_s > cost_s or not habits.is_measured(outline) else None
        )

    def _is_sampled(self, now: float) -> bool:
        self._unsampled += 1
        if self._unsampled < SAMPLE_EVERY or now - self._sampled_at < SAMPLE_GAP_S:
            return False
        self._unsampled, self._sampled_at = 0, now
        return True

    async def _wait(
        self, job: Job, group: Group, part: GroupRoute, finding: Finding, deadline_s: float | None
    ) -> Finding:
        result: Layout | Flight | str = self._fly(job, group, part, finding, Urgency.NEEDED)
        if isinstance(result, Flight):
            finding.flight = result
            result = await result.wait(deadline_s)
        if isinstance(result, Layout):
            return Finding(Prompt.whole(result), "rendered")
        self.fallbacks[result] += 1
        finding.source, finding.failure = "failed", result
        finding.wants_render = finding.may_render = False
        return finding

    def render_behind(
        self, job: Job, group: Group, part: GroupRoute, finding: Finding, needed: bool, busy: str
    ) -> None:
        """Starts `finding.flight`, if possible on another server than the `busy` one."""
        urgency = Urgency.NEEDED if needed else Urgency.OPTIONAL
        flight = self._fly(job, group, part, finding, urgency, busy)
        finding.wants_render = False
        if isinstance(flight, str):
            if not finding.was_shed:
                self.behind["shed"] += 1
            finding.was_shed = True
            return
        finding.flight, finding.may_render = flight, False
        flight.when_done(lambda result: self.behind.update([flight.outcome(result)]))

    def _fly(
        self,
        job: Job,
        group: Group,
        part: GroupRoute,
        finding: Finding,
        urgency: Urgency,
        avoid: str | None = None,
    ) -> Flight | str:
        key, outline = job.request.key, job.request.outline()
        name: Hashable = object() if self._always else (group, key)
        shared = self._flights.get(name)
        if shared and not shared.is_abandoned:
            return shared
        attempt = self._pool.reserve(job, group, part, urgency, avoid)
        if isinstance(attempt, str):
            return attempt
        flight = self._flights[name] = Flight(
            job,
            part,
            attempt,
            self._settings.timeout_s,
            lambda failed: self._pool.reserve(job, group, part, urgency, failed),
        )
        endings, ending = self._endings[group], outline.digests[-1] if outline.digests else 0
        if not self._always:
            endings[ending] = flight
        before = copy.copy(finding)

        def land(result: Layout | str | None) -> None:
            if self._flights.get(name) is flight:
                del self._flights[name]
            if endings.get(ending) is flight:
                del endings[ending]
            if isinstance(result, Layout):
                self._learn(job, group, part, before, flight, result)

        flight.when_done(land)
        return flight

    def _learn(
        self,
        job: Job,
        group: Group,
        part: GroupRoute,
        before: Finding,
        flight: Flight,
        layout: Layout,
    ) -> None:
        outline, habits = job.request.outline(), self._habits[group]
        self._pool.note_rendered(group, job.api)
        self._on_render(bool(outline.media_at), flight.attempt.seconds)
        habits.learn_cost(outline, flight.attempt.seconds)
        habits.learn_shape(outline, before.overlap, layout)
        if self._always and not outline.has_remote_media:  # whose next turn may not wait
            return
        lasts_s = self._settings.media_url_ttl_s if outline.has_remote_media else math.inf
        self.memo.put(group, job.request.key, outline, layout, time.monotonic() + lasts_s)
        others = [target for target in part.targets if target not in flight.sent_to]
        if not others:
            return
        whole, guess = Prompt.whole(layout), before.prompt
        if before.source == "skipped" or habits.trust < MIN_TRUST:
            habits.gain = learn_gain(habits.gain, self._share_found(guess, whole, others))
        elif before.overlap and not before.overlap.is_whole:
            # From the true fork, or the estimate's own error would pass for a gain.
            shared = shared_tokens(before.overlap.layout, layout)
            found = self._share_found(Prompt(layout, shared, len(layout), False), whole, others)
            habits.branch_gain = learn_gain(habits.branch_gain, found)

    def _share_found(self, guess: Prompt, whole: Prompt, targets: list[Target]) -> float:
        """How much of what the guess did not know one of the targets holds."""
        caches, now = [target.cache for target in targets], time.monotonic()
        known, found = (self._index.match(prompt, caches, now) for prompt in (guess, whole))
        gained = 0.0
        for target, part, full in zip(targets, known, found, strict=True):
            encoded_tokens = sum(
                item.length
                for item in whole.layout.media
                if item.offset >= max(full.tokens, guess.known_tokens)
                and item.identifier in target.encoder
            )
            gained = max(gained, full.tokens - part.tokens + ENCODER_SHARE * encoded_tokens)
        return min(1.0, gained / max(1, whole.total_tokens - guess.known_tokens))
