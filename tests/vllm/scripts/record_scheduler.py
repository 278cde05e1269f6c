"""Record what vLLM 0.35's own frontend and scheduler do with seeded traffic, without a model.

0.35 cannot infer on a CPU, so this script plays the worker: it samples arbitrary tokens and reports
every offload as done. Token ids, media identifiers, hits and events are all vLLM's.
Runs in 0.35's environment; `python -m tests.vllm.record` starts it.
"""

import base64
import io
import json
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
import vllm
from PIL import Image
from vllm.config import KVEventsConfig, KVTransferConfig, VllmConfig
from vllm.distributed.kv_events import KVEventBatch
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.scale_out.token_in_token_out.mm_features import extract_mm_features
from vllm.lora.request import LoRARequest
from vllm.renderers.params import ChatParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

MODEL = "tiny-vision"
BLOCK_SIZE = 16
REQUESTS = 60
WORDS = [" river", " stone", " paper", " window", " garden", " market", " winter", " signal"]
TEMPLATE_TOKENS = 3  # before the first word, each of which is one token
IMAGE_TOKENS = 66
ADAPTERS = [LoRARequest(name, i, f"/adapters/{name}") for i, name in enumerate(["red", "blue"], 1)]

Part = str | int
"""A word, or the number of an image."""


@dataclass(frozen=True)
class Scenario:
    name: str
    blocks: int = 64
    images: bool = True
    lookahead: int = 0
    lora: bool = False
    tower_lora: bool = False
    window: int | None = None
    mamba: bool = False
    offload: dict[str, Any] | None = None


SCENARIOS = [
    Scenario("media"),
    Scenario("lookahead-1", lookahead=1),
    Scenario("lookahead-3", lookahead=3),
    Scenario("lora", blocks=96, lora=True),
    Scenario("tower-lora", blocks=96, lora=True, tower_lora=True),
    Scenario("window", blocks=96, images=False, window=40),
    Scenario("mamba", blocks=80, images=False, mamba=True),
    Scenario("cpu-tier", blocks=32, offload={}),
    Scenario("cpu-tier-described", blocks=32, offload={"self_describing_kv_events": True}),
]


def configure(source: str, scenario: Scenario) -> VllmConfig:
    transfer = None
    if scenario.offload is not None:
        transfer = KVTransferConfig(
            kv_connector="OffloadingConnector",
            kv_role="kv_both",
            kv_connector_extra_config={"cpu_bytes_to_use": 80 * 16_384, **scenario.offload},
        )
    config = EngineArgs(
        model=source,
        dtype="float32",
        enforce_eager=True,
        max_model_len=400,
        block_size=BLOCK_SIZE,
        limit_mm_per_prompt={"image": 4, "video": 0},
        enable_lora=scenario.lora,
        enable_tower_connector_lora=scenario.tower_lora,
        kv_events_config=KVEventsConfig(enable_kv_cache_events=True, endpoint="inproc://events"),
        kv_transfer_config=transfer,
    ).create_engine_config()
    config.cache_config.num_gpu_blocks = scenario.blocks
    # What a draft model would set, which saves having to build one.
    config.num_hash_lookahead_tokens = scenario.lookahead
    if scenario.mamba:
        config.cache_config.mamba_block_size = BLOCK_SIZE
    return config


def lay_out_cache(config: VllmConfig, scenario: Scenario) -> kv.KVCacheConfig:
    """What the workers would report: a full-attention layer, and any other that is asked for."""
    attention = kv.AttentionSpec(
        block_size=BLOCK_SIZE, num_kv_heads=1, head_size=128, dtype=torch.float32
    )
    layers = {"attention": FullAttentionManager.layer_config(attention)}
    if scenario.window:
        layers["window"] = SlidingWindowManager.layer_config(
            attention, sliding_window=scenario.window
        )
    if scenario.mamba:
        state = kv.MambaSpec(block_size=BLOCK_SIZE, shapes=((4096,),), dtypes=(torch.float32,))
        layers["mamba"] = MambaManager.layer_config(state, enable_prefix_caching=True)
    config.cache_config.kv_cache_layout = "LBHNC"
    memory = scenario.blocks * attention.page_size_bytes
    groups = kv_cache_planning.get_global_kv_cache_groups(config, [layers])
    configs = kv_cache_planning.get_kv_cache_configs(config, [layers], [memory], groups)
    cache = kv_cache_utils.generate_scheduler_kv_cache_config(configs)
    cache.kv_cache_layout = config.cache_config.kv_cache_layout
    cache.hash_block_size = cache.cache_hit_alignment_tokens = BLOCK_SIZE
    return cache


class ModelFreeEngine:
    def __init__(self, source: str, scenario: Scenario) -> None:
        self.config = configure(source, scenario)
        self._inputs = InputProcessor(self.config)
        self._scheduler = Scheduler(
            self.config,
            lay_out_cache(self.config, scenario),
            StructuredOutputManager(self.config),
            BLOCK_SIZE,
        )
        self._scheduler.kv_event_publisher.shutdown()
        self._scheduler.kv_event_publisher = self
        digest = get_hash_fn_by_name(self.config.cache_config.prefix_caching_hash_algo)
        kv_cache_utils.init_none_hash(digest)
        self._hasher = kv_cache_utils.get_request_block_hasher(
            BLOCK_SIZE, digest, scenario.lookahead
        )
        self._frames: list[list[str]] = []

    def publish(self, batch: KVEventBatch) -> None:
        sequence = len(self._frames)
        batch.ts, batch.data_parallel_rank = float(sequence), 0  # no clock, so that runs repeat
        frame = [b"", sequence.to_bytes(8, "big"), msgspec.msgpack.encode(batch)]
        self._frames.append([base64.b64encode(part).decode() for part in frame])

    def serve(
        self, number: int, content: list[dict[str, Any]], salt: str | None, lora: LoRARequest | None
    ) -> dict[str, Any]:
        _, (prompt,) = self._inputs.renderer.render_chat(
            [[{"role": "user", "content": content}]],
            ChatParams(chat_template_kwargs={"add_generation_prompt": True, "tokenize": False}),
            prompt_extras={"cache_salt": salt} if salt else None,
        )
        features = extract_mm_features(prompt, mm_payload="none")
        sampling = vllm.SamplingParams(max_tokens=1 + number % 12, ignore_eos=True)
        request = self._inputs.process_inputs(
            str(number), prompt, sampling, ("generate",), lora_request=lora
        )
        first_frame = len(self._frames)
        self._scheduler.add_request(Request.from_engine_core_request(request, self._hasher))
        (hit,) = list(self._run_until_idle())
        return {
            "kind": "request",
            "path": "/v1/chat/completions",
            "render": {
                "token_ids": list(prompt["prompt_token_ids"]),
                "features": features and features.model_dump(mode="json"),
                "sampling_params": {"max_tokens": sampling.max_tokens},
                "model": lora.lora_name if lora else MODEL,
                "cache_salt": salt,
            },
            "cached_tokens": hit.num_cached_tokens,
            "external_cached_tokens": hit.num_external_cached_tokens,
            "frames": self._frames[first_frame:],
        }

    def _run_until_idle(self) -> Iterator[Any]:
        """Step the scheduler, and yield the prefill statistics that a reply's usage comes from."""
        while self._scheduler.has_requests():
            step = self._scheduler.schedule()
            for outputs in self._scheduler.update_from_output(step, self._work(step)).values():
                yield from (out.prefill_stats for out in outputs.outputs if out.prefill_stats)

    def _work(self, step: SchedulerOutput) -> ModelRunnerOutput:
        ids = list(step.num_scheduled_tokens)
        requests = [self._scheduler.requests[request_id] for request_id in ids]
        sampled = [[100] if r.num_computed_tokens >= r.num_tokens else [] for r in requests]
        transfers = None
        if (jobs := step.kv_connector_metadata) is not None:
            transfers = KVConnectorOutput(
                finished_recving={job.req_id for job in jobs.load_jobs.values()},
                kv_connector_worker_meta=OffloadingWorkerMetadata(
                    dict.fromkeys([*jobs.load_jobs, *jobs.store_jobs], 1)
                ),
            )
        return ModelRunnerOutput(
            req_ids=ids,
            sampled_token_ids=sampled,
            kv_connector_output=transfers,
        )


def prompts(rng: random.Random, images: bool) -> Iterator[list[Part]]:
    """Repeats, and branches from recent prompts that often part right at a block's edge."""
    history: list[list[Part]] = []
    while True:
        parts = list(rng.choice(history[-8:])) if history and rng.random() < 0.85 else []
        if parts and rng.random() < 0.25:
            yield parts
            continue
        del parts[rng.randint(len(parts) // 2, len(parts)) :]
        past_edge = rng.choice([0, 1, 2, 3, None])
        while parts and (length(parts) > 170 or past_edge not in (None, length(parts) % 16)):
            parts.pop()
        if images and rng.random() < 0.4:
            parts.append(rng.randrange(4))
        parts += rng.choices(WORDS, k=rng.randint(8, 70))
        history.append(parts)
        yield parts


def length(parts: list[Part]) -> int:
    return TEMPLATE_TOKENS + sum(1 if isinstance(part, str) else IMAGE_TOKENS for part in parts)


def as_content(parts: list[Part]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": p} if isinstance(p, str) else image_part(p) for p in parts]


def image_part(number: int) -> dict[str, Any]:
    """Odd images carry a `uuid`, which replaces their content hash."""
    png = io.BytesIO()
    Image.new("RGB", (256, 256), (60 * number, 0, 0)).save(png, "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    part = {"type": "image_url", "image_url": {"url": url}}
    return part | {"uuid": f"photo-{number}"} if number % 2 else part


def record(source: str, scenario: Scenario) -> Iterator[dict[str, Any]]:
    engine = ModelFreeEngine(source, scenario)
    adapters = ADAPTERS if scenario.lora else []
    info = engine.config.cache_config.metrics_info() | {"engine": "0"}
    labels = ",".join(f'{name}="{value}"' for name, value in sorted(info.items()))
    yield {
        "kind": "engine",
        "version": vllm.__version__,
        "model": MODEL,
        "cache_config_info": f"vllm:cache_config_info{{{labels}}} 1.0",
        "adapters": [{"id": a.lora_name, "root": a.lora_path, "parent": MODEL} for a in adapters],
    }
    rng = random.Random(scenario.name)
    for number, parts in zip(range(REQUESTS), prompts(rng, scenario.images), strict=False):
        salt = "red" if rng.random() < 0.15 else None  # an adapter's name too: keys are untagged
        yield engine.serve(number, as_content(parts), salt, rng.choice([None, *adapters]))


if __name__ == "__main__":
    source, folder = sys.argv[1], Path(sys.argv[2])
    for scenario in SCENARIOS:
        lines = [json.dumps(line, separators=(",", ":")) for line in record(source, scenario)]
        (folder / f"v0.35-{scenario.name}.jsonl").write_text("\n".join(lines) + "\n")
