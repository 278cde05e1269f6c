"""The official `openai` and `anthropic` clients, behind one call for all four APIs."""

from dataclasses import dataclass
from typing import NamedTuple

import anthropic
import openai

from tests.vllm.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Turn, prompt_fields


class _Read(NamedTuple):
    text: str
    finish: str
    prompt_tokens: int
    cached: int
    id: str


@dataclass(frozen=True)
class Answer:
    text: str
    finish: str
    prompt_tokens: int
    cached: int
    """The engine's own figure."""
    id: str
    backend: str | None
    predicted: int | None
    basis: str | None
    sent: bytes
    """The request's body, as the client wrote it."""

    def __repr__(self) -> str:
        return f"Answer({ {k: v for k, v in vars(self).items() if k != 'sent'} })"

    def exact(self) -> "Answer":
        """Assert that the router called its prediction exact, and was right."""
        assert (self.basis, self.predicted) == ("exact", self.cached), self
        return self


class Client:
    def __init__(self, url: str, model: str, api_key: str = "unused") -> None:
        options = {"max_retries": 0, "timeout": 120}
        self.model = model
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=api_key, **options)
        # vLLM reads only the bearer token, not x-api-key.
        self.anthropic = anthropic.Anthropic(base_url=url, auth_token=api_key, **options)

    def close(self) -> None:
        self.openai.close()
        self.anthropic.close()

    def ask(
        self, api: str, *turns: Turn | str, stream: bool = False, max_tokens: int = 4, **fields
    ) -> Answer:
        """Generate greedily. `fields` go into the body, over whatever is there."""
        resource, read = {
            CHAT: (self.openai.chat.completions, _read_choices),
            COMPLETIONS: (self.openai.completions, _read_choices),
            MESSAGES: (self.anthropic.messages, _read_message),
            RESPONSES: (self.openai.responses, _read_response),
        }[api]
        arguments = prompt_fields(api, [[t] if isinstance(t, str) else t for t in turns])
        arguments["max_output_tokens" if api == RESPONSES else "max_tokens"] = max_tokens
        if stream and api in (CHAT, COMPLETIONS):
            arguments["stream_options"] = {"include_usage": True}
        raw = resource.with_raw_response.create(
            model=self.model, stream=stream, extra_body={"temperature": 0, **fields}, **arguments
        )
        predicted = raw.headers.get("x-warmroute-cached-tokens")
        return Answer(
            *read(list(raw.parse()) if stream else [raw.parse()]),
            backend=raw.headers.get("x-warmroute-backend"),
            predicted=None if predicted is None else int(predicted),
            basis=raw.headers.get("x-warmroute-basis"),
            sent=raw.http_request.content,
        )


def _read_choices(chunks: list) -> _Read:
    choices = [choice.to_dict() for chunk in chunks for choice in chunk.choices]
    pieces = [c.get("text") or c.get("message", c.get("delta", {})).get("content") for c in choices]
    usage = chunks[-1].usage
    return _Read(
        "".join(filter(None, pieces)),
        choices[-1]["finish_reason"],
        usage.prompt_tokens,
        usage.prompt_tokens_details.cached_tokens,
        chunks[0].id,
    )


def _read_message(events: list) -> _Read:
    if events[0].type == "message":
        message = events[0]
        pieces, finish, usage = message.content, message.stop_reason, message.usage
    else:
        message = events[0].message
        pieces = [event.delta for event in events if event.type == "content_block_delta"]
        (last,) = [event for event in events if event.type == "message_delta"]
        finish = last.delta.stop_reason
        usage = message.usage if last.usage.input_tokens is None else last.usage
    cached = usage.cache_read_input_tokens or 0
    total = usage.input_tokens + (usage.cache_creation_input_tokens or 0) + cached
    return _Read("".join(piece.text for piece in pieces), finish, total, cached, message.id)


def _read_response(events: list) -> _Read:
    response = getattr(events[-1], "response", events[-1])
    usage = response.usage
    cached = usage.input_tokens_details.cached_tokens
    return _Read(response.output_text, response.status, usage.input_tokens, cached, response.id)
