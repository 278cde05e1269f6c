"""vLLM, as an `Engine`."""

from collections.abc import Mapping

from router.engines.vllm.events import batch_time, decode_batch, decode_encoder_batch
from router.engines.vllm.requests import (
    diagnose,
    embedding_fields,
    layout_routes,
    obeys_rank_header,
    parse_handover,
    parse_layout,
    prefill_fields,
    pull_fields,
)
from router.engines.vllm.status import (
    event_sources,
    fingerprint,
    parse_cache_config,
    parse_metrics,
    rank_pin,
    reads_raw_pixels,
    version,
)

NAME = "vLLM"
RANK_HEADER = "X-data-parallel-rank"
READY_PATH = "/health"
METRICS_PATH = CONFIG_PATH = "/metrics"
REFUSES_UNKNOWN_MODELS = True
HAS_RADIX_CACHE = False
KEEPS_MEDIA = True
PULLS = True
SALTS_JSON_ROUTES = True
FLAGS: Mapping[str, str] = {
    "layouts": "--enable-scale-out",
    "cache": """--kv-events-config '{"enable_kv_cache_events": true, "endpoint": "tcp://*:5557", """
    """"replay_endpoint": "tcp://*:5657"}'""",
    "checks": "--enable-prompt-tokens-details",
}
CACHE_FLAGS: Mapping[str, str] = {
    "fp8": "--kv-cache-dtype fp8",
    "tier": """--kv-transfer-config '{{"kv_connector": "OffloadingConnector", "kv_role": """
    """"kv_both", "kv_connector_extra_config": {{"cpu_bytes_to_use": {bytes}}}}}'""",
    "pulls": "--kv-transfer-config",
    "caching": "--no-enable-prefix-caching",
}
_SAME_SETUP = (
    "give the render servers and the engines the same vLLM version, --model string, chat template "
    "and media settings"
)
ADVICE: Mapping[str, str] = {
    "caching": "caches nothing: remove --no-enable-prefix-caching.",
    "event socket": "names {} for KV events, but nothing answers there. {}",
    "layout": f"makes other tokens than its renderer: {_SAME_SETUP}.",
    "missing": f"has blocks that its events did not show: {_SAME_SETUP}, and set a "
    "replay_endpoint in --kv-events-config.",
    "phantom": "lacks blocks that its events showed: set a replay_endpoint in --kv-events-config, "
    "and let no client send it kv_cache_report_mode.",
    "url": "gets other media from a URL than its last render did: lower render.media_url_ttl_s.",
    "render refuses": "answers {} to renders of requests that engines serve, so they are routed by "
    "content. Give it the engines' --api-key, --max-model-len and media flags. "
    "/explain shows its message.",
    "processor fields": "refuses the mm_processor_kwargs of this router's settings. "
    "Start it, and the renderers, with --trust-request-mm-kwargs and the Python frontend.",
    "encode": "has the role encode, but is no ec_producer: see --ec-transfer-config.",
    "embeddings": "is no ec_consumer: see --ec-transfer-config.",
    "prefill": "has the role prefill, but hands no cache on: see --kv-transfer-config.",
    "no tier": "the source's events show no CPU tier. Give it an OffloadingConnector with the "
    "TieringOffloadingSpec in --kv-transfer-config.",
    "pull stalls": "a pull stalls. Spell kv_source exactly as the host of the source's p2p tier, "
    "open all ports between the engines, and restart both if it was misspelt.",
    "pull misses": "it reports no hit. Give both engines a p2p tier, one PYTHONHASHSEED, one KV "
    "layout and --enable-prompt-tokens-details, and check the port in kv_source.",
}
