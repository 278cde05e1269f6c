"""SGLang, as an `Engine`."""

from collections.abc import Mapping

from router.engines.sglang.events import decode_batch, decode_encoder_batch
from router.engines.sglang.requests import (
    diagnose,
    embedding_fields,
    layout_routes,
    obeys_rank_header,
    parse_handover,
    prefill_fields,
    pull_fields,
    reads_raw_pixels,
)
from router.engines.sglang.status import (
    CONFIG_PATH,
    METRICS_PATH,
    event_sources,
    fingerprint,
    parse_cache_config,
    parse_metrics,
    rank_pin,
    version,
)
from router.engines.vllm.events import batch_time

NAME = "SGLang"
RANK_HEADER = "X-data-parallel-rank"
READY_PATH = "/ready"  # /health generates a token, and takes a second at the least
REFUSES_UNKNOWN_MODELS = False
HAS_RADIX_CACHE = True
KEEPS_MEDIA = False
PULLS = False
SALTS_JSON_ROUTES = False
FLAGS: Mapping[str, str] = {
    "cache": """--kv-events-config '{"publisher": "zmq", "endpoint": "tcp://*:5557", """
    """"replay_endpoint": "tcp://*:5657"}'""",
    "checks": "--enable-cache-report",
}
CACHE_FLAGS: Mapping[str, str] = {
    "fp8": "--kv-cache-dtype fp8_e4m3",
    "tier": "--enable-hierarchical-cache --hicache-size {gb}",
    "caching": "--disable-radix-cache",
}
_SAME_SETUP = "give the replicas of a model the same SGLang version, tokenizer and chat template"
_NO_ENCODERS = "is SGLang, whose encoders this router does not use: take the role encode away."
# The starts of headers that replace fields which the router refuses or sets, or name a cache peer.
STEERING_HEADERS = ("x-override-", "x-sgl-supernode-peer")
ADVICE: Mapping[str, str] = {
    "caching": "caches nothing: remove --disable-radix-cache.",
    "event socket": "names {} for KV events, but nothing answers there. {}",
    "layout": f"makes other tokens than /v1/tokenize gave: {_SAME_SETUP}.",
    "missing": f"has blocks that its events did not show: {_SAME_SETUP}, and set a "
    "replay_endpoint in --kv-events-config.",
    "phantom": "lacks blocks that its events showed: set a replay_endpoint in --kv-events-config. "
    "Its events do not show when sliding-window or Mamba layers lose their part of a prefix.",
    "url": "gets other media from a URL than before: lower render.media_url_ttl_s.",
    "render refuses": "answers {} to /v1/tokenize for requests that engines serve, so they are "
    "routed by content. /explain shows its message.",
    "processor fields": "does not take the mm_processor_kwargs of this router's settings.",
    "encode": _NO_ENCODERS,
    "embeddings": _NO_ENCODERS,
    "prefill": "has the role prefill, but hands no cache on: see --disaggregation-mode.",
}
