import base64
import contextlib
import io
import json
import socket
import subprocess
import sys
import urllib.error
import urllib.request

import pytest
from click.testing import CliRunner
from PIL import Image

from router.cli.engine import engine
from router.tools.engine import download
from tests.tools.budget.models import GEMMA_4, HUGE_IMAGES, saved


@contextlib.contextmanager
def serving(*options):
    """Gives the engine's remark on its budget, and its URL."""
    command = [sys.executable, "-m", "router", "engine", "--simulated", "--port", "0", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **pipes, text=True) as process:
        try:
            yield process.stdout.readline(), process.stdout.readline().split()[-1]
        finally:
            process.terminate()
    assert process.returncode == 0


def ask_about_image(url, edge):
    png = io.BytesIO()
    Image.new("1", (edge, edge)).save(png, "PNG")
    image = {"url": f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"}
    message = {"role": "user", "content": [{"type": "image_url", "image_url": image}]}
    body = json.dumps({"messages": [message], "max_tokens": 1}).encode()
    try:
        reply = urllib.request.urlopen(f"{url}/v1/chat/completions", body)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return json.load(reply)


def test_it_serves_a_model_that_it_cannot_look_up_until_terminated():
    with (
        serving("--model", "m", "--max-model-len", "99") as (remark, url),
        urllib.request.urlopen(f"{url}/v1/models") as reply,
    ):
        [model] = json.load(reply)["data"]
    assert (model["id"], model["max_model_len"]) == ("m", 99)
    assert remark.startswith("Warning: cannot tell")


def test_a_raised_budget_takes_the_largest_image(tmp_path):
    with serving("--model", saved(tmp_path, HUGE_IMAGES), "--speed", "1000") as (remark, url):
        assert "raised from 8192 to 16385" in remark
        assert ask_about_image(url, 4096)["usage"]["prompt_tokens"] > 16_384


def test_a_given_budget_refuses_an_image_that_exceeds_it(tmp_path):
    with serving("--model", saved(tmp_path, GEMMA_4), "--max-num-batched-tokens=200") as (_, url):
        assert ask_about_image(url, 64)["usage"]["prompt_tokens"] < 200
        assert "a step's 200 tokens" in ask_about_image(url, 1024)["error"]["message"]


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
