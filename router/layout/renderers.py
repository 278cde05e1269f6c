"""Has requests rendered: by the render servers that match a group, or else by its own engines."""

import asyncio
import contextlib
import enum
import time
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from router.engines.base import Failure
from router.engines.identity import Group
from router.fleet.backend import Backend, Rank
from router.fleet.fleet import Fleet, Replicas
from router.fleet.health import Breaker
from router.log import Warnings
from router.media.rewrite import Rewriter
from router.protocol.apis import Api
from router.protocol.jsontext import to_json
from router.protocol.prompt import Layout
from router.protocol.request import Request
from router.tasks import cancel_all
from router.upstream import ReplyTooLargeError, ShortageError, UnreachableError, Upstream

_RENDERERS_FAULTS = ("timeout", "unreachable", "error", "bad_reply", "too_large")
FAILURES = (*_RENDERERS_FAULTS, "no_route", "rejected", "busy", "circuit_open")
TEXT_SLOTS, MEDIA_SLOTS = 16, 4
MISSING_ROUTE_PAUSE_S = 10.0
WRONG_REFUSALS_TO_WARN, SUCCESSES_TO_FORGET = 3, 100


class Urgency(float, enum.Enum):
    """How loaded a lane may be, in multiples of its slots, and still take a render."""

    OPTIONAL = 0.5
    NEEDED = 16.0
    EXPLAIN = 32.0


@dataclass(slots=True)
class RenderJob:
    api: Api
    request: Request
    body: Sequence[bytes]
    headers: Mapping[str, str]  # as the engine gets them
    refused_by: Container[Backend] = ()  # those that do not take its key
    rewriter: Rewriter | None = None
    has_new_urls: bool = False  # that no engine has fetched yet, and that may work only once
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
    lacks_until: dict[Api, float] = field(default_factory=dict)
    wrong_refusals: int = 0  # of requests that an engine then served
    successes: int = 0  # since the last of those


Slot = tuple[Backend, RendererState, Lane]


class Renderers:
    def __init__(self, fleet: Fleet, upstream: Upstream, timeout_s: float) -> None:
        self.warnings = Warnings("The renderers")
        self.upstream = upstream
        self.timeout_s = timeout_s
        self.tasks: set[asyncio.Task[Layout | str]] = set()
        self._fleet = fleet
        self._states: WeakKeyDictionary[Backend, RendererState] = WeakKeyDictionary()
        self._unmatched: dict[Group, Warnings] = {}
        self._turn = 0

    async def close(self) -> None:
        await cancel_all(self.tasks)

    def state_of(self, server: Backend) -> RendererState:
        return self._states.get(server) or self._states.setdefault(server, RendererState())

    def start(
        self, job: RenderJob, replicas: Replicas, urgency: Urgency, avoid: Backend | None = None
    ) -> "Render | str":
        """Or one of FAILURES."""
        slot = self.choose(job, replicas, urgency, avoid)
        return slot if isinstance(slot, str) else Render(self, job, replicas, slot, urgency)

    def choose(
        self, job: RenderJob, replicas: Replicas, urgency: Urgency, avoid: Backend | None
    ) -> Slot | str:
        """The least loaded lane, and not on `avoid` if there is a choice. Or why there is none."""
        now, has_media = time.monotonic(), bool(job.request.outline().media_at)
        servers = [one for one in self._serving(replicas) if one not in job.refused_by]
        states = zip(servers, map(self.state_of, servers), strict=True)
        slots = [
            (server, state, state.media if has_media else state.text)
            for server, state in states
            if now >= state.lacks_until.get(job.api, 0.0)
        ]
        if not servers:
            return "unreachable"
        if not slots:
            engine, url = servers[0].engine, replicas.backends[0].url
            advice = engine.ADVICE["no render"].format(url, engine.render_request(job.api, None)[0])
            self.warnings.warn(f"{job.api.name} in {replicas.group}", advice)
            return "no_route"
        self._turn = first = (self._turn + 1) % len(slots)
        working = []
        for slot in slots[first:] + slots[:first]:
            if not (lane := slot[2]).breaker.is_open:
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
        return slot if slot[2].load < urgency.value * slot[2].slots else "busy"

    def _serving(self, replicas: Replicas) -> list[Backend]:
        servers, group = self._fleet.render_servers.values(), replicas.group
        # The operator keeps render off the engines, and a dead render server does not change that.
        if matching := [one for one in servers if one.group.agrees_with(group)]:
            if warned := self._unmatched.pop(group, None):
                warned.pop("differs", None)
            return [one for one in matching if one.usable]
        if other := next(iter(servers), None):
            self._unmatched[group] = replicas.backends[0].warnings
            self._unmatched[group].warn(
                "differs",
                f"runs version {group.version} with {group.model}, and {other.url} runs "
                f"{other.group.version} with {other.group.model}, so it cannot render for this "
                "backend and its like. Give them a render server with the same version and model.",
            )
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
        self.task = asyncio.create_task(self._run(job, replicas, urgency))
        self.task.add_done_callback(self._tidy)
        renderers.tasks.add(self.task)

    def _tidy(self, task: asyncio.Task[Layout | str]) -> None:
        self._lane.load -= 1
        self._renderers.tasks.remove(task)
        # Until it is asked, a task keeps its cancellation, whose frames refer to this and the body.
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

    def blame_if_rejected(self, result: Layout | str) -> None:
        """For a request that an engine has served, so that the client was not at fault."""
        if result == "rejected" and not self.is_excused:
            self._state.wrong_refusals, self._state.successes = self._state.wrong_refusals + 1, 0
            if self._state.wrong_refusals >= WRONG_REFUSALS_TO_WARN:
                self._server.advise("render refuses", True, self._refused_with)

    def _strike(self) -> None:
        if self._may_strike and not self.is_excused:
            self._may_strike = False
            self._lane.breaker.fail()
            self._server.warnings.warn(
                self._lane.topic,
                "fails to render, or is too slow, so requests are routed by load until it "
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
            self._note_success(job, replicas)
        elif result in _RENDERERS_FAULTS:
            self._strike()
        if urgency and result in ("unreachable", "no_route"):
            slot = self._renderers.choose(job, replicas, urgency, self._server)
            if not isinstance(slot, str):
                self._lane.load -= 1
                self._server, self._state, self._lane = slot
                self._lane.load += 1
                return await self._run(job, replicas, None)
        return result

    def _note_success(self, job: RenderJob, replicas: Replicas) -> None:
        state, warnings = self._state, self._server.warnings
        self._lane.breaker.succeed()
        warnings.pop(self._lane.topic, None)
        if self._lane is state.media:
            warnings.pop("tensors", None)
        state.successes += 1
        if state.successes == SUCCESSES_TO_FORGET:
            state.wrong_refusals = 0
            warnings.pop("render refuses", None)
        if self._renderers.warnings:
            self._renderers.warnings.pop(f"{job.api.name} in {replicas.group}", None)

    async def _ask(self, job: RenderJob, replicas: Replicas) -> Layout | str:
        server, rewriter = self._server, job.rewriter
        cache = f"{server.url}/render"  # an engine keeps what it renders apart from what it serves
        path, fields = server.engine.render_request(job.api, self._model(job, replicas))
        try:
            body = with_fields(await rewriter.body(cache) if rewriter else job.body, fields)
            status, reply = await self._renderers.upstream.fetch(
                server.url, path, job.headers, body
            )
        except ReplyTooLargeError:
            too_slow = "renders with tensors, which is too slow to use: upgrade it."
            server.warnings.warn("tensors", too_slow)
            return "too_large"
        except OSError as error:
            if isinstance(error, UnreachableError):
                server.note_unreachable()
            return "busy" if isinstance(error, ShortageError) else "unreachable"
        if status == 200:
            if rewriter:
                rewriter.note_delivered(cache)
            try:
                return server.engine.parse_layout(reply, replicas.adapter)
            except ValueError:
                return "bad_reply"
        failure = server.engine.diagnose(status, reply)
        if rewriter and rewriter.note_refusal(cache, failure):
            return await self._ask(job, replicas)
        if Failure.NO_ROUTE in failure:
            self._state.lacks_until[job.api] = time.monotonic() + MISSING_ROUTE_PAUSE_S
            return "no_route"
        self._refused_with, job.refusal = status, (status, reply)
        is_clients = Failure.BAD_MEDIA in failure or (400 <= status < 500 and status != 429)
        return "rejected" if is_clients else "error"

    def _model(self, job: RenderJob, replicas: Replicas) -> str | None:
        """An adapter shares its base model's layout, and a render server may not know of it."""
        identity, model = self._server.identity, job.request.model
        if identity.base and model and model not in identity.cards:
            return identity.base.id
        base = identity.base or replicas.backends[0].identity.base
        return base.id if replicas.adapter and base else None


def with_fields(body: Sequence[bytes], fields: Mapping[str, Any]) -> list[bytes]:
    """The client's own bytes, with these fields last: of two equal keys engines take the later."""
    pieces = list(body)
    while len(pieces) > 1 and b"}" not in pieces[-1]:
        pieces.pop()
    return [*pieces[:-1], pieces[-1].rpartition(b"}")[0] + b"," + to_json(fields)[1:]]
