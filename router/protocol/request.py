"""What the router reads from a request's body."""

import json
import re
import struct
from dataclasses import dataclass
from itertools import filterfalse

import msgspec
import xxhash

from router.protocol.apis import APIS, COMPLETIONS, MESSAGES, RESPONSES
from router.protocol.batch import count_prompts, count_samples
from router.protocol.draft import Draft
from router.protocol.edit import Edits, edit_body, has_engine_tools
from router.protocol.errors import ApiError
from router.protocol.isolation import isolating_fields
from router.protocol.jsontext import (
    Fields,
    Respelled,
    has_more_than,
    is_set,
    object_of,
    opens_with,
    restore_nan,
    split_fields,
    split_object,
    value_of,
)
from router.protocol.prompt import (
    TOKEN_BYTES,
    Layout,
    Outline,
    digest_tools,
    outline_of,
    pack_tokens,
    unordered_digest,
)
from router.protocol.sketch import Sketch, sketch_request, sketch_tokens

# The first two name hosts for the engine to dial. The third makes it announce blocks twice.
ENGINE_FIELDS = frozenset({"kv_transfer_params", "ec_transfer_params", "kv_cache_report_mode"})
# SGLang's: a host to dial, another request's cache to collect, and ranks.
ENGINE_FIELDS |= {"bootstrap_host", "bootstrap_port", "bootstrap_room", "routed_dp_rank"}
ENGINE_FIELDS |= {"disagg_prefill_dp_rank", "supernode_peer"}
_EXTRAS = frozenset({"vllm_xargs", "custom_params"})  # objects that may hold them too

_OUTPUT_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_LOGPROBS = ("logprobs", "top_logprobs")
# Any other field, known or not, is taken to affect the layout.
_SAMPLING = frozenset(
    {
        *_OUTPUT_LIMITS,
        *_LOGPROBS,
        *("temperature", "top_p", "top_k", "min_p", "seed", "n", "logit_bias", "min_tokens"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty", "length_penalty"),
        *("stop", "stop_sequences", "stop_token_ids", "include_stop_str_in_output", "ignore_eos"),
        *("allowed_token_ids", "bad_words", "skip_special_tokens", "return_token_ids"),
        *("stream", "stream_options", "user", "metadata", "request_id", "priority", "store"),
        *("session_id", "prompt_cache_key", "mm_payload", "return_mm_kwargs"),
        *("client_metadata", "prompt_cache_retention", "safety_identifier", "service_tier"),
        "rid",
    }
)
_OPTIONS = frozenset({"stream", "n", "use_beam_search", "priority", *_OUTPUT_LIMITS})
_TRUNCATION = frozenset({"truncate_prompt_tokens", "truncation"})
_SYSTEM_FIELDS = ("system", "instructions")
_PLAIN_TOKEN_FIELDS = _SAMPLING | {"model", "prompt", "cache_salt", "add_special_tokens"}
# An outline is only a guide, so it takes no field to count but these and the tools.
_LEADING_FIELDS: tuple[str, ...] = ("documents", "model", "cache_salt", "chat_template")
_LEADING_FIELDS += ("chat_template_kwargs", "mm_processor_kwargs", "media_io_kwargs")
# These can change a prompt, or how the cache serves it, and a tokenize route ignores them.
_PROMPT_OPTIONS = frozenset({"documents", "reasoning_effort", "prompt_embeds", "prompt_logprobs"})
_PROMPT_OPTIONS |= {"echo", "suffix", *_TRUNCATION}
_decode_tokens = msgspec.json.Decoder(list[int]).decode
_OPENS_TOKENS = re.compile(rb"\[\s*\d").match
_COMMA = re.compile(rb",").search
_TOKEN_CHUNK_BYTES = 1 << 16


class _ThreadError(ApiError):
    """Has the code at which Anthropic's SDK sends the turn again, with its whole history."""

    def body(self, path: str) -> bytes:
        reply = json.loads(super().body(path))
        reply["error"]["details"] = {"error_code": "thread_unsupported_request"}
        return json.dumps(reply).encode()


@dataclass(frozen=True, slots=True)
class Caller:
    """What reading a body has to know of its sender."""

    scope: int  # a secret of 128 bits, so that no caller can make another's key
    uuid_namespace: str | None = None
    may_steer_engines: bool = False
    may_set_processor: bool = True
    edits: Edits | None = None
    cache_group: str | None = None  # those who share its prefix cache
    owner: str | None = None  # of the responses that it stores; set whenever the group is


class Request(msgspec.Struct, eq=False):
    path: str
    fields: Fields
    scope: int
    model: str | None
    key: int = 0  # equal for requests with one layout
    streamed: bool = False
    # Its `cached_tokens` is not one prompt's own hit: it has several samples, or remote stages.
    parallel: bool = False
    priority: int = 0
    max_output_tokens: int | None = None
    prompts: int = 1  # of a batch
    samples: int = 1  # of each prompt, or its beams
    is_text: bool = False  # on a route without a layout, so that its size tells its tokens
    truncates: bool = False  # its prompt, to an engine's context length
    stored_id: str | None = None  # of the stored response that it continues or asks for
    has_side_effect: bool = False  # that outlasts its connection, so it must never run twice
    is_background: bool = False  # its client needs the opening event, to cancel it by
    is_plain: bool = False  # one prompt, which a tokenize route reads as the engine does
    salt: str | None = None
    own_layout: Layout | None = None  # of a prompt that is token ids already
    edited_body: bytes | None = None
    draft: Draft | None = None
    sketch: Sketch | None = None
    _outline: Outline | None = None
    _names: frozenset[str] = frozenset()  # of its fields, once it is detached

    def outline(self) -> Outline:
        """Not needed for a request whose layout is known, so it is worked out on demand."""
        if self._outline is None:
            api = APIS.get(self.path)
            names = (*_SYSTEM_FIELDS, api.prompt_field) if api else ("messages", "input")
            fields, seed = self.fields, xxhash.xxh3_64(b"%x%s" % (self.scope, self.path.encode()))
            for name in filter(fields.__contains__, _LEADING_FIELDS):
                if is_set(fields, name):
                    seed.update(b"%s:%x" % (name.encode(), unordered_digest(fields[name])))
            leading_bytes = len(fields["documents"]) if is_set(fields, "documents") else 0
            if is_set(fields, "tools"):
                digest, size = digest_tools(fields["tools"])
                seed.update(b"tools:%x" % digest)
                leading_bytes += size
            self._outline = outline_of(
                [fields[name] for name in names if name in fields and is_set(fields, name)],
                seed.intdigest(),
                leading_bytes,
            )
        return self._outline

    @property
    def has_one_prompt(self) -> bool:
        """And all of it: it is no batch, and continues no stored response."""
        return self.path in APIS and self.prompts <= 1 and not self.stored_id

    def make_sketch(self, fields: Fields) -> None:
        """From its fields, which it may have dropped."""
        if not self.has_one_prompt:
            return
        layout = self.own_layout
        self.sketch = sketch_tokens(layout.tokens) if layout else sketch_request(self.path, fields)

    def has(self, name: str) -> bool:
        """Whether its body sets that field."""
        return name in self._names or is_set(self.fields, name)

    def detach(self) -> None:
        """Works out all that its body tells, so that it can go to another process without."""
        self.outline()
        self._names = frozenset(name for name in self.fields if is_set(self.fields, name))
        self.drop_body()

    def drop_body(self) -> None:
        self.fields = {}
        self.edited_body = None


def read_request(path: str, body: bytes, caller: Caller) -> Request:
    """Raises ApiError."""
    try:
        return _read(path, body, caller)
    except (ValueError, RecursionError) as error:  # in a value that the first split passed over
        raise ApiError(400, "not_json", f"The body is not valid JSON: {error}.") from None


def _read(path: str, body: bytes, caller: Caller) -> Request:
    fields = split_fields(body)
    steers = _check_engine_fields(fields, caller)
    if not caller.may_set_processor:
        _refuse_processor_fields(fields)
    if "thread" in fields and path == MESSAGES.path:
        _refuse_continued_thread(fields)
    request = Request(path, fields, caller.scope, _model(fields))
    request.has_side_effect = path == RESPONSES.path and _has_side_effect(fields)
    changes = (
        isolating_fields(path, fields, caller.cache_group, caller.owner) if caller.owner else {}
    )
    if changes or caller.edits or caller.uuid_namespace is not None:
        edited, request.draft = edit_body(
            path, body, fields, changes, caller.uuid_namespace, caller.edits or Edits()
        )
        if edited:
            is_respelled = isinstance(fields, Respelled)
            request.fields = fields = split_object(edited)
            request.edited_body = restore_nan(edited) if is_respelled else edited
    request.prompts, request.samples = count_prompts(path, fields), count_samples(fields)
    if api := APIS.get(path):
        request.key = _digest(path, fields, caller.scope)
        request.parallel = steers
        _read_options(request, fields)
        request.is_plain = True
        for name in _PROMPT_OPTIONS.intersection(fields):
            request.is_plain &= not _is_on(fields, name)
            if name in _TRUNCATION:
                request.truncates |= value_of(fields, name) not in (None, "disabled")
        if "cache_salt" in fields and isinstance(salt := value_of(fields, "cache_salt"), str):
            request.salt = salt
        if api is COMPLETIONS:
            request.is_plain &= "prompt" in fields and opens_with(fields["prompt"], b'"')
            request.own_layout = _own_layout(fields, request.salt)
        elif api is RESPONSES:
            request.is_background = value_of(fields, "background") is True
            earlier = value_of(fields, "previous_response_id")
            request.stored_id = earlier if isinstance(earlier, str) else None
    else:
        _read_options(request, fields)
        request.streamed = False  # its events are not read, so no first token is seen
        request.is_text = b"base64" not in body and b"input_audio" not in body
    return request


def _is_on(fields: Fields, name: str) -> bool:
    return is_set(fields, name) and value_of(fields, name) is not False


def _has_side_effect(fields: Fields) -> bool:
    """A background job, a response stored under a given id, or a tool that the engine runs."""
    if value_of(fields, "background") not in (None, False):
        return True
    if is_set(fields, "request_id") and value_of(fields, "store") is not False:
        return True
    return has_engine_tools(fields)


def _read_options(request: Request, fields: Fields) -> None:
    for name in _OPTIONS.intersection(fields):
        value = value_of(fields, name)
        if name == "stream":
            request.streamed = value is True
        elif name == "n":
            request.parallel |= value != 1 and is_set(fields, name)  # or too long to read
        elif name == "use_beam_search":
            request.parallel |= bool(value)
        elif type(value) is not int or abs(value) >= 2**31:
            continue
        elif name == "priority":
            request.priority = value
        elif value > 0:
            request.max_output_tokens = min(value, request.max_output_tokens or value)


def _refuse_processor_fields(fields: Fields) -> None:
    for name in ("mm_processor_kwargs", "media_io_kwargs"):
        if is_set(fields, name) and value_of(fields, name) != {}:
            raise ApiError(400, "refused_field", f"This router does not accept `{name}`.", name)


def _refuse_continued_thread(fields: Fields) -> None:
    """An engine would ignore the field, and answer the last message without those before it."""
    if is_set(object_of(fields, "thread"), "previous_message_id"):
        message = "Engines hold no threads. Send the whole conversation, without `thread`."
        raise _ThreadError(400, "refused_field", message, "thread")


def _model(fields: Fields) -> str | None:
    model = value_of(fields, "model")
    if is_set(fields, "model") and not isinstance(model, str):
        raise ApiError(400, "bad_field", "`model` must be a string that names a model.", "model")
    return model or None


def _digest(path: str, fields: Fields, scope: int) -> int:
    ignored = _SAMPLING
    if "echo" in fields:  # with logprobs it skips the cache
        ignored = ignored.difference(_LOGPROBS)
    if not _TRUNCATION.isdisjoint(fields):  # to what the output leaves of the context
        ignored = ignored.difference(_OUTPUT_LIMITS)
    digest = xxhash.xxh3_128(b"%x%s" % (scope, path.encode()), seed=scope % 2**64)
    for name in sorted(filterfalse(ignored.__contains__, fields)):
        digest.update(b"\0%s\0" % name.encode())
        digest.update(memoryview(fields[name]))
    return digest.intdigest()


def _check_engine_fields(fields: Fields, caller: Caller) -> bool:
    """Whether the request uses one of them."""
    if ENGINE_FIELDS.isdisjoint(fields) and _EXTRAS.isdisjoint(fields):
        return False
    used = [name for name in ENGINE_FIELDS if is_set(fields, name)]
    for outer in _EXTRAS.intersection(fields):
        extras = object_of(fields, outer)
        used += [f"{outer}.{name}" for name in ENGINE_FIELDS if is_set(extras, name)]
    if used and not caller.may_steer_engines:
        name = min(used)
        raise ApiError(400, "refused_field", f"This router does not accept `{name}`.", name)
    return bool(used)


def _own_layout(fields: Fields, salt: str | None) -> Layout | None:
    if "prompt" not in fields or not _PLAIN_TOKEN_FIELDS.issuperset(fields):
        return None
    try:
        tokens = _packed_tokens(fields["prompt"])
    except (ValueError, struct.error):
        return None
    return Layout(tokens, salt=salt) if tokens else None


def _packed_tokens(prompt: msgspec.Raw) -> bytes:
    """A chunk at a time, since a list of ints takes ten times its text."""
    most = _TOKEN_CHUNK_BYTES + len(prompt) // TOKEN_BYTES  # real ids have three digits or more
    if not _OPENS_TOKENS(prompt) or has_more_than(prompt, b",", most):
        return b""
    items, start, packed = memoryview(prompt)[1:-1], 0, []
    while start < len(items):
        comma = _COMMA(items, start + _TOKEN_CHUNK_BYTES)
        stop = comma.start() if comma else len(items)
        packed.append(pack_tokens(_decode_tokens(b"[%s]" % bytes(items[start:stop]))))
        start = stop + 1
    return b"".join(packed)
