"""vLLM engines and render servers, set up to start quickly and stay small."""

import base64
import json
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from router.fleet.monitor import CANARY
from router.protocol.jsontext import to_json
from tests.vllm.harness.install import ENGINE, NEWER, SCRIPTS, Release, install
from tests.vllm.harness.models import Model
from tests.vllm.harness.process import Server, fetch, free_port

_ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_PULLS_ON_LOOPBACK = {"PYTHONHASHSEED": "0", "UCX_TLS": "sm,self,tcp", "UCX_NET_DEVICES": "lo"}
_SMALL = {
    # Keeps the worker inside the engine's core process: one import of torch and vLLM fewer.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Engines share a few cores, and OpenMP threads that wait for each other there only spin.
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


class VllmServer(Server):
    def __init__(
        self,
        release: Release,
        subcommand: Sequence[str],
        model: Model,
        log: Path,
        flags: Sequence[str],
        variables: Mapping[str, str],
    ) -> None:
        port = free_port()
        command: list[str | Path] = [install(release) / "python", SCRIPTS / "run_vllm.py"]
        command += [*subcommand, model.source(), "--served-model-name", model.name]
        command += ["--host", "127.0.0.1", "--port", str(port)]
        command += ["--dtype", "float32", "--max-model-len", "2048", *model.flags, *flags]
        environment = release.environment() | _ON_LOOPBACK | _SMALL | dict(variables)
        super().__init__(command, environment, port, log)
        self.model = model


class Renderer(VllmServer):
    """`vllm launch render`: the frontend alone, with no weights."""

    def __init__(
        self, model: Model, log: Path, release: Release = ENGINE, flags: Sequence[str] = ()
    ) -> None:
        super().__init__(release, ["launch", "render"], model, log, flags, {})


class Engine(VllmServer):
    """`vllm serve` with the flags that the router needs. Later `flags` beat the defaults.

    With `plain`, it has none of those flags.
    Events go to free loopback ports, which change at a restart. `events` overrides keys of
    `--kv-events-config`. With `tap`, the engine writes down what it receives. The NEWER release
    runs everything but the model.
    """

    def __init__(
        self,
        model: Model,
        log: Path,
        *flags: str,
        block_size: int = 32,
        events: Mapping[str, object] | None = None,
        variables: Mapping[str, str] | None = None,
        scale_out: bool = True,
        tap: bool = False,
        plain: bool = False,
        release: Release = ENGINE,
    ) -> None:
        sockets = {"endpoint": "tcp://*:0", "replay_endpoint": "tcp://*:0"}
        events_config = {"enable_kv_cache_events": True, **sockets, **(events or {})}
        defaults = [
            *("--block-size", str(block_size)),
            # Eager mode with a stated cache size skips compilation and the warm-up pass.
            *("--enforce-eager", "--kv-cache-memory-bytes", "64M" if model.is_stand_in else "1G"),
            *("--max-num-seqs", "32"),
        ]
        variables = {"VLLM_SERVER_DEV_MODE": "1", **(variables or {})}
        if not plain:
            defaults += [
                "--enable-prompt-tokens-details",
                "--kv-events-config",
                json.dumps(events_config),
            ]
        if scale_out and not plain:
            defaults.append("--enable-scale-out")
        if release is NEWER:
            defaults += ["--distributed-executor-backend", "model_free.ModelFree"]
            defaults.append("--no-async-scheduling")
        self._tap = log.with_suffix(".posts")
        if tap:
            self._tap.touch()
            defaults += ["--middleware", "wiretap.Wiretap"]
            variables["WIRETAP_FILE"] = str(self._tap)
        super().__init__(release, ["serve"], model, log, [*defaults, *flags], variables)
        self.block_size = block_size

    def posts_received(self) -> list[tuple[str, bytes]]:
        """The path and body of every POST so far, as recorded inside the engine.

        Canaries are left out, since a router sends one whenever the machine is slow.
        """
        lines = map(json.loads, self._tap.read_text().splitlines())
        posts = [(path, base64.b64decode(body)) for path, body in lines]
        return [post for post in posts if post[1] != to_json(CANARY)]

    def command(self, path: str, body: object = None) -> None:
        """POST to one of the engine's admin routes, such as `/reset_prefix_cache`."""
        reply = fetch(self.url + path, body or {})
        if reply.status != 200:
            raise RuntimeError(f"{self.url}{path}: HTTP {reply.status} {reply.body!r}")

    def reset_prefix_cache(self) -> None:
        self.command("/reset_prefix_cache")


class TieredEngine(Engine):
    """Keeps prompts in a CPU tier, which other engines can pull from if they name `kv_source`.

    With `pulls` it polls its peers without pause, and so takes a core even when idle.
    `tier` overrides keys of `kv_connector_extra_config`. A block of `TEXT` takes 32 KiB.
    """

    def __init__(
        self,
        model: Model,
        log: Path,
        *flags: str,
        tier_bytes: int = 16 << 20,
        pulls: bool = True,
        tier: Mapping[str, object] | None = None,
        variables: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        port = free_port(2)  # a second data-parallel rank takes the next
        self.kv_source = f"127.0.0.1:{port}"
        self._id = uuid.uuid4().hex
        peers = [{"type": "p2p", "host": "127.0.0.1", "port": port}] if pulls else []
        config = {
            "kv_connector": "OffloadingConnector",
            "kv_role": "kv_both",
            "engine_id": self._id,
            "kv_connector_extra_config": {
                "spec_module_path": "host_tiering",
                "spec_name": "HostTieringSpec",
                "cpu_bytes_to_use": tier_bytes,
                "secondary_tiers": peers,
                **(tier or {}),
            },
        }
        variables = {**_PULLS_ON_LOOPBACK, **(variables or {})}
        flags = ("--kv-transfer-config", json.dumps(config), *flags)
        super().__init__(model, log, *flags, variables=variables, **options)

    def pull_params(self) -> dict[str, object]:
        """The `kv_transfer_params` of one request that pulls from this engine."""
        host, port = self.kv_source.split(":")
        source = {"kv_request_id": uuid.uuid4().hex, "remote_host": host, "remote_port": int(port)}
        return {"remote_kv_source": source}

    def reset_tier_too(self) -> None:
        self.command("/reset_prefix_cache?reset_external=true")

    def kill(self) -> None:
        super().kill()
        # The tier is a file in memory, which only an orderly exit removes.
        for region in Path("/dev/shm").glob(f"vllm_offload_{self._id}*.mmap"):
            region.unlink()
