import json
import socket
import subprocess
import sys
import urllib.request

import pytest
from click.testing import CliRunner

from router.cli.engine import engine
from router.engine import download


def test_it_serves_until_terminated():
    options = ["--simulated", "--port", "0", "--model", "m", "--max-model-len", "99"]
    command = [sys.executable, "-m", "router", "engine", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            with urllib.request.urlopen(f"{url}/v1/models") as reply:
                [model] = json.load(reply)["data"]
        finally:
            process.terminate()
    assert (model["id"], model["max_model_len"]) == ("m", 99)
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ("--speed 2", "--speed needs --simulated"),
        ("--simulated --speed nan", "--speed must be a number"),
        ("--simulated --num-gpu-blocks 3 --max-model-len 33", "--max-model-len can be at most 32"),
    ],
)
def test_a_bad_flag_names_its_cure(options, cure):
    result = CliRunner().invoke(engine, options)
    assert result.exit_code == 2
    assert cure in result.output


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = CliRunner().invoke(engine, f"--simulated --port {taken.getsockname()[1]}")
    assert result.exit_code == 1
    assert "change --host or --port" in result.output


def test_without_the_extra_it_offers_the_simulation(monkeypatch):
    monkeypatch.setattr(download, "find_spec", lambda name: None)
    result = CliRunner().invoke(engine)
    assert result.exit_code == 1
    assert "`local` extra" in result.output
    assert "--simulated" in result.output
