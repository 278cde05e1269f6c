"""Replays a file against one imagined LRU cache, a line at a time."""

import asyncio
import itertools
import math
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from rich.progress import Progress
from xxhash import xxh3_64_digest

from router.insight.causes import Analyst, Cache, Served
from router.insight.forecast import Setup
from router.insight.history import MAX_MARKS
from router.insight.misses import Scope
from router.insight.report import Report, build_report
from router.protocol.errors import ApiError
from router.protocol.request import Caller, Request, read_request
from router.protocol.sketch import BYTES_PER_TOKEN, MAX_BYTES, Sketch, sketch_tokens
from router.tools.analysis.render import RejectedError, RenderServer
from router.tools.loadtest import files
from router.tools.loadtest.errors import BenchError
from router.tools.loadtest.files import TRACE_BLOCK_TOKENS, TraceLine

MAX_MODELS, MAX_NAME = 64, 200
RENDERS_AT_ONCE = 8
MAX_FIRST_REJECTED = 32  # lines, after which the fault is taken to be the server's
_BLOCK_BYTES = TRACE_BLOCK_TOKENS * BYTES_PER_TOKEN
_CALLER = Caller(0, may_steer_engines=True)

Line = tuple[int, TraceLine | files.Request]


@dataclass(frozen=True, slots=True)
class Analysis:
    name: str
    requests: int
    report: Report
    notes: list[str]


class Replay:
    def __init__(self, setup: Setup, max_marks: int = MAX_MARKS) -> None:
        self.requests = 0
        self.setup = setup
        self._analyst, self._cache = Analyst(max_marks), Cache("")
        self._pool = self._analyst.pool("")
        self._cache.is_imagined = True
        self._cache.capacity_tokens = self._pool.capacity_tokens = setup.cache_tokens or math.inf
        self._models: set[str] = set()
        self._first_s = self._last_s = math.nan

    def add_trace_line(self, line: TraceLine) -> None:
        self._last_s = line.timestamp / 1000
        self._first_s = self._first_s if self.requests else self._last_s
        sketch = sketch_tokens(trace_tokens(line))
        self.add(sketch, line.input_length, at_s=self._last_s)

    def add(
        self,
        sketch: Sketch | None,
        tokens: int,
        model: str = "",
        salt: str | None = None,
        at_s: float = math.nan,
    ) -> None:
        self.requests += 1
        name = model[:MAX_NAME]
        if len(self._models) < MAX_MODELS:
            self._models.add(name)
        account = name if name in self._models else "other", ""
        served = Served(self._cache, 0, account, at_s, at_s, max(1, tokens))
        if sketch:
            self._analyst.explain(served, sketch, Scope.of(None, model, salt))
        else:
            self._analyst.count(served)

    def report(self) -> Report:
        analyst, seconds = self._analyst, self._last_s - self._first_s
        pools = [(self.setup, self._pool.curve)]
        span = seconds if math.isfinite(seconds) else None
        return build_report(analyst.tally, analyst.examples, pools, span)


def trace_tokens(line: TraceLine) -> bytes:
    """Each id stands for a block that is unlike any other."""
    ids = line.hash_ids[: MAX_BYTES // _BLOCK_BYTES]
    blocks = (xxh3_64_digest(b"%d" % one) * (_BLOCK_BYTES // 8) for one in ids)
    return b"".join(blocks)[: line.input_length * BYTES_PER_TOKEN]


async def analyze_file(
    path: Path, setup: Setup, server: RenderServer | None, progress: Progress
) -> Analysis:
    """Raises BenchError."""
    lines = _read(path, progress)
    first = next(lines)
    lines = itertools.chain([first], lines)
    if isinstance(first[1], TraceLine):
        if server:
            raise BenchError(f"{path} is a trace, which has no prompts to render: drop --render")
        replay, notes = Replay(setup), []
        for line in _in_order((one for _, one in lines if isinstance(one, TraceLine)), progress):
            replay.add_trace_line(line)
    elif server:
        await server.identify()
        replay = Replay(replace(setup, flags=server.engine.CACHE_FLAGS))
        notes = await _add_rendered(replay, path, _requests(path, lines), server)
    else:
        replay = Replay(setup)
        for _, request, body in _requests(path, lines):
            size = request.sketch.size if request.sketch else len(body)
            replay.add(request.sketch, size // BYTES_PER_TOKEN, request.model or "", request.salt)
        notes = [f"Tokens are estimated, at {BYTES_PER_TOKEN} bytes each. --render counts them."]
    notes.append(
        f"Today's cache is taken to be one LRU cache of {setup.cache_tokens:,} tokens that holds "
        "only prompts: set --cache-tokens and --replicas."
    )
    notes.append("GPU time is that of an 8B model on an H100.")
    return Analysis(path.name, replay.requests, replay.report(), notes)


def _read(path: Path, progress: Progress) -> Iterator[Line]:
    task = progress.add_task("Reading", total=path.stat().st_size if path.is_file() else None)
    for number, line, size in files.read_lines(path):
        progress.advance(task, size)
        yield number, line
    progress.remove_task(task)


def _in_order(lines: Iterable[TraceLine], progress: Progress) -> Iterator[TraceLine]:
    """A database with no name is a temporary file, so the sort takes little memory."""
    try:
        with closing(sqlite3.connect("")) as database:
            database.execute("CREATE TABLE lines (at REAL, line BLOB)")
            rows = ((line.timestamp, msgspec.json.encode(line)) for line in lines)
            total = database.executemany("INSERT INTO lines VALUES (?, ?)", rows).rowcount
            task = progress.add_task("Replaying", total=total)
            for (text,) in database.execute("SELECT line FROM lines ORDER BY at, rowid"):
                progress.advance(task)
                yield msgspec.json.decode(text, type=TraceLine)
    except sqlite3.OperationalError as error:
        raise BenchError(f"cannot sort the trace in TMPDIR: {error}") from error


def _requests(path: Path, lines: Iterable[Line]) -> Iterator[tuple[int, Request, bytes]]:
    for number, line in lines:
        assert isinstance(line, files.Request)
        try:
            request = read_request(line.path, body := msgspec.json.encode(line.body), _CALLER)
        except ApiError as error:
            raise BenchError(f"{path}, line {number}: {error.message}") from error
        request.make_sketch(request.fields)
        yield number, request, body


async def _add_rendered(
    replay: Replay, path: Path, requests: Iterator[tuple[int, Request, bytes]], server: RenderServer
) -> list[str]:
    """Leaves out what the server rejects, as an engine would. Returns notes."""
    rejected, first, reason = 0, 0, ""
    while batch := list(itertools.islice(requests, RENDERS_AT_ONCE)):
        renders = (server.tokens(request, body) for _, request, body in batch)
        results = await asyncio.gather(*renders, return_exceptions=True)
        for (number, request, _), result in zip(batch, results, strict=True):
            if isinstance(result, RejectedError):
                rejected, first, reason = rejected + 1, first or number, reason or str(result)
            elif isinstance(result, BaseException):
                raise result
            else:
                tokens, total = result
                sketch = sketch_tokens(tokens, request.sketch) if request.sketch else None
                replay.add(sketch, total, request.model or "", request.salt)
        if rejected >= MAX_FIRST_REJECTED and not replay.requests:
            break
    if not replay.requests:
        raise BenchError(f"{server.url} renders nothing of {path}; line {first}: {reason}")
    # The server's reason may quote the prompt, so it stays out of the report.
    note = f"{rejected:,} requests were not rendered, and are left out. The first is line {first}."
    return [note] if rejected else []
