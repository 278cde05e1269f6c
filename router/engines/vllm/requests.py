"""What vLLM's requests and replies have beyond the public APIs: render, stages and errors."""

import re
import secrets
import struct
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Annotated, Any

import msgspec

from router.engines.base import Failure, Handover, LayoutRoute, decode_page
from router.protocol.apis import CHAT, COMPLETIONS, RESPONSES, Api
from router.protocol.prompt import TOKEN_BYTES, Layout, MediaItem, pack_tokens
from router.protocol.request import Request
from router.protocol.tokens import cut_tokens

# Both spellings: older engines know only the first, and in newer ones the second overrides it.
_NO_TENSORS = {"return_mm_kwargs": False, "mm_payload": "none"}
# Any other key says where to collect an embedding, and holds only for a short time.
_LASTING_KEYS = frozenset({"metadata", "item_indices", "modality"})
_SIBLINGS = 16  # at most so many of a batch's other prompts are looked up in the index
_SIGNS = {
    # A wrong host answered, the engine refuses the host, or nobody answered.
    Failure.NOT_FETCHED: rb"Failed to fetch media|allowed domains|InternalServerError",
    Failure.UNKNOWN_UUID: rb"Cache miss for ",
    # The frontend took an item for sent that the core never got. A Messages stream garbles that.
    Failure.MEDIA_CACHE_DRIFT: rb"Internal server error|errors for ChatCompletionStreamResponse",
    Failure.NO_EMBEDDINGS: rb"--enable-mm-embeds",
    Failure.NO_PROCESSOR_FIELDS: rb"trust-request-mm-kwargs|mm_processor_kwargs is not supported",
}
_SHUTTING_DOWN = re.compile(rb"after shutdown|[Oo]verloaded_error").search
_TOO_LONG = re.compile(
    rb"maximum (?:context|model) length|(?:than|exceeds(?: the)?) max_model_len"
).search
_NAMES_A_FIELD = re.compile(rb'does not exist|"param":\s*"').search
# A 501 is for a route that the frontend or the model lacks, or for input such as a bad data URL.
_REFUSES_INPUT = re.compile(rb"NotImplementedError|data URL").search
_REFUSES_ROUTE = re.compile(rb'Rust frontend|"message": ?"The model does not support').search
# aiohttp's words for a media URL's server that fails. A timeout has none.
_ORIGIN_FAILED = re.compile(
    rb'"message": ?"(?:"|\d+, message=|Cannot connect to host|Server disconnected|Response payload'
    rb"|\[Errno|Timeout on reading|Connection timeout)"
).search

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Placeholder(msgspec.Struct):
    offset: _Count
    length: _Count


class _Features(msgspec.Struct):
    mm_hashes: dict[str, list[str]] = {}
    mm_placeholders: dict[str, list[_Placeholder]] = {}


class _Sampling(msgspec.Struct):
    skip_reading_prefix_cache: bool | None = None
    prompt_logprobs: int | None = None

    @property
    def reads_cache(self) -> bool:
        """The Rust frontend leaves the default to the engine's core."""
        if self.skip_reading_prefix_cache is None:
            return self.prompt_logprobs is None
        return not self.skip_reading_prefix_cache


class _Rendered(msgspec.Struct):
    token_ids: list[int]
    features: _Features | None = None
    sampling_params: _Sampling | None = None
    cache_salt: str | None = None


class _Tokenized(msgspec.Struct):
    tokens: Annotated[list[int], msgspec.Meta(min_length=1)]


class _StageReply(msgspec.Struct):
    kv_transfer_params: dict[str, Any] | None = None
    ec_transfer_params: dict[str, dict[str, Any]] | None = None


_decode_tokenized = msgspec.json.Decoder(_Tokenized).decode
_decode_render = msgspec.json.Decoder(_Rendered | list[_Rendered]).decode


def layout_routes(api: Api, request: Request) -> list[LayoutRoute]:
    routes = [LayoutRoute("render", f"{api.path}/render", _NO_TENSORS, parse_layout)]
    # It expands an image into placeholders that every image of that size has.
    if api in (CHAT, COMPLETIONS) and request.is_plain and not request.outline().media_at:
        routes.append(LayoutRoute("tokenize", "/tokenize", {}, parse_tokens))
    return routes


def parse_tokens(reply: bytes, adapter: str | None = None) -> Layout:
    """Raises ValueError."""
    try:
        return Layout(pack_tokens(_decode_tokenized(reply).tokens), adapter=adapter)
    except (struct.error, RecursionError) as error:
        raise ValueError(type(error).__name__) from error


def parse_layout(reply: bytes, adapter: str | None = None) -> Layout:
    """Render does not say which adapter is in effect, so the caller does. Raises ValueError."""
    try:
        first, rest = cut_tokens(reply, b"token_ids")
        rendered = _decode_render(rest)
        prompts = rendered if isinstance(rendered, list) else [rendered]
        others = [pack_tokens(one.token_ids) for one in prompts]
        others[0] = first or others[0]
        at = others.index(max(others, key=len))
        longest, tokens = prompts[at], others.pop(at)
        media = _media_items(longest.features) if longest.features else ()
    except (LookupError, struct.error, RecursionError) as error:
        raise ValueError(type(error).__name__) from error
    length = len(tokens) // TOKEN_BYTES
    if not length or any(item.offset + item.length > length for item in media):
        raise ValueError("the tokens do not cover the prompt")
    sampling = longest.sampling_params
    layout = Layout(
        tokens,
        media,
        salt=longest.cache_salt or None,
        adapter=adapter,
        reads_cache=not sampling or sampling.reads_cache,
    )
    if others := list(filter(None, others)):
        sample = others[:: 1 + len(others) // _SIBLINGS]
        layout.siblings = tuple(replace(layout, tokens=one, media=(), keys={}) for one in sample)
        layout.sibling_tokens = sum(map(len, others)) // TOKEN_BYTES
    return layout


def _media_items(features: _Features) -> tuple[MediaItem, ...]:
    items = [
        MediaItem(identifier, placeholder.offset, placeholder.length)
        for modality, placeholders in features.mm_placeholders.items()
        for identifier, placeholder in zip(features.mm_hashes[modality], placeholders, strict=True)
    ]
    return tuple(sorted(items, key=lambda item: item.offset))


def diagnose(status: int, reply: bytes) -> Failure:
    found = Failure(sum(kind.value for kind, sign in _SIGNS.items() if re.search(sign, reply)))
    if status == 503 or (status == 500 and _SHUTTING_DOWN(reply)):
        found |= Failure.TURNED_AWAY
    if status in (403, 405) or (status == 404 and not _NAMES_A_FIELD(reply)):
        found |= Failure.NO_ROUTE
    if status == 501:
        is_input = _REFUSES_INPUT(reply) and not _REFUSES_ROUTE(reply)
        found |= Failure.BAD_MEDIA if is_input else Failure.NO_ROUTE
    if status == 500 and _ORIGIN_FAILED(reply):
        found |= Failure.BAD_MEDIA
    if status >= 400 and _TOO_LONG(reply):  # a Messages stream gives it as an internal error
        found |= Failure.TOO_LONG
    return found


def obeys_rank_header(api: Api | None, version: str | None) -> bool:
    release = re.match(r"(\d{1,9})\.(\d{1,9})", version or "")
    return api is not RESPONSES or not release or tuple(map(int, release.groups())) >= (0, 35)


def prefill_fields(api: Api | None, present: Collection[str]) -> dict[str, Any]:
    """What makes a request one token long, and keeps its KV cache. None drops a field."""
    limits = ["max_output_tokens" if api is RESPONSES else "max_tokens"]
    limits += {"max_completion_tokens"}.intersection(present)
    return {
        **dict.fromkeys(limits, 1),
        **dict.fromkeys(("stream_options", "min_tokens")),
        **({"store": False} if api is RESPONSES else {}),
        "stream": False,
        "kv_transfer_params": {"do_remote_decode": True},
    }


def pull_fields(host: str, port: int) -> dict[str, Any]:
    """Good for one request with one sequence: two that share an id end the engine's core."""
    source = {"kv_request_id": secrets.token_hex(16), "remote_host": host, "remote_port": port}
    return {"kv_transfer_params": {"remote_kv_source": source}}


def embedding_fields(embeddings: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Where to collect them. Empty if a consumer finds them all by their identifiers."""
    addresses = {name: one for name, one in embeddings.items() if one.keys() - _LASTING_KEYS}
    return {"ec_transfer_params": addresses} if addresses else {}


def parse_handover(reply: bytes) -> Handover:
    said = decode_page(reply, _StageReply) or _StageReply()
    kv_fields = {"kv_transfer_params": said.kv_transfer_params} if said.kv_transfer_params else {}
    return Handover(kv_fields, said.ec_transfer_params or {})
