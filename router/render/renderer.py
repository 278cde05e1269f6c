"""One server that renders. Text and media have a lane each, so that neither holds up the other."""

import asyncio
import re
import time

from router.fleet.breaker import Breaker
from router.fleet.identity import Identity
from router.fleet.notices import Notices
from router.fleet.upstream import ReplyTooLargeError, ShortageError, UnreachableError, Upstream
from router.protocol.apis import Api
from router.protocol.layout import Layout, LayoutError, parse_render_reply
from router.protocol.replies import is_fetch_failure
from router.render.job import Job

FAILURES = (
    "timeout",
    "unreachable",
    "error",  # a 5xx
    "bad_reply",
    "too_large",  # it sent tensors
    "no_route",
    "rejected",  # a 4xx, which the engine will give the client too
    "busy",
    "circuit_open",
)
TEXT_SLOTS, MEDIA_SLOTS = 16, 4
LONGEST_PAUSE_S = 8.0
MISSING_ROUTE_PAUSE_S = 10.0
WRONG_REFUSALS_TO_WARN, SUCCESSES_TO_FORGET = 3, 100
# Topics of warnings. An engine that renders keeps these beside its own.
DOWN, _TENSORS, _REFUSING = "render down", "render tensors", "render refuses"
_NAMES_A_FIELD = re.compile(rb'does not exist|"param":\s*"')


class Lane:
    def __init__(self, slots: int, topic: str) -> None:
        self.topic = topic
        self.slots = slots
        self.load = 0  # rendering or waiting for a slot
        self.free = asyncio.Semaphore(slots)
        self.breaker = Breaker(LONGEST_PAUSE_S)


class Renderer:
    def __init__(self, url: str, upstream: Upstream) -> None:
        self.url = url
        self.identity: Identity | None = None  # until it first answers
        self.reachable = True
        self.notices = Notices(url)
        self.text = Lane(TEXT_SLOTS, "render text")
        self.media = Lane(MEDIA_SLOTS, "render media")
        self._upstream = upstream
        self._lacks_until: dict[Api, float] = {}
        self._refused_with = 0
        self._wrong_refusals = 0
        self._successes = 0  # since the last wrong refusal

    def lacks(self, api: Api, now: float) -> bool:
        return now < self._lacks_until.get(api, 0.0)

    def note_wrong_refusal(self) -> None:
        """An engine has served a request that this rejected, so the client was not at fault."""
        self._wrong_refusals, self._successes = self._wrong_refusals + 1, 0
        if self._wrong_refusals >= WRONG_REFUSALS_TO_WARN:
            self.notices.warn(
                _REFUSING,
                f"answers {self._refused_with} to renders of requests that engines serve, so they "
                "are routed by load. Give it the engines' --api-key, --max-model-len and "
                "media flags. /explain shows its message.",
            )

    async def render(self, job: Job, model: str | None, adapter: str | None) -> Layout | str:
        """Returns the layout, or one of FAILURES. `model` replaces the request's."""
        cache = f"{self.url}/render"  # an engine keeps what it renders apart from what it serves
        try:
            pieces = await job.render_body(cache, model)
            status, body = await self._upstream.fetch(
                self.url, job.api.render_path, job.headers, pieces
            )
        except ReplyTooLargeError:
            self.notices.warn(
                _TENSORS, "renders with tensors, which is too slow to use: upgrade it."
            )
            return "too_large"
        except ShortageError:
            return "busy"
        except OSError as error:
            if isinstance(error, UnreachableError):
                self.reachable = False
                self.notices.warn(DOWN, f"cannot render, {error}: restart it.")
            return "unreachable"
        if status != 200:
            if job.tailor and job.tailor.note_refusal(cache, body):
                return await self.render(job, model, adapter)
            return self._refusal(job, status, body)
        if job.tailor:
            job.tailor.note_delivered(cache)
        if job.request.outline().media_at:
            self.notices.clear(_TENSORS)
        self._successes += 1
        if self._successes == SUCCESSES_TO_FORGET:
            self._wrong_refusals = 0
            self.notices.clear(_REFUSING)
        try:
            return parse_render_reply(body, adapter)
        except LayoutError:
            return "bad_reply"

    def _refusal(self, job: Job, status: int, body: bytes) -> str:
        if status in (403, 405) or (status == 404 and not _NAMES_A_FIELD.search(body)):
            self._lacks_until[job.api] = time.monotonic() + MISSING_ROUTE_PAUSE_S
            return "no_route"
        self._refused_with, job.refusal = status, (status, body)
        # vLLM answers 501 to a bad data URL.
        clients_fault = status == 501 or is_fetch_failure(status, body)
        return "rejected" if clients_fault or (400 <= status < 500 and status != 429) else "error"
