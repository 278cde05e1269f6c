"""`warmroute serve` in a child process, seen only through its public surface."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tests.vllm.harness.process import Server, fetch, free_port, wait_until


class Router(Server):
    ready_path = "/ready"

    def __init__(
        self,
        backends: Sequence[Server],
        log: Path,
        *flags: str,
        render: Sequence[Server] = (),
        variables: Mapping[str, str] | None = None,
        known: Sequence[Server] = (),  # backends that its settings name
    ) -> None:
        port, admin_port = free_port(), free_port()
        command = [sys.executable, "-m", "router", "serve", *flags]
        command += ["--port", str(port), "--admin-port", str(admin_port)]
        command += [f"--backend={backend.url}" for backend in backends]
        command += [f"--render={renderer.url}" for renderer in render]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("WARMROUTE_")}
        super().__init__(command, inherited | dict(variables or {}), port, log)
        self.admin_url = f"http://127.0.0.1:{admin_port}"
        self.metrics_url = f"{self.admin_url}/metrics"
        self._backend_urls = {backend.url for backend in (*backends, *known)}

    def backends(self) -> list[dict[str, Any]]:
        """One entry of `/state` for each data-parallel rank of each backend."""
        return fetch(f"{self.admin_url}/state").json()["backends"]

    def explain(self, path: str, body: object) -> dict[str, Any]:
        return fetch(f"{self.admin_url}/explain{path}", body).json()

    def credit(self, path: str, body: object) -> dict[str, int]:
        """The cached tokens predicted for this request, by backend URL."""
        credit: dict[str, int] = {}
        for backend in self.explain(path, body)["backends"]:
            credit[backend["url"]] = max(backend["cached_tokens"], credit.get(backend["url"], 0))
        return credit

    def wait_live(self) -> None:
        """Wait until every backend is healthy and its events are caught up with."""

        def is_live() -> bool:
            backends = self.backends()
            known = {backend["url"] for backend in backends} == self._backend_urls
            return known and all(b["healthy"] and b["events"] == "live" for b in backends)

        wait_until(is_live, "live events from every backend", timeout_s=60)

    def wait_idle(self) -> None:
        wait_until(lambda: not any(b["in_flight"] for b in self.backends()), "no load")
