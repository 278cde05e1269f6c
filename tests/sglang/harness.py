"""Installs and starts real SGLang and its own router. Shared by the tests and the benchmarks."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from tests.vllm.harness.install import Release, install
from tests.vllm.harness.models import TEXT, stand_ins
from tests.vllm.harness.process import Server, fetch, free_port

# Several GB that only a GPU or another model needs. A marker that is never true leaves one out.
_UNUSED = (
    *("cuda-python", "flashinfer_python", "humming-kernels", "nvidia-cutlass-dsl", "nvidia-mathdx"),
    *("nvshmem4py-cu13", "quack-kernels", "sgl-deep-ep", "sgl-deep-gemm", "sgl-fa3", "tilelang"),
    *("sgl-flash-mla", "sglang-kernel", "torch_memory_saver", "modelscope", "py-spy", "torchcodec"),
    *("sgl-deepseek-recipe", "tml-renderers"),
)
SGLANG = Release(
    "1.0.1",
    ("sglang==1.0.1", "sglang-router==0.3.2", "nixl"),
    # The torch of the vLLM engines, so that the two environments share its files.
    ("torch==2.13.0", "torchvision==0.28.0", *(f"{name}; sys_platform == ''" for name in _UNUSED)),
    {
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    },
    engine="SGLang",
)
_ADMIN_KEY = "admin-0123456789"
_ON_A_CPU = (
    *("--device", "cpu", "--dtype", "float32", "--grammar-backend", "none"),
    *("--attention-backend", "torch_native", "--sampling-backend", "pytorch"),
    "--disable-overlap-schedule",
    "--sleep-on-idle",  # else an idle scheduler spins
)


class Engine(Server):
    """SGLang with a stand-in model. Later `flags` beat the defaults.

    A `plain` one has none of the flags that are meant for a router.
    """

    ready_path = "/ready"

    def __init__(
        self,
        log: Path,
        *flags: str,
        model: str = TEXT.name,
        plain: bool = False,
        ranks: int = 1,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        port = free_port()
        command: list[str | Path] = [install(SGLANG) / "python"]
        command += [Path(__file__).with_name("run_sglang.py"), "serve", *_ON_A_CPU]
        command += ["--model-path", stand_ins(SGLANG) / model, "--served-model-name", model]
        command += ["--host", "127.0.0.1", "--port", str(port), "--dp-size", str(ranks)]
        command += ["--context-length", "4096", "--max-total-tokens", "16384"]
        command += ["--max-running-requests", "32", "--admin-api-key", _ADMIN_KEY]
        # It insists on being told the cores of ranks that outnumber the NUMA nodes.
        variables = {"SGLANG_CPU_OMP_THREADS_BIND": "|".join(["0-1"] * ranks), **(variables or {})}
        if not plain:
            events = {
                "publisher": "zmq",
                "bind": True,
                "endpoint": f"tcp://127.0.0.1:{free_port(ranks)}",
                "replay_endpoint": f"tcp://127.0.0.1:{free_port(ranks)}",
            }
            command += ["--enable-cache-report", "--kv-events-config", json.dumps(events)]
        super().__init__([*command, *flags], SGLANG.environment() | variables, port, log)

    def command(self, path: str, body: object = None) -> None:
        """POST to one of the engine's admin routes, such as `/pause_generation`."""
        reply = fetch(self.url + path, body or {}, _ADMIN_KEY)
        if reply.status != 200:
            raise RuntimeError(f"{self.url}{path}: HTTP {reply.status} {reply.body!r}")

    def flush_cache(self) -> None:
        self.command("/flush_cache?timeout=30")  # it waits until the engine is idle


def stage(role: str, log: Path) -> Engine:
    """A prefiller or a decoder, which transfer their caches with NIXL over loopback."""
    return Engine(
        log,
        *("--disaggregation-mode", role, "--disaggregation-transfer-backend", "nixl"),
        *("--disaggregation-bootstrap-port", str(free_port())),
        *("--disaggregation-decode-retraction-backup", "cpu_tensor"),  # else it pins with CUDA
        variables={"UCX_TLS": "sm,self,tcp", "UCX_NET_DEVICES": "lo"},
    )


class SglangRouter(Server):
    """The peer."""

    ready_path = "/readiness"

    def __init__(self, engines: Sequence[Server], log: Path, *flags: str) -> None:
        port = free_port()
        command: list[str | Path] = [
            install(SGLANG) / "python",
            "-m",
            "sglang_router.launch_router",
        ]
        command += ["--host", "127.0.0.1", "--port", str(port)]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
        command += ["--worker-urls", *(engine.url for engine in engines), *flags]
        super().__init__(command, SGLANG.environment(), port, log)
