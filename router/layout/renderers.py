"""Has requests rendered: by the render servers that match a group, or else by its own engines."""

import asyncio
import contextlib
import enum
import functools
import itertools
import re
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from router.engines.base import Failure, LayoutRoute
from router.engines.identity import Group
from router.fleet.backend import Backend, Rank
from router.fleet.fleet import Fleet, Replicas
from router.fleet.health import STRIKES, Breaker
from router.fleet.levels import LEVELS
from router.layout.room import able_to_render
from router.log import Warnings
from router.media.rewrite import Rewriter
from router.protocol.apis import Api
from router.protocol.errors import ApiError
from router.protocol.jsontext import split_object
from router.protocol.prompt import Layout
from router.protocol.request import Request
from router.tasks import cancel_all
from router.upstream import ReplyTooLargeError, ShortageError, UnreachableError, Upstream

_RENDERERS_FAULTS = ("timeout", "unreachable", "error", "bad_reply", "too_large")
FAILURES = (*_RENDERERS_FAULTS, "no_route", "rejected", "busy", "circuit_open")
MAX_RESPLIT_BYTES = 4 << 20
TEXT_SLOTS, MEDIA_SLOTS = 16, 4
MISSING_ROUTE_PAUSE_S = 600.0  # the longest; a restart, which may bring the route, ends it
WRONG_REFUSALS_TO_WARN, SUCCESSES_TO_FORGET = 3, 100


class Urgency(float, enum.Enum):
    """How loaded a lane may be, in multiples of its slots, and still take a render."""

    OPTIONAL = 0.5
    NEEDED = 16.0
    EXPLAIN = 32.0


class LayoutQuestion(NamedTuple):
    url: str
    route: LayoutRoute
    fields: Mapping[str, Any]  # to add to the body
    headers: Mapping[str, str]
    adapter: str | None


# The status, and the reply if it holds no layout.
LayoutAnswer = tuple[int, Layout | bytes]
Fetch = Callable[[LayoutQuestion, Sequence[bytes]], Awaitable[LayoutAnswer]]


async def fetch_layout(
    upstream: Upstream, question: LayoutQuestion, body: Sequence[bytes]
) -> LayoutAnswer:
    """Raises OSError."""
    url, route, fields, headers, adapter = question
    status, reply = await upstream.fetch(url, route.path, headers, with_fields(body, fields))
    try:
        return status, route.parse(reply, adapter) if status == 200 else reply
    except ValueError:
        return status, b""


class RenderJob(msgspec.Struct):
    api: Api
    request: Request
    body: Sequence[bytes]
    headers: Mapping[str, str]  # as the engine gets them
    refused_by: Container[Backend] = ()  # those that do not take its key
    rewriter: Rewriter | None = None
    fetch: Fetch | None = None  # if another process had better ask
    has_new_urls: bool = False  # that no engine has fetched yet, and that may work only once
    was_too_long: bool = False  # for a renderer, though perhaps not for every engine
    refusal: tuple[int, bytes] | None = None  # a renderer's status and reply


class Lane:
    """A server has one for text and one for media, so that neither holds up the other."""

    def __init__(self, slots: int, topic: str) -> None:
        self.topic = topic
        self.slots = slots
        self.load = 0  # rendering or waiting for a slot
        self.free = asyncio.Semaphore(slots)
        self.breaker = Breaker()


@dataclass(slots=True)
class RendererState:
    text: Lane = field(default_factory=lambda: Lane(TEXT_SLOTS, "render text"))
    media: Lane = field(default_factory=lambda: Lane(MEDIA_SLOTS, "render media"))
    wrong_refusals: int = 0  # of requests that an engine then served
    successes: int = 0  # since the last of those


Slot = tuple[Backend, RendererState, Lane]


class Renderers:
    def __init__(self, fleet: Fleet, upstream: Upstream, timeout_s: float) -> None:
        self.fetch: Fetch = functools.partial(fetch_layout, upstream)
        self.timeout_s = timeout_s
        self.tasks: set[asyncio.Task[Layout | str]] = set()
        self._fleet = fleet
        self._states: WeakKeyDictionary[Backend, RendererState] = WeakKeyDictionary()
        self._unmatched: dict[Group, Warnings] = {}
        # What the last render achieved: by group, and then by API and whether it had media.
        self._levels: defaultdict[Group, dict[tuple[Api, bool], str]] = defaultdict(dict)
        self._turn = 0

    async def close(self) -> None:
        await cancel_all(self.tasks)

    def state_of(self, server: Backend) -> RendererState:
        return self._states.get(server) or self._states.setdefault(server, RendererState())

    def is_failing(self, job: RenderJob, group: Group) -> bool:
        """Whether the last request of its kind got no layout."""
        return self._levels[group].get(_kind(job)) == "content"

    def note_level(self, replicas: Replicas, kind: tuple[Api, bool], level: str) -> None:
        """A group's level is the best that any kind of request gets."""
        levels = self._levels[replicas.group]
        levels[kind] = level
        best = min(levels.values(), key=LEVELS["layouts"].index)
        for backend in replicas.backends:
            if backend.levels["layouts"] != best:  # if renders fail, another warning says why
                lacks_flag = any(one.missing_routes for one in replicas.backends)
                backend.set_level("layouts", best, lacks_flag)

    def note_wrong_layouts(self, backend: Backend, request: Request, api: Api) -> None:
        """A tokenize route may skip what the engine does for some models. Content does better."""
        if backend.levels["layouts"] == "tokenize":
            alike = [one for one in self._fleet.backends.values() if one.group == backend.group]
            for one, route in itertools.product(alike, backend.engine.layout_routes(api, request)):
                _pause(one, route.path, for_long=True)

    def start(
        self, job: RenderJob, replicas: Replicas, urgency: Urgency, avoid: Backend | None = None
    ) -> "Render | str":
        """Or one of FAILURES."""
        slot = self.choose(job, replicas, urgency, avoid)
        if not isinstance(slot, str):
            return Render(self, job, replicas, slot, urgency)
        if slot != "busy":
            self.note_level(replicas, _kind(job), "content")
        return slot

    def choose(
        self, job: RenderJob, replicas: Replicas, urgency: Urgency, avoid: Backend | None
    ) -> Slot | str:
        """The least loaded lane, and not on `avoid` if there is a choice. Or why there is none."""
        now, has_media = time.monotonic(), bool(job.request.outline().media_at)
        servers, engines = self._serving(replicas), replicas.backends
        if job.refused_by:
            servers = [one for one in servers if one not in job.refused_by]
            engines = [one for one in engines if one not in job.refused_by]
        if not (servers := able_to_render(servers, engines, job.request, job.was_too_long)):
            return "unreachable"
        for route in servers[0].engine.layout_routes(job.api, job.request):
            path = route.path
            if offering := [x for x in servers if not x.missing_routes or _offers(x, path, now)]:
                break
        else:
            return "no_route"
        self._turn = first = (self._turn + 1) % len(offering)
        slots, working = [], []
        for server in offering[first:] + offering[:first]:
            state = self.state_of(server)
            slots.append(slot := (server, state, lane := state.media if has_media else state.text))
            if not lane.breaker.is_open:
                if not (lane.load or state.media.load or server is avoid):
                    return slot  # none is better, and a large fleet is long to go through
                working.append(slot)
            elif (
                urgency is not Urgency.EXPLAIN
                and not lane.load
                and now >= lane.breaker.paused_until
            ):
                Render(self, job, replicas, slot, None)  # a trial, which nobody waits for
        if not working and urgency is not Urgency.EXPLAIN:
            return "circuit_open"
        slots = working or slots
        slot = min(slots, key=lambda one: (one[0] is avoid, one[1].media.load > 0, one[2].load))
        if slot[2].load >= slot[2].slots / 2:
            slot = min(slots, key=lambda one: one[2].load)
        return slot if slot[2].load < urgency * slot[2].slots else "busy"

    def _serving(self, replicas: Replicas) -> list[Backend]:
        group, engine = replicas.group, replicas.backends[0].engine
        if not self._fleet.render_servers:
            return _engines_that_render(replicas)
        servers = [one for one in self._fleet.render_servers.values() if one.engine is engine]
        servers = [one for one in servers if one.listing or one.identity.needs_key] or servers
        # The operator keeps render off the engines, and a dead render server does not change that.
        if matching := [one for one in servers if one.group.agrees_with(group)]:
            if warned := self._unmatched.pop(group, None):
                warned.pop("differs", None)
            return [one for one in matching if one.usable]
        # One that differs only in its fingerprint has a warning of its own.
        if (other := next(iter(servers), None)) and not other.group.agrees_with(group.family):
            self._unmatched[group] = replicas.backends[0].warnings
            self._unmatched[group].warn(
                "differs",
                f"runs version {group.version} with {group.model}, and {other.url} runs "
                f"{other.group.version} with {other.group.model}, so it cannot render for this "
                "backend and its like. Give them a render server with the same version and model.",
            )
        return _engines_that_render(replicas)


def _engines_that_render(replicas: Replicas) -> list[Backend]:
    well = {rank.backend: None for rank in replicas.ranks if not rank.health.is_ejected}
    return [one for one in well or replicas.backends if one.usable]


class Render:
    """A render in progress, which identical requests share. It has its slot from the start."""

    def __init__(
        self,
        renderers: Renderers,
        job: RenderJob,
        replicas: Replicas,
        slot: Slot,
        urgency: Urgency | None,  # of a second try, if there is to be one
    ) -> None:
        self.seconds = 0.0
        self.sent_to: list[Rank] = []  # where requests went without waiting for it
        self.has_followers = False  # requests that want the layout, and do not wait
        self.is_excused = False  # its media URLs may be used up, which is not the renderer's fault
        self._renderers = renderers
        self._server, self._state, self._lane = slot
        self._lane.load += 1
        self._waiters = self._refused_with = 0
        self._may_strike = False
        self._note_level = functools.partial(renderers.note_level, replicas, _kind(job))
        self.task = asyncio.create_task(self._run(job, replicas, urgency))
        self.task.add_done_callback(self._tidy)
        renderers.tasks.add(self.task)

    def _tidy(self, task: asyncio.Task[Layout | str]) -> None:
        self._lane.load -= 1
        self._renderers.tasks.remove(task)
        # Until it is asked, a task keeps its cancellation, whose frames refer to this and the body.
        if task.cancelled():
            with contextlib.suppress(asyncio.CancelledError):
                task.result()

    def when_done(self, callback: Callable[[Layout | str], None]) -> None:
        """With the layout, or one of FAILURES."""
        self.task.add_done_callback(
            lambda task: callback("timeout" if task.cancelled() else task.result())
        )

    async def wait(self, deadline_s: float | None = None) -> Layout | str:
        self._waiters += 1
        try:
            await asyncio.wait([self.task], timeout=deadline_s)
        except asyncio.CancelledError:
            if self._waiters == 1 and not self.has_followers:
                self.task.cancel()
            raise
        finally:
            self._waiters -= 1
        if not self.task.done():
            self.has_followers = True
            self._strike()
        return self.task.result() if self.task.done() and not self.task.cancelled() else "timeout"

    def blame_if_rejected(self) -> None:
        """For a request that an engine has served, so that the client was not at fault."""
        if self._refused_with or not self.task.done():
            self.when_done(self._blame)

    def _blame(self, result: Layout | str) -> None:
        if result == "rejected" and not self.is_excused:
            self._note_level("content")
            self._state.wrong_refusals, self._state.successes = self._state.wrong_refusals + 1, 0
            if self._state.wrong_refusals >= WRONG_REFUSALS_TO_WARN:
                self._server.advise("render refuses", True, self._refused_with)

    def _strike(self) -> None:
        if self._may_strike and not self.is_excused:
            self._may_strike = False
            self._lane.breaker.fail()
            self._server.warnings.warn(
                self._lane.topic,
                "fails to render, or is too slow, so requests are routed by content until it "
                "recovers. See its log, or add render servers with --render.",
                self._lane.breaker.is_open,
            )

    async def _run(
        self, job: RenderJob, replicas: Replicas, urgency: Urgency | None
    ) -> Layout | str:
        result: Layout | str = "busy"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._renderers.timeout_s), self._lane.free:
                self._may_strike, started_at, result = True, time.monotonic(), "timeout"
                result = await self._ask(job, replicas)
                self.seconds = time.monotonic() - started_at
        if isinstance(result, Layout):
            self._note_success()
        elif result in _RENDERERS_FAULTS:
            self._strike()
        has_outgrown = result == "rejected" and job.was_too_long
        if urgency and (has_outgrown or result in ("unreachable", "no_route")):
            slot = self._renderers.choose(job, replicas, urgency, self._server)
            if not isinstance(slot, str):
                self._lane.load -= 1
                self._server, self._state, self._lane = slot
                self._lane.load += 1
                return await self._run(job, replicas, None)
        if result == "no_route" or (result in _RENDERERS_FAULTS and not self.is_excused):
            self._note_level("content")
        return result

    def _note_success(self) -> None:
        state, warnings = self._state, self._server.warnings
        self._lane.breaker.succeed()
        warnings.pop(self._lane.topic, None)
        if self._lane is state.media:
            warnings.pop("tensors", None)
        state.successes += 1
        if state.successes == SUCCESSES_TO_FORGET:
            state.wrong_refusals = 0
            warnings.pop("render refuses", None)

    async def _ask(self, job: RenderJob, replicas: Replicas) -> Layout | str:
        server, rewriter, now = self._server, job.rewriter, time.monotonic()
        routes = server.engine.layout_routes(job.api, job.request)
        if not (route := next((one for one in routes if _offers(server, one.path, now)), None)):
            return "no_route"
        cache = f"{server.url}/render"  # an engine keeps what it renders apart from what it serves
        model = self._model(job, replicas)
        fields = {**route.fields, "model": model} if model else route.fields
        question = LayoutQuestion(server.url, route, fields, job.headers, replicas.adapter)
        try:
            body = await rewriter.body(cache) if rewriter else job.body
            status, reply = await (job.fetch or self._renderers.fetch)(question, body)
        except ReplyTooLargeError:
            too_slow = "renders with tensors, which is too slow to use: upgrade it."
            server.warnings.warn("tensors", too_slow)
            return "too_large"
        except OSError as error:
            if isinstance(error, UnreachableError):
                server.note_unreachable()
            return "busy" if isinstance(error, ShortageError) else "unreachable"
        if status == 200 and rewriter:
            rewriter.note_delivered(cache)
        if isinstance(reply, Layout):
            reply.salt = reply.salt or job.request.salt
            if server.missing_routes.pop(route.path, None):
                server.warnings.pop(route.path, None)
            self._note_level(route.level)
            return reply
        if status == 200:
            return "bad_reply"
        failure = server.engine.diagnose(status, reply)
        if rewriter and rewriter.note_refusal(cache, failure):
            return await self._ask(job, replicas)
        if Failure.NO_ROUTE in failure:
            _pause(server, route.path)
            lacks = f"has no {route.path}, so those requests are matched by content: upgrade it."
            renders_others = not server.ranks or server.levels["layouts"] == "render"
            server.warnings.warn(route.path, lacks, renders_others and route.level == "render")
            return await self._ask(job, replicas)
        self._refused_with, job.refusal = status, (status, reply)
        if Failure.TOO_LONG in failure:
            lengths = {one.max_model_len for one in (server, *replicas.backends)}
            job.was_too_long = server.max_model_len < max(lengths)
        is_clients = Failure.BAD_MEDIA in failure or (400 <= status < 500 and status != 429)
        return "rejected" if is_clients else "error"

    def _model(self, job: RenderJob, replicas: Replicas) -> str | None:
        """An adapter shares its base model's layout, and a render server may not know of it."""
        identity, model = self._server.identity, job.request.model
        if identity.base and model and model not in identity.cards:
            return identity.base.id
        base = identity.base or replicas.backends[0].identity.base
        return base.id if replicas.adapter and base else None


def _kind(job: RenderJob) -> tuple[Api, bool]:
    return job.api, bool(job.request.outline().media_at)


def _offers(server: Backend, path: str, now: float) -> bool:
    return path not in server.missing_routes or now >= server.missing_routes[path].paused_until


def _pause(server: Backend, path: str, for_long: bool = False) -> None:
    breaker = server.missing_routes.setdefault(path, Breaker(MISSING_ROUTE_PAUSE_S))
    breaker.fail(STRIKES)
    if for_long:
        breaker.paused_until = time.monotonic() + MISSING_ROUTE_PAUSE_S


def with_fields(body: Sequence[bytes], fields: Mapping[str, Any]) -> list[bytes]:
    """The client's own bytes, with these fields last.

    Of two equal keys vLLM's Python frontend takes the later, and its Rust frontend refuses both.
    So the client's own are dropped, unless splitting the body would hold up the loop.
    """
    pieces = list(body)
    if not fields:
        return pieces
    if sum(map(len, pieces)) <= MAX_RESPLIT_BYTES:
        whole = b"".join(pieces)
        if _finder(*fields)(whole):
            with contextlib.suppress(ApiError, ValueError, RecursionError):
                return [msgspec.json.encode({**split_object(whole), **fields})]
    while len(pieces) > 1 and b"}" not in pieces[-1]:
        pieces.pop()
    return [*pieces[:-1], pieces[-1].rpartition(b"}")[0], b"," + msgspec.json.encode(fields)[1:]]


@functools.lru_cache(64)
def _finder(*names: str) -> Callable[[bytes], object]:
    """Finds any of them in one pass."""
    return re.compile(b'"(?:%b)"' % b"|".join(re.escape(x.encode()) for x in names)).search
