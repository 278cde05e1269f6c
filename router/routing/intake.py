"""From a client's bytes to a `Job`, within the limits on size, total memory and time."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Protocol

from router.fleet.fleet import Fleet
from router.layout.renderers import LayoutAnswer, LayoutQuestion, RenderJob
from router.log import Warnings
from router.media.frontend import FrontendDecoder, name_alone
from router.media.rewrite import Rewriter
from router.media.store import Image
from router.protocol.apis import APIS, CHAT, FORM_PASS_THROUGH, MESSAGES, STORED_RESPONSE
from router.protocol.draft import Draft
from router.protocol.edit import Edits
from router.protocol.errors import ApiError
from router.protocol.isolation import owned_id
from router.protocol.request import Caller, Request
from router.routing.form import read_form
from router.routing.job import Job, Sender
from router.routing.reader import WHOLE_BODY_BYTES, Readers
from router.routing.stats import Trace
from router.routing.tenants import Tenants
from router.settings import LimitSettings, Settings

# Less is no sign of life, or a byte now and then would keep a client's place.
PROGRESS_BYTES = 16384
STALLED_S = 1.0  # when others need the memory
_MIN_PIECE_BYTES = 16384
# A smaller body is read sooner than a worker is asked.
MIN_COPY_READ_BYTES = 32768


class Copy(Protocol):
    """Of a body, in the worker that has its client. What takes a pass over it is done there."""

    def holds(self, body: Sequence[bytes]) -> bool: ...
    async def fetch_layout(
        self, question: LayoutQuestion, body: Sequence[bytes]
    ) -> LayoutAnswer: ...
    async def read(
        self, path: str, body: list[bytes], caller: Caller
    ) -> tuple[Request, list[bytes]]: ...


@dataclasses.dataclass(slots=True)
class BodyMemory:
    limits: LimitSettings
    used_bytes: int = 0
    uploads: set["Body"] = dataclasses.field(default_factory=set)  # those still arriving


class Body:
    def __init__(self, memory: BodyMemory) -> None:
        self.pieces: list[bytes] = []
        self.size = 0
        self.copy: Copy | None = None
        self.on_release: Callable[[], None] | None = None
        self._length = 0  # as announced
        self._progress_at = 0.0
        self._memory = memory

    def expect(self, length: int) -> None:
        """Raises ApiError, as do the other methods that add bytes."""
        self._length = length
        self._make_room(length)

    async def receive(self, pieces: AsyncIterator[bytes]) -> None:
        limits, uploads = self._memory.limits, self._memory.uploads
        clock = asyncio.get_running_loop().time
        end_at, next_size, self._progress_at = clock() + limits.upload_s, PROGRESS_BYTES, clock()
        uploads.add(self)
        try:
            async with asyncio.timeout_at(min(end_at, clock() + limits.stall_s)) as self._deadline:
                async for piece in pieces:
                    if self not in uploads:
                        break
                    self.add(piece)
                    if self.size >= next_size:
                        self._progress_at, next_size = clock(), self.size + PROGRESS_BYTES
                        self._deadline.reschedule(min(end_at, clock() + limits.stall_s))
        except TimeoutError:
            if self in uploads:
                problem = f"The body stalled for {limits.stall_s:g} s, or a chunk of it is broken."
                if self._deadline.when() == end_at:
                    problem = f"The body took over {limits.upload_s:g} s to arrive."
                raise ApiError(408, "slow_client", problem) from None
        finally:
            gave_way = self not in uploads
            uploads.discard(self)
        if gave_way:
            raise _memory_full()
        if self.size <= WHOLE_BODY_BYTES:
            self.pieces = [b"".join(self.pieces)]

    def reserve(self, more_bytes: int) -> None:
        """Counts bytes that are about to join the body."""
        self._make_room(more_bytes)
        self.size += more_bytes
        self._memory.used_bytes += more_bytes

    def add(self, piece: bytes) -> None:
        self.reserve(len(piece))
        add_piece(self.pieces, piece)

    def _make_room(self, more_bytes: int) -> None:
        """Unfinished uploads give way, largest first, if they have stalled or are far larger."""
        limits, size = self._memory.limits, max(self._length, self.size + more_bytes)
        if size > limits.body_bytes:
            message = f"The body is too large: the limit is {limits.body_bytes:,} bytes."
            raise ApiError(413, "too_large", message)
        allowed_bytes = limits.total_body_bytes - more_bytes
        if self._memory.used_bytes <= allowed_bytes:
            return
        stalled_at = asyncio.get_running_loop().time() - STALLED_S
        others: list[Body] = [
            one
            for one in self._memory.uploads
            if one is not self and (one._progress_at < stalled_at or one.size > 2 * size)
        ]
        if self._memory.used_bytes - sum(one.size for one in others) > allowed_bytes:
            raise _memory_full()
        others.sort(key=lambda one: one.size)
        while self._memory.used_bytes > allowed_bytes:
            others.pop()._give_way()

    def _give_way(self) -> None:
        self._memory.uploads.remove(self)
        self.release()
        if not self._deadline.expired():
            self._deadline.reschedule(0)

    @property
    def is_in_the_way(self) -> bool:
        """Keeping it might soon get another request refused."""
        return 2 * self._memory.used_bytes > self._memory.limits.total_body_bytes

    def replace(self, pieces: list[bytes]) -> None:
        size = sum(map(len, pieces))
        self._memory.used_bytes += size - self.size
        self.pieces, self.size = pieces, size

    def release(self) -> None:
        self.replace([])
        if self.on_release:
            self.on_release()
            self.on_release = None


class Intake:
    def __init__(
        self,
        settings: Settings,
        fleet: Fleet,
        tenants: Tenants,
        readers: Readers,
        decoder: FrontendDecoder | None,
    ) -> None:
        limits = settings.limits
        if settings.workers > 1:  # each body has a copy
            limits = limits.model_copy(update={"total_body_bytes": limits.total_body_bytes // 2})
        self.memory = BodyMemory(limits)
        self.warnings = Warnings("The router")
        self._may_set_processor = settings.allow_processor_fields
        self._may_send_embeddings = settings.allow_engine_fields
        self._fleet = fleet
        self._tenants = tenants
        self._readers = readers
        self._decoder = decoder

    async def read(self, path: str, body: Body, sender: Sender, trace: Trace) -> Job:
        """Applies the operator's edits. Raises ApiError."""
        trace.received_at, trace.tenant = time.monotonic(), sender.tenant.name
        caller, edits = sender.tenant.caller, self._fleet.edits
        if edits or not self._may_set_processor:
            # Our names share the engines' caches with a client's; an encoder makes paths of them.
            hides_uuids = edits and (edits.decodes_images or edits.has_encoders)
            namespace = caller.uuid_namespace or ("" if hides_uuids else None)
            caller = dataclasses.replace(
                caller,
                uuid_namespace=namespace,
                may_set_processor=self._may_set_processor,
                edits=edits,
            )
        job = Job(await self._parse(path, body, caller), APIS.get(path), sender, body, trace)
        if sender.refused_by:  # perhaps by all that serve this model
            await self._tenants.prove(sender, job.request.model)
        if job.request.draft and edits:
            await self._prepare_copies(job, job.request.draft, edits)
        request = job.request
        if job.api:
            rewriter = job.rewriter if job.rewriter and job.rewriter.images else None
            job.render = RenderJob(
                job.api, request, body.pieces, sender.headers, sender.refused_by, rewriter
            )
            job.render.fetch = body.copy.fetch_layout if body.copy else None
        has_defaults = edits and (request.model or "") in edits.processor_defaults
        if job.api is MESSAGES and has_defaults and request.outline().media_at:
            self.warnings.warn(
                "messages",
                "cannot apply mm_processor_kwargs to /v1/messages, which has no field for them. "
                "Give the engines and renderers --mm-processor-kwargs instead.",
            )
        return job

    async def _parse(self, path: str, body: Body, caller: Caller) -> Request:
        """Puts an edited body in the original's place."""
        if stored := STORED_RESPONSE.fullmatch(path):
            name = owned_id(stored[1], caller.owner) if caller.owner else stored[1]
            path = f"/v1/responses/{name}{stored[2] or ''}"
            return Request(path, {}, caller.scope, None, stored_id=name)
        if path in FORM_PASS_THROUGH:
            return await read_form(path, body.pieces, caller)
        copy = body.copy
        is_elsewhere = copy and body.size >= MIN_COPY_READ_BYTES and copy.holds(body.pieces)
        reader = copy if copy and is_elsewhere else self._readers
        request, edited = await reader.read(path, body.pieces, caller)
        if edited:
            body.replace(edited)
        return request

    async def _prepare_copies(self, job: Job, draft: Draft, edits: Edits) -> None:
        decoder, body, request = self._decoder, job.body, job.request
        caller = job.sender.tenant.caller
        has_roles = bool(job.api) and (edits.has_encoders or edits.has_prefillers)
        # A role makes an engine accept them unasked, and vLLM 0.32 dies of a shape with no tensor.
        for part in draft.media if has_roles and not self._may_send_embeddings else ():
            if part.modality == "other":
                message = f"This router does not accept the embeddings at {part.name}."
                raise ApiError(400, "refused_field", message, part.name)
        images: dict[int, Image] = {}
        if decoder:
            body.on_release = lambda: decoder.release(images)
            decodes = job.api is CHAT and self._fleet.routes[request.model].reads_raw_pixels
            parts = await decoder.inline_files(draft, body.pieces, body.reserve, decodes)
            if decodes:
                await decoder.load_images(draft, body.pieces, caller.uuid_namespace or "", images)
            # With names for images the body is small, and equal for every form of them.
            parts |= {at: [name_alone(image, draft.media[at])] for at, image in images.items()}
            if parts:
                body.replace(draft.assemble(body.pieces, parts, {}))
                drafts = dataclasses.replace(edits, processor_defaults={})
                as_it_is = Caller(caller.scope, None, caller.may_steer_engines, edits=drafts)
                job.request = await self._parse(request.path, body, as_it_is)
                job.request.has_side_effect = request.has_side_effect
        if has_roles or images:
            job.rewriter = Rewriter(job.request.draft or draft, body.pieces, decoder, images)


def add_piece(pieces: list[bytes], piece: bytes) -> None:
    if pieces and len(pieces[-1]) + len(piece) < _MIN_PIECE_BYTES:
        pieces[-1] += piece
    else:
        pieces.append(piece)


def _memory_full() -> ApiError:
    message = "The router has too many request bodies in memory. Try again shortly."
    return ApiError(429, "memory_full", message).with_header("Retry-After", 1)
