"""Sends one streamed request, and times it."""

import asyncio
import io
import time
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

_DETAIL_BYTES = 2048


@dataclass(slots=True)
class Sample:
    """Times are on `time.perf_counter`. Durations count from `due`, the intended send time."""

    due: float
    sent: float
    first_token: float | None = None
    last_token: float = 0.0
    ended: float = 0.0
    prompt_tokens: int | None = None
    output_tokens: int = 0
    cached_tokens: int | None = None
    predicted_tokens: int | None = None  # Only where the router's basis was `exact`.
    backend: str | None = None
    error: str | None = None
    detail: str = ""

    @property
    def ttft_s(self) -> float:
        return (self.ended if self.first_token is None else self.first_token) - self.due

    @property
    def latency_s(self) -> float:
        return self.ended - self.due

    @property
    def inter_token_s(self) -> float | None:
        if self.first_token is None or self.output_tokens < 2:
            return None
        return (self.last_token - self.first_token) / (self.output_tokens - 1)


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Any = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None

    @property
    def has_output(self) -> bool:
        if (delta := self.delta) is None:
            return bool(self.text)
        return bool(delta.content or delta.reasoning or delta.reasoning_content or delta.tool_calls)


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class _ReplyError(Exception):
    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(cause, detail)
        self.cause = cause
        self.detail = detail


class _StreamReader:
    """Reads server-sent events into a sample, wherever the network splits them."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._partial_line = b""
        self._finished = False
        self._done = False
        self._usage: _Usage | None = None

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (event := line[5:].strip()):
                self._read_event(event, now)

    def close(self, now: float) -> None:
        if self._partial_line.endswith(b"[DONE]"):
            self.feed(b"\n", now)
        if not (self._finished and self._done):
            missing = "[DONE]" if self._finished else "a finish reason"
            raise _ReplyError("cut stream", f"the stream ended without {missing}")
        if usage := self._usage:
            self._sample.prompt_tokens = usage.prompt_tokens
            self._sample.output_tokens = usage.completion_tokens or self._sample.output_tokens
            if usage.prompt_tokens_details:
                self._sample.cached_tokens = usage.prompt_tokens_details.cached_tokens

    def _read_event(self, data: bytes, now: float) -> None:
        if data == b"[DONE]":
            self._done = True
            return
        try:
            chunk = _decode_chunk(data)
        except (ValueError, RecursionError) as error:
            raise _ReplyError("malformed reply", f"{error}: {_one_line(data)}") from error
        if chunk.error:
            raise _ReplyError("error in stream", _error_message(data))
        self._usage = chunk.usage or self._usage
        sample = self._sample
        for choice in chunk.choices or ():
            if choice.has_output:
                if sample.first_token is None:
                    sample.first_token = now
                sample.last_token = now
                sample.output_tokens += 1  # A chunk stands for a token until usage says better.
            if choice.finish_reason in ("abort", "error"):
                raise _ReplyError("error in stream", f"finish reason `{choice.finish_reason}`")
            if choice.finish_reason:
                self._finished = True
                sample.last_token = now


def open_session(api_key: str | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # vLLM drops idle connections after 5 s. Dropping ours sooner avoids racing with that.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept-Encoding",),
    )


async def send(
    session: aiohttp.ClientSession,
    url: str,
    body: bytes,
    timeout_s: float,
    due: float | None = None,
) -> Sample:
    """A failure is not raised: it is the sample's `error`."""
    now = time.perf_counter()
    sample = Sample(due=now if due is None else min(due, now), sent=now)
    try:
        async with asyncio.timeout(timeout_s):
            await _exchange(session, url, body, sample)
    except _ReplyError as error:
        sample.error, sample.detail = error.cause, error.detail
    except TimeoutError:
        sample.error, sample.detail = "timeout", f"no complete reply in {timeout_s:g} s"
    except aiohttp.ClientConnectorError as error:
        sample.error, sample.detail = "cannot connect", network_cause(error)
    except aiohttp.ClientError as error:
        sample.error, sample.detail = "connection lost", network_cause(error)
    sample.ended = time.perf_counter()
    return sample


async def _exchange(session: aiohttp.ClientSession, url: str, body: bytes, sample: Sample) -> None:
    # As a file, so that aiohttp writes a long prompt in pieces.
    payload = aiohttp.BytesIOPayload(io.BytesIO(body), content_type="application/json")
    async with session.post(url, data=payload, allow_redirects=False) as reply:
        sample.backend = reply.headers.get("x-warmroute-backend")
        if reply.status != 200:
            message = _error_message(await reply.content.read(_DETAIL_BYTES))
            raise _ReplyError(f"HTTP {reply.status}", message)
        if reply.content_type != "text/event-stream":
            raise _ReplyError("malformed reply", f"expected a stream, got {reply.content_type}")
        predicted = reply.headers.get("x-warmroute-cached-tokens", "")
        if reply.headers.get("x-warmroute-basis") == "exact" and predicted.isdecimal():
            sample.predicted_tokens = int(predicted)
        reader = _StreamReader(sample)
        try:
            while data := await reply.content.readany():
                reader.feed(data, time.perf_counter())
        except aiohttp.ClientError as error:
            raise _ReplyError("cut stream", "the connection closed in mid-reply") from error
        reader.close(time.perf_counter())


def network_cause(error: aiohttp.ClientError) -> str:
    if isinstance(error, aiohttp.ClientConnectorError):
        refused = isinstance(error.os_error, ConnectionRefusedError)
        return "connection refused" if refused else _one_line(str(error.os_error).encode())
    return _one_line(str(error).encode())


def _error_message(body: bytes) -> str:
    try:
        return _one_line(str(msgspec.json.decode(body)["error"]["message"]).encode())
    except (ValueError, TypeError, KeyError):
        return _one_line(body)


def _one_line(text: bytes) -> str:
    return " ".join(text.decode(errors="replace").split())[:300]
