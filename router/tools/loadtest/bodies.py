"""Request bodies. Two salts give prompts of the same shape that share nothing in any cache."""

import itertools
from dataclasses import dataclass
from typing import Any

import msgspec
import xxhash

from router.protocol.apis import CHAT
from router.tools.loadtest.files import Request
from router.tools.loadtest.words import words
from router.tools.loadtest.workloads import Segment, Text, Turn

_MEDIA_PARTS = ("image_url", "video_url", "audio_url", "input_audio")


@dataclass(frozen=True, slots=True)
class BodyWriter:
    """`output_tokens` replaces each request's own length. `force_model` replaces its model."""

    model: str
    force_model: bool = False
    output_tokens: int | None = None
    media_url: str = ""

    def write(self, request: Turn | Request, salt: str) -> tuple[str, bytes]:
        """The path and the body."""
        if isinstance(request, Turn):
            path, body = CHAT.path, self._synthetic(request, salt)
        else:
            path, body = request.path, self._recorded(request, salt)
        body["stream"] = True
        body["stream_options"] = {**(body.get("stream_options") or {}), "include_usage": True}
        return path, msgspec.json.encode(body)

    def _synthetic(self, turn: Turn, salt: str) -> dict[str, Any]:
        return {
            "model": self.model,
            "messages": [
                {"role": role, "content": self._content(list(segments), salt)}
                for role, segments in itertools.groupby(turn.prompt, key=lambda part: part.role)
            ],
            "max_tokens": self.output_tokens or turn.output_tokens,
            "ignore_eos": True,
        }

    def _content(self, segments: list[Segment], salt: str) -> str | list[dict[str, Any]]:
        parts = [self._part(segment, f"{salt}-{segment.id}") for segment in segments]
        if all(isinstance(segment, Text) for segment in segments):
            return "".join(part["text"] for part in parts)
        return parts

    def _part(self, segment: Segment, key: str) -> dict[str, Any]:
        if isinstance(segment, Text):
            return {"type": "text", "text": words(key, segment.tokens)}
        return {"type": "image_url", "image_url": {"url": f"{self.media_url}/{key}.jpg"}}

    def _recorded(self, request: Request, salt: str) -> dict[str, Any]:
        """The user's words stay as they are; `cache_salt` keeps their KV blocks apart."""
        body = dict(request.body)
        if self.force_model or not body.get("model"):
            body["model"] = self.model
        if self.output_tokens:
            body.pop("max_completion_tokens", None)
            body |= {"max_tokens": self.output_tokens, "ignore_eos": True}
        body["cache_salt"] = _digest(salt, body.get("cache_salt"))
        if request.path == CHAT.path:
            body["messages"] = [_rename_media(message, salt) for message in body["messages"]]
        return body


def _rename_media(message: dict[str, Any], salt: str) -> dict[str, Any]:
    """vLLM's encoder and processor caches ignore `cache_salt`, but go by a part's `uuid`."""
    if not isinstance(message.get("content"), list):
        return message
    content = [
        part | {"uuid": _digest(salt, part.get("uuid") or part)}
        if isinstance(part, dict) and any(kind in part for kind in _MEDIA_PARTS)
        else part
        for part in message["content"]
    ]
    return message | {"content": content}


def _digest(salt: str, value: object) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode((salt, value)))
