"""The scripts of examples/, with programs that only say how they were called.

tests/vllm/full/test_disaggregation.py runs their engine flags and router settings on real vLLM.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from router.settings import Settings

EXAMPLES = Path(__file__).parents[2] / "examples"
# Each reports at once. An engine then runs until it is ended, and the router until its input is.
STAND_IN = f"""#!{sys.executable} -IS
import json, os, signal, sys
os.write(1, json.dumps([sys.argv, dict(os.environ)]).encode() + b"\\n")
if sys.argv[0].endswith("vllm"):
    signal.pause()
os.read(int(os.environ["ROUTER_INPUT"]), 1)
"""
CONNECTOR_ROLES = {
    "e-pd": {"encode": ["ec_producer"], "combined": ["ec_consumer"]},
    "p-d": {"prefill": ["kv_producer"], "decode": ["kv_consumer"]},
    "e-p-d": {
        "encode": ["ec_producer"],
        "prefill": ["kv_producer", "ec_consumer"],
        "decode": ["kv_consumer", "ec_consumer"],
    },
}


def run(script, folder, programs):
    """Returns how each program was called, once the script has ended them all."""
    for name in ("vllm", "warmroute"):
        (folder / name).write_text(STAND_IN)
        (folder / name).chmod(0o755)
    read_end, write_end = os.pipe()
    path = f"{folder}{os.pathsep}{os.defpath}"
    with subprocess.Popen(
        [script, "a-model", "--max-model-len", "9"],
        env={"PATH": path, "ROUTER_INPUT": str(read_end)},
        stdout=subprocess.PIPE,
        pass_fds=[read_end],
    ) as process:
        try:
            calls = [json.loads(process.stdout.readline()) for _ in range(programs)]
        finally:
            os.close(read_end)
            os.close(write_end)
        assert process.stdout.read() == b""
    assert process.returncode == 0
    return sorted(calls, key=lambda call: call[0][0])


@pytest.mark.parametrize("topology", CONNECTOR_ROLES)
def test_a_script_starts_the_engines_that_its_router_expects(tmp_path, topology):
    file = EXAMPLES / topology / "router.yaml"
    backends = Settings(**yaml.safe_load(file.read_text())).backends

    *engines, (router, _) = run(EXAMPLES / topology / "run.sh", tmp_path, len(backends) + 1)

    assert router[1:] == ["serve", "--config", str(file)]
    role_at = {backend.url: backend.role for backend in backends}
    started = {}
    for command, _ in engines:
        assert command[1:3] + command[-4:-1] == [
            "serve",
            "a-model",
            "--max-model-len",
            "9",
            "--port",
        ]
        configs = [json.loads(word) for word in command if "_connector" in word]
        started[role_at[f"http://127.0.0.1:{command[-1]}"]] = [
            config.get("kv_role") or config["ec_role"] for config in configs
        ]
    assert started == CONNECTOR_ROLES[topology]
    for name in ("CUDA_VISIBLE_DEVICES", "VLLM_NIXL_SIDE_CHANNEL_PORT"):
        assert len({environment[name] for _, environment in engines}) == len(engines)
