"""Routers with a settings file, and the engines of examples/, all on free ports."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from tests.vllm.harness.engines import Engine
from tests.vllm.harness.models import VISION
from tests.vllm.harness.process import free_port, running, wait_until
from tests.vllm.harness.router import Router

TRUST = "--trust-request-mm-kwargs"
EXAMPLES = Path(__file__).parents[3] / "examples"
OWN_ADDRESS = "http://127.0.0.1:8000"  # the router's, in the examples
_NIXL_ON_LOOPBACK = {
    "UCX_TLS": "sm,self,tcp",
    "UCX_NET_DEVICES": "lo",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
}


class ExampleEngine(Engine):
    """Started by engine.sh. The harness adds only what makes it small and observable."""

    def __init__(self, role: str, log: Path, embeddings: Path) -> None:
        program = log.with_suffix(".sh")
        variables = _NIXL_ON_LOOPBACK | {
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
            "EMBEDDINGS": str(embeddings),
            "VLLM": str(program),
        }
        super().__init__(VISION, log, TRUST, variables=variables, scale_out=False, tap=True)
        self.role = role
        command = list(map(str, self._command))
        serve, events = command.index("serve"), command.index("--kv-events-config")
        del command[events : events + 2]
        command.remove("--enable-prompt-tokens-details")
        program.write_text(f'#!/bin/sh\nexec {shlex.join(command[:serve])} "$@"\n')
        program.chmod(0o755)
        self._command = [EXAMPLES / "engine.sh", role, *command[serve + 1 :]]


def example_settings(topology: str, engines: list[ExampleEngine]) -> dict:
    """The example's router.yaml, with the engines' addresses in place of its own."""
    settings = yaml.safe_load((EXAMPLES / topology / "router.yaml").read_text())
    for backend in settings["backends"]:
        (backend["url"],) = [one.url for one in engines if one.role == backend["role"]]
    return settings


@contextmanager
def configured_router(folder: Path, settings: dict) -> Iterator[Router]:
    """It renders every request unless told otherwise. OWN_ADDRESS becomes its true one."""
    file = folder / "router.yaml"
    router = Router([], folder / "router.log", "--config", str(file))
    # On a busy machine, an engine's first image can take longer than a render may by default.
    render = {"mode": "always", "timeout_s": 60} | settings.get("render", {})
    settings = settings | {"render": render}
    if settings.get("media_url") == OWN_ADDRESS:
        settings["media_url"] = router.url
    if settings.get("frontend_decoding"):
        settings.setdefault("allow_media_hosts", ["127.0.0.1"])
    file.write_text(yaml.safe_dump(settings, sort_keys=False))
    try:
        with running(router):
            wait_for_engines(router, settings)
            yield router
    finally:
        print(router.log_tail())
    assert "Traceback" not in router.log.read_text()


def wait_for_engines(router: Router, settings: dict) -> None:
    def have_joined() -> bool:
        known = {backend["url"]: backend for backend in router.backends()}
        return all(
            (state := known.get(backend["url"]))
            and state["healthy"]
            and (state["events"] == "live" or backend.get("role") == "encode")
            for backend in settings["backends"]
        )

    wait_until(have_joined, "every engine to join", timeout_s=60)
