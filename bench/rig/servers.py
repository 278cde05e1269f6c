"""The routers and engines under test, as child processes on loopback."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from router.layout.resolver import SOURCES
from tests.vllm.harness.engines import Engine
from tests.vllm.harness.install import CACHE, cache_lock
from tests.vllm.harness.models import VISION
from tests.vllm.harness.process import Server, fetch, free_port, running

PEER_VERSION = "0.1.17"
SIMULATED_BLOCK_TOKENS, REAL_BLOCK_TOKENS = 16, 32


class BenchmarkError(RuntimeError):
    """The run did not measure what it is meant to."""


def install_peer() -> Path:
    home = CACHE / f"vllm-router-{PEER_VERSION}"
    program = home / "bin" / "vllm-router"
    uv = [sys.executable, "-m", "uv", "--quiet", "--no-config"]
    with cache_lock(home.name):
        if not program.exists():
            print(f"Installing vllm-router {PEER_VERSION} into {home}", file=sys.stderr)
            create = ["venv", "--allow-existing", "--no-project", "--python", sys.executable]
            subprocess.run([*uv, *create, home], check=True)
            install = ["pip", "install", "--python", str(home / "bin" / "python")]
            subprocess.run([*uv, *install, f"vllm-router=={PEER_VERSION}"], check=True)
    return program


@contextmanager
def log_folder() -> Iterator[Path]:
    """Kept only if the benchmark fails."""
    folder = Path(tempfile.mkdtemp(prefix="warmroute-bench-"))
    try:
        yield folder
    except Exception as error:
        error.add_note(f"The servers' logs are in {folder}")
        raise
    for log in folder.iterdir():
        log.unlink()
    folder.rmdir()


class Program(Server):
    def __init__(
        self,
        command: Sequence[str],
        port: int,
        logs: Path,
        core: int | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        pin = [] if core is None else ["taskset", "--cpu-list", str(core)]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("WARMROUTE_")}
        environment = inherited | dict(variables or {})
        super().__init__([*pin, *command], environment, port, logs / f"{port}.log")
        self.port = port

    @property
    def pid(self) -> int:
        assert self._process is not None
        return self._process.pid

    def wait_for_exit(self, timeout_s: float) -> None:
        assert self._process is not None
        if status := self._process.wait(timeout_s):
            raise BenchmarkError(f"the server for {self.url} ended with status {status}")

    def cpu_seconds(self, with_children: bool = True) -> float:
        """User and system time of all its threads, and of the processes below it."""
        return _cpu_seconds(self.pid, with_children)


def _cpu_seconds(pid: int, with_children: bool) -> float:
    seconds = 0.0
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                seconds += int((thread / "schedstat").read_text().split()[0]) / 1e9
                children = (thread / "children").read_text().split() if with_children else ()
                seconds += sum(_cpu_seconds(int(child), True) for child in children)
    return seconds


class Warmroute(Program):
    ready_path = "/ready"

    def __init__(
        self,
        backends: Sequence[str],
        logs: Path,
        *flags: str,
        core: int | None = None,
        variables: Mapping[str, str] | None = None,
        has_events: bool = True,
        module: str = "router",
    ) -> None:
        self._events = "live" if has_events else "off"
        port, admin_port = free_port(), free_port()
        command = [sys.executable, "-m", module, "serve", *flags]
        command += [f"--port={port}", f"--admin-port={admin_port}"]
        command += [f"--backend={url}" for url in backends]
        super().__init__(command, port, logs, core, variables)
        self._admin_url = f"http://127.0.0.1:{admin_port}"
        self.metrics_url = f"{self._admin_url}/metrics"

    def layouts(self) -> dict[str, float]:
        """Requests so far, by where their layout came from."""
        return {name: self.metric("warmroute_layouts_total", source=name) for name in SOURCES}

    def waited_share(self) -> float:
        """Of the requests so far, those that waited for a render, even in vain."""
        layouts = self.layouts()
        return (layouts["rendered"] + layouts["awaited"] + layouts["failed"]) / sum(
            layouts.values()
        )

    def _is_ready(self) -> bool:
        if not super()._is_ready():
            return False
        backends = fetch(f"{self._admin_url}/state").json()["backends"]
        return all(backend["healthy"] and backend["events"] == self._events for backend in backends)


class Peer(Program):
    """vllm-router with its defaults, but for a log line per request, which would slow it."""

    def __init__(
        self, backends: Sequence[str], logs: Path, *flags: str, core: int | None = None
    ) -> None:
        port, metrics_port = free_port(), free_port()
        command = [str(install_peer()), f"--port={port}", f"--prometheus-port={metrics_port}"]
        # It accepts "warning" too, but then logs at "info".
        command += ["--log-level=error", "--worker-startup-check-interval=1", *flags]
        super().__init__([*command, "--worker-urls", *backends], port, logs, core)
        self.metrics_url = f"http://127.0.0.1:{metrics_port}/metrics"


@contextmanager
def simulated_engines(count: int, cache_tokens: int, logs: Path) -> Iterator[Sequence[Server]]:
    command = [sys.executable, "-m", "router", "engine", "--simulated"]
    command += [f"--block-size={SIMULATED_BLOCK_TOKENS}"]
    command += [f"--num-gpu-blocks={cache_tokens // SIMULATED_BLOCK_TOKENS}"]
    ports = [free_port() for _ in range(count)]
    engines = [Program([*command, f"--port={port}"], port, logs) for port in ports]
    with running(*engines):
        yield engines


@contextmanager
def real_engines(cache_tokens: int, logs: Path, plain: bool = False) -> Iterator[Sequence[Engine]]:
    """Two of vLLM, serving a two-layer Qwen3-VL with random weights."""
    flags = [f"--max-model-len={min(cache_tokens - REAL_BLOCK_TOKENS, 16384)}"]
    flags += [f"--num-gpu-blocks-override={cache_tokens // REAL_BLOCK_TOKENS}"]
    flags += ["--kv-cache-memory-bytes=256M"]
    engines = [
        Engine(VISION, logs / f"vllm-{name}.log", *flags, block_size=REAL_BLOCK_TOKENS, plain=plain)
        for name in "ab"
    ]
    with running(*engines):
        yield engines


def urls(servers: Sequence[Server]) -> list[str]:
    return [server.url for server in servers]
