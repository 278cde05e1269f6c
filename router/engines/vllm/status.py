"""What vLLM says of itself: its version, metrics and event sources."""

import math
import re
from collections.abc import Iterator

import msgspec

from router.engines.base import (
    CacheConfig,
    EngineMetrics,
    EventSource,
    Get,
    RankMetrics,
    decode_page,
    get_page,
)

_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
_ANY_HOST = re.compile(r"tcp://(?:\*|0\.0\.0\.0|\[?::\]?):(\d+)")
_MAX_REQUESTS = 1 << 30


class _Version(msgspec.Struct):
    version: str


async def version(get: Get) -> str | None:
    """Without the build, such as `+cpu`, which has no effect on layouts."""
    said = decode_page(await get_page(get, "/version") or b"", _Version)
    return said.version.partition("+")[0] if said else None


async def event_sources(get: Get, host: str) -> dict[int, EventSource] | None:
    """By rank, with the addresses at which `host` offers them. None if it fails to say."""
    if (page := await get_page(get, "/kv_event_sources")) is None:
        return None
    return {
        rank: EventSource(
            _reachable(source.endpoint, host),
            _reachable(source.replay_endpoint, host) if source.replay_endpoint else None,
            source.topic,
        )
        for rank, source in (decode_page(page, dict[int, EventSource]) or {}).items()
    }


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
    for labels, value in _samples(page, b"vllm:prompt_tokens_total"):
        rank(labels).progress += value
    for labels, value in _samples(page, b"vllm:generation_tokens_total"):
        rank(labels).progress += value
        rank(labels).generated = value
    for labels, value in _samples(page, b"vllm:prefix_cache_queries_total"):
        rank(labels).queried = value
    for labels, value in _samples(page, b"vllm:prefix_cache_hits_total"):
        rank(labels).hit = value
    for labels, value in _samples(page, b"vllm:engine_sleep_state"):
        if labels.get("sleep_state") == "awake":
            rank(labels).awake = bool(value)
    for _, value in _samples(page, b"process_start_time_seconds"):
        metrics.started_at = value
    _read_adapters(page, metrics)
    return metrics


def _read_adapters(page: bytes, metrics: EngineMetrics) -> None:
    """Every set of adapters that has ever run keeps a series, whose value is when it last did."""
    series = _samples(page, b"vllm:lora_requests_info")
    labels, _ = max(series, key=lambda one: one[1], default=({}, 0.0))
    metrics.max_adapters = _whole_number(labels.get("max_lora"))
    if not labels and metrics.ranks and not any(one.progress for one in metrics.ranks.values()):
        metrics.max_adapters = 1  # the default, since the first series comes with the first step
    if len(metrics.ranks) == 1:  # else it is unknown whose they are
        lists = (labels.get(f"{state}_lora_adapters", "") for state in ("running", "waiting"))
        metrics.adapters = frozenset(name for one in lists for name in one.split(",") if name)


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
