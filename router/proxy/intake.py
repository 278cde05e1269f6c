"""From a client's bytes to a `Call`."""

import dataclasses
import functools
import time

from aiohttp import web

from router.admin.journal import Story
from router.media.store import Image
from router.protocol.apis import APIS, CHAT, MESSAGES, WITH_BODY
from router.protocol.draft import Draft
from router.protocol.edit import Edits
from router.protocol.errors import ApiError
from router.protocol.request import Caller, Request
from router.proxy.body import Body
from router.proxy.call import Call
from router.proxy.callers import Tenant
from router.proxy.files import inline_files
from router.proxy.gallery import name_alone
from router.proxy.parts import Parts
from router.proxy.tailor import Tailor
from router.render.job import Job


async def receive(
    parts: Parts, client: web.BaseRequest, path: str, tenant: Tenant, body: Body, story: Story
) -> Call:
    """The caller must `let_go_of_body` in the end, or release `body` if this raises ApiError."""
    headers = parts.callers.onward_headers(client)
    refused_by = await parts.callers.prove(path, headers, None)
    await body.receive(client)
    story.received_at, story.tenant = time.monotonic(), tenant.name
    caller, edits = tenant.caller, parts.roster.edits
    if edits or not parts.settings.allow_processor_fields:
        caller = _with_edits(tenant, edits, parts.settings.allow_processor_fields)
    if path in WITH_BODY:
        request = await parts.reader.read(path, body, caller)
    else:
        request = Request(path, {}, caller.scope, None)
    if refused_by:  # perhaps by all that serve this model
        refused_by |= await parts.callers.prove(path, headers, request.model)
    if story.span and parts.journal.tracer:
        parts.journal.tracer.pass_on(story, headers)
    call = Call(client, tenant, body, request, headers, APIS.get(path), story, refused_by)
    if request.draft:
        try:
            await _prepare_copies(parts, call)
        except BaseException:
            call.let_go_of_body()
            raise
    if call.api:
        call.job = Job(call.api, call.request, body.pieces, headers, refused_by)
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
        uuid_namespace=caller.uuid_namespace or ("" if hides_uuids else None),
        may_set_processor=may_set_processor,
        edits=edits,
    )


async def _prepare_copies(parts: Parts, call: Call) -> None:
    gallery, body, request, caller = parts.gallery, call.body, call.request, call.tenant.caller
    draft, edits = request.draft, parts.roster.edits or Edits()
    assert draft
    has_roles = bool(call.api) and (edits.has_encoders or edits.has_prefillers)
    if has_roles and not parts.settings.allow_engine_fields:
        _refuse_embeddings(draft)
    images: dict[int, Image] = {}
    if gallery:
        stand_ins = await inline_files(gallery.store, draft, body, decodes=call.api is CHAT)
        if call.api is CHAT:
            images = await gallery.load(draft, body.pieces, caller.uuid_namespace or "")
            call.release_images = functools.partial(gallery.release, images)
        # With names for images the body is small, and equal for every spelling of them.
        stand_ins |= {at: [name_alone(image, draft.media[at])] for at, image in images.items()}
        if stand_ins:
            body.replace(draft.assemble(body.pieces, stand_ins, {}))
            drafts = dataclasses.replace(edits, processor_defaults={})
            as_it_is = Caller(caller.scope, None, caller.may_steer_engines, edits=drafts)
            call.request = await parts.reader.read(request.path, body, as_it_is)
            call.request.has_side_effect = request.has_side_effect
    if has_roles or images:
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
