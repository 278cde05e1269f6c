"""What vLLM says of itself: its version, fingerprint, metrics and event sources."""

import ipaddress
import math
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from router.engines.base import (
    CacheConfig,
    EngineMetrics,
    EventSource,
    Fingerprint,
    Get,
    RankMetrics,
    bracketed,
    decode_page,
    get_page,
)

_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
_ANY_HOST = re.compile(r"tcp://(?:(\*|0\.0\.0\.0)|\[?::\]?):(\d+)")
_MAX_REQUESTS = 1 << 30
_TOKEN_COUNTERS = {
    "queried": b"vllm:prefix_cache_queries_total",
    "hit": b"vllm:prefix_cache_hits_total",
    "loaded": b"vllm:external_prefix_cache_hits_total",
}
_RUST = "-rust"
_OPEN_IT = "Open that port, and publish it under the same number if the engine is in a container."
_SPELL_IT = (
    'In --kv-events-config, spell it "endpoint": "tcp://*:PORT", since with an address vLLM '
    "connects instead of binding. Then open that port."
)
_BIND_IPV6 = (
    "vLLM binds a given port on IPv4 alone. Name the engine by an IPv4 address, or set its "
    "VLLM_HOST_IP to its IPv6 address and both endpoints to tcp://*:0, and open the ports that "
    "its /kv_event_sources then names."
)


class _Version(msgspec.Struct):
    version: str
    rust_frontend_version: str | None = None


class _Manifest(msgspec.Struct):
    files: dict[str, Any] = {}
    flags: dict[str, Any] = {}


class _Fingerprint(msgspec.Struct):
    render_fingerprint: str
    manifest: msgspec.Raw = msgspec.Raw()


class _Publisher(msgspec.Struct):
    endpoint: str
    replay_endpoint: str | None = None
    topic: str = ""


async def version(get: Get) -> str | None:
    """Without the build, such as `+cpu`, which has no effect on layouts.

    The Rust frontend counts as another version, since it gives an image another hash.
    """
    said = decode_page(await get_page(get, "/version") or b"", _Version)
    if not said:
        return None
    return said.version.partition("+")[0] + (_RUST if said.rust_frontend_version else "")


def reads_raw_pixels(version: str | None) -> bool:
    """The Rust frontend knows no PPM."""
    return not (version and version.endswith(_RUST))


def rank_pin(version: str | None, position: int, number: int) -> str:
    """The Python frontend counts its own ranks, and the Rust one the whole deployment's."""
    return str(number if version and version.endswith(_RUST) else position)


async def fingerprint(get: Get, known: Fingerprint | None) -> Fingerprint | None:
    """`known` stands while it fails to say. The tag after the digest names only builds."""
    if (page := await get_page(get, "/inference/v1/render_fingerprint")) is None:
        return known
    if not (said := decode_page(page, _Fingerprint)):
        return None
    manifest = decode_page(bytes(said.manifest), _Manifest) or _Manifest()
    digest = ":".join(said.render_fingerprint.split(":")[:2])
    return Fingerprint(digest, manifest.files | manifest.flags)


async def event_sources(get: Get, host: str) -> dict[int, EventSource] | None:
    """By rank, with the addresses at which `host` offers them. None if it fails to say."""
    if (page := await get_page(get, "/kv_event_sources")) is None:
        return None
    return {
        rank: EventSource(
            _reachable(source.endpoint, host),
            _reachable(source.replay_endpoint, host) if source.replay_endpoint else None,
            source.topic,
            _cure(source.endpoint, host),
        )
        for rank, source in (decode_page(page, dict[int, _Publisher]) or {}).items()
    }


def _reachable(endpoint: str, host: str) -> str:
    if not (bound := _ANY_HOST.fullmatch(endpoint)):
        return endpoint
    host = _as_ipv4(host) if bound[1] else host
    return f"tcp://{bracketed(host)}:{bound[2]}"


def _as_ipv4(host: str) -> str:
    """The same machine's IPv4 address, where that is known. ZeroMQ resolves names to IPv4."""
    try:
        address = ipaddress.IPv6Address(host)
    except ValueError:
        return host
    return "127.0.0.1" if address.is_loopback else str(address.ipv4_mapped or host)


def _cure(endpoint: str, host: str) -> str:
    if ":" in _as_ipv4(host):
        return _BIND_IPV6
    if not _ANY_HOST.fullmatch(endpoint):
        return _SPELL_IT
    is_name = not _as_ipv4(host).replace(".", "").isdecimal()
    return f"{_OPEN_IT} If {host} has no IPv4 address: {_BIND_IPV6}" if is_name else _OPEN_IT


def parse_metrics(page: bytes) -> EngineMetrics:
    metrics = EngineMetrics()

    def rank(labels: dict[str, str]) -> RankMetrics:
        return metrics.ranks.setdefault(_whole_number(labels.get("engine")) or 0, RankMetrics())

    for labels, value in _samples(page, b"vllm:num_requests_running"):
        rank(labels).running = min(int(value), _MAX_REQUESTS)
        metrics.model = labels.get("model_name")
    for labels, value in _samples(page, b"vllm:num_requests_waiting"):
        rank(labels).waiting = min(int(value), _MAX_REQUESTS)
    for labels, value in _samples(page, b"vllm:num_requests_waiting_by_reason", reason="deferred"):
        rank(labels).deferred = min(int(value), _MAX_REQUESTS)
    for labels, value in _samples(page, b"vllm:kv_cache_usage_perc"):
        rank(labels).kv_usage = rank(labels).progress = min(1.0, value)
    # Until a long prompt has its first token, only the KV usage shows its steps.
    for labels, value in _samples(page, b"vllm:prompt_tokens_total"):
        rank(labels).progress += value
    for labels, value in _samples(page, b"vllm:generation_tokens_total"):
        rank(labels).progress += value
        rank(labels).generated = value
    for figure, name in _TOKEN_COUNTERS.items():
        for labels, value in _samples(page, name):
            setattr(rank(labels), figure, value)
    for labels, value in _samples(page, b"vllm:engine_sleep_state", sleep_state="awake"):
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
            # The Rust frontend has the other counters of speculation in any case.
            speculates=b"\nvllm:spec_decode_num_accepted_tokens_per_pos" in page,
            is_fp8=labels.get("cache_dtype", "").startswith("fp8"),
            has_tier=b"\nvllm:kv_offload_" in page,
        )
    return None


def _whole_number(label: str | None) -> int | None:
    return int(label) if label and label.isdecimal() and len(label) < 10 else None


def _samples(page: bytes, name: bytes, **wanted: str) -> Iterator[tuple[dict[str, str], float]]:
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
            found = dict(_LABEL.findall(labels))
            if 0 <= value < math.inf and wanted.items() <= found.items():
                yield found, value
        start = page.find(name, end)
