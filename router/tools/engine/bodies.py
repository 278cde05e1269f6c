"""The request fields that the engine reads, across the four APIs. Others are ignored."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from router.protocol.apis import CHAT, MESSAGES, Api
from router.protocol.errors import ApiError

Positive = Annotated[int, Meta(ge=1)]
Token = Annotated[int, Meta(ge=0)]


class ImageUrl(Struct):
    url: str | None = None


class ImageSource(Struct):
    url: str | None = None
    data: str = ""


class Part(Struct):
    type: str = ""
    text: str | None = None
    image_url: ImageUrl | str | None = None
    source: ImageSource | None = None
    uuid: str | None = None
    content: "str | list[Part] | None" = None
    input: Any = None


class Message(Struct):
    """A chat or Messages turn, or an item of a Responses input."""

    role: str = "tool"
    content: str | list[Part] | None = None
    output: str | list[Part] | None = None
    tool_calls: Any = None
    arguments: Any = None


class StreamOptions(Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class Body(Struct):
    model: str | None = None
    messages: list[Message] | None = None
    prompt: str | list[Token | str | list[Token]] | None = None
    input: str | list[Message] | None = None
    system: str | list[Part] | None = None
    instructions: str | None = None
    tools: Any = None
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    max_output_tokens: Positive | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    ignore_eos: bool = False
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    cache_salt: Annotated[str, Meta(max_length=128, pattern=r"\A[^@/\\\x00]+\Z")] | None = None
    echo: bool | None = False
    logprobs: bool | int | None = None
    prompt_logprobs: int | None = None
    previous_response_id: str | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    mm_payload: Literal["tensors", "none"] | None = None
    return_mm_kwargs: bool | None = None

    @property
    def output_limit(self) -> int | None:
        return self.max_output_tokens or self.max_completion_tokens or self.max_tokens

    @property
    def wants_tensors(self) -> bool:
        if self.mm_payload is None:
            return self.return_mm_kwargs is not False
        return self.mm_payload == "tensors"

    def reads_cache(self, api: Api | None) -> bool:
        """Log probabilities of the prompt need every position computed."""
        echoes_logprobs = self.echo and (api is CHAT or self.logprobs is not None)
        return self.prompt_logprobs is None and not echoes_logprobs


_DECODER = msgspec.json.Decoder(Body)


def parse(data: bytes, api: Api | None) -> Body:
    try:
        body = _DECODER.decode(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, "schema", str(error)) from error
    if api is not None and not getattr(body, api.prompt_field):
        raise ApiError(400, "schema", f"`{api.prompt_field}` is missing or empty", api.prompt_field)
    if api is MESSAGES and body.max_tokens is None:
        raise ApiError(400, "schema", "`max_tokens` is required", "max_tokens")
    return body
