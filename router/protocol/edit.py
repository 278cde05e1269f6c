"""The edits that an operator can turn on. Without them, engines get the client's own bytes.

An edited body is put together from the client's own text, field by field and in its order.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import xxhash
from msgspec import Raw

from router.protocol.apis import (
    APIS,
    CHAT,
    COHERE_EMBED,
    COMPLETIONS,
    MESSAGES,
    POOLING,
    SYSTEM_ONE,
    Api,
)
from router.protocol.batch import count_prompts
from router.protocol.content import Found, MediaFinder, Piece
from router.protocol.draft import Draft, MediaPart
from router.protocol.errors import ApiError
from router.protocol.jsontext import (
    MAX_SETTING_BYTES,
    Fields,
    Text,
    is_set,
    object_of,
    opens_with,
    split_list,
    split_object,
    to_json,
    value_of,
)
from router.protocol.processor import merge_processor_kwargs

# A key may also be spelled with escapes, or in UTF-16.
_DISGUISES = (b"\\u006", b"\\u007", b"\0")
_MEDIA_SIGNS = (b"image", b"audio", b"video", b"file_url", b"\\u005")
_URL_LISTS = {
    COHERE_EMBED: {"images": "image_url"},
    SYSTEM_ONE: {"images": "image_url", "audio": "audio_url", "videos": "video_url"},
}
_STATEFUL_OR_UNCACHED = ("previous_response_id", "background", "echo")
# Codex always lists the last two. vLLM runs neither, and a search may be repeated.
_CLIENT_TOOLS = (None, "function", "custom", "namespace", "web_search", "tool_search")


@dataclass(frozen=True, slots=True)
class Edits:
    decodes_images: bool = False
    has_encoders: bool = False
    has_prefillers: bool = False
    # By model name; "" stands for a request that names none.
    processor_defaults: Mapping[str, dict[str, Any]] = field(default_factory=dict)


def edit_body(
    path: str,
    body: bytes,
    fields: Fields,
    changes: dict[str, Any],
    namespace: str | None,
    edits: Edits,
) -> tuple[bytes | None, Draft | None]:
    """The new body, if there is one, and its draft, if a later stage needs that.

    `changes` are fields to set. Raises ApiError or ValueError.
    """
    api = APIS.get(path)
    defaults = edits.processor_defaults.get(value_of(fields, "model") or "")
    if path.startswith(MESSAGES.path):  # it has no field for either
        namespace = defaults = None
    if path == POOLING and edits.decodes_images and is_set(fields, "data"):
        message = "This router does not accept `data`, in which a plugin may find URLs to fetch."
        raise ApiError(400, "refused_field", message, "data")
    drafts_always = bool(api and edits.has_prefillers)
    has_encoders = bool(api and edits.has_encoders)
    drafts_media = edits.decodes_images or has_encoders
    signs: tuple[bytes, ...] = (b'"uuid"',) if namespace is not None else ()
    signs += _MEDIA_SIGNS if drafts_media or drafts_always or defaults else ()

    finder = MediaFinder()
    document: dict[str, list[Piece]] = {name: [value] for name, value in fields.items()}
    if signs and any(sign in body for sign in (*signs, *_DISGUISES)):
        lists = _URL_LISTS.get(path, {})
        for name, value in fields.items():
            if name in lists:
                document[name] = finder.split_urls(name, value, lists[name])
            elif name != "tools" and path != SYSTEM_ONE:  # whose `state` is read as text
                document[name] = finder.split(name, value)
    moved = namespace is not None and _move_uuids(finder.found, namespace)
    if defaults:
        changes = changes | _with_defaults(fields, defaults, bool(finder.found))
    document |= {name: [to_json(value)] for name, value in changes.items()}

    draft = None
    if drafts_always or (drafts_media and finder.found):
        salt = changes.get("cache_salt") or value_of(fields, "cache_salt")
        options = object_of(fields, "media_io_kwargs")
        draft = Draft(
            salt=salt if isinstance(salt, str) else None,
            has_image_options=is_set(options, "image") and value_of(options, "image") != {},
            can_hand_over=_can_hand_over(fields, api is COMPLETIONS),
        )
    elif not (changes or moved):
        return None, None
    edited = _join(document, draft)
    if draft and not (changes or moved or drafts_always or has_encoders or _loads(draft, api)):
        return None, None
    return edited, draft


def _loads(draft: Draft, api: Api | None) -> bool:
    """Whether frontend decoding has anything to fetch, decode or refuse."""
    return any(
        part.url or part.may_hide_url or (api is CHAT and part.modality == "image")
        for part in draft.media
    )


def _move_uuids(media: list[Found], namespace: str) -> bool:
    """vLLM serves a `uuid` from caches that all users share, and may use it as a file name."""
    named = [found.part for found in media if is_set(found.part, "uuid")]
    for part in named:
        uuid = value_of(part, "uuid")
        digest = hashlib.sha256(to_json([namespace]))
        digest.update(memoryview(part["uuid"]) if uuid is None else to_json(uuid))
        part["uuid"] = Raw(to_json(digest.hexdigest()))
    return bool(named)


def _with_defaults(fields: Fields, defaults: dict[str, Any], has_media: bool) -> dict[str, Any]:
    name = "mm_processor_kwargs"
    requested = value_of(fields, name) if is_set(fields, name) else {}
    may_have_media = has_media or is_set(fields, "previous_response_id")  # in the stored turns
    if (may_have_media or requested) and isinstance(requested, dict):
        return {name: merge_processor_kwargs(defaults, requested)}
    return {}


def _join(document: dict[str, list[Piece]], draft: Draft | None) -> bytes:
    """Tells the draft where each field and media part lies."""
    texts: list[Text] = []
    size = 0
    for name, pieces in document.items():
        start = size + 1
        for piece in (b"%s%s:" % (b"," if texts else b"{", to_json(name)), *pieces):
            if not isinstance(piece, Found):
                added = [piece]
            elif draft:
                part, added = _describe(piece, size)
                draft.media.append(part)
            else:
                added = [piece.part[piece.key]] if piece.is_bare else _texts_of(piece.part)
            texts += added
            size += sum(map(len, added))
        if draft:
            draft.fields[name] = start, size
    return b"".join([*texts, b"}"]) if texts else b"{}"


def _texts_of(fields: Mapping[str, Text], inner: Mapping[str, list[Text]] = {}) -> list[Text]:
    texts: list[Text] = []
    for name, value in fields.items():
        texts += b"%s%s:" % (b"," if texts else b"{", to_json(name)), *inner.get(name, [value])
    return [*texts, b"}"]


def _describe(found: Found, start: int) -> tuple[MediaPart, list[Text]]:
    """The part, and its text."""
    holder, key = found.source()
    text = _unescaped(holder[key]) if key in holder and opens_with(holder[key], b'"') else None
    spelled = _texts_of(holder, {key: [text]} if text else {})
    if found.is_bare and text:
        spelled = [text]
    elif holder is not found.part:
        spelled = _texts_of(found.part, {found.key: spelled})
    digest = xxhash.xxh3_128()
    at = stop = start
    for piece in spelled:
        digest.update(memoryview(piece))
        at = stop if piece is text else at
        stop += len(piece)

    uuid = value_of(found.part, "uuid")
    part = MediaPart(found.name, found.modality, (start, stop), digest.hexdigest())
    part.uuid = uuid if isinstance(uuid, str) else None
    part.template_fields = found.template_fields
    if found.is_ambiguous:
        part.problem, part.may_hide_url = "holds more than one kind of media", True
    elif text and part.modality != "other":  # embeddings are bare base64, which nobody fetches
        _read_source(part, text, at, is_bare=key == "data")
    elif is_set(holder, key) or not part.uuid:
        part.problem = "is empty"
    return part, spelled


def _unescaped(value: Raw) -> bytes:
    """Some encoders escape the `/` or `+` of base64. Text beyond ASCII would swell if decoded."""
    text = bytes(value)
    if b"\\" in text and text.isascii() and b"\\ud" not in text and b"\\uD" not in text:
        return msgspec.json.encode(msgspec.json.decode(text))
    return text


def _read_source(part: MediaPart, text: bytes, at: int, is_bare: bool) -> None:
    """`text` is a JSON string, which lies `at` that place in the body."""
    opening = text[1:MAX_SETTING_BYTES].lstrip()
    if opening == b'"':
        part.problem = "is empty"
    elif is_bare or opening[:5].lower() == b"data:":
        comma = 0 if is_bare else text.find(b",")
        is_base64 = is_bare or text.endswith(b";base64", 0, max(comma, 0))
        if is_base64 and text.isascii() and b"\\" not in text:
            part.base64 = at + comma + 1, at + len(text) - 1
        else:
            part.problem = "is not a base64 data URL"
    elif len(text) > MAX_SETTING_BYTES:
        part.problem = f"has a URL that is longer than {MAX_SETTING_BYTES:,} characters"
        part.may_hide_url = True
    else:
        part.url, part.url_span = msgspec.json.decode(text), (at, at + len(text))


def _can_hand_over(fields: Fields, is_completion: bool) -> bool:
    if is_completion and count_prompts(COMPLETIONS.path, fields) > 1:
        return False
    # The engine itself runs a built-in tool, and then generates again.
    if "input" in fields and has_engine_tools(fields):
        return False
    # The cut can depend on the output limit, which the prefiller's copy lowers.
    if value_of(fields, "truncate_prompt_tokens"):
        return False
    if value_of(fields, "truncation") not in (None, "disabled"):
        return False
    uncached = is_set(fields, "prompt_logprobs") or is_set(fields, "prompt_embeds")
    return not uncached and not any(value_of(fields, name) for name in _STATEFUL_OR_UNCACHED)


def has_engine_tools(fields: Fields) -> bool:
    """Whether a Responses request may name a tool that the engine runs. Raises ValueError."""
    if "tools" not in fields or not opens_with(fields["tools"], b"["):
        return False
    try:
        tools = (split_object(one) for one in split_list(fields["tools"]) if opens_with(one, b"{"))
        return any(value_of(tool, "type") not in _CLIENT_TOOLS for tool in tools)
    except ApiError:  # too many to split
        return True
