"""What SGLang's requests and replies have beyond the public APIs: tokenize, stages and errors."""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

from router.engines.base import Failure, Handover, LayoutRoute
from router.engines.vllm.requests import parse_tokens
from router.protocol.apis import CHAT, COMPLETIONS, RESPONSES, Api
from router.protocol.prompt import Layout
from router.protocol.request import Request

_NO_STREAM = {"stream": False, "stream_options": None}
# The tokenize route obeys these fields, and the routes that generate ignore them.
_AS_SERVED: dict[Api, dict[str, Any]] = {
    CHAT: {**_NO_STREAM, "prompt": None, "add_generation_prompt": None},
    COMPLETIONS: {**_NO_STREAM, "messages": None, "add_special_tokens": True},
}
# These choose another part of the cache, or add to the prompt, and no token shows it.
_UNSEEN_FIELDS = ("extra_key", "lora_path", "session_params")
_TOO_LONG = re.compile(
    rb"longer than the (?:maximum|KV cache)|exceeds the (?:model's|maximum allowed)"
    rb"|prompt is too long|completion_tokens is too large"
).search


def layout_routes(api: Api, request: Request) -> list[LayoutRoute]:
    """It neither expands nor hashes media. A chat goes through the code that serves it."""
    if not (api is CHAT or (api is COMPLETIONS and request.is_plain)):
        return []
    if request.outline().media_at or any(map(request.has, _UNSEEN_FIELDS)):
        return []
    parse = functools.partial(_parse_tokens, request.model or "")
    return [LayoutRoute("tokenize", "/v1/tokenize", _AS_SERVED[api], parse)]


def _parse_tokens(model: str, reply: bytes, adapter: str | None) -> Layout:
    """Only BASE:ADAPTER selects an adapter. Its name alone, though listed, gets the base model."""
    _, colon, name = model.rpartition(":")
    return parse_tokens(reply, name if adapter and colon else None)


def diagnose(status: int, reply: bytes) -> Failure:
    found = Failure(0)
    if status == 503:
        found |= Failure.TURNED_AWAY
    if status in (403, 405) or (status == 404 and b'"detail"' in reply):
        found |= Failure.NO_ROUTE
    if status >= 400 and _TOO_LONG(reply):  # a Responses stream gives it as a server error
        found |= Failure.TOO_LONG
    return found


def reads_raw_pixels(version: str | None) -> bool:
    return True


def obeys_rank_header(api: Api | None, version: str | None) -> bool:
    return True


def prefill_fields(api: Api | None, present: Collection[str]) -> dict[str, Any]:
    """A prefiller stops at the first token by itself. None drops a field."""
    return _NO_STREAM | ({"store": False, "background": None} if api is RESPONSES else {})


def pull_fields(host: str, port: int) -> dict[str, Any]:
    return {}


def embedding_fields(embeddings: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    return {}


def parse_handover(reply: bytes) -> Handover:
    """No reply holds anything for a later stage: see `Bootstrap`."""
    return Handover({}, {})
