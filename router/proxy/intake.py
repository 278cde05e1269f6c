"""From a client's bytes to a `Call`."""

import dataclasses
import functools
import time

from aiohttp import web

from router.admin.journal import Story
from router.protocol.apis import APIS, CHAT, MESSAGES, WITH_BODY
from router.protocol.draft import Draft
from router.protocol.edit import Edits
from router.protocol.errors import ApiError
from router.protocol.request import Caller, Request
from router.proxy.body import Body
from router.proxy.call import Call
from router.proxy.callers import Tenant
from router.proxy.gallery import name_alone
from router.proxy.parts import Parts
from router.proxy.tailor import Tailor
from router.render.job import Job


async def receive(
    parts: Parts, client: web.BaseRequest, path: str, tenant: Tenant, body: Body, story: Story
) -> Call:
    """The caller must `let_go_of_body` in the end, or release `body` if this raises ApiError."""
    await body.receive(client)
    story.received_at, story.tenant = time.monotonic(), tenant.name
    caller, edits = tenant.caller, parts.roster.edits
    if edits or not parts.settings.allow_processor_fields:
        caller = _with_edits(tenant, edits, parts.settings.allow_processor_fields)
    if path in WITH_BODY:
        request = await parts.reader.read(path, body, caller)
    else:
        request = Request(path, {}, caller.scope, None)
    headers = parts.callers.onward_headers(client)
    if story.span and parts.journal.tracer:
        parts.journal.tracer.pass_on(story, headers)
    call = Call(client, tenant, body, request, headers, APIS.get(path), story)
    if request.draft:
        try:
            await _prepare_copies(parts, call)
        except BaseException:
            call.let_go_of_body()
            raise
    if call.api:
        call.job = Job(call.api, call.request, body.pieces, headers)
        if call.tailor and call.tailor.images:
            call.job.tailor = call.tailor
    if call.api is MESSAGES and edits and (request.model or "") in edits.processor_defaults:
        _warn_of_lost_defaults(parts, request)
    return call


def _with_edits(tenant: Tenant, edits: Edits | None, may_set_processor: bool) -> Caller:
    caller = tenant.caller
    # Our own names share the engines' caches with a client's, and an encoder makes paths of them.
    hides_uuids = edits and (edits.decodes_images or edits.has_encoders)
    return dataclasses.replace(
        caller,
        uuid_namespace=tenant.name if hides_uuids else caller.uuid_namespace,
        may_set_processor=may_set_processor,
        edits=edits,
    )


async def _prepare_copies(parts: Parts, call: Call) -> None:
    gallery, body, draft = parts.gallery, call.body, call.request.draft
    assert draft
    edits = parts.roster.edits or Edits()
    if (edits.has_encoders or edits.has_prefillers) and not parts.settings.allow_engine_fields:
        _refuse_embeddings(draft)
    images = {}
    if gallery and call.api is CHAT:
        images = await gallery.load(draft, body.pieces, call.tenant.name)
        call.release_images = functools.partial(gallery.release, images)
    if images:
        # With names for images the body is small, and equal for every spelling of them.
        names = {
            position: [name_alone(image, draft.media[position])]
            for position, image in images.items()
        }
        body.replace(draft.assemble(body.pieces, names, {}))
        caller = call.tenant.caller
        as_it_is = Caller(caller.scope, None, caller.may_steer_engines, edits=Edits(True))
        call.request = await parts.reader.read(CHAT.path, body, as_it_is)
    call.tailor = Tailor(call.request.draft or draft, body.pieces, gallery, images)


def _refuse_embeddings(draft: Draft) -> None:
    """A role makes an engine accept them unasked, and vLLM 0.32 dies of a shape with no tensor."""
    for part in draft.media:
        if part.modality == "other":
            message = f"This router does not accept the embeddings at {part.name}."
            raise ApiError(400, "refused_field", message, part.name)


def _warn_of_lost_defaults(parts: Parts, request: Request) -> None:
    if request.outline().media_at:
        parts.notices.warn(
            "messages",
            "cannot apply mm_processor_kwargs to /v1/messages, which has no field for them. "
            "Give the engines and renderers --mm-processor-kwargs instead.",
        )
