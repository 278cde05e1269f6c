"""What an engine says of itself: its models, metrics and event sources."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
_ANY_HOST = re.compile(r"tcp://(?:\*|0\.0\.0\.0|\[?::\]?):(\d+)")
_MAX_REQUESTS = 1 << 30

_Page = TypeVar("_Page")


class ModelCard(msgspec.Struct, frozen=True):
    id: str
    root: str | None = None  # the `--model` string, or an adapter's path
    parent: str | None = None  # set for an adapter
    max_model_len: int | None = None


class EventSource(msgspec.Struct, frozen=True):
    endpoint: str
    replay_endpoint: str | None = None
    topic: str = ""


class _ModelList(msgspec.Struct):
    data: list[ModelCard]


class _Listing(msgspec.Struct):
    data: list[msgspec.Raw]


class _Version(msgspec.Struct):
    version: str


@dataclass(slots=True)
class RankMetrics:
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    awake: bool = True
    progress: float = 0.0  # changes with every step


@dataclass(slots=True)
class EngineMetrics:
    ranks: dict[int, RankMetrics] = field(default_factory=dict)
    model: str | None = None
    started_at: float | None = None


@dataclass(frozen=True, slots=True)
class CacheConfig:
    block_tokens: int | None
    blocks: int | None  # of all ranks together
    prefix_caching: bool
    speculates: bool


def parse_models(reply: bytes) -> list[ModelCard]:
    """Raises ValueError."""
    return _decode(reply, _ModelList).data


def listed_models(reply: bytes) -> list[msgspec.Raw]:
    """All that the engine said of each. Raises ValueError."""
    return _decode(reply, _Listing).data


def parse_version(reply: bytes) -> str:
    """Without the build, such as `+cpu`, which has no effect on layouts. Raises ValueError."""
    return _decode(reply, _Version).version.partition("+")[0]


def parse_event_sources(reply: bytes, host: str) -> dict[int, EventSource]:
    """By rank, with the addresses at which `host` offers them. Raises ValueError."""
    return {
        rank: EventSource(
            _reachable(source.endpoint, host),
            _reachable(source.replay_endpoint, host) if source.replay_endpoint else None,
            source.topic,
        )
        for rank, source in _decode(reply, dict[int, EventSource]).items()
    }


def _decode(reply: bytes, shape: type[_Page]) -> _Page:
    try:
        return msgspec.json.decode(reply, type=shape)
    except RecursionError:
        raise ValueError("JSON is nested too deeply") from None


def _reachable(endpoint: str, host: str) -> str:
    if bound := _ANY_HOST.fullmatch(endpoint):
        return f"tcp://[{host}]:{bound[1]}" if ":" in host else f"tcp://{host}:{bound[1]}"
    return endpoint


def parse_metrics(page: bytes) -> EngineMetrics:
    metrics = EngineMetrics()

    def rank(labels: dict[str, str]) -> RankMetrics:
        return metrics.ranks.setdefault(_whole_number(labels.get("engine")) or 0, RankMetrics())

    for labels, value in _samples(page, b"vllm:num_requests_running"):
        rank(labels).running = min(int(value), _MAX_REQUESTS)
        metrics.model = labels.get("model_name")
    for labels, value in _samples(page, b"vllm:num_requests_waiting"):
        rank(labels).waiting = min(int(value), _MAX_REQUESTS)
    for labels, value in _samples(page, b"vllm:kv_cache_usage_perc"):
        rank(labels).kv_usage = rank(labels).progress = min(1.0, value)
    # Until a long prompt has its first token, only the KV usage shows its steps.
    for name in (b"vllm:generation_tokens_total", b"vllm:prompt_tokens_total"):
        for labels, value in _samples(page, name):
            rank(labels).progress += value
    for labels, value in _samples(page, b"vllm:engine_sleep_state"):
        if labels.get("sleep_state") == "awake":
            rank(labels).awake = bool(value)
    for _, value in _samples(page, b"process_start_time_seconds"):
        metrics.started_at = value
    return metrics


def parse_cache_config(page: bytes) -> CacheConfig | None:
    for labels, _ in _samples(page, b"vllm:cache_config_info"):
        return CacheConfig(
            _whole_number(labels.get("block_size")),
            _whole_number(labels.get("num_gpu_blocks")),
            prefix_caching=labels.get("enable_prefix_caching") != "False",
            speculates=b"\nvllm:spec_decode_" in page,
        )
    return None


def _whole_number(label: str | None) -> int | None:
    return int(label) if label and label.isdecimal() and len(label) < 10 else None


def _samples(page: bytes, name: bytes) -> Iterator[tuple[dict[str, str], float]]:
    """A page has hundreds of lines and is read several times a second, so only a few are parsed."""
    start = page.find(name)
    while start >= 0:
        end = page.find(b"\n", start)
        end = end if end >= 0 else len(page)
        rest = page[start + len(name) : end].decode(errors="replace")
        if (not start or page[start - 1] == ord("\n")) and rest[:1] in ("{", " "):
            labels, _, figures = rest.rpartition("}")
            try:
                value = float(figures.split()[0])
            except (ValueError, IndexError):
                value = math.nan
            if 0 <= value < math.inf:
                yield dict(_LABEL.findall(labels)), value
        start = page.find(name, end)
