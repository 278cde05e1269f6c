"""Workloads read from JSON Lines: Mooncake traces, and the user's own requests."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from router.protocol.apis import CHAT, COMPLETIONS
from router.tools.loadtest.errors import BenchError
from router.tools.loadtest.workloads import Text, Turn, scaled

_Entry = dict[str, Any]

TRACE_BLOCK_TOKENS = 512


@dataclass(frozen=True, slots=True)
class Trace:
    """`turns[i]` arrives at `times_s[i]`. Times rise from 0."""

    name: str
    scale: float
    times_s: tuple[float, ...]
    turns: tuple[Turn, ...]


@dataclass(frozen=True, slots=True)
class Request:
    path: str
    body: dict[str, Any]


@dataclass(frozen=True, slots=True)
class RequestFile:
    name: str
    requests: tuple[Request, ...]


class TraceLine(msgspec.Struct):
    timestamp: float
    input_length: Annotated[int, msgspec.Meta(ge=1)]
    output_length: Annotated[int, msgspec.Meta(ge=0)]
    hash_ids: list[int]


class _Message(msgspec.Struct):
    role: str
    content: str | list[dict[str, Any] | str] | None = None


class _Body(msgspec.Struct):
    """The fields that the tester reads or edits. The server judges the rest."""

    messages: list[_Message] | None = None
    prompt: str | list[Any] | None = None
    stream_options: dict[str, Any] | None = None


def read_file(path: Path, scale: float = 1.0) -> Trace | RequestFile:
    """The first line says which kind of file this is. `scale` resizes only a trace."""
    lines = [line for _, line, _ in read_lines(path)]
    if requests := tuple(line for line in lines if isinstance(line, Request)):
        return RequestFile(path.name, requests)
    return _trace(path, [line for line in lines if isinstance(line, TraceLine)], scale)


def read_trace(path: Path, scale: float = 1.0) -> Trace:
    lines = [line for _, line, _ in read_lines(path, _parse_trace_line)]
    return _trace(path, [line for line in lines if isinstance(line, TraceLine)], scale)


def _trace(path: Path, lines: list[TraceLine], scale: float) -> Trace:
    """Each hash id becomes a text segment, so prompts share exactly the prefixes that it says."""
    lines.sort(key=lambda line: line.timestamp)
    return Trace(
        path.name,
        scale,
        tuple((line.timestamp - lines[0].timestamp) / 1000 for line in lines),
        tuple(_trace_turn(line, scale) for line in lines),
    )


def read_lines(
    path: Path, parse: Callable[[_Entry], TraceLine | Request] | None = None
) -> Iterator[tuple[int, TraceLine | Request, int]]:
    """One at a time and all of one kind, each between its number and its length in bytes."""
    is_empty = True
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, start=1):
                if not line.strip():
                    continue
                try:
                    entry, is_empty = _json_object(line), False
                    is_trace = entry.keys() & {"hash_ids", "input_length"}
                    parse = parse or (_parse_trace_line if is_trace else _parse_request)
                    parsed = parse(entry)
                except (ValueError, RecursionError) as error:
                    raise BenchError(f"{path}, line {number}: {error}") from error
                yield number, parsed, len(line.encode())
    except UnicodeDecodeError as error:
        raise BenchError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from error
    if is_empty:
        raise BenchError(f"{path} holds no requests")


def _json_object(line: str) -> _Entry:
    try:
        return msgspec.json.decode(line, type=_Entry)
    except msgspec.DecodeError as error:
        raise ValueError(f"each line must be one JSON object: {_fault(line, error)}") from error


def _fault(line: str, error: msgspec.DecodeError) -> str:
    if line.lstrip().startswith("["):
        return "this is an array; `jq -c '.[]'` splits one into lines"
    if offset := re.search(r"\(byte (\d+)\)", str(error)):
        rest = line.encode()[int(offset[1]) :].decode(errors="ignore")
        return f"{error}, at {rest[:20].rstrip()!r}"
    return str(error)


def _parse_trace_line(entry: _Entry) -> TraceLine:
    line = msgspec.convert(entry, TraceLine, strict=False)
    if not math.isfinite(line.timestamp):
        raise ValueError(f"`timestamp` must be a number of milliseconds, not {line.timestamp}")
    blocks = math.ceil(line.input_length / TRACE_BLOCK_TOKENS)
    if len(line.hash_ids) != blocks:
        raise ValueError(
            f"an `input_length` of {line.input_length} needs {blocks} `hash_ids`, one for each "
            f"{TRACE_BLOCK_TOKENS} tokens, but there are {len(line.hash_ids)}"
        )
    return line


def _trace_turn(line: TraceLine, scale: float) -> Turn:
    starts = range(0, line.input_length, TRACE_BLOCK_TOKENS)
    prompt = tuple(
        Text(block, scaled(min(TRACE_BLOCK_TOKENS, line.input_length - start), scale))
        for block, start in zip(line.hash_ids, starts, strict=True)
    )
    return Turn(prompt, scaled(line.output_length, scale))


def _parse_request(entry: _Entry) -> Request:
    """A request body, or an OpenAI batch entry that holds one."""
    body = entry.get("body", entry)
    fields = msgspec.convert(body, _Body)
    if not fields.messages and not fields.prompt:
        raise ValueError("a request needs `messages` (chat) or `prompt` (completions)")
    path = CHAT.path if fields.messages else COMPLETIONS.path
    if "body" in entry and entry.get("url", path) != path:
        raise ValueError(f"this body can only be sent to {path}, but `url` is {entry['url']!r}")
    return Request(path, body)
