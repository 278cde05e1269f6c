"""The renderers of each group of backends, and one render's way through them."""

import asyncio
import enum
import functools
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from router.fleet.backend import PROBE_TIMEOUT_S, Backend, Intervals
from router.fleet.fleet import GroupRoute
from router.fleet.identity import Group, identify
from router.fleet.notices import Notices
from router.fleet.upstream import ShortageError, UnreachableError, Upstream, describe
from router.protocol.apis import Api
from router.protocol.layout import Layout
from router.render.job import Job
from router.render.renderer import DOWN, Lane, Renderer
from router.settings import RenderSettings
from router.tasks import cancel_all

_RENDERERS_FAULTS = frozenset({"timeout", "unreachable", "error", "bad_reply", "too_large"})


class Urgency(float, enum.Enum):
    """How loaded a lane may be, in multiples of its slots, and still take a render."""

    OPTIONAL = 0.5
    NEEDED = 16.0
    EXPLAIN = 32.0


class Attempt:
    """One render on one renderer. It has its place in the lane from the start."""

    def __init__(self, renderer: Renderer, lane: Lane) -> None:
        self.renderer = renderer
        self.seconds = 0.0
        self._lane = lane
        self._started = False
        self.may_strike = True
        self._open = True
        lane.load += 1

    async def run(self, job: Job, part: GroupRoute, timeout_s: float) -> Layout | str:
        result: Layout | str
        try:
            async with asyncio.timeout(timeout_s), self._lane.free:
                self._started, started_at = True, time.monotonic()
                result = await self.renderer.render(job, self._model(job, part), part.adapter)
                self.seconds = time.monotonic() - started_at
        except TimeoutError:
            result = "timeout" if self._started else "busy"
        finally:
            self.close()
        if isinstance(result, Layout):
            self._lane.breaker.succeed()
            self.renderer.notices.clear(self._lane.topic)
        elif result in _RENDERERS_FAULTS:
            self.strike()
        return result

    def close(self) -> None:
        if self._open:
            self._open = False
            self._lane.load -= 1

    def strike(self) -> None:
        if self._started and self.may_strike:
            self.may_strike = False
            self._lane.breaker.fail(time.monotonic())
            if self._lane.breaker.tripped:
                self.renderer.notices.warn(
                    self._lane.topic,
                    "fails to render, or is too slow, so requests are routed by load until it "
                    "recovers. See its log, or add render servers with --render.",
                )

    def _model(self, job: Job, part: GroupRoute) -> str | None:
        """An adapter shares its base model's layout, and a render server may not know of it."""
        identity = self.renderer.identity
        own = identity.base if identity else None
        if identity and own and job.request.model and job.request.model not in identity.cards:
            return own.id
        base = own or part.backends[0].identity.base
        return base.id if part.adapter and base else None


class _Watch(NamedTuple):
    renderer: Renderer
    probed: asyncio.Event
    task: asyncio.Task[None]


class RenderPool:
    def __init__(
        self,
        upstream: Upstream,
        settings: RenderSettings,
        credentials: Mapping[str, str],
        intervals: Intervals,
    ) -> None:
        self.dedicated: list[Renderer] = []
        self._timeout_s = settings.timeout_s
        self.notices = Notices("The renderers")
        self._upstream = upstream
        self._credentials = credentials
        self._intervals = intervals
        self._own: WeakKeyDictionary[Backend, Renderer] = WeakKeyDictionary()
        self._unrendered: dict[Group, set[Api]] = {}
        self._unmatched: dict[Group, Notices] = {}
        self._turn = 0
        self._watches: dict[str, _Watch] = {}
        self._tasks: set[asyncio.Task[object]] = set()

    @property
    def probed(self) -> list[asyncio.Event]:
        return [watch.probed for watch in self._watches.values()]

    async def keep(self, urls: Iterable[str]) -> None:
        """Makes these the render servers. Renders that are open on others run to their end."""
        before = self._watches
        self._watches = {
            url: before.pop(url) if url in before else self._start_watching(url)
            for url in dict.fromkeys(urls)
        }
        self.dedicated = [watch.renderer for watch in self._watches.values()]
        await cancel_all([watch.task for watch in before.values()])

    async def close(self) -> None:
        await self.keep(())
        await cancel_all(self._tasks)

    def reserve(
        self, job: Job, group: Group, part: GroupRoute, urgency: Urgency, avoid: str | None = None
    ) -> Attempt | str:
        """The least loaded lane, and not on `avoid` if there is a choice. Or why there is none.

        A tripped lane whose pause is over gets a copy of the job, which nobody waits for.
        """
        now = time.monotonic()
        serving = self._serving(group, part)
        renderers = [one for one in serving if one.reachable and one.url not in job.refused_by]
        if not renderers:
            return "unreachable"
        renderers = [renderer for renderer in renderers if not renderer.lacks(job.api, now)]
        if not renderers:
            self._unrendered.setdefault(group, set()).add(job.api)
            self.notices.warn(
                f"route in {group}",
                f"of {part.backends[0].url} and its like have no {job.api.render_path}, so those "
                "requests are routed by load alone. Start the engines with --enable-scale-out, "
                "or name a render server with --render.",
            )
            return "no_route"
        self._turn += 1
        first = self._turn % len(renderers)
        has_media = bool(job.request.outline().media_at)
        lanes = [
            (renderer, renderer.media if has_media else renderer.text)
            for renderer in renderers[first:] + renderers[:first]
        ]
        working = [(renderer, lane) for renderer, lane in lanes if not lane.breaker.tripped]
        if urgency is Urgency.EXPLAIN:
            working = working or lanes
        elif len(working) < len(lanes):
            self._try_again(job, part, lanes, now)
        if not working:
            return "circuit_open"
        renderer, lane = min(
            working, key=lambda pair: (pair[0].url == avoid, pair[0].media.load > 0, pair[1].load)
        )
        if lane.load >= lane.slots / 2:
            renderer, lane = min(working, key=lambda pair: pair[1].load)
        return Attempt(renderer, lane) if lane.load < urgency.value * lane.slots else "busy"

    def note_rendered(self, group: Group, api: Api) -> None:
        if apis := self._unrendered.get(group):
            apis.discard(api)
            if not apis:
                self.notices.clear(f"route in {group}")

    def _try_again(
        self, job: Job, part: GroupRoute, lanes: list[tuple[Renderer, Lane]], now: float
    ) -> None:
        for renderer, lane in lanes:
            if lane.breaker.tripped and not lane.load and not lane.breaker.is_paused(now):
                trial = asyncio.create_task(Attempt(renderer, lane).run(job, part, self._timeout_s))
                self._tasks.add(trial)
                trial.add_done_callback(self._tasks.discard)

    def _serving(self, group: Group, part: GroupRoute) -> list[Renderer]:
        known = [(one, one.identity.group) for one in self.dedicated if one.identity]
        matching = [renderer for renderer, its_group in known if its_group.agrees_with(group)]
        # The operator keeps render off the engines, and a dead render server does not change that.
        if matching or (self.dedicated and not known):
            if warned := self._unmatched.pop(group, None):
                warned.clear("differs")
            return matching
        for renderer, its_group in known[:1]:
            self._unmatched[group] = part.backends[0].notices
            self._unmatched[group].warn(
                "differs",
                f"runs vLLM {group.version} with {group.model}, and {renderer.url} runs "
                f"{its_group.version} with {its_group.model}, so it cannot render for this backend "
                "and its like. Give them a render server with the same version and --model.",
            )
        well = [one for one in part.backends if any(rank.is_up for rank in one.ranks.values())]
        return [self._own_renderer(backend) for backend in well or part.backends]

    def _own_renderer(self, backend: Backend) -> Renderer:
        renderer = self._own.get(backend)
        if renderer is None:
            renderer = self._own[backend] = Renderer(backend.url, self._upstream)
            renderer.notices = backend.notices
        if not renderer.reachable:
            backend.note_unreachable()  # its probes decide from here on
            renderer.reachable = True
            renderer.notices.clear(DOWN)
        renderer.identity = backend.identity
        return renderer

    def _start_watching(self, url: str) -> _Watch:
        renderer, probed = Renderer(url, self._upstream), asyncio.Event()
        return _Watch(renderer, probed, asyncio.create_task(self._watch(renderer, probed)))

    async def _watch(self, renderer: Renderer, probed: asyncio.Event) -> None:
        get = functools.partial(self._get, renderer.url)
        due_at = 0.0
        while True:
            if not renderer.reachable or time.monotonic() >= due_at:
                try:
                    renderer.identity, renderer.reachable = await identify(get), True
                    renderer.notices.clear(DOWN)
                    due_at = time.monotonic() + self._intervals.identify_s
                except ShortageError:
                    pass
                except OSError as error:
                    if renderer.identity is None or isinstance(error, UnreachableError):
                        renderer.reachable = renderer.identity is None
                        renderer.notices.warn(DOWN, f"cannot render, {describe(error)}: start it.")
                probed.set()
            await asyncio.sleep(self._intervals.probe_s)

    async def _get(self, url: str, path: str) -> tuple[int, bytes]:
        return await self._upstream.fetch(url, path, self._credentials, timeout_s=PROBE_TIMEOUT_S)
