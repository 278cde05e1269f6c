"""The edits that an operator can turn on. Without them, engines get the client's own bytes."""

import hashlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import xxhash

from router.protocol.apis import APIS, CHAT, COMPLETIONS, MESSAGES
from router.protocol.content import (
    Found,
    is_ambiguous,
    media_in,
    modality_of,
    source_of,
    template_fields,
)
from router.protocol.draft import Draft, MediaPart, spell
from router.protocol.fields import load_leniently
from router.protocol.processor import merge_processor_kwargs

# A key may also be spelled with escapes, or in UTF-16.
_DISGUISES = (b"\\u006", b"\\u007", b"\0")
_MEDIA_SIGNS = (b"image", b"audio", b"video", b"mm_processor_kwargs", b"previous_response_id")
_STATEFUL_OR_UNCACHED = ("previous_response_id", "background", "echo", "prompt_embeds")


@dataclass(frozen=True, slots=True)
class Edits:
    decodes_images: bool = False
    has_encoders: bool = False
    has_prefillers: bool = False
    # By model name; "" stands for a request that names none.
    processor_defaults: Mapping[str, dict[str, Any]] = field(default_factory=dict)


def edit_body(
    path: str, body: bytes, model: str | None, namespace: str | None, edits: Edits
) -> tuple[bytes | None, Draft | None]:
    """The new body, if there is one, and its draft, if a later stage needs that."""
    api = APIS.get(path)
    defaults = edits.processor_defaults.get(model or "")
    if path.startswith(MESSAGES.path):  # it has no field for either
        namespace = defaults = None
    drafts_always = bool(api and edits.has_prefillers)
    drafts_media = bool(api and edits.has_encoders) or (api is CHAT and edits.decodes_images)
    signs: tuple[bytes, ...] = (b'"uuid"',) if namespace is not None else ()
    signs += _MEDIA_SIGNS if drafts_media or defaults else ()
    if not drafts_always and not (signs and any(sign in body for sign in (*signs, *_DISGUISES))):
        return None, None

    document = load_leniently(body)
    media = list(media_in(document))
    changed = namespace is not None and _move_uuids(media, namespace)
    requested = document.get("mm_processor_kwargs") or {}
    may_have_media = media or document.get("previous_response_id")  # in the stored turns
    if defaults and (may_have_media or requested) and isinstance(requested, dict):
        document["mm_processor_kwargs"] = merge_processor_kwargs(defaults, requested)
        changed = True
    if drafts_always or (drafts_media and media):
        return _draw_up(document, media, api is COMPLETIONS)
    return spell(document) if changed else None, None


def _move_uuids(media: list[Found], namespace: str) -> bool:
    """vLLM serves a `uuid` from caches that all users share, and may use it as a file name."""
    named = [found.part for found in media if found.part.get("uuid") is not None]
    for part in named:
        part["uuid"] = hashlib.sha256(spell([namespace, part["uuid"]])).hexdigest()
    return bool(named)


def _draw_up(
    document: dict[str, Any], media: list[Found], is_completion: bool
) -> tuple[bytes, Draft]:
    options, salt = document.get("media_io_kwargs"), document.get("cache_salt")
    draft = Draft(
        salt=salt if isinstance(salt, str) else None,
        has_image_options=isinstance(options, dict) and bool(options.get("image")),
        can_hand_over=_can_hand_over(document, is_completion),
    )
    # Each part gives way to a marker, so that its place in the spelled field can be found.
    marker = secrets.token_hex(16)
    for found in media:
        found.holder[found.position] = marker
    unplaced = iter(media)
    pieces, size = [b"{"], 1

    def add(piece: bytes) -> None:
        nonlocal size
        pieces.append(piece)
        size += len(piece)

    for name, value in document.items():
        add(b"," if draft.fields else b"")
        start = size
        first, *others = (spell(name) + b":" + spell(value)).split(spell(marker))
        add(first)
        for text in others:
            found = next(unplaced)
            spelled = spell(found.part)
            draft.media.append(_describe(found, spelled, size))
            add(spelled)
            add(text)
        draft.fields[name] = start, size
    return b"".join([*pieces, b"}"]), draft


def _describe(found: Found, spelled: bytes, start: int) -> MediaPart:
    uuid, source = found.part.get("uuid"), source_of(found.part, found.key)
    part = MediaPart(
        found.name,
        modality_of(found.key),
        (start, start + len(spelled)),
        xxhash.xxh3_128_hexdigest(spelled),
        uuid=uuid if isinstance(uuid, str) else None,
        template_fields={} if found.key == "source" else template_fields(found.part),
    )
    if is_ambiguous(found.part):
        part.problem = "holds more than one kind of media"
    elif not isinstance(source, str) or not source.strip():
        part.problem = None if source is None and part.uuid else "is empty"
    elif source.lstrip()[:5].lower() != "data:":
        part.url = source
    else:
        header, _, text = source.partition(",")
        at = spelled.find(text.encode()) if text.isascii() else -1
        if header.endswith(";base64") and at >= 0:
            part.base64 = start + at, start + at + len(text)
        else:
            part.problem = "is not a base64 data URL"
    return part


def _can_hand_over(document: dict[str, Any], is_completion: bool) -> bool:
    prompt, tools = document.get("prompt"), document.get("tools")
    if is_completion and isinstance(prompt, list) and prompt[1:] and not isinstance(prompt[0], int):
        return False
    # The engine itself runs a built-in tool, and then generates again.
    if "input" in document and isinstance(tools, list):
        kinds = {str(tool.get("type")) for tool in tools if isinstance(tool, dict)}
        if not kinds <= {"function", "custom"}:
            return False
    # The cut can depend on the output limit, which the prefiller's copy lowers.
    if (
        document.get("truncate_prompt_tokens")
        or document.get("truncation", "disabled") != "disabled"
    ):
        return False
    uncached = document.get("prompt_logprobs") is not None
    return not uncached and not any(document.get(name) for name in _STATEFUL_OR_UNCACHED)
