"""Finds out as much of a request's layout as is worth the wait.

    The request                                     Waits for       Is rendered behind
    is token ids, or is in the memo                 nothing         no
    continues one that is being rendered            that render     as the rows below say
    has a media URL that is new                     nothing         once the engine has fetched it
    has media for a prefix-LM model                 its render
    has one candidate                               nothing         no
    is best found by content, without KV events     nothing         yes
    adds under MIN_NEW_SHARE to a known one         nothing         no
    shares much with an unrendered one              its render, if a hit would save more
    continues a known one from its end              nothing         yes
    is likely to gain more than a render takes      its render
    is any other                                    nothing         yes

One that is left without a layout is also matched by its content.
A sample of the requests that need no render gets one behind, as a check. The other renders behind
are left out while the router is short of CPU time. bench/README.md says what each rule earns.
"""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping

import msgspec
from cachetools import LRUCache

from router.cache.index import CacheIndex
from router.cpu import CpuBudget
from router.engines.identity import Group
from router.fleet.backend import Backend, Rank
from router.fleet.fleet import Replicas, Route
from router.histogram import Histogram
from router.layout.content import ContentLayouts
from router.layout.memo import Averages, Memo, Overlap, Unrendered, shared_tokens
from router.layout.renderers import Render, Renderers, RenderJob, Urgency
from router.protocol.prompt import Layout, Outline, Prompt
from router.settings import RenderSettings

SOURCES = ("rendered", "memo", "token_ids", "extension", "skipped", "awaited", "failed", "content")

# One request in this many, and at most one in this many seconds: the check must cost little.
SAMPLE_EVERY, SAMPLE_GAP_S = 64, 1.0
# A late render counts against its server, so a deadline is this many usual render times,
DEADLINE_RENDERS = 4
# and at least these seconds: more before the first render, since a cold server is slow.
MIN_DEADLINE_S, UNMEASURED_DEADLINE_S = 0.5, 2.0
# Of a request's tokens. One that adds less cannot change the choice, so a later turn is rendered.
MIN_NEW_SHARE = 1 / 32
# What an item in an encoder's cache saves, as a share of computing its tokens.
ENCODER_SHARE = 0.5
# Of a request. If a render is to come, content must find so much more to be worth losing that.
MIN_CONTENT_LEAD = 0.25
# URLs, which bounds their memory. One that is forgotten only counts as new again.
MAX_FETCHED_URLS = 100_000
# The CpuBudget of renders behind. Its least share keeps a saturated router learning and checking.
LEAST_SHARE, IDLE_SHARE, BURST_S = 0.04, 1.0, 0.05
# About what one takes of the router's CPU time, and how much more for each byte of text.
RENDER_CPU_S, BYTE_CPU_S = 400e-6, 15e-9


class Lookup(msgspec.Struct):
    """What is known of a request in one group, and what is left to do after its dispatch."""

    prompt: Prompt
    source: str
    overlap: Overlap | None = None
    wants_render: bool = False
    may_render: bool = False
    may_skip: bool = False  # the render that it wants, for lack of CPU time
    was_shed: bool = False
    render: Render | None = None
    failure: str | None = None
    content: Prompt | None = None  # by its content, if it may get no layout in time
    follows_unrendered: bool = False  # so a gain is expected, and says nothing of other requests
    awaited_earlier: bool = False  # it waited for the render of the request that it continues
    by_tokens: Prompt | None = None  # the `prompt` that its content has replaced

    def go_by_content(self) -> None:
        assert self.content
        self.by_tokens, self.prompt, self.source = self.prompt, self.content, "content"

    @property
    def longest(self) -> Prompt:
        """Content knows how large media items are, but not how dense the text is."""
        other = self.by_tokens
        return other if other and other.total_tokens > self.prompt.total_tokens else self.prompt


class Resolver:
    def __init__(
        self,
        settings: RenderSettings,
        renderers: Renderers,
        index: CacheIndex,
        prefill_seconds: Callable[[Rank, int], float] | None,  # None if the policy ignores caches
        render_s: Mapping[str, Histogram],
    ) -> None:
        self.memo = Memo()
        self.contents = ContentLayouts()
        self.sources: Counter[str] = Counter()
        self.fallbacks: Counter[str] = Counter()
        self.behind: Counter[str] = Counter()  # by outcome
        self.budget = CpuBudget(LEAST_SHARE, IDLE_SHARE, BURST_S)
        self.unrendered = Unrendered()
        # By group and key, of those that are still in prefill: what has one rendered after all.
        self.skipped: dict[Hashable, Callable[[], None]] = {}
        self._settings = settings
        self._always = settings.mode == "always"
        self.renderers = renderers
        self._index = index
        self._prefill_seconds = prefill_seconds
        self._text_s, self._media_s = render_s["text"], render_s["media"]
        self._averages: defaultdict[Group, Averages] = defaultdict(Averages)
        self._renders: dict[Hashable, Render] = {}
        self._endings: defaultdict[Group, dict[int, Render]] = defaultdict(dict)  # by last mark
        self._fetched: LRUCache[int, bool] = LRUCache(MAX_FETCHED_URLS)
        self._unsampled = 0
        self._sampled_at = -math.inf

    async def resolve(self, job: RenderJob, route: Route) -> dict[Hashable, Lookup]:
        """By group."""
        lookups = [self._look_up(job, replicas, route) for replicas in route.groups.values()]
        found = [await lookups[0]] if len(lookups) == 1 else await asyncio.gather(*lookups)
        for replicas, one in zip(route.groups.values(), found, strict=True):
            if not one.prompt.exact and one.source not in ("rendered", "content"):
                self._fall_back(job, replicas, one)
            self.sources["awaited" if one.awaited_earlier and not one.failure else one.source] += 1
        return dict(zip(route.groups, found, strict=True))

    async def render_afresh(self, job: RenderJob, replicas: Replicas) -> Lookup:
        """For an explanation. Nothing is learned from it."""
        outline, render = job.request.outline(), self.renderers.start
        is_off = outline.media_urls and not self._settings.media_urls
        started = "media_urls_off" if is_off else render(job, replicas, Urgency.EXPLAIN)
        result = started if isinstance(started, str) else await started.wait()
        if isinstance(result, Layout):
            lookup = Lookup(Prompt.whole(result), "rendered")
            if self._prefill_seconds and replicas.ranks[1:] and not self._always:
                self._try_content(job, replicas, lookup, is_short=False)
            return lookup
        by_content = self.contents.prompt(replicas.group, outline, job.request.key)
        return Lookup(by_content, "content", failure=result)

    def _fall_back(self, job: RenderJob, replicas: Replicas, lookup: Lookup) -> None:
        """To the request's content, if it gets no layout in time and the memo finds less."""
        outline, group = job.request.outline(), replicas.group
        gets_none = lookup.failure or not lookup.may_render or self.renderers.is_failing(job, group)
        if not (gets_none or job.has_new_urls):
            return
        lookup.content = content = self.contents.prompt(group, outline, job.request.key)
        by_memo, by_content = (self._best_share(one, replicas) for one in (lookup.prompt, content))
        is_coming = not gets_none or (lookup.render and not lookup.render.task.done())
        if by_content < by_memo + (MIN_CONTENT_LEAD if is_coming else 0.0):
            return
        if lookup.wants_render and not job.has_new_urls:  # which shows when renders work again
            self.start_render(job, replicas, lookup, Urgency.OPTIONAL)
        lookup.go_by_content()
        lookup.wants_render = lookup.may_render = False

    def _try_content(
        self, job: RenderJob, replicas: Replicas, lookup: Lookup, is_short: bool
    ) -> bool:
        """Whether it now goes by that. Without events, nothing else finds an unrendered prompt."""
        ranks, group = replicas.ranks, replicas.group
        plain = [rank for rank in ranks if not rank.cache.follows_events]
        goes_unrendered = is_short and len(plain) == len(ranks)
        if not (goes_unrendered or any(rank.content_cache.table.blocks for rank in plain)):
            return False
        if self.renderers.is_failing(job, group):  # which `_fall_back` sees to
            return False
        content = self.contents.prompt(group, job.request.outline(), job.request.key)
        lead = self._best_share(content, replicas) - self._best_share(lookup.prompt, replicas)
        is_preferred = lead >= (0.0 if goes_unrendered else MIN_NEW_SHARE)
        if is_preferred or goes_unrendered:
            lookup.content = content
        if is_preferred:
            lookup.go_by_content()
        return is_preferred

    def affords_render(self, outline: Outline) -> bool:
        """If so, it is paid for."""
        if is_affordable := self.budget.credit_s > 0:
            self.budget.credit_s -= RENDER_CPU_S + BYTE_CPU_S * outline.text_bytes
        return is_affordable

    def _best_share(self, prompt: Prompt, replicas: Replicas) -> float:
        """A share, since tokens by content are of another size than real ones."""
        if not prompt.known_tokens:
            return 0.0
        caches = [rank.cache_for(prompt) for rank in replicas.ranks]
        hits = self._index.match(prompt, caches, time.monotonic())
        return max(hit.tokens for hit in hits) / prompt.total_tokens

    def note_fetched(self, job: RenderJob) -> None:
        """A URL that comes again after an engine has fetched it works more than once."""
        self._fetched.update(dict.fromkeys(_urls_of(job), True))

    async def _look_up(self, job: RenderJob, replicas: Replicas, route: Route) -> Lookup:
        request, group, now = job.request, replicas.group, time.monotonic()
        self.memo.expect(group, replicas.renderer_prints)
        if not self._always:
            if layout := request.own_layout:
                layout.adapter = replicas.adapter
                return Lookup(Prompt.whole(layout), "token_ids")
            if prompt := self.memo.get(group, request.key, now):
                sampled = self._is_sampled(now)
                return Lookup(prompt, "memo", wants_render=sampled, may_render=sampled)
        outline, has_choice = request.outline(), bool(self._prefill_seconds and route.ranks[1:])
        urls = _urls_of(job) if outline.media_urls else ()
        job.has_new_urls = not all(map(self._fetched.get, urls))
        lookup = self._estimate(group, outline, request.key)
        if lookup.source == "skipped" and has_choice and (earlier := self._extended(group, job)):
            await earlier.wait(_deadline_s(self._averages[group], outline))
            lookup = self._estimate(group, outline, request.key)
            lookup.awaited_earlier = True
        if outline.media_urls and not self._settings.media_urls:
            return lookup
        lookup.may_render = True
        # A prefix-LM model hangs on an item that exceeds its budget, and only a layout shows that.
        must_fit = route.settings.prefix_lm and bool(outline.media_at)
        if job.has_new_urls and not (must_fit and all(map(_has_budget, replicas.backends))):
            lookup.wants_render = self._always or has_choice or self._is_sampled(now)
            lookup.may_skip = has_choice and not self._always
            return lookup
        if self._always or must_fit:
            return await self._wait(job, replicas, lookup, None)
        if has_choice and self._try_content(job, replicas, lookup, self.budget.credit_s <= 0):
            lookup.wants_render = lookup.may_skip = True
            return lookup
        lookup.wants_render = self._is_sampled(now)
        if has_choice and self._is_worth_waiting(job, replicas, lookup):
            deadline_s = _deadline_s(self._averages[group], outline)
            return await self._wait(job, replicas, lookup, deadline_s)
        return lookup

    def _estimate(self, group: Group, outline: Outline, request_key: int) -> Lookup:
        overlap = self.memo.overlap(group, outline)
        guess = self._averages[group].guess(outline, overlap, request_key)
        extends = overlap and (overlap.is_whole or 2 * overlap.tokens >= guess.total_tokens)
        return Lookup(guess, "extension" if extends else "skipped", overlap)

    def _extended(self, group: Group, job: RenderJob) -> Render | None:
        """The render, still in progress, of a request that this one continues."""
        endings = self._endings[group]
        if not endings or (group, job.request.key) in self._renders:
            return None
        return next(map(endings.get, endings.keys() & job.request.outline().digests), None)

    def _is_worth_waiting(self, job: RenderJob, replicas: Replicas, lookup: Lookup) -> bool:
        """Also notes whether the request wants a render behind it."""
        outline, averages = job.request.outline(), self._averages[replicas.group]
        guess, overlap = lookup.prompt, lookup.overlap
        new_tokens = guess.total_tokens - guess.known_tokens
        if overlap and new_tokens < MIN_NEW_SHARE * guess.total_tokens:
            # With no new text it is a repeat, whose media URLs have expired from the memo.
            lookup.wants_render |= overlap.text_bytes == outline.text_bytes
            return False
        lookup.may_skip, lookup.wants_render = not lookup.wants_render, True
        lookup.follows_unrendered = self.unrendered.is_followed(outline, overlap)
        if overlap and overlap.is_whole and not lookup.follows_unrendered:
            return False
        # An identical request that is being rendered is about to be held somewhere.
        name = replicas.group, job.request.key
        if render_after_all := self.skipped.pop(name, None):
            render_after_all()
        is_repeat = name in self._renders
        share = 1.0 if is_repeat or lookup.follows_unrendered else averages.gains[lookup.source]
        assert self._prefill_seconds
        gain_s = share * self._prefill_seconds(replicas.ranks[0], new_tokens)
        return gain_s >= averages.render_seconds(outline)

    def _is_sampled(self, now: float) -> bool:
        self._unsampled += 1
        if self._unsampled < SAMPLE_EVERY or now - self._sampled_at < SAMPLE_GAP_S:
            return False
        self._unsampled, self._sampled_at = 0, now
        return True

    async def _wait(
        self, job: RenderJob, replicas: Replicas, lookup: Lookup, deadline_s: float | None
    ) -> Lookup:
        result: Layout | Render | str = self.start_render(job, replicas, lookup, Urgency.NEEDED)
        if isinstance(result, Render):
            lookup.render = result
            result = await result.wait(deadline_s)
        if isinstance(result, Layout):
            return Lookup(Prompt.whole(result), "rendered")
        self.fallbacks[result] += 1
        lookup.source, lookup.failure = "failed", result
        lookup.wants_render = lookup.may_render = False
        return lookup

    def start_render(
        self,
        job: RenderJob,
        replicas: Replicas,
        lookup: Lookup,
        urgency: Urgency,
        avoid: Backend | None = None,
    ) -> Render | str:
        name: Hashable = object() if self._always else (replicas.group, job.request.key)
        shared = self._renders.get(name)
        if shared and not shared.task.cancelling():
            return shared
        render = self.renderers.start(job, replicas, urgency, avoid)
        if isinstance(render, str):
            return render
        self._renders[name], before = render, msgspec.structs.replace(lookup, render=None)
        endings, ending = self._endings[replicas.group], (job.request.outline().digests or [0])[-1]
        if not self._always:
            endings[ending] = render

        def land(result: Layout | str) -> None:
            if self._renders.get(name) is render:
                del self._renders[name]
            if endings.get(ending) is render:
                del endings[ending]
            if isinstance(result, Layout):
                self._learn(job, replicas, before, render, result)

        render.when_done(land)
        return render

    def _learn(
        self, job: RenderJob, replicas: Replicas, before: Lookup, render: Render, layout: Layout
    ) -> None:
        group = replicas.group
        outline, averages = job.request.outline(), self._averages[group]
        (self._media_s if outline.media_at else self._text_s).observe(render.seconds)
        averages.learn(outline, layout, render.seconds)
        if self._always and not outline.media_urls:  # whose next turn may not wait
            return
        lasts_s = self._settings.media_url_ttl_s if outline.media_urls else math.inf
        self.memo.put(group, job.request.key, outline, layout, time.monotonic() + lasts_s)
        others = [rank for rank in replicas.ranks if rank not in render.sent_to]
        is_foreseen = before.follows_unrendered or (before.overlap and before.overlap.is_whole)
        if others and before.source in averages.gains and not is_foreseen:
            averages.learn_gain(before.source, self._share_found(before.prompt, layout, others))

    def _share_found(self, guess: Prompt, layout: Layout, ranks: list[Rank]) -> float:
        """How much of what the guess did not know one of the ranks holds."""
        # From the true fork, or the estimate's own error would pass for a gain.
        shared, whole = shared_tokens(guess.layout, layout), Prompt.whole(layout)
        caches, now = [rank.cache for rank in ranks], time.monotonic()
        gains: list[float] = [hit.tokens for hit in self._index.match(whole, caches, now)]
        for at, rank in enumerate(ranks) if layout.media else ():
            gains[at] += ENCODER_SHARE * sum(
                item.length
                for item in layout.media
                if item.offset >= max(gains[at], shared) and item.identifier in rank.encoder
            )
        if shared and any(gains):
            known = self._index.match(Prompt(layout, shared, len(layout), False), caches, now)
            gains = [gain - hit.tokens for gain, hit in zip(gains, known, strict=True)]
        gained = max(0.0, *gains)
        return min(1.0, gained / max(1, whole.total_tokens - shared))


def _deadline_s(averages: Averages, outline: Outline) -> float:
    usual_s = averages.render_seconds(outline)
    return max(DEADLINE_RENDERS * usual_s, MIN_DEADLINE_S) if usual_s else UNMEASURED_DEADLINE_S


def _urls_of(job: RenderJob) -> list[int]:
    """Each caller's own, so that none can tell which URLs another has sent."""
    return [url ^ job.request.scope for url in job.request.outline().media_urls]


def _has_budget(backend: Backend) -> bool:
    return backend.budget_tokens < math.inf
