"""An HTTP server in a child process: its port, its log and its life."""

import json
import os
import random
import signal
import socket
import subprocess
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from prometheus_client.parser import text_string_to_metric_families

T = TypeVar("T")

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# Below the kernel's ephemeral range, so that no other socket is handed one of these while a
# server is starting or being restarted.
_unused_ports = iter(random.SystemRandom().sample(range(20_000, 32_000, 2), 6_000))


def free_port(count: int = 1) -> int:
    """The first of `count` free ports in a row, which is one or two."""
    for port in _unused_ports:
        with suppress(OSError):
            for one in range(port, port + count):
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", one))
            return port
    raise RuntimeError("no free loopback port is left")


def wait_until(condition: Callable[[], T], what: str, timeout_s: float = 30) -> T:
    """Poll another process until `condition` gives something true, and return that."""
    deadline = time.monotonic() + timeout_s
    pause_s = 0.005
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s for {what}")
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, 0.25)
    return result


@dataclass(frozen=True)
class Reply:
    status: int
    headers: dict[str, str]
    body: bytes

    def json(self) -> Any:
        if self.status != 200:
            raise RuntimeError(f"HTTP {self.status}: {self.body[:500]!r}")
        return json.loads(self.body)


def fetch(url: str, body: object = None, api_key: str | None = None) -> Reply:
    """GET `url`, or POST `body` to it as JSON (bytes go as they are). Any status is a reply."""
    headers = {"content-type": "application/json"}
    if api_key:
        headers["authorization"] = f"Bearer {api_key}"
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    try:
        response = _direct.open(urllib.request.Request(url, data, headers), timeout=120)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        lowered = {name.lower(): value for name, value in response.headers.items()}
        return Reply(response.status, lowered, response.read())


def _unwind_on_sigterm() -> None:
    """A run that a time limit ends would otherwise leave its servers behind."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, signal.default_int_handler)


class Server:
    """Runs in a process group of its own, so that `kill` reaches its children and nothing else."""

    ready_path = "/health"

    def __init__(
        self, command: Sequence[str | Path], environment: Mapping[str, str], port: int, log: Path
    ) -> None:
        self.url = f"http://127.0.0.1:{port}"
        self.metrics_url = f"{self.url}/metrics"
        self.log = log
        self._command = command
        self._environment = environment
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Launch without waiting. After `kill`, this starts it again on the same ports."""
        _unwind_on_sigterm()
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def wait_ready(self, timeout_s: float = 420) -> None:
        try:
            wait_until(self._is_ready, f"{self.url}{self.ready_path}", timeout_s)
        except (TimeoutError, ChildProcessError) as error:
            error.add_note(f"{self.log} ends:\n{self.log_tail()}")
            raise

    def kill(self) -> None:
        """End the server and its children at once, as a power cut would."""
        if self._process is not None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None

    def terminate(self, timeout_s: float = 120) -> None:
        """Send SIGTERM, as Kubernetes does, and wait for the server to drain and exit."""
        assert self._process is not None
        self._process.terminate()
        self._process.wait(timeout_s)
        self.kill()

    def send_signal(self, number: int, child: int | None = None) -> None:
        """To one of the server's processes, or to all."""
        assert self._process is not None
        os.kill(child, number) if child else os.killpg(self._process.pid, number)

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the Prometheus samples with this name and these labels."""
        families = text_string_to_metric_families(fetch(self.metrics_url).body.decode())
        samples = [sample for family in families for sample in family.samples]
        named = [sample for sample in samples if sample.name == name]
        if not named:
            raise KeyError(f"{self.metrics_url} has no {name}")
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())

    def log_tail(self, lines: int = 60) -> str:
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-lines:])

    def _is_ready(self) -> bool:
        if self._process is None or self._process.poll() is not None:
            raise ChildProcessError(f"the server for {self.url} is not running")
        try:
            return fetch(self.url + self.ready_path).status == 200
        except OSError:
            return False


@contextmanager
def running(*servers: Server) -> Iterator[None]:
    """Start `servers` side by side, wait until all are ready, and kill them on the way out."""
    with ExitStack() as stack:
        for server in servers:
            stack.callback(server.kill)
            server.start()
        for server in servers:
            server.wait_ready()
        yield
