"""The stages before the engine that answers: encoding media, and computing the prompt."""

import asyncio
import functools
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, cast

from cachetools import LRUCache
from yarl import URL

from router.engines.base import Failure
from router.fleet.backend import Rank
from router.fleet.fleet import Fleet
from router.fleet.health import StalledError
from router.media.rewrite import Rewriter
from router.policy.demand import Demand
from router.policy.dispatcher import Booking, Dispatcher
from router.protocol.apis import CHAT
from router.protocol.errors import RelayedError
from router.protocol.prompt import TOKEN_BYTES, Layout, MediaItem, Prompt
from router.protocol.replies import NO_ANSWER, whole_status
from router.routing.core import Core
from router.routing.job import Fault, Job
from router.routing.plan import Plan, headers_for
from router.upstream import ShortageError, UnreachableError, Upstream

# Encoding is an optimisation, so a stuck encoder must not hold a request for long.
ENCODE_TIMEOUT_S = 60.0
ITEMS_AT_ONCE = 16
MAX_REMEMBERED = 200_000
_GUESSED_ITEM_TOKENS = 1000

Encoded = tuple[str, dict[str, Any]]  # an encoder's identifier for an item, and what it said of it
Book = Callable[[Job, Plan], Awaitable[Plan | None]]


class Stages:
    def __init__(
        self,
        core: Core,
        fleet: Fleet,
        dispatcher: Dispatcher,
        upstream: Upstream,
        counts: Counter[tuple[str, str]],
        silence_s: float | None,
    ) -> None:
        self._core = core
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._upstream = upstream
        self._counts = counts
        self._silence_s = silence_s
        self._encoded: LRUCache[Hashable, Encoded] = LRUCache(MAX_REMEMBERED)
        self._prefills: set[asyncio.Task[None]] = set()

    async def run(self, first: Plan, book: Book) -> Plan | None:
        """The plan that answers, or None after a fault. Closes `first`, unless that is the one."""
        job, role = first.job, first.backend.role
        route, rewriter = self._fleet.routes[job.request.model], job.rewriter
        assert rewriter
        try:
            if first.backend.bootstrap:
                return await self._pair(first, rewriter, book)
            if route.encoders and role != "decode":
                await self._encode(first, rewriter, route.encoders)
            if role != "prefill" or not (job.may_hand_over and self._core.decoders(first)):
                self._counts["prefill", "skipped"] += role == "decode" and "prefill" in route.roles
                return first
            kv_fields = await self._prefill(first, rewriter)
        except BaseException:
            first.close()
            raise
        if not (kv_fields and self._core.decoders(first) and (last := await book(job, first))):
            job.faults.append(Fault(first.rank, "stage", "a stage failed"))
            return None
        last.take_over(first, kv_fields)
        return last

    async def _pair(self, first: Plan, rewriter: Rewriter, book: Book) -> Plan | None:
        """For a prefiller that answers only when its decoder, which has the same request, asks."""
        job, backend, bootstrap = first.job, first.backend, first.backend.bootstrap
        assert bootstrap
        if not (self._core.decoders(first) and (last := await book(job, first))):
            first.close()
            job.faults.append(Fault(first.rank, "stage", "no decoder is available"))
            return None
        host = URL(backend.url).raw_host or ""
        last.take_over(first, bootstrap.fields(host, int(first.rank.pin or 0), len(backend.ranks)))
        last.follow_up, first.follow_up = first.follow_up, None  # it ends the body's life
        last.prefill = asyncio.create_task(self._prefill_beside(first, last, rewriter))
        self._prefills.add(last.prefill)
        last.prefill.add_done_callback(functools.partial(self._tidy, first))
        return last

    async def _prefill_beside(self, first: Plan, last: Plan, rewriter: Rewriter) -> None:
        job, backend = first.job, first.backend
        fields = last.fields | backend.engine.prefill_fields(job.api, rewriter.draft.fields)
        status, reply = await self._ask(
            job, first.booking, lambda: rewriter.body(backend.url, fields)
        )
        if status == 200:
            first.scanner.feed(reply)
            first.outcome, counted = "ok", "done"
            first.note_computed()
            first.close(first.scanner.usage())
        elif 400 <= status < 500 and status != 429:
            first.outcome, counted = "client_error", "skipped"
            last.interrupt(RelayedError(status, "bad_field", "The prefiller refuses it.", reply))
        else:
            first.outcome, counted = "backend_error", "failed"
            problem = f"its prefiller answered {status}" if status else "its prefiller is silent"
            last.interrupt(Fault(first.rank, "status" if status else "no_answer", problem, True))
        self._counts["prefill", counted] += 1

    def _tidy(self, first: Plan, task: asyncio.Task[None]) -> None:
        self._prefills.remove(task)
        first.close()

    async def _prefill(self, plan: Plan, rewriter: Rewriter) -> dict[str, Any]:
        """What a decoder needs to collect the prompt's cache, or nothing. Closes the plan."""
        job, backend = plan.job, plan.backend
        fields = plan.fields | backend.engine.prefill_fields(job.api, rewriter.draft.fields)
        status, reply = await self._ask(
            job, plan.booking, lambda: rewriter.body(backend.url, fields, plan.grids)
        )
        kv_fields = backend.engine.parse_handover(reply).kv_fields if status == 200 else {}
        if status == 200:
            backend.advise("prefill", not kv_fields)
            if not plan.grids:
                rewriter.note_delivered(backend.url)
        plan.scanner.feed(reply)
        usage = plan.scanner.usage()
        if kv_fields:
            plan.outcome, counted = "ok", "done"
            plan.prompt_tokens = usage.prompt_tokens if usage else plan.prompt_tokens
            plan.note_computed()
        elif 400 <= status < 500:  # the engine that gets the whole job will tell the client
            plan.outcome, counted = "client_error", "skipped"
        else:
            plan.outcome, counted = "backend_error", "failed"
        self._counts["prefill", counted] += 1
        plan.is_own_hit = False
        plan.close(usage if kv_fields else None)
        return kv_fields

    async def _encode(self, plan: Plan, rewriter: Rewriter, encoders: list[Rank]) -> None:
        """Has encoders work on what the plan's engine lacks. Whatever fails, it encodes itself."""
        media, prompt = rewriter.draft.media, plan.booking.forecast.prompt
        known = [
            one for one in prompt.layout.media if one.offset + one.length <= prompt.known_tokens
        ]
        items = dict(enumerate(known)) if not prompt.exact or len(known) == len(media) else {}
        wanted: dict[str, int] = {}
        for position, part in enumerate(media):
            if part.modality == "audio" or (part.modality == "image" and not part.problem):
                if position in items and items[position].identifier not in plan.booking.new_items:
                    self._counts["encode", "skipped"] += 1
                else:
                    wanted.setdefault(rewriter.name_of(position), position)
        turns = asyncio.Semaphore(ITEMS_AT_ONCE)

        async def encode(position: int) -> Encoded | None:
            async with turns:
                # Another version or model string would name the embedding otherwise.
                usable = [one for one in encoders if one.is_up and one.family == plan.rank.family]
                item = items.get(position)
                got = (
                    await self._encode_item(plan, rewriter, position, item, usable)
                    if usable
                    else None
                )
            self._counts["encode", "done" if got else "failed"] += 1
            return got

        fresh = dict(zip(wanted, await asyncio.gather(*map(encode, wanted.values())), strict=True))
        embedding_fields, grids = plan.backend.engine.embedding_fields, {}
        plan.fields = embedding_fields(dict(filter(None, fresh.values())))
        for position in rewriter.images:
            name = rewriter.name_of(position)
            _, said = fresh.get(name, self._encoded.get(_key(plan, name))) or (None, {})
            if said.get("metadata") and (name in fresh or not embedding_fields({name: said})):
                grids[position] = said["metadata"]
        # An engine takes a request's images either all as pixels or all as embeddings.
        if len(grids) == sum(part.modality in ("image", "other") for part in media):
            plan.grids = grids

    async def _encode_item(
        self,
        plan: Plan,
        rewriter: Rewriter,
        position: int,
        item: MediaItem | None,
        encoders: list[Rank],
    ) -> Encoded | None:
        job, name, status = plan.job, rewriter.name_of(position), NO_ANSWER
        known_as, said_before = self._encoded.get(_key(plan, name)) or (name, {})
        identifier, tokens = (
            (item.identifier, item.length) if item else (known_as, _GUESSED_ITEM_TOKENS)
        )
        alone = Prompt.whole(
            Layout(bytes(tokens * TOKEN_BYTES), (MediaItem(identifier, 0, tokens),))
        )
        demand = Demand(encoders, {plan.rank.group: alone}, generates=False)
        booking = self._dispatcher.submit(demand, time.monotonic())
        assert booking, "what does not generate is never held"
        rank = cast(Rank, booking.target)
        backend, model = rank.backend, job.request.model
        try:
            async with asyncio.timeout(ENCODE_TIMEOUT_S):
                status, reply = await self._ask(
                    job, booking, lambda: rewriter.item_body(backend.url, position, model), position
                )
        except TimeoutError:
            job.suspect(rank)
        finally:
            booking.close(status == 200, None, time.monotonic())
        if status != 200:
            return None
        rewriter.note_delivered(backend.url, position)
        embeddings = backend.engine.parse_handover(reply).embeddings
        backend.advise("encode", not embeddings)
        for named, said in embeddings.items():
            if named == known_as and said_before.get("metadata") and not said.get("metadata"):
                said["metadata"] = said_before["metadata"]  # which a cache hit may leave out
            rank.encoder.remove(identifier)
            rank.encoder.store(named, tokens)
            self._encoded[_key(plan, name)] = named, said
            return named, said
        return None

    async def _ask(
        self,
        job: Job,
        booking: Booking,
        make_body: Callable[[], Awaitable[list[bytes]]],
        item: int | None = None,  # its position, if an encoder is asked
    ) -> tuple[int, bytes]:
        rank, status, reply = cast(Rank, booking.target), NO_ANSWER, b""
        backend, api = rank.backend, job.api if job.api and item is None else CHAT
        try:
            async with rank.health.guard(booking.forecast, lambda _: True) as waiter:
                status, reply = await self._upstream.fetch(
                    backend.url,
                    api.path,
                    headers_for(job, rank),
                    await make_body(),
                    self._silence_s,
                )
        except UnreachableError:
            backend.note_unreachable()
        except ShortageError:
            return status, b""
        except (OSError, StalledError):
            pass
        if status == 200 and (item is not None or (status := whole_status(api, reply)) == 200):
            rank.health.note_served(waiter)
            return status, reply
        failure = backend.engine.diagnose(status, reply)
        if job.rewriter and job.rewriter.note_refusal(backend.url, failure, item):
            return await self._ask(job, booking, make_body, item)
        if not (400 <= status < 500 or Failure.BAD_MEDIA in failure):
            job.suspect(rank)
        return status, reply


def _key(plan: Plan, name: str) -> Hashable:
    """Another model, or an adapter, makes another embedding of the same item."""
    return plan.rank.group, plan.job.request.model, name
