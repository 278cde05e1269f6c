"""Finds the media parts of a parsed request, in every spelling of the four APIs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from router.protocol.outline import PART_LIST_KEYS

# In the order in which vLLM looks for them.
_MODALITIES = {
    "image_url": "image",
    "image_pil": "other",
    "image_embeds": "other",
    "audio_embeds": "other",
    "video_embeds": "other",
    "audio_url": "audio",
    "input_audio": "audio",
    "video_url": "video",
}
_KEY_OF_TYPE = {"input_image": "image_url", **{key: key for key in _MODALITIES}}
_READ_BY_VLLM = frozenset({"type", "uuid", "detail", "file_id", *_MODALITIES})


@dataclass(slots=True)
class Found:
    """A media part of a request, and where it sits."""

    name: str
    holder: list[Any] | dict[str, Any]
    position: Any
    part: dict[str, Any]
    key: str  # the one that holds its data


def media_in(document: dict[str, Any]) -> Iterator[Found]:
    """In order. Only a content part can be media, whatever keys a message or a schema has."""
    waiting: list[tuple[str, Any, Any, bool]] = [
        (name, document, name, False) for name in reversed(document) if name != "tools"
    ]
    while waiting:
        name, holder, position, is_part = waiting.pop()
        value = holder[position]
        if isinstance(value, list):
            nested = [at for at, item in enumerate(value) if isinstance(item, list | dict)]
            waiting += [(f"{name}[{at}]", value, at, is_part) for at in reversed(nested)]
        elif isinstance(value, dict):
            if is_part and (key := _media_key(value)):
                yield Found(name, holder, position, value, key)
            else:
                inner = [one for one in reversed(value) if one in PART_LIST_KEYS]
                waiting += [(f"{name}.{one}", value, one, True) for one in inner]


def _media_key(part: dict[str, Any]) -> str | None:
    """The type says what a part is, unless it has none or has a `uuid`: then its keys do."""
    kind = part.get("type")
    typed = _KEY_OF_TYPE.get(kind) if isinstance(kind, str) else None
    if kind == "image" and isinstance(part.get("source"), dict):
        typed = "source"
    if kind is None or part.get("uuid") is not None:
        return next((key for key in _MODALITIES if key in part), typed)
    return typed


def template_fields(part: dict[str, Any]) -> dict[str, Any]:
    """vLLM hands the chat template whatever it does not know, such as an image's language."""
    return {name: value for name, value in part.items() if name not in _READ_BY_VLLM}


def modality_of(key: str) -> str:
    return _MODALITIES.get(key, "image")


def is_ambiguous(part: dict[str, Any]) -> bool:
    return sum(part.get(key) is not None for key in _MODALITIES) > 1


def source_of(part: dict[str, Any], key: str) -> Any:
    """A URL, which may be a data URL. Anything else is no source."""
    value = part.get(key)
    if not isinstance(value, dict):
        return value
    if key == "source" and value.get("type") != "url":
        data = value.get("data")
        return f"data:;base64,{data}" if isinstance(data, str) else None
    return value.get("url")
