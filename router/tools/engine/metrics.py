"""The part of vLLM's Prometheus metrics that routers read."""

import time
from collections.abc import Iterator

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from router.tools.engine.scheduler import Scheduler

LABELS = ["engine", "model_name"]


class EngineMetrics(Collector):
    def __init__(self, model: str, scheduler: Scheduler) -> None:
        self._labels = ["0", model]
        self._scheduler = scheduler
        self.started_at = time.time()

    def collect(self) -> Iterator[Metric]:
        scheduler, totals = self._scheduler, self._scheduler.totals
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, meaning, value in (
            (gauge, "num_requests_running", "Requests in the batch.", len(scheduler.running)),
            (gauge, "num_requests_waiting", "Requests in the queue.", len(scheduler.waiting)),
            (gauge, "kv_cache_usage_perc", "Share of blocks in use.", scheduler.pool.usage),
            (counter, "prefix_cache_queries", "Tokens looked up.", totals.queried_tokens),
            (counter, "prefix_cache_hits", "Tokens found.", totals.hit_tokens),
            (counter, "prompt_tokens", "Prompt tokens.", totals.prompt_tokens),
            (counter, "prompt_tokens_cached", "Of those, cached.", totals.cached_prompt_tokens),
            (counter, "generation_tokens", "Output tokens.", totals.output_tokens),
            (counter, "num_preemptions", "Requests put back in the queue.", totals.preemptions),
        ):
            family = kind(f"vllm:{name}", meaning, labels=LABELS)
            family.add_metric(self._labels, value)
            yield family
        limits = scheduler.limits
        config = {
            "block_size": limits.block_size,
            "effective_attention_block_size": limits.block_size,
            "enable_prefix_caching": True,
            "engine": 0,
            "kv_cache_size_tokens": limits.num_gpu_blocks * limits.block_size,
            "mamba_block_size": None,
            "num_gpu_blocks": limits.num_gpu_blocks,
            "prefix_match_unit": None,
            "sliding_window": None,
        }
        labels = {key: str(value) for key, value in config.items()}
        yield InfoMetricFamily("vllm:cache_config", "The cache's settings.", labels)
        yield gauge("process_start_time_seconds", "When the engine started.", self.started_at)
