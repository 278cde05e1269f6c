"""The render that runs behind a request which was dispatched without one."""

import asyncio
import time

from router.fleet.backend import Backend
from router.fleet.fleet import GroupRoute
from router.fleet.rank import Rank
from router.policy.booking import Booking
from router.policy.target import Target
from router.protocol.layout import Layout
from router.render.job import Job
from router.render.planner import Finding, Planner

# By then the events of a request that has been answered are in.
LAST_LOOK_S = 0.25
SLOW_TOKEN_S = 0.1
# Measured lag includes the difference between two clocks, which may be hours.
LONGEST_LAG_S = 30.0


class FollowUp:
    def __init__(
        self,
        planner: Planner,
        job: Job,
        part: GroupRoute,
        finding: Finding,
        booking: Booking,
        backend: Backend,
        candidates: list[Target],
    ) -> None:
        self._planner = planner
        self._job = job
        self._group = backend.group
        self._part = part
        self._finding = finding
        self._booking = booking
        self._backend_url = backend.url
        self._candidates = candidates
        self._following = False
        outline = job.request.outline()
        # A URL may work only once, and that once is the engine's.
        self._has_urls = outline.has_remote_media
        # A renderer decodes media on the thread that serving uses. If the request is in the right
        # place already, its render can wait until the engine is past that.
        is_urgent = finding.source == "skipped" or not outline.media_at
        self._look(may_start=is_urgent and not self._has_urls)

    @property
    def needs_body(self) -> bool:
        cache = self._booking.target.cache
        return self._finding.may_render and (cache.missed_events or bool(cache.orphans))

    def awaits_events(self, rank: Rank, waited_s: float) -> bool:
        """Since the first token. If the prompt filled no new block, the output has to fill one."""
        due_s = LAST_LOOK_S + SLOW_TOKEN_S * rank.target.cache.geometry.block_tokens
        lag_s = min(rank.counts.lag_s, LONGEST_LAG_S)
        are_unread = rank.events == "replaying" or waited_s < due_s + lag_s
        return self.needs_body and are_unread

    def look(self) -> None:
        """For when the engine is past the prompt."""
        self._look(may_start=True)

    def on_served(self) -> None:
        if self.needs_body:
            asyncio.get_running_loop().call_later(LAST_LOOK_S, self.look)

    def _look(self, may_start: bool) -> None:
        finding, target = self._finding, self._booking.target
        # Events with unknown parents can be placed only by the layout of a prompt sent there.
        needed = bool(target.cache.orphans) and not finding.prompt.exact
        if may_start and finding.may_render and (needed or finding.wants_render):
            self._planner.render_behind(
                self._job, self._group, self._part, finding, needed, self._backend_url
            )
            if finding.flight and self._has_urls:
                finding.flight.excuse()
        if finding.flight and not self._following:
            self._following = True
            finding.flight.sent_to.append(target)
            finding.flight.follow(self._learn)

    def _learn(self, layout: Layout) -> None:
        booking, forecast = self._booking, self._booking.forecast
        # Another group has other tokens, so its estimate stands.
        peers = [one.cache for one in self._candidates if one.group == self._group]
        if (best_tokens := forecast.settle(layout, peers)) is not None:
            others_tokens = booking.best_tokens if len(peers) < len(self._candidates) else 0
            booking.best_tokens = max(best_tokens, others_tokens)
        forecast.learn(layout, time.monotonic())
        for item in layout.media:
            if item.offset + item.length > forecast.prompt.known_tokens:
                booking.target.encoder.store(item.identifier, item.length)
