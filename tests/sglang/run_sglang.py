"""The `sglang` command, from a wheel that has kernels only for GPUs. Runs in SGLang's environment.

On a CPU it computes with PyTorch alone, but still imports the names of its compiled kernels.
"""

import gc
import importlib.machinery
import multiprocessing
import sys
import types
from collections.abc import Callable

NAMED_BY_QWEN = (
    "fused_sigmoid_mul_cpu",
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qk_gemma_rmsnorm_with_gate_cpu",
    "fused_qkvzba_split_reshape_cat_contiguous_cpu",
)


class Kernels(types.ModuleType):
    """Has every name, and fails when one is called."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)

        def kernel(*arguments: object, **options: object) -> None:
            raise NotImplementedError(f"sgl_kernel.{name} is not installed")

        return kernel


if __name__ == "__main__":
    gc.disable()  # importing makes millions of objects and next to no garbage
    kernels = sys.modules["sgl_kernel"] = Kernels("sgl_kernel")
    kernels.__spec__ = importlib.machinery.ModuleSpec("sgl_kernel", None)
    # A process that is spawned would import everything again, and without the module above.
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *arguments, **options: None

    import torch

    for name in NAMED_BY_QWEN:
        setattr(torch.ops.sgl_kernel, name, getattr(kernels, name))
    if "--disaggregation-mode" in sys.argv:
        import nixl

        # SGLang calls every KV cache video memory, and NIXL refuses one that is not.
        bindings = sys.modules[nixl.nixl_agent.__module__].nixlBind
        bindings.VRAM_SEG = bindings.DRAM_SEG

    import sglang.srt.entrypoints.http_server  # noqa: F401 (the bulk of the imports)
    from sglang.cli.main import main

    gc.freeze()
    gc.enable()
    main()
