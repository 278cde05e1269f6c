"""What each parser promises, whatever the bytes. A target raises if that is broken."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import msgspec

from router.cache.forecast import Forecast
from router.cache.index import CacheIndex
from router.cache.keys import Geometry, layout_key
from router.engines.identity import parse_models
from router.engines.vllm import parse_layout, status
from router.engines.vllm.events import batch_time, decode_batch
from router.protocol.apis import APIS
from router.protocol.edit import Edits
from router.protocol.errors import ApiError
from router.protocol.prompt import Prompt
from router.protocol.replies import Usage, UsageScanner, streamed_status
from router.protocol.request import Caller, read_request
from tests.cache import model

_RECORDING = Path(__file__).parent.parent / "tests" / "recordings" / "mixed.jsonl"
_TENANT = Caller(2, "a", True, edits=Edits(True, True, True), cache_group="a", owner="a")
_PROMPTS = [
    model.layout_of(model.span(0, 4, extra=1)),
    model.layout_of(model.span(0, 2) + model.span(1, 2), [("image", 6, 5)]),
    model.layout_of(model.span(0, 3, extra=2), salt="salt", adapter="adapter"),
]


def frames(data: bytes) -> None:
    """No batch raises, whatever is in flight, and a reset lets go of everything."""
    batch_time(data)
    index = CacheIndex()
    cache = index.add_backend()
    cache.has_events = cache.missed_events = True
    cache.capacity_blocks = 6
    cache.suggest_block_size(model.BLOCK)
    for now, layout in enumerate(_PROMPTS):
        prompt = Prompt.whole(layout)
        hit = index.match(prompt, [cache], now)[0]
        assert 0 <= hit.gpu_tokens <= hit.tokens <= len(layout)
        forecast = Forecast(index, cache, prompt, hit, now)
        cache.apply(decode_batch(data), now)
        forecast.check(Usage(len(layout), len(data) % len(layout), 1), parallel=False)
        forecast.close(True, now)
    table = cache.table
    cache.reset()
    while index.tidy():
        pass
    assert (table.blocks, table.places, table.tree.root.branches) == (0, 0, {})


def _frame_seeds() -> Iterator[bytes]:
    for layout in _PROMPTS:
        for engine in (model.Engine(), model.Engine(lookahead=1), model.Engine(byte_hashes=True)):
            whole, tail = engine.store(layout), engine.store(layout, first=2)
            hashes = engine.hashes(layout)
            evictions = [model.removed([one]) for one in reversed(hashes)]
            yield model.frame(whole, tail, *evictions, model.CLEARED)
            yield model.frame(tail, model.side_stored(hashes, "sliding_window", 6), *evictions)
            yield model.frame(whole | {"medium": "CPU"}, whole, model.removed(hashes[1:], "CPU"))
            yield model.frame(list(whole.values()), model.hashes_only(hashes), *evictions)


def layouts(data: bytes) -> None:
    """A reply is refused, or gives a layout that can be spelled in any geometry."""
    with contextlib.suppress(ValueError):
        layout = parse_layout(data)
        for geometry in (Geometry(1), Geometry(16), Geometry(4, 3)):
            blocks = len(layout_key(layout, geometry)) // (4 * geometry.block_tokens)
            assert blocks == geometry.full_blocks(len(layout))


def usage(data: bytes) -> None:
    """Where a short reply is cut makes no difference."""
    whole, pieces = UsageScanner(), UsageScanner()
    whole.feed(data)
    for start in range(0, len(data), 97):
        pieces.feed(data[start : start + 97])
    found = whole.usage()
    assert found == pieces.usage()
    assert found is None or min(found.prompt_tokens, found.cached_tokens or 0) >= 0
    assert streamed_status(whole.ending) in (200, *range(400, 600))


def statuses(data: bytes) -> None:
    """No page that an engine serves raises."""
    for rank in status.parse_metrics(data).ranks.values():
        assert 0 <= rank.kv_usage <= 1 and 0 <= rank.running < 2**31 and 0 <= rank.waiting < 2**31
    status.parse_cache_config(data)
    parse_models(data)

    async def get(path: str) -> tuple[int, bytes]:
        return 200, data

    asyncio.run(status.version(get))
    asyncio.run(status.event_sources(get, "host"))


def _status_seeds() -> Iterator[bytes]:
    yield b'{"version": "0.32.0+cpu", "data": [{"id": "a", "root": "b", "parent": null}]}'
    yield b'{"0": {"endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5558", "topic": ""}}'
    yield _records()[0]["cache_config_info"].encode()
    yield (
        b'vllm:num_requests_running{engine="0",model_name="m"} 2.0\n'
        b'vllm:num_requests_waiting{engine="1"} 1e1\nvllm:kv_cache_usage_perc{engine="0"} 0.5\n'
        b'vllm:engine_sleep_state{sleep_state="awake"} 1.0\nprocess_start_time_seconds 1.7e9\n'
    )


def requests(data: bytes) -> None:
    """A body is refused with an ApiError, or has an outline, and for a tenant a salt."""
    for path in (*APIS, "/v1/embeddings"):
        for caller in (Caller(1), _TENANT):
            with contextlib.suppress(ApiError):
                request = read_request(path, data, caller)
                assert request.outline().positions == sorted(request.outline().positions)
                if caller is _TENANT:
                    edited = (request.edited_body or b"").decode(errors="replace")
                    assert len(json.loads(edited, parse_int=str)["cache_salt"]) == 32


def _request_seeds() -> Iterator[bytes]:
    yield from _recorded("body")
    image = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}, "uuid": "u"}
    fields = {"vllm_xargs": {"kv_cache_report_mode": None}, "n": 2, "max_tokens": 9, "echo": True}
    yield json.dumps({"messages": [{"role": "user", "content": [image, "é"]}], **fields}).encode()
    yield b'{"prompt": [1, 2, 3], "cache_salt": "\\ud800", "temperature": NaN}'
    yield '{"model": "m", "input": "text", "previous_response_id": "r"}'.encode("utf-16")


def _records() -> list[Any]:
    return [json.loads(line) for line in _RECORDING.read_text().splitlines()]


def _recorded(field: str) -> Iterator[bytes]:
    for record in _records():
        if value := record.get(field):
            yield (value if isinstance(value, str) else json.dumps(value)).encode()


class Target(NamedTuple):
    run: Callable[[bytes], None]
    seeds: Callable[[], Iterable[bytes]]
    codec: ModuleType | None


TARGETS = {
    "frames": Target(frames, _frame_seeds, msgspec.msgpack),
    "layouts": Target(layouts, lambda: _recorded("render"), msgspec.json),
    "usage": Target(usage, lambda: _recorded("reply"), msgspec.json),
    "status": Target(statuses, _status_seeds, msgspec.json),
    "requests": Target(requests, _request_seeds, msgspec.json),
}
