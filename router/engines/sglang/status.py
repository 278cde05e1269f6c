"""What SGLang says of itself, with no flag: its version, load, settings and event sources."""

import functools
import secrets
from typing import Annotated, Any

import msgspec

from router.engines.base import (
    Bootstrap,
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

METRICS_PATH = "/v1/loads?include=core"
CONFIG_PATH = "/server_info"

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
_Requests = Annotated[int, msgspec.Meta(ge=0, lt=1 << 30)]
_Port = Annotated[int, msgspec.Meta(gt=0, lt=1 << 16)]
_Ranks = Annotated[int, msgspec.Meta(gt=0, le=4096)]
_BIND = "Open that port, and spell the endpoint tcp://*:PORT, so that the engine binds it."
_GENERATED = 5  # among the decode moments


class _Load(msgspec.Struct):
    dp_rank: _Requests = 0
    num_running_reqs: _Requests = 0
    num_waiting_reqs: _Requests = 0
    num_unreceived_reqs: _Requests = 0  # that the scheduler will see after its step
    num_waiting_uncached_tokens: _Count = 0
    token_usage: float = 0.0
    total_received_tokens: _Count | None = None
    total_prefill_uncached_tokens: _Count = 0
    decode_moments: list[float] | None = None


class _Loads(msgspec.Struct):
    loads: list[_Load] = []
    version: str | None = None
    process_start_time: float | None = None


class _Publisher(msgspec.Struct):
    endpoint_port_base: _Port
    block_size: _Count
    replay_endpoint_port_base: _Port | None = None
    topic: str = ""
    dp_size: _Ranks = 1


class _ServerInfo(msgspec.Struct):
    page_size: _Count | None
    max_total_num_tokens: _Count = 0  # of one rank
    dp_size: _Ranks = 1
    attn_dp_size: _Ranks | None = None
    disable_radix_cache: bool = False
    kv_cache_dtype: str | None = None
    speculative_algorithm: str | None = None
    disaggregation_mode: str | None = None
    disaggregation_bootstrap_port: _Port | None = None
    kv_events: _Publisher | None = None


async def version(get: Get) -> str | None:
    said = decode_page(await get_page(get, METRICS_PATH) or b"", _Loads)
    return said.version.partition("+")[0] if said and said.version else None


async def fingerprint(get: Get, known: Fingerprint | None) -> Fingerprint | None:
    return None


def rank_pin(version: str | None, position: int, number: int) -> str:
    return str(number)


async def event_sources(get: Get, host: str) -> dict[int, EventSource] | None:
    """By rank, at `host`, whichever address they are bound to. None if it fails to say."""
    if (page := await get_page(get, CONFIG_PATH)) is None:
        return None
    info = decode_page(page, _ServerInfo)
    if not (publisher := info and info.kv_events):
        return {}
    at, replay = f"tcp://{bracketed(host)}", publisher.replay_endpoint_port_base
    return {
        rank: EventSource(
            f"{at}:{publisher.endpoint_port_base + rank}",
            f"{at}:{replay + rank}" if replay else None,
            publisher.topic,
            _BIND,
        )
        for rank in range(publisher.dp_size)
    }


def parse_metrics(page: bytes) -> EngineMetrics:
    said = decode_page(page, _Loads) or _Loads()
    ranks = {load.dp_rank: _rank_metrics(load) for load in said.loads}
    return EngineMetrics(ranks, started_at=said.process_start_time)


def _rank_metrics(load: _Load) -> RankMetrics:
    computed = load.total_prefill_uncached_tokens
    generated = sum((load.decode_moments or [])[_GENERATED : _GENERATED + 1])
    metrics = RankMetrics(
        load.num_running_reqs,
        load.num_waiting_reqs + load.num_unreceived_reqs,
        min(1.0, max(0.0, load.token_usage)),
        progress=computed + generated,
        generated=generated,
    )
    # It counts no hits, but what it has received and neither computed nor queued was one.
    if load.total_received_tokens is not None:
        metrics.queried = max(0, load.total_received_tokens - load.num_waiting_uncached_tokens)
        metrics.hit = metrics.queried - computed
    return metrics


def parse_cache_config(page: bytes) -> CacheConfig | None:
    if not (info := decode_page(page, _ServerInfo)):
        return None
    publisher, role = info.kv_events, info.disaggregation_mode
    block_tokens = (publisher.block_size if publisher else info.page_size) or 1
    ranks = publisher.dp_size if publisher else max(info.dp_size, info.attn_dp_size or 1)
    fields = functools.partial(_bootstrap_fields, info.disaggregation_bootstrap_port)
    return CacheConfig(
        block_tokens,
        info.max_total_num_tokens // block_tokens * ranks or None,
        prefix_caching=not info.disable_radix_cache,
        speculates=bool(info.speculative_algorithm),
        bootstrap=Bootstrap(role, fields) if role in ("prefill", "decode") else None,
        is_fp8=(info.kv_cache_dtype or "").startswith("fp8"),
    )


def _bootstrap_fields(port: int | None, host: str, rank: int, ranks: int) -> dict[str, Any]:
    # A prefiller by default expects the room to give its rank. A batch counts on from there.
    room = (secrets.randbits(48) + 1) * ranks + rank
    return {
        "bootstrap_host": bracketed(host),
        "bootstrap_port": port,
        "bootstrap_room": room,
        "disagg_prefill_dp_rank": rank,
    }
