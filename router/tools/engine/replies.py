"""Replies on the four APIs, whole and streamed, with usage where vLLM 0.32 puts it."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec

from router.protocol.apis import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Api
from router.tools.engine.bodies import Body, StreamOptions
from router.tools.engine.scheduler import Request
from router.tools.engine.stepper import Delta

Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"


def _data(payload: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(payload)


def _event(kind: str, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), _data({"type": kind, **fields}))


class Reply(ABC):
    id_prefix = "chatcmpl-"

    def __init__(self, body: Body, model: str, prompts: Sequence[Request], block_size: int) -> None:
        self.id = self.id_prefix + secrets.token_hex(8)
        self.created = int(time.time())
        self.body = body
        self.model = model
        self.prompt_tokens = sum(len(request.prompt.tokens) for request in prompts)
        self.requests = [replace(request) for request in prompts for _ in range(self.copies)]
        self.pieces: list[list[str]] = [[] for _ in self.requests]
        self.unfinished = len(self.requests)
        # Of several prompts or choices, vLLM reports the cache hit of only one.
        self.reported = self.requests[0 if body.stream else -1]
        self._block_size = block_size

    @property
    def copies(self) -> int:
        return 1

    @property
    def output_tokens(self) -> int:
        return sum(request.output_tokens for request in self.requests)

    @property
    def written_tokens(self) -> int:
        full_blocks = len(self.reported.prompt.tokens) // self._block_size
        return full_blocks * self._block_size - self.reported.cached_tokens

    def text(self, choice: int = 0) -> str:
        return "".join(self.pieces[choice])

    def add(self, delta: Delta) -> None:
        self.pieces[delta.choice].append(delta.text)
        self.unfinished -= delta.finish_reason is not None

    def opening(self) -> bytes:
        """What a stream sends before there is a token."""
        return b""

    @abstractmethod
    def chunk(self, delta: Delta, first: bool) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def whole(self) -> Json: ...


class CompletionReply(Reply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    @property
    def copies(self) -> int:
        return self.body.n or 1

    def chunk(self, delta: Delta, first: bool) -> bytes:
        return self._chunk(_choice(delta.choice, delta.finish_reason, text=delta.text))

    def closing(self) -> bytes:
        if not (self.body.stream_options or StreamOptions()).include_usage:
            return DONE
        return _data(self._envelope(self.chunk_object, [], usage=self._usage())) + DONE

    def whole(self) -> Json:
        choices = [
            _choice(index, request.finish_reason, **self._content(self.text(index)))
            for index, request in enumerate(self.requests)
        ]
        return self._envelope(self.whole_object, choices, usage=self._usage())

    def _content(self, text: str) -> Json:
        return {"text": text}

    def _chunk(self, choice: Json) -> bytes:
        chunk = self._envelope(self.chunk_object, [choice])
        options = self.body.stream_options
        if options and options.include_usage and options.continuous_usage_stats:
            chunk["usage"] = self._counts()
        return _data(chunk)

    def _envelope(self, kind: str, choices: list[Json], **fields: Any) -> Json:
        head = {"id": self.id, "object": kind, "created": self.created, "model": self.model}
        return {**head, "choices": choices, **fields}

    def _counts(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "total_tokens": self.prompt_tokens + self.output_tokens,
            "completion_tokens": self.output_tokens,
        }

    def _usage(self) -> Json:
        details = {"cached_tokens": self.reported.cached_tokens, **self._details()}
        return {**self._counts(), "prompt_tokens_details": details}

    def _details(self) -> Json:
        return {"created_cache_tokens": None, "multimodal_tokens": None}


def _choice(index: int, finish_reason: str | None, **content: Any) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


class ChatReply(CompletionReply):
    id_prefix = "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def chunk(self, delta: Delta, first: bool) -> bytes:
        text = _choice(delta.choice, delta.finish_reason, delta={"content": delta.text})
        if not first:
            return self._chunk(text)
        role = _choice(delta.choice, None, delta={"role": "assistant", "content": ""})
        return self._chunk(role) + self._chunk(text)

    def _content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _details(self) -> Json:
        image_tokens = sum(item.length for item in self.reported.prompt.media)
        return {
            "created_cache_tokens": self.written_tokens,
            "multimodal_tokens": {"image": image_tokens} if image_tokens else None,
        }


class MessagesReply(Reply):
    def chunk(self, delta: Delta, first: bool) -> bytes:
        text = {"type": "text_delta", "text": delta.text}
        event = _event("content_block_delta", delta=text, index=0)
        if not first:
            return event
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": 0}
        message = self._message([], stop_reason=None, stop_sequence=None, usage=usage)
        return (
            _event("message_start", message=message)
            + _event("content_block_start", content_block={"type": "text", "text": ""}, index=0)
            + event
        )

    def closing(self) -> bytes:
        delta = {"stop_reason": self._stop_reason(), "stop_sequence": None}
        return (
            _event("content_block_stop", index=0)
            + _event("message_delta", delta=delta, usage=self._usage())
            + _event("message_stop")
        )

    def whole(self) -> Json:
        content = [{"type": "text", "text": self.text()}]
        return self._message(content, stop_reason=self._stop_reason(), usage=self._usage())

    def _message(self, content: list[Json], **fields: Any) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant"}
        return {**head, "content": content, "model": self.model, **fields}

    def _stop_reason(self) -> str:
        return "max_tokens" if self.reported.finish_reason == "length" else "end_turn"

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens - self.reported.cached_tokens - self.written_tokens,
            "output_tokens": self.output_tokens,
            "cache_creation_input_tokens": self.written_tokens,
            "cache_read_input_tokens": self.reported.cached_tokens,
        }


class ResponsesReply(Reply):
    id_prefix = "resp_"
    _events_sent = 0

    def opening(self) -> bytes:
        response = self._response("in_progress", output=[], usage=None)
        created = self._event("created", response=response)
        return created + self._event("in_progress", response=response)

    def chunk(self, delta: Delta, first: bool) -> bytes:
        events = b""
        if first:
            item = self._item("in_progress", [])
            events += self._event("output_item.added", item=item, output_index=0)
            events += self._part_event("content_part.added", part=_output_text(""))
        return events + self._part_event("output_text.delta", delta=delta.text, logprobs=[])

    def closing(self) -> bytes:
        response = self.whole()
        return (
            self._part_event("output_text.done", text=self.text(), logprobs=[])
            + self._part_event("content_part.done", part=_output_text(self.text()))
            + self._event("output_item.done", item=response["output"][0], output_index=0)
            + self._event(response["status"], response=response)
        )

    def whole(self) -> Json:
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": self.reported.cached_tokens,
                "cache_write_tokens": self.written_tokens,
            },
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }
        status = "incomplete" if self.reported.finish_reason == "length" else "completed"
        output = [self._item("completed", [_output_text(self.text())])]
        return self._response(status, output=output, usage=usage)

    def _response(self, status: str, **fields: Any) -> Json:
        cut_short = {"reason": "max_output_tokens"} if status == "incomplete" else None
        return {
            "id": self.id,
            "created_at": self.created,
            "incomplete_details": cut_short,
            "model": self.model,
            "object": "response",
            "parallel_tool_calls": True,
            "tool_choice": "none",
            "tools": [],
            "status": status,
            **fields,
        }

    @property
    def _item_id(self) -> str:
        return self.id.replace(self.id_prefix, "msg_")

    def _item(self, status: str, content: list[Json]) -> Json:
        head = {"id": self._item_id, "type": "message", "role": "assistant"}
        return {**head, "status": status, "content": content}

    def _part_event(self, kind: str, **fields: Any) -> bytes:
        return self._event(kind, item_id=self._item_id, output_index=0, content_index=0, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        self._events_sent += 1
        return _event(f"response.{kind}", sequence_number=self._events_sent - 1, **fields)


def _output_text(text: str) -> Json:
    return {"annotations": [], "text": text, "type": "output_text"}


REPLIES: dict[Api, type[Reply]] = {
    CHAT: ChatReply,
    COMPLETIONS: CompletionReply,
    MESSAGES: MessagesReply,
    RESPONSES: ResponsesReply,
}
