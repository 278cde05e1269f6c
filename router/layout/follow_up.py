"""The render that runs behind a request which was dispatched without one."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import cast

from router.fleet.backend import Rank
from router.fleet.fleet import Replicas
from router.layout.renderers import RenderJob, Urgency
from router.layout.resolver import Lookup, Resolver
from router.policy.dispatcher import Booking
from router.protocol.prompt import Layout, Prompt

# Seconds after a reply, by when its events are in.
LAST_LOOK_S = 0.25
# Seconds between a stream's looks for its events, which bounds their cost.
LOOK_EVERY_S = 1.0
# Seconds for each output token on a slow engine, which announces a block only when it is full.
SLOW_TOKEN_S = 0.1
# Seconds. Measured lag includes the difference between two clocks, which may be hours.
LONGEST_LAG_S = 30.0


class FollowUp:
    def __init__(
        self,
        resolver: Resolver,
        job: RenderJob,
        replicas: Replicas,
        lookup: Lookup,
        booking: Booking,
        candidates: Sequence[Rank],
    ) -> None:
        self._resolver = resolver
        self._job: RenderJob | None = job
        self._replicas = replicas
        self._lookup = lookup
        self._booking = booking
        self._rank = cast(Rank, booking.target)
        self._candidates = candidates
        self._is_following = False
        self._timer: asyncio.TimerHandle | None = None
        self._name = replicas.group, job.request.key
        self._outline = outline = job.request.outline()
        self._has_content = lookup.content is not None  # which its plan has then claimed
        if lookup.wants_render and lookup.may_skip and not resolver.affords_render(outline):
            self._skip()
        # A URL may work only once, and that once is the engine's. And a renderer decodes media on
        # the thread that serving uses, so a request that is in the right place already can wait.
        self.look(not outline.media_urls and (lookup.source == "skipped" or not outline.media_at))

    def _skip(self) -> None:
        resolver, lookup = self._resolver, self._lookup
        lookup.wants_render = self._booking.awaits_layout = False
        resolver.behind["skipped"] += 1
        if not self._rank.cache.follows_events:
            self._remember_content()
            return
        resolver.unrendered.add(self._outline, lookup.overlap)
        if not self._outline.media_urls:
            resolver.skipped[self._name] = self._render_after_all

    def _render_after_all(self) -> None:
        """A repeat has come, which only this one's claim can lead here."""
        self._lookup.wants_render = True
        self.look()

    @property
    def _needs_body(self) -> bool:
        """Events with unknown parents can be placed only by the layout of a prompt sent there."""
        cache = self._rank.cache
        return self._lookup.may_render and (cache.missed_events or bool(cache.orphans))

    @property
    def _is_needed(self) -> bool:
        return bool(self._rank.cache.orphans) and not self._lookup.prompt.exact

    def look(self, may_start: bool = True) -> None:
        lookup, job, behind = self._lookup, self._job, self._resolver.behind
        if job and may_start and lookup.may_render and (lookup.wants_render or self._is_needed):
            render = self._resolver.start_render(
                job, self._replicas, lookup, Urgency.OPTIONAL, self._rank.backend
            )
            lookup.wants_render = False
            if isinstance(render, str):
                behind["shed"] += not lookup.was_shed
                if render == "busy":
                    self._resolver.unrendered.add(self._outline, lookup.overlap)
                elif not lookup.was_shed:
                    self._remember_content()
                lookup.was_shed = True
            else:
                lookup.render, lookup.may_render = render, False
                render.is_excused = bool(self._outline.media_urls)
                render.when_done(self._count)
        if lookup.render and not self._is_following:
            self._is_following = lookup.render.has_followers = True
            lookup.render.sent_to.append(self._rank)
            lookup.render.when_done(self._settle)

    def keep_body(
        self, is_in_the_way: Callable[[], bool], release: Callable[[], None], waited_s: float = 0.0
    ) -> None:
        """From the first token, for as long as the request's events may yet call for a render."""
        self._resolver.skipped.pop(self._name, None)
        self.look()
        if self._needs_body and self._has_unread_events(waited_s) and not is_in_the_way():
            self._timer = asyncio.get_running_loop().call_later(
                LOOK_EVERY_S, self.keep_body, is_in_the_way, release, waited_s + LOOK_EVERY_S
            )
        else:
            self._job = self._timer = None
            release()

    def _has_unread_events(self, waited_s: float) -> bool:
        rank = self._rank
        # If the prompt filled no new block, the output has to fill one.
        due_s = LAST_LOOK_S + SLOW_TOKEN_S * rank.cache.geometry.block_tokens
        due_s += min(rank.stream.lag_s, LONGEST_LAG_S)
        return rank.stream.state == "replaying" or waited_s < due_s

    def close(self, served: bool) -> None:
        self._resolver.skipped.pop(self._name, None)
        if self._timer:
            self._timer.cancel()
        if served and self._job and self._needs_body:
            asyncio.get_running_loop().call_later(LAST_LOOK_S, self.look)

    def _remember_content(self) -> None:
        """It gets no layout after all, so its next turn can find it only by that."""
        if not self._has_content:
            self._has_content = True
            content = self._resolver.contents.prompt(self._replicas.group, self._outline, 0)
            self._lookup.content = content  # for a retry
            self._booking.forecast.also_as(content, self._rank.content_cache, time.monotonic())

    def _count(self, layout: Layout | str) -> None:
        failed = "url_failed" if self._outline.media_urls else "failed"
        self._resolver.behind[failed if isinstance(layout, str) else "done"] += 1

    def _settle(self, layout: Layout | str) -> None:
        if isinstance(layout, str):
            self._remember_content()
            return
        booking, forecast = self._booking, self._booking.forecast
        if self._lookup.source == "content":  # its next turn can go by tokens again
            forecast.also_as(Prompt.whole(layout), self._rank.cache, time.monotonic())
            return
        # Another group has other tokens, so its estimate stands.
        peers = [one.cache for one in self._candidates if one.group == self._replicas.group]
        if (best_tokens := forecast.settle(layout, peers)) is not None:
            others_tokens = booking.best_tokens if len(peers) < len(self._candidates) else 0
            booking.best_tokens = max(best_tokens, others_tokens)
        forecast.learn(layout, time.monotonic())
        for item in layout.media:
            if item.offset + item.length > forecast.prompt.known_tokens:
                self._rank.encoder.store(item.identifier, item.length)
