"""An executor that computes nothing, so that vLLM's own wheel can serve without a GPU.

The frontend, scheduler, cache, events and metrics are all vLLM's. Every sampled token is the same.
"""

from concurrent.futures import Future
from typing import Any

import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor import Executor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import ModelRunnerOutput

TOKEN = 100


class ModelFree(Executor):
    def _init_executor(self) -> None:
        self._lengths: dict[str, int] = {}
        spec = AttentionSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=1,
            head_size=128,
            dtype=torch.float32,
        )
        self._answers = {
            "get_kv_cache_layer_configs": {"attention": FullAttentionManager.layer_config(spec)},
            "get_supported_kv_cache_layouts": ["LBHNC"],
            "get_supported_tasks": ("generate",),
            "determine_available_memory": self.cache_config.kv_cache_memory_bytes,
            "extensible_kv_cache_unsupported_reason": "there is no device",
        }

    def collective_rpc(self, method: str, *_: Any, **__: Any) -> list[Any]:
        return [self._answers.get(method)]

    def compile_or_warm_up_model(self) -> list[Any]:
        return []

    def check_health(self) -> None:
        pass

    def execute_model(self, step: SchedulerOutput, non_block: bool = False) -> Any:
        new, old = step.scheduled_new_reqs, step.scheduled_cached_reqs
        self._lengths |= {one.req_id: len(one.prompt_token_ids) for one in new}
        computed = {one.req_id: one.num_computed_tokens for one in new}
        computed |= zip(old.req_ids, old.num_computed_tokens, strict=True)
        sampled = [
            [TOKEN] if computed[name] + tokens >= self._lengths[name] else []
            for name, tokens in step.num_scheduled_tokens.items()
        ]
        output = ModelRunnerOutput(list(step.num_scheduled_tokens), sampled_token_ids=sampled)
        future: Future[ModelRunnerOutput] = Future()
        future.set_result(output)
        return future if non_block else output
